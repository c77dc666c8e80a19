"""The user's data as `Rows`: arrays, sparse matrices, data frames, stores, Dask and streams.

A data frame of any library supplies its column names, and its values as an array, CSR or store.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from numbers import Number, Real
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from karhunen._backend import (
    HOST,
    Array,
    Backend,
    DType,
    asarray,
    get_backend,
    get_backend_by_name,
    is_dask,
    to_native_array,
)
from karhunen._backend.numpy_backend import is_ml_dtype
from karhunen._data.checks import format_columns, make_non_numeric_error, validate_readable
from karhunen._data.dask_source import DaskRows, SparseDaskRows, resolve_chunk_sizes
from karhunen._data.rows import Rows
from karhunen._data.sliced import SlicedRows, make_host_source
from karhunen._data.source import ArrayRows, ComputedRows, RowSource
from karhunen._data.sparse import SparseRows, is_sparse
from karhunen._data.store import FlattenedStore, Store, call_reader, is_store
from karhunen._data.streamed import StreamedRows
from karhunen._execution.budget import get_memory_budget

_SLICE_ROWS = 2048  # Converting a slice has a fixed cost for each column.


def as_rows(
    X: Any, name: str = "X", *, batched: bool = False, distributed: bool = False
) -> RowSource:
    """Wrap a non-empty real matrix, or a stack of them if `batched`, without reading it.

    Data on a cluster raise TypeError unless `distributed` is True.
    """
    if isinstance(X, RowSource) and (distributed or not X._partition):
        return X
    if not isinstance(X, np.ndarray | RowSource):
        validate_readable(X, name)
    if not distributed:
        validate_not_distributed(
            X,
            f"{name} is a Dask collection, and this method cannot be distributed. If it fits on "
            f"one machine, pass {name}.compute(); otherwise a sample of its rows.",
        )
    if is_dask(X):
        if hasattr(X, "_meta_nonempty") and np.asarray(X._meta_nonempty).dtype == object:
            _load_dense(X._meta_nonempty, name)  # A frame of mixed types must hold numbers only.
            X = X.astype(np.float64)
        return _make_dask_rows(resolve_chunk_sizes(X), name)
    data = _to_stored_data(X, name, batched)
    backend = get_backend(data)
    return make_source(data, backend, _resolve_working_dtype(data.dtype, backend, name))


def stream(X: Any, backend: str | Backend, *, dtype: DTypeLike | None = None) -> RowSource:
    """Feed host data to a backend block by block, so that it need not fit on the device.

    A call uploads the data once if they fit in half the memory budget. Otherwise each pass
    uploads them again, and the copy of each block overlaps the computation on the previous one.

    Parameters
    ----------
    X : array-like of shape (n, d)
        Data on the host: an array, a memory map, a sparse matrix, a data frame, or a store such
        as an HDF5 dataset.
    backend : str
        "numpy", "torch", "torch:cuda", "torch:cuda:1", "cupy" or "cupy:1".
    dtype : {float32, float64}, optional
        The dtype to compute in. By default it follows X.

    Returns
    -------
    object
        A lazy matrix to pass instead of X. Results computed from it are on `backend`.

    Raises
    ------
    ValueError
        If X is not a non-empty real matrix on the host, or `backend` or `dtype` is invalid.
    TypeError
        If X is a path, a generator or a Dask collection.
    ImportError
        If the library of `backend` is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import karhunen
    >>> rows = karhunen.stream(np.diag([3.0, 2.0, 1.0]), "numpy", dtype="float32")
    >>> karhunen.linalg.thin_svd(rows)[1].round(2)
    array([3., 2., 1.], dtype=float32)
    """
    target, rows = get_backend_by_name(backend), as_rows(X)
    if rows.backend != HOST:
        raise ValueError(
            f"stream takes host data, and X is on {rows.backend}. "
            f"Pass X itself, or move it with karhunen.asarray(X, '{target}')."
        )
    if isinstance(rows, ComputedRows):
        raise ValueError(
            "stream takes stored data, and X is computed a block at a time. "
            "Stream the data that it is computed from instead."
        )
    precision = target.resolve_float_dtype(rows.dtype if dtype is None else dtype)
    streamed = make_source(get_stored_data(rows), target, precision)
    streamed.column_names = get_column_names(X)
    return streamed


def make_target_rows(rows: RowSource, y: Any, name: str) -> tuple[RowSource, bool]:
    """y, (n,) or (n, t) on any backend, as rows that pair with these, and whether it was (n,)."""
    if rows._partition and is_dask(y):
        data = resolve_chunk_sizes(y)
    elif not rows._partition and _is_sliced(y, name):
        return move_rows(_validate_target(rows, y, name), rows.backend, to_native_array), False
    else:
        validate_readable(y, name)
        data = _load_dense(y, name)
    backend = rows.backend
    is_flat = data.ndim == 1
    target_rows = _validate_target(rows, data, name)
    move = partial(asarray, backend=backend)
    if not rows._partition:
        return move_rows(target_rows, backend, move), is_flat
    import dask.array

    if isinstance(target_rows, DaskRows):
        data = target_rows._stored
    else:
        chunks = (rows._partition.chunks, -1)
        data = dask.array.from_array(get_stored_data(target_rows), chunks, name=False)
    moved = data.map_blocks(move, meta=backend.empty((0, 0), data.dtype))
    return _make_dask_rows(moved, name), is_flat


def _validate_target(rows: RowSource, y: Any, name: str) -> RowSource:
    shape = tuple(y.shape)
    if len(shape) not in (1, 2) or shape[0] != len(rows):
        raise ValueError(
            f"{name} must have the shape ({len(rows)},) or ({len(rows)}, t), with one row for "
            f"each of X, and it has {shape}."
        )
    return as_rows(y[:, None] if len(shape) == 1 else y, name, distributed=True)


def flatten_leading_axes(X: Any) -> tuple[Any, tuple[int, ...] | None]:
    """X (a, ..., d) as (a·..., d), with its leading axes. Anything else gives X and None."""
    if isinstance(X, list | tuple):
        X = to_native_array(X)
    shape: Any = () if isinstance(X, Rows) else call_reader("X", getattr, X, "shape", ())
    if len(shape) <= 2:
        return X, None
    if is_dask(X):
        X = resolve_chunk_sizes(X)
        return X.reshape(-1, X.shape[-1]), X.shape[:-1]
    leading = tuple(shape[:-1])
    would_copy = isinstance(X, np.ndarray) and not X.flags.c_contiguous and _is_large(X)
    if would_copy or is_store(X):
        return FlattenedStore(X), leading
    return reshape_array(X, (math.prod(leading), shape[-1])), leading


def reshape_array(x: Any, shape: tuple[int, ...]) -> Any:
    """An array of any library, a lazy one too, in another shape."""
    if hasattr(x, "reshape"):
        return x.reshape(shape)
    return get_backend(x).xp.reshape(x, shape)


def get_column_names(X: Any) -> list[Any] | None:
    """The column names of a data frame, or None for data without any."""
    return X.column_names if isinstance(X, RowSource) else get_frame_columns(X)


def validate_not_distributed(X: Any, message: str, error_type: type[Exception] = TypeError) -> None:
    """Raise this error if X is on a cluster."""
    if X._partition if isinstance(X, Rows) else is_dask(X):
        raise error_type(message)


def materialize_rows(rows: Rows) -> RowSource:
    """The same rows, computed now and held in one array, which stays on the cluster if they are."""
    if rows._partition:
        return DaskRows(rows.collect().persist(), rows.backend, rows.dtype)
    return ArrayRows(rows.collect(), rows.backend)


def make_source(stored: Any, backend: Backend, dtype: DType) -> RowSource:
    """The source for an array, a CSR matrix or a `Store`, on the host or on `backend`."""
    if backend == HOST:
        return make_host_source(stored, dtype)
    if get_backend(stored) == backend:
        return ArrayRows(stored, backend, dtype)
    return StreamedRows(make_host_source(stored, stored.dtype), backend, dtype)


def get_stored_data(rows: RowSource) -> Any:
    """The array, CSR matrix or `Store` behind these rows: `make_source`'s inverse."""
    if isinstance(rows, StreamedRows):
        return get_stored_data(rows._host)
    if isinstance(rows, ArrayRows | SparseRows) or (
        isinstance(rows, SlicedRows) and rows.has_all_rows
    ):
        return rows._stored
    return rows.collect(local=True)


