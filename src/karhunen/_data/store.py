"""Data that can only be sliced, such as an HDF5, Zarr or netCDF array or a backed AnnData matrix.

Nothing here knows those libraries. A store has a `shape` and a `dtype`, and gives a NumPy array or
a SciPy sparse matrix for a slice of its rows.
"""

import copy
import math
import os
import threading
from typing import Any, Self

import numpy as np

from karhunen._backend import HOST, get_backend, is_array, to_native_array
from karhunen._backend.override import call_with_lock
from karhunen._backend.profile import MIB
from karhunen._data.checks import make_non_numeric_error
from karhunen._data.source import Indices
from karhunen._data.sparse import is_sparse, validate_sparse_indices
from karhunen._execution.budget import require_memory
from karhunen._execution.executor import generate_slices

READ_BYTES = 4 * MIB
"""The size of read at which a library's cost for each call no longer matters."""

_SKIPPED_BYTES = 2**16  # Reading this much between selected rows costs as much as one more call.
_SKIPPED_SPARSE_BYTES = 2 * MIB  # A sparse slice is several reads, and builds a matrix.
_ALL = slice(None)
_DENSITY_SAMPLE_COUNT = 8  # The slices on which the density of a sparse store is measured.

# netCDF is not thread-safe even between files, and no store says whether it is.
_READ_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_READ_LOCK.acquire,
        after_in_parent=_READ_LOCK.release,
        after_in_child=_READ_LOCK.release,
    )


def is_store(X: Any) -> bool:
    """Whether X can be sliced, and is not an array of a library that we compute with."""
    if is_array(X) or is_sparse(X):
        return False
    return all(hasattr(X, name) for name in ("shape", "dtype", "__getitem__"))


def get_chunk_shape(X: Any) -> tuple[int, ...] | None:
    """The shape of the pieces that X is decoded in, under each library's name for it."""
    chunks = X.chunking() if hasattr(type(X), "chunking") else getattr(X, "chunks", None)
    if hasattr(type(X), "encoding") and (preferred := X.encoding.get("preferred_chunks")):
        chunks = [preferred.get(dimension, 1) for dimension in X.dims]
    if not isinstance(chunks, tuple | list) or None in chunks:
        return None
    return tuple(int(min(np.max(size), limit)) for size, limit in zip(chunks, X.shape, strict=True))


