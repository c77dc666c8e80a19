"""The components of exact or Nyström kernel PCA, and novelty scores.

A row's novelty is the distance of its image in feature space from the fitted subspace
(Hoffmann, 2007).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from karhunen._backend import HOST, Array, get_backend
from karhunen._data.checks import check_result
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._kernels.base import Kernel
from karhunen._kernels.dot_product import Cosine, Linear
from karhunen._kernels.metrics import Euclidean
from karhunen._kernels.operator import (
    KernelExpansion,
    compute_kernel_diagonal,
    compute_kernel_matrix,
)
from karhunen._kernels.rounding import OVERFLOW_REMEDY
from karhunen._schema import DeviceArray, Scalar, register_schema
from karhunen.linalg._operators import Operator
from karhunen.linalg._outliers import (
    GRAM_ROW_COUNT,
    ResidualSpectrum,
    estimate_leave_one_out_errors,
)

FLOAT32_RANGE = 1e-4
"""Under this fraction of the largest eigenvalue, float32 products cannot resolve another."""

_SATURATION_MARGIN = 0.02  # Of the mean kernel value between training rows.


@register_schema("feature-mean", weights=DeviceArray("m", "float64"), squared_norm=Scalar(float))
@dataclass(frozen=True)
class FeatureMean:
    """The training rows' mean in feature space, Σⱼ weightsⱼ·φ(pointⱼ), and its squared norm."""

    weights: Array
    squared_norm: float


@dataclass(frozen=True)
class Components:
    """Components of the centred Gram matrix K̃, in float64.

    Attributes
    ----------
    expansion : the functions that give a row's scores
    eigenvalues : (k,), with 0 for a component that has no variance
    scores : the training rows' scores, (n, k)
    residuals : (k,), the solver's ‖Av − λv‖
    is_fused : whether the products with the kernel matrix ran in the fused GPU kernel
    """

    expansion: KernelExpansion
    eigenvalues: Array
    scores: Rows
    mean: FeatureMean
    residuals: Array
    solver: str
    passes: int
    negative_eigenvalue: float
    is_fused: bool

    def select_leading(self, k: int) -> "Components":
        """The first k of them."""
        return replace(
            self,
            expansion=self.expansion.select_columns(slice(0, k)),
            eigenvalues=self.eigenvalues[:k],
            scores=self.scores
            if k == self.scores.width
            else self.scores.map_blocks(lambda block: block[:, :k], k),
            residuals=self.residuals[:k],
        )

    def flip_signs(self, flips: Array) -> "Components":
        """Each of them times its entry of `flips` (k,), which is ±1 in float64."""
        expansion, rounded = self.expansion, self.scores.backend.cast(flips, self.scores.dtype)
        return replace(
            self,
            expansion=expansion.replace_weights(
                expansion.weights * flips, expansion.offset * flips
            ),
            scores=self.scores.map_blocks(lambda block: block * rounded, allocates=True),
        )

    def drop_null(self) -> "Components":
        """Those that have variance."""
        return self.select_leading(int(self.scores.backend.xp.count_nonzero(self.eigenvalues)))


def compute_null_level(operator: Operator, highest: float, lowest: float) -> float:
    """The magnitude up to which eigenvalues are rounding error, given the extreme ones."""
    largest = float(max(abs(highest), abs(lowest)))
    return operator.noise + 10 * operator.backend.get_eps(operator.dtype) * largest


def sum_kernel_diagonal(rows: RowSource, kernel: Kernel) -> tuple[float, float]:
    """Σ k(x, x) and Σ |k(x, x)|, in one pass."""
    if kernel.length_scale is not None:  # Such a kernel is 1 at distance 0.
        return len(rows), len(rows)
    backend, xp = rows.backend, rows.backend.xp
    sums = compute_kernel_diagonal(kernel, rows).reduce_blocks(
        lambda block, _: xp.stack([xp.sum(block), xp.sum(xp.abs(block))])
    )
    trace, absolute_sum = check_result(
        HOST, backend.to_host(sums), "The kernel", OVERFLOW_REMEDY
    ).tolist()
    return trace, absolute_sum


