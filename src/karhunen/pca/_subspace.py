"""A fitted principal subspace: scores, reconstructions, distances and its Gaussian model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from karhunen._backend import Array, Backend, DType
from karhunen._data.centered import CenteredRows
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource
from karhunen._data.weights import apply_weights
from karhunen._schema import DeviceArray, FloatDType, Scalar, register_schema
from karhunen.linalg._axes import PrincipalAxes
from karhunen.linalg._moments import sum_rows
from karhunen.linalg._outliers import ResidualSpectrum, estimate_leave_one_out_errors
from karhunen.linalg._precision import MAX_RATIO_SVD, validate_resolution
from karhunen.linalg._results import compute_sign_flips
from karhunen.pca._gaussian import LatentGaussian

# Squares of values in this range neither overflow nor underflow in float32.
_FLOAT32_SAFE_RANGE = (1e-9, 1e9)
_MIN_NOISE_RATIO = 1e-13  # Float64 residuals under this fraction of the scores are mostly rounding.


@register_schema(
    "subspace",
    mean=DeviceArray("d", "float64"),
    scale=DeviceArray("d", "float64", optional=True),
    directions=DeviceArray("k d"),
    deviations=DeviceArray("k", "float64"),
    noise=Scalar(float),
    dtype=FloatDType(),
)
@dataclass(frozen=True)
class Subspace:
    """k orthonormal `directions` (k, d) through `mean`, in features divided by `scale`.

    `deviations` (k,) are the standard deviations along them, and `noise` is that in each of the
    other d − k dimensions. They are kept unsquared, so that extreme units stay in range.
    `dtype` is the minimum precision in which rows may be projected.
    """

    backend: Backend
    mean: Array
    scale: Array | None
    directions: Array
    deviations: Array
    noise: float
    dtype: DType

    @classmethod
    def from_axes(cls, axes: PrincipalAxes, k: int, ddof: int) -> "Subspace":
        """Take the first k axes, and spread the remaining variance over the other dimensions."""
        backend, xp, d = axes.backend, axes.backend.xp, axes.mean.shape[0]
        ratios = axes.variance_ratios
        sqrt_dof = math.sqrt(axes.weight - ddof)
        has_full_spectrum = axes.solver == "full" or ratios.shape[0] >= min(axes.count - 1, d)
        if has_full_spectrum:
            discarded = float(xp.sum(ratios[k:]))
        else:
            discarded = max(1 - float(xp.sum(ratios[:k])), 0)
        noise = axes.norm * math.sqrt(discarded / (d - k)) / sqrt_dof if k < d else 0.0
        leading, deviations = axes.directions[:k, :], axes.singular_values[:k] / sqrt_dof
        directions = backend.cast(leading * compute_sign_flips(backend, leading.mT).mT, axes.dtype)
        return cls(backend, axes.mean, axes.scale, directions, deviations, noise, axes.dtype)

    def compute_scores(self, rows: RowSource, whiten: bool) -> Rows:
        """((x − mean)/scale) @ directionsᵀ as lazy rows (n, k), of variance 1 if `whiten`."""
        xp = self.backend.xp
        axes = self.backend.to_float64(self.directions.mT)
        if self.deviations.shape[0] == 0:
            return rows.map_blocks(lambda block: block[:, :0], 0)
        mean = self.mean if self.scale is None else self.mean / self.scale
        min_deviation = float(self.deviations[-1])
        if min_deviation == 0:
            min_deviation = xp.min(xp.where(self.deviations > 0, self.deviations, self._unit))
        # The mean's size in standard deviations tells `CenteredRows` whether it must centre first.
        offset = math.sqrt(float(self.backend.compute_squared_norms(mean / min_deviation)))
        dtype = xp.result_type(self.dtype, rows.dtype)
        centred = CenteredRows(rows, self.mean, self.scale, offset=offset, dtype=dtype)
        return centred.matmul(axes * self.whitening if whiten else axes)

    @property
    def whitening(self) -> Array:
        """1/`deviations`, (k,), with 0 for a component that has no variance."""
        return self.backend.xp.where(self.deviations > 0, 1 / self.deviations, 0.0)

    def reconstruct_rows(self, scores: Rows, whiten: bool) -> Rows:
        """The points of the subspace that have these scores (n, k), as lazy rows (n, d)."""
        directions = self.backend.to_float64(self.directions)
        if whiten:
            directions = directions * self.deviations[:, None]
        if self.scale is not None:
            directions = directions * self.scale
        dtype = self.backend.xp.result_type(self.dtype, scores.dtype)
        return scores.astype(dtype).matmul(directions, -self.mean)

    def compute_squared_residuals(self, rows: RowSource) -> Rows:
        """Each row's squared distance from the subspace, as lazy float64 rows (n, 1)."""
        unit = self._unit
        return self.compute_relative_residuals(rows).map_blocks(lambda block: block * unit * unit)

    def compute_relative_residuals(self, rows: RowSource) -> Rows:
        """`compute_squared_residuals` divided by the largest variance, which cannot overflow."""
        return self._map_residuals(rows, lambda squares, _: squares)

    def estimate_leave_one_out_residuals(self, rows: RowSource, count: int, ddof: int) -> Rows:
        """Estimate the leave-one-out relative residuals of some of the `count` training rows."""
        backend, unit = self.backend, self._unit
        inverse_roots = self.whitening * (unit / math.sqrt(count - ddof))

        def correct_residuals(squares: Array, scores: Array) -> Array:
            scores = backend.to_float64(scores) / unit
            return estimate_leave_one_out_errors(backend, squares, scores, inverse_roots, count)

        return self._map_residuals(rows, correct_residuals)

    def measure_residual_spectrum(self, rows: RowSource, count: int, ddof: int) -> ResidualSpectrum:
        """Measure it on a few of the `count` training rows, relative to the largest variance."""
        backend, xp, unit = self.backend, self.backend.xp, self._unit
        residuals = backend.to_float64(rows.collect(copy=False, local=True)) - self.mean
        residuals /= unit if self.scale is None else unit * self.scale
        directions = backend.to_float64(self.directions)
        residuals -= residuals @ directions.mT @ directions
        is_wide = len(rows) < rows.width  # Both Gram matrices have the same norm.
        gram = residuals @ residuals.mT if is_wide else residuals.mT @ residuals
        eigenvalues = (self.deviations / unit) ** 2 * (count - ddof)
        errors, norm = backend.compute_squared_norms(residuals), xp.linalg.vector_norm(gram)[None]
        return ResidualSpectrum(eigenvalues, errors, norm, count, min(count - 1, rows.width))

    def _map_residuals(self, rows: RowSource, postprocess: Callable[[Array, Array], Array]) -> Rows:
        """Return lazy rows (n, 1) of `postprocess(relative squared residuals, scores)`."""
        backend, xp = self.backend, self.backend.xp
        unit = self._unit
        low, high = _FLOAT32_SAFE_RANGE
        dtype = xp.result_type(self.dtype, rows.dtype) if low < unit < high else xp.float64
        directions = backend.cast(self.directions, dtype)
        is_full_rank = directions.shape[0] == directions.shape[1]

        def process_block(block: Array) -> Array:
            # Form the residual explicitly, because ‖x‖² − ‖z‖² would cancel.
            scores = block if is_full_rank else block @ directions.mT
            block -= block if is_full_rank else scores @ directions
            if dtype == xp.float32:
                squares = backend.to_float64(backend.compute_squared_norms(block)) / unit**2
            else:
                block /= unit
                squares = backend.compute_squared_norms(block)
            return postprocess(squares, scores)[:, None]

        centered = CenteredRows(rows, self.mean, self.scale, dtype=dtype)
        return centered.map_blocks(process_block, 1, xp.float64)

    def refine_noise(
        self, rows: RowSource, axes: PrincipalAxes, ddof: int, tol: float, weights: Weights = None
    ) -> "Subspace":
        """This subspace, with `noise` measured again if it is not accurate to `tol`.

        Most solvers find the discarded variance by subtraction from the total, which cancels when
        little is discarded. It is then summed from the training rows' residuals, in one pass.
        """
        xp = self.backend.xp
        k, d = self.directions.shape
        dof = axes.weight - ddof
        eps = self.backend.get_eps(self.dtype)
        discarded_fraction = (self.noise / (axes.norm or 1)) ** 2 * (d - k) * dof
        if k == d or axes.solver == "full" or discarded_fraction * tol >= 3 * eps:
            return self
        unit = self._unit
        residuals = apply_weights(self.compute_relative_residuals(rows), weights)
        discarded = float(sum_rows(residuals)[0]) / dof
        retained = float(xp.sum((self.deviations / unit) ** 2))
        if k < axes.max_rank and discarded <= _MIN_NOISE_RATIO**2 * retained:
            validate_resolution(rows, axes.spreads, MAX_RATIO_SVD, axes.scale is not None)
        if discarded <= (4 * eps) ** 2 * retained:  # The residuals are only rounding errors.
            return replace(self, noise=0.0)
        return replace(self, noise=unit * math.sqrt(discarded / (d - k)))

    def compute_log_densities(self, rows: RowSource) -> Rows:
        return self.to_gaussian().compute_log_densities(rows)

    def compute_mahalanobis(self, rows: RowSource) -> Rows:
        return self.to_gaussian().compute_mahalanobis(rows)

    def to_gaussian(self, noise: float | None = None) -> LatentGaussian:
        """Probabilistic PCA's model, in the data's own units. `noise` overrides `self.noise`.

        A noise of 0 is raised to rounding level, so that the covariance is invertible.
        """
        backend, xp = self.backend, self.backend.xp
        k, d = self.directions.shape
        floor = 100 * backend.get_eps(self.dtype) * self._unit
        if noise is None and k < d:
            noise = self.noise or floor
        elif noise is None:
            # With every axis kept, any noise up to the smallest deviation gives the same model.
            noise = float(self.deviations[-1]) or floor
        ratios = xp.where(self.deviations > noise, self.deviations / noise, 1.0)
        weights = backend.to_float64(self.directions.mT) * (noise * xp.sqrt(ratios**2 - 1))
        scale = backend.full((d,), 1.0) if self.scale is None else self.scale
        return LatentGaussian(backend, self.mean, weights * scale[:, None], noise * scale)

    @cached_property
    def _unit(self) -> float:
        """The unit of relative values: the largest standard deviation, or 1 if that is 0."""
        largest = float(self.deviations[0]) if self.deviations.shape[0] else self.noise
        return largest or 1.0
