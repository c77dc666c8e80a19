"""The error of a Nyström fit against exact kernel PCA, from two weighted samples of the rows.

Both are priority samples (Duffield, Lund and Thorup, 2007): each row's importance is divided by a
uniform number, and the rows with the largest quotients are kept. A weighted sum over such a sample
is an unbiased estimate of the sum over all the rows.

Coverage test
-------------
A randomized test for leading components that the landmarks miss, and landmarks to cover them.

Let D be the centred kernel matrix less the k fitted components. For any row i, ‖D·eᵢ‖²/Dᵢᵢ is the
variance of the data along a direction that is orthogonal to those components. If it passes λₖ, the
fit lacks a component. For a member of a tight, isolated group it is that group's whole variance.

1. Rows are sampled with probability 9·Dᵢᵢ/λₖ. A group whose variance passes λₖ then has fewer than
   two members in the sample with probability at most 10·e⁻⁹, or about 1 in 800.
2. Two members of an uncovered group are correlated in the Nyström residual R = K − K̂, which is
   computed on the sample. Most fits have no such pair, and the test ends there.
3. One pass computes the variance above for the rows that are left.
4. Pivoted Cholesky of R chooses new landmarks among those of large variance.

Eigenvalue error
----------------
The exact centred kernel is K̃ = K̂ + R, where K̂ is the approximation. For its unit eigenvectors U
and eigenvalues Λ, the exact eigenvalues are those of Λ + UᵀRU to first order. A row of RU needs
one row of K̃, and a sum over a few hundred such rows estimates UᵀRU to about a tenth.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from karhunen._backend import HOST, Array, Backend, Floats, get_backend
from karhunen._data.checks import check_result
from karhunen._data.moments import sum_columns
from karhunen._data.rows import Rows
from karhunen._data.source import Indices, RowSource
from karhunen._kernels.operator import compute_kernel_diagonal
from karhunen._kernels.rounding import OVERFLOW_REMEDY
from karhunen.kernel_pca._landmarks import Landmarks, accept_pivots
from karhunen.kernel_pca._nystrom_solver import NystromFit
from karhunen.linalg._planning import plan_sample_size, plan_square_size

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MIN_IMPORTANCE = 1e-300

_EXPECTED_MEMBERS = 9  # In the sample, of a group whose variance is λₖ.
_PAIR_THRESHOLD = 1 / 16  # Of λₖ. Two sampled members of a tight group give 1/9.
# Of λₖ. A member of a diffuse group shows the group's variance times their mean correlation.
_COVERAGE_THRESHOLD = 1 / 4
_MAX_CANDIDATES = 1024
_ISOLATION_RATIO = 10

_MARGIN_STANDARD_ERRORS = 1.0  # The margin between an estimate and its bound.
_DEFLATION_RATIO = 100  # The ratio of eigenvalues from which one component hardly moves the other.
_SAMPLE_FLOPS = 1e9
_SUBSAMPLE_FLOPS = 2e9  # A subsample fit that predicts too few landmarks costs a second full fit.


class RowSample(NamedTuple):
    """Ascending row `indices` (s,), their `weights`, and their `importances` for the sampling."""

    indices: Indices
    weights: Array
    importances: Array


class RankedRows(NamedTuple):
    """Rows in descending order of priority. Each prefix is a priority sample."""

    indices: Indices
    priorities: Array
    importances: Array

    def take_sample(self, count: int) -> RowSample:
        """The first `count` rows. Unless those are all the rows, one more must have been ranked."""
        backend = get_backend(self.priorities)
        order = np.argsort(self.indices[:count])
        importances = backend.gather(self.importances, backend.asarray(order), 0)
        threshold = self.priorities[count] if count < len(self.indices) else 0.0
        weights = backend.clamp_min(threshold / importances, 1.0)
        return RowSample(self.indices[order], weights, importances)


def select_priority_rows(
    rows: RowSource,
    fit: NystromFit,
    k: int,
    diagonal_abs_sum: float,
    counts: tuple[int, int],
    seed: float,
) -> tuple[RankedRows, RankedRows]:
    """Rank the rows for two samples of up to `counts` rows, in one pass over the scores.

    The first is for the eigenvalues' errors, which gather on rows with a large score or a large
    k(x, x). `diagonal_abs_sum` is Σ |k(x, x)|. The second is for missed components: its importance
    is the squared distance from the first k components. `seed` is in [0, 1).
    """
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    values, projections = fit.eigenvalues, fit.projections
    size = len(values)
    dtype = projections.dtype if 1e-15 < values[0] < 1e15 else xp.float64  # For the squares.
    # Each row gives a sum over the squared scores: the mean leverage, and minus the first k.
    coefficients = np.zeros((2, size + 1))
    coefficients[0, :size] = 1 / np.where(values > 0, size * values, np.inf)
    coefficients[1, :k] = -1.0
    coefficients = backend.asarray(coefficients.astype(HOST.resolve_float_dtype(dtype)))
    selected_count = max(counts) + 1

    def select_in_block(block: Array, span: slice) -> tuple[Array, ...]:
        diagonal_values, projected = block[:, 0], backend.cast(projections.read_block(span), dtype)
        importances = backend.to_float64(coefficients @ (projected * projected).mT)
        leverages, distances = importances[0, :], importances[1, :]
        leverages += xp.abs(diagonal_values) * (0.5 / (diagonal_abs_sum or 1)) + 0.5 / n
        distances += diagonal_values - fit.center_term - 2 * projected[:, size]
        importances = backend.clamp_min(importances, _MIN_IMPORTANCE)
        indices = backend.arange(span)
        priorities = importances / _hash_to_uniform(backend, indices, seed)
        return _select_largest(
            backend,
            selected_count,
            priorities,
            importances,
            xp.broadcast_to(indices, priorities.shape),
        )

    def merge_selections(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
        joined = (xp.concat(pair, axis=1) for pair in zip(first, second, strict=True))
        return _select_largest(backend, selected_count, *joined)

    selected = compute_kernel_diagonal(fit.basis.kernel, rows).reduce_blocks(
        select_in_block, merge_selections, row_scratch=8 * size, also_reads=projections
    )
    order = xp.argsort(selected[0], axis=1, descending=True)
    priorities, importances, indices = (backend.gather_along_rows(x, order) for x in selected)
    lengths = [min(count + 1, n) for count in counts]
    indices = backend.to_host(xp.concat([indices[0, : lengths[0]], indices[1, : lengths[1]]]))
    first, second = np.split(indices, lengths[:1])
    return (
        RankedRows(first, priorities[0, :], importances[0, :]),
        RankedRows(second, priorities[1, :], importances[1, :]),
    )


def _hash_to_uniform(backend: Backend, indices: Array, seed: float) -> Array:
    """A number in (0, 1] for each row index, which does not depend on the backend or the blocks.

    Golden-ratio steps alone would give nearly equal numbers to rows at a period such as 144.
    """
    steps = backend.to_float64(indices) * _GOLDEN_RATIO + seed
    steps -= backend.xp.floor(steps)
    steps *= steps * 2.0**20
    return backend.xp.floor(steps) + 1 - steps


def _select_largest(backend: Backend, count: int, *arrays: Array) -> tuple[Array, ...]:
    """In each row, the entries at which the first array has its `count` largest, in any order."""
    if arrays[0].shape[1] <= count:
        return arrays
    indices = backend.select_smallest(-arrays[0], count)
    return tuple(backend.gather_along_rows(x, indices) for x in arrays)


class Coverage(NamedTuple):
    """A lower bound on the largest variance outside the components, and the rows to add."""

    missed_variance: float = 0.0
    pivots: Indices = np.empty(0, np.intp)


def compute_coverage_sample_size(fit: NystromFit, k: int, diagonal_sum: float) -> int:
    """The rows that the test needs: 9·trace(D)/λₖ. An indefinite kernel has no such test."""
    n = len(fit.projections)
    trace = diagonal_sum - n * fit.components.mean.squared_norm - fit.eigenvalues[:k].sum()
    if fit.basis.signs is not None or trace <= _compute_variance_threshold(fit, k):
        return 0
    return int(min(n, math.ceil(_EXPECTED_MEMBERS * trace / _compute_variance_threshold(fit, k))))


def check_coverage(
    rows: RowSource, fit: NystromFit, k: int, sample: RowSample, max_error: float
) -> Coverage:
    """Test the first k components on a sample whose importances are the diagonal of D."""
    backend, threshold = rows.backend, _compute_variance_threshold(fit, k)
    indices, distances = sample.indices, sample.importances
    is_candidate = np.full(len(indices), True)
    if _is_screening_cheaper(rows, fit, len(indices)):
        estimates = _estimate_residual_variances(rows, fit, sample, threshold)
        if not estimates.max(initial=0) > _PAIR_THRESHOLD:
            return Coverage()
        is_candidate = estimates > min(max_error, _PAIR_THRESHOLD)
    indices, distances = indices[is_candidate], backend.to_host(distances)[is_candidate]
    variances = _measure_variances(rows, fit, k, indices, distances, threshold)

    limit = min(_MAX_CANDIDATES, plan_square_size(backend, 32))
    order = np.argsort(-variances, kind="stable")[
        : min(limit, np.sum(variances > _COVERAGE_THRESHOLD))
    ]
    pivots = order[:0]
    if len(order):
        # A candidate is added if the uncovered fraction Rᵢᵢ/Dᵢᵢ of its variance is significant.
        fractions = np.where(
            variances > 1, max_error / 4, _COVERAGE_THRESHOLD / (variances + 1e-300)
        )
        ascending = np.sort(order)
        residual = backend.to_host(
            _compute_residual_kernel(rows, fit, indices[ascending]).collect()
        )
        positions = np.searchsorted(ascending, order)
        thresholds = (fractions * distances)[order] + 10 * fit.basis.ridge
        pivots = order[accept_pivots(residual[np.ix_(positions, positions)], thresholds)]
    return Coverage(float(variances.max()) * threshold, indices[pivots])


def find_isolated_rows(rows: RowSource, fit: NystromFit, k: int, seed: float) -> Indices:
    """Rows whose Rᵢᵢ is far above the mean, if such rows hold most of the trace of R.

    k-means averages scattered outliers with each other, so more centres do not cover them.
    """
    backend, basis = rows.backend, fit.basis
    count = plan_sample_size(backend, 24 * len(basis), 0, _MAX_CANDIDATES)
    if basis.signs is not None or count == 0:
        return np.empty(0, np.intp)
    sample = select_priority_rows(rows, fit, k, 1.0, (0, count), seed)[1].take_sample(count)
    points = rows.select_rows(sample.indices, local=True)
    features = basis.compute_features(basis.evaluate_kernel(points).mT)
    own = compute_kernel_diagonal(basis.kernel, points, sample.indices).collect()[:, 0]
    residuals = own - backend.sum_of_products(features, features)
    residuals, weights = backend.to_host(backend.xp.stack([residuals, sample.weights]))
    trace = weights @ residuals
    is_isolated = residuals > _ISOLATION_RATIO * max(trace / len(rows), basis.ridge)
    is_concentrated = weights @ (residuals * is_isolated) > trace / 2
    return np.asarray(sample.indices[is_isolated & is_concentrated])


def _compute_variance_threshold(fit: NystromFit, k: int) -> float:
    """λₖ, plus the variance that rounding and the ridge can hide."""
    return float(fit.eigenvalues[k - 1] + fit.rounding_level + fit.ridge_level)


def _is_screening_cheaper(rows: RowSource, fit: NystromFit, count: int) -> bool:
    """Whether R among `count` rows fits the budget, and costs less than their pass over X."""
    m = len(fit.basis)
    pass_flops = len(rows) * (2 * rows.width + 4 * rows.backend.profile.kernel_entry_flops)
    fits_budget = plan_sample_size(rows.backend, 24 * m, 0, count) == count
    return fits_budget and 4 * m * (count + m) < pass_flops


def _compute_residual_kernel(rows: RowSource, fit: NystromFit, indices: Indices) -> Rows:
    """R among the rows at `indices`, as lazy float64 rows."""
    basis, float64 = fit.basis, rows.backend.xp.float64
    sampled = Landmarks.from_rows(rows, basis.kernel, indices)
    features = basis.compute_features(basis.evaluate_kernel(sampled.points).mT)
    exact = fit.make_exact_operator(sampled.reference_points, float64).evaluate_rows(sampled.points)
    return exact.map_with_index(lambda block, span: block - features[:, span].mT @ features)


def _estimate_residual_variances(
    rows: RowSource, fit: NystromFit, sample: RowSample, threshold: float
) -> Floats:
    """Estimates of Σⱼ Rᵢⱼ²/Rᵢᵢ over j ≠ i for the sampled rows, in units of `threshold`."""
    backend, xp = rows.backend, rows.backend.xp

    def estimate_block(block: Array, span: slice) -> Array:
        block = block / threshold
        self_terms = backend.clamp_min(
            xp.abs(xp.linalg.diagonal(block[:, span])), fit.basis.ridge / threshold
        )
        sums = backend.apply_in_place("square", block) @ sample.weights
        return (sums / self_terms - self_terms * sample.weights[span])[:, None]

    estimates = _compute_residual_kernel(rows, fit, sample.indices).map_with_index(
        estimate_block, 1
    )
    return backend.to_host(estimates.collect())[:, 0]


def _measure_variances(
    rows: RowSource, fit: NystromFit, k: int, indices: Indices, distances: Floats, threshold: float
) -> Floats:
    """‖D·eᵢ‖²/Dᵢᵢ for the rows at `indices`, whose Dᵢᵢ are `distances`, in units of `threshold`."""
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    sampled = Landmarks.from_rows(rows, fit.basis.kernel, indices)
    operator, points = fit.make_exact_operator(sampled.reference_points), sampled.points
    # Dᵢⱼ = Kᵢⱼ − sᵢ·sⱼ − pᵢ − pⱼ − center_term, for the scores s and the last projection p.
    sample_projections = fit.projection_functions(points.astype(xp.float64)).collect()
    factors = xp.concat(
        [sample_projections[:, :k], xp.ones_like(sample_projections[:, -1:])], axis=1
    ).mT
    factors = backend.cast(factors, operator.dtype)
    offsets = backend.cast(sample_projections[:, -1] + fit.center_term, operator.dtype)
    unit = float(distances.max())

    def sum_block(tile: Array, span: slice) -> tuple[Array, Array]:
        projected = backend.cast(fit.projections.read_block(span), tile.dtype)
        block = xp.concat([projected[:, :k], projected[:, -1:]], axis=1) @ factors
        block += offsets
        block -= tile
        block *= 1 / unit
        sums = sum_columns(backend, block)
        return sums, sum_columns(backend, backend.apply_in_place("square", block))

    sums, squares = operator.evaluate_rows(rows).reduce_blocks(
        sum_block, also_reads=fit.projections
    )
    check_result(backend, squares, "The kernel", OVERFLOW_REMEDY)
    sizes = xp.abs(compute_kernel_diagonal(fit.basis.kernel, points, indices).collect()[:, 0])
    centered, sizes = backend.to_host(xp.stack([(squares - sums * sums / n)[0, :], sizes]))
    # With a bound on the rounding added to Dᵢᵢ, the quotient stays a lower bound.
    rounding = 100 * backend.get_eps(fit.projections.dtype) * sizes
    return np.asarray(centered * (unit / threshold) * unit / (distances + rounding))


@dataclass(frozen=True)
class ErrorEstimate:
    """For each of the k requested components, as NumPy arrays of relative errors.

    Attributes
    ----------
    residuals : ‖K̃u − λu‖/λ
    eigenvalue_errors : the estimate of |λ − exact|/exact
    bounds : the same with a margin for the sampling error, less what more landmarks cannot remove
    trace : that of K̃
    """

    residuals: Floats
    eigenvalue_errors: Floats
    bounds: Floats
    trace: float

    def include_missed_variance(self, fit: NystromFit, variance: float) -> "ErrorEstimate":
        """The errors given that a direction outside the components has this `variance`."""
        values = fit.eigenvalues[: len(self.bounds)]
        expected = np.sort(np.r_[values, variance])[:0:-1]
        gaps = np.maximum(expected - values - fit.rounding_level - fit.ridge_level, 0)
        errors = gaps / np.where(gaps > 0, expected, 1)
        return replace(
            self,
            eigenvalue_errors=np.maximum(self.eigenvalue_errors, errors),
            bounds=np.maximum(self.bounds, errors),
        )


class _Residuals(NamedTuple):
    """On the sampled rows: the unit eigenvectors and R times them, (rows, components)."""

    vectors: Array
    products: Array
    unconverged: Array
    """K̂u − λu, which the solver has left."""
    mean_error: Array
    """The mean of the exact kernel less that of its approximation."""


def compute_error_sample_size(rows: RowSource, fit: NystromFit, *, is_subsample: bool) -> int:
    """The rows that the estimate takes. It grows while their kernel is cheap, up to all of them."""
    flops = _SUBSAMPLE_FLOPS if is_subsample else _SAMPLE_FLOPS
    target_count = min(flops / (len(rows) * (2 * rows.width + 100)), 1024)
    max_count = max(64, plan_square_size(rows.backend, 32))
    return int(min(max(40 + 5 * len(fit.eigenvalues), target_count), max_count))


def estimate_error(
    rows: RowSource,
    fit: NystromFit,
    k: int,
    tol: float,
    sample: RowSample,
    diagonal_sum: float,
    population: int | None = None,
) -> ErrorEstimate:
    """The error of the first k components, solved to `tol`. `diagonal_sum` is Σ k(x, x).

    If `rows` are a random sample of `population` rows, the estimate is for a fit on them all.
    """
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    basis, values, weights = fit.basis, fit.eigenvalues, sample.weights
    sampled = _compute_residuals(rows, fit, sample, 1 - n / (population or n))
    total_squares = weights @ (sampled.products + sampled.unconverged) ** 2
    sampled = _deflate_residuals(sampled, weights, values)

    weighted = sampled.vectors * weights[:, None]
    # Dividing by the sample's own estimate of ‖u‖² = 1 removes much of the sampling error.
    lengths = xp.sqrt(backend.clamp_min(backend.sum_of_products(weighted, sampled.vectors), 1e-300))
    first_order = weighted.mT @ sampled.products / lengths / lengths[:, None]
    misfits = sampled.vectors * (
        sampled.products - sampled.vectors * xp.linalg.diagonal(first_order)
    )
    variances = (weights * (weights - 1)) @ misfits**2
    vectors = [fit.components.residuals, weights @ sampled.products**2, total_squares, variances]
    vectors.append(xp.broadcast_to(sampled.mean_error, variances.shape))
    summary = backend.to_host(xp.concat([xp.stack(vectors), first_order]))
    (unconverged, squares, total_squares, variances, mean_error), shifts = np.split(summary, [5])
    check_result(HOST, shifts, "The kernel", OVERFLOW_REMEDY)
    trace = diagonal_sum - n * (fit.components.mean.squared_norm + float(mean_error[0]))

    has_variance = values > 0
    with np.errstate(all="ignore"):
        expected = _estimate_eigenvalues(values, (shifts + shifts.T) / 2, squares)
        expected += np.minimum(_compute_second_order(values, unconverged**2), tol / 2 * values)
        margins = _MARGIN_STANDARD_ERRORS * np.sqrt(variances)
        gaps = np.abs(expected - values) - fit.rounding_level
        # What the ridge withholds is an error only in a component that has variance.
        reported_gaps = np.where(has_variance, gaps, gaps - fit.ridge_level)
        errors, bounds = (
            np.where(gap > 0, np.minimum(gap / np.abs(expected), 1.0), 0.0)
            for gap in (reported_gaps, gaps + margins - fit.ridge_level)
        )
        residuals = np.where(has_variance, np.sqrt(total_squares) / values, 0.0)
    # A component with no variance is right only if the landmarks have left none unexplained.
    if (
        basis.signs is None
        and trace - values.sum() > 1e-4 * trace + 100 * basis.rounding.compute_noise_floor(n)
    ):
        residuals[~has_variance] = math.inf
        errors[~has_variance] = bounds[~has_variance] = 1.0
    return ErrorEstimate(residuals[:k], errors[:k], bounds[:k], trace)


def _compute_residuals(
    rows: RowSource, fit: NystromFit, sample: RowSample, self_fraction: float
) -> _Residuals:
    """One pass of the exact kernel between all the rows and the sampled ones.

    In a subsample of the data, a row's residual with itself weighs more than it does in the whole.
    The fraction `self_fraction` of it is left out.
    """
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    components, basis = fit.components, fit.basis
    expansion, all_scores = components.expansion, components.scores
    sampled = Landmarks.from_rows(rows, basis.kernel, sample.indices)
    operator = fit.make_exact_operator(sampled.reference_points)
    blocks, _, multiply_transposed = operator.make_products(rows, all_scores.width + 1)
    if fit.prepared_rows is not None and operator.is_fused(all_scores.width + 1):
        blocks = fit.prepared_rows  # Both operators have the same origin.

    def compute_sums(block: Array, span: slice) -> tuple[Array, Array]:
        scores = backend.cast(all_scores.read_block(span), block.dtype)
        scores = xp.concat([scores, backend.full((scores.shape[0], 1), 1.0, block.dtype)], axis=1)
        return multiply_transposed(block, scores), sum_columns(backend, scores)

    exact, totals = blocks.reduce_blocks(compute_sums, also_reads=all_scores)
    row_means = exact[:, -1:] / n
    landmark_kernel = basis.evaluate_kernel(sampled.points)
    scores = landmark_kernel @ expansion.weights - expansion.offset
    approximate = landmark_kernel @ fit.images.weights - fit.images.offset
    residuals = exact[:, :-1] - row_means * totals[:, :-1] - approximate
    if self_fraction:
        features = basis.compute_features(landmark_kernel.mT)
        self_residuals = compute_kernel_diagonal(
            basis.kernel, sampled.points, sample.indices
        ).collect()[:, 0]
        self_residuals = self_residuals - backend.sum_of_products(
            features, basis.apply_signs(features)
        )
        residuals -= self_fraction * self_residuals[:, None] * scores
    fractions = sample.weights / xp.sum(sample.weights)
    residuals -= fractions @ residuals  # H, on the left of K̃, removes the mean.
    # The approximation's own mean is known on all rows, so only what it misses is sampled.
    mean_error = fractions @ (row_means[:, 0] - landmark_kernel @ components.mean.weights)
    inverses = backend.asarray(np.where(fit.eigenvalues > 0, fit.eigenvalues, np.inf) ** -0.5)
    unconverged = approximate - scores * components.eigenvalues
    return _Residuals(scores * inverses, residuals * inverses, unconverged * inverses, mean_error)


def _deflate_residuals(sampled: _Residuals, weights: Array, eigenvalues: Floats) -> _Residuals:
    """Make each column of RU orthogonal, on the sample, to the far larger components.

    K̃ multiplies the rounding in a weak component's scores by the leading eigenvalues, which can
    dominate its residual. The part removed would move its eigenvalue only in second order.
    """
    is_dominant = eigenvalues[:, None] > _DEFLATION_RATIO * eigenvalues
    if not is_dominant.any():
        return sampled
    backend = get_backend(weights)
    xp, roots = backend.xp, weights[:, None] ** 0.5
    # The products were centred on the sample, so the components must be too.
    centered = sampled.vectors - weights @ sampled.vectors / xp.sum(weights)
    basis = xp.linalg.qr(roots * centered)[0]
    mask = backend.asarray(is_dominant[: basis.shape[1]])
    coefficients = xp.where(mask, basis.mT @ (roots * sampled.products), 0.0)
    return sampled._replace(products=sampled.products - basis @ coefficients / roots)


def _estimate_eigenvalues(values: Floats, shifts: Floats, squares: Floats) -> Floats:
    """Estimates of the exact eigenvalues, from UᵀRU and the squared norms of RU's columns."""
    off_diagonal_squares = np.maximum(squares - np.diagonal(shifts) ** 2, 0)
    matrix = np.diag(values + _compute_second_order(values, off_diagonal_squares)) + shifts
    return np.asarray(np.linalg.eigvalsh(matrix)[::-1])


def _compute_second_order(values: Floats, squared_residuals: Floats) -> Floats:
    """About ‖r‖² over the gap to the eigenvalues that were not computed, and at most ‖r‖."""
    gaps = values - values[-1]
    return np.asarray(np.sqrt(gaps**2 / 4 + squared_residuals) - gaps / 2)
