"""The planner: it splits the memory budget, and chooses a pass's block size and worker threads.

Every plan is a pure function of a `DeviceProfile` and a number of bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from karhunen._backend.profile import GIB, MIB, DeviceProfile

_BYTES_PER_THREAD = 256 * MIB
_EFFICIENT_ROWS = 256  # With thinner blocks, BLAS spends its time repacking the other operand.
_ARRAYS_PER_BLOCK = 4  # A block passes through up to this many arrays of its size.
_SUMMARIES_PER_WORKER = 3  # The total so far, the block's summary, and their sum.


@dataclass(frozen=True)
class Budget:
    """The bytes of scratch that a call may use, and the fraction of them for each purpose."""

    total: int

    @property
    def blocks(self) -> int:
        """For the blocks in flight."""
        return self.total // 4

    @property
    def workspace(self) -> int:
        """For what outlives a block: solvers, summaries and caches. It includes the parts below."""
        return self.total - self.blocks

    @property
    def streamed_data(self) -> int:
        """For holding host data on a GPU, or windows of a file, during a call."""
        return self.total // 2

    @property
    def factor(self) -> int:
        """For one large matrix that a preparatory step builds and drops."""
        return self.total // 2

    @property
    def operand(self) -> int:
        """For the fixed operand of a pass, such as a kernel's reference points."""
        return self.total // 4

    @property
    def sample(self) -> int:
        """For a copy of some of the rows."""
        return self.total // 8

    @property
    def intermediate(self) -> int:
        """For an intermediate result that would otherwise be computed twice."""
        return self.total // 16

    @staticmethod
    def compute_total(workspace: float) -> float:
        """The budget whose workspace has this many bytes."""
        return workspace * 4 / 3


class Plan(NamedTuple):
    """The rows (or trials) per block, the worker threads, and the BLAS threads per worker."""

    block_size: int
    worker_count: int
    blas_threads: int


class WindowPlan(NamedTuple):
    """The rows that are read from a store at once, and how many workers may hold so many.

    Together they take `cached_bytes` of the `available_bytes` that they were planned for.
    """

    size: int
    worker_count: int
    cached_bytes: int
    available_bytes: float


class Windows(NamedTuple):
    """The ascending `edges` of the runs of rows that are read at once, and the worker limit."""

    edges: NDArray[np.intp]
    worker_count: int

    def split_range(self, part: slice, size: int) -> list[slice]:
        """Cut `part` at the edges, into pieces of one window, or of as many as fit `size` rows."""
        edges = np.unique(np.clip(self.edges, part.start, part.stop)).tolist()
        segments: list[slice] = []
        for start, stop in pairwise(edges):
            if segments and stop - segments[-1].start <= size:
                start = segments.pop().start
            segments.append(slice(start, stop))
        return segments


