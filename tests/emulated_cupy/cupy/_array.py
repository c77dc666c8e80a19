"""The device array: NumPy values that can be reached only as CuPy allows."""

import functools
from types import SimpleNamespace

import numpy as np

import cupy
from cupy import counters
from cupy.cuda import stream as streams
from cupy.cuda.cublas import DevicePointer
from cupy.cuda.device import Device
from cupy.cuda.runtime import current

_DTYPE_CODES = frozenset("?bhilqBHILQefdFD")


class Allocation:
    """The device memory that an array and its views share."""

    __slots__ = ("__weakref__", "arriving", "device", "timeline", "used")

    def __init__(self, nbytes):
        self.device = current.device
        self.arriving = ()
        self.timeline = streams.TIMELINES[self.device]
        self.timeline.now += 1
        self.used = self.timeline.now
        if current.pool is not None:
            current.pool.track(self, nbytes)


def view(values, allocation):
    array = object.__new__(ndarray)
    array._values = values
    array._allocation = allocation
    return array


def allocate(values):
    """A new array on the current device, which takes over the NumPy array `values`."""
    if values.dtype.char not in _DTYPE_CODES:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    return view(values, Allocation(values.nbytes))


def result(values):
    """The output of a kernel, which CuPy lays out in C order. A scalar is a 0-d array."""
    if isinstance(values, tuple | list):
        return tuple(map(result, values))
    return allocate(np.asarray(values, order="C"))


def contents(array):
    """The values of an array on any device, for a copy."""
    if array._allocation.arriving:
        streams.check_arrived(array._allocation, array._values)
    return array._values


def operand(x):
    """What NumPy is given for an argument of a kernel."""
    if isinstance(x, ndarray):
        allocation = x._allocation
        if allocation.device != current.device:
            raise ValueError(
                f"The device where the array resides ({allocation.device}) is different from "
                f"the current device ({current.device})."
            )
        allocation.used = allocation.timeline.now + 1
        return contents(x) if allocation.arriving else x._values
    if isinstance(x, np.ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    if isinstance(x, tuple):
        return tuple(map(operand, x))
    if isinstance(x, list):
        return list(map(operand, x))
    return x


def arrays_in(nested):
    for x in nested:
        if isinstance(x, ndarray):
            yield x
        elif isinstance(x, tuple | list):
            yield from arrays_in(x)


def launch(operation, *touched, launches=1, syncs=0, **amounts):
    """Account for a kernel that reads or writes each array in `touched` once."""
    if current.stream is not None and current.stream.is_non_blocking:
        raise NotImplementedError("The emulation runs kernels on the default stream only.")
    timeline = streams.TIMELINES[current.device]
    timeline.last_launch = timeline.now = timeline.now + 1
    if syncs:
        streams.drain(current.device)
    if counters.watchers:
        traffic = sum(counters.stored_bytes(x._values) for x in arrays_in(touched))
        counters.record(operation, launches=launches, syncs=syncs, traffic=traffic, **amounts)


def _split_index(key):
    """The key for NumPy, the index arrays in it, and the syncs that masks cost."""
    parts = []
    indices = []
    has_ellipsis = False
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, list | np.ndarray):
            part = cupy.asarray(part)
        if isinstance(part, ndarray):
            indices.append(part)
            part = operand(part)
        has_ellipsis |= part is ...
        parts.append(part)
    if not has_ellipsis:
        parts.append(...)  # NumPy then gives a 0-d view in place of a scalar.
    return tuple(parts), indices, sum(index.dtype.kind == "b" for index in indices)


def _attribute(name):
    return property(lambda self: getattr(self._values, name))


def _view_attribute(name):
    return property(lambda self: view(getattr(self._values, name), self._allocation))


def _method(name):
    return lambda self, *args, **kwargs: getattr(cupy, name)(self, *args, **kwargs)


