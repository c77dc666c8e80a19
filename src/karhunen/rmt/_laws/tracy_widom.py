"""The law of the largest eigenvalue of noise, computed from Fredholm determinants.

With K the integral operator of kernel Ai(x + y + s) on (0, ∞), the distribution functions are
F₁(s) = det(I − K) and F₂(s) = det(I − K²). Gauss-Legendre quadrature gives K's eigenvalues. The
function g = log(−log F) is smooth through both tails, so it is computed once, and then evaluated
by piecewise Chebyshev interpolation.

References
----------
Bornemann (2010), "On the numerical evaluation of Fredholm determinants", Mathematics of
Computation 79(270).
Ma (2012), "Accuracy of the Tracy-Widom limits for the extreme eigenvalues in white Wishart
matrices", Bernoulli 18(1).
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpy.typing import NDArray

from karhunen._arguments import check_count
from karhunen._backend import HOST, Array, Backend
from karhunen.rmt._laws.base import Law, bisect_root

# The edges of the intervals on which g comes from the determinant. Left of the first, K's largest
# eigenvalue is too close to 1 for float64, so an asymptotic expansion is used down to
# _MIN_ARGUMENT. Right of the last, the survival function underflows to 0.
_EDGES = np.array([-7.5, -6, -4, -2, 0, 2, 4, 8, 16, 32, 64, 112.0])
_MIN_ARGUMENT = -30.0
_CHEBYSHEV_DEGREE = 20
_QUADRATURE_NODES = 44


@dataclass(frozen=True)
class TracyWidom(Law):
    """The limiting law of the largest eigenvalue of real or complex noise.

    It is computed from Fredholm determinants on first use. `sf` is accurate to about ten digits
    until it underflows. `cdf` is accurate to 1e-13, and in its far lower tail to about four digits.

    Parameters
    ----------
    beta : {1, 2}, default=1
        1 for real entries, 2 for complex entries.

    Raises
    ------
    ValueError
        If `beta` is not 1 or 2.

    Examples
    --------
    >>> from karhunen import rmt
    >>> print(f"{rmt.TracyWidom().isf(0.05):.3f}")
    0.979
    """

    beta: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.beta, bool) or self.beta not in (1, 2):
            raise ValueError(f"beta={self.beta!r} must be 1 (real data) or 2 (complex data).")

    def support(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def scaling(self, n_samples: int, n_features: int) -> tuple[float, float]:
        """Compute the constants with which (λ₁ − centre)/scale follows this law at finite size.

        λ₁ is the largest eigenvalue of XᵀX/n for n × d unit noise. For real data, subtracting ½
        from n and d (Ma, 2012) leaves an error of order min(n, d)^(−2/3).

        Parameters
        ----------
        n_samples, n_features : int
            The shape n × d. For data whose mean was subtracted, pass n − 1.

        Returns
        -------
        tuple of float
            The centre and the scale.

        Raises
        ------
        ValueError
            If a size is below 1.
        """
        n, d = check_count("n_samples", n_samples), check_count("n_features", n_features)
        a, b = (math.sqrt(size - (0.5 if self.beta == 1 else 0)) for size in (n, d))
        return (a + b) ** 2 / n, (a + b) * math.cbrt(1 / a + 1 / b) / n

    def _pdf(self, backend: Backend, x: Array) -> Array:
        g = self._evaluate_g(backend, x)
        slope = self._evaluate_g(backend, x, derivative=True)
        return -slope * backend.xp.exp(g - backend.xp.exp(g))

    def _cdf(self, backend: Backend, x: Array) -> Array:
        return backend.xp.exp(-backend.xp.exp(self._evaluate_g(backend, x)))

    def _sf(self, backend: Backend, x: Array) -> Array:
        return -backend.xp.expm1(-backend.xp.exp(self._evaluate_g(backend, x)))

    def _invert_cdf(self, backend: Backend, lower_tail: Array, upper_tail: Array) -> Array:
        xp = backend.xp
        g = xp.log(-xp.where(lower_tail < upper_tail, xp.log(lower_tail), xp.log1p(-upper_tail)))
        x = bisect_root(
            lambda x: self._evaluate_g(backend, x) > g, g, _MIN_ARGUMENT, float(_EDGES[-1])
        )
        return xp.where(lower_tail == 0, -math.inf, xp.where(upper_tail == 0, math.inf, x))

    def _evaluate_g(self, backend: Backend, x: Array, *, derivative: bool = False) -> Array:
        """g = log(−log F) or its derivative, by Clenshaw's recurrence on the interval of x."""
        xp = backend.xp
        edges, series = _build_interpolant(int(self.beta), derivative)
        x = xp.where(x > edges[0], xp.where(x < edges[-1], x, edges[-1]), edges[0])
        ends = backend.asarray(np.array(edges))
        table = backend.asarray(series)
        interval = xp.searchsorted(ends[1:-1], x)
        low, high = xp.take(ends, interval), xp.take(ends, interval + 1)
        t = (2 * x - low - high) / (high - low)
        first = second = xp.zeros_like(t)
        for degree in range(len(series) - 1, 0, -1):
            first, second = xp.take(table[degree, :], interval) + 2 * t * first - second, first
        return xp.take(table[0, :], interval) + t * first - second


