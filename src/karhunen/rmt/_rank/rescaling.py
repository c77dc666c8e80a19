"""Scaling the rows and the columns of the data until its noise has one variance.

The scales make the squared residuals of a rank-k fit average 1 along every row and every column
(Sinkhorn's iteration, after Landa, Zhang and Kluger, 2022). Rows are scaled only as far as they
differ by more than chance, and rows or columns with dependencies get less than 1.

A weight that depends on a row's own noise makes skewed noise correlated. So a row is scaled only
for what chance does not explain, which two halves of the columns reveal: independent entries make
the halves independent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from karhunen._backend import Array, Backend, Floats
from karhunen._data.entrywise import LowRank, Residual, make_residual_factory
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, compute_median_row, sample_indices
from karhunen._execution.budget import require_workspace
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._moments import compute_gram, estimate_summary_bytes
from karhunen.linalg._randomized import leading_svd
from karhunen.linalg._results import SVD
from karhunen.rmt._rank.dependencies import (
    MAX_MAGNITUDE_RATIO,
    Redundancy,
    compute_dependency_leverage,
    find_covariates,
    find_null_space,
)

# A row that is nearly the mean would otherwise get all the weight.
_MAX_WEIGHT = 4.0  # Over the median row's.
_MAX_REGRESSION_WEIGHT = 100.0  # A regression with capped weights would correlate the rows.
# A row's sum of squares over the median, at which it is capped in the mean.
_OUTLIER_RATIO = 1e3

_MAX_SWEEPS = 15  # Of Sinkhorn's iteration, for one fit.
_SWEEPS_PER_CENTERING = 3
_MAX_CENTERINGS = 20
# The scales need not be exact, because the flipped copies share whatever imbalance is left.
# The bound is on the mean, since a column with a few large entries can drift for many sweeps.
_BALANCE_TOL = 0.02  # The mean relative change of the columns' weights in a sweep.
_CENTERING_TOL = 0.1  # In units of the noise.
_MAX_LEVERAGE_STEPS = 100
_MIN_FRACTION = 0.05  # A floor on 1 − leverage.
_MAX_GRAM_PRODUCTS = 3000  # The Gram matrix is formed if it costs at most this many products XᵀXv.


@dataclass(frozen=True)
class RescaledFit:
    """The leading singular values of the rescaled data, and what its first k components leave.

    `values` are the squared singular values. Times the two scales, `residual` has entries of the
    size of the noise: they include a correction for the leverage of each row and column.
    """

    k: int
    values: Floats
    residual: Residual
    row_scales: Array
    column_scales: Array
    null_inflation: float
    """The factor on the flipped copies' eigenvalues that allows for skewed noise."""
    make_rows: Callable[[], Rows]
    """Makes the rescaled data, with no component removed."""

    def make_sign_flipper(self) -> Callable[[int], Rows]:
        return self.residual.make_sign_flipper(self.row_scales, self.column_scales)


