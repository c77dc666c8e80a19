"""A Dask array as `Rows`."""

import math
from operator import getitem
from typing import Any

import numpy as np

from karhunen._backend import Array, Backend, DType
from karhunen._data.source import ArrayRows, Indices, RowSource
from karhunen._data.sparse import CompressedRows, SparseRows
from karhunen._data.store import stack_blocks
from karhunen._execution.cluster import Partition, read_chunk_rows


def resolve_chunk_sizes(X: Any) -> Any:
    """A Dask array or data frame, or an xarray of chunks, as an array of known chunk sizes."""
    array = X.to_dask_array() if hasattr(X, "to_dask_array") else getattr(X, "data", X)
    if not hasattr(array, "compute_chunk_sizes"):
        raise TypeError(f"A {type(X).__name__} is not supported. Pass a Dask array or data frame.")
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


class DaskRows(RowSource):
    """Its blocks can be read only on a worker, by the tasks that its `Partition` makes."""

    is_cheap_to_sample = False

    def __init__(self, array: Any, backend: Backend, dtype: DType) -> None:
        array = array.rechunk((tuple(filter(None, array.chunks[0])), -1))
        super().__init__(backend, array.shape, dtype)
        self._stored = array
        self._name = array.name
        self._partition = Partition(backend, {array.name: array})
        self._fetched: list[tuple[Indices, RowSource]] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stored": None, "_fetched": []}  # A task carries neither.

    def read_block(self, span: slice) -> Array:
        return self.backend.cast(read_chunk_rows(self._name, span), self.dtype)

    def take(self, indices: Indices) -> RowSource:
        """Fetch rows and cache them, because each fetch may have to compute every chunk."""
        for fetched_indices, rows in self._fetched:
            if np.isin(indices, fetched_indices).all():
                return rows.take(np.searchsorted(fetched_indices, indices))
        fetched_indices = np.unique(indices)
        name = self._name

        def read_selected_rows(span: slice) -> list[Array]:
            start, stop = np.searchsorted(fetched_indices, [span.start, span.stop])
            return [read_chunk_rows(name, span)[fetched_indices[start:stop] - span.start]]

        assert self._partition is not None
        parts = self._partition.reduce_chunks(read_selected_rows, list.__add__)
        fetched = self._make_local_source(stack_blocks(parts))
        self._fetched.append((fetched_indices, fetched))
        return self.take(indices)

    def select_rows(self, part: Indices | slice, *, local: bool = False) -> RowSource:
        """Rows keep their order and their chunks. Dask's own indexing would move them."""
        import dask.array

        if isinstance(part, slice):
            return type(self)(self._stored[part], self.backend, self.dtype)
        if local:
            return self.take(part)
        array = self._stored
        part = np.sort(part)
        edges = np.cumsum([0, *array.chunks[0]])
        counts = tuple(np.diff(np.searchsorted(part, edges)).tolist())
        local_indices = dask.array.from_array(part - np.repeat(edges[:-1], counts), (counts,))
        settings = {"adjust_chunks": {"i": counts}, "align_arrays": False, "meta": array._meta}
        selected = dask.array.blockwise(getitem, "ij", array, "ij", local_indices, "i", **settings)
        return type(self)(selected, self.backend, self.dtype)

    def persist_rows(self) -> RowSource:
        return type(self)(self._stored.persist(), self.backend, self.dtype)

    def _make_local_source(self, rows: Any) -> RowSource:
        return ArrayRows(rows, self.backend, self.dtype)


class SparseDaskRows(CompressedRows, DaskRows):
    """A Dask array of CSR chunks."""

    @property
    def stored_per_row(self) -> float:
        return self.width / 10  # Counting would take a pass, and only the block size depends on it.

    def read_stored_block(self, span: slice) -> Any:
        return read_chunk_rows(self._name, span)

    def astype(self, dtype: DType) -> RowSource:
        return self if dtype == self.dtype else SparseDaskRows(self._stored, self.backend, dtype)

    def _make_local_source(self, rows: Any) -> RowSource:
        return SparseRows(rows, self.dtype)
