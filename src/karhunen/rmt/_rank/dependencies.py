"""Exact linear dependencies in the data, found from a Gram matrix or by hashing.

Examples along the shorter axis are columns that sum to a constant, and regressed-out covariates.
Independent noise that is confined to a subspace has, in the right units, the projector P onto that
subspace as its covariance. Scaling row or column j to the variance 1 instead of Pⱼⱼ would raise
every eigenvalue above those of independent noise.

Hashing finds duplicate rows and columns, empty rows and one-hot groups, for any shape.
A Gram matrix reveals dependencies only along the shorter axis. A hash here is a random linear
combination of half of a row's or a column's entries. Independent entries make the two halves
independent, which gives the number of duplicates to expect by chance in discrete data.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, Backend, Floats, get_backend
from karhunen._data.centered import CenteredRows
from karhunen._data.rows import Rows
from karhunen._data.source import ArrayRows, Indices, RowSource
from karhunen.linalg._axes import PrincipalAxes
from karhunen.linalg._precision import estimate_gram_error
from karhunen.linalg._scaling import compute_column_norms

MAX_MAGNITUDE_RATIO = 1e100
"""The largest ratio of a value to the typical deviation. Its square must fit well into float64."""

_ROW_RTOL = 1e-11  # The hashes of identical rows differ by the rounding of a float64 product.
_COLUMN_RTOL = 1e-5  # Proportional columns also differ by the rounding of their float32 entries.
_GROUP_RTOL = 1e-4
# A vector's duplicates are kept if chance would give more than this.
_MAX_EXPECTED_DUPLICATES = 0.05
_MIN_DISTINCT_COUNT = 10  # Fewer vectors, each repeated many times, are a noiseless low rank.

# An eigenvalue is null under this fraction of the least that noise would give. That is far above
# the dtype's rounding, because shares are often stored with a few decimals.
_NULL_FRACTION = 1e-3
_MIN_SINE = 0.03  # A covariate at a smaller angle to the intercept is the intercept.
_MAX_SUM_RATIO = 0.01  # The norm of the rows' sums that counts as 0, over the largest column's.


class Redundancy(NamedTuple):
    """The rows and the non-constant columns that carry noise of their own.

    `leverage` (d,) is the fraction of each column's noise variance that the constant sum of its
    group removes. It is 0 outside the groups, and sums to 1 over each.
    """

    rows: Indices
    columns: Indices
    leverage: Floats

    @property
    def dimension(self) -> int:
        """The number of columns less the number of groups."""
        return len(self.columns) - round(self.leverage.sum())


def find_redundancy(
    rows: RowSource, mean: Array, norms: Array, *, has_full_rank: bool = False
) -> Redundancy:
    """Hash the rows and the columns, in one thin product each, which keeps X sparse.

    `norms` (d,) are those of the columns' deviations from `mean`, with 0 for a constant column. If
    the centred X `has_full_rank`, its shorter axis has no redundancy, and is not hashed.
    """
    backend = rows.backend
    rows, norms = rows.astype(backend.xp.float64), backend.to_host(norms)
    columns, leverage = np.flatnonzero(norms), np.zeros(rows.width)
    is_tall = len(rows) > len(columns)
    if not (has_full_rank and is_tall):
        columns, leverage = _select_columns(rows, backend.to_host(mean), norms)
    if has_full_rank and not is_tall:
        return Redundancy(np.arange(len(rows)), columns, leverage)
    return Redundancy(_select_rows(rows, columns, norms), columns, leverage)


def _select_columns(rows: RowSource, mean: Floats, norms: Floats) -> tuple[Indices, Floats]:
    """Drop constant columns and duplicates in any units, and find the others' `leverage`."""
    backend, n, columns = rows.backend, len(rows), np.flatnonzero(norms)
    hashes = backend.to_host(rows.transposed_matmul(backend.asarray(_draw_contrasts(n))))
    is_distinct = ~_find_duplicates(abs(hashes[columns]) / norms[columns, None], _COLUMN_RTOL)
    columns = columns[is_distinct]

    hashes, means = hashes[columns, :2], mean[columns]
    deviations = norms[columns] / math.sqrt(n)
    first_row = backend.to_host(rows.read_block(slice(0, 1)))[0, columns]
    # A column of two values, the larger with frequency p, has z² = (1 − p)/p or its reciprocal.
    # That gives p and the difference of the two values, in any units.
    z = (first_row - means) / deviations
    frequencies = np.where(z > 0, 1, z * z) / (1 + z * z)
    indicator_hashes = hashes / deviations[:, None] * (abs(z) / (1 + z * z))[:, None]
    leverage = np.zeros(rows.width)
    leverage[columns] = np.maximum(
        _compute_group_leverage(means, hashes),
        _compute_group_leverage(frequencies, indicator_hashes),
    )
    return columns, leverage


