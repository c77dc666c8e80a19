"""A matrix of low rank from a noisy copy, by optimal shrinkage of the singular values.

The noise variance of each column can be estimated from its residual after the signal's components.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from karhunen._arguments import check_flag, check_number
from karhunen._backend import Array, Floats, preserve_jax_type
from karhunen._data.checks import check_result
from karhunen._data.inputs import as_rows
from karhunen._data.moments import Weights
from karhunen._data.source import RowSource, enter_data_context
from karhunen._execution.budget import require_result_memory
from karhunen.rmt._laws.limits import spike_overlap, spike_strength
from karhunen.rmt._spectrum import NormalizedData

_MIN_COLUMN_COUNT = 10  # Fewer columns cannot tell a column's own noise from a component.
# The variance of the log noise variances below which whitening gains nothing.
_MIN_LOG_VARIANCE_SPREAD = 0.02
_SIGNIFICANCE = 5  # In standard errors.
_MAX_SHARED_RATIO = 1.5  # A component's sum of squares in the other columns, over that by chance.
_MIN_CORRELATION = 0.3  # Of the log noise variances in the even rows and in the odd rows.
_LOG_VARIANCE_TOL = 0.05  # Of the log noise variances.
_EPS = float(np.finfo(np.float64).eps)

_MIN_ROW_COUNT = 4  # Fewer nonzero rows cannot give a noise level after centring.
_MAX_WHITENING_STEPS = 12
_MAX_CANCELLATION = 1e8  # The eigenvalue over the noise variance up to which sums are subtracted.


class ColumnFit(NamedTuple):
    """What `rank` components leave of each nonzero column.

    Attributes
    ----------
    total, residual : the sums of squares before and after the components are removed
    leverage : the squared norm of the column's loadings
    residual_fraction : the fraction of the column's noise that the residual has
    unique_squares : the sum of squares after regressing on all other columns, if n ≥ 2d
    """

    rank: int
    total: Floats
    residual: Floats
    leverage: Floats
    residual_fraction: Floats
    unique_squares: Floats | None

    @property
    def log_variances(self) -> Floats:
        """Of the noise, up to a constant."""
        squares = self.residual.clip(_EPS**2 * self.total)
        return np.asarray(np.log(squares / self.residual_fraction.clip(_EPS)))


@preserve_jax_type
def denoise(X: Any, *, noise_variance: float | None = None, center: bool = False) -> Array:
    """Estimate the signal in X = signal of low rank + noise, with the least squared error.

    With β = d/n and in units of √(n·noise_variance), each singular value y becomes √((y² − β − 1)²
    − 4β)/y if it exceeds 1 + √β, and 0 otherwise. As the matrix grows, no other function of the
    singular values has a smaller error.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The data. Rows and columns of zeros are left out, and stay 0. The noise of the other
        rows must have one scale.
    noise_variance : float, optional
        The variance of every entry of the noise, which turns whitening off. By default it is
        estimated from the median singular value, which needs a rank well under min(n, d)/2. If
        at least half of the singular values are 0, there is no noise, and the result is a copy
        of X.
    center : bool, default=False
        Whether to subtract the columns' means first, and add them back afterwards.

    Returns
    -------
    array of shape (n, d)
        The estimate, on the backend and in the float dtype of X.

    Raises
    ------
    ValueError
        If X is not finite, or has under 3 singular values and `noise_variance` is None.
    MemoryError
        If the result exceeds the memory, or the scratch exceeds the budget.

    Notes
    -----
    With at least ten columns, those whose noise variances differ by more than chance are whitened
    first, and scaled back afterwards. A column that is correlated with no other counts as noise,
    however large it is.

    It decomposes the Gram matrix of the shorter axis in float64, or uses a QR decomposition where
    squaring would lose the noise to rounding. For n ≥ d that costs about n·d² + 10·d³ operations,
    and scratch for a few d × d matrices. Whitening repeats it a few times.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen import rmt
    >>> X = 1 + np.random.default_rng(0).standard_normal((60, 40))
    >>> print(np.mean((rmt.denoise(X) - 1) ** 2) < 0.1)
    True
    """
    rows = as_rows(X)
    backend, (n, d) = rows.backend, rows.shape
    center = check_flag("center", center)
    if noise_variance is not None:
        noise_variance = check_number("noise_variance", noise_variance, above=0)
    require_result_memory(backend, n * rows.row_bytes, "The denoised matrix", "Pass a part of X")

    with enter_data_context(rows, "denoise") as rows:
        data = NormalizedData.from_rows(rows, center)
        if (weights := _find_nonempty_rows(rows)) is not None:
            data = NormalizedData.from_rows(rows, center, weights)
        if min(data.shape) == 0:
            return rows.collect()
        result = backend.empty((n, d), rows.dtype)
        if (fit := _shrink_into(result, data, noise_variance)) is None:
            return rows.collect()
        if noise_variance is None:
            _whiten_and_shrink_into(result, data, fit)
        return check_result(backend, result, "The denoised matrix", "Rescale X")


def _find_nonempty_rows(rows: RowSource) -> Weights:
    """0 for each row of zeros and 1 for the others, or None to keep all the rows."""
    backend = rows.backend
    if rows.is_array and backend.xp.all(rows.transpose().read_block(slice(0, 1)) != 0):
        return None
    # Only zeros have a random combination of exactly 0, and a product keeps X sparse.
    random = np.random.default_rng(0).uniform(1, 2, (rows.width, 2))
    combinations = rows.matmul(backend.asarray(random, rows.dtype)).collect()
    is_nonempty = backend.to_host(backend.xp.any(combinations != 0, axis=1))
    return 1.0 * is_nonempty if _MIN_ROW_COUNT <= is_nonempty.sum() < len(rows) else None


def _whiten_and_shrink_into(result: Array, data: NormalizedData, fit: ColumnFit) -> None:
    """Alternate between the columns' noise scales and the estimate, while the scales change."""
    log_variances, max_rank = estimate_log_variances(data, fit, result), fit.rank
    for step in range(_MAX_WHITENING_STEPS):
        if log_variances is None:
            return
        data = data.whiten_columns(log_variances)
        # In sparse data, a further component can fit a few columns exactly. Their weights, and
        # with them the rank, would then grow without bound.
        if (refit := _shrink_into(result, data, None, max_rank if step else math.inf)) is None:
            return
        log_variances, max_rank = refine_log_variances(data, refit), max(max_rank, refit.rank)


