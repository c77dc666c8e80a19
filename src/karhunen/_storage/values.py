"""Values as JSON and named arrays: an estimator's parameters, and the leaves of its state.

None, booleans, finite numbers, text and lists stand for themselves. Anything else is
{kind: content}. Reading makes no class but those listed here.
"""

import importlib
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from karhunen._backend import HOST, asarray
from karhunen._data.inputs import get_stored_data, make_source
from karhunen._data.source import RowSource
from karhunen._data.sparse import validate_sparse_indices

_SPLITTERS = ("KFold", "LeaveOneOut", "PredefinedSplit", "ShuffleSplit", "TimeSeriesSplit")
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_CSR_ARRAYS = ("data", "indices", "indptr")


class ValueWriter:
    """Turns values into JSON, and collects their arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def write_value(self, x: Any, path: str) -> Any:
        """`path` says where x is, as "parameters.alphas" does. It names the arrays in x."""
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": str(x)}
        if x is None or isinstance(x, bool | int | float | str):
            return x
        if isinstance(x, list | range):
            return [self.write_value(item, f"{path}.{index}") for index, item in enumerate(x)]
        kind, content = self._encode_tagged(x, path)
        return {kind: content}

    def write_attributes(self, owner: Any, names: Iterable[str], path: str) -> dict[str, Any]:
        return {name: self.write_value(getattr(owner, name), f"{path}.{name}") for name in names}

    def _encode_tagged(self, x: Any, path: str) -> tuple[str, Any]:
        name = type(x).__name__
        if isinstance(x, tuple):
            return "tuple", self.write_value(list(x), path)
        if isinstance(x, dict) and all(isinstance(key, str) for key in x):
            # Its arrays are named by position, because a key can be any text.
            return "dict", dict(zip(x, self.write_value(list(x.values()), path), strict=True))
        if isinstance(x, RowSource):
            values = self.write_value(get_stored_data(x), path)
            return "rows", {"values": values, "dtype": np.dtype(x.dtype).name}
        if x is np.float32 or x is np.float64 or isinstance(x, np.dtype):
            return "dtype", np.dtype(x).name
        if isinstance(x, sparse.sparray | sparse.spmatrix):
            return "csr", self._encode_csr(x, path)
        if isinstance(x, np.random.Generator):
            return "generator", self.write_value(x.bit_generator.state, path)
        if isinstance(x, np.random.RandomState):
            return "random_state", self.write_value(x.get_state(legacy=False), path)
        if name in _SPLITTERS and type(x) is _get_splitter_class(name):
            parameters = self.write_attributes(x, inspect.signature(type(x)).parameters, path)
            return "splitter", {"class": name, "parameters": parameters}
        if hasattr(x, "shape"):
            return self._encode_array(asarray(x, HOST), path)
        owner = path.split(".")[1]
        if callable(x):
            raise ValueError(
                f"{owner} is a function, and a saved file holds no code. Use a named {owner} or "
                f"{owner}='precomputed', or keep this model with pickle."
            )
        raise ValueError(
            f"{owner} holds a {name}, which cannot be saved. If it is a parameter that only the "
            f"fit needed, clear it with set_params({owner}=None)."
        )

    def _encode_csr(self, matrix: Any, path: str) -> dict[str, Any]:
        arrays = self.write_attributes(matrix.tocsr(), _CSR_ARRAYS, path)
        return arrays | {"shape": self.write_value(list(matrix.shape), path)}

    def _encode_array(self, x: NDArray[Any], path: str) -> tuple[str, Any]:
        if x.dtype == object:
            return "objects", self.write_value(x.tolist(), path)
        memory = (x.ctypes.data, x.shape, x.strides, x.dtype)  # Equal for views of one array.
        name = self._names.setdefault(memory, path)
        self.arrays.setdefault(name, x)
        return "array", name


def read_value(x: Any, get_array: Callable[[str], NDArray[Any]]) -> Any:
    """Invert `ValueWriter.write_value`, on the host. `get_array` returns an array by name."""

    def read_nested(inner: Any) -> Any:
        return read_value(inner, get_array)

    if isinstance(x, list):
        return [read_nested(item) for item in x]
    if not isinstance(x, dict):
        return x
    match list(x.items()):
        case [("float", "nan" | "inf" | "-inf" as text)]:
            return float(text)
        case [("tuple", list(items))]:
            return tuple(read_nested(items))
        case [("dict", dict(items))]:
            return {key: read_nested(item) for key, item in items.items()}
        case [("array", str(name))]:
            return get_array(name)
        case [("objects", list(items))]:
            return np.array(read_nested(items), dtype=object)
        case [("dtype", str(name))]:
            return HOST.resolve_float_dtype(name)
        case [("rows", {"values": values, "dtype": str(name)})]:
            return _decode_rows(read_nested(values), name)
        case [("csr", {"data": data, "indices": indices, "indptr": indptr, "shape": [n, d]})]:
            return _decode_csr(read_nested(data), read_nested(indices), read_nested(indptr), (n, d))
        case [("generator", state)]:
            return np.random.Generator(_restore_bit_generator(read_nested(state)))
        case [("random_state", state)]:
            legacy = np.random.RandomState(_restore_bit_generator(read_nested(state)))
            legacy.set_state(read_nested(state))
            return legacy
        case [("splitter", {"class": name, "parameters": parameters})] if name in _SPLITTERS:
            return _get_splitter_class(name)(**read_nested({"dict": parameters}))
    raise ValueError(f"{str(x)[:80]} is no known kind of value")


def _get_splitter_class(name: str) -> Any:
    return getattr(importlib.import_module("sklearn.model_selection"), name)


def _restore_bit_generator(state: dict[str, Any]) -> Any:
    if (name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise ValueError(f"{name!r} is not one of NumPy's bit generators")
    bits = getattr(np.random, name)()
    bits.state = state
    return bits


def _decode_rows(values: Any, dtype: str) -> RowSource:
    is_matrix = isinstance(values, np.ndarray | sparse.csr_array) and values.ndim == 2
    if not (is_matrix and values.dtype.kind in "biuf"):
        raise ValueError("the rows are not a matrix of real numbers")
    return make_source(values, HOST, HOST.resolve_float_dtype(dtype))


def _decode_csr(data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    if not all(isinstance(x, np.ndarray) and x.dtype.kind == "i" for x in (indices, indptr)):
        raise ValueError("a sparse matrix's indices are not integers")
    matrix = sparse.csr_array((data, indices, indptr), shape=shape)
    validate_sparse_indices(matrix)
    return matrix