class TrainingErrors(NamedTuple):
    """The arguments of `compute_threshold`. A kernel without distances has neither."""

    errors: Array = None
    spectrum: ResidualSpectrum | None = None


def project_rows(rows: Rows, expansion: KernelExpansion, mean: FeatureMean) -> Rows:
    """The rows (n, k + 1) of the scores and then φ(x)·mean − ‖mean‖²/2."""
    backend, xp = rows.backend, rows.backend.xp
    weights = xp.concat([expansion.weights, mean.weights[:, None]], axis=1)
    offset = xp.concat([expansion.offset, backend.full((1,), mean.squared_norm / 2)])
    return expansion.replace_weights(weights, offset)(rows)


def compute_errors(rows: RowSource, expansion: KernelExpansion, mean: FeatureMean) -> Rows:
    """The rows (n, 1) of ‖φ(x) − mean‖² − ‖scores‖², in float64."""
    projections = project_rows(rows, expansion, mean)
    return compute_kernel_diagonal(expansion.kernel, rows).zip_with(
        projections, _subtract_projections
    )


def measure_training_errors(
    sample: RowSource, projections: Array, components: Components
) -> TrainingErrors:
    """From a sample of the training rows, and its `project_rows` in float64."""
    backend, xp, n = sample.backend, sample.backend.xp, len(components.scores)
    expansion, eigenvalues = components.expansion, components.eigenvalues
    errors = _subtract_projections(
        compute_kernel_diagonal(expansion.kernel, sample).collect(), projections
    )[:, 0]
    inverse_roots = xp.where(eigenvalues > 0, eigenvalues**-0.5, 0.0)
    left_out = estimate_leave_one_out_errors(backend, errors, projections[:, :-1], inverse_roots, n)
    left_out = extend_saturated(sample, left_out, expansion, components.mean)

    part = slice(0, len(sample), math.ceil(len(sample) / GRAM_ROW_COUNT))
    subsample = sample.take(np.arange(len(sample))[part])
    scores, mean_terms = projections[part, :-1], projections[part, -1]
    gram = compute_kernel_matrix(expansion.kernel, subsample, subsample) - scores @ scores.mT
    gram -= mean_terms + mean_terms[:, None]
    is_linear = isinstance(expansion.kernel, Linear | Cosine)
    dimension = min(n - 1, sample.width) if is_linear else n - 1
    gram_norm = xp.linalg.vector_norm(gram)[None]
    spectrum = ResidualSpectrum(eigenvalues, errors[part], gram_norm, n, dimension)
    return TrainingErrors(xp.sort(left_out, stable=False), spectrum)


def _subtract_projections(diagonal_values: Array, projections: Array) -> Array:
    backend = get_backend(projections)
    projections = backend.to_float64(projections)
    explained = 2 * projections[:, -1] + backend.compute_squared_norms(projections[:, :-1])
    return backend.clamp_min(diagonal_values - explained[:, None], 0.0)


def extend_saturated(
    rows: RowSource, errors: Array, expansion: KernelExpansion, mean: FeatureMean
) -> Array:
    """The `errors` (n,), with those of distant rows made to grow with their distance.

    A kernel that falls to 0 gives every distant row the same error. If training rows reach it too,
    no threshold on the errors alone can both flag distant rows and keep its rate.
    """
    backend, xp, length = rows.backend, rows.backend.xp, expansion.kernel.length_scale
    if length is None:
        return errors
    limit = (1 + mean.squared_norm) - backend.compute_squared_norms(expansion.offset)
    is_saturated = errors >= limit - _SATURATION_MARGIN * mean.squared_norm
    if not bool(xp.any(is_saturated)):
        return errors
    reference = expansion.reference_points.sample_rows(1)
    metric = Euclidean(backend).calibrate_to_points(reference)
    squares = compute_kernel_matrix(metric, rows, reference)[:, 0] / length / length
    return xp.where(is_saturated, limit + xp.where(xp.isnan(squares), xp.inf, squares), errors)
