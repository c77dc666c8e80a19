"""Making device arrays from host data, from another device and from another library."""

import numpy as np

from cupy import counters
from cupy._array import allocate, arrays_in, contents, launch, ndarray, operand
from cupy.cuda.runtime import current


@np.errstate(all="ignore")
def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    order = order or "K"
    if isinstance(obj, ndarray):
        return _from_device(obj, dtype, copy, order)
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if isinstance(obj, list | tuple) and next(arrays_in(obj), None) is not None:
        stacked = allocate(np.array(operand(obj), dtype, order=order, ndmin=ndmin))
        launch("array", obj, stacked)
        return stacked
    values = np.array(obj, dtype, order=order, ndmin=ndmin)
    uploaded = allocate(values.astype(values.dtype.newbyteorder("="), copy=False))
    counters.record("asarray", uploaded=uploaded.nbytes)
    return uploaded


def _from_device(source, dtype, copy, order):
    values = np.asarray(source._values, dtype, order)
    if not copy and values is source._values and source._allocation.device == current.device:
        return source
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    copied = allocate(np.array(contents(source), dtype, order=order))
    source._allocation.used = source._allocation.timeline.now + 1
    launch("copy", source, copied)
    return copied


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order)


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type (expected ndarray, got {type(a)})")
    if a.flags.c_contiguous and (dtype is None or a.dtype == dtype):
        contiguous = a
    else:
        contiguous = a.astype(dtype or a.dtype, order="C")
    return contiguous if a.ndim else contiguous[None]


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array, *, device=None, copy=None):
    """Shares memory. A Torch tensor on the CPU stands in for one on the current device."""
    if isinstance(array, ndarray):
        return array[...]
    if isinstance(array, np.ndarray):
        raise BufferError("CPU arrays cannot be directly imported to CuPy.")
    return allocate(np.from_dlpack(array, copy=copy))
