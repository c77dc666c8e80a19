"""A declared object as a record: its class, its parameters, and its state by declared names.

An estimator is {"class", "parameters", "fitted", "state"}. A result, or a part of a model, is a
dataclass whose fields are all declared, and is {"class", "state"}.

On reading, each value is checked against the type, dtype and shape that its field declares.
"""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from karhunen._backend import HOST
from karhunen._data.source import RowSource
from karhunen._schema import (
    CLASS_REGISTRY,
    DataRows,
    DeviceArray,
    DeviceArrayOrFloat,
    Field,
    FloatDType,
    Function,
    HostArray,
    HostCollection,
    HostSparse,
    NestedObject,
    Scalar,
    get_fields,
    get_saved_name,
)
from karhunen._storage.values import ValueWriter, read_value

_DTYPES = {
    "float": ("float32", "float64"),
    "float64": ("float64",),
    "integer": ("int32", "int64"),
    "text": ("object",),
}

MALFORMED_DATA_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""What code raises when it is given JSON or arrays of another form than it expects."""


type Sizes = defaultdict[str, list[tuple[int, str]]]
"""For each letter in an object's shapes, the sizes read so far and the paths of their fields."""


def write_record(owner: Any, writer: ValueWriter, path: str = "state") -> dict[str, Any]:
    """The record of an object on the host. Its arrays go to `writer`, named from `path`."""
    cls = type(owner)
    record: dict[str, Any] = {"class": get_saved_name(cls)}
    if not dataclasses.is_dataclass(cls):
        names = inspect.signature(cls).parameters
        record["parameters"] = writer.write_attributes(owner, names, "parameters")
        record["fitted"] = "_backend" in vars(owner)
    record["state"] = state = {}
    for name, declared in get_fields(cls).items():
        attribute = declared.attribute or name
        if attribute not in vars(owner):
            continue
        value = getattr(owner, attribute)
        if isinstance(declared, Function):
            raise ValueError(
                "This model was fitted with a function, and a saved file holds no code. "
                "Fit it with a named kernel or metric, or keep it with pickle."
            )
        if isinstance(declared, NestedObject) and value is not None:
            state[name] = write_record(value, writer, f"{path}.{name}")
        else:
            state[name] = writer.write_value(value, f"{path}.{name}")
    return record


class RecordReader:
    """Makes objects on the host. A record that differs from the declarations is a ValueError."""

    def __init__(self, get_array: Callable[[str], NDArray[Any]]) -> None:
        self._get_array = get_array

    def read_record(self, cls: type, record: dict[str, Any]) -> Any:
        """An estimator or a result."""
        if dataclasses.is_dataclass(cls):
            return self._read_dataclass(cls, record, defaultdict(list), "state")
        estimator = cls(**self._read_parameters(cls, record))
        is_fitted = _get_entry(record, "fitted", bool, "fitted")
        attributes = self._read_attributes(cls, record, defaultdict(list), "state", is_fitted)
        vars(estimator).update(attributes)
        if is_fitted:
            estimator._backend = HOST
        return estimator

    def _read_parameters(self, cls: type, record: dict[str, Any]) -> dict[str, Any]:
        saved = _get_entry(record, "parameters", dict, "parameters")
        names = inspect.signature(cls).parameters
        if unknown := sorted(saved.keys() - names.keys()):
            raise ValueError(f"parameters.{unknown[0]} is not a parameter of {cls.__name__}")
        parameters = {}
        for name in names:
            value = _get_entry(saved, name, object, f"parameters.{name}")
            with _wrap_field_errors(f"parameters.{name}"):
                parameters[name] = read_value(value, self._get_array)
        return parameters

    def _read_attributes(
        self, cls: type, record: dict[str, Any], sizes: Sizes, path: str, is_fitted: bool = True
    ) -> dict[str, Any]:
        state = _get_entry(record, "state", dict, path)
        attributes = {}
        for name, declared in get_fields(cls).items():
            field_path = f"{path}.{name}"
            if name not in state and (declared.conditional or not is_fitted):
                continue
            if not (is_fitted or declared.conditional):
                raise ValueError(f"{field_path} is in a model that is not fitted")
            saved = _get_entry(state, name, object, field_path)
            if saved is None and declared.optional:
                value = None
            elif isinstance(declared, NestedObject):
                value = self._read_nested(declared, saved, sizes, field_path)
            else:
                with _wrap_field_errors(field_path):
                    value = read_value(saved, self._get_array)
                    _check_field(declared, value, sizes, field_path)
            attributes[declared.attribute or name] = value
        return attributes

    def _read_nested(self, declared: NestedObject, record: Any, sizes: Sizes, path: str) -> Any:
        name = _get_entry(record, "class", str, f"{path}.class")
        cls = CLASS_REGISTRY.get(name)
        if cls is None or not issubclass(cls, declared.base):
            raise ValueError(f"{path} cannot be of the class {name!r}")
        # Share the lists of the mapped letters, so that a size constrains the owner too.
        shared = {letter: sizes[owner_letter] for letter, owner_letter in declared.sizes.items()}
        return self._read_dataclass(cls, record, defaultdict(list, shared), path)

    def _read_dataclass(self, cls: type, record: dict[str, Any], sizes: Sizes, path: str) -> Any:
        attributes = self._read_attributes(cls, record, sizes, path)
        if "backend" in inspect.signature(cls).parameters:
            attributes["backend"] = HOST
        return cls(**attributes)


