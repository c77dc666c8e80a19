"""A `CentredQR` at the speed of one symmetric product, and that of a given covariance matrix."""

import math

from karhunen._backend import Array, Backend
from karhunen._data.checks import check_finite, check_symmetric
from karhunen._data.moments import Weights, compute_cross_product, sum_columns
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen.linalg._moments import CentredQR, Moments, require_summary_memory
from karhunen.linalg._precision import (
    compute_correlation_matrix,
    compute_gram_spectrum,
    estimate_gram_error,
    try_accurate_cholesky,
)
from karhunen.linalg._results import resolve_tolerance
from karhunen.linalg._scaling import has_squares_in_range

_FLOAT64_ASPECT = 20  # Up to this n/d, a product in float64 costs less than a second pass.


def try_compute_moments(rows: Rows, weights: Weights = None) -> tuple[Moments, Array] | None:
    """The moments and the norms of the columns' deviations, or None if squaring left the range."""
    xp = rows.backend.xp
    moments = Moments.of_rows(rows, weights)
    norms = xp.sqrt(xp.abs(xp.linalg.diagonal(moments.scatter)))
    return (moments, norms) if has_squares_in_range(rows, moments.mean, norms) else None


def summarize_rows(rows: Rows, weights: Weights = None) -> CentredQR:
    """A summary whose variance in every direction is right to the dtype's default tolerance."""
    return RowSummarizer(rows, weights).compute_summary()


class RowSummarizer:
    """`summarize_rows` in two steps, for a caller that may need only the first pass.

    The summary is the Cholesky factor of the scatter. Directions in which the columns nearly cancel
    lose their digits in that, and are measured again in a second, thinner pass in float64.

    Attributes
    ----------
    moments : those of the first pass, or None for wide, small or extreme data, which use QR
    product_error : the error in an entry of their scatter, over the norms of its two columns
    """

    def __init__(self, rows: Rows, weights: Weights = None) -> None:
        backend, (n, d) = rows.backend, rows.shape
        require_summary_memory(backend, min(n, d), d)
        self._tol = resolve_tolerance(None, backend, rows.dtype)
        first_pass = None
        if n > d and n * d > backend.profile.small_entries:
            if n < _FLOAT64_ASPECT * d:
                rows = rows.astype(backend.xp.float64)
            first_pass = try_compute_moments(rows, weights)
        self._rows = rows
        self._weights = weights
        self._first_pass = first_pass or CentredQR.from_unvalidated_rows(rows, weights)
        self.moments = None if first_pass is None else first_pass[0]
        self.product_error = estimate_gram_error(backend, rows.product_dtype)

    def compute_summary(self) -> CentredQR:
        if isinstance(self._first_pass, CentredQR):
            return self._first_pass
        moments, norms = self._first_pass
        factor = self._factorize_correlations(moments, norms)
        return CentredQR(moments.count, moments.mean, moments.remainder, factor * norms)

    def _factorize_correlations(self, moments: Moments, norms: Array) -> Array:
        rows, backend, xp = self._rows, self._rows.backend, self._rows.backend.xp
        d = rows.width
        correlations = compute_correlation_matrix(backend, moments.scatter, norms)
        upper = try_accurate_cholesky(backend, correlations, rows.product_dtype, self._tol)
        if upper is not None:
            return upper

        spectrum = compute_gram_spectrum(backend, correlations, rows.product_dtype)
        axes = spectrum.vectors
        accurate_count = min(int(xp.count_nonzero(spectrum.is_accurate(self._tol))), d - 1)
        inverses = xp.where(norms > 0, 1 / norms, 0.0)
        inaccurate_axes = axes[:, accurate_count:] * inverses[:, None]
        cross, gram = _compute_float64_products(rows, self._weights, moments, inaccurate_axes)
        rotated = backend.eye(d) * spectrum.values
        rotated[:, accurate_count:] = axes.mT @ (cross * inverses[:, None])
        rotated[accurate_count:, :accurate_count] = rotated[:accurate_count, accurate_count:].mT
        rotated[accurate_count:, accurate_count:] = gram
        return _compute_square_root(backend, rotated, 0.0)[0] @ axes.mT


def summarize_covariance(S: RowSource, count: int, mean: Array) -> CentredQR:
    """The summary of `count` rows whose covariance, with the divisor `count`, is S."""
    backend, eps = S.backend, S.backend.get_eps(S.dtype)
    check_symmetric(S, check_finite(S, "S"), "S")
    require_summary_memory(backend, len(S), len(S))
    covariance = S.astype(backend.xp.float64).collect()
    factor, min_ratio = _compute_square_root(backend, covariance, 10 * eps)
    if min_ratio < -100 * eps:
        raise ValueError(
            "S must be positive semidefinite, as a covariance is, and it has a negative "
            f"eigenvalue ({min_ratio:.2g} of the largest, as a correlation matrix). Check its "
            "entries. If they were rounded, set its negative eigenvalues to 0."
        )
    return CentredQR(count, mean, 0 * mean, math.sqrt(count) * factor)


def _compute_square_root(backend: Backend, scatter: Array, cutoff: float) -> tuple[Array, float]:
    """R with RᵀR = scatter, and the least eigenvalue of the correlations over their largest.

    Eigenvalues under `cutoff` times the largest count as 0.
    """
    xp = backend.xp
    norms = xp.sqrt(xp.abs(xp.linalg.diagonal(scatter)))
    divisors = xp.where(norms > 0, norms, 1.0)
    values, vectors = backend.eigh(scatter / divisors / divisors[:, None])
    largest = float(xp.max(xp.abs(values))) or 1.0
    roots = xp.sqrt(xp.where(values > cutoff * largest, values, 0.0))
    return roots[:, None] * vectors.mT * norms, float(values[-1]) / largest


def _compute_float64_products(
    rows: Rows, weights: Weights, moments: Moments, directions: Array
) -> tuple[Array, Array]:
    """XᵀWZ and ZᵀWZ in float64, for the centred X, the weights W and Z = X @ directions."""
    backend = rows.backend

    def compute_block_products(block: Array, span: slice) -> tuple[Array, Array, Array]:
        block = backend.to_float64(block) - moments.mean
        z = block @ directions
        weighted = z if weights is None else z * backend.asarray(weights[span, None])
        cross = compute_cross_product(backend, block, weighted)
        return cross, compute_cross_product(backend, z, weighted), sum_columns(backend, weighted)

    nbytes = 16 * math.prod(directions.shape)
    cross, gram, sums = rows.reduce_blocks(
        compute_block_products, row_scratch=8 * rows.width, summary_bytes=nbytes
    )
    return cross - moments.remainder[:, None] * sums, gram - sums.mT * sums / moments.count
