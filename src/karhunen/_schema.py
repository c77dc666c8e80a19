"""How a class declares its state: named arrays and scalars, their shapes, and where each lives.

`save`, `load`, pickling and `.to()` all follow these declarations. The names in a declaration are
the file format, and `attribute` ties each to the code, so the code can be renamed freely.

A shape is a string of sizes, such as "k d". A letter must mean the same number throughout one
object, "_" is any size, and "..." any leading axes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Field:
    attribute: str | None = None
    """The attribute that holds it, if that is not its name in the file."""

    optional: bool = False
    """Whether it may be None."""

    conditional: bool = False
    """Whether the attribute may be missing altogether."""


@dataclass(frozen=True)
class DeviceArray(Field):
    """An array on the model's backend. `dtype` is "float64", or "float" for that of the data."""

    shape: str
    dtype: str = "float"


@dataclass(frozen=True)
class DeviceArrayOrFloat(DeviceArray):
    """The same, or a Python float where scikit-learn gives one."""


@dataclass(frozen=True)
class HostArray(Field):
    """A NumPy array on every backend. `dtype` is "float64", "integer" or "text"."""

    shape: str
    dtype: str = "float64"


@dataclass(frozen=True)
class HostSparse(Field):
    """A SciPy CSR array on every backend."""

    shape: str


@dataclass(frozen=True)
class DataRows(Field):
    """A `RowSource`: dense on the backend, or CSR on the host, with the dtype it is read in."""

    shape: str


@dataclass(frozen=True)
class Scalar(Field):
    """A bool, int, float or str. An int that is one of the object's sizes names it in `size`."""

    kind: type
    size: str | None = None


@dataclass(frozen=True)
class HostCollection(Field):
    """A list, tuple or dict of numbers, text and other values that stay on the host."""

    kind: type


@dataclass(frozen=True)
class FloatDType(Field):
    """float32 or float64, in the backend's own terms."""


@dataclass(frozen=True)
class Function(Field):
    """The user's code. It moves with a model, and cannot be saved."""


@dataclass(frozen=True)
class NestedObject(Field):
    """Another declared object, of class `base`. `sizes` maps its letters to the owner's."""

    base: type
    sizes: Mapping[str, str] = field(default_factory=dict)


CLASS_REGISTRY: dict[str, type] = {}
"""Each class that a file may name. Importing an estimator registers it and all its parts."""


def register_schema[C: type](saved_as: str | None = None, /, **fields: Field) -> Callable[[C], C]:
    """Declare the fields that a class adds to those of its bases.

    `saved_as` is its name in a file, and None for a class that only serves as a base.
    """

    def register_class(cls: Any) -> Any:
        cls._own_fields = fields
        cls._saved_as = saved_as
        if saved_as is not None:
            CLASS_REGISTRY[saved_as] = cls
        return cls

    return register_class


def get_fields(cls: type) -> dict[str, Field]:
    """All the declared fields of a class, by their names in a file."""
    fields: dict[str, Field] = {}
    for base in reversed(cls.__mro__):
        fields |= vars(base).get("_own_fields", {})
    return fields


def get_saved_name(cls: type) -> str | None:
    """The name that the class itself was declared with. A user's subclass has none."""
    name: str | None = vars(cls).get("_saved_as")
    return name