class Store:
    """A two-dimensional store, read by one thread at a time. Masked entries are read as NaN.

    Attributes
    ----------
    dtype : that of the blocks, which for packed netCDF data is not the variable's own
    is_sparse : whether the blocks are CSR matrices
    density : the fraction of the entries that are stored, estimated from a few slices
    chunks : the rows and columns that are decoded together
    slices_columns : whether it also takes a slice of columns
    """

    def __init__(self, source: Any, name: str) -> None:
        self._source = source
        self._name = name
        self._is_transposed = False
        n, d = self.shape = self._source_shape = tuple(map(int, source.shape))
        is_by_columns = getattr(source, "format", None) == "csc"
        self.slices_columns = is_by_columns or self._can_slice_columns()
        first = self._fetch_block(slice(0, 1), slice(0, 1 if self.slices_columns else d))
        if first.dtype.kind not in "biufc":
            raise make_non_numeric_error(name, f"its dtype is {first.dtype}")
        self.is_sparse = is_sparse(first)
        self.dtype = first.dtype
        self.density = self._measure_density(is_by_columns) if self.is_sparse else 1.0
        self.chunks = get_chunk_shape(source) or ((n, 1) if is_by_columns else (1, d))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> float:
        """The mean size of a row as it is read."""
        index_bytes = 4 if self.is_sparse else 0
        entry_bytes = self.dtype.itemsize + index_bytes
        return float(self.density * self.shape[1] * entry_bytes + index_bytes)

    @property
    def chunk_bytes(self) -> float:
        return math.prod(self.chunks) / self.shape[1] * self.row_bytes

    def require_one_chunk(self) -> None:
        purpose = f"Decoding one chunk of {self._name}, of shape {self.chunks},"
        require_memory(HOST, self.chunk_bytes, purpose, "Store it in smaller chunks")

    def transpose(self) -> Self:
        other = copy.copy(self)
        other.shape, other.chunks = self.shape[::-1], self.chunks[::-1]
        other._is_transposed = not self._is_transposed
        return other

    def read_rows(self, span: slice, offsets: Indices | slice = _ALL) -> Any:
        """These rows, or those at `offsets` among them.

        A library decodes all the chunks of a slice at once, so it is asked for a few at a time.
        """

        def fetch_columns(columns: slice) -> Any:
            block = self._fetch_block(span, columns)
            return block if offsets is _ALL else block[offsets]

        d = self.shape[1]
        count = span.stop - span.start
        column_bytes = max(count, self.chunks[0]) * self.row_bytes / d
        step = self.chunks[1] * math.ceil(4 * READ_BYTES / (column_bytes * self.chunks[1]))
        if step >= d or not self.slices_columns:
            return fetch_columns(slice(0, d))
        if self.is_sparse:
            from scipy.sparse import hstack

            return hstack(list(map(fetch_columns, generate_slices(d, step))), format="csr")
        block = np.empty((count if isinstance(offsets, slice) else len(offsets), d), self.dtype)
        for columns in generate_slices(d, step):
            part = fetch_columns(columns)
            block = block.astype(np.result_type(block, part), copy=False)  # Masks bring NaN.
            block[:, columns] = part
        return block

    def take(self, indices: Indices, max_rows: int) -> Any:
        """The rows at ascending `indices`, holding at most `max_rows` whole rows at a time."""
        size = self.chunks[0]
        if self.slices_columns and self.chunks[1] < self.shape[1]:
            max_rows = max(max_rows, size)  # `read_rows` holds only a few columns of them.
        skipped_bytes = (np.diff(indices // size) - 1) * size * self.row_bytes
        max_skipped_bytes = _SKIPPED_SPARSE_BYTES if self.is_sparse else _SKIPPED_BYTES
        is_break = (skipped_bytes > max_skipped_bytes) | (np.diff(indices // max_rows) > 0)
        runs = np.split(indices, np.flatnonzero(is_break) + 1)
        return stack_blocks(
            [self.read_rows(slice(int(r[0]), int(r[-1]) + 1), r - r[0]) for r in runs]
        )

    def _fetch_block(self, rows: slice, columns: slice) -> Any:
        if self._is_transposed:
            rows, columns = columns, rows
        expected_shape = (rows.stop - rows.start, columns.stop - columns.start)
        index = rows if expected_shape[1] == self._source_shape[1] else (rows, columns)
        block = call_with_lock(_READ_LOCK, self._read_slice, index)
        if get_backend(block) != HOST or block.shape != expected_shape:
            raise ValueError(
                f"A slice of {self._name} should have the shape {expected_shape} on the host, and "
                f"has {tuple(block.shape)} on {get_backend(block)}. It is read several times, so "
                "its length must not change."
            )
        block = block.T if self._is_transposed else block
        return block.tocsr() if is_sparse(block) else block

    def _read_slice(self, index: slice | tuple[slice, slice]) -> Any:
        shape = tuple(call_reader(self._name, getattr, self._source, "shape"))
        if shape != self._source_shape:
            raise ValueError(
                f"{self._name} changed its shape from {self._source_shape} to {shape} while it was "
                "being read. It is read several times, so finish writing it first."
            )
        return call_reader(self._name, _slice_source, self._source, index)

    def _can_slice_columns(self) -> bool:
        try:
            self._fetch_block(slice(0, 1), slice(0, 1))
        except ValueError:
            return False
        return True

    def _measure_density(self, is_by_columns: bool) -> float:
        n, d = self.shape
        length = d if is_by_columns else n
        parts = generate_slices(length, math.ceil(length / _DENSITY_SAMPLE_COUNT))
        parts = [slice(part.start, min(part.start + 16, part.stop)) for part in parts]
        if is_by_columns:
            blocks = [self._fetch_block(slice(0, n), part) for part in parts]
        else:
            blocks = [self._fetch_block(part, slice(0, d)) for part in parts]
        return float(sum(b.nnz for b in blocks) / sum(math.prod(b.shape) for b in blocks))


class FlattenedStore:
    """An array or a store of shape (a, b, ..., d), as a store of shape (a·b·..., d)."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.dtype = source.dtype
        self._slab = math.prod(source.shape[1:-1])
        """The rows for each index on the first axis."""
        self._inner = math.prod(source.shape[2:-1])
        first, second, *_ = get_chunk_shape(source) or (1, 1)
        self._is_split = first == 1 and 4 * self._slab * source.shape[-1] > READ_BYTES / 8
        """Whether a slab is read in parts."""
        self.chunks = (second * self._inner if self._is_split else first * self._slab, 1)

    @property
    def shape(self) -> tuple[int, int]:
        *leading, d = self._source.shape
        return math.prod(leading), d

    def __getitem__(self, rows: slice) -> Any:
        if not self._is_split:
            return _read_flat_rows(self._source, (), rows, self._slab)
        parts = []
        for slab in range(rows.start // self._slab, math.ceil(rows.stop / self._slab)):
            first = slab * self._slab
            local_slice = slice(max(rows.start - first, 0), min(rows.stop - first, self._slab))
            parts.append(_read_flat_rows(self._source, (slab,), local_slice, self._inner))
        return stack_blocks(parts)


def _read_flat_rows(source: Any, prefix: tuple[int, ...], rows: slice, per_index: int) -> Any:
    """These rows of `source[prefix]`, whose first axis has `per_index` rows for each index."""
    first, skipped = divmod(rows.start, per_index)
    outer_slice = slice(first, math.ceil(rows.stop / per_index))
    block = to_native_array(source[(*prefix, outer_slice) if prefix else outer_slice])
    return block.reshape(-1, block.shape[-1])[skipped : skipped + rows.stop - rows.start]


def stack_blocks(blocks: list[Any]) -> Any:
    """Blocks of rows in one array, or in one CSR matrix."""
    if len(blocks) == 1:
        return blocks[0]
    if is_sparse(blocks[0]):
        from scipy.sparse import vstack

        return vstack(blocks, format="csr")
    return get_backend(blocks[0]).xp.concat(blocks)


def call_reader(name: str, function: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, which touches the user's file, with an error that says so."""
    try:
        return function(*arguments)
    except MemoryError:
        raise
    except Exception as error:  # Each library and each codec has errors of its own.
        raise ValueError(
            f"{name} could not be read ({type(error).__name__}: {error}). If it is in a file, "
            "check that the file is not closed or damaged: it must stay open during the call."
        ) from error


def _slice_source(source: Any, index: Any) -> Any:
    block = source[index]
    if not is_sparse(block):
        return to_native_array(block)
    validate_sparse_indices(block)
    return block
