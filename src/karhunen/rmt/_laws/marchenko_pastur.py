"""The law of the bulk of a sample covariance matrix's eigenvalues."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from karhunen._arguments import check_number
from karhunen._backend import Array, Backend, Floats
from karhunen.rmt._laws.base import Law, bisect_root
from karhunen.rmt._laws.population import Population, validate_variances

_TABLE_POINTS = 65  # For each interval of the support.


@dataclass(frozen=True)
class MarchenkoPastur(Law):
    """The limiting eigenvalue distribution of XᵀX/n, for n × d noise with d/n → `ratio`.

    For one `variance`, the density is √((b − x)(x − a)) / (2π·ratio·variance·x) between the edges
    a, b = variance·(1 ∓ √ratio)². Above ratio 1, the remaining mass 1 − 1/ratio is an `atom` at 0,
    which `cdf` includes and `pdf` does not.

    Parameters
    ----------
    ratio : float
        The ratio d/n.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's spectrum. For a spectrum, the law is solved for
        on the host, to about 1e-9, and the support may have several `intervals`.

    Raises
    ------
    ValueError
        If `ratio` or `variance` is not positive and finite.

    References
    ----------
    - Marchenko and Pastur (1967), "Distribution of eigenvalues for some sets of random
      matrices", Mathematics of the USSR-Sbornik 1(4).

    Examples
    --------
    >>> from karhunen import rmt
    >>> rmt.MarchenkoPastur(0.25).support()
    (0.25, 2.25)
    """

    ratio: float
    variance: Any = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", check_number("ratio", self.ratio, above=0))
        if len(np.shape(self.variance)):
            variance: Any = tuple(validate_variances(self.variance, "variance").tolist())
        else:
            variance = check_number("variance", self.variance, above=0)
        object.__setattr__(self, "variance", variance)

    @property
    def atom(self) -> float:
        """The mass at 0."""
        return _compute_zero_mass(self.ratio)

    def intervals(self) -> list[tuple[float, float]]:
        """Return the intervals on which the density is positive.

        Returns
        -------
        list of tuple of float
            The bounds of each interval, ascending.
        """
        return self._implementation.get_intervals()

    def support(self) -> tuple[float, float]:
        return self._implementation.support()

    @cached_property
    def _implementation(self) -> "_WhiteNoiseLaw | _GeneralLaw":
        if isinstance(self.variance, float):
            return _WhiteNoiseLaw(self.ratio, self.variance)
        return _GeneralLaw(self.ratio, Population(np.array(self.variance)))

    def _pdf(self, backend: Backend, x: Array) -> Array:
        return self._implementation._pdf(backend, x)

    def _cdf(self, backend: Backend, x: Array) -> Array:
        return self._implementation._cdf(backend, x)

    def _sf(self, backend: Backend, x: Array) -> Array:
        return self._implementation._sf(backend, x)

    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        return self._implementation._invert_cdf(backend, lower_tail, upper_tail)


def _compute_zero_mass(ratio: float) -> float:
    return max(0.0, 1 - 1 / ratio)


class _GeneralLaw(Law):
    """For any population, by solving for each point's α on the host."""

    def __init__(self, ratio: float, population: Population) -> None:
        self._ratio = ratio
        self._population = population
        self._edges = population.find_intervals(ratio) * population.unit

    def get_intervals(self) -> list[tuple[float, float]]:
        return [(low, high) for low, high in self._edges.tolist()]

    def support(self) -> tuple[float, float]:
        return float(self._edges[0, 0]), float(self._edges[-1, 1])

    def _pdf(self, backend: Backend, x: Array) -> Array:
        points, population = backend.to_host(x), self._population
        is_inside = (np.searchsorted(self._edges.ravel(), points) % 2 == 1) & np.isfinite(points)
        alpha = population.invert_psi(points[is_inside] / population.unit, self._ratio)
        density = np.zeros_like(points)
        density[is_inside] = population.compute_density(alpha, self._ratio) / population.unit
        return backend.asarray(density)

    def _cdf(self, backend: Backend, x: Array) -> Array:
        return 1 - self._sf(backend, x)

    def _sf(self, backend: Backend, x: Array) -> Array:
        return backend.asarray(self._compute_tail_mass(backend.to_host(x)))

    def _compute_tail_mass(self, points: Floats) -> Floats:
        low, high = self.support()
        population, max_mass = self._population, 1 - _compute_zero_mass(self._ratio)
        mass = np.where(points < 0, 1.0, np.where(points <= low, max_mass, 0.0))
        is_inside = (points > low) & (points < high)
        alpha = population.invert_psi(points[is_inside] / population.unit, self._ratio)
        mass[is_inside] = np.clip(population.compute_tail_mass(alpha, self._ratio), 0, max_mass)
        return np.asarray(mass)

    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        """A table brackets each quantile, and SciPy's solver finishes it."""
        from scipy.optimize.elementwise import find_root

        target = np.nan_to_num(backend.to_host(upper_tail))
        fractions = np.sin(np.linspace(0, math.pi / 2, _TABLE_POINTS)) ** 2
        table = (self._edges[:, :1] + np.diff(self._edges) * fractions).ravel()
        masses = np.minimum.accumulate(self._compute_tail_mass(table))
        # The allowance for rounding sends a gap's own level to the gap's left end.
        upper = np.clip(np.searchsorted(-masses, -target - 1e-13), 1, len(table) - 1)
        solve: Any = find_root  # Its stubs do not allow arrays as the bracket.
        result = solve(
            lambda x, mass: self._compute_tail_mass(x) - mass,
            (table[upper - 1], table[upper]),
            args=(target,),
            tolerances={"xrtol": 1e-12, "fatol": 1e-15},
        )
        x = np.where(result.success, result.x, table[upper])
        minimum = 0.0 if _compute_zero_mass(self._ratio) else table[0]
        x = np.where(target >= masses[0], minimum, np.where(target == 0, table[-1], x))
        return backend.asarray(x)


