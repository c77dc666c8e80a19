"""Rounding error: that of a Gram matrix, extreme values, and the retry in float64.

Every estimator applies one rule to extreme values, such as fill values. If a float32 result may
have lost a variance to them, it is computed again in float64. If float64 loses it too, that is an
error. A variance is reported as 0 only where no extreme value can explain it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from karhunen._backend import Array, Backend, DType, get_backend
from karhunen._data.checks import check_finite
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen.linalg._moments import CentredQR
from karhunen.linalg._planning import plan_sample_size
from karhunen.linalg._scaling import compute_column_norms

# A spread is a root mean square deviation. One this many times the typical deviation is extreme.
_EXTREME_RATIO = 1e2
# The largest ratio of an extreme spread to an ordinary one that each method resolves in float64.
MAX_RATIO_SVD = 1e11
MAX_RATIO_EM = 1e8
MAX_RATIO_GRAM = 1e5

_COLUMN_GAP = 1e5  # Float32 keeps two digits of a column this much smaller than another.
_SAMPLE_ROWS = (5, 65)  # The minimum and the maximum.
_SAMPLE_ENTRIES = 2**15  # Wide data reduce the sample to as little as 1/4 of the maximum.


class GramSpectrum(NamedTuple):
    """The eigenpairs of a Gram matrix, largest first, and the error that forming it left in each.

    `column_squares` are the mean squared norms of the columns that make up each eigenvector.
    """

    values: Array
    vectors: Array
    errors: Array
    column_squares: Array

    @classmethod
    def from_eigenpairs(
        cls, backend: Backend, gram: Array, dtype: DType, values: Array, vectors: Array
    ) -> "GramSpectrum":
        """From the leading eigenpairs of a Gram matrix whose products were computed in `dtype`."""
        xp = backend.xp
        column_squares = xp.abs(xp.linalg.diagonal(gram)) @ vectors**2
        product_errors = estimate_gram_error(backend, dtype) * column_squares
        eigh_error = estimate_gram_error(backend, xp.float64) * values[0]
        return cls(values, vectors, product_errors + eigh_error, column_squares)

    def is_accurate(self, tol: float) -> Array:
        """Whether each eigenvalue has a relative error of at most `tol`."""
        return self.errors <= tol * self.values


def estimate_gram_error(backend: Backend, dtype: DType) -> float:
    """The error in an entry of XᵀX that was formed in `dtype`, over its two columns' norms."""
    return 10 * backend.get_eps(dtype)


def compute_gram_spectrum(backend: Backend, gram: Array, dtype: DType) -> GramSpectrum:
    """Decompose a float64 XᵀX whose products were computed in `dtype`.

    Squaring loses the small singular values. `is_accurate` reports which remain.
    """
    return GramSpectrum.from_eigenpairs(backend, gram, dtype, *backend.eigh(gram))


def compute_correlation_matrix(backend: Backend, scatter: Array, norms: Array) -> Array:
    """The scatter over its columns' `norms`. A column whose norm is 0 gets that of the identity."""
    inverses = backend.xp.where(norms > 0, 1 / norms, 0.0)
    correlations = backend.make_contiguous(scatter * inverses * inverses[:, None])
    backend.add_to_diagonal(correlations, backend.to_float64(norms == 0))
    return correlations


def try_accurate_cholesky(
    backend: Backend, correlations: Array, dtype: DType, tol: float
) -> Array | None:
    """R with RᵀR = correlations, if products in `dtype` leave every eigenvalue accurate to `tol`.

    A shifted factorisation shows that far faster than `eigh` does.
    """
    margin = estimate_gram_error(backend, dtype) / tol
    if not backend.is_definite(correlations - margin * backend.eye(correlations.shape[0])):
        return None
    return backend.cholesky(correlations).mT


def zero_constant_norms(
    backend: Backend, norms: Array, mean: Array, count: float, eps: Any
) -> Array:
    """The norms of the columns' deviations, with 0 for a column that varies only by rounding.

    An entry is rounded in proportion to its distance from 0. `eps` is that of the data's dtype.
    """
    xp = backend.xp
    return xp.where(norms <= xp.abs(mean) * (eps * math.sqrt(count)), 0.0, norms)


