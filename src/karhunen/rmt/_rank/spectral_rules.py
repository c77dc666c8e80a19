"""Rules that count the signal components from the eigenvalues, and a check of their assumption.

Each takes the non-trivial eigenvalues of a centred scatter matrix, descending, and the `shape`
(n − 1, d) of the noise that they would otherwise come from.

The assumption is that the noise has one variance in every row and column.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import Array, Floats
from karhunen._data.centered import CenteredRows
from karhunen._data.source import Indices, RowSource
from karhunen.linalg._axes import PrincipalAxes
from karhunen.linalg._likelihood import compute_minka_evidence
from karhunen.rmt._laws.marchenko_pastur import MarchenkoPastur
from karhunen.rmt._laws.tracy_widom import TracyWidom

_EXCESS_SPREAD = 0.05  # Of the variances' squared coefficient of variation, beyond sampling error.
_HIGH_LEVERAGE = 0.8  # A column with more lies nearly inside the span of the components.
# How often random components may give some column the leverage that is reported.
_FALSE_ALARM_RATE = 1e-3


class RankEstimate(NamedTuple):
    """A rule's rank, and whichever of these it has for each eigenvalue or candidate rank."""

    rank: int
    thresholds: Floats | None = None
    p_values: Floats | None = None
    scores: Floats | None = None


def drop_null_dimensions(
    values: Floats, n: int, varying_count: int
) -> tuple[Floats, tuple[int, int]]:
    """Return the eigenvalues and the noise's shape, for n rows and `varying_count` columns.

    A few null eigenvalues are exact dependencies, such as a repeated column or shares that sum
    to 1, and only shrink the noise. Where most are null, the data is of low rank with no noise.
    """
    shape = (max(1, n - 1), max(1, varying_count))
    rank = int(np.count_nonzero(values))
    if min(shape) / 2 < rank < min(shape):
        shape = (shape[0], rank) if shape[1] <= shape[0] else (rank, shape[1])
    return values[: min(shape)], shape


def count_leading_true(mask: NDArray[np.bool_]) -> int:
    """The number of True entries before the first False."""
    return int(len(mask) if mask.all() else mask.argmin())


def estimate_noise_variances(values: Floats, shape: tuple[int, int]) -> Floats:
    """The noise's variance if the first k components are signal, for each k.

    Removing k components leaves (rows − k)·(columns − k) degrees of freedom.
    """
    k = np.arange(len(values))
    return np.asarray(np.cumsum(values[::-1])[::-1] / ((shape[0] - k) * (shape[1] - k)))


def estimate_noise_by_median(values: Floats, shape: tuple[int, int]) -> float:
    """The variance at which noise of this shape has the same median singular value.

    `values` are the min(shape) squared singular values. See Gavish and Donoho (2014), "The optimal
    hard threshold for singular values is 4/√3".
    """
    expected = max(shape) * _compute_bulk_median(min(shape) / max(shape))
    return float(np.median(np.sqrt(values)) ** 2 / expected)


@lru_cache  # The bisection takes milliseconds, which matters in a loop over small matrices.
def _compute_bulk_median(ratio: float) -> float:
    return float(MarchenkoPastur(ratio).ppf(0.5))


def select_by_marchenko_pastur(values: Floats, shape: tuple[int, int]) -> RankEstimate:
    """Count the eigenvalues above the upper edge of the Marchenko-Pastur (1967) law."""
    k = np.arange(len(values))
    unit_edges = (np.sqrt(shape[0] - k) + np.sqrt(shape[1] - k)) ** 2
    edges = estimate_noise_variances(values, shape) * unit_edges
    return RankEstimate(count_leading_true(values > edges), edges)


def select_by_tracy_widom(values: Floats, shape: tuple[int, int], level: float) -> RankEstimate:
    """Test each eigenvalue against the largest eigenvalue of the noise that earlier ones leave.

    See Johnstone (2001), "On the distribution of the largest eigenvalue in principal components
    analysis".
    """
    law = TracyWidom()
    n, d = shape
    noise = estimate_noise_variances(values, shape)
    centres, scales = np.array(
        [np.multiply(law.scaling(n - k, d - k), n - k) for k in range(len(values))]
    ).T
    ratios = np.divide(values, noise, out=np.zeros_like(values), where=noise > 0)
    p_values = law.sf((ratios - centres) / scales)
    thresholds = noise * (centres + scales * _compute_critical_value(level))
    return RankEstimate(count_leading_true(p_values <= level), thresholds, p_values)


@lru_cache
def _compute_critical_value(level: float) -> float:
    return float(TracyWidom().isf(level))