class Rescaler:
    """Fits of growing rank, each with scales that suit its own residual.

    `norms` are those of the columns' deviations from their means. The rows and the columns that
    `redundancy` omits get the scale 0. `max_bytes` limits the Gram matrix.
    """

    def __init__(
        self,
        rows: RowSource,
        redundancy: Redundancy,
        norms: Array,
        solver: EigenSolver,
        max_bytes: int,
    ) -> None:
        backend, xp, (n, d) = rows.backend, rows.backend.xp, rows.shape
        row_indices = redundancy.rows
        norms = xp.where(backend.asarray(np.isin(np.arange(d), redundancy.columns)), norms, 0.0)
        self._backend = backend
        self._solver = solver
        self._max_bytes = max_bytes
        self._varies = backend.to_float64(norms > 0)
        self._halves = split_alternate_columns(backend, norms)
        self._row_mask = backend.asarray(np.isin(np.arange(n), row_indices))
        self._row_count = len(row_indices)
        self._ones = backend.full((n, 1), 1.0)
        # Subtract a median, since a mean dominated by an extreme row would cancel the others.
        sample = rows.take(row_indices[sample_indices(len(row_indices), 9)])
        origin = backend.to_float64(compute_median_row(sample))
        units = xp.where(norms > 0, norms, math.inf)
        self._make_residual = make_residual_factory(rows, origin, units)
        self._design = self._ones
        """The intercept, and the covariates that X is orthogonal to, (n, q)."""
        self._shift = backend.full((d, 1), 0.0)
        """The weighted regression on the design, (d, q). First is the mean less the origin."""
        self._min_squares = (1e-12 * origin / units) ** 2 + 1 / MAX_MAGNITUDE_RATIO**2.5
        """A floor on each column's mean square, so that its rounding is never amplified."""
        self._dependencies = backend.full((d, 0), 0.0)
        self._group_leverage = backend.asarray(redundancy.leverage)
        self._is_tall = False
        """Whether the columns' Gram matrix was formed."""
        self._row_scales = backend.to_float64(self._row_mask)
        self._column_scales = self._varies
        self._reliability: float | None = None
        """Of the rows' scales. The first sweep over a new residual estimates it."""
        self._svd: SVD | None = None

        self._center_and_balance()
        self.full_spectrum = self._find_dependencies(origin / units, redundancy.dimension)
        """Rough values of all the eigenvalues with nothing removed, if those are cheap."""
        # A column that a fit explains exactly leaves only rounding.
        squares = xp.where(self._varies > 0, self._column_scales, 1.0) ** -2
        self._min_squares = 1e-12 * squares / xp.mean(self._row_scales**2)

    def fit(self, k: int, count: int) -> RescaledFit:
        """Rescale for a fit of rank k, and find `count` singular values, which is more than k."""
        for _ in range(2 if k else 0):
            svd = self._compute_svd(count)
            self._reliability = None
            fractions = self._compute_residual_fractions(k, svd)
            self._balance_scales(self._compute_residual(k, svd), *fractions, _MAX_SWEEPS)
            self._update_center()
            self._svd = None
        backend, xp = self._backend, self._backend.xp
        svd = self._compute_svd(count)
        row_fractions, column_fractions = self._compute_residual_fractions(k, svd)
        column_fractions = self._subtract_dependency_leverage(column_fractions, self._column_scales)
        residual = self._compute_residual(k, svd)
        row_scales = self._row_scales / xp.sqrt(row_fractions)
        column_scales = self._column_scales / xp.sqrt(column_fractions)
        inflation = 1.0
        if self._is_tall and self._reliability:
            scaled = residual.scale_entries(row_scales, column_scales)
            shape = (self._row_count, int(xp.sum(self._varies)))
            inflation = estimate_skew_inflation(scaled, self._reliability, *shape)
        values = backend.to_host(svd.S) ** 2
        make_rows = partial(self._scale_rows, self._shift, self._row_scales, self._column_scales)
        return RescaledFit(k, values, residual, row_scales, column_scales, inflation, make_rows)

    def compute_eigenvalues(self, fit: RescaledFit, count: int) -> Floats:
        """At least `count` of the values of a fit, which need not be the latest."""
        if count <= len(fit.values):
            return fit.values
        singular = leading_svd(fit.make_rows(), count, self._solver, compute_u=False).S
        extra_values = self._backend.to_host(singular)[len(fit.values) :] ** 2
        return np.concatenate([fit.values, extra_values])

    def _center_and_balance(self) -> None:
        """Alternate between the scales and the mean that their row weights give."""
        backend = self._backend
        for _ in range(_MAX_CENTERINGS):
            # The leverage of the intercept alone is too small to matter before the first fit.
            leverage = self._compute_design_leverage() if self._design.shape[1] > 1 else 0.0
            rows = backend.clamp_min(self._ones[:, 0] - leverage, _MIN_FRACTION)
            columns = backend.xp.ones_like(self._varies)
            is_balanced = self._balance_scales(
                self._get_centered(), rows, columns, _SWEEPS_PER_CENTERING
            )
            if self._update_center() < _CENTERING_TOL and is_balanced:
                break

    def _find_dependencies(self, origin: Array, dimension: int) -> Floats | None:
        """Rescale for the dependencies in the Gram matrix. Returns its eigenvalues, descending.

        That is the Gram matrix of the shorter axis. It costs n·d·min(n, d), so it is not always
        formed. `dimension` is the number of columns, less the dependencies already known.
        """
        backend, centred = self._backend, self._get_centered()
        varying_count = int(backend.xp.sum(self._varies))
        scaled = centred.scale_entries(self._row_scales, self._column_scales)
        n, d = scaled.shape
        is_wide = centred.is_transposed
        is_short = self._row_count <= dimension if is_wide else varying_count < self._row_count
        is_slow = n * d * d > _MAX_GRAM_PRODUCTS * 4 * scaled.product_entries
        if not is_short or is_slow or estimate_summary_bytes(d, d) > self._max_bytes:
            return None
        scatter = compute_gram(scaled)
        if is_wide:
            mean = (origin + self._shift[:, 0]) * self._column_scales
            basis, values = find_covariates(scaled, scatter, self._row_scales, mean, varying_count)
            # Least squares mixes rows of unequal noise. Repeating it with weights undoes that.
            self._design = backend.xp.concat([self._ones, basis], axis=1)
            added = backend.full((n, basis.shape[1]), 0.0)
            self._shift = backend.xp.concat([self._shift, added], axis=1)
        else:
            basis, values = find_null_space(backend, scatter, self._varies, self._row_count)
            self._dependencies = basis * self._column_scales[:, None]
            self._is_tall = True
        if basis.shape[1]:
            self._center_and_balance()
        return values

    def _get_centered(self) -> Residual:
        return self._make_residual(LowRank(self._design, self._shift))

    def _scale_rows(self, shift: Array, row_scales: Array, column_scales: Array) -> Rows:
        centred = self._make_residual(LowRank(self._design, shift))
        return centred.scale_entries(row_scales, column_scales)

    def _compute_svd(self, count: int) -> SVD:
        """The leading triplets of the rescaled data, as U (n, count) and Vh (count, d)."""
        if self._svd is None or self._svd.S.shape[0] < count:
            centred = self._get_centered()
            scaled = centred.scale_entries(self._row_scales, self._column_scales)
            nbytes = 3 * 8 * len(scaled) * count
            require_workspace(
                self._backend, nbytes, f"Testing {count:,} components", "Pass a sample of the rows"
            )
            U, S, Vh = leading_svd(scaled, count, self._solver)
            self._svd = SVD(Vh.mT, S, U.mT) if centred.is_transposed else SVD(U, S, Vh)
        return self._svd

    def _compute_residual(self, k: int, svd: SVD) -> Residual:
        """The data less the weighted mean and the first k components, without the scales."""
        xp = self._backend.xp
        rows, columns = (
            xp.where(scales > 0, scales, math.inf)[:, None]
            for scales in (self._row_scales, self._column_scales)
        )
        left = xp.concat([self._design, svd.U[:, :k] * svd.S[:k] / rows], axis=1)
        right = xp.concat([self._shift, svd.Vh[:k, :].mT / columns], axis=1)
        return self._make_residual(LowRank(left, right))

    def _compute_residual_fractions(self, k: int, svd: SVD) -> tuple[Array, Array]:
        """1 − leverage of each row and each column: the share of its noise that a fit leaves."""
        backend = self._backend
        rows = 1 - backend.compute_squared_norms(svd.U[:, :k]) - self._compute_design_leverage()
        columns = 1 - backend.compute_squared_norms(svd.Vh[:k, :].mT)
        return backend.clamp_min(rows, _MIN_FRACTION), backend.clamp_min(columns, _MIN_FRACTION)

    def _subtract_dependency_leverage(self, fractions: Array, column_scales: Array) -> Array:
        leverage = self._group_leverage
        if self._dependencies.shape[1]:  # They include the groups.
            leverage = compute_dependency_leverage(self._backend, self._dependencies, column_scales)
        return self._backend.clamp_min(fractions - leverage, _MIN_FRACTION)

    def _compute_regression_weights(self) -> Array:
        """W·C·(CᵀWC)⁻¹, (n, q), for the design C and the rows' squared scales W."""
        xp = self._backend.xp
        weighted = self._design * (self._row_scales**2)[:, None]
        return weighted @ xp.linalg.inv(self._design.mT @ weighted)

    def _compute_design_leverage(self) -> Array:
        return self._backend.xp.sum(self._compute_regression_weights() * self._design, axis=1)

    def _update_center(self) -> float:
        """Repeat the weighted regression on the design. Returns the step, in units of the noise."""
        xp = self._backend.xp
        centred, weights = self._get_centered(), self._compute_regression_weights()
        unscaled = centred.scale_entries(self._ones[:, 0], xp.ones_like(self._varies))
        if centred.is_transposed:
            step = unscaled.matmul(weights).collect()
        else:
            step = unscaled.transposed_matmul(weights)
        self._shift = self._shift + step
        typical_scale = xp.sqrt(xp.mean(self._row_scales**2))
        squares = self._backend.compute_squared_norms(step * self._column_scales[:, None])
        return float(typical_scale * xp.sqrt(xp.mean(squares)))

    def _balance_scales(
        self, residual: Residual, row_fractions: Array, column_fractions: Array, max_sweeps: int
    ) -> bool:
        """Run Sinkhorn's iteration on the squared residuals, and return whether it converged."""
        backend, xp = self._backend, self._backend.xp
        entries = self._row_count * float(xp.sum(self._varies))
        rows, columns = self._row_scales**2, self._column_scales**2
        for _ in range(max_sweeps):
            sums = residual.sum_column_squares(rows / row_fractions)
            sums = xp.maximum(sums, self._min_squares * xp.sum(rows))
            previous = columns
            columns, inflated = self._compute_column_weights(sums, column_fractions, previous)

            if self._reliability is None:
                first, second = (
                    residual.sum_row_squares(inflated * self._halves[:, j]) / row_fractions
                    for j in (0, 1)
                )
                self._reliability = estimate_reliability(
                    backend, first[self._row_mask], second[self._row_mask]
                )
                sums = first + second
            else:
                sums = residual.sum_row_squares(inflated) / row_fractions
            variances = shrink_row_variances(
                backend, sums, self._row_mask, self._reliability, self._design.shape[1] > 1
            )
            rows = backend.to_float64(self._row_mask) / variances
            rows *= entries / (float(xp.sum(rows * sums)) or 1.0)
            if is_balanced := self._measure_change(columns, previous) < _BALANCE_TOL:
                break
        self._row_scales = xp.sqrt(rows)
        self._column_scales = xp.sqrt(columns)
        return is_balanced

    def _compute_column_weights(
        self, sums: Array, fractions: Array, start: Array
    ) -> tuple[Array, Array]:
        """The squared scales that give each column its share of the noise, and those that give 1.

        The shares depend on the scales if there are dependencies, so they are found by iterating.
        """
        xp = self._backend.xp
        inflated = self._varies * self._row_count / sums
        columns = start
        for _ in range(_MAX_LEVERAGE_STEPS):
            previous = columns
            columns = inflated * self._subtract_dependency_leverage(fractions, xp.sqrt(previous))
            if self._measure_change(columns, previous) < _BALANCE_TOL / 100:
                break
        return columns, inflated

    def _measure_change(self, columns: Array, previous: Array) -> float:
        """The mean relative change in the varying columns' weights, less any common factor."""
        xp = self._backend.xp
        varies = self._varies > 0
        change = xp.log(columns[varies]) - xp.log(previous[varies])
        return float(xp.mean(xp.abs(change - xp.mean(change))))


