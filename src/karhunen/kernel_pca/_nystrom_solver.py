"""Nyström kernel PCA on given landmarks: centered PCA of every row's features in their basis.

The basis is orthonormal, and spans the landmarks in the kernel's feature space. The scatter matrix
of the features is an operator that never forms them.

See Williams and Seeger (2001), and Hallgren (2021) for centring on all the rows.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from karhunen._backend import Array, DType, Floats
from karhunen._data.checks import check_result
from karhunen._data.inputs import materialize_rows
from karhunen._data.moments import sum_columns
from karhunen._data.rows import Rows
from karhunen._data.source import RowSource, sample_indices
from karhunen._execution.budget import require_memory
from karhunen._kernels.base import Kernel
from karhunen._kernels.operator import KernelExpansion, KernelOperator, OperatorCache
from karhunen._kernels.rounding import OVERFLOW_REMEDY, RoundingEstimate
from karhunen.kernel_pca._components import (
    FLOAT32_RANGE,
    Components,
    FeatureMean,
    compute_null_level,
)
from karhunen.kernel_pca._landmarks import Landmarks
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._lanczos import PROBE_COUNT, choose_block_width
from karhunen.linalg._moments import Moments
from karhunen.linalg._operators import (
    Operator,
    OperatorCost,
    Product,
    ProductCache,
    estimate_lanczos_overhead,
)
from karhunen.linalg._results import EigenSolution

_ROUNDING_SAMPLE_ROWS = 64
_PROBE_COUNT = 16
_MIN_TRACE = 1e-100  # It replaces the trace of a zero matrix.

_MAX_COVERAGE_RATIO = 10  # The most rows that one landmark represents, in units of n/m.
_WARM_UP_DIVISOR = 12
# Rows from which a sample's answer is good enough to save a pass, for a loose and a tight `tol`.
_MIN_WARM_UP_ROWS = (200_000, 500_000)
_MEAN_SAMPLE_ROWS = 512
_POWER_STEPS = 3


@dataclass(frozen=True)
class LandmarkBasis:
    """The landmarks' kernel matrix K_mm, and a matrix W with WWᵀ = (K_mm + ridge·I)⁻¹.

    A row's features are then k(x, landmarks)·W. For a true kernel `factor` is the Cholesky
    factor L, and W = L⁻ᵀ. For an indefinite one `factor` is W itself, the ridge is added to the
    eigenvalues' magnitudes, and the inverse is W·diag(signs)·Wᵀ.
    """

    kernel: Kernel
    landmarks: Landmarks
    rounding: RoundingEstimate
    landmark_gram: Array
    operators: OperatorCache
    ridge: float = 0.0
    factor: Array = None
    signs: Array | None = None
    amplification: float = math.inf
    """An estimate of ‖L⁻¹‖_F, by which an error in each kernel value grows in the features."""

    @classmethod
    def from_landmarks(cls, kernel: Kernel, landmarks: Landmarks) -> "LandmarkBasis":
        """With the least ridge that the rounding of K_mm allows."""
        backend, xp, m = kernel.backend, kernel.backend.xp, len(landmarks)
        kernel = kernel.calibrate_to_points(landmarks.reference_points)
        operators = OperatorCache(kernel, landmarks.reference_points)
        landmark_gram = operators.get_operator(xp.float64).evaluate_rows(landmarks.points).collect()
        part = slice(0, m, math.ceil(m / _ROUNDING_SAMPLE_ROWS))
        rounding = RoundingEstimate.from_entries(
            kernel, landmarks.points.take(np.arange(m)[part]), operators, landmark_gram[part, :]
        )
        # The ridge is in proportion to the entries. It stays on the device until L is known.
        fraction = replace(rounding, entry_rms=1.0).compute_noise_floor(m)
        if not kernel.has_finite_rank:
            # Where K_mm's eigenvalues fade gradually into its rounding, less than this would let
            # that rounding show in the eighth digit of the variances.
            fraction = max(fraction, 1e-13 * m)
        trace = xp.linalg.vector_norm(xp.linalg.diagonal(landmark_gram), ord=1, keepdims=True)
        shift = backend.clamp_min(trace, m * rounding.entry_rms or _MIN_TRACE) * (fraction / m)
        basis = cls(kernel, landmarks, rounding, landmark_gram, operators)._factor_with_ridge(shift)
        if math.isfinite(basis.amplification):
            return basis
        check_result(backend, landmark_gram, "The kernel", OVERFLOW_REMEDY)
        basis = replace(basis, factor=None)
        purpose = f"An indefinite kernel on {m:,} landmarks"
        require_memory(backend, 8 * 10 * m * m, purpose, "Use fewer landmarks")
        values, vectors = backend.eigh(landmark_gram)
        vectors /= xp.sqrt(xp.abs(values) + basis.ridge)
        return replace(basis, factor=vectors, signs=1 - 2 * xp.astype(values < 0, xp.float64))

    def __len__(self) -> int:
        return len(self.landmarks)

    def make_expansion(self, weights: Array, offset: Array, dtype: DType) -> KernelExpansion:
        """The functions with these weights (m, k) on the landmarks."""
        expansion = KernelExpansion(
            self.kernel, self.landmarks.reference_points, weights, offset, dtype
        )
        return expansion.share_operators(self.operators)

    def evaluate_kernel(self, points: Rows) -> Array:
        """The float64 kernel between the points and the landmarks, (points, m)."""
        return (
            self.operators.get_operator(self.kernel.backend.xp.float64)
            .evaluate_rows(points)
            .collect()
        )

    def replace_ridge(self, ridge: float) -> "LandmarkBasis":
        """The basis of a definite kernel with a larger ridge."""
        return self._factor_with_ridge(self.kernel.backend.full((1,), ridge))

    def apply_signs(self, features: Array) -> Array:
        """diag(signs) @ features, so that featuresᵀ times it is the approximate kernel."""
        return features if self.signs is None else features * self.signs[:, None]

    def compute_weights(self, axes: Array) -> Array:
        """W @ axes: the landmarks' weights for directions (m, k) in feature space."""
        if self.signs is not None:
            return self.factor @ axes
        return self.kernel.backend.solve_lower(self.factor, axes, transposed=True)

    def compute_features(self, columns: Array) -> Array:
        """Wᵀ @ columns: the features of points whose kernel values are the columns (m, k)."""
        if self.signs is not None:
            return self.factor.mT @ columns
        return self.kernel.backend.solve_lower(self.factor, columns)

    def _factor_with_ridge(self, ridge: Array) -> "LandmarkBasis":
        """With the Cholesky factor for this `ridge` (1,). On failure `amplification` is NaN."""
        backend, xp = self.kernel.backend, self.kernel.backend.xp
        # In place, because it may fill the budget.
        backend.add_to_diagonal(self.landmark_gram, ridge)
        lower = backend.cholesky(self.landmark_gram)
        backend.add_to_diagonal(self.landmark_gram, -ridge)
        noise = np.random.default_rng(0).standard_normal((len(self), _PROBE_COUNT))
        solved = backend.solve_lower(lower, backend.asarray(noise / math.sqrt(_PROBE_COUNT)))
        numbers = xp.stack([ridge[0], xp.linalg.vector_norm(solved)])
        value, amplification = backend.to_host(numbers).tolist()
        return replace(self, ridge=value, factor=lower, amplification=amplification)