@cache
def _build_interpolant(beta: int, derivative: bool) -> tuple[list[float], NDArray[np.float64]]:
    """The intervals' edges, and Chebyshev coefficients (degree, interval) of g or of g′."""
    edges = np.r_[_MIN_ARGUMENT, -15, _EDGES]
    if derivative:
        series = _build_interpolant(beta, False)[1]
        return edges.tolist(), chebyshev.chebder(series) * 2 / np.diff(edges)
    t = chebyshev.chebpts1(_CHEBYSHEV_DEGREE + 1)
    s = edges[:-1] + np.diff(edges) * (t[:, None] + 1) / 2
    with HOST.enter_scope():
        # The expansion's constant term is found by matching the determinant where they meet.
        joint = _EDGES[:1]
        exact = np.exp(_compute_g_by_determinant(beta, joint))
        constant = exact - _approximate_lower_tail(beta, joint)
        lower_tail = np.log(_approximate_lower_tail(beta, s[:, :2]) + constant)
        g = np.hstack([lower_tail, _compute_g_by_determinant(beta, s[:, 2:])])
        return edges.tolist(), chebyshev.chebfit(t, g, _CHEBYSHEV_DEGREE)


def _compute_g_by_determinant(beta: int, s: NDArray[np.float64]) -> Array:
    """g(s) from the Fredholm determinant.

    K decays as exp(−⅔·s^(3/2)). That factor is kept apart, so that nothing underflows.
    """
    from scipy.special import airy, airye

    def compute_decay(x: Array) -> Array:
        return 2 / 3 * np.maximum(x, 0) ** 1.5

    s = s[..., None]
    length = (1.5 * (compute_decay(s) + 36)) ** (2 / 3) - s  # Beyond it, Ai has fallen by e⁻³⁶.
    nodes, weights = legendre.leggauss(_QUADRATURE_NODES)
    i, j = np.tril_indices(_QUADRATURE_NODES)
    x = s + length * (nodes[i] + nodes[j] + 2) / 2
    scaled = np.piecewise(x, [x > 0], [lambda x: airye(x)[0], lambda x: airy(x)[0]])
    kernel = np.zeros((*s.shape[:-1], _QUADRATURE_NODES, _QUADRATURE_NODES))
    kernel[..., i, j] = (
        scaled * np.exp(compute_decay(s) - compute_decay(x)) * np.sqrt(weights[i] * weights[j])
    )
    scaled_powers = (np.linalg.eigvalsh(kernel) * length / 2) ** beta
    powers = scaled_powers * np.exp(-beta * compute_decay(s))
    # −log det(I − K^β) = Σ −log(1 − μ) over the eigenvalues μ of K^β, written as Σ μ·ratio.
    ratios = np.where(np.abs(powers) > 1e-17, -np.log1p(-powers) / powers, 1)
    return np.log((scaled_powers * ratios).sum(-1)) - beta * compute_decay(s[..., 0])


def _approximate_lower_tail(beta: int, s: NDArray[np.float64]) -> Array:
    """The asymptotic expansion of −log F(s) as s → −∞, without its constant term."""
    u = (-s) ** 1.5
    complex_case = u**2 / 12 + np.log(-s) / 8 - 3 / (64 * u**2)
    if beta == 2:
        return complex_case
    return complex_case / 2 + (u / 3 + 1 / (24 * u) + 73 / (1152 * u**3)) / math.sqrt(2)