def compute_default_budget(profile: DeviceProfile, get_free_bytes: Callable[[], int]) -> int:
    """Half the free memory of a GPU. On a host, 256 MiB a thread, and never under 1 GiB.

    A host's budget grows only into half of the free memory. It moves in whole GiB, so that the
    blocks, and with them the rounding, do not change from one call to the next.
    """
    if profile.is_gpu:
        return get_free_bytes() // 2
    target_bytes = profile.threads * _BYTES_PER_THREAD
    if target_bytes <= GIB:
        return GIB
    return max(1, min(target_bytes, get_free_bytes() // 2) // GIB) * GIB


def allocate_threads(profile: DeviceProfile, max_workers: float) -> tuple[int, int]:
    """Divide the cores into at most `max_workers` workers, and BLAS threads per worker."""
    max_workers = max(1, int(min(max_workers, profile.max_workers)))
    worker_count = profile.threads // math.ceil(profile.threads / max_workers)
    return worker_count, profile.threads // worker_count


def compute_min_block_bytes(row_bytes: int) -> int:
    """The scratch of a block of one row."""
    return _ARRAYS_PER_BLOCK * row_bytes


def plan_pass(
    profile: DeviceProfile,
    budget: Budget,
    n_rows: int,
    row_bytes: int,
    summary_bytes: int = 0,
    *,
    is_sum: bool = False,
) -> Plan:
    """A pass whose widest array has `row_bytes` a row, and whose result has `summary_bytes`.

    `is_sum` is true if merging two results costs about as much as adding them.
    """
    row_cost = compute_min_block_bytes(row_bytes)
    worker_overhead = _SUMMARIES_PER_WORKER * summary_bytes
    if summary_bytes > profile.tile_bytes:
        # Merging would cost as much as the work, so take few, large blocks on BLAS's threads.
        size = _align_row_count(min(budget.blocks / row_cost, 4 * summary_bytes / row_bytes))
        flops = 2 * n_rows * summary_bytes / 8  # Each row adds a product to each float64 entry.
        if n_rows <= size and flops <= profile.long_routine_flops:
            # That is too short for BLAS's threads, so a sum is shared among a few workers.
            budget_limit = (budget.blocks - n_rows * row_cost) // worker_overhead
            max_workers = min(budget_limit, math.sqrt(n_rows / _EFFICIENT_ROWS)) if is_sum else 1
            worker_count = allocate_threads(profile, max_workers)[0]
            block_size = size if worker_count == 1 else math.ceil(n_rows / worker_count)
            return Plan(block_size, worker_count, 1)
        # Workers share the elementwise work too, which BLAS's threads would leave to one core.
        affordable_workers = budget.blocks // (size * row_cost / 2 + worker_overhead)
        max_workers = min(affordable_workers, n_rows / size) if is_sum else 1
        worker_count, blas_threads = allocate_threads(profile, max_workers)
        if worker_count > 1:
            size = math.ceil(n_rows / worker_count / math.ceil(2 * n_rows / worker_count / size))
        return Plan(size, worker_count, blas_threads)
    best_size = max(profile.tile_bytes // row_bytes, _EFFICIENT_ROWS)
    if n_rows <= min(best_size, budget.blocks / row_cost):
        return Plan(n_rows, 1, 1)
    # Use fewer workers rather than thin blocks. Very long rows make a large block anyway.
    min_size = min(_EFFICIENT_ROWS, max(64, 4 * profile.tile_bytes // row_bytes))
    budget_limit = budget.blocks // (min_size * row_cost + worker_overhead)
    max_workers = min(budget_limit, math.ceil(n_rows / 64))
    worker_count, blas_threads = allocate_threads(profile, max_workers)
    worker_bytes = budget.blocks / worker_count
    max_size = max(worker_bytes - worker_overhead, worker_bytes / 4) / row_cost
    block_size = _align_row_count(min(best_size, max_size, n_rows / worker_count + 63))
    return Plan(block_size, worker_count, blas_threads)


def plan_windows(
    profile: DeviceProfile,
    available_bytes: float,
    chunk_rows: int,
    row_bytes: float,
    read_bytes: int,
) -> WindowPlan:
    """Windows of whole chunks and about `read_bytes`, or of equal parts of chunks that are larger.

    A read needs scratch of its own: as much as the window, up to a quarter of `available_bytes`.
    """
    if chunk_rows * row_bytes > 0.75 * available_bytes:
        size = math.ceil(chunk_rows / math.ceil(chunk_rows * row_bytes / (0.75 * available_bytes)))
    else:
        target_rows = _align_row_count(min(read_bytes, available_bytes / 4) / row_bytes * 1.1)
        size = chunk_rows * max(1, target_rows // chunk_rows)
    nbytes = size * row_bytes
    scratch = min(nbytes, available_bytes / 4)
    worker_count = allocate_threads(profile, (available_bytes - scratch) // nbytes)[0]
    cached_bytes = int(min(available_bytes, worker_count * nbytes + scratch))
    return WindowPlan(size, worker_count, cached_bytes, available_bytes)


def plan_symmetric_product(
    profile: DeviceProfile, budget: Budget, n: int, width: int, itemsize: int, product_bytes: int
) -> Plan:
    """The product with an n × n kernel matrix, in square tiles whose side is the block size.

    `width` is that of a prepared row. Each worker holds its tiles, and its own sum of the product.
    """
    entries = budget.blocks / 16 / itemsize
    # Strips of the triangle differ in length, so each worker needs at least two to balance them.
    balanced_side = (
        n if profile.max_workers == 1 else max(n / 2 / profile.max_workers, _EFFICIENT_ROWS)
    )
    optimal_side = choose_tile_width(profile, itemsize) / 2
    side = max(1, int(min(optimal_side, math.sqrt(entries), entries / width, balanced_side)))
    worker_bytes = 3 * itemsize * side * (side + width) + product_bytes
    budget_limit = budget.blocks // worker_bytes
    return Plan(side, *allocate_threads(profile, min(budget_limit, math.ceil(n / side))))


def plan_items(
    profile: DeviceProfile, available_bytes: float, count: int, item_bytes: int, best_batch: int
) -> Plan:
    """Independent items, such as blocks of trials, in equal batches of at most `best_batch`."""
    budget_limit = max(1, int(available_bytes // item_bytes))
    max_workers = min(budget_limit, round(2 * count / best_batch))
    worker_count, blas_threads = allocate_threads(profile, max_workers)
    max_batch = max(1, min(best_batch, budget_limit // worker_count))
    round_count = math.ceil(count / (max_batch * worker_count))
    return Plan(math.ceil(count / (round_count * worker_count)), worker_count, blas_threads)


def choose_tile_width(profile: DeviceProfile, itemsize: int) -> int:
    """The columns of a kernel tile. A power of two would make its rows collide in the cache."""
    return 2 * (math.isqrt(profile.tile_bytes // itemsize) // 32 * 32 - 16)


def _align_row_count(rows: float) -> int:
    """Round down to a whole number of the pieces that BLAS and `compute_cross_product` work in."""
    unit = 4096 if rows >= 4096 else 64 if rows >= 64 else 1
    return max(1, int(rows // unit) * unit)