def _select_rows(rows: RowSource, columns: Indices, norms: Floats) -> Indices:
    """Drop duplicate rows, and the empty rows beyond the number that chance would give.

    That number is the Lincoln-Petersen estimate from the rows that each half of the columns sees.
    """
    backend = rows.backend
    # Adjacent columns, such as a category's dummies, are dependent. So duplicates are hashed on the
    # left and right halves. Blocks of zeros are common, so empty rows use alternate columns.
    order = np.arange(len(columns))
    quarters = 2 * (2 * order >= len(columns)) + order % 2
    weights = np.zeros((rows.width, 4))
    weights[columns, quarters] = np.random.default_rng(0).uniform(1, 2, len(order)) / norms[columns]
    a, b, c, d = backend.to_host(rows.matmul(backend.asarray(weights)).collect()).T
    first, second = a + c != 0, b + d != 0  # Only zeros have a hash of exactly 0.
    row_mask = first | second
    hashes = np.stack([a + b, c + d]).T
    _validate_magnitudes(hashes[:, 0] + hashes[:, 1], row_mask)
    empty = np.flatnonzero(~row_mask)
    row_mask &= ~_find_duplicates(hashes, _ROW_RTOL)
    if both := np.count_nonzero(first & second):
        first_only, second_only = map(np.count_nonzero, (first & ~second, second & ~first))
        expected_count = first_only * second_only / both
        row_mask[empty[: round(expected_count)]] = True
    return np.flatnonzero(row_mask)


