"""The executor: the one loop over blocks, with its thread pool and its progress bar.

The passes of one call share the pool, because starting threads for each pass would cost 1 ms.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import reduce
from typing import Any

from karhunen._backend import Backend
from karhunen._backend.override import call_with_lock, safe_contextmanager, set_context_variable
from karhunen._execution.budget import get_config, reserve_memory

_MAX_THREADS = 4096  # A pool starts only as many as are busy at once.

_POOLS: ContextVar[list[ThreadPoolExecutor] | None] = ContextVar("karhunen.pools", default=None)
"""The current call's pool, in a list that is empty until a pass needs it."""

_DISPLAY_DELAY_SECONDS = 1.0

_NESTED = ContextVar("karhunen.nested", default=False)


@safe_contextmanager
def enter_execution_context(backend: Backend, label: str, unit: str = "rows") -> Iterator[None]:
    """Run a public call: on its backend's settings, with one budget and one progress bar."""
    # A GPU's free memory shrinks as the call allocates, so the budget is read once.
    with (
        backend.enter_scope(),
        reserve_memory(backend, 0),
        show_progress_bar(label, unit),
        enter_thread_pool_scope(),
    ):
        yield


def generate_slices(stop: int, step: int, start: int = 0) -> list[slice]:
    """Consecutive slices of at most `step` that cover the range from `start` to `stop`."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def disable_parallelism() -> AbstractContextManager[None]:
    """Run the passes inside this block on the calling thread, with no progress bar."""
    return set_context_variable(_NESTED, True)


def run_in_parallel(backend: Backend, *tasks: Callable[[], Any]) -> list[Any]:
    """Return the results of independent tasks, one per worker thread if there are enough."""
    worker_count = backend.profile.max_workers
    if worker_count < len(tasks):
        return [task() for task in tasks]
    spans = generate_slices(len(tasks), 1)
    return map_reduce(
        backend, spans, lambda span: [tasks[span.start]()], list.__add__, worker_count
    )


def map_reduce[T](
    backend: Backend,
    blocks: Sequence[slice],
    work: Callable[[slice], T],
    merge: Callable[[T, T], T] = lambda first, _: first,
    worker_count: int = 1,
    blas_threads: int = 1,
) -> T:
    """Merge `work(span)` over the blocks, on `worker_count` threads.

    With several blocks, BLAS gets the cores that the workers do not use. A single block is usually
    small, so BLAS gets only `blas_threads`.

    Block i always goes to worker i mod `worker_count`, so the order of additions is fixed and the
    result is bitwise reproducible.
    """
    if _NESTED.get():  # The outer pass has the threads and the progress bar.
        return reduce(merge, map(work, blocks))
    if (progress := PROGRESS.get()) is None and len(blocks) == blas_threads == 1:
        return work(blocks[0])
    worker_count = min(worker_count, len(blocks))
    cancelled = threading.Event()
    if progress is not None:
        progress.start_pass(sum(span.stop - span.start for span in blocks))

    def process_block(span: slice) -> T:
        result = work(span)
        if progress is not None:
            progress.advance_by(span.stop - span.start)
        return result

    def run_worker(worker_index: int) -> T:
        try:
            # Enter the scope again, because some settings are local to a thread.
            with disable_parallelism(), backend.enter_scope():
                total = process_block(blocks[worker_index])
                for span in blocks[worker_index + worker_count :: worker_count]:
                    if cancelled.is_set():
                        break
                    total = merge(total, process_block(span))
        except BaseException:
            cancelled.set()
            raise
        return total

    if len(blocks) > 1:
        blas_threads = backend.profile.threads // worker_count
    blas_context = (
        backend.enable_library_threads(blas_threads) if blas_threads > 1 else nullcontext()
    )
    futures: list[Future[T]] = []
    with blas_context, enter_thread_pool_scope():
        try:
            for worker_index in range(1, worker_count):
                pool = _get_thread_pool()
                futures.append(pool.submit(copy_context().run, run_worker, worker_index))
            return reduce(merge, [run_worker(0), *(future.result() for future in futures)])
        finally:
            cancelled.set()  # Ctrl-C then waits for one block, not for the whole pass.
            wait(futures)


@contextmanager
def enter_thread_pool_scope() -> Iterator[None]:
    """Passes inside this block share their threads, which end with it."""
    if _POOLS.get() is not None:
        yield
        return
    pools: list[ThreadPoolExecutor] = []
    try:
        with set_context_variable(_POOLS, pools):
            yield
    finally:
        while pools:
            pools.pop().shutdown()


def _get_thread_pool() -> ThreadPoolExecutor:
    """The pool of the enclosing `enter_thread_pool_scope` block."""
    pools = _POOLS.get()
    assert pools is not None
    if not pools:
        pools.append(ThreadPoolExecutor(_MAX_THREADS))
    return pools[0]


class Progress:
    """Counts the rows done in the current pass, and draws them after a delay."""

    def __init__(self, label: str, unit: str, delay: float) -> None:
        self._label, self._unit = label, unit
        self._display_time = time.monotonic() + delay
        self._lock = threading.RLock()
        self._bar: Any = None
        self._done = self._total = 0

    def start_pass(self, total: int) -> None:
        self._done = 0
        self._total = total
        if self._bar is not None:
            self._bar.reset(total)

    def advance_by(self, count: int) -> None:
        call_with_lock(self._lock, self._add_count, count)

    def _add_count(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() >= self._display_time:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=self._label,
                initial=self._done,
                total=self._total,
                unit=f" {self._unit}",
                unit_scale=True,
                leave=False,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


PROGRESS: ContextVar[Progress | None] = ContextVar("karhunen.progress", default=None)


@contextmanager
def report_steps(total: int) -> Iterator[Callable[[int], None]]:
    """Count the steps of a loop on the bar, instead of the rows of the passes inside it."""
    progress = PROGRESS.get()
    if progress is not None:
        progress.start_pass(total)
    with set_context_variable(PROGRESS, None):
        yield lambda count: None if progress is None else progress.advance_by(count)


@contextmanager
def show_progress_bar(label: str, unit: str) -> Iterator[None]:
    is_enabled = get_config().progress
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if PROGRESS.get() is not None or not (is_interactive if is_enabled is None else is_enabled):
        yield
        return
    progress = Progress(label, unit, 0.0 if is_enabled else _DISPLAY_DELAY_SECONDS)
    with closing(progress), set_context_variable(PROGRESS, progress):
        yield
