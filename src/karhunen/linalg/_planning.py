"""The memory policy of the decompositions: block plans, sample sizes and feasibility tests."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from karhunen._backend import Backend
from karhunen._data.inputs import get_stored_data
from karhunen._data.rows import Rows
from karhunen._data.source import ArrayRows, RowSource
from karhunen._execution.budget import config_context, get_memory_budget
from karhunen._execution.executor import generate_slices, map_reduce
from karhunen._execution.planner import plan_items
from karhunen.linalg._moments import estimate_summary_bytes


def can_hold_summary(backend: Backend, rank: int, d: int) -> bool:
    """Return whether a summary of shape (rank, d) can be decomposed within the memory budget."""
    return estimate_summary_bytes(rank, d) <= get_memory_budget(backend).total


def plan_sample_size(backend: Backend, row_bytes: int, min_rows: int, max_rows: int) -> int:
    """Return the number of rows of `row_bytes` that fit the budget for samples, within bounds."""
    return max(min_rows, min(max_rows, get_memory_budget(backend).sample // row_bytes))


def plan_square_size(backend: Backend, entry_bytes: int) -> int:
    """Return the order of the largest square matrix that fits the budget for samples."""
    return math.isqrt(get_memory_budget(backend).sample // entry_bytes)


def can_hold_scores(scores: Rows, is_result: bool) -> bool:
    """Return whether lazy `scores` may be stored. A result gets more of the budget than scratch."""
    available_bytes = get_memory_budget(scores.backend).factor * (1 if is_result else 0.25)
    return len(scores) * scores.row_bytes <= available_bytes


def reduce_tiles[T](
    rows: RowSource, function: Callable[[slice], T], merge: Callable[[T, T], T]
) -> T:
    """Merge `function(span)` over blocks of a square matrix that are small enough to stay in cache.

    `Rows.reduce_blocks` uses taller blocks, which suit matrix products but not entrywise work.
    """
    backend, profile, n = rows.backend, rows.backend.profile, len(rows)
    row_bytes = 16 * math.prod(rows.shape[:-1])  # Two arrays of up to 8 bytes an entry.
    preferred_size = max(1, profile.tile_bytes // row_bytes)
    plan = plan_items(profile, get_memory_budget(backend).blocks, n, row_bytes, preferred_size)
    spans = generate_slices(n, plan.block_size)
    return map_reduce(backend, spans, function, merge, plan.worker_count)


def apply_to_stack_chunks(
    rows: RowSource, function: Callable[[RowSource, tuple[Any, ...]], None], scratch_bytes: float
) -> None:
    """Call `function(part, index)` on parts of a stack (..., n, d), where part = stack[index].

    `scratch_bytes` is the scratch for the whole stack. The workers divide the budget equally. The
    stack is split along its longest batch axis, because flattening could copy it.
    """
    backend, profile = rows.backend, rows.backend.profile
    count = max(rows.shape[:-2], default=1)
    if count == 1:
        function(rows, (...,))
        return
    axis = rows.shape.index(count)
    total_bytes = get_memory_budget(backend).total
    preferred_size = max(1, profile.tile_bytes * count // (8 * math.prod(rows.shape)))
    plan = plan_items(profile, total_bytes, count, math.ceil(scratch_bytes / count), preferred_size)

    def process_chunk(span: slice) -> None:
        index = (*[slice(None)] * axis, span, ...)
        function(ArrayRows(get_stored_data(rows)[index], backend, rows.dtype), index)

    # Limit the BLAS threads, or a long routine on one worker would take the other workers' cores.
    workers, spans = plan.worker_count, generate_slices(count, plan.block_size)
    limit = backend.enable_library_threads(plan.blas_threads) if workers > 1 else nullcontext()
    with config_context(memory_budget=total_bytes // workers), limit:
        map_reduce(backend, spans, process_chunk, worker_count=workers)