class ndarray:
    __slots__ = ("__weakref__", "_allocation", "_values")
    __array_priority__ = 100
    __hash__ = None

    shape = _attribute("shape")
    dtype = _attribute("dtype")
    ndim = _attribute("ndim")
    size = _attribute("size")
    nbytes = _attribute("nbytes")
    itemsize = _attribute("itemsize")
    strides = _attribute("strides")
    flags = _attribute("flags")
    T = _view_attribute("T")
    mT = _view_attribute("mT")
    real = _view_attribute("real")

    @property
    def device(self):
        return Device(self._allocation.device)

    @property
    def data(self):
        return SimpleNamespace(ptr=DevicePointer(self))

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    # To and from the host

    def get(self, stream=None, order="C", out=None, blocking=True):
        host = contents(self).copy(order)
        counters.record("get", syncs=1, downloaded=host.nbytes)
        streams.drain(self._allocation.device)
        if out is None:
            return host
        out[...] = host
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray):
            raise TypeError("Only numpy.ndarray can be set to cupy.ndarray")
        if arr.dtype != self.dtype:
            raise TypeError(f"{arr.dtype} array cannot be set to {self.dtype} array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        source = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        stream = stream or streams.get_current_stream()
        streams.upload(self._allocation, self._values, source, stream)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __repr__(self):
        return repr(self._values)

    def __str__(self):
        return str(self._values)

    def __reduce__(self):
        return cupy.array, (self.get(),)  # So it is unpickled onto the current device.

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    # Protocols

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, function, method, *args, **kwargs):
        if method != "__call__":
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return getattr(cupy, function.__name__)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        path = [*function.__module__.split(".")[1:], function.__name__]
        return functools.reduce(getattr, path, cupy)(*args, **kwargs)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """A capsule of host memory, so that Torch on the CPU can stand in for Torch on CUDA."""
        if any(stride < 0 for stride in self.strides):
            raise BufferError("Torch would abort the process on these negative strides.")
        return contents(self).__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    # Copies and shapes

    def copy(self, order="C"):
        return cupy.array(self, order=order)

    @np.errstate(all="ignore")
    def astype(self, dtype, order="K", copy=True):
        if (
            not copy
            and self.dtype == dtype
            and np.asarray(self._values, order=order) is self._values
        ):
            return self
        converted = allocate(operand(self).astype(dtype, order))
        launch("astype", self, converted)
        return converted

    def reshape(self, *shape, order="C", copy=None):
        shape = shape[0] if len(shape) == 1 else shape
        return cupy.reshape(self, shape, order=order, copy=copy)

    def transpose(self, *axes):
        return view(self._values.transpose(*axes), self._allocation)

    def view(self, dtype=None):
        return view(self._values.view(dtype or self.dtype), self._allocation)

    def fill(self, value):
        self[...] = value

    # Indexing. An index out of range raises, where CuPy would wrap it in silence.

    def __getitem__(self, key):
        key, indices, syncs = _split_index(key)
        if not indices:
            return view(self._values[key], self._allocation)
        taken = result(operand(self)[key])
        launch("getitem", indices, taken, taken, syncs=syncs)
        return taken

    @np.errstate(all="ignore")
    def __setitem__(self, key, value):
        key, indices, syncs = _split_index(key)
        is_host_array = isinstance(value, list | tuple | np.ndarray)
        if indices:
            value = cupy.asarray(value) if is_host_array else value
            operand(self)[key] = operand(value)
            launch("setitem", indices, value, value, syncs=syncs)
            return
        if is_host_array and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        target = view(self._values[key], self._allocation)
        if not _is_same_view(target, value):  # `x[key] += y` ends by assigning a view to itself.
            operand(target)[...] = value if is_host_array else operand(value)
            launch("setitem", value, target)

    def __matmul__(self, other):
        return cupy.matmul(self, other)

    def __abs__(self):
        return cupy.absolute(self)


def _is_same_view(array, other):
    return (
        isinstance(other, ndarray)
        and other._allocation is array._allocation
        and other._values.__array_interface__ == array._values.__array_interface__
    )


for _name in (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "clip", "conj", "cumprod"),
    *("cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat"),
    *("round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
):
    setattr(ndarray, _name, _method(_name))