def split_alternate_columns(backend: Backend, norms: Array) -> Array:
    """(d, 2) of 0 and 1, which splits the columns whose `norms` are not 0 into two halves."""
    varies = backend.to_host(norms) > 0
    is_odd = np.cumsum(varies) % 2 == 1
    return backend.asarray(1.0 * np.c_[varies & is_odd, varies & ~is_odd])


def estimate_reliability(backend: Backend, first: Array, second: Array) -> float:
    """The share of the variance of the rows' sums of squares that is not chance, from 0 to 1.

    It is the Spearman-Brown formula on the sums over two halves of the columns, (n,) each.
    """
    xp = backend.xp
    unit = float(xp.max(first + second)) or 1.0
    first, second = ((sums - xp.mean(sums)) / unit for sums in (first, second))
    norms = math.sqrt(float(xp.sum(first**2))) * math.sqrt(float(xp.sum(second**2)))
    correlation = min(max(float(xp.sum(first * second)) / (norms or 1.0), 0.0), 1.0)
    return 2 * correlation / (1 + correlation)


def shrink_row_variances(
    backend: Backend, sums: Array, row_mask: Array, reliability: float, has_covariates: bool
) -> Array:
    """The rows' sums of squares (n,), shrunk towards the mean of the rows that are kept."""
    xp = backend.xp
    ordered = xp.sort(sums[row_mask], stable=False)
    median = float(ordered[ordered.shape[0] // 2]) or float(xp.mean(ordered)) or 1.0
    cap = _OUTLIER_RATIO * median
    mean = float(xp.mean(xp.where(ordered < cap, ordered, cap))) or 1.0
    max_weight = _MAX_REGRESSION_WEIGHT if has_covariates else _MAX_WEIGHT
    floored = backend.clamp_min(1.0 * sums, median / max_weight)
    return reliability * floored + (1 - reliability) * mean


def estimate_skew_inflation(scaled: Rows, reliability: float, n: int, d: int) -> float:
    """The factor by which the rows' scales can raise the largest eigenvalue of skewed noise.

    `scaled` has n × d entries of variance 1, and zeros. To second order, dividing each row by its
    own norm gives columns j and k the correlation 2·γⱼ·γₖ/d², for their third moments γ. That is a
    spike of strength θ = 2·‖γ‖²/d², which random signs do not reproduce. A factor of 3 instead of 2
    covers the higher orders for lognormal noise. The spike moves the edge of the spectrum only if
    θ > √(d/n), so only for many rows and few columns.
    """
    xp = scaled.backend.xp
    moments = scaled.reduce_blocks(lambda block, _: xp.sum(block * block * block, axis=0)) / n
    root = math.sqrt(d / n)
    strength = max(3 * reliability**2 * float(xp.sum(moments**2)) / d**2, root)
    return (1 + strength) * (1 + root**2 / strength) / (1 + root) ** 2