@dataclass(frozen=True)
class _WhiteNoiseLaw(Law):
    """For one variance, in closed form."""

    ratio: float
    variance: float

    def get_intervals(self) -> list[tuple[float, float]]:
        return [self.support()]

    def support(self) -> tuple[float, float]:
        root = math.sqrt(self.ratio)
        return self.variance * (1 - root) ** 2, self.variance * (1 + root) ** 2

    def _pdf(self, backend: Backend, x: Array) -> Array:
        xp = backend.xp
        low, high = self.support()
        normalizer = 2 * math.pi * self.ratio * self.variance
        density = xp.sqrt(high - x) * xp.sqrt(x - low) / x / normalizer
        return xp.where((x > low) & (x < high), density, 0.0)

    def _cdf(self, backend: Backend, x: Array) -> Array:
        xp = backend.xp
        low, high = self.support()
        angle = _compute_angle(backend, x - low, high - x)
        inside = _compute_zero_mass(self.ratio) + self._compute_edge_mass(backend, angle, 1)
        return xp.where(x < 0, 0.0, xp.where(x >= high, 1.0, inside))

    def _sf(self, backend: Backend, x: Array) -> Array:
        xp = backend.xp
        low, high = self.support()
        inside = self._compute_edge_mass(backend, _compute_angle(backend, high - x, x - low), -1)
        return xp.where(x < 0, 1.0, xp.where(x <= low, 1 - _compute_zero_mass(self.ratio), inside))

    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        xp = backend.xp
        low, high = self.support()

        def compute_distance(mass: Array, side: int) -> Array:
            """The distance from an edge within which the density has this mass."""
            angle = bisect_root(
                lambda angle: self._compute_edge_mass(backend, angle, side) < mass, mass, 0, math.pi
            )
            return xp.where(mass > 0, (high - low) * xp.sin(angle / 2) ** 2, 0.0)

        from_low = lower_tail - _compute_zero_mass(self.ratio)
        x = xp.where(
            from_low < upper_tail,
            low + compute_distance(from_low, 1),
            high - compute_distance(upper_tail, -1),
        )
        return xp.where(from_low <= 0, 0.0, x) if _compute_zero_mass(self.ratio) else x

    def _compute_edge_mass(self, backend: Backend, angle: Array, side: int) -> Array:
        """The density's mass within `angle` of the lower edge (side 1) or the upper (side −1).

        Substituting x = a + (b − a)·sin²(θ/2), with the angle θ from 0 to π, gives the integral of
        the density a closed form. From the upper edge, a and b are swapped.
        """
        xp = backend.xp
        s = side * math.sqrt(min(self.ratio, 1 / self.ratio))
        sine = xp.sin(angle)
        arctangent = xp.atan2(s * sine, 1 - s + 2 * s * xp.sin(angle / 2) ** 2)
        mass = (angle + sine / s - (1 / s**2 - 1) * arctangent) / math.pi
        return (1 - _compute_zero_mass(self.ratio)) * backend.clamp_min(mass, 0.0)


def _compute_angle(backend: Backend, near: Array, far: Array) -> Array:
    """Compute θ of `_compute_edge_mass` from the distances to the `near` and the `far` edge."""
    xp = backend.xp
    return 2 * xp.atan2(xp.sqrt(backend.clamp_min(near, 0.0)), xp.sqrt(backend.clamp_min(far, 0.0)))