def _get_entry(mapping: Any, key: str, kind: type, path: str) -> Any:
    if not isinstance(mapping, dict) or key not in mapping:
        raise ValueError(f"{path} is missing")
    if not isinstance(mapping[key], kind):
        raise ValueError(f"{path} must be a {kind.__name__}")
    return mapping[key]


@contextmanager
def _wrap_field_errors(path: str) -> Iterator[None]:
    """Put the field's name on any error from reading it."""
    try:
        yield
    except MALFORMED_DATA_ERRORS as error:
        raise ValueError(f"{path}: {error}") from error


def _check_size(sizes: Sizes, letter: str, size: int, path: str) -> None:
    sizes[letter].append((size, path))
    first_size, first_path = sizes[letter][0]
    if size != first_size:
        raise ValueError(f"its size {letter} is {size}, and {first_size} in {first_path}")


def _check_field(declared: Field, value: Any, sizes: Sizes, path: str) -> None:
    """Raise ValueError unless the value, on the host, fits the field at `path` and the sizes."""
    match declared:
        case DeviceArrayOrFloat() if isinstance(value, float):
            pass
        case DeviceArray() | HostArray():
            _require_type(isinstance(value, np.ndarray), "an array", value)
            _check_dtype(declared.dtype, value)
            _check_shape(declared.shape, value.shape, sizes, path)
        case HostSparse():
            _require_type(isinstance(value, sparse.csr_array), "a sparse matrix", value)
            _check_dtype("float", value)
            _check_shape(declared.shape, value.shape, sizes, path)
        case DataRows():
            _require_type(isinstance(value, RowSource), "rows of data", value)
            _check_shape(declared.shape, value.shape, sizes, path)
        case Scalar():
            kinds = (float, int) if declared.kind is float else (declared.kind,)
            _require_type(type(value) in kinds, f"of type {declared.kind.__name__}", value)
            if declared.size is not None:
                _check_size(sizes, declared.size, value, path)
        case HostCollection():
            _require_type(isinstance(value, declared.kind), f"a {declared.kind.__name__}", value)
        case FloatDType():
            _require_type(value is np.float32 or value is np.float64, "a dtype", value)
        case _:
            raise ValueError("a file cannot hold it")


def _require_type(is_valid: bool, expected: str, value: Any) -> None:
    if not is_valid:
        raise ValueError(f"it must be {expected}, and has the type {type(value).__name__}")


def _check_dtype(declared: str, array: Any) -> None:
    if declared == "text" and not all(isinstance(item, str) for item in array.flat):
        raise ValueError("it must hold text only")
    if array.dtype.name not in _DTYPES[declared]:
        raise ValueError(f"its dtype must be {' or '.join(_DTYPES[declared])}, not {array.dtype}")


def _check_shape(declared: str, shape: tuple[int, ...], sizes: Sizes, path: str) -> None:
    letters = declared.split()
    if letters[0] == "...":
        letters = ["_"] * (len(shape) - len(letters) + 1) + letters[1:]
    if len(letters) != len(shape):
        raise ValueError(f"its shape must be ({', '.join(declared.split())}), not {shape}")
    for letter, size in zip(letters, shape, strict=True):
        if letter != "_":
            _check_size(sizes, letter, size, path)