class FeatureScatter(Operator):
    """ΦᵀHΦ for the features Φ = K_nm W, with H = I − 11ᵀ/n. A product returns their mean too.

    `mean_estimate` is near that mean, and a product has about `column_count` columns. It
    caches up to `available_bytes` of blocks that are costly to compute, and of the products' ΦV.
    """

    extra_columns = 1

    def __init__(
        self,
        rows: Rows,
        basis: LandmarkBasis,
        dtype: DType,
        mean_estimate: Array,
        column_count: int,
        available_bytes: float,
    ) -> None:
        backend, n, m = rows.backend, len(rows), len(basis)
        operator = basis.operators.get_operator(dtype)
        available_bytes -= operator.cached_bytes
        self.is_fused = operator.is_fused(column_count)
        products = operator.make_products(rows, column_count)
        if self.is_fused or operator.should_cache(n * m):
            products = products._replace(blocks=products.blocks.cache_rows(available_bytes))
        cached_bytes = products.blocks.cached_bytes
        computed = n * m - (0 if self.is_fused else cached_bytes / operator.itemsize)
        per_pass = backend.profile.read_flops / 2 * n * m + operator.entry_flops * computed
        super().__init__(
            backend, dtype, m, OperatorCost(per_pass, 4 * n * m + 8 * m * m, 3 * n * m * m)
        )
        self.noise = basis.rounding.compute_noise_floor(n)
        self.reserved_bytes = 2 * self.column_bytes * m + operator.cached_bytes + cached_bytes
        self._entries = operator.evaluate_rows(rows) if self.is_fused else products.blocks
        self.prepared_rows = products.blocks if self.is_fused else None
        self._products = products
        self.basis = basis
        self._mean_estimate = mean_estimate
        self._ones_column = backend.asarray(np.r_[np.zeros(m), -1.0][:, None])
        self._cache = ProductCache(products.blocks, available_bytes - cached_bytes)

    def matmul(self, block: Array) -> Product:
        backend, n = self.backend, len(self._entries)
        blocks, multiply, multiply_transposed = self._products
        # Subtracting the estimated mean keeps the sums from cancelling. One more column, which
        # is all ones, finds the true mean.
        xp = backend.xp
        coefficients = xp.concat(
            [self.basis.compute_weights(block), self._mean_estimate[None, :] @ block]
        )
        coefficients = backend.cast(
            xp.concat([coefficients, self._ones_column], axis=1), self.dtype
        )
        cache_slot = self._cache.allocate_entry(block)

        def compute_sums(kernel_block: Array, span: slice) -> tuple[Array, Array]:
            scores = multiply(kernel_block, coefficients[:-1, :], coefficients[-1, :])
            if cache_slot is not None:
                cache_slot[span, :] = scores[:, :-1]
            return multiply_transposed(kernel_block, scores), sum_columns(backend, scores)

        summary_bytes = self.column_bytes * coefficients.shape[1]
        products, totals = blocks.reduce_blocks(compute_sums, summary_bytes=summary_bytes)
        check_result(backend, products, "The kernel", OVERFLOW_REMEDY)
        products = self.basis.compute_features(products)
        mean = products[:, -1] / n
        return Product(products[:, :-1] - mean[:, None] * totals[:, :-1], mean)

    def to_dense(self) -> Product:
        self._cache.discard_entries()
        whitening = self.basis.compute_weights(self.backend.eye(self.size))
        moments = Moments.of_rows(self._entries.matmul(whitening))
        check_result(self.backend, moments.scatter, "The kernel", OVERFLOW_REMEDY)
        return Product(moments.scatter, moments.mean)

    def compute_scores(self, axes: Array, mean: Array) -> Rows:
        """The rows of (Φ − mean) @ axes."""
        if (cached := self._cache.matmul(axes)) is not None:
            return cached.subtract_row((mean - self._mean_estimate) @ axes)
        blocks, multiply, _ = self._products
        weights = self.backend.cast(self.basis.compute_weights(axes), self.dtype)
        offset = self.backend.cast(mean @ axes, self.dtype)
        return blocks.map_blocks(
            lambda block: multiply(block, weights, offset), axes.shape[1], allocates=True
        )