def _validate_magnitudes(hashes: Floats, is_nonempty: NDArray[np.bool_]) -> None:
    """`hashes` (n,) combine columns whose deviations have the norm 1."""
    sample = hashes[is_nonempty][:: 1 + len(hashes) // 1000]
    middle = len(sample) // 2  # np.median would add several percent to a small call.
    deviation = len(sample) and np.sort(abs(sample - np.sort(sample)[middle]))[middle]
    if 0 < deviation < 1 / MAX_MAGNITUDE_RATIO:
        raise ValueError(
            f"Row {np.argmax(abs(hashes))} of X (from 0) has values over {MAX_MAGNITUDE_RATIO:.0e} "
            "times the typical ones, and even float64 cannot resolve the other rows. "
            "If they are fill values, drop those rows."
        )


def _draw_contrasts(n: int) -> Floats:
    """Weights (n, 3) that sum to 0 over the even rows, the odd rows, and one pair of rows.

    They are small dyadic fractions, so the hashes of integer data are exact. The pair tells apart
    columns whose other two hashes are dominated by the same fill values.
    """
    random = np.random.default_rng(0).integers(2**20, size=n) * 2.0**-30
    contrasts = np.zeros((n, 3))
    for half in (0, 1):
        contrasts[half::2, half] = random[half::2] - np.roll(random[half::2], 1)
    contrasts[[n // 3, 2 * n // 3], 2] = 0.5, -0.5
    return contrasts


def _find_duplicates(hashes: Floats, rtol: float) -> NDArray[np.bool_]:
    """Mark the vectors that repeat an earlier one, unless chance explains it.

    `hashes` has a row for each vector. Its first two columns hash disjoint halves of the entries.
    """
    count = len(hashes)
    is_duplicate = np.zeros(count, bool)
    if not _find_ties(np.sort(hashes[:, 0] + hashes[:, 1]), rtol).any():
        return is_duplicate
    labels = np.zeros(hashes.shape[::-1], np.int64)
    joint = np.zeros(count, np.int64)
    for hash_labels, values in zip(labels, hashes.T, strict=True):
        order = np.argsort(values)
        hash_labels[order[1:]] = np.cumsum(~_find_ties(values[order], rtol))
        _, originals, joint = np.unique(
            joint * count + hash_labels, return_index=True, return_inverse=True
        )
    # The 2 × 2 table of the vectors that match each one in either half.
    both = np.bincount(joint)[joint]
    first, second = (np.bincount(hash_labels)[hash_labels] - both for hash_labels in labels[:2])
    expected_count = (first + 1) * (second + 1) / (np.maximum(count - first - second - both, 0) + 1)
    if len(originals) >= min(_MIN_DISTINCT_COUNT, count / 2):
        is_duplicate = (first + second == 0) | (expected_count < _MAX_EXPECTED_DUPLICATES)
        is_duplicate[originals] = False
    return is_duplicate


def _find_ties(ascending: Floats, rtol: float) -> NDArray[np.bool_]:
    return np.asarray(np.diff(ascending) <= rtol * abs(ascending[1:]))


def _compute_group_leverage(means: Floats, hashes: Floats) -> Floats:
    """The means of the columns in each run of adjacent ones that sums to 1, and 0 elsewhere.

    Dummies and Dirichlet shares have a covariance proportional to diag(p) − ppᵀ for the means p,
    which is that of independent noise given its sum, with the leverage p.
    """
    is_fraction = (means > 0) & (means < 1)
    hashes = np.where(is_fraction[:, None], hashes, 0)
    terms = np.c_[np.where(is_fraction, means, 2), hashes, hashes**2]
    sums = np.cumulative_sum(terms, axis=0, include_initial=True)
    stops = np.searchsorted(sums[:-1, 0], sums[:-1, 0] + 1 - _GROUP_RTOL)
    runs = sums[stops] - sums[:-1]
    is_start = (abs(runs[:, 0] - 1) <= _GROUP_RTOL) & (stops > np.arange(len(means)) + 1)
    is_start &= (runs[:, 1:3] ** 2).sum(axis=1) < _GROUP_RTOL**2 * runs[:, 3:].sum(axis=1)
    is_grouped = np.maximum.accumulate(stops * is_start) > np.arange(len(means))
    return np.where(is_grouped, means, 0)


def find_null_space(
    backend: Backend, scatter: Array, varies: Array, n: int
) -> tuple[Array, Floats]:
    """An orthonormal basis (d, m) of the dependencies, and all d eigenvalues, descending.

    `scatter` is XᵀX for n rows, at least as many as the columns for which `varies` is 1. Those
    have one norm, and the others are 0. If half of their eigenvalues are null, the data are of low
    rank with no noise, and no dependency is returned.
    """
    xp, d = backend.xp, scatter.shape[0]
    varying_count = int(xp.sum(varies))
    values = backend.to_host(backend.eigvalsh(scatter))[::-1]
    median = float(values[varying_count // 2])
    rounding = estimate_gram_error(backend, xp.float64) * float(values[0])
    lower_edge = median * (1 - math.sqrt(varying_count / n)) ** 2  # Of the Marchenko-Pastur law.
    nullity = int(np.sum(values[:varying_count] <= max(_NULL_FRACTION * lower_edge, rounding)))
    if median <= rounding or nullity == 0:
        return backend.full((d, 0), 0.0), values
    # This moves the zero columns from the end of the spectrum to its start.
    vectors = backend.eigh(scatter + backend.eye(d) * ((1 - varies) * float(values[0])))[1]
    return xp.asarray(vectors[:, d - nullity :], copy=True), values


def find_covariates(
    transposed: Rows, scatter: Array, row_scales: Array, mean: Array, column_count: int
) -> tuple[Array, Floats]:
    """The covariates (n, m) that were regressed out of wide X, and the eigenvalues of `scatter`.

    Y is X less its weighted `mean`, with scaled rows. `transposed` is Yᵀ, and `scatter` is YYᵀ.
    Under the rows' weights, the covariates are orthonormal, and orthogonal to the intercept. A
    regression without an intercept leaves a dependency that includes the mean, so that is restored.
    """
    backend, xp = transposed.backend, transposed.backend.xp
    row_mask = backend.to_float64(row_scales > 0)
    norm = float(xp.linalg.vector_norm(row_scales))
    centering = (row_scales / norm)[:, None]  # Yᵀ @ centring = 0.
    row_norm = math.sqrt(column_count)
    mean_scale = row_norm / (float(xp.linalg.vector_norm(mean)) or math.inf)
    # YYᵀ after adding centring·meanᵀ to Y, with the mean scaled to the norm of a row.
    products = transposed.transposed_matmul(mean[:, None] * mean_scale)
    products = products + row_norm**2 / 2 * centering
    augmented = scatter + products @ centering.mT + centering @ products.mT
    basis, values = find_null_space(backend, augmented, row_mask, column_count)
    if not 0 < 2 * basis.shape[1] < int(xp.sum(row_mask)) - 1:  # Centring takes one dimension.
        return basis[:, :0], values
    # Undo the mean's scale, and then the rows' scales once more to weight the covariates.
    basis = basis + (mean_scale / norm - 1) * centering @ (centering.mT @ basis)
    basis = xp.linalg.qr(basis * (row_scales**2)[:, None])[0]
    left, sines, _ = backend.svd(basis - centering @ (centering.mT @ basis))
    units = xp.where(row_scales > 0, centering[:, 0], math.inf) * math.sqrt(float(xp.sum(row_mask)))
    return left[:, : int(xp.count_nonzero(sines > _MIN_SINE))] / units[:, None], values


def transpose_residuals(
    rows: RowSource, mean: Array, norms: Array, redundancy: Redundancy, max_bytes: int
) -> RowSource | None:
    """A copy of (X − `mean`)ᵀ, if X is tall and each row may be a residual, as it sums to 0.

    `norms` (d,) are those of the centred columns. It is None if the copy exceeds `max_bytes`.
    """
    backend, (n, d) = rows.backend, rows.shape
    if n <= d or redundancy.leverage.any() or n * rows.row_bytes > max_bytes:
        return None
    centred = CenteredRows(rows, mean, None)
    sums = centred.matmul(backend.full((d, 1), 1.0, rows.dtype)).collect()
    if not compute_column_norms(backend, sums)[0] < _MAX_SUM_RATIO * backend.xp.max(norms):
        return None
    return ArrayRows(centred.collect().mT, backend)


def count_independent(axes: PrincipalAxes, dimension: int) -> int:
    """How many of the leading eigenvalues of `axes` are not those of dependencies.

    `dimension` is the number of columns, less the dependencies that are already known.
    """
    backend = get_backend(axes.mean)
    xp = backend.xp
    short, long = sorted((axes.count - 1, max(1, dimension)))
    values = backend.to_host(axes.variance_ratios)[:short]
    is_null = values[1:] <= _NULL_FRACTION * (1 - math.sqrt(short / long)) ** 2 * values[:-1]
    is_null[: short // 2] = False
    count = int(np.count_nonzero(values[: is_null.argmax() + 1 if is_null.any() else short]))
    if short >= dimension or count - 1 <= short / 2:
        return count
    # After a regression without an intercept, the mean lies in the span of the centred rows, and
    # one eigenvalue has only a part of the noise.
    mean = xp.where(
        axes.norms > 0, axes.mean if axes.scale is None else axes.mean / axes.scale, 0.0
    )
    mean = mean / (float(xp.max(xp.abs(mean))) or 1.0)
    directions = backend.to_float64(axes.directions[:count, :])
    residual = mean - (directions @ mean) @ directions
    return count - int(xp.sum(residual**2) < _NULL_FRACTION**2 * xp.sum(mean**2))


def compute_dependency_leverage(
    backend: Backend, dependencies: Array, column_scales: Array
) -> Array:
    """1 − Pⱼⱼ, (d,), once the columns are multiplied by their scales. X @ `dependencies` is 0."""
    xp = backend.xp
    scaled = dependencies / xp.where(column_scales > 0, column_scales, math.inf)[:, None]
    return backend.compute_squared_norms(xp.linalg.qr(scaled)[0])
