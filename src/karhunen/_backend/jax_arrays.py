"""JAX arrays, which cannot be written to. Another library computes on their memory, by DLPack."""

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import array_api_compat as compat
import numpy as np

from karhunen._backend.tracing import disable_torch_tracing


def is_jax(x: Any) -> bool:
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array)


def from_jax(x: Any) -> Any:
    """A view of x in NumPy, or on a GPU in CuPy or else Torch."""
    jax = sys.modules["jax"]
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            "A traced JAX value has no data to read. Call karhunen outside jax.jit, jax.grad and "
            "jax.vmap, and use a model's fitted arrays, such as components_, inside them."
        )
    device, *others = x.devices()
    if others or device.platform not in ("cpu", "gpu"):
        raise TypeError(
            f"A JAX array must be on one CPU or GPU, and this is on {x.devices()}. "
            "Move it with jax.device_put, or pass np.asarray of it."
        )
    if x.dtype.kind == "V" or x.dtype.name.startswith("float8"):  # Types that NumPy lacks.
        with jax.ensure_compile_time_eval():
            x = x.astype(np.float32)
    if device.platform == "cpu":
        return np.from_dlpack(x)
    for library in ("cupy", "torch"):
        if importlib.util.find_spec(library):
            return importlib.import_module(library).from_dlpack(x)
    raise ImportError(
        "A JAX array on a GPU is computed on by CuPy or Torch, and neither is installed. "
        "Install karhunen with its 'cuda12', 'cuda13' or 'torch' extra."
    )


def to_jax(result: Any) -> Any:
    """The result with its arrays as JAX's, on the same device. They may be in a tuple or record."""
    jax = importlib.import_module("jax")
    with jax.ensure_compile_time_eval():  # Inside `jax.jit`, a model would otherwise keep a tracer.
        if isinstance(result, np.ndarray):
            is_numeric = result.dtype.kind in "biuf"
            return jax.device_put(result, jax.devices("cpu")[0]) if is_numeric else result
        if compat.is_cupy_array(result) or compat.is_torch_array(result):
            xp = compat.array_namespace(result)
            compact = xp.reshape(xp.reshape(result, (-1,)), result.shape)  # JAX takes no strides.
            return jax.numpy.from_dlpack(xp.asarray(compact, copy=True))
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(to_jax, result))
    if hasattr(result, "__dataclass_fields__") and hasattr(result, "__getitem__"):  # It unpacks.
        fields = {name: to_jax(value) for name, value in vars(result).items()}
        return dataclasses.replace(result, **fields)
    return result


def preserve_jax_type[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make a function return JAX arrays if it is given one."""

    @disable_torch_tracing
    @wraps(function)
    def call_and_convert(*arguments: P.args, **options: P.kwargs) -> T:
        result = function(*arguments, **options)
        return to_jax(result) if any(map(is_jax, (*arguments, *options.values()))) else result

    return call_and_convert