def select_by_gavish_donoho(values: Floats, shape: tuple[int, int]) -> RankEstimate:
    """The hard threshold that denoises best, with the noise level taken from the median.

    See Gavish and Donoho (2014), "The optimal hard threshold for singular values is 4/√3".
    """
    ratio = min(shape) / max(shape)
    # λ is the threshold on the singular values, in units of √(max(shape)·noise variance).
    root = math.sqrt(ratio**2 + 14 * ratio + 1)
    lambda_squared = 2 * (ratio + 1) + 8 * ratio / (ratio + 1 + root)
    threshold = lambda_squared * max(shape) * estimate_noise_by_median(values, shape)
    return RankEstimate(count_leading_true(values > threshold), np.full_like(values, threshold))


def select_by_minka(values: Floats, shape: tuple[int, int]) -> RankEstimate:
    """The rank of greatest Bayesian evidence (Minka, 2000).

    Wide data is treated as its transpose, which has the same eigenvalues.
    """
    evidence = compute_minka_evidence(values, max(shape[0] + 1, shape[1]))
    return RankEstimate(int(np.argmax(evidence)), scores=evidence)


def select_by_elbow(values: Floats) -> RankEstimate:
    """The components before the point that lies farthest below the scree plot's chord."""
    depths = (np.linspace(values[0], values[-1], len(values)) - values) / (values[0] or 1)
    return RankEstimate(int(np.argmax(depths)), scores=depths)


def detect_unequal_noise(
    rows: RowSource, axes: PrincipalAxes, rank: int, column_indices: Indices
) -> str | None:
    """Describe how the residual of `rank` components violates equal variance, or return None.

    `column_indices` are those that the columns of `rows` have in X.
    """
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    size = int(xp.count_nonzero(axes.singular_values))
    if rank >= size or size < 10:  # There is no noise, or too little to test.
        return None
    if rank > size / 2:
        return f"{rank:,} of {size:,} components pass, which leaves no floor of noise"

    variance_ratios = axes.variance_ratios[:size]
    directions = backend.to_float64(axes.directions[:size, :])
    signal = directions[:rank, :]
    residual_fraction = 1 - xp.sum(signal**2, axis=0)
    # A column that makes a component by itself leaves no residual to test.
    max_leverage = 1 - float(xp.min(residual_fraction))
    if rank and max_leverage > _compute_max_leverage(rank, axes.nonconstant_count):
        column = column_indices[int(xp.argmin(residual_fraction))]
        return f"a single column ({column}, from 0) makes up one of the components"
    is_tested = (axes.norms > 0) & (residual_fraction > 0.1)
    columns = ((variance_ratios[rank:] @ directions[rank:, :] ** 2) / residual_fraction)[is_tested]
    if _is_overdispersed(float(xp.var(columns) / xp.mean(columns) ** 2), n - 1 - rank):
        return "the columns' residuals differ in variance"

    # Of the total, so the residual keeps 8 digits.
    can_subtract = float(variance_ratios[rank]) > 1e-8

    def compute_row_statistics(block: Array, _: slice) -> tuple[Array, Array, Array]:
        scores = block @ signal.mT
        leverage = scores**2 @ (1 / variance_ratios[:rank]) + 1 / n
        if can_subtract:
            squares = backend.compute_squared_norms(block) - backend.compute_squared_norms(scores)
        else:
            squares = backend.compute_squared_norms(block - scores @ signal)
        squares = squares / backend.clamp_min(1 - leverage, 0.1)
        # A row that makes a component by itself leaves no residual to test.
        dominant_count = xp.count_nonzero(scores**2 > 0.5 * variance_ratios[:rank])
        return xp.sum(squares), xp.sum(squares**2), dominant_count

    centred = normalize_rows(rows, axes, dtype=xp.float64)
    total, square_total, dominant_count = map(float, centred.reduce_blocks(compute_row_statistics))
    if dominant_count and n >= 30:
        return "a single row makes up one of the components"
    if _is_overdispersed(n * square_total / total**2 - 1, axes.nonconstant_count - rank):
        return "the rows' residuals differ in variance"
    return None


def _compute_max_leverage(rank: int, d: int) -> float:
    """Under random components, a column's leverage is Beta(rank/2, (d − rank)/2)."""
    from scipy.special import betaincinv

    quantile = betaincinv(rank / 2, (d - rank) / 2, 1 - _FALSE_ALARM_RATE / d)
    return max(_HIGH_LEVERAGE, float(quantile))


def _is_overdispersed(spread: float, degrees: int) -> bool:
    """Gaussian noise gives variances whose squared coefficient of variation is 2/degrees."""
    return spread > 2 * 2 / degrees + _EXCESS_SPREAD


def normalize_rows(rows: RowSource, axes: PrincipalAxes, **options: Any) -> CenteredRows:
    """Centre and scale `rows` as in the fit `axes`, whose data then have the Frobenius norm 1."""
    scale = rows.backend.full((rows.width,), 1.0) if axes.scale is None else axes.scale
    return CenteredRows(rows, axes.mean, scale * (axes.norm or 1), **options)
