"""Limits of a spike's eigenvalue and overlap as n, d → ∞ with d/n → `ratio`.

The `spike_` functions are for sample covariance matrices, where a spike of strength ℓ adds the
variance ℓ along one direction. The noise must have independent entries with a finite fourth
moment. See Paul (2007), "Asymptotics of sample eigenstructure for a large dimensional spiked
covariance model", Statistica Sinica 17(4).

The `wigner_` functions are for a spike θuuᵀ added to a Wigner matrix whose bulk is
`Semicircle`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from karhunen._arguments import check_count, check_number
from karhunen._backend import Array, Backend, asarray
from karhunen.rmt._laws.base import Law, apply_elementwise, bisect_root
from karhunen.rmt._laws.population import Population, validate_variances

# In units of the largest variance. Above it the noise is below rounding error, and the bisection
# could overflow.
_MAX_FINITE_STRENGTH = 1e100


def spike_threshold(ratio: Any, variance: Any = 1.0) -> Any:
    """Compute the strength above which a spike separates from the bulk.

    Parameters
    ----------
    ratio : float or array
        The ratio γ = d/n. Arrays may be on any backend, and they broadcast.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's variances if the direction is uniformly random.

    Returns
    -------
    float or array
        For unit noise, √γ.

    Raises
    ------
    ValueError
        If `ratio` or `variance` is not positive.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_threshold(0.25):.3f}")
    0.500
    """
    noise = _create_noise_model(variance)
    threshold = apply_elementwise(
        lambda backend, ratio: noise.unit * noise.compute_threshold(backend, ratio),
        _validate_ratio(ratio),
    )
    return threshold if threshold.ndim else float(threshold)


def spike_eigenvalue(strength: Any, ratio: Any, variance: Any = 1.0) -> Array:
    """Compute the limit of a spike's sample eigenvalue.

    Parameters
    ----------
    strength : float or array
        The variance ℓ ≥ 0 that the spike adds.
    ratio : float or array
        The ratio γ = d/n. Arrays may be on any backend, and they broadcast.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's variances if the direction is uniformly random.

    Returns
    -------
    float or array
        For unit noise, (1 + ℓ)(1 + γ/ℓ), or the edge (1 + √γ)² below the threshold.

    Raises
    ------
    ValueError
        If `strength` is negative, or `ratio` or `variance` is not positive.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_eigenvalue(1, 0.25):.3f}")
    2.500
    """
    return _compute_limit("eigenvalue", strength, ratio, variance)


def spike_overlap(strength: Any, ratio: Any, variance: Any = 1.0) -> Array:
    """Compute the limiting squared cosine between the sample and the true direction.

    Parameters
    ----------
    strength : float or array
        The variance ℓ ≥ 0 that the spike adds.
    ratio : float or array
        The ratio γ = d/n. Arrays may be on any backend, and they broadcast.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's variances if the direction is uniformly random.

    Returns
    -------
    float or array
        For unit noise, (1 − γ/ℓ²)/(1 + γ/ℓ), or 0 below the threshold.

    Raises
    ------
    ValueError
        If `strength` is negative, or `ratio` or `variance` is not positive.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_overlap(1, 0.25):.3f}")
    0.600
    """
    return _compute_limit("overlap", strength, ratio, variance)


def spike_left_overlap(strength: Any, ratio: Any, variance: Any = 1.0) -> Array:
    """Compute the limiting squared cosine between the sample and the true scores.

    Parameters
    ----------
    strength : float or array
        The variance ℓ ≥ 0 that the spike adds.
    ratio : float or array
        The ratio γ = d/n. Arrays may be on any backend, and they broadcast.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's variances if the direction is uniformly random.

    Returns
    -------
    float or array
        For unit noise, (1 − γ/ℓ²)/(1 + 1/ℓ), or 0 below the threshold.

    Raises
    ------
    ValueError
        If `strength` is negative, or `ratio` or `variance` is not positive.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_left_overlap(1, 0.25):.3f}")
    0.375
    """
    return _compute_limit("left_overlap", strength, ratio, variance)


def spike_fluctuation(strength: Any, n_samples: int, n_features: int) -> Array:
    """Compute the standard deviation of a spike's eigenvalue, in real Gaussian unit noise.

    Parameters
    ----------
    strength : float or array
        The variance ℓ ≥ 0 that the spike adds.
    n_samples, n_features : int
        The shape n × d of the data, with γ = d/n.

    Returns
    -------
    float or array
        (1 + ℓ)·√(2(1 − γ/ℓ²)/n) in the covariance model. It is 0 at and below the threshold,
        where the smaller scale of `TracyWidom` applies.

    Raises
    ------
    ValueError
        If `strength` is negative, or a size is below 1.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_fluctuation(1, 400, 100):.3f}")
    0.122
    """
    n, d = check_count("n_samples", n_samples), check_count("n_features", n_features)
    root = spike_threshold(d / n)

    def compute_deviation(backend: Backend, strength: Array) -> Array:
        s = _clamp_strength(backend, strength, root)
        return (1 + s) * (2 * (1 - (root / s) ** 2) / n) ** 0.5

    return apply_elementwise(compute_deviation, strength)


def spike_strength(eigenvalue: Any, ratio: Any, variance: Any = 1.0) -> Array:
    """Invert `spike_eigenvalue`, which removes the upward bias of a sample eigenvalue.

    Parameters
    ----------
    eigenvalue : float or array
        An eigenvalue of the sample covariance.
    ratio : float or array
        The ratio γ = d/n. Arrays may be on any backend, and they broadcast.
    variance : float or array of shape (d,), default=1.0
        The noise variance, or the population's variances if the direction is uniformly random.

    Returns
    -------
    float or array
        The strength ℓ, or 0 inside the bulk. In unit noise the variance along the spike is 1 +
        ℓ.

    Raises
    ------
    ValueError
        If `ratio` or `variance` is not positive.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.spike_strength(2.5, 0.25):.3f}")
    1.000
    """
    noise = _create_noise_model(variance)

    def invert_limit(backend: Backend, x: Array, ratio: Array) -> Array:
        return noise.unit * noise.estimate_strength(backend, x / noise.unit, ratio)

    return apply_elementwise(invert_limit, eigenvalue, _validate_ratio(ratio))


@dataclass(frozen=True)
class Semicircle(Law):
    """The limiting eigenvalue distribution of a Wigner matrix: √(4 − x²)/2π on [−2, 2].

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.Semicircle().cdf(0):.3f}")
    0.500
    """

    def support(self) -> tuple[float, float]:
        return -2.0, 2.0

    def _pdf(self, backend: Backend, x: Array) -> Array:
        return backend.xp.sqrt(backend.clamp_min((2 - x) * (2 + x), 0.0)) / (2 * math.pi)

    def _cdf(self, backend: Backend, x: Array) -> Array:
        xp = backend.xp
        angle = 2 * xp.acos(-xp.clip(x, -2.0, 2.0) / 2)
        return (angle - xp.sin(angle)) / (2 * math.pi)

    def _sf(self, backend: Backend, x: Array) -> Array:
        return self._cdf(backend, -x)

    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        tail = backend.xp.minimum(lower_tail, upper_tail)
        x = bisect_root(lambda x: self._cdf(backend, x) < tail, tail, -2.0, 0.0)
        return backend.xp.where(lower_tail < upper_tail, x, -x)


def wigner_eigenvalue(strength: Any) -> Array:
    """Compute the limit of the largest eigenvalue of a spiked Wigner matrix.

    Parameters
    ----------
    strength : float or array
        The strength θ ≥ 0, on any backend. The threshold is 1.

    Returns
    -------
    float or array
        θ + 1/θ, or the edge 2 below the threshold.

    Raises
    ------
    ValueError
        If `strength` is negative.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.wigner_eigenvalue(2):.3f}")
    2.500
    """

    def compute_limit(backend: Backend, theta: Array) -> Array:
        theta = _clamp_strength(backend, theta, 1.0)
        return theta + 1 / theta

    return apply_elementwise(compute_limit, strength)


def wigner_overlap(strength: Any) -> Array:
    """Compute the limiting squared cosine between a Wigner matrix's spike and eigenvector.

    Parameters
    ----------
    strength : float or array
        The strength θ ≥ 0, on any backend. The threshold is 1.

    Returns
    -------
    float or array
        1 − 1/θ², or 0 below the threshold.

    Raises
    ------
    ValueError
        If `strength` is negative.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.wigner_overlap(2):.3f}")
    0.750
    """
    return apply_elementwise(
        lambda backend, theta: 1 - _clamp_strength(backend, theta, 1.0) ** -2, strength
    )


class _Limits(NamedTuple):
    eigenvalue: Array
    overlap: Array
    left_overlap: Array


class _WhiteNoise:
    """Closed forms. Both classes of noise work in the `unit` of their largest variance."""

    def __init__(self, unit: float) -> None:
        self.unit = unit

    def compute_threshold(self, backend: Backend, ratio: Array) -> Array:
        return backend.xp.sqrt(ratio)

    def compute_limits(self, backend: Backend, strength: Array, ratio: Array) -> _Limits:
        root = self.compute_threshold(backend, ratio)
        s = _clamp_strength(backend, strength, root)
        bias = 1 + root * (root / s)
        slope = 1 - (root / s) ** 2
        return _Limits((1 + s) * bias, slope / bias, slope / (1 + 1 / s))

    def estimate_strength(self, backend: Backend, x: Array, ratio: Array) -> Array:
        xp, root = backend.xp, self.compute_threshold(backend, ratio)
        low, high = (1 - root) ** 2, (1 + root) ** 2
        return xp.where(x > high, root + (x - high + xp.sqrt(x - high) * xp.sqrt(x - low)) / 2, 0.0)


class _ColoredNoise:
    """The spike makes a population eigenvalue α, with ℓ·∫1/(α − t) dH = 1, which maps to ψ(α)."""

    def __init__(self, population: Population) -> None:
        self._population = population
        self.unit = population.unit

    def compute_threshold(self, backend: Backend, ratio: Array) -> Array:
        critical = self._population.find_critical_alpha(backend.to_host(ratio))
        return backend.asarray(self._compute_strength(critical))

    def compute_limits(self, backend: Backend, strength: Array, ratio: Array) -> _Limits:
        population, ratio = self._population, backend.to_host(ratio)
        host_strength = backend.to_host(_clamp_strength(backend, strength, 0.0))
        critical = population.find_critical_alpha(ratio)
        is_above = host_strength > self._compute_strength(critical)
        finite = np.minimum(host_strength, _MAX_FINITE_STRENGTH)
        upper_bound = np.where(is_above, 1 + finite, critical)
        alpha = bisect_root(
            lambda alpha: self._compute_strength(alpha) < finite, finite, critical, upper_bound
        )
        s = self._compute_strength(alpha)
        eigenvalue = population.compute_psi(alpha, ratio)
        population_overlap = 1 / (
            s * s * population.compute_mean(lambda a, t: (a - t) ** -2, alpha)
        )
        slope = np.where(is_above, np.maximum(population.compute_psi_slope(alpha, ratio), 0), 0.0)
        overlap = population_overlap * alpha * slope / eigenvalue
        left_overlap = overlap * eigenvalue * s / alpha**2
        eigenvalue = np.where(host_strength > _MAX_FINITE_STRENGTH, host_strength, eigenvalue)
        overlaps = (np.minimum(x, 1.0) for x in (overlap, left_overlap))
        return _Limits(*map(backend.asarray, (eigenvalue, *overlaps)))

    def estimate_strength(self, backend: Backend, x: Array, ratio: Array) -> Array:
        population, x, ratio = self._population, backend.to_host(x), backend.to_host(ratio)
        critical = population.find_critical_alpha(ratio)
        is_outside = x > population.compute_psi(critical, ratio)
        upper_bound = np.where(is_outside, x, critical)
        alpha = bisect_root(
            lambda a: population.compute_psi(a, ratio) < x, x, critical, upper_bound
        )
        strength = np.where(is_outside, self._compute_strength(alpha), 0.0)
        return backend.asarray(np.where(x > _MAX_FINITE_STRENGTH, x, strength))

    def _compute_strength(self, alpha: Any) -> Any:
        return 1 / self._population.compute_mean(lambda a, t: 1 / (a - t), alpha)


def _clamp_strength(backend: Backend, strength: Array, threshold: Any) -> Array:
    """Raise strengths to the threshold. Each limit is continuous there, and constant below it."""
    if bool(backend.xp.any(strength < 0)):
        raise ValueError("strength must not be negative: it is the variance added to the noise's.")
    return backend.xp.where(strength > threshold, strength, threshold)


def _compute_limit(name: str, strength: Any, ratio: Any, variance: Any) -> Array:
    """Evaluate the field `name` of `_Limits`, in the units of `variance`."""
    noise = _create_noise_model(variance)
    unit = noise.unit if name == "eigenvalue" else 1.0

    def evaluate_limit(backend: Backend, strength: Array, ratio: Array) -> Array:
        return unit * getattr(noise.compute_limits(backend, strength / noise.unit, ratio), name)

    return apply_elementwise(evaluate_limit, strength, _validate_ratio(ratio))


def _create_noise_model(variance: Any) -> _WhiteNoise | _ColoredNoise:
    if len(np.shape(variance)):
        return _ColoredNoise(Population(validate_variances(variance, "variance")))
    return _WhiteNoise(check_number("variance", variance, above=0))


def _validate_ratio(ratio: Any) -> Any:
    if not len(np.shape(ratio)):
        return check_number("ratio", ratio, above=0)
    host_ratio = asarray(ratio, "numpy")
    for extreme in (host_ratio.min(initial=1), host_ratio.max(initial=1)):
        check_number("ratio", float(extreme), above=0)
    return ratio