def _shrink_into(
    result: Array, data: NormalizedData, noise_variance: float | None, max_rank: float = math.inf
) -> ColumnFit | None:
    """Write the estimate into `result`, unless there is no noise or its rank exceeds `max_rank`."""
    backend, xp, (n, d) = data.source.backend, data.source.backend.xp, data.source.shape

    def estimate_bulk_level(values: Floats) -> float:
        """Smaller eigenvalues are shrunk to 0, so their own digits do not matter."""
        if noise_variance is None:
            return float(values[len(values) // 2])
        return max(data.shape) * data.estimate_noise_variance(values, noise_variance)

    is_wide = n < d and data.source.can_transpose
    tall = data.to_rows(transposed=is_wide)
    values, vectors = data.compute_spectrum(tall, estimate_bulk_level)
    if (variance := data.estimate_noise_variance(values, noise_variance)) == 0:
        return None
    shape = data.get_noise_shape(values)
    factors = backend.asarray(_compute_shrinkage_factors(values / variance, shape))
    rank, eigenvalues = factors.shape[0], backend.asarray(values)
    if rank > max_rank:
        return None
    signal = vectors[:, :rank]
    row_mask = None if data.weights is None else backend.asarray(data.weights)
    # A unit of 0 keeps rounding from moving a constant column.
    scales = 1 if data.scales is None else data.scales
    units = backend.to_float64(data.norms > 0) * data.unit * scales
    residual, leverage = (backend.empty((d,), xp.float64) for _ in range(2))

    def restore_rows(block: Array, span: slice) -> Array:
        block = (block @ signal * factors) @ (signal.mT * units)
        block += data.mean
        return block if row_mask is None else block * row_mask[span][:, None]

    def restore_columns(block: Array, span: slice) -> Array:
        """Also record the columns' statistics, which saves a pass."""
        scores = block @ signal
        leverage[span] = scores**2 @ (1 / eigenvalues[:rank])
        if values[0] < _MAX_CANCELLATION * variance:
            residual[span] = data.norms[span] ** 2 - backend.compute_squared_norms(scores)
        else:
            residual[span] = backend.compute_squared_norms(block - scores @ signal.mT)
        block = (scores * factors * units[span][:, None]) @ signal.mT
        block += data.mean[span][:, None]
        return block if row_mask is None else block * row_mask

    unique_squares = None
    if is_wide:
        tall.map_with_index(restore_columns, dtype=result.dtype).collect(result.mT)
        residual_fraction = 1 - leverage
    else:
        tall.map_with_index(restore_rows, dtype=result.dtype).collect(result)
        squares = vectors**2
        residual = squares[:, rank:] @ eigenvalues[rank:]
        leverage = xp.sum(squares[:, :rank], axis=1)
        # With enough rows, a null eigenvalue is a dependency, which takes a part of the noise.
        residual_fraction = (
            xp.sum(squares[:, rank:], axis=1) if data.shape[0] >= data.shape[1] else 1 - leverage
        )
        if len(values) == data.shape[1] <= data.shape[0] / 2:
            unique_squares = 1 / backend.to_host(squares @ (1 / eigenvalues))[data.nonzero_columns]
    del tall
    is_nonzero = backend.to_host(data.norms) > 0
    residual, leverage, residual_fraction = (
        backend.to_host(x)[is_nonzero] for x in (residual, leverage, residual_fraction)
    )
    total = backend.to_host(data.norms)[is_nonzero].clip(1e-100) ** 2
    return ColumnFit(rank, total, residual, leverage, residual_fraction, unique_squares)


def _compute_shrinkage_factors(values: Floats, shape: tuple[int, int]) -> Floats:
    """Shrunk over observed, for the singular values above the bulk of unit noise of this shape.

    `values` are their squares. The best singular value is the signal's own, times the cosines
    that the left and the right singular vectors make with the signal's.
    """
    n, d = shape
    strengths = spike_strength(values / n, d / n)
    strengths = strengths[strengths > 0]
    right = spike_overlap(strengths, d / n)
    left = spike_overlap(strengths * (n / d), n / d)
    return np.asarray(np.sqrt(n * strengths / values[: len(strengths)] * left * right))


def estimate_log_variances(data: NormalizedData, fit: ColumnFit, estimate: Array) -> Floats | None:
    """The logarithms of the noise variances, or None unless they differ by more than chance.

    `fit` and `estimate` (n, d) are those that assume one noise variance.
    """
    d, degrees = len(fit.total), data.shape[0] - fit.rank
    if d < _MIN_COLUMN_COUNT or degrees < 2:
        return None
    is_unshared = _find_unshared(fit, degrees)
    # The logarithm of a χ² variable has a variance of about 2/(degrees − 1).
    max_spread = (
        2 / (degrees - 1) * (1 + _SIGNIFICANCE * math.sqrt(2 / d)) + _MIN_LOG_VARIANCE_SPREAD
    )
    if not is_unshared.any() and (
        fit.log_variances.var() <= max_spread or not _is_reproducible(data, estimate)
    ):
        return None
    # With many rows, even a slightly noisier column is a component, and would remain one.
    if fit.unique_squares is not None:
        return np.log(fit.unique_squares)
    return np.where(is_unshared, np.log(fit.total), fit.log_variances)


def refine_log_variances(data: NormalizedData, fit: ColumnFit) -> Floats | None:
    """The same for whitened data, or None once they have converged to one value."""
    is_unshared = _find_unshared(fit, max(1, data.shape[0] - fit.rank))
    logarithms = np.where(is_unshared, np.log(fit.total), fit.log_variances)
    return logarithms if logarithms.std() > _LOG_VARIANCE_TOL else None


def _find_unshared(fit: ColumnFit, degrees: int) -> Array:
    """Mark the columns whose noise has become a component, and left no residual to measure.

    Unlike a signal, it explains no more of the other columns than a random direction would.
    """
    expected_squares = fit.residual.sum() / degrees
    max_ratio = _MAX_SHARED_RATIO + _SIGNIFICANCE * math.sqrt(2 / len(fit.total))
    return (fit.leverage > 0.5) & ((1 - fit.leverage) * fit.total < max_ratio * expected_squares)


def _is_reproducible(data: NormalizedData, estimate: Array) -> bool:
    """Whether two halves of the rows agree on which columns are noisier, in one pass.

    Rare events in noise of one variance also spread the residuals, but independently in each half.
    """
    backend = data.source.backend
    weights = np.ones(len(data.source)) if data.weights is None else data.weights
    halves = backend.asarray(weights * (np.cumsum(weights) % 2 == np.c_[[0, 1]]))

    def sum_squares(block: Array, span: slice) -> Array:
        fitted = (backend.to_float64(estimate[span, :]) - data.mean) / data.unit
        return halves[:, span] @ (block - fitted) ** 2

    sums = backend.to_host(data.to_rows().reduce_blocks(sum_squares))[:, data.nonzero_columns]
    logarithms = np.log(sums.clip(np.finfo(np.float64).tiny))
    covariance = np.cov(logarithms)
    return bool(covariance[0, 1] > _MIN_CORRELATION * np.trace(covariance) / 2)