def move_rows(rows: RowSource, target: Backend, move: Callable[[Array], Array]) -> RowSource:
    """Held rows on `target`. `move` takes a dense array there. A CSR matrix stays on the host."""
    stored = get_stored_data(rows)
    on_target = stored if is_sparse(stored) or isinstance(stored, Store) else move(stored)
    return make_source(on_target, target, target.resolve_float_dtype(rows.dtype))


def move_result_to_host(result: Any) -> Any:
    """A result as a NumPy array. A lazy one is computed, and each worker copies its own chunks."""
    if is_dask(result):
        meta = np.empty((0, 0), result.dtype)
        result = result.map_blocks(partial(asarray, backend=HOST), meta=meta).compute()
    return asarray(result, HOST)


def _make_dask_rows(array: Any, name: str) -> DaskRows:
    _check_shape(array.shape, name, batched=False)
    if is_ml_dtype(array.dtype):
        array = array.astype(np.float32)
    chunk = array._meta  # An empty array of the chunks' kind.
    if isinstance(chunk, np.ma.MaskedArray) or array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name} must have unmasked chunks of numbers, and has chunks of type "
            f"{type(chunk).__name__} and dtype {array.dtype}."
        )
    backend = get_backend(chunk)
    dtype = _resolve_working_dtype(array.dtype, backend, name)
    if is_sparse(chunk):
        by_rows = array.rechunk({1: -1}).map_blocks(methodcaller("tocsr"), meta=chunk.tocsr())
        return SparseDaskRows(by_rows, backend, dtype)
    return DaskRows(array, backend, dtype)


