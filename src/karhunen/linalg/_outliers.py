"""The outlier threshold of linear and kernel PCA: a quantile of leave-one-out errors.

A training row pulls the subspace towards itself, so its error is smaller than a new row's. Removing
it is a rank-one downdate of the scatter matrix, which is approximated in two steps. At fit time,
`estimate_leave_one_out_errors` corrects each row as if the discarded eigenvalues were negligible.
When a threshold is needed, `ResidualSpectrum` corrects all rows for the size of those eigenvalues.
"""

import math
from dataclasses import dataclass

import numpy as np

from karhunen._arguments import check_number
from karhunen._backend import HOST, Array, Backend, Floats
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.linalg._results import compute_quantiles

SAMPLE_ROW_BOUNDS = (2000, 10_000)
"""The minimum and maximum size of the sample of training rows whose errors are stored."""

GRAM_ROW_COUNT = 128
"""The maximum number of rows whose residuals `ResidualSpectrum` needs."""

# A row that has a component to itself has a leverage of 1, to the solver's tolerance.
_MIN_LEVERAGE_GAP = 1e-2
_TAIL_LENGTH = 10
_LEVEL_COUNT = 32  # The number of values that represent the discarded eigenvalues.
_BISECTION_STEPS = 52


@register_schema(
    "residual-spectrum",
    eigenvalues=DeviceArray("_", "float64"),
    errors=DeviceArray("_", "float64"),
    gram_norm=DeviceArray("_", "float64"),
    row_count=Scalar(int),
    dimension=Scalar(int),
)
@dataclass(frozen=True)
class ResidualSpectrum:
    """What determines the first two moments of the discarded eigenvalues.

    Attributes
    ----------
    eigenvalues : (k,), the kept eigenvalues of the scatter of `row_count` rows
    errors : (s,), the squared norms of the residuals of s sampled rows, in the same units
    gram_norm : (1,), the Frobenius norm of those residuals' Gram matrix
    dimension : the maximum number of positive eigenvalues
    """

    eigenvalues: Array
    errors: Array
    gram_norm: Array
    row_count: int
    dimension: int

    def compute_correction(self, backend: Backend) -> float:
        """An average row's leave-one-out error over its `estimate_leave_one_out_errors`.

        The discarded eigenvalues are modelled by a beta distribution on (0, λₖ) with their moments.
        """
        from scipy.special import betaincinv

        values, errors, norm = map(backend.to_host, (self.eigenvalues, self.errors, self.gram_norm))
        values, n, s = values[values > 0], self.row_count, len(errors)
        discarded_count = self.dimension - len(values)
        if len(values) == 0 or discarded_count < 1 or s < 2 or not errors.sum() > 0:
            return 1.0
        values, errors, norm = (x / values[-1] for x in (values, errors, norm))
        diagonal_squares = errors @ errors
        squares = diagonal_squares + (norm[0] ** 2 - diagonal_squares) * (n - 1) / (s - 1)
        mean = min(n * errors.mean() / discarded_count, 0.999)  # Σλ over their count.
        weighted_mean = np.clip(squares / errors.sum(), mean + 1e-6, 1 - 1e-6)  # Σλ²/Σλ.
        concentration = (1 - mean) / (weighted_mean - mean) - 1
        # Each level holds an equal part of the variance, which adds 1 to the first parameter.
        count = min(_LEVEL_COUNT, discarded_count)
        probabilities = (np.arange(count) + 0.5) / count
        levels = betaincinv(mean * concentration + 1, (1 - mean) * concentration, probabilities)
        error = errors.mean(keepdims=True)
        exact = _solve_downdate(values, levels * (1 - 1e-9 * probabilities[::-1]), error[0], n)
        approximate = estimate_leave_one_out_errors(
            HOST, error, np.sqrt(values / n)[None], values**-0.5, n
        )
        correction = exact / float(approximate[0])
        return correction if math.isfinite(correction) else 1.0


def estimate_leave_one_out_errors(
    backend: Backend, errors: Array, scores: Array, inverse_roots: Array, row_count: int
) -> Array:
    """The squared distances (n,) that training rows would have from a fit without them.

    `errors` are their squared distances r² from the subspace, and `scores` (n, k) are their
    coordinates z in it. `inverse_roots` holds 1/√λ for the scatter's eigenvalues, or 0.

    On the span of the subspace and the row's residual, the downdated scatter drops the direction
    (z/λ, (1 − h)/r), with the leverage h = 1/n + Σ z²/λ. The row's squared length along it is
    r²/((1 − h)² + r²·Σ z²/λ²). For tall data that is regression's PRESS, r²/(1 − h)². For wide
    data the second term keeps it bounded.
    """
    squares = backend.apply_in_place("square", scores * inverse_roots)
    gaps = (1 - 1 / row_count) - squares @ backend.xp.ones_like(inverse_roots)
    gaps = backend.clamp_min(gaps, _MIN_LEVERAGE_GAP)
    return errors / (gaps * gaps + errors * (squares @ inverse_roots**2))


def compute_threshold(
    backend: Backend, errors: Array, spectrum: ResidualSpectrum | None, quantile: float
) -> float:
    """The error that a clean new row exceeds with probability 1 − `quantile`.

    `errors` are ascending, from `estimate_leave_one_out_errors`. Without a `spectrum`, as in a
    model saved before format 3, the threshold is their plain quantile.
    """
    level = np.array([check_number("quantile", quantile, above=0, below=1 + 1e-15)])
    if spectrum is None:
        return float(compute_quantiles(backend, errors, level)[0])
    # n errors cut the line into n + 1 equally likely intervals, so each end gets one more entry.
    # The last extends an exponential tail, whose scale is that of the largest errors.
    ordered = backend.to_host(errors)
    tail = ordered[-_TAIL_LENGTH:]
    extended = np.r_[ordered[0], ordered, tail[-1] + 1.5 * (tail.mean() - tail[0])]
    return float(np.quantile(extended, level)[0]) * spectrum.compute_correction(backend)


def _solve_downdate(leading_values: Floats, levels: Floats, error: float, n: int) -> float:
    """The leave-one-out error of a row with the scores √(λ/n), and `error` spread over `levels`.

    The downdated scatter has an eigenvalue μ under each of the ascending levels, which solves
    Σ z²/(λ − μ) = 1 − 1/n. The row's squared length along its eigenvector is 1/Σ z²/(λ − μ)².
    """
    values = np.r_[leading_values, levels]
    squares = np.r_[leading_values / n, np.full(len(levels), error / len(levels))]
    # The kept axes add less than k/n ≤ 1 − 2/n to the sum, which bounds the lowest root.
    low, high = np.r_[-n * error, levels[:-1]], levels
    for _ in range(_BISECTION_STEPS):
        roots = (low + high) / 2
        is_above = (1 / (values - roots[:, None])) @ squares > 1 - 1 / n
        low, high = np.where(is_above, low, roots), np.where(is_above, roots, high)
    return float(np.sum(1 / ((values - roots[:, None]) ** -2.0 @ squares)))