@dataclass(frozen=True)
class ExtremeValues:
    """The columns whose variance comes from extreme values, and the scale of their other entries.

    Attributes
    ----------
    is_extreme : (d,), bool
    spreads : (d,), the root mean square deviations of all the entries
    ordinary_centres, ordinary_spreads : (d,), the location and spread without the extreme values
    """

    is_extreme: Array
    spreads: Array
    ordinary_centres: Array
    ordinary_spreads: Array

    @classmethod
    def from_sample(
        cls, rows: RowSource, spreads: Array, min_ratio: float = _EXTREME_RATIO
    ) -> Self | None:
        """Compare `spreads` (d,) with a sample of `rows`. Return None if no column is extreme.

        A column is extreme if its spread is over `min_ratio` times the median deviation of its
        distinct values. A fill value then counts once, however many cells hold it. NaN is skipped.
        """
        return cls._from_values(rows, _sample_rows(rows, spreads), spreads, min_ratio)

    @classmethod
    def _from_values(
        cls, rows: Rows, sample: Array, spreads: Array, min_ratio: float
    ) -> Self | None:
        backend, xp, eps = rows.backend, rows.backend.xp, rows.backend.get_eps(rows.dtype)
        values = _sort_columns(sample)
        gaps = values[1:, :] - values[:-1, :]
        is_distinct = gaps > 4 * eps * xp.abs(values[1:, :])
        gap_counts = xp.count_nonzero(is_distinct, axis=0)
        small_counts = xp.count_nonzero(is_distinct & (gaps < spreads / min_ratio), axis=0)
        # Test two necessary conditions first, so that most data need no further sort.
        is_clustered = (small_counts > 0) & (2 * small_counts >= gap_counts)
        largest_varied = xp.max(xp.where(gap_counts > 1, spreads, 0.0))
        if not bool(xp.any(is_clustered | (spreads > _COLUMN_GAP * largest_varied))):
            return None

        distinct = xp.concat([values[:1, :], xp.where(is_distinct, values[1:, :], math.inf)])
        (centres,) = _compute_quantiles(distinct, 0.5)
        centres = xp.where(xp.isfinite(centres), centres, 0.0)
        medians, is_extreme = _compare_with_median(xp.abs(distinct - centres), spreads, min_ratio)
        deviations = xp.abs(values - centres)
        is_ordinary = deviations <= xp.minimum(spreads / min_ratio, _EXTREME_RATIO**2 * medians)
        deviations = xp.where(is_ordinary, deviations, 0.0)
        # Among many columns, a single small deviation occurs by chance unless it is far smaller.
        is_repeated = xp.count_nonzero(deviations, axis=0) > 1
        is_extreme &= is_repeated | (spreads > _COLUMN_GAP * medians)
        counts = backend.to_float64(xp.count_nonzero(values < math.inf, axis=0))
        ordinary = compute_column_norms(backend, deviations) / xp.sqrt(counts)
        ordinary = xp.where(is_extreme, ordinary, spreads)

        # A column of one value and one fill value has no ordinary scale, so it takes the others'.
        has_scale = is_extreme | (gap_counts > 1)
        scale = xp.max(xp.where(has_scale, ordinary, 0.0))
        threshold = scale * (min_ratio if bool(xp.any(is_extreme)) else _COLUMN_GAP)
        is_filled = ~has_scale & (spreads > threshold) & (scale > 0)
        if not bool(xp.any(is_extreme | is_filled)):
            return None
        centres = xp.where(is_filled, 0.0, centres)
        return cls(is_extreme | is_filled, spreads, centres, xp.where(is_filled, scale, ordinary))

    @classmethod
    def from_batch(
        cls, batch: RowSource, previous_summary: CentredQR | None, spreads: Array
    ) -> Self | None:
        """Find extreme values in a stream, given its last `batch` or a sample of its last rows.

        The ordinary rows may be those of `previous_summary` or those of `batch`. A batch can be too
        short to have a spread, so the magnitude of its entries is used instead.
        """
        xp = batch.backend.xp

        def compare_scales(magnitudes: Array, centres: Array, scales: Array) -> Self | None:
            is_extreme = spreads > _EXTREME_RATIO * scales
            if not bool(xp.any(is_extreme)):
                return None
            largest = xp.max(xp.where(is_extreme, spreads, 0.0))
            typical, has_gap = _compare_with_median(xp.reshape(magnitudes, (-1, 1)), largest)
            # Rows this close to 0 are rounding residue, or the end of a tail.
            if not bool(has_gap[0] & (typical[0] > batch.backend.get_eps(xp.float64))):
                return None
            scales = xp.where(scales > 0, scales, xp.minimum(typical, spreads))
            return cls(is_extreme, spreads, centres, xp.where(is_extreme, scales, spreads))

        if previous_summary is not None:
            scales = _compute_spreads(previous_summary)
            if extremes := compare_scales(scales, previous_summary.mean, scales):
                return extremes
        sample = _sample_rows(batch, spreads)
        if extremes := cls._from_values(batch, sample, spreads, _EXTREME_RATIO):
            return extremes
        magnitudes = xp.abs(sample)
        scales = xp.max(magnitudes) + xp.zeros_like(spreads)
        return compare_scales(magnitudes, scales, scales)

    @classmethod
    def from_columns(cls, spreads: Array, means: Array, singular_ratio: float) -> Self | None:
        """Report columns so unequal that float32 loses a singular value of `singular_ratio`·s₁."""
        xp = get_backend(spreads).xp
        if singular_ratio * _COLUMN_GAP > 1:
            return None
        is_small = (spreads > 0) & (spreads * _COLUMN_GAP < xp.max(spreads))
        return cls(spreads < 0, spreads, means, spreads) if bool(xp.any(is_small)) else None

    def compute_rounding_bound(self, eps: float, count: float) -> Array:
        """Bound the norm of each column's rounding errors in `count` ordinary rows, (d,)."""
        xp = get_backend(self.spreads).xp
        centres = xp.where(self.spreads > 0, xp.abs(self.ordinary_centres), 0.0)
        return eps * math.sqrt(count) * (4 * self.ordinary_spreads + centres)

    def validate_ratio(self, max_ratio: float) -> None:
        """Raise ValueError if a column's spread is over `max_ratio` times its ordinary spread.

        Rounding residue around 0 can be as far below a column's real values. So the spread must
        also exceed 1, as no indicator's does, and be extreme compared with every ordinary spread.
        """
        xp = get_backend(self.spreads).xp
        min_spread = max(1.0, _EXTREME_RATIO * float(xp.max(self.ordinary_spreads)))
        ratios = xp.where(self.spreads > min_spread, self.spreads / self.ordinary_spreads, 0.0)
        if (ratio := float(xp.max(ratios))) > max_ratio:
            column = int(xp.argmax(ratios))
            raise _make_resolution_error(column, ratio, max_ratio, "its other entries")