def _to_stored_data(X: Any, name: str, batched: bool) -> Any:
    """X as an array, a CSR matrix or a `Store`, with its shape checked."""
    if isinstance(X, Store):
        return X
    if is_frame(X):
        _check_shape(tuple(X.shape), name, batched)
        X = extract_frame_values(X, name)
    is_sliced = _is_sliced(X, name)
    data = X if is_sliced or is_sparse(X) else _load_dense(X, name)
    _check_shape(tuple(data.shape), name, batched)
    if is_sliced:
        return Store(np.asarray(data) if isinstance(data, np.memmap) else data, name)
    return data.tocsr() if is_sparse(data) else data


def _is_sliced(X: Any, name: str) -> bool:
    """Whether X is read as a `Store`. So is a large array that `to_native_array` would copy."""
    if isinstance(X, np.ma.MaskedArray) or (isinstance(X, np.ndarray) and is_ml_dtype(X.dtype)):
        return X.ndim == 2 and _is_large(X)
    return bool(call_reader(name, is_store, X)) and not is_dask(X) and len(X.shape) == 2


def _is_large(X: Array) -> bool:
    return bool(X.nbytes > get_memory_budget(HOST).intermediate)


def _load_dense(X: Any, name: str) -> Array:
    """All of X as one dense array of numbers."""
    if is_frame(X):
        X = extract_frame_values(X, name)
    if call_reader(name, is_store, X) and not hasattr(X, "__array__"):
        X = X[0 : X.shape[0]]
    data = X.toarray() if is_sparse(X) else to_native_array(X)
    return to_numeric_array(data, name) if isinstance(data, np.ndarray) else data


def _check_shape(shape: tuple[int, ...], name: str, batched: bool) -> None:
    if len(shape) < 2 or (len(shape) > 2 and not batched):
        remedy = "reshape(-1, 1) makes one feature, and reshape(1, -1) one sample."
        if len(shape) > 2:
            remedy = (
                f"reshape(-1, {shape[-1]}) merges the leading axes, and reshape({shape[0]}, -1) "
                "the others. If it is a DataLoader's list of tensors, pass the first."
            )
        raise ValueError(
            f"{name} must be a 2-D array, and it is {len(shape)}-D with shape {shape}. "
            f"Reshape your data to one row per sample: {remedy}"
        )
    if 0 in shape:
        empty_axis = "feature(s)" if shape[-1] == 0 else "sample(s)"
        raise ValueError(
            f"{name} is empty: it has 0 {empty_axis} (shape={shape}) "
            "while a minimum of 1 is required."
        )


def _resolve_working_dtype(dtype: DType, backend: Backend, name: str) -> DType:
    if backend.xp.isdtype(dtype, "complex floating"):
        raise ValueError(
            f"Complex data not supported: {name} has dtype {dtype}. "
            "Pass its real and imaginary parts as separate columns."
        )
    return backend.get_working_dtype(dtype)


# Data frames


def is_frame(X: Any) -> bool:
    """Whether X is a table with named columns."""
    kind = type(X)
    return hasattr(kind, "columns") and hasattr(kind, "shape")


def get_frame_columns(X: Any) -> list[Any] | None:
    """The column names of a frame or a Dask frame without a pandas index, or else None."""
    if not is_frame(X):
        return None
    if hasattr(X, "iloc"):
        return list(X.columns)
    # The `columns` of an Arrow table are its data.
    names = X.column_names if hasattr(type(X), "column_names") else X.columns
    metadata = getattr(getattr(X, "schema", None), "pandas_metadata", None) or {}
    index_names = metadata.get("index_columns", ["__index_level_0__"])  # Polars has no metadata.
    return [name for name in names if name not in index_names]


def select_frame_columns(X: Any, names: list[Any]) -> Any:
    """The frame with only these columns, in this order."""
    return X.select(names) if hasattr(type(X), "column_names") else X[names]