@dataclass(frozen=True)
class NystromFit:
    """The components, with what the check of their error needs.

    Attributes
    ----------
    eigenvalues : those of `components`, on the host
    projections : rows (n, k + 1)
        The scores, and then the centred features' inner product with a centre c. That is close to
        the features' mean μ, and equal to it along the components.
    projection_functions : the functions that give those rows
    center_term : 2μ·c − ‖c‖², so that ‖φ(x) − c‖² = k(x, x) − 2·projections[k] − center_term
    images : the functions that the approximate kernel makes of the components
        They are λ times the components once the solver has converged.
    rounding_level : the eigenvalue that rounding could make
    ridge_level : about the most that the least possible ridge takes from an eigenvalue
        That ridge grows with the number of landmarks, so more of them do not lower this.
    prepared_rows : the left operand of the fused products, or None if they were not fused
    """

    components: Components
    eigenvalues: Floats
    basis: LandmarkBasis
    projections: Rows
    projection_functions: KernelExpansion
    center_term: Array
    images: KernelExpansion
    rounding_level: float
    ridge_level: float
    prepared_rows: Rows | None

    def materialize_projections(self) -> "NystromFit":
        """The same, with the projections computed now, which frees the tiles."""
        projections = self.projections
        if _is_within_float32_range(self.eigenvalues):
            projections = projections.astype(self.basis.landmarks.points.dtype)
        projections = materialize_rows(projections)
        k = self.components.scores.width
        components = replace(
            self.components, scores=projections.map_blocks(lambda block: block[:, :k], k)
        )
        return replace(self, components=components, projections=projections)

    def make_exact_operator(
        self, reference_points: RowSource, dtype: DType = None
    ) -> KernelOperator:
        """The kernel against other points. By default its tiles are as accurate as the fit's."""
        backend, kernel = reference_points.backend, self.basis.kernel
        # They can be far from the landmarks' origin.
        exact_kernel = kernel.extend_to_points(reference_points)
        if dtype is None and exact_kernel.cancellation <= 10 * kernel.cancellation:
            dtype = self.images.dtype
        dtype = backend.xp.float64 if dtype is None else dtype
        return KernelOperator.from_sample(exact_kernel, reference_points, dtype)


