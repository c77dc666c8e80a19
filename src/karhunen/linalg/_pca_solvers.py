"""The PCA solvers, the choice among them, and the accumulation of batches.

`compute_principal_axes` is the entry point. It runs one of three solvers:

- `_solve_by_covariance`: the eigenvectors of the d × d scatter matrix, for tall data;
- `compute_axes_from_summary`: the SVD of a QR factor, for small or ill-conditioned data;
- `_solve_by_products`: the SVD of the centered rows, which needs no d × d matrix.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from karhunen._backend import Array, Backend, DeviceProfile, DType, Floats, get_backend
from karhunen._data.centered import CenteredRows
from karhunen._data.inputs import as_rows
from karhunen._data.moments import Weights
from karhunen._data.rows import Rows
from karhunen._data.source import SMALL_OFFSET, ArrayRows, RowSource
from karhunen._data.weights import count_repeated_rows, sum_weights
from karhunen._execution.budget import require_memory, require_result_memory
from karhunen.linalg._axes import (
    SVD_ZERO_THRESHOLD,
    PrincipalAxes,
    Scaling,
    SolverOptions,
    compute_axes_from_summary,
    resolve_component_count,
)
from karhunen.linalg._eigh import EigenSolver
from karhunen.linalg._lanczos import choose_block_width
from karhunen.linalg._moments import (
    CentredQR,
    Moments,
    check_sums,
    compute_gram,
    estimate_summary_bytes,
    require_summary_memory,
)
from karhunen.linalg._operators import (
    MatrixOperator,
    NormalOperator,
    OperatorCost,
    estimate_break_even_passes,
)
from karhunen.linalg._planning import can_hold_summary, plan_sample_size
from karhunen.linalg._precision import (
    MAX_RATIO_SVD,
    ExtremeValues,
    GramSpectrum,
    compute_correlation_matrix,
    is_ratio_resolved,
    try_accurate_cholesky,
    validate_column_spreads,
    zero_constant_norms,
)
from karhunen.linalg._randomized import leading_svd
from karhunen.linalg._results import SVD
from karhunen.linalg._scaling import (
    compute_column_norms,
    compute_safe_column_statistics,
    compute_scale_factor,
)
from karhunen.linalg._summaries import summarize_rows, try_compute_moments
from karhunen.linalg._svd import tall_svd

_EXPECTED_PASSES = {4: 7, 8: 10}  # Of Lanczos on a decaying spectrum, by the dtype's itemsize.
_EXPECTED_SCATTER_PASSES = 25  # Of Lanczos, when the last requested eigenvalue is in the noise.

# The search for a fraction of the variance: its first component count, and its passes per count.
_INITIAL_COMPONENT_COUNT = 18
_SEARCH_PASSES = 3
# Its square times float32's eps is far below the residual that `tol` allows.
_MAX_SPECULATIVE_OFFSET = 64

_ROWS_PER_COLUMN = 32  # From this n/d on, merging a summary costs far less than computing it.
_MIN_BUFFERED_ROWS = 2048
_SAMPLE_ROWS = 65


def compute_principal_axes(
    rows: RowSource,
    n_components: float | None,
    method: str,
    scaling: Scaling,
    solver: EigenSolver,
    weights: Weights = None,
) -> PrincipalAxes:
    """Compute the leading axes: a count, enough for a fraction of the variance, or all for None.

    `method` is "auto", "full", "covariance_eigh", "gram" or "randomized". No weight may be 0.
    """
    options = SolverOptions(n_components, scaling, solver, rows.dtype)
    float64 = rows.backend.xp.float64
    axes = _run_solver(rows, weights, method, options)
    ratio = axes.compute_min_singular_ratio(n_components)
    if is_ratio_resolved(rows.backend, ratio, rows.dtype):
        return axes.zero_constant_columns()

    # Solve again in float64 if extreme values or unequal columns explain the small variance.
    extremes = ExtremeValues.from_sample(rows, axes.spreads)
    if not extremes and not scaling.standardize and rows.dtype != float64:
        extremes = ExtremeValues.from_columns(axes.spreads, axes.mean, ratio)
    if extremes and rows.dtype != float64:
        del axes  # The second solve needs its memory.
        axes = _run_solver(rows.astype(float64), weights, method, options)
    return _validate_axes(axes.zero_constant_columns(), extremes, options)


def _validate_axes(
    axes: PrincipalAxes, extremes: ExtremeValues | None, options: SolverOptions
) -> PrincipalAxes:
    """Return the final axes, or raise ValueError if extreme values left a variance unresolved."""
    if axes.compute_min_singular_ratio(options.n_components) == 0:
        if extremes:
            extremes.validate_ratio(MAX_RATIO_SVD)
        if axes.scale is None:
            validate_column_spreads(axes.spreads, MAX_RATIO_SVD)
    if extremes is None:
        return axes
    # Apply the rounding level of the original dtype, because promotion adds no digits.
    eps = axes.backend.get_eps(options.data_dtype)
    return axes.zero_rounding_noise(extremes.compute_rounding_bound(eps, axes.weight))


def _run_solver(
    rows: RowSource, weights: Weights, method: str, options: SolverOptions
) -> PrincipalAxes:
    """Run `method`. The covariance solver falls back to float64, and then to "full"."""
    backend, (n, d) = rows.backend, rows.shape
    is_small = n * d <= backend.profile.small_entries
    if method == "auto":
        method = _choose_feasible_solver(rows, options.n_components, options.solver)
    if method == "covariance_eigh":
        require_summary_memory(backend, d, d)
        axes = _solve_by_covariance(rows, weights, rows.dtype, options)
        if axes is None and rows.dtype != backend.xp.float64:
            axes = _solve_by_covariance(rows, weights, backend.xp.float64, options)
        if axes is not None:
            return axes
        method = "full"
    if method == "full" and (n >= d or is_small):
        require_summary_memory(backend, min(n, d), d)
        summary = CentredQR.from_unvalidated_rows(rows, weights)
        return compute_axes_from_summary(
            summary, rows.dtype, options.scaling, options.data_dtype, n
        )
    axes = _solve_by_products(rows, weights, method, options)
    if is_small and n >= d:  # Add a summary for `partial_fit`, because it is cheap at this size.
        summary = CentredQR.from_rows(rows, weights)
        summary = summary.replace_factor(backend.compute_r_factor(summary.factor))
        return replace(axes, summary=summary)
    return axes


def _choose_feasible_solver(
    rows: RowSource, n_components: float | None, solver: EigenSolver
) -> str:
    """Choose the cheapest solver that fits the memory budget and can read `rows`."""
    backend, (n, d), size = rows.backend, rows.shape, min(rows.shape)
    is_fraction = isinstance(n_components, float)
    k = _INITIAL_COMPONENT_COUNT if isinstance(n_components, float) else n_components
    if k is not None and solver.can_iterate(size, k) and not can_hold_summary(backend, size, size):
        return "randomized"
    if n < d and not rows.can_transpose:
        is_count = isinstance(n_components, int)
        return "randomized" if is_count or solver.can_iterate(d, n) else "covariance_eigh"
    profile, itemsize = backend.profile, backend.get_itemsize(rows.dtype)
    method = choose_solver(profile, n, d, k, itemsize, rows.product_entries, rows.is_slow_to_read)
    is_large_and_wide = n < d and n * d > profile.small_entries
    return "gram" if method == "full" and is_large_and_wide and is_fraction else method


def choose_solver(
    profile: DeviceProfile,
    n: int,
    d: int,
    k: int | None,
    itemsize: int,
    entries: float,
    is_slow_to_read: bool = False,
) -> str:
    """Choose the cheapest solver for n × d data, whose products read the equivalent of `entries`.

    k is None when every eigenvalue is needed, and `itemsize` is 4 for float32 or 8 for float64.
    """
    size = min(n, d)
    if n * d <= profile.small_entries:
        return "full"
    if k is not None and size >= 3 * (width := choose_block_width(k)):
        cost = OperatorCost.from_normal_matrix(profile, max(n, d), size, entries, is_slow_to_read)
        pairs = k + 1 if n >= d else size
        passes = estimate_break_even_passes(profile, cost, itemsize, size, width, pair_count=pairs)
        if passes > _EXPECTED_PASSES[itemsize]:
            return "randomized"
    if n >= d:
        return "covariance_eigh"
    return "gram" if k is not None and 2 * k < n else "full"


def _solve_by_covariance(
    rows: RowSource, weights: Weights, product_dtype: DType, options: SolverOptions
) -> PrincipalAxes | None:
    """Form the scatter matrix in `product_dtype` and decompose it. Return None if inaccurate."""
    if (first_pass := try_compute_moments(rows.astype(product_dtype), weights)) is None:
        return None
    return _decompose_moments(first_pass[0], len(rows), product_dtype, rows.dtype, options)


def _decompose_moments(
    moments: Moments, n: int, product_dtype: DType, dtype: DType, options: SolverOptions
) -> PrincipalAxes | None:
    """Compute the axes of n rows of `dtype` from a scatter matrix formed in `product_dtype`.

    Return None if squaring has made a requested eigenvalue less accurate than `tol`.
    """
    mean, weight, backend = moments.mean, moments.count, get_backend(moments.mean)
    xp, eps, d = backend.xp, backend.get_eps(dtype), mean.shape[0]
    count = count_repeated_rows(n, weight)
    norms = xp.sqrt(xp.abs(xp.linalg.diagonal(moments.scatter)))
    norms = zero_constant_norms(backend, norms, mean, weight, backend.get_eps(options.data_dtype))
    scale = options.scaling.compute_scale(backend, norms, weight)
    divisor = 1.0 if scale is None else scale
    mask = backend.to_float64(norms > 0)
    scatter = moments.scatter * (mask / divisor) * (mask / divisor)[:, None]
    total = float(xp.sum(xp.linalg.diagonal(scatter)))
    eigenpairs = _compute_leading_eigenpairs(backend, scatter, options)
    spectrum = GramSpectrum.from_eigenpairs(backend, scatter, product_dtype, *eigenpairs)

    # Require each requested eigenvalue to be accurate to `tol`, or 0 to rounding.
    values, rank, tol = spectrum.values, min(count, d), options.solver.tol
    is_constant = backend.arange(slice(0, values.shape[0])) >= xp.count_nonzero(norms)
    is_null = is_constant | (values + spectrum.errors <= (4 * eps) ** 2 * spectrum.column_squares)
    is_resolved = is_null | spectrum.is_accurate(tol)
    k = resolve_component_count(options.n_components, values[:rank], total)
    if not bool(xp.all(is_resolved[:k])):
        return None
    singular = xp.sqrt(xp.where(is_null | (values < 0), 0.0, values))
    directions = spectrum.vectors.mT

    # Keep a square root of the scatter for `partial_fit`, if all its eigenvalues are accurate.
    factor = None
    if values.shape[0] < d:
        correlations = compute_correlation_matrix(backend, moments.scatter, norms)
        upper = try_accurate_cholesky(backend, correlations, product_dtype, tol)
        factor = None if upper is None else upper * norms
    elif bool(xp.all(is_resolved)):
        factor = singular[:, None] * directions * (mask * divisor)
    summary = None if factor is None else CentredQR(weight, mean, moments.remainder, factor)
    S, Vh, norm = singular[:rank], directions[:rank, :], math.sqrt(total)
    return PrincipalAxes(
        count, weight, mean, scale, S, Vh, norms, norm, "covariance_eigh", dtype, summary
    )


def _compute_leading_eigenpairs(
    backend: Backend, scatter: Array, options: SolverOptions
) -> tuple[Array, Array]:
    """Compute `n_components` + 1 eigenpairs for a count, and all of them otherwise."""
    if not isinstance(options.n_components, int):
        return backend.eigh(scatter)
    d, k = scatter.shape[0], options.n_components + 1
    cost = MatrixOperator(ArrayRows(scatter, backend)).cost
    passes = estimate_break_even_passes(backend.profile, cost, 8, d, choose_block_width(k))
    if passes <= _EXPECTED_SCATTER_PASSES or not options.solver.can_iterate(d, k):
        return backend.leading_eigh(scatter, k)
    # Tighten `tol`, to leave most of it for the rounding error of the scatter.
    solver = replace(options.solver, tol=options.solver.tol / 100)
    unit = float(backend.xp.max(backend.xp.linalg.diagonal(scatter))) or 1.0
    solution = solver.find_eigenpairs(MatrixOperator(ArrayRows(scatter / unit, backend)), k)
    return solution.values * unit, solution.vectors


def _solve_by_products(
    rows: RowSource, weights: Weights, method: str, options: SolverOptions
) -> PrincipalAxes:
    """Compute the SVD of the centered rows, transposed if that makes the eigenproblem smaller."""
    backend, xp, (n, d) = rows.backend, rows.backend.xp, rows.shape
    weight, data_eps = sum_weights(n, weights), backend.get_eps(options.data_dtype)
    mean, raw_norms = compute_safe_column_statistics(rows, weights)
    check_sums(rows, raw_norms)
    norms = zero_constant_norms(backend, raw_norms, mean, weight, data_eps)
    scale = divisor = options.scaling.compute_scale(backend, norms, weight)
    unit = 1.0
    if scale is None:  # Divide all columns by one power of two, so that squares stay in range.
        unit = float(compute_scale_factor(backend, xp.max(norms) / math.sqrt(n)))
        divisor = None if unit == 1 else backend.full((d,), unit)
    if bool(xp.any(is_rounding := norms != raw_norms)):  # Division by inf zeroes these columns.
        divisor = xp.where(
            is_rounding, math.inf, xp.ones_like(norms) if divisor is None else divisor
        )
    squares = (norms if divisor is None else norms / divisor) ** 2
    total = float(xp.sum(squares))

    largest_eigenvalue = max(float(xp.max(squares)), total / min(n, d))  # A lower bound.
    mean_square = weight * float(xp.sum((mean if divisor is None else mean / divisor) ** 2))
    offset = math.sqrt(mean_square / largest_eigenvalue) if total else math.inf
    is_wide = (n < d or method == "gram") and (rows.can_transpose or method != "randomized")
    center_rows = partial(CenteredRows, rows, mean, divisor, transposed=is_wide, weights=weights)
    svd = None
    is_sparse_float32 = rows.omits_zeros and rows.dtype == xp.float32
    if is_sparse_float32 and SMALL_OFFSET < offset <= _MAX_SPECULATIVE_OFFSET:
        # Try the faster uncentered products, and verify the offset against the result: the mean
        # of count data is large compared with one column's spread, but seldom with s₁.
        svd = _compute_svd(center_rows(offset=SMALL_OFFSET), method, options, total, is_wide)
        max_mean = max(SMALL_OFFSET * float(svd.S[0]), _MAX_SPECULATIVE_OFFSET * float(svd.S[-1]))
        svd = None if math.sqrt(mean_square) > max_mean else svd
    U, S, Vh = svd or _compute_svd(center_rows(offset=offset), method, options, total, is_wide)
    zero_threshold = max(10 * backend.get_eps(rows.dtype), SVD_ZERO_THRESHOLD)
    S, Vh = xp.where(zero_threshold * S[0] < S, S * unit, 0.0), U.mT if is_wide else Vh
    count, norm = count_repeated_rows(n, weight), math.sqrt(total) * unit
    return PrincipalAxes(count, weight, mean, scale, S, Vh, norms, norm, method, rows.dtype)


def _compute_svd(
    centered: Rows, method: str, options: SolverOptions, total: float, compute_u: bool
) -> SVD:
    """Compute the requested singular triplets. `total` is the sum of the squares of `centered`."""
    n_components, solver = options.n_components, options.solver
    if method == "full":
        nbytes = len(centered) * centered.row_bytes
        require_result_memory(centered.backend, nbytes, "Holding every component", "Ask for fewer")
        return tall_svd(centered)
    if method == "gram":
        solver = replace(solver, method="dense")
    k, start = min(centered.shape), None
    if isinstance(n_components, float):
        k, start = _find_count_for_fraction(centered, n_components, total, solver)
    elif n_components is not None:
        k = min(max(1, n_components), k)
    return leading_svd(centered, k, solver, compute_u=compute_u, start=start)


def _find_count_for_fraction(
    centered: Rows, fraction: float, total: float, solver: EigenSolver
) -> tuple[int, Array | None]:
    """Find a component count that reaches `fraction` of the `total` variance, and start vectors.

    The count grows until approximate Ritz values reach the fraction. They are lower bounds on the
    eigenvalues, so that count suffices. A full decomposition takes over once it is cheaper.
    """
    backend, xp, size = centered.backend, centered.backend.xp, centered.width
    max_rank, normal = min(centered.shape), NormalOperator(centered)
    fits_budget = can_hold_summary(backend, size, size)
    k, start = min(_INITIAL_COMPONENT_COUNT, max_rank), None
    while solver.can_iterate(size, k):
        costs = (normal.cost, backend.get_itemsize(normal.dtype), size, choose_block_width(k))
        if fits_budget and estimate_break_even_passes(backend.profile, *costs) < 3 * _SEARCH_PASSES:
            break
        solution = solver.estimate_eigenpairs(normal, k, _SEARCH_PASSES, start)
        values, start = solution.values[:max_rank], solution.vectors
        missing_variance = fraction * total - float(xp.sum(values))
        if missing_variance <= 0 or values.shape[0] == max_rank or not float(values[-1]) > 0:
            return min(resolve_component_count(fraction, values, total) + 1, max_rank), start
        # Bound the count from below: no later component has more variance than the last value.
        min_count = values.shape[0] + missing_variance / float(values[-1])
        k = int(min(max(1.5 * values.shape[0], 1.2 * min_count), max_rank))
    purpose = (
        f"A share of {fraction:g} of the variance, which takes about {k:,} components or more,"
    )
    require_memory(backend, estimate_summary_bytes(size, size), purpose, "Ask for a smaller share")
    values, vectors = backend.eigh(compute_gram(centered))
    k = min(resolve_component_count(fraction, values, total) + 1, max_rank)
    return k, vectors[:, : min(size, choose_block_width(k))]


@dataclass(frozen=True)
class BatchAccumulator:
    """The `summary` of some rows, and a buffer of later rows that are too few to summarize yet.

    Attributes
    ----------
    count, weight : the number of all the rows, and their total weight
    buffer, buffer_weights : the later batches, and the weight of each of their rows
    sample, sample_keys : a uniform sample for the extreme value test: the rows with the smallest
        random keys
    """

    summary: CentredQR | None = None
    count: int = 0
    weight: float = 0
    buffer: tuple[Array, ...] = ()
    buffer_weights: tuple[Floats, ...] = ()
    sample: Array = None
    sample_keys: Floats = field(default_factory=lambda: np.empty(0))

    def add_batch(self, batch: RowSource, weights: Weights) -> Self:
        """Return the accumulator with one more batch, in which no weight is 0."""
        n, d = batch.shape
        weight = self.weight + sum_weights(n, weights)
        updated = replace(self._update_sample(batch), count=self.count + n, weight=weight)
        max_rows = max(_ROWS_PER_COLUMN * d, _MIN_BUFFERED_ROWS)
        limit = plan_sample_size(batch.backend, batch.row_bytes, 2 * d, max_rows)
        if self.summary is None or n >= limit:
            return updated._merge_rows(batch, weights)
        buffer = (*self.buffer, batch.collect(local=True))
        buffer_weights = (*self.buffer_weights, np.ones(n) if weights is None else weights)
        updated = replace(updated, buffer=buffer, buffer_weights=buffer_weights)
        return updated.flush_buffer() if sum(map(len, buffer_weights)) >= limit else updated

    def flush_buffer(self) -> Self:
        """Return the accumulator with the buffered rows merged into `summary`."""
        if not self.buffer:
            return self
        rows = as_rows(get_backend(self.buffer[0]).xp.concat(self.buffer))
        weights = np.concatenate(self.buffer_weights)
        emptied = replace(self, buffer=(), buffer_weights=())
        return emptied._merge_rows(rows, None if (weights == 1).all() else weights)

    def compute_axes(
        self,
        options: SolverOptions,
        dtype: DType,
        previous_summary: CentredQR | None = None,
        batch: RowSource | None = None,
    ) -> PrincipalAxes:
        """Compute the axes of all the rows in `dtype`, or in float64 if they have extreme values.

        If the last `batch` is given, `previous_summary` summarizes the rows before it.
        """
        summary = self.flush_buffer().summary
        assert summary is not None
        axes = _decompose_summary(summary, self.count, dtype, options)
        backend, ratio = axes.backend, axes.compute_min_singular_ratio(options.n_components)
        if is_ratio_resolved(backend, ratio, options.data_dtype):
            return axes.zero_constant_columns()
        sample = as_rows(self.sample) if batch is None else batch
        extremes = ExtremeValues.from_batch(sample, previous_summary, axes.spreads)
        if extremes and dtype != backend.xp.float64:
            del axes  # The second solve needs its memory.
            axes = _decompose_summary(summary, self.count, backend.xp.float64, options)
        return _validate_axes(axes.zero_constant_columns(), extremes, options)

    def _merge_rows(self, rows: Rows, weights: Weights) -> Self:
        fits_budget = can_hold_summary(rows.backend, min(rows.shape), rows.width)
        summarize = summarize_rows if fits_budget else CentredQR.from_unvalidated_rows
        summary = summarize(rows.astype(rows.backend.xp.float64), weights)
        return replace(self, summary=self.summary.merge(summary) if self.summary else summary)

    def _update_sample(self, batch: RowSource) -> Self:
        backend, sample_size = batch.backend, len(self.sample_keys)
        keys = np.append(self.sample_keys, np.random.default_rng(self.count).random(len(batch)))
        selected = np.sort(np.argpartition(keys, min(_SAMPLE_ROWS, len(keys)) - 1)[:_SAMPLE_ROWS])
        if selected[-1] < sample_size:
            return self
        rows = batch.take(selected[selected >= sample_size] - sample_size).collect()
        if sample_size:
            retained = backend.asarray(selected[selected < sample_size])
            rows = backend.xp.concat([backend.gather(self.sample, retained, 0), rows])
        return replace(self, sample=rows, sample_keys=keys[selected])


def _decompose_summary(
    summary: CentredQR, n: int, dtype: DType, options: SolverOptions
) -> PrincipalAxes:
    """Use the eigenvectors of the scatter if they are accurate, and otherwise the slower SVD."""
    backend, factor = get_backend(summary.factor), summary.factor
    rank, d = factor.shape
    if rank == d < n and d * d > backend.profile.small_entries:
        summary = summary.replace_factor(factor)
        norms = compute_column_norms(backend, factor)
        if bool(backend.xp.all((norms == 0) | ((norms > 1e-100) & (norms < 1e100)))):
            moments = Moments(summary.count, summary.origin, factor.mT @ factor, summary.offset)
            if axes := _decompose_moments(moments, n, backend.xp.float64, dtype, options):
                k = resolve_component_count(options.n_components, axes.variance_ratios)
                if not axes.is_noise_cancelled(k):
                    return replace(axes, summary=summary)
    return compute_axes_from_summary(summary, dtype, options.scaling, options.data_dtype, n)
