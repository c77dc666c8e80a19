"""The leading eigenpairs of many small banded matrices at once, by LDLᴴ factorizations of A − σ.

A stack of symmetric or Hermitian matrices is stored as `bands` (size, r + 1, count), where
bands[i, j] is the entry at row i and column i − j. The recurrences run down the rows, and each of
their steps is one operation on all the matrices.

Elimination runs from the last row up. Leading eigenvectors are concentrated in the first rows, so
in this order the pivots keep one sign, and the elimination is stable, until nearly the end.

Elimination and both substitutions are elementwise recurrences over the rows. A GPU runs a group of
rows as one kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from karhunen._backend import Array, Backend
from karhunen._execution.budget import require_memory
from karhunen._execution.executor import generate_slices
from karhunen._execution.planner import Budget
from karhunen.rmt._simulation.model import adjoint, compute_real_inner_product, conj, is_complex

_ROWS_PER_GROUP = 8
_MAX_FUSED_BANDWIDTH = 3  # A wider band has more operands than a GPU kernel can take.

type _Arrays = Sequence[Array]
type _Step = Callable[[_Arrays, _Arrays], tuple[_Arrays, _Arrays]]
"""From the state and one row's inputs, it returns the next state and that row's outputs."""

_RESIDUAL_RTOL = 1e-13
_MAX_BISECTIONS = 80
_MAX_REFINEMENTS = 6
_DENSE_BYTES = 48  # For each entry of a dense matrix: itself, its eigenvectors and work arrays.
_DEFAULT_BUDGET = Budget(2**30)


def estimate_banded_bytes(size: int, r: int, k: int, itemsize: int = 8) -> int:
    """The scratch for each matrix, its bands included."""
    return itemsize * size * (3 * (r + 1) + k * (r + 6))


def banded_eigh(
    backend: Backend, bands: Array, k: int, budget: Budget = _DEFAULT_BUDGET, retry_count: int = 0
) -> tuple[Array, Array]:
    """Compute the k largest eigenvalues (k, count) and their vectors (size, k, count).

    The matrices must be semidefinite. Bisection on the inertia of σ − A isolates each eigenvalue,
    and Rayleigh quotient iteration refines it. Matrices that fail the residual check are solved
    again with more bisection steps, and then by the dense solver. That also takes stacks for which
    it is cheaper than the recurrences.
    """
    xp, (size, width, count) = backend.xp, bands.shape
    if retry_count > 1 or _is_dense_cheaper(backend, size, width - 1, count, k, budget):
        return _dense_eigh(backend, bands, k, budget)
    values, vectors, solved = _refine_eigenpairs(backend, bands, k, retry_count)
    failed = ~xp.all(solved, axis=0)
    if (indices := xp.nonzero(failed)[0]).shape[0]:
        failed_bands = xp.take(bands, indices, axis=2)
        retry_results = banded_eigh(backend, failed_bands, k, budget, retry_count + 1)
        for result, retried in zip((values, vectors), retry_results, strict=True):
            backend.put(result, indices, retried)
    return values, vectors


def _is_dense_cheaper(
    backend: Backend, size: int, r: int, count: int, k: int, budget: Budget
) -> bool:
    if _DENSE_BYTES * size**2 > budget.blocks:
        return False
    profile = backend.profile
    constant, square, cube = profile.small_eigh_microseconds
    dense_microseconds = count * (constant + square * size**2 + cube * size**3)
    operations = 25 * size * (3 + 2 * r)
    operation_microseconds = (
        profile.launch_microseconds + profile.entry_microseconds * count * k * (r + 1)
    )
    return dense_microseconds < operations * operation_microseconds


def _refine_eigenpairs(
    backend: Backend, bands: Array, k: int, retry_count: int
) -> tuple[Array, Array, Array]:
    xp, (size, _, count) = backend.xp, bands.shape
    ones = backend.full((size, 1, 1), 1.0)
    norm = xp.max(_banded_matmul(backend, xp.abs(bands), ones), axis=0)  # Gershgorin's bound.
    bracket = _Bracket(backend, norm, k, size)
    bands = copy_with_storage_offset(backend, bands)

    # Stop once nearly all are isolated; the remainder is cheaper to solve separately.
    extra_steps = 2 + 10 * retry_count
    for _ in range(_MAX_BISECTIONS):
        shift = bracket.midpoint
        factors = factorize_shifted(backend, bands, shift, store_factors=False)
        bracket.update_bounds(shift, factors.count_above)
        extra_steps -= _has_true_fraction(backend, bracket.is_isolated, 1 if retry_count else 0.9)
        if extra_steps < 0:
            break

    start = np.random.default_rng(0).uniform(0.5, 1.5, (size, 1, 1))
    start = backend.asarray(start / np.linalg.norm(start), bands.dtype)
    vectors = copy_with_storage_offset(backend, xp.broadcast_to(start, (size, k, count)))
    shift = bracket.midpoint
    for _ in range(_MAX_REFINEMENTS):
        factors = factorize_shifted(backend, bands, shift, store_factors=True)
        bracket.update_bounds(shift, factors.count_above)
        solution = factors.solve_system(backend, vectors)
        del factors
        squares = compute_real_inner_product(backend, solution, solution)
        step = compute_real_inner_product(backend, solution, vectors) / squares
        solution *= 1 / xp.sqrt(squares)
        values = shift + step
        vectors = solution
        # Scale the tolerance by the eigenvalue too, so that small ones are resolved.
        tolerance = _RESIDUAL_RTOL * xp.minimum(norm, 100 * xp.abs(values))
        is_bracketed = bracket.contains_values(values, tolerance)
        # The new pair's squared residual is 1/squares − step², give or take its rounding.
        is_small = 1 / squares - (1 - 1e-14) * step * step < (tolerance / 2) ** 2
        if _has_true_fraction(backend, is_bracketed & is_small, 0.98 if retry_count == 0 else 1):
            break
        # Just off the eigenvalue, where a pivot would be exactly 0.
        shift = xp.where(is_bracketed, values + tolerance / 50, bracket.midpoint)

    residual = _banded_matmul(backend, bands, vectors)
    residual -= values * vectors
    is_small = compute_real_inner_product(backend, residual, residual) <= tolerance**2
    return values, vectors, is_small & is_bracketed & bracket.is_isolated


def _has_true_fraction(backend: Backend, flags: Array, min_fraction: float) -> bool:
    return bool(backend.xp.count_nonzero(flags) >= math.ceil(min_fraction * math.prod(flags.shape)))


class _Bracket:
    """For each of k eigenvalues, two points around it and the number of eigenvalues above each."""

    def __init__(self, backend: Backend, norm: Array, k: int, size: int) -> None:
        self._xp = backend.xp
        shape = (k, norm.shape[-1])
        self._rank = backend.to_float64(backend.arange(slice(0, k)))[:, None]
        self._low, self._high = backend.full(shape, 0.0), backend.full(shape, 1.0) * norm
        self._count_above_low = backend.full(shape, size)
        self._count_above_high = backend.full(shape, 0.0)

    @property
    def midpoint(self) -> Array:
        return (self._low + self._high) / 2

    @property
    def is_isolated(self) -> Array:
        return self._count_above_low - self._count_above_high == 1

    def contains_values(self, values: Array, tolerance: Array) -> Array:
        return (values >= self._low - tolerance) & (values <= self._high + tolerance)

    def update_bounds(self, shift: Array, count_above: Array) -> None:
        where = self._xp.where
        is_low = count_above > self._rank
        self._low, self._high = where(is_low, shift, self._low), where(is_low, self._high, shift)
        self._count_above_low = where(is_low, count_above, self._count_above_low)
        self._count_above_high = where(is_low, self._count_above_high, count_above)


def _banded_matmul(backend: Backend, bands: Array, x: Array) -> Array:
    product = bands[:, :1, :] * x
    for j in range(1, min(bands.shape[:2])):
        band = bands[j:, j : j + 1, :]
        product[j:, ...] += band * x[:-j, ...]
        product[:-j, ...] += conj(backend, band) * x[j:, ...]
    return product


def densify_bands(backend: Backend, bands: Array) -> Array:
    """The matrices themselves, (count, size, size)."""
    xp, (size, width, count) = backend.xp, bands.shape
    flat = backend.full((count, size * size), 0.0, bands.dtype)
    for j in range(min(size, width)):
        flat[:, j * size :: size + 1] = bands[j:, j, :].mT
        flat[:, j : (size - j) * size : size + 1] = adjoint(backend, bands[j:, j, :])
    return xp.reshape(flat, (count, size, size))


def _dense_eigh(backend: Backend, bands: Array, k: int, budget: Budget) -> tuple[Array, Array]:
    xp, (size, _, count) = backend.xp, bands.shape
    values = backend.full((k, count), 0.0)
    vectors = backend.full((size, k, count), 0.0, bands.dtype)
    nbytes = _DENSE_BYTES * size**2 * (2 if is_complex(backend, bands) else 1)
    require_memory(backend, nbytes, f"A band of {size:,} rows", "Use fewer spikes or eigenvalues")
    batch_size = max(1, min(backend.profile.tile_bytes, budget.intermediate) // nbytes)
    for span in generate_slices(count, batch_size):
        eigenvalues, eigenvectors = backend.eigh(densify_bands(backend, bands[..., span]))
        values[:, span] = eigenvalues[:, :k].mT
        vectors[..., span] = xp.permute_dims(eigenvectors[..., :k], (1, 2, 0))
    return values, vectors


class ShiftedLDL(NamedTuple):
    """The number of eigenvalues above each shift, (k, count), and the factors if they were kept.

    `rows` has each row's pivot and then its r multipliers, from the last row to the first.
    """

    count_above: Array
    rows: list[_Arrays]

    def solve_system(self, backend: Backend, b: Array) -> Array:
        """(A − σ)⁻¹b, for b (size, k, count). It empties `rows`, to free each row once used."""
        r, size = len(self.rows[0]) - 1, b.shape[0]
        zeros = [backend.full(self.count_above.shape, 0.0, b.dtype) for _ in range(r)]
        upward = [(b[i, ...], *self.rows.pop()) for i in range(size)]
        multipliers = [row[2:] for row in upward]
        downward = [
            (entry, *(conj(backend, multiplier) for multiplier in multipliers.pop()))
            for (entry,) in _scan_rows(backend, _substitute_row_upward, r, zeros, upward)
        ]
        solved = _scan_rows(backend, _substitute_row_downward, r, zeros, downward)
        x = [entry for (entry,) in solved]
        return backend.xp.stack([x[0], *x])[1:, ...]  # As from `copy_with_storage_offset`.


def factorize_shifted(
    backend: Backend, bands: Array, shift: Array, *, store_factors: bool
) -> ShiftedLDL:
    """For shifts (k, count). By Sylvester's law, each positive pivot is an eigenvalue above one."""
    xp, (size, width, _) = backend.xp, bands.shape
    r = width - 1
    parts = (xp.real, xp.conj) if is_complex(backend, bands) else (_identity, _identity)
    eliminate = _build_elimination_step(r, store_factors, *parts)
    updates = [backend.full(shift.shape, 0.0, bands.dtype) for _ in range(r * width // 2)]
    entries = [[bands[i, j : j + 1, :] for j in range(width)] for i in range(size)]
    outputs = list(_scan_rows(backend, eliminate, r, updates, entries, shift))
    is_positive = xp.stack([row[0] for row in outputs])
    count_above = xp.sum(xp.astype(is_positive, xp.uint8), axis=0, dtype=xp.int32)
    return ShiftedLDL(backend.to_float64(count_above), [row[1:] for row in outputs])


def copy_with_storage_offset(backend: Backend, x: Array) -> Array:
    """On a GPU, a contiguous copy of x that starts one row into its storage.

    Torch compiles each kernel again for an argument with a storage offset or a stride of 0.
    """
    return backend.xp.concat([x[:1, ...], x])[1:, ...] if backend.is_gpu else x


def _scan_rows(
    backend: Backend, step: _Step, r: int, state: _Arrays, rows: list[Any], *shared: Array
) -> Iterator[_Arrays]:
    """Pop `rows` from the last to the first, and yield each one's outputs.

    A row's inputs to `step` are the `shared` arrays and then its own.
    """
    run_group = _unroll_step(step, len(state), len(shared), len(rows[0]))
    is_fused = backend.is_gpu and r <= _MAX_FUSED_BANDWIDTH and not is_complex(backend, state[0])
    if is_fused:
        run_group = backend.fuse_elementwise(run_group)
    while rows:
        group = [rows.pop() for _ in range(min(_ROWS_PER_GROUP, len(rows)))]
        row_count = len(group)
        # Padding the last group saves compiling a kernel for its size. Torch also recompiles for
        # an argument that is passed twice, so the padding consists of new views.
        while is_fused and len(group) < _ROWS_PER_GROUP:
            group.append([array[...] for array in group[-1]])
        results = run_group(*state, *shared, *(array for row in group for array in row))
        state, outputs = results[: len(state)], results[len(state) :]
        width = len(outputs) // len(group)
        yield from (outputs[i * width : (i + 1) * width] for i in range(row_count))


@cache
def _unroll_step(
    step: _Step, state_count: int, shared_count: int, input_count: int
) -> Callable[..., _Arrays]:
    """Unroll `step` over a group of rows, with flat arguments for `Backend.fuse_elementwise`."""

    def run_group(*arrays: Array) -> _Arrays:
        first_input = state_count + shared_count
        state: _Arrays = arrays[:state_count]
        shared, outputs = arrays[state_count:first_input], []
        for start in range(first_input, len(arrays), input_count):
            state, row_outputs = step(state, shared + arrays[start : start + input_count])
            outputs.append(row_outputs)
        return (*state, *[array for row in outputs for array in row])

    return run_group


def _substitute_row_upward(sums: _Arrays, row: _Arrays) -> tuple[_Arrays, _Arrays]:
    """A row of D⁻¹L⁻¹b. `sums[j]` is to be subtracted from the j-th next entry of b."""
    b, pivot, *multipliers = row
    entry = b - sums[0]
    next_sums = [multiplier * entry for multiplier in multipliers]
    for j in range(len(sums) - 1):
        next_sums[j] += sums[j + 1]
    entry /= pivot
    return next_sums, [entry]


def _substitute_row_downward(previous: _Arrays, row: _Arrays) -> tuple[_Arrays, _Arrays]:
    """A row of L⁻ᴴb. `previous` holds the last r entries of the solution, the nearest first."""
    entry = row[0] - row[1] * previous[0]
    for j in range(1, len(previous)):
        entry -= row[j + 1] * previous[j]
    return [entry, *previous[:-1]], [entry]


def _identity(x: Array) -> Array:
    return x


@cache
def _build_elimination_step(
    r: int,
    store_factors: bool,
    real_part: Callable[[Array], Array],
    conjugate: Callable[[Array], Array],
) -> _Step:
    """The step whose state is the updates that the rows below have left for the next r rows.

    It takes the shift and a row's entries. Its outputs are whether the pivot is positive and, with
    `store_factors`, the pivot and the multipliers.
    """

    def eliminate_row(state: _Arrays, row: _Arrays) -> tuple[_Arrays, _Arrays]:
        # The state has r − j updates for the j-th next row, one for each of its first bands.
        shift, *entries = row
        pivot = real_part(entries[0]) - shift
        pivot -= real_part(state[0])
        others = [entries[b] - state[b] for b in range(1, r)] + [entries[r]]
        multipliers = [conjugate(entry) / pivot for entry in others]
        updates, position = [], r
        for j in range(r):
            for b in range(r - j):
                update = multipliers[j] * others[j + b]
                if j + b < r - 1:
                    update += state[position]
                    position += 1
                updates.append(update)
        return updates, [pivot > 0, pivot, *multipliers] if store_factors else [pivot > 0]

    return eliminate_row
