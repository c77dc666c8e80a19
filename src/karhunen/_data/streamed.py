"""Host data that is fed to another backend a block at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen._backend import HOST, Array, Backend, DType
from karhunen._data.source import ArrayRows, Indices, RowSource
from karhunen._execution.planner import compute_default_budget


class StreamedRows(RowSource):
    """The rows of a `host` source on `backend`. That source keeps the dtype they are stored in.

    On a GPU, a call uploads them once if they fit. Otherwise each pass uploads them again, and the
    copy of the next block overlaps the work on this one.
    """

    def __init__(self, host: RowSource, backend: Backend, dtype: DType) -> None:
        super().__init__(backend, host.shape, dtype)
        self._copy_schedule(host)
        self.is_in_memory = host.is_in_memory
        self.can_transpose = host.can_transpose
        self.omits_zeros = host.omits_zeros
        self._host = host
        self._is_prefetching = False
        self._prefetched: tuple[slice, Callable[[], Array]] | None = None

    def read_block(self, span: slice) -> Array:
        backend = self.backend
        if not self._is_prefetching:
            return backend.cast(backend.asarray(_read_for_upload(self._host, span)), self.dtype)
        expected, finish = self._prefetched or (None, None)
        if finish is None or expected != span:
            finish = backend.start_upload(_read_for_upload(self._host, span))
        block = finish()
        next_span = slice(span.stop, min(2 * span.stop - span.start, len(self)))
        self._prefetched = None
        if next_span.start < next_span.stop:
            next_block = _read_for_upload(self._host, next_span)
            self._prefetched = next_span, backend.start_upload(next_block)
        return backend.cast(block, self.dtype)

    def take(self, indices: Indices) -> RowSource:
        taken = self._host.take(indices)
        if self.omits_zeros:
            return StreamedRows(taken, self.backend, self.dtype)
        block = _read_for_upload(taken, slice(0, len(taken)))
        return ArrayRows(self.backend.asarray(block), self.backend, self.dtype)

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        return self._replace_host(self._host.select_rows(part), self.dtype)

    def transpose(self) -> RowSource:
        return self._replace_host(self._host.transpose(), self.dtype)

    def astype(self, dtype: DType) -> RowSource:
        if self._host.dtype != np.float32 and self.dtype == self.backend.xp.float32:
            return super().astype(dtype)  # Rows that were rounded to float32 must stay rounded.
        return self._replace_host(self._host, dtype)

    def _prepare_for_call(self, available_bytes: float) -> tuple[RowSource, int]:
        if not self.backend.is_gpu:
            host, cached_bytes = self._host._prepare_for_call(available_bytes)
            prepared = self if host is self._host else self._replace_host(host, self.dtype)
            return prepared, cached_bytes
        host_budget = compute_default_budget(HOST.profile, HOST.get_free_bytes)
        host_bytes = min(available_bytes, host_budget / 2)
        # The pending copy belongs to one call: the user may change the data before the next.
        prefetching = self._replace_host(self._host._prepare_for_call(host_bytes)[0], self.dtype)
        prefetching._is_prefetching = True
        nbytes = len(self) * self.row_bytes
        if nbytes > available_bytes:
            return prefetching, 0
        uploaded = ArrayRows(prefetching.collect(), self.backend)
        uploaded.omits_zeros = self.omits_zeros
        return uploaded, nbytes

    def _replace_host(self, host: RowSource, dtype: DType) -> "StreamedRows":
        derived = StreamedRows(host, self.backend, dtype)
        derived._is_prefetching = self._is_prefetching
        return derived


def _read_for_upload(host: RowSource, span: slice) -> NDArray[Any]:
    """Read a block in its stored dtype, or in float64 if Torch or CuPy lack that dtype."""
    block = host.read_block(span)
    if not block.dtype.isnative or block.dtype.char in "gHILQ":
        block = block.astype(np.float64)
    return np.asarray(block)
