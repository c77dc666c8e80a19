"""Backend lookup by array or by name, and pickling that restores each array's device.

Torch and CuPy are imported only on demand.
"""

import copy
import dataclasses
import importlib.util
import re
from collections.abc import Iterable
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from karhunen._backend.base import Array, Backend
from karhunen._backend.jax_arrays import from_jax, is_jax
from karhunen._backend.numpy_backend import NumPyBackend

HOST = NumPyBackend()

_BACKEND_NAME_PATTERN = re.compile(r"numpy|torch(:cpu|:cuda(:\d+)?)?|cupy(:\d+)?")
_EXTRAS = {"torch": "'torch'", "cupy": "'cuda12' or 'cuda13'"}


def get_backend_by_name(name: str | Backend) -> Backend:
    """The backend called "numpy", "torch", "torch:cuda", "torch:cuda:1", "cupy" or "cupy:1"."""
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str) or not _BACKEND_NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"backend={name!r} must be 'numpy', 'torch', 'torch:cuda', 'torch:cuda:N', "
            "'cupy' or 'cupy:N'."
        )
    library, _, device = name.partition(":")
    if library == "numpy":
        return HOST
    if importlib.util.find_spec(library) is None:
        raise ImportError(
            f"backend={name!r} needs {library}, which is not installed. "
            f"Install karhunen with its {_EXTRAS[library]} extra."
        )
    if library == "torch":
        return _get_torch_backend(device or "cpu")
    return _get_cupy_backend(int(device) if device else None)


def resolve_backend(name: str | Backend | None, x: Any) -> Backend:
    """The backend that the user named, or by default the one that holds x."""
    return get_backend(x) if name is None else get_backend_by_name(name)


def is_array(x: Any) -> bool:
    """Whether x is an array of some library of the Array API."""
    return isinstance(x, np.ndarray) or bool(compat.is_array_api_obj(x))


def is_dask(x: Any) -> bool:
    """Whether x is a Dask collection. An xarray has Dask's methods even when it has no chunks."""
    return hasattr(type(x), "__dask_graph__") and getattr(x, "chunks", ()) is not None


def get_backend(x: Any) -> Backend:
    """The backend that holds x. Lists, data frames and sparse matrices are on the host."""
    if is_dask(x):
        raise TypeError(
            "A Dask collection was passed where the work cannot be distributed. "
            "If it fits on one machine, call its compute() first."
        )
    if isinstance(x, np.ndarray) or not compat.is_array_api_obj(x) or compat.is_numpy_array(x):
        return HOST
    if compat.is_torch_array(x):
        return _get_torch_backend(x.device)
    if compat.is_cupy_array(x):
        return _get_cupy_backend(x.device.id)
    if is_jax(x):
        return get_backend(from_jax(x))
    if compat.is_lazy_array(x) or not compat.is_writeable_array(x):
        raise TypeError(
            f"{type(x).__module__.partition('.')[0]} arrays are not supported. "
            "Convert the data to NumPy, Torch or CuPy."
        )
    return Backend(compat.array_namespace(x).__name__, compat.device(x))


def to_native_array(x: Any) -> Array:
    """x as a plain array of its own library, sharing its memory where possible.

    Masked entries become NaN, so that they are missing values and never their fill value.
    """
    if is_jax(x):
        x = from_jax(x)
    backend = get_backend(x)
    if backend is not HOST or type(x) is np.ndarray or np.isscalar(x):
        return backend.asarray(x)
    # Unlike `np.asarray`, this keeps the masks of a list of masked rows and of a netCDF variable.
    masked = np.ma.asarray(np.asanyarray(x) if hasattr(x, "__array__") else x)
    if masked.dtype.names or not np.ma.is_masked(masked):
        return np.asarray(masked)
    missing = np.array(np.nan, HOST.get_working_dtype(masked.dtype))
    return np.where(masked.mask, missing, masked.data)


def asarray(X: Any, backend: str | Backend) -> Array:
    """Return X as an array on `backend`, with the same dtype.

    Parameters
    ----------
    X : array-like
        A NumPy, Torch, CuPy or JAX array, or anything that NumPy can convert. Masked entries
        become NaN.
    backend : str
        "numpy", "torch", "torch:cuda", "torch:cuda:1", "cupy" or "cupy:1".

    Returns
    -------
    array
        The values of X on `backend`. An array that is already there is not copied.

    Raises
    ------
    ValueError
        If `backend` is not a backend's name, or its device does not exist.
    ImportError
        If the library of `backend` is not installed.
    TypeError
        If X is a Dask collection, or another lazy array.

    Examples
    --------
    >>> import karhunen
    >>> karhunen.asarray([[1.0, 2.0]], "numpy")
    array([[1., 2.]])
    """
    X = to_native_array(X)
    source, target = get_backend(X), get_backend_by_name(backend)
    if source.namespace == target.namespace:
        return target.asarray(X)
    if source.is_gpu and target.is_gpu:
        with source.enter_device():  # Torch aborts the process if it is given negative strides.
            shared = target.xp.from_dlpack(source.make_contiguous(X))
        return target.asarray(shared)
    X = source.to_host(X)
    return target.asarray(X.astype(X.dtype.newbyteorder("="), copy=False))


def _get_torch_backend(device: Any) -> Backend:
    from karhunen._backend.torch_backend import TorchBackend

    return TorchBackend.from_device(device)


def _get_cupy_backend(index: int | None) -> Backend:
    from karhunen._backend.cupy_backend import CuPyBackend

    return CuPyBackend.from_device(index)


class DevicePickleMixin:
    """A base for dataclasses of arrays. CuPy alone would unpickle them onto the current device."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_devices(type(self), self._get_field_values())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy on the device. The default would use `__reduce__`, and go through the host."""
        return type(self)(*(copy.deepcopy(value, memo) for value in self._get_field_values()))

    def _get_field_values(self) -> list[Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return [getattr(self, field.name) for field in fields]


def reduce_with_devices(cls: type, values: Iterable[Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for `cls(*values)`, so that each array keeps its device."""
    return _rebuild_on_devices, (cls, [_to_picklable(value) for value in values])


def _to_picklable(value: Any) -> tuple[Any, Backend | None]:
    backend = get_backend(value)
    return (backend.to_host(value), backend) if backend.is_gpu else (value, None)


def _rebuild_on_devices(cls: type, parts: list[tuple[Any, Backend | None]]) -> Any:
    return cls(*(value if backend is None else asarray(value, backend) for value, backend in parts))
