"""Exact kernel PCA: the leading eigenpairs of the centered Gram matrix, and the estimator.

The Gram matrix of all the rows is an operator, whose products do not form it.
"""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np

from karhunen._arguments import Seed
from karhunen._backend import Array, DType, get_backend
from karhunen._data.checks import check_result
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows, add_in_place
from karhunen._data.source import ArrayRows, RowSource
from karhunen._execution.budget import get_memory_budget
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._execution.planner import plan_symmetric_product
from karhunen._kernels.base import Kernel
from karhunen._kernels.factory import KernelSpec
from karhunen._kernels.operator import KernelExpansion, KernelOperator
from karhunen._kernels.rounding import OVERFLOW_REMEDY, RoundingEstimate
from karhunen._schema import DeviceArray, register_schema
from karhunen.kernel_pca._base import FitResult, KernelEmbedding
from karhunen.kernel_pca._components import (
    FLOAT32_RANGE,
    Components,
    FeatureMean,
    compute_null_level,
    sum_kernel_diagonal,
)
from karhunen.kernel_pca._landmarks import LandmarkSampler
from karhunen.kernel_pca._nystrom_solver import LandmarkBasis, compute_nystrom_components
from karhunen.linalg._centering import double_center_into
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._lanczos import PROBE_COUNT, choose_block_width
from karhunen.linalg._operators import NegatedOperator, Operator, OperatorCost, Product
from karhunen.linalg._results import EigenSolution, compute_sign_flips

_WARM_START_LANDMARKS = 256
# Rows per landmark from which it costs less than the pass that it saves.
_MIN_ROWS_PER_LANDMARK = 16
_WARM_START_OPERATION_COUNT = 100  # Its array operations, less those of the pass that it saves.
_MIN_FLOAT32_ROWS = 500
_SEARCH_PASSES = 12


