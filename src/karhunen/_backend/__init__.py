"""The only code that asks which library an array is from."""

from karhunen._backend.base import Array, Backend, DType, Floats, RandomSampler
from karhunen._backend.jax_arrays import is_jax, preserve_jax_type, to_jax
from karhunen._backend.lookup import (
    HOST,
    DevicePickleMixin,
    asarray,
    get_backend,
    get_backend_by_name,
    is_array,
    is_dask,
    reduce_with_devices,
    resolve_backend,
    to_native_array,
)
from karhunen._backend.profile import DeviceProfile
from karhunen._backend.tracing import disable_torch_tracing

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "DType",
    "DevicePickleMixin",
    "DeviceProfile",
    "Floats",
    "RandomSampler",
    "asarray",
    "disable_torch_tracing",
    "get_backend",
    "get_backend_by_name",
    "is_array",
    "is_dask",
    "is_jax",
    "preserve_jax_type",
    "reduce_with_devices",
    "resolve_backend",
    "to_jax",
    "to_native_array",
]