class WarmStart(NamedTuple):
    """What a fit on other landmarks, or on a sample of the rows, passes on to the next.

    `functions` has the components and then the mean. `min_variance` is that of the k-th.
    """

    functions: KernelExpansion
    min_variance: float

    @classmethod
    def from_fit(cls, fit: NystromFit, k: int) -> "WarmStart":
        expansion, xp = fit.components.expansion, fit.projections.backend.xp
        weights = xp.concat([expansion.weights, fit.components.mean.weights[:, None]], axis=1)
        functions = replace(expansion, weights=weights, offset=0 * weights[0, :], dtype=xp.float64)
        return cls(functions, float(fit.eigenvalues[k - 1]) / len(fit.projections))


class _Eigenpairs(NamedTuple):
    """A solution of the scatter's eigenproblem, with the numbers that the host needs."""

    scatter: FeatureScatter
    solution: EigenSolution
    values: Floats
    lowest: float
    squared_mean_norm: float


def compute_nystrom_components(
    rows: RowSource,
    basis: LandmarkBasis,
    k: int,
    solver: EigenSolver,
    warm_start: WarmStart | None = None,
    ridge_bias: float = 0.0,
) -> NystromFit:
    """The k leading components of all the rows, in the space that the landmarks span.

    The ridge may lower the eigenvalues by the fraction `ridge_bias`, if that allows float32 tiles.
    """
    xp, n, m = rows.backend.xp, len(rows), len(basis)
    ridge_level = _MAX_COVERAGE_RATIO * basis.ridge * n / m
    can_iterate = basis.signs is None and solver.can_iterate(m, k)

    # Estimate the components and the mean, and choose the tiles' dtype from the estimates.
    estimates, variance = _compute_initial_estimates(
        rows, basis, k, solver, warm_start, can_iterate
    )
    dtype = _choose_tile_dtype(rows, basis, variance, solver.tol)
    # A ridge δ lowers an eigenvalue by about δ over that of K_mm, which is m times the variance.
    ridge = ridge_bias * m * variance
    if dtype != rows.dtype and basis.signs is None and ridge > basis.ridge:
        ridged = basis.replace_ridge(ridge)
        if _choose_tile_dtype(rows, ridged, variance, solver.tol) == rows.dtype:
            basis, dtype = ridged, rows.dtype
    estimates = basis.compute_features(estimates)
    mean = estimates[:, -1:]
    # With the mean in the solver's basis, the rows' products with it cost no further pass.
    start = xp.concat([mean, estimates[:, :-1]], axis=1) if can_iterate else None

    if can_iterate and _is_warm_up_worthwhile(rows, m, k, solver.tol):
        sample = rows.select_rows(sample_indices(n, n // _WARM_UP_DIVISOR))
        scatter = _make_scatter(sample, basis, dtype, mean, k, solver)
        start = xp.concat([mean, solver.estimate_eigenpairs(scatter, k, 2, start).images], axis=1)
        solver = replace(solver, min_passes=1.0)
        del scatter

    pairs = _find_eigenpairs(_make_scatter(rows, basis, dtype, mean, k, solver), k, solver, start)
    variance = float(pairs.values[k - 1]) / n if _is_within_float32_range(pairs.values[:k]) else 0.0
    if dtype != xp.float64 and _choose_tile_dtype(rows, basis, variance, solver.tol) != dtype:
        start = xp.concat([mean, pairs.solution.vectors], axis=1)
        del pairs  # The second attempt needs the memory of its cache.
        scatter = _make_scatter(rows, basis, xp.float64, mean, k, solver)
        pairs = _find_eigenpairs(scatter, k, solver, start)
    return _assemble_fit(rows, basis, pairs, mean, ridge_level)


def _choose_tile_dtype(rows: Rows, basis: LandmarkBasis, variance: float, tol: float) -> DType:
    """The dtype in which the features' noise is under √tol of the weakest component's deviation."""
    float64 = rows.backend.xp.float64
    if rows.dtype == float64 or basis.signs is not None or not variance > 0:
        return float64
    noise_to_signal = basis.amplification / math.sqrt(variance)
    return basis.rounding.choose_dtype(noise_to_signal * math.sqrt(tol), tol)


def _is_warm_up_worthwhile(rows: RowSource, m: int, k: int, tol: float) -> bool:
    """Whether about four Lanczos steps on a sample of `rows` cost less than the pass they save."""
    n, width = len(rows), choose_block_width(k)
    for_loose_tol, for_tight_tol = _MIN_WARM_UP_ROWS
    saves_time = n * m * width > estimate_lanczos_overhead(rows.backend.profile, m, width)
    is_large = n >= (for_tight_tol if tol <= 1e-4 else for_loose_tol)
    return is_large and saves_time and rows.is_cheap_to_sample


def _make_scatter(
    rows: RowSource, basis: LandmarkBasis, dtype: DType, mean: Array, k: int, solver: EigenSolver
) -> FeatureScatter:
    """The operator with tiles in `dtype`. It caches what the solver's scratch leaves space for."""
    m = len(basis)
    available_bytes = solver.compute_cache_budget(rows.backend, m, k) - 16 * m * m
    return FeatureScatter(rows, basis, dtype, mean[:, 0], choose_block_width(k), available_bytes)


def _find_eigenpairs(
    scatter: FeatureScatter, k: int, solver: EigenSolver, start: Array | None
) -> _Eigenpairs:
    backend, basis = scatter.backend, scatter.basis
    if basis.signs is None:
        solution = solver.find_eigenpairs(scatter, k, start)
    else:
        solution = _solve_indefinite(scatter, basis.signs, k, solver)
    squared_mean_norm = solution.mean @ basis.apply_signs(solution.mean[:, None])
    parts = [solution.values, solution.min_eigenvalue[None], squared_mean_norm]
    numbers = backend.to_host(backend.xp.concat(parts))
    return _Eigenpairs(scatter, solution, numbers[:-2], float(numbers[-2]), float(numbers[-1]))


def _is_within_float32_range(eigenvalues: Floats) -> bool:
    """Whether float32 rounding of the first eigenvalue is small against the last."""
    return bool(eigenvalues[-1] > FLOAT32_RANGE * eigenvalues[0])


def _compute_initial_estimates(
    rows: RowSource,
    basis: LandmarkBasis,
    k: int,
    solver: EigenSolver,
    warm_start: WarmStart | None,
    can_iterate: bool,
) -> tuple[Array, float]:
    """Estimates of the components and then of the mean, as their values on the landmarks.

    The second result is an estimate of the k-th variance, or 0.
    """
    backend, xp, m = rows.backend, rows.backend.xp, len(basis)
    if warm_start is not None:
        return warm_start.functions(basis.landmarks.points).collect(), warm_start.min_variance
    sample = rows.select_rows(sample_indices(len(rows), _MEAN_SAMPLE_ROWS), local=True)
    mean = xp.mean(basis.evaluate_kernel(sample), axis=0)[:, None]
    if not can_iterate:
        return mean, 0.0
    # The landmarks are a sample of the rows, and K_mm's eigenvectors give its components. It is
    # not centred, which adds one, so the k-th variance is at least the next eigenvalue.
    images = basis.landmark_gram @ backend.asarray(
        solver.rng.standard_normal((m, choose_block_width(k) - PROBE_COUNT))
    )
    for _ in range(_POWER_STEPS):
        vectors, triangle = xp.linalg.qr(images)
        images = basis.landmark_gram @ vectors
    # In subspace iteration, the diagonal of the triangular factor converges to the eigenvalues.
    return xp.concat([images, mean], axis=1), abs(float(triangle[k, k])) / m


def _assemble_fit(
    rows: RowSource,
    basis: LandmarkBasis,
    pairs: _Eigenpairs,
    mean_estimate: Array,
    ridge_level: float,
) -> NystromFit:
    """The fit, with no weight on components that have no variance."""
    backend, xp = rows.backend, rows.backend.xp
    scatter, solution, k = pairs.scatter, pairs.solution, len(pairs.values)
    null_level = compute_null_level(scatter, pairs.values[0], pairs.lowest)
    eigenvalues = _remove_null_values(pairs, null_level)
    axes, images, mean = solution.vectors, solution.images, solution.mean
    # Unlike the mean, this centre is in the solver's basis, so its products take no further pass.
    center = mean_estimate + axes @ (axes.mT @ (mean[:, None] - mean_estimate))
    if not eigenvalues.all():
        has_variance = backend.asarray(np.float64(eigenvalues > 0))
        axes, images = axes * has_variance, images * has_variance
    # Columns: k axes, the centre, k images and the mean.
    directions = xp.concat([axes, center, images, basis.apply_signs(mean[:, None])], axis=1)
    weights, offsets = basis.compute_weights(directions), mean @ directions
    functions = basis.make_expansion(weights, offsets, scatter.dtype)
    projections = scatter.compute_scores(directions[:, : k + 1], mean)
    components = Components(
        functions.select_columns(slice(0, k)),
        backend.asarray(eigenvalues),
        projections.map_blocks(lambda block: block[:, :k], k),
        FeatureMean(weights[:, -1], pairs.squared_mean_norm),
        solution.residual,
        solution.solver,
        solution.passes,
        pairs.lowest if basis.signs is not None and pairs.lowest < -null_level else 0.0,
        scatter.is_fused,
    )
    return NystromFit(
        components,
        eigenvalues,
        basis,
        projections,
        functions.select_columns(slice(0, k + 1)),
        (2 * mean - center[:, 0]) @ center[:, 0],
        functions.select_columns(slice(k + 1, -1)),
        null_level,
        ridge_level,
        scatter.prepared_rows,
    )


def _remove_null_values(pairs: _Eigenpairs, null_level: float) -> Floats:
    """The eigenvalues, with 0 for those under `null_level`, or near it with constant scores.

    Repeated rows are rounded alike, and the products then add their errors up.
    """
    scatter, solution, backend = pairs.scatter, pairs.solution, pairs.scatter.backend
    has_variance = pairs.values > null_level
    if solution.solver != "dense" and (has_variance & (pairs.values < 1e4 * scatter.noise)).any():
        moments = Moments.of_rows(scatter.compute_scores(solution.vectors, solution.mean))
        has_variance &= backend.to_host(backend.xp.linalg.diagonal(moments.scatter)) > null_level
    return np.where(has_variance, pairs.values, 0.0)


def _solve_indefinite(
    scatter: FeatureScatter, flips: Array, k: int, solver: EigenSolver
) -> EigenSolution:
    """Eigenpairs of the centred Φ·diag(flips)·Φᵀ, as axes whose scores have the usual length.

    With ΦᵀHΦ = RRᵀ, they are those of Rᵀ·diag(flips)·R.
    """
    backend, xp = scatter.backend, scatter.backend.xp
    k = min(scatter.size, k + solver.extra_pairs)
    full_solution = replace(solver, method="dense").find_eigenpairs(scatter, scatter.size)
    root = full_solution.vectors * xp.sqrt(xp.abs(full_solution.values))
    signed = flips[:, None] * root
    values, vectors = backend.eigh(root.mT @ signed)
    top = values[:k]
    axes = signed @ vectors[:, :k] / xp.sqrt(xp.where(top > 0, top, 1.0))
    return EigenSolution(
        top, axes, "dense", 1, xp.zeros_like(top), axes * top, values[-1], full_solution.mean
    )