class CenteredGram(Operator):
    """HKH, with H = I − 11ᵀ/n. The mean that a product returns is K1/n.

    Unless a product with `column_count` columns is fused, it computes the tiles on and above the
    diagonal only, and uses each twice. It caches up to `available_bytes` of them.
    """

    extra_columns = 1

    def __init__(
        self,
        rows: Rows,
        operator: KernelOperator,
        column_count: int,
        noise: float,
        available_bytes: float,
    ) -> None:
        backend, n = rows.backend, len(rows)
        triangle_bytes = operator.itemsize * n * n / 2
        self.is_fused = operator.is_fused(column_count)
        caches_tiles = operator.should_cache(n * n / 2) and not self.is_fused
        cache_bytes = min(available_bytes, triangle_bytes) if caches_tiles else 0
        compute_flops = operator.entry_flops * n * n / 2
        read_flops = backend.profile.read_flops * n * n / 2
        per_pass = read_flops + compute_flops * (1 - cache_bytes / triangle_bytes)
        super().__init__(
            backend, operator.dtype, n, OperatorCost(per_pass, 2 * n * n, compute_flops)
        )
        self.noise = noise
        self.reserved_bytes = operator.cached_bytes + cache_bytes
        self._rows = rows
        self._operator = operator
        self._max_cache_bytes = available_bytes if cache_bytes else 0
        self._cache: dict[tuple[int, int], Array] = {}

    def matmul(self, block: Array) -> Product:
        backend, xp, n = self.backend, self.backend.xp, self.size
        ones = backend.full((n, 1), 1.0)
        block = xp.concat([block - xp.mean(block, axis=0), ones], axis=1)
        if self.is_fused:
            zeros = backend.full((block.shape[1],), 0.0, self.dtype)
            product = self._operator.matmul(self._rows, block, zeros).astype(xp.float64).collect()
        else:
            product = self._multiply_by_triangle(block)
        check_result(backend, product, "The kernel", OVERFLOW_REMEDY)
        return Product(product[:, :-1] - xp.mean(product[:, :-1], axis=0), product[:, -1] / n)

    def to_dense(self) -> Product:
        backend, xp = self.backend, self.backend.xp
        self._cache.clear()
        K = self._operator.evaluate_rows(self._rows).astype(xp.float64).collect()
        means = xp.mean(check_result(backend, K, "The kernel", OVERFLOW_REMEDY), axis=0)
        return Product(double_center_into(as_rows(K), K), means)

    def _multiply_by_triangle(self, block: Array) -> Array:
        """K @ block. Each worker takes strips of the triangle, and adds them to its own sum."""
        backend, operator, n = self.backend, self._operator, self.size
        width = operator.estimate_row_scratch(self._rows, 1) // operator.itemsize
        product_bytes = self.column_bytes * block.shape[1]
        side, worker_count, _ = plan_symmetric_product(
            backend.profile, get_memory_budget(backend), n, width, operator.itemsize, product_bytes
        )
        if not operator.cached_bytes:  # Each tile prepares its reference points.
            side = max(1, min(side, operator.tile_width // 2))
        runs = generate_slices(n, side)
        strips = _balance_strips(runs, worker_count)
        worker_by_start = {
            strip.start: position % worker_count for position, strip in enumerate(strips)
        }
        sums = [backend.full(block.shape, 0.0) for _ in range(worker_count)]
        block = backend.cast(block, self.dtype)

        def add_strip(strip: slice) -> None:
            total = sums[worker_by_start[strip.start]]
            for columns, tile in self._iter_strip_tiles(strip, runs[strip.start // side :], side):
                total[strip, :] += backend.to_float64(tile @ block[columns, :])
                if columns != strip:
                    total[columns, :] += backend.to_float64(tile.mT @ block[strip, :])

        map_reduce(backend, strips, add_strip, worker_count=worker_count)
        return reduce(add_in_place, sums)

    def _iter_strip_tiles(
        self, strip: slice, runs: list[slice], side: int
    ) -> Iterator[tuple[slice, Array]]:
        """The strip's tiles. Those on the left, where the columns are short, are cached."""
        missing = []
        for columns in runs:
            if (tile := self._cache.get((strip.start, columns.start))) is None:
                missing.append(columns)
            else:
                yield columns, tile
        if not missing:
            return
        cached_columns = math.sqrt(2 * self._max_cache_bytes / self._operator.itemsize) - side
        rows = self._operator.get_blocks(self._rows).read_block(strip)
        for columns, tile in self._operator.iter_tiles(rows, missing):
            if columns.start < cached_columns:
                self._cache[strip.start, columns.start] = tile
            yield columns, tile


def _balance_strips(strips: list[slice], worker_count: int) -> list[slice]:
    """Reverse every second round, so that each worker gets long and short strips alike."""
    rounds = [strips[first : first + worker_count] for first in range(0, len(strips), worker_count)]
    return [strip for j, turn in enumerate(rounds) for strip in (turn[::-1] if j % 2 else turn)]


def compute_exact_components(
    rows: RowSource, kernel: Kernel, k: int, solver: EigenSolver
) -> tuple[Components, Array]:
    """The k leading components, and their unit eigenvectors (n, k)."""
    backend, xp, n = rows.backend, rows.backend.xp, len(rows)
    width = choose_block_width(k)
    solver.check_feasible(backend, n, k, "Use fewer components, or NystromKernelPCA")
    reference_points = kernel.select_reference_points(rows, np.arange(n))
    calibrated = kernel.calibrate_to_points(reference_points)
    rounding = RoundingEstimate.from_sample(calibrated, rows, reference_points)

    start = None
    dtype = xp.float64
    if n >= _MIN_FLOAT32_ROWS and solver.can_iterate(n, k):
        dtype = rounding.choose_dtype(1.0 / (rounding.entry_rms or 1.0), solver.tol)
        m = max(_WARM_START_LANDMARKS, 4 * width)
        saves_time = n * n * width > _WARM_START_OPERATION_COUNT * backend.profile.launch_flops
        if n >= _MIN_ROWS_PER_LANDMARK * m and saves_time and not kernel.is_from_distances:
            start, variances = _compute_warm_start(rows, kernel, m, k, solver)
            dtype = _choose_tile_dtype(rounding, variances[:k], n, solver.tol)

    gram = _make_gram(rows, calibrated, reference_points, dtype, rounding, k, solver)
    solution = solver.find_eigenpairs(gram, k, start)
    if (
        dtype != xp.float64
        and _choose_tile_dtype(rounding, solution.values[:k], n, solver.tol) != dtype
    ):
        del gram  # The second attempt needs the memory of its cache.
        gram = _make_gram(rows, calibrated, reference_points, xp.float64, rounding, k, solver)
        solution = solver.find_eigenpairs(gram, k, solution.vectors)

    null_level = compute_null_level(gram, float(solution.values[0]), float(solution.min_eigenvalue))
    eigenvalues = xp.where(solution.values > null_level, solution.values, 0.0)
    flips = compute_sign_flips(backend, solution.vectors)
    vectors = solution.vectors * flips
    scales = xp.where(eigenvalues > 0, 1 / xp.sqrt(eigenvalues), 0.0)
    weights = (vectors - xp.mean(vectors, axis=0)) * scales
    # K̃u/√λ is what `transform` gives for these rows; u√λ would differ by the residual.
    scores = ArrayRows(solution.images * flips * scales, backend)
    components = Components(
        KernelExpansion(calibrated, reference_points, weights, solution.mean @ weights, gram.dtype),
        eigenvalues,
        scores,
        FeatureMean(backend.full((n,), 1 / n), float(xp.mean(solution.mean))),
        solution.residual,
        solution.solver,
        solution.passes,
        0.0
        if kernel.is_definite
        else _find_negative_eigenvalue(gram, solution, solver, kernel, null_level),
        gram.is_fused and solution.solver != "dense",
    )
    return components, vectors


def _choose_tile_dtype(rounding: RoundingEstimate, values: Array, n: int, tol: float) -> DType:
    """The dtype that resolves `values`. Rounding errors e add a matrix of norm 2e√n."""
    xp = get_backend(values).xp
    smallest = float(xp.where(values[-1] > FLOAT32_RANGE * values[0], values[-1], 0.0))
    return rounding.choose_dtype(8 * math.sqrt(n) / smallest if smallest > 0 else math.inf, tol)


def _make_gram(
    rows: RowSource,
    kernel: Kernel,
    reference_points: RowSource,
    dtype: DType,
    rounding: RoundingEstimate,
    k: int,
    solver: EigenSolver,
) -> CenteredGram:
    """The operator with tiles in `dtype`. It caches what the solver's scratch leaves space for."""
    backend, n = rows.backend, len(rows)
    available_bytes = solver.compute_cache_budget(backend, n, k)
    operand_bytes = max(available_bytes, get_memory_budget(backend).intermediate / 2)
    operator = KernelOperator(kernel, reference_points, dtype, operand_bytes)
    cache_bytes = max(0, available_bytes - operator.cached_bytes)
    noise = rounding.compute_noise_floor(n)
    return CenteredGram(rows, operator, choose_block_width(k), noise, cache_bytes)


def compute_exact_trace(rows: RowSource, components: Components) -> float:
    """The trace of the centred Gram matrix."""
    uncentered = sum_kernel_diagonal(rows, components.expansion.kernel)[0]
    return uncentered - len(rows) * components.mean.squared_norm


def _compute_warm_start(
    rows: RowSource, kernel: Kernel, m: int, k: int, solver: EigenSolver
) -> tuple[Array, Array]:
    """Estimates of the eigenvectors and eigenvalues, from a Nyström fit on m landmarks."""
    basis = LandmarkBasis.from_landmarks(
        kernel, LandmarkSampler(rows, kernel, "uniform", solver.rng).draw_landmarks(m)
    )
    coarse_solver = EigenSolver(1e-2, solver.rng)
    fit = compute_nystrom_components(
        rows, basis, choose_block_width(k) - PROBE_COUNT, coarse_solver
    ).components
    return rows.backend.to_float64(fit.scores.collect()), fit.eigenvalues


def _find_negative_eigenvalue(
    gram: CenteredGram,
    solution: EigenSolution,
    solver: EigenSolver,
    kernel: Kernel,
    null_level: float,
) -> float:
    """The most negative eigenvalue, or 0 if a short search meets none.

    For a kernel, it searches only if the search for the largest met a negative value. For distances
    it always does, because there the answer is a result in its own right.
    """
    lowest = float(solution.min_eigenvalue)
    if solution.solver != "dense" and (lowest < -null_level or kernel.is_from_distances):
        negated = NegatedOperator(gram, max(null_level, 1e-6 * abs(float(solution.values[0]))))
        pair = solver.estimate_top_eigenpair(negated, _SEARCH_PASSES)
        if pair.passes == _SEARCH_PASSES and float(pair.values[0]) > null_level:
            pair = solver.estimate_top_eigenpair(negated, 5 * _SEARCH_PASSES, pair.vectors)
        lowest = min(lowest, -float(pair.values[0]))
    return lowest if lowest < -null_level else 0.0


@register_schema("KernelPCA", eigenvectors_=DeviceArray("_ k"))
class KernelPCA(KernelEmbedding):
    """Exact kernel PCA: the leading eigenpairs (λ, u) of K̃ = HKH, with scores K̃u/√λ.

    Small problems are decomposed directly. Large ones never form K: each pass costs about
    n²·(d + 2k + 40) operations, a decaying spectrum takes two or three, and memory is O(nk).
    Beyond some 100,000 rows, use `NystromKernelPCA`.

    Parameters
    ----------
    n_components : int or None, default=2
        None keeps every component that has variance.
    kernel : str or callable, default="rbf"
        "rbf", "laplacian", "matern", "chi2", "tanimoto", "poly" (or "polynomial"), "sigmoid",
        "cosine", "linear", "precomputed", or a function from blocks (a, d) and (b, d) to their
        kernel (a, b).
    gamma : float, "median" or None, default="median"
        "median" is 1 over the median non-zero squared distance in a fixed sample of up to 1000
        rows. For "laplacian" and "chi2" it is their own distance. None is 1/d.
    degree : float, default=3
        The exponent in (γ x·y + coef0)^degree.
    coef0 : float, default=1
        The constant in that kernel and in tanh(γ x·y + coef0).
    nu : {0.5, 1.5, 2.5}, default=1.5
        The smoothness of the Matérn kernel.
    kernel_params : dict, optional
        Keyword arguments for a callable kernel.
    preimage : {"auto", "fixed-point", "ridge"}, default="auto"
        How `inverse_transform` works. "fixed-point" finds the row whose image is nearest, for the
        rbf kernel. "ridge" regresses rows on their scores. "auto" is the fixed point for rbf,
        unless `alpha` is set.
    alpha : float, default=1.0
        The ridge strength of that regression. Lower it to reconstruct clean rows more closely;
        raise it to remove more noise.
    fit_inverse_transform : bool, default=False
        Solve that regression once in `fit`, rather than in each `inverse_transform`.
    eigen_solver : {"auto", "dense", "lanczos"}, default="auto"
        scikit-learn's "arpack" and "randomized" mean "lanczos".
    tol : float, optional
        Each eigenvalue's relative accuracy: by default 1e-4 in float32 and 1e-8 in float64.
    max_iter : int, optional
        The most passes to make, 500 by default.
    remove_zero_eig : bool, default=False
        Leave out components with no variance. Otherwise they are kept, and score 0.
    random_state : int, Generator or None, default=0
        Seeds the solver's start, which moves results only within `tol`.

    Attributes
    ----------
    eigenvalues_ : array of shape (k,)
        The leading eigenvalues of K̃.
    eigenvectors_ : array of shape (n, k)
        Their unit eigenvectors.
    explained_variance_ : array of shape (k,)
        `eigenvalues_` / (n − 1).
    explained_variance_ratio_ : array of shape (k,)
        `eigenvalues_` over the trace of K̃. It is NaN if the negative eigenvalues leave a trace
        below the largest eigenvalue.
    negative_eigenvalue_ : float
        The most negative eigenvalue found in an indefinite K̃, or 0.
    gamma_ : float or None
        The γ that was used, or None for a kernel that has none.
    n_components_ : int
        The number of components, k.
    eigen_solver_ : {"dense", "lanczos"}
        The solver that ran.
    n_iter_ : int
        The passes that the solver made.
    kernel_path_ : {"fused", "plain"}
        "fused" if the fit's products ran in the Triton kernel on a GPU.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from karhunen import KernelPCA
    >>> model = KernelPCA(2, gamma=0.1).fit(load_iris().data)
    >>> model.eigenvalues_.round(2)
    array([45.2 , 12.07])
    """

    _dask_support = "none"

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        kernel: KernelSpec = "rbf",
        gamma: float | str | None = "median",
        degree: float = 3,
        coef0: float = 1,
        nu: float = 1.5,
        kernel_params: Mapping[str, Any] | None = None,
        preimage: str = "auto",
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        remove_zero_eig: bool = False,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.nu = nu
        self.kernel_params = kernel_params
        self.preimage = preimage
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state

    def _compute_components(
        self, rows: RowSource, kernel: Kernel, solver: EigenSolver, keep_scores: bool
    ) -> FitResult:
        k = self._resolve_n_components("n_samples", len(rows))
        components, vectors = compute_exact_components(rows, kernel, k, solver)
        components = self._truncate_components(components, k)
        vectors = rows.backend.cast(vectors[:, : components.scores.width], rows.dtype)
        return FitResult(
            components, compute_exact_trace(rows, components), {"eigenvectors_": vectors}
        )