def extract_frame_values(X: Any, name: str) -> Any:
    """The frame's numbers, with NaN for those that are missing, copied as little as possible."""
    is_small = 8 * math.prod(X.shape) <= get_memory_budget(HOST).intermediate
    if hasattr(X, "iloc"):  # Only pandas has sparse columns, or one array behind all of them.
        dtypes = set(X.dtypes)
        if all(dtype.kind in "biufc" for dtype in dtypes):
            if any(map(_is_zero_filled_sparse, dtypes)) and _is_mostly_zeros(X):
                return _convert_to_csr(X, name)
            if all(isinstance(dtype, np.dtype) for dtype in dtypes) and (is_small or _is_view(X)):
                return to_numeric_array(X.to_numpy(), name)
    elif len(names := get_frame_columns(X) or []) < X.shape[1]:
        X = select_frame_columns(X, names)
    slices = _FrameSlices(X, name)
    return slices[:] if is_small else slices


def to_numeric_array(values: Any, name: str) -> Any:
    """A NumPy array of numbers, from one that may hold them as objects."""
    values = HOST.asarray(values)
    if values.dtype.kind in "biufc":
        return values
    if values.dtype != object:
        raise make_non_numeric_error(name, f"its dtype is {values.dtype}")
    other_types = [kind for kind in set(map(type, values.flat)) if not issubclass(kind, Number)]
    if any(issubclass(kind, str | bytes) for kind in other_types):  # NumPy would parse "02134".
        text = next(x for x in values.flat if isinstance(x, str | bytes))
        raise make_non_numeric_error(name, f"it holds the string {text[:40]!r}")
    if other_types and (pandas := sys.modules.get("pandas")):  # It has its own missing value.
        values = np.where(pandas.isna(values), np.nan, values)
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise make_non_numeric_error(name, str(error), type(error)) from None


class _FrameSlices:
    """A frame as a store, so that a large one is converted a few rows at a time."""

    chunks = (_SLICE_ROWS, 1)

    def __init__(self, X: Any, name: str) -> None:
        import narwhals  # It is slow to import, and most calls never see a frame.

        self._name = name
        self._columns = get_frame_columns(X)
        if hasattr(X, "iloc"):  # pandas allows repeated names, and narwhals does not.
            X = X.copy(deep=False)
            X.columns = range(X.shape[1])
        frame: Any = narwhals.from_native(X, eager_only=True, pass_through=True)
        self._frame = narwhals.from_arrow(X, backend="pyarrow") if frame is X else frame
        self.shape = self._frame.shape
        kinds = dict(enumerate(self._frame.schema.values()))
        self._non_numeric_indices = [
            j for j, kind in kinds.items() if not (kind.is_numeric() or kind == narwhals.Boolean)
        ]
        # Polars would give a date as a count of days.
        if any(kinds[j].is_temporal() for j in self._non_numeric_indices):
            raise self._make_error()
        dtype = self._read_numeric(slice(0, 1)).dtype
        self.dtype = dtype if dtype.kind == "c" else HOST.get_working_dtype(dtype)

    def __getitem__(self, index: Any) -> Any:
        return self._read_numeric(index).astype(self.dtype, copy=False)

    def _read_numeric(self, index: Any) -> Any:
        try:
            return to_numeric_array(self._frame[index].to_numpy(), self._name)
        except (TypeError, ValueError) as error:
            raise self._make_error() from error

    def _make_error(self) -> Exception:
        columns_text = format_columns(self._non_numeric_indices, self._columns)
        return make_non_numeric_error(self._name, f"see the column(s) {columns_text}")


def _is_view(X: Any) -> bool:
    """Whether a pandas frame is one array, which `to_numpy` then does not copy."""
    head = X.iloc[:1]
    return bool(np.may_share_memory(head.to_numpy(), head.iloc[:, 0].to_numpy()))


def _is_mostly_zeros(X: Any) -> bool:
    """Whether a pandas frame takes less memory as a sparse matrix, conversion included."""
    stored = sum(
        column.array.npoints if _is_zero_filled_sparse(column.dtype) else len(column)
        for _, column in X.items()
    )
    return bool(4 * stored < math.prod(X.shape))


def _is_zero_filled_sparse(dtype: Any) -> bool:
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, Real | np.bool_) and bool(fill == 0)


def _convert_to_csr(X: Any, name: str) -> Any:
    """A pandas frame with sparse columns as a CSR matrix. Its other columns join them."""
    from scipy.sparse import csc_array

    rows, values = [], []
    for _, column in X.items():
        if _is_zero_filled_sparse(column.dtype):
            rows.append(column.array.sp_index.indices)
            values.append(to_numeric_array(column.array.sp_values, name))
        else:
            dense = to_numeric_array(np.asarray(column), name)
            rows.append(np.flatnonzero(dense))
            values.append(dense[rows[-1]])
    starts = np.cumsum([0, *map(len, rows)])
    return csc_array((np.concatenate(values), np.concatenate(rows), starts), X.shape).tocsr()