def validate_column_spreads(spreads: Array, max_ratio: float) -> None:
    """Raise ValueError if one of `spreads` (d,) is over `max_ratio` times another.

    This is for methods whose rounding error in every column is relative to the largest column.
    Two kinds of column are negligible, and exempt: those of a tail, which decays with no gap, and
    rounding residue, whose spread is under the reciprocal of the largest.
    """
    xp = get_backend(spreads).xp
    largest = float(xp.max(spreads))
    if largest <= 1:
        return
    counted = xp.where(spreads > 1 / largest, spreads, largest)
    ascending = xp.sort(counted)
    ratio = largest / float(ascending[0])
    if ratio > max_ratio and bool(xp.any(ascending[1:] > _COLUMN_GAP * ascending[:-1])):
        reference = f"column {int(xp.argmin(counted))}"
        remedy = " If the units differ, standardise the columns."
        raise _make_resolution_error(int(xp.argmax(spreads)), ratio, max_ratio, reference, remedy)


def validate_resolution(
    rows: RowSource, spreads: Array, max_ratio: float, is_standardised: bool = False
) -> None:
    """Raise ValueError if extreme values or unequal columns can explain an unresolved variance."""
    if extremes := ExtremeValues.from_sample(rows, spreads):
        extremes.validate_ratio(max_ratio)
    if not is_standardised:
        validate_column_spreads(spreads, max_ratio)


def is_ratio_resolved(backend: Backend, singular_ratio: float, data_dtype: DType) -> bool:
    """Return whether a singular value of `singular_ratio`·s₁ needs no check for extreme values."""
    return singular_ratio > (0 if data_dtype == backend.xp.float64 else 1 / _EXTREME_RATIO)


def solve_with_float64_fallback[T](
    backend: Backend,
    dtype: DType,
    data_dtype: DType,
    solve: Callable[[ExtremeValues | None], T],
    get_singular_ratio: Callable[[T], float],
    find_extremes: Callable[[T], ExtremeValues | None],
) -> tuple[T, ExtremeValues | None]:
    """Return a result in which no variance was lost to extreme values, and those values.

    `solve(None)` computes in `dtype`, and `solve(extremes)` in float64. `get_singular_ratio` gives
    the smallest singular value that a result needs over the largest, or 0 if it is unresolved.
    """
    float64 = backend.xp.float64
    result = solve(None)
    if is_ratio_resolved(backend, get_singular_ratio(result), data_dtype):
        return result, None
    if (extremes := find_extremes(result)) is None:
        return result, None
    if dtype != float64:
        del result  # The second attempt needs its memory.
        result = solve(extremes)
    if get_singular_ratio(result) == 0:
        extremes.validate_ratio(MAX_RATIO_SVD)
    return result, extremes


