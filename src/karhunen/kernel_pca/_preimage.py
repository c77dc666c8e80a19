"""Pre-images: rows reconstructed from their kernel PCA scores.

For any kernel, a regression maps scores back to rows (Bakır, Weston and Schölkopf, 2004).

The Gaussian kernel also has the fixed-point iteration of Mika and others (1999). Scores represent
the point Σⱼ wⱼ·φ(lⱼ) in feature space, with the weights w on the reference points l. Its pre-image
maximizes f(z) = Σⱼ wⱼ·k(z, lⱼ), and satisfies z = Σⱼ wⱼ·k(z, lⱼ)·lⱼ / f(z).
"""

import math

from karhunen._backend import Array
from karhunen._backend.pairwise import PowerOfDifference
from karhunen._data.centered import CenteredRows
from karhunen._data.checks import check_result
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows
from karhunen._data.source import ArrayRows, RowSource, compute_median_row
from karhunen._execution.budget import get_memory_budget
from karhunen._kernels.dot_product import DotProduct, Linear
from karhunen._kernels.factory import compute_median_gamma
from karhunen._kernels.operator import KernelExpansion, KernelOperator, compute_kernel_matrix
from karhunen._kernels.radial import Gaussian
from karhunen.kernel_pca._components import FeatureMean
from karhunen.linalg._moments import Moments

_MAX_ITERATIONS = 200
_MIN_IMPROVEMENT = 1e-5  # In f, relative.
_MAX_START_POINTS = 1000
# Tiles stop falling just below this, which a huge reference point would multiply up.
_MIN_KERNEL_VALUE = 1e-25

MAX_PREIMAGE_ROWS = 3000
"""The most training rows that the regression learns from."""


