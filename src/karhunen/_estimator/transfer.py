"""Moving a fitted model, or a result, to another backend, as its declared fields say."""

import copy
import dataclasses
from typing import Any

from karhunen._backend import Array, Backend, asarray
from karhunen._data.inputs import move_rows
from karhunen._schema import (
    DataRows,
    DeviceArray,
    Field,
    FloatDType,
    HostCollection,
    NestedObject,
    get_fields,
)


def move_to_backend[T](model: T, target: Backend) -> T:
    """A copy whose device arrays are on `target`. Those that are there already are shared."""
    arrays: dict[int, Array] = {}

    def move_array(x: Array) -> Array:
        if id(x) not in arrays:  # An array that two fields share is moved once.
            arrays[id(x)] = asarray(x, target)
        return arrays[id(x)]

    def move_field(declared: Field, x: Any) -> Any:
        match declared:
            case _ if x is None or isinstance(x, float):
                return x
            case DeviceArray():
                return move_array(x)
            case DataRows():
                return move_rows(x, target, move_array)
            case FloatDType():
                return target.resolve_float_dtype(x)
            case NestedObject():
                return move_object(x)
            case HostCollection():
                return copy.copy(x)
        return x

    def move_object(owner: Any) -> Any:
        if hasattr(owner, "_resolve_lazy_attributes"):
            owner._resolve_lazy_attributes()
        changes = {}
        for name, declared in get_fields(type(owner)).items():
            attribute = declared.attribute or name
            if attribute in vars(owner):
                changes[attribute] = move_field(declared, getattr(owner, attribute))
        changes |= {name: target for name in ("backend", "_backend") if name in vars(owner)}
        if dataclasses.is_dataclass(owner) and not isinstance(owner, type):
            return dataclasses.replace(owner, **changes)
        result = make_shallow_copy(owner)
        vars(result).update(changes)
        vars(result).pop("_shows_jax", None)
        return result

    result: T = move_object(model)
    return result


def make_shallow_copy(model: Any) -> Any:
    """Copy without `copy.copy`, whose use of pickling moves a GPU model to the host and back."""
    other = object.__new__(type(model))
    vars(other).update(vars(model))
    return other
