"""The leading eigenpairs of a symmetric operator, by whichever solver is cheaper."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from karhunen._arguments import Seed, check_choice, check_count, check_random_state
from karhunen._backend import Array, Backend, preserve_jax_type
from karhunen._data.checks import check_finite, check_symmetric
from karhunen._data.inputs import as_rows
from karhunen._data.rows import Rows
from karhunen._data.source import enter_data_context
from karhunen._execution.budget import get_memory_budget, require_workspace
from karhunen.linalg._lanczos import (
    PROBE_COUNT,
    choose_block_width,
    compute_half_width,
    compute_min_width,
    estimate_lanczos_bytes,
    may_miss_multiplicity,
    run_lanczos,
)
from karhunen.linalg._operators import (
    MatrixOperator,
    Operator,
    estimate_break_even_passes,
    estimate_lanczos_overhead,
)
from karhunen.linalg._results import (
    ConvergenceError,
    EigenSolution,
    Spectrum,
    compute_sign_flips,
    resolve_tolerance,
)
from karhunen.linalg._scaling import rescale_to_safe_range

# scikit-learn's names for its iterative solvers select ours.
_METHODS = ("auto", "dense", "lanczos", "arpack", "randomized")
_MAX_PASSES = 500
_MIN_USEFUL_PASSES = 4  # Lanczos seldom converges in fewer.
_FIRST_TESTED_PASS = 3  # From a random start, only a matrix of low rank converges sooner.
_MAX_BLOCKS = 12  # The longest Krylov basis, in blocks.
_MAX_DENSE_SIZE = 20_000  # cuSOLVER is reported to fail beyond it, and LAPACK takes too long.
_DENSE_COPIES = 5  # The matrix, LAPACK's copy and its two work arrays, and the eigenvectors.


@preserve_jax_type
def top_eigh(
    A: Any,
    k: int,
    *,
    tol: float | None = None,
    solver: str = "auto",
    max_iter: int | None = None,
    random_state: Seed = 0,
) -> Spectrum:
    """Compute the k algebraically largest eigenvalues of a symmetric matrix, and their vectors.

    Block Lanczos costs about 2·n²·(k + 20) operations a pass and stops on its measured error.
    Where it would be slower than a full decomposition, that takes over.

    Parameters
    ----------
    A : array of shape (..., n, n)
        A symmetric matrix, or a stack of them.
    k : int
        The number of eigenpairs, from 1 to n.
    tol : float, optional
        Each eigenvalue's relative accuracy: by default 1e-4 in float32 and 1e-8 in float64.
    solver : {"auto", "dense", "lanczos"}, default="auto"
        The method. "auto" takes the cheaper one.
    max_iter : int, optional
        The maximum number of passes, 500 by default.
    random_state : int, Generator or None, default=0
        Seeds the starting block.

    Returns
    -------
    Spectrum
        It unpacks as `values` (..., k) and `vectors` (..., n, k).

    Raises
    ------
    ValueError
        If `A` is not finite and symmetric, or an argument is out of range.
    ConvergenceError
        If Lanczos misses `tol` in `max_iter` passes and the dense solver cannot take over.

    Examples
    --------
    >>> import numpy as np
    >>> from karhunen.linalg import top_eigh
    >>> values, vectors = top_eigh(np.diag([1.0, -5.0, 3.0]), 2)
    >>> values.round(6)
    array([3., 1.])
    """
    rows = as_rows(A, "A", batched=True)
    backend = rows.backend
    k = check_count("k", k, maximum=("n", len(rows)))
    eigensolver = EigenSolver.from_arguments(rows, tol, ("solver", solver), max_iter, random_state)
    with enter_data_context(rows, "top_eigh") as rows:
        max_magnitude = check_finite(rows, "A")
        check_symmetric(rows, max_magnitude, "A")
        scaled, unit = rescale_to_safe_range(rows, max_magnitude)
        solution = eigensolver.find_eigenpairs(MatrixOperator(scaled), k)
        values = backend.cast(solution.values * unit[..., 0], rows.dtype)
        flips = compute_sign_flips(backend, solution.vectors)
        vectors = backend.cast(solution.vectors * flips, rows.dtype)
        residual = backend.cast(solution.residual * unit[..., 0], rows.dtype)
        return Spectrum(values, vectors, solution.solver, solution.passes, residual)


@dataclass(frozen=True)
class EigenSolver:
    """How to solve eigenproblems: the accuracy, the method and the source of random starts."""

    tol: float
    rng: np.random.Generator
    method: str = "auto"
    max_passes: int = _MAX_PASSES
    width: int | None = None
    """Columns per pass, more than k. A narrow block is faster when products are cheap."""

    extra_pairs: int = 0
    """Up to 8 further eigenpairs to return after the k that converge, at any accuracy."""

    min_passes: float = _MIN_USEFUL_PASSES
    """The passes that Lanczos is expected to need at least. A good start lowers it."""

    @classmethod
    def from_arguments(
        cls,
        rows: Rows,
        tol: float | None,
        method: tuple[str, str],
        max_iter: int | None,
        random_state: Seed,
    ) -> "EigenSolver":
        """Validate a user's arguments. `method` is the argument's name and its value."""
        return cls(
            resolve_tolerance(tol, rows.backend, rows.dtype),
            check_random_state(random_state),
            check_choice(*method, _METHODS),
            _MAX_PASSES if max_iter is None else check_count("max_iter", max_iter),
        )

    def find_eigenpairs(
        self, operator: Operator, k: int, start: Array | None = None
    ) -> EigenSolution:
        """The k leading eigenpairs, in float64. `start` holds initial estimates, best first."""
        backend, size = operator.backend, operator.size
        dense_bytes = _estimate_dense_bytes(operator.column_bytes, size)
        allows_dense = self.method == "auto" and size < _MAX_DENSE_SIZE
        can_fall_back = allows_dense and dense_bytes <= _get_available_bytes(operator)
        # Iterate for at most the time that the dense solver would take, and then switch to it.
        # The total is never more than twice the time of the better choice.
        break_even = math.inf
        if can_fall_back:
            itemsize, batch_size = backend.get_itemsize(operator.dtype), math.prod(operator.batch)
            break_even = estimate_break_even_passes(
                backend.profile, operator.cost, itemsize, size, self._get_block_width(k), batch_size
            )
        if not self.can_iterate(size, k) or break_even < self.min_passes:
            return _solve_dense(operator, min(size, k + self.extra_pairs), 0)
        pass_limit = int(min(self.max_passes, break_even))
        if start is None and (step := self._choose_narrow_step(operator, k, pass_limit)):
            solution, converged = self._run_narrow_lanczos(operator, k, pass_limit, step)
        else:
            solution, converged = self._run_lanczos(operator, k, pass_limit, start)
        if converged:
            return solution
        passes = solution.passes
        if can_fall_back:
            del solution
            return _solve_dense(operator, k + self.extra_pairs, passes)
        raise ConvergenceError(
            f"The eigenvalues did not converge to tol={self.tol:g} in {passes} passes. Raise "
            "max_iter or tol, or let the dense solver take over: it needs the 'auto' solver and "
            f"a memory_budget of about {2 * dense_bytes:.0e} bytes."
        )

    def estimate_eigenpairs(
        self, operator: Operator, k: int, passes: int, start: Array | None = None
    ) -> EigenSolution:
        """Return more than k approximate eigenpairs after at most `passes`, as a warm start."""
        return self._run_lanczos(operator, k, passes, start, return_full_block=True)[0]

    def estimate_top_eigenpair(
        self, operator: Operator, passes: int, start: Array | None = None
    ) -> EigenSolution:
        """The leading eigenpair, as far as it has converged after at most `passes`."""
        return self._run_lanczos(operator, 1, passes, start)[0]

    def _choose_narrow_step(self, operator: Operator, k: int, pass_limit: int) -> int | None:
        """Half a block, if the time of a pass is mostly in proportion to its columns.

        Half blocks take more passes, so a caller who has lowered `max_passes` gets whole ones.
        """
        profile, cost, width = operator.backend.profile, operator.cost, self._get_block_width(k)
        step = compute_half_width(width)
        variable_flops = cost.estimate_product_flops(4, step)
        variable_flops += estimate_lanczos_overhead(profile, operator.size, step)
        fixed_flops = estimate_lanczos_overhead(profile, 0, width)
        is_column_bound = 2 * cost.per_pass <= step * cost.per_column
        is_faster = step < width and is_column_bound and variable_flops >= 4 * fixed_flops
        is_supported = not (operator.batch or operator.extra_columns or self.extra_pairs)
        scratch = estimate_lanczos_bytes(operator.column_bytes, width, _MAX_BLOCKS // 2)
        fits = operator.size > _MAX_BLOCKS * width and scratch <= _get_available_bytes(operator)
        has_passes = pass_limit >= 2 * _MIN_USEFUL_PASSES and self.max_passes >= _MAX_PASSES
        return step if is_faster and is_supported and fits and has_passes else None

    def _run_narrow_lanczos(
        self, operator: Operator, k: int, pass_limit: int, step: int
    ) -> tuple[EigenSolution, bool]:
        """With `step` columns a pass, and then with whole blocks if a cluster may be incomplete."""
        passes = min(2 * pass_limit, self.max_passes - 1)  # The check needs at least one.
        solver = replace(self, extra_pairs=PROBE_COUNT)
        solution, converged = solver._run_lanczos(operator, k, passes, None, step=step)
        values = operator.backend.to_host(solution.values)
        if not converged or not may_miss_multiplicity(values, k, step, self.tol):
            return solution.take_leading(k), converged
        passes = min(pass_limit, self.max_passes - solution.passes)
        verified, converged = self._run_lanczos(operator, k, passes, solution.vectors)
        return replace(verified, passes=solution.passes + verified.passes), converged

    def _run_lanczos(
        self,
        operator: Operator,
        k: int,
        pass_limit: int,
        start: Array | None,
        *,
        return_full_block: bool = False,
        step: int | None = None,
    ) -> tuple[EigenSolution, bool]:
        """Run Lanczos with the widest block and the longest basis that fit in memory."""
        backend, size, column_bytes = operator.backend, operator.size, operator.column_bytes
        itemsize, batch_size = backend.get_itemsize(operator.dtype), math.prod(operator.batch)
        available_bytes, min_width = _get_available_bytes(operator), compute_min_width(k)
        _require_scratch(backend, estimate_lanczos_bytes(column_bytes, min_width), size, k)
        max_width = max(min_width, int(available_bytes // estimate_lanczos_bytes(column_bytes, 1)))
        is_cold_start = start is None and not return_full_block
        uses_wide_blocks = is_cold_start and self._should_use_wide_blocks(operator, k, itemsize)
        width = min(self._get_block_width(k) * (2 if uses_wide_blocks else 1), max_width)
        # Use a longer Krylov basis only when a pass costs more than orthogonalising against it.
        product = operator.cost.estimate_product_flops(itemsize, width)
        overhead = estimate_lanczos_overhead(backend.profile, size, width, batch_size)
        blocks = _MAX_BLOCKS if product >= 2 * overhead else _MAX_BLOCKS // 2
        blocks = min(blocks, size // width - 1)
        while blocks > 2 and estimate_lanczos_bytes(column_bytes, width, blocks) > available_bytes:
            blocks -= 1
        return run_lanczos(
            operator,
            width - PROBE_COUNT if return_full_block else k,
            tol=self.tol,
            rng=self.rng,
            start=start,
            width=width - operator.extra_columns,
            max_blocks=blocks,
            max_passes=pass_limit,
            extra_pairs=0 if return_full_block else self.extra_pairs,
            step=step,
            first_tested_pass=min(_FIRST_TESTED_PASS, blocks) if uses_wide_blocks else 1,
        )

    def _should_use_wide_blocks(self, operator: Operator, k: int, itemsize: int) -> bool:
        """Return whether a step costs more than its product, so that fewer steps are faster."""
        profile, width = operator.backend.profile, 2 * self._get_block_width(k)
        product = operator.cost.estimate_product_flops(itemsize, width)
        is_cheap = product < estimate_lanczos_overhead(profile, operator.size, width)
        basis_fits = operator.size > _MAX_BLOCKS // 2 * width
        return profile.has_costly_steps and is_cheap and basis_fits and not operator.batch

    def _get_block_width(self, k: int) -> int:
        return self.width or choose_block_width(k)

    def can_iterate(self, size: int, k: int) -> bool:
        """Whether Lanczos is allowed, and the matrix has space for a basis of a few blocks."""
        return self.method != "dense" and size >= 3 * self._get_block_width(k)

    def check_feasible(self, backend: Backend, size: int, k: int, remedy: str) -> None:
        """Raise MemoryError, before any work, if no solver fits the problem into the budget."""
        _require_scratch(backend, self._estimate_min_bytes(size, k), size, k, remedy)

    def is_feasible(self, backend: Backend, size: int, k: int) -> bool:
        """Whether some solver fits the problem into the budget."""
        return self._estimate_min_bytes(size, k) <= get_memory_budget(backend).workspace

    def _estimate_min_bytes(self, size: int, k: int) -> int:
        if self.can_iterate(size, k):
            return estimate_lanczos_bytes(8 * size, compute_min_width(k))
        return _estimate_dense_bytes(8 * size, size)

    def compute_cache_budget(self, backend: Backend, size: int, k: int) -> float:
        """The bytes that an operator may use as a cache, after the solvers' own scratch."""
        available = get_memory_budget(backend).workspace
        dense = _estimate_dense_bytes(8 * size, size)
        if not self.can_iterate(size, k):
            return available - dense
        lanczos = estimate_lanczos_bytes(8 * size, self._get_block_width(k), _MAX_BLOCKS // 2)
        return available - max(lanczos, dense if dense < available / 2 else 0)


def _get_available_bytes(operator: Operator) -> float:
    """The workspace that the operator does not already hold."""
    return get_memory_budget(operator.backend).workspace - operator.reserved_bytes


def _estimate_dense_bytes(column_bytes: int, size: int) -> int:
    return _DENSE_COPIES * column_bytes * size


def _require_scratch(
    backend: Backend, nbytes: int, size: int, k: int, remedy: str = "Ask for fewer components"
) -> None:
    purpose = f"Finding {k:,} eigenpairs of a {size:,} × {size:,} matrix"
    require_workspace(backend, nbytes, purpose, remedy)


def _solve_dense(operator: Operator, k: int, passes: int) -> EigenSolution:
    """Form the matrix and decompose it fully. `passes` have already been made by Lanczos."""
    backend, xp, size = operator.backend, operator.backend.xp, operator.size
    _require_scratch(backend, _estimate_dense_bytes(operator.column_bytes, size), size, k)
    matrix, mean = operator.to_dense()
    values, vectors = backend.eigh(matrix)
    del matrix
    top = values[..., :k]
    vectors = xp.asarray(vectors[..., :k], copy=True)
    images = vectors * top[..., None, :]
    residual = xp.zeros_like(top)
    return EigenSolution(top, vectors, "dense", passes + 1, residual, images, values[..., -1], mean)