def is_scale_change(previous_summary: CentredQR, batch: Rows, weight_fraction: float) -> bool:
    """Whether `batch` or the `previous_summary` rows may be extreme compared with the other.

    `weight_fraction` is the batch's part of the total weight. NaN and infinity raise ValueError.
    """
    spread = float(batch.backend.xp.max(_compute_spreads(previous_summary)))
    deviation = float(batch.subtract_row(previous_summary.mean).compute_max_abs()[0, 0])
    if not math.isfinite(deviation):
        check_finite(batch)
    if not deviation * math.sqrt(weight_fraction) <= _EXTREME_RATIO * spread:
        return True
    # The second pass is needed only at magnitudes that ordinary data seldom have.
    magnitude = float(batch.compute_max_abs()[0, 0]) if spread > _COLUMN_GAP else 0.0
    return 0 < MAX_RATIO_SVD * magnitude < spread


def _make_resolution_error(
    column: int, ratio: float, max_ratio: float, reference: str, remedy: str = ""
) -> ValueError:
    return ValueError(
        f"Column {column} of X (from 0) has extreme values: its spread is {ratio:.1e} times that "
        f"of {reference}, and above {max_ratio:.0e} this method cannot resolve the smaller "
        "variances in float64. If they are fill values, drop those rows or mark the entries as "
        f"NaN.{remedy}"
    )


def _compare_with_median(
    magnitudes: Array, spreads: Array, min_ratio: float = _EXTREME_RATIO
) -> tuple[Array, Array]:
    """Return each column's median nonzero magnitude, and whether `spreads` is extreme for it.

    The tail of a peak or of a probability also has a median far below its spread, but spans the
    whole range between them. So the ratio must also exceed the cube of the interquartile ratio.
    """
    xp = get_backend(magnitudes).xp
    nonzero = xp.where(magnitudes > 0, magnitudes, math.inf)
    lower, median, upper = _compute_quantiles(nonzero, 0.25, 0.5, 0.75)
    ratios = spreads / median
    return median, (ratios > min_ratio) & (ratios > (upper / lower) ** 3)


def _compute_quantiles(values: Array, *levels: float) -> list[Array]:
    """Return the lower quantiles (d,) of each column's finite entries, or inf if it has none."""
    xp = get_backend(values).xp
    ascending = _sort_columns(values)
    counts = xp.count_nonzero(ascending < math.inf, axis=0)
    last = xp.astype(xp.where(counts > 0, counts - 1, counts), xp.float64)[None, :]
    indices = (xp.astype(level * last, xp.int64) for level in levels)
    return [xp.take_along_axis(ascending, index, axis=0)[0, :] for index in indices]


def _sort_columns(values: Array) -> Array:
    """Sort each column, with inf for NaN."""
    xp = get_backend(values).xp
    return xp.sort(xp.where(xp.isnan(values), math.inf, values), axis=0, stable=False)


def _compute_spreads(summary: CentredQR) -> Array:
    norms = compute_column_norms(get_backend(summary.factor), summary.factor)
    return norms / math.sqrt(summary.count)


def _sample_rows(rows: RowSource, spreads: Array) -> Array:
    """Return a float64 sample of `rows`, which includes ordinary ones even if most are filled."""
    backend, xp = rows.backend, rows.backend.xp
    min_rows, max_rows = _SAMPLE_ROWS
    max_rows = min(max_rows, max(max_rows // 4, _SAMPLE_ENTRIES // rows.width))
    size = plan_sample_size(backend, 56 * rows.width, min_rows, max_rows)
    sample = backend.to_float64(rows.sample_rows(size).collect())
    if len(rows) <= size or float(xp.max(spreads)) <= _COLUMN_GAP:
        return sample
    column = int(xp.argmax(spreads))
    (median,) = _compute_quantiles(sample[:, column : column + 1], 0.5)
    if float(median[0]) == 0 or int(xp.count_nonzero(sample[:, column] != median)) >= min_rows:
        return sample
    entries = rows.map_blocks(lambda block: block[:, column : column + 1], 1).collect(local=True)
    indices = backend.to_host(xp.nonzero(backend.to_float64(entries[:, 0]) != median)[0])
    if len(indices) == 0:
        return sample
    ordinary_rows = backend.to_float64(rows.take(indices[:size]).collect())
    return xp.concat([sample[:min_rows, :], ordinary_rows])
