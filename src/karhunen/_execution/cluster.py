"""Running a pass where a Dask array's chunks are. Dask only schedules: a task sees one chunk."""

import copy
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

from karhunen._backend import Array, Backend, DeviceProfile, DType
from karhunen._backend.override import set_context_variable
from karhunen._backend.profile import MIB
from karhunen._execution.budget import config_context, get_memory_budget
from karhunen._execution.executor import disable_parallelism, report_steps

_FAN_IN = 8

# On a worker: the task's first row, and its chunk of each array by name.
_CHUNKS: ContextVar[tuple[int, dict[str, Array]]] = ContextVar("karhunen.chunks")


def read_chunk_rows(name: str, span: slice) -> Array:
    """These rows of the named array, from the chunk that the current task was given."""
    first, chunks = _CHUNKS.get()
    return chunks[name][span.start - first : span.stop - first, :]


@dataclass(frozen=True)
class Partition:
    """The Dask arrays that some `Rows` read, by name. They have the same number of rows."""

    backend: Backend
    arrays: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self.backend, {})  # A task must not carry the arrays' graphs.

    def join_arrays(self, other: "Partition | None") -> "Partition":
        return self if other is None else Partition(self.backend, {**self.arrays, **other.arrays})

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(next(iter(self.arrays.values())).chunks[0])

    def make_worker_profile(self) -> DeviceProfile:
        """A task has one thread. Workers return freed memory at once, so blocks are larger."""
        profile = self.backend.profile
        tile_bytes = profile.tile_bytes if profile.is_gpu else 16 * MIB
        return replace(profile, threads=1, max_workers=1, tile_bytes=tile_bytes)

    def reduce_chunks[T](self, work: Callable[[slice], T], merge: Callable[[T, T], T]) -> T:
        """Merge `work(span)` over the chunks, in a tree whose shape the workers do not affect."""
        import dask

        task, run = self._make_task(work), dask.delayed(_run_task)
        chunks = (array.to_delayed()[:, 0] for array in self._align_chunks())
        parts = [run(task, *each) for each in zip(self._get_chunk_slices(), *chunks, strict=True)]
        merged = dask.delayed(
            partial(_merge_results, self.backend, merge), name=_generate_task_name(), traverse=False
        )
        while len(parts) > 1:
            parts = [merged(*parts[i : i + _FAN_IN]) for i in range(0, len(parts), _FAN_IN)]
        result: T = copy.deepcopy(parts[0].compute())
        return result

    def assemble_array(self, work: Callable[[slice], Array], width: int, dtype: DType) -> Any:
        """The Dask array whose chunks are `work(span)`. Nothing is computed yet."""
        import dask.array

        with self.backend.enter_scope():
            meta = self.backend.empty((0, 0), dtype)
        return dask.array.map_blocks(
            partial(_run_block, self._get_chunk_slices()),
            self._make_task(work),
            *self._align_chunks(),
            chunks=(self.chunks, (width,)),
            meta=meta,
            name=_generate_task_name(),
        )

    def _align_chunks(self) -> list[Any]:
        return [array.rechunk({0: self.chunks}) for array in self.arrays.values()]

    def _get_chunk_slices(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.chunks, initial=0))]

    def _make_task(self, work: Callable[[slice], Any]) -> Any:
        """One node of the graph, so that what `work` holds reaches each worker only once."""
        import dask

        task = _Task(self.backend, get_memory_budget(self.backend).total, work, tuple(self.arrays))
        return dask.delayed(task, name=_generate_task_name(), traverse=False)


def map_on_cluster[T](
    client: Any, backend: Backend, blocks: Sequence[slice], work: Callable[[slice], T]
) -> Iterator[tuple[slice, T]]:
    """Each block with `work(span)`, as the workers of a `distributed.Client` finish them."""
    from distributed import as_completed

    task = client.submit(_Task, backend, get_memory_budget(backend).total, work, (), pure=False)
    futures = {client.submit(_run_task, task, span, pure=False): span for span in blocks}
    try:
        with report_steps(sum(span.stop - span.start for span in blocks)) as advance:
            for future in as_completed(futures, loop=client.loop):
                span = futures.pop(future)
                yield span, future.result()
                advance(span.stop - span.start)
    finally:
        client.cancel(list(futures))


class _Task:
    """What a worker needs to run `work` on a chunk. Dask would traverse a dataclass."""

    def __init__(
        self, backend: Backend, nbytes: int, work: Callable[[slice], Any], names: tuple[str, ...]
    ) -> None:
        self.backend = backend
        self.budget = nbytes
        self.work = work
        self.names = names


def _run_task(task: _Task, span: slice, *chunks: Array) -> Any:
    with (
        set_context_variable(_CHUNKS, (span.start, dict(zip(task.names, chunks, strict=True)))),
        task.backend.enter_scope(),
        config_context(memory_budget=task.budget),
        disable_parallelism(),
    ):
        return task.work(span)


def _run_block(spans: list[slice], task: _Task, *chunks: Array, block_id: Any = None) -> Array:
    return _run_task(task, spans[block_id[0]], *chunks)


def _merge_results[T](backend: Backend, merge: Callable[[T, T], T], *parts: T) -> T:
    # A merge may write to its arguments, which Dask would use again after losing a worker.
    with backend.enter_scope():
        return reduce(merge, copy.deepcopy(parts))


def _generate_task_name() -> str:
    return f"karhunen-{uuid.uuid4().hex}"
