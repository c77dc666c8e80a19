"""A `Store` as a source of rows, read a window of whole chunks at a time."""

import threading
from typing import Any

import numpy as np

from karhunen._backend import HOST, Array, DType
from karhunen._data.source import ArrayRows, Indices, RowSource, select_columns
from karhunen._data.sparse import CompressedRows, SparseRows, is_sparse
from karhunen._data.store import READ_BYTES, Store, stack_blocks
from karhunen._execution.budget import get_memory_budget
from karhunen._execution.executor import generate_slices
from karhunen._execution.planner import WindowPlan, Windows, plan_windows


def make_host_source(stored: Any, dtype: DType) -> RowSource:
    """The source for a NumPy array, a CSR matrix or a `Store`."""
    if isinstance(stored, Store):
        return _make_sliced_rows(stored, dtype, get_memory_budget(HOST).streamed_data)
    return SparseRows(stored, dtype) if is_sparse(stored) else ArrayRows(stored, HOST, dtype)


class SlicedRows(RowSource):
    """The rows of a store at ascending `positions`.

    A pass gives each window to one worker, which caches it while it processes its blocks. So each
    chunk is decoded once a pass, whatever the size of the blocks.
    """

    def __init__(
        self, store: Store, dtype: DType, plan: WindowPlan, positions: range | Indices
    ) -> None:
        super().__init__(HOST, (len(positions), store.shape[1]), dtype)
        self._stored = store
        self._window_plan = plan
        self._positions = positions
        self.has_all_rows = isinstance(positions, range) and len(positions) == len(store)
        self.can_transpose = store.slices_columns
        starts = np.arange(0, len(store), plan.size)
        if isinstance(positions, range):
            edges = np.clip(starts - positions.start, 0, len(self))
        else:
            edges = np.searchsorted(positions, starts)
        self._edges = np.union1d(edges, [len(self)])
        self._windows = Windows(self._edges, plan.worker_count)
        self._window_cache = threading.local()
        self._last_taken: tuple[Indices, RowSource] | None = None

    def read_block(self, span: slice) -> Array:
        block = self.read_stored_block(span)
        return HOST.cast(block, self._get_block_dtype(block))

    def read_stored_block(self, span: slice) -> Any:
        """The rows in the store's own form and dtype."""
        index = int(np.searchsorted(self._edges, span.start, side="right"))
        window = slice(int(self._edges[index - 1]), int(self._edges[index]))
        if span.stop > window.stop or span == window:
            return self._fetch_rows(self._positions[span])
        if getattr(self._window_cache, "window", None) != window:
            # Free one window before reading the next.
            self._window_cache.window = self._window_cache.block = None
            self._window_cache.block = self._fetch_rows(self._positions[window])
            self._window_cache.window = window
        block = self._window_cache.block[span.start - window.start : span.stop - window.start]
        if span.stop == window.stop:
            self._window_cache.window = self._window_cache.block = None
        return block

    def take(self, indices: Indices) -> RowSource:
        """Fetch rows, and cache a small result, because a fetch may decode every chunk."""
        if (last := self._last_taken) and np.array_equal(last[0], indices):
            return last[1]
        ascending, order = np.unique(self._to_store_indices(indices), return_inverse=True)
        rows = self._fetch_rows(ascending)
        is_in_order = np.array_equal(order, np.arange(len(order)))
        taken = make_host_source(rows if is_in_order else rows[order], self._get_block_dtype(rows))
        if len(indices) * self._stored.row_bytes <= self._window_plan.available_bytes / 32:
            self._last_taken = indices, taken
        return taken

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        if isinstance(part, slice):
            return type(self)(self._stored, self.dtype, self._window_plan, self._positions[part])
        if len(part) * self._stored.row_bytes <= get_memory_budget(HOST).intermediate:
            return self.take(part)
        if (np.diff(part) < 0).any():
            return super().select_rows(part)
        return type(self)(self._stored, self.dtype, self._window_plan, self._to_store_indices(part))

    def transpose(self) -> RowSource:
        if not self.can_transpose:
            return super().transpose()
        available_bytes = self._window_plan.available_bytes
        rows = _make_sliced_rows(self._stored.transpose(), self.dtype, available_bytes)
        return rows if self.has_all_rows else select_columns(rows, np.asarray(self._positions))

    def astype(self, dtype: DType) -> RowSource:
        if self.dtype == np.float32 and self._stored.dtype == np.float64:
            return super().astype(dtype)  # Rows that were rounded to float32 must stay rounded.
        return type(self)(self._stored, dtype, self._window_plan, self._positions)

    def _prepare_for_call(self, available_bytes: float) -> tuple[RowSource, int]:
        """Read a small store once, or plan windows of a large one within `available_bytes`."""
        store = self._stored
        if not self.has_all_rows:
            return self, 0
        store.require_one_chunk()
        plan = _plan_store_windows(store, available_bytes)
        # Allow twice the store's size, because stacking the windows copies them.
        if (nbytes := int(len(store) * store.row_bytes)) <= available_bytes / 2:
            windows = generate_slices(len(store), plan.size)
            rows = stack_blocks([store.read_rows(window) for window in windows])
            return make_host_source(rows, self._get_block_dtype(rows)), nbytes
        return type(self)(store, self.dtype, plan, self._positions), plan.cached_bytes

    def _get_block_dtype(self, block: Any) -> DType:
        """A stream reads integers as they are, but a block with masked entries has become float."""
        return self.dtype if np.dtype(self.dtype).kind == "f" else block.dtype

    def _to_store_indices(self, indices: Indices) -> Indices:
        positions = self._positions
        return indices + positions.start if isinstance(positions, range) else positions[indices]

    def _fetch_rows(self, positions: range | Indices) -> Any:
        if isinstance(positions, range):
            return self._stored.read_rows(slice(positions.start, positions.stop))
        return self._stored.take(positions, self._window_plan.size)


class SparseSlicedRows(CompressedRows, SlicedRows):
    """The rows of a store whose blocks are sparse."""

    @property
    def stored_per_row(self) -> float:
        return self._stored.density * self.width

    read_stored_block = SlicedRows.read_stored_block


def _plan_store_windows(store: Store, available_bytes: float) -> WindowPlan:
    copies = 2 if store.is_sparse else 1  # Sparse parts are copied when they are stacked.
    row_bytes = copies * store.row_bytes
    return plan_windows(
        HOST.profile, available_bytes, store.chunks[0], row_bytes, copies * READ_BYTES
    )


def _make_sliced_rows(store: Store, dtype: DType, available_bytes: float) -> RowSource:
    source_class = SparseSlicedRows if store.is_sparse else SlicedRows
    plan = _plan_store_windows(store, available_bytes)
    return source_class(store, dtype, plan, range(len(store)))