def compute_fixed_point_preimages(
    scores: Rows, expansion: KernelExpansion, mean: FeatureMean
) -> Rows:
    """The rows (n, d) of the pre-images.

    Each starts where f is largest, among the reference points' mean and a sample of them. A step
    that would lower f is halved instead, so the denominator cannot vanish.
    """
    backend, xp, reference_points = scores.backend, scores.backend.xp, expansion.reference_points
    dtype = xp.result_type(expansion.dtype, scores.dtype)
    operator = KernelOperator(expansion.kernel, reference_points, dtype)
    # A fill value would carry the mean far away.
    center = backend.to_float64(compute_median_row(reference_points))
    centered_points: Rows = CenteredRows(
        reference_points,
        center,
        None,
        offset=math.inf if reference_points.is_array else 0,
        dtype=dtype,
    )
    if reference_points.is_array:
        centered_points = centered_points.cache_rows(get_memory_budget(backend).operand)
    axes = xp.concat([expansion.weights, mean.weights[:, None]], axis=1)

    count = min(
        _MAX_START_POINTS,
        max(1, get_memory_budget(backend).intermediate // (8 * reference_points.width)),
    )
    reference_mean = reference_points.compute_column_statistics().mean
    starts = xp.concat(
        [reference_mean[None, :], backend.to_float64(reference_points.sample_rows(count).collect())]
    )
    start_projections = (
        KernelOperator(expansion.kernel, reference_points, xp.float64)
        .matmul(ArrayRows(starts, backend), axes, 0 * axes[0, :])
        .collect()
    )
    starts = backend.cast(starts, dtype)
    center = backend.cast(center, dtype)

    def compute_step(points: Array, weights: Array) -> tuple[Array, Array]:
        """f at the points, (n, 1), and where the iteration would move them."""
        terms = operator.evaluate_rows(ArrayRows(points, backend)).collect()
        terms = xp.where(terms > _MIN_KERNEL_VALUE, terms * weights, 0.0)
        value = xp.sum(terms, axis=1, keepdims=True)
        weighted_sum = backend.cast(centered_points.transposed_matmul(terms.mT).mT, dtype)
        target = center + weighted_sum / xp.where(value > 0, value, 1.0)
        return value, xp.where((value > 0) & xp.isfinite(target), target, points)

    def solve_block(block: Array) -> Array:
        coordinates = xp.concat(
            [backend.to_float64(block), backend.full((block.shape[0], 1), 1.0)], axis=1
        )
        weights = backend.cast(coordinates @ axes.mT, dtype)
        points = xp.take(starts, xp.argmax(coordinates @ start_projections.mT, axis=1), axis=0)
        value, target = compute_step(points, weights)
        is_active = value > 0
        for _ in range(_MAX_ITERATIONS):
            if not bool(xp.any(is_active)):
                break
            next_value, next_target = compute_step(target, weights)
            is_better = is_active & (next_value >= value)
            # Each row stops by itself, so that its result does not depend on the others.
            is_active = is_active & (xp.abs(next_value - value) > _MIN_IMPROVEMENT * value)
            halved = (points + target) / 2
            points = xp.where(is_better, target, points)
            target = xp.where(is_better, next_target, halved)
            value = xp.where(is_better, next_value, value)
        return points

    scratch = 16 * max(len(reference_points), reference_points.width)
    return scores.map_blocks(solve_block, reference_points.width, dtype, row_scratch=scratch)


def _compute_max_examples(rows: RowSource) -> int:
    """The most rows n for which two n × n matrices and three n × d ones fit the budget."""
    entries, d = get_memory_budget(rows.backend).workspace / 8, rows.width
    return max(2, min(MAX_PREIMAGE_ROWS, int((math.sqrt(9 * d * d + 8 * entries) - 3 * d) / 4)))


def fit_preimage_map(
    expansion: KernelExpansion, examples: RowSource, alpha: float
) -> KernelExpansion:
    """The map from scores to rows, learned from the examples or from a sample of them."""
    examples = examples.sample_rows(_compute_max_examples(examples))
    scores = expansion(examples).astype(examples.backend.xp.float64).collect()
    if isinstance(expansion.kernel, Linear):
        return _fit_least_squares(examples, scores)
    return _fit_kernel_ridge(examples, scores, alpha)


def _fit_least_squares(examples: RowSource, scores: Array) -> KernelExpansion:
    """Least squares, which for the linear kernel is PCA's own reconstruction."""
    backend, xp = examples.backend, examples.backend.xp
    targets, mean = _center_targets(examples)
    moments = Moments.of(scores)
    lengths = xp.sqrt(xp.linalg.diagonal(moments.scatter))
    scales = xp.where(lengths > 0, 1 / lengths, 0.0)
    scales = scales * scales[:, None]
    inverse = xp.linalg.pinv(moments.scatter * scales, rtol=1e-10) * scales
    slopes = inverse @ ((scores - moments.mean).mT @ targets)
    axes = as_rows(backend.eye(scores.shape[1]))
    return KernelExpansion(
        DotProduct(backend), axes, slopes, moments.mean @ slopes - mean, xp.float64
    )


def _fit_kernel_ridge(examples: RowSource, scores: Array, alpha: float) -> KernelExpansion:
    """Gaussian kernel ridge regression about the mean, with its width set by the scores."""
    backend, xp = examples.backend, examples.backend.xp
    targets, mean = _center_targets(examples)
    reference_points = as_rows(scores)
    kernel = Gaussian(
        backend, compute_median_gamma(reference_points, PowerOfDifference(2))
    ).calibrate_to_points(reference_points)
    gram = compute_kernel_matrix(kernel, reference_points, reference_points)
    backend.add_to_diagonal(gram, alpha)
    lower = backend.cholesky(gram)
    weights = backend.solve_lower(lower, backend.solve_lower(lower, targets), transposed=True)
    check_result(backend, weights, "The pre-image map", "Raise alpha")
    return KernelExpansion(kernel, reference_points, weights, -mean, xp.float64)


def _center_targets(examples: RowSource) -> tuple[Array, Array]:
    xp = examples.backend.xp
    targets = examples.astype(xp.float64).collect()
    mean = xp.mean(targets, axis=0)
    targets -= mean
    return targets, mean
