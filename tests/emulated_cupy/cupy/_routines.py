"""Every other routine of the wheel, computed by NumPy's routine of the same name."""

import functools
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cupy import _wheel, counters
from cupy._array import allocate, launch, ndarray, operand, result, view
from cupy._elementwise import ufunc
from cupy.cuda.memory import poison

LARGE_ENTRIES = 2**16  # Below this, a reduction costs about one launch however it is done.

_METADATA = {"can_cast", "iscomplexobj", "isscalar", "ndim", "result_type", "shape", "size"}
_VIEWS = {
    *("broadcast_to", "diagonal", "expand_dims", "flip", "matrix_transpose", "moveaxis"),
    *("permute_dims", "ravel", "real", "reshape", "squeeze", "swapaxes", "transpose"),
}
_REDUCTIONS = {
    *("all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min"),
    *("nanmax", "nanmean", "nanmin", "nansum", "prod", "std", "sum", "var"),
}
# Each reads a size or a check back to the host.
_SYNCHRONISING = {"argwhere", "bincount", "flatnonzero", "nonzero", "unique", "unravel_index"}
_GATHERS = {"take", "take_along_axis"}
_FROM_SCALARS = {
    *("arange", "eye", "fftfreq", "full", "identity", "linspace", "logspace", "ones"),
    *("rfftfreq", "tri", "zeros"),
}


def namespace(module, library, written):
    """The public names of the wheel's `module`: from `written` if there, else from `library`."""
    found = {}
    for name, (origin, _) in _wheel.names(module).items():
        value = written.get(name, getattr(library, name, None))
        if value is None and origin != "numpy":
            continue
        if origin.startswith("numpy") or isinstance(value, type) or not callable(value):
            found[name] = value
        elif isinstance(value, np.ufunc):
            found[name] = ufunc(value)
        else:
            function = value if name in written else _emulated(name, value)
            found[name] = _wheel.checked(module, name, function)
    return found


def _emulated(name, function):
    kind = _metadata if name in _METADATA else _view if name in _VIEWS else _kernel
    return functools.wraps(function, ("__name__", "__qualname__"), ())(kind(name, function))


def _metadata(name, function):
    return lambda *args: function(*(x._values if isinstance(x, ndarray) else x for x in args))


def _require_array(x):
    if not isinstance(x, ndarray):
        raise TypeError(f"Unsupported type {type(x)}")


def _view(name, function):
    def call(array, *args, **kwargs):
        _require_array(array)
        values = np.asarray(function(array._values, *args, **kwargs))
        if values.size == 0 or np.may_share_memory(values, array._values):
            return view(values, array._allocation)
        operand(array)
        copied = allocate(values)
        launch(name, array, copied)
        return copied

    return call


def _kernel(name, function):
    @np.errstate(all="ignore")
    def call(*args, **kwargs):
        if name not in _FROM_SCALARS and args:
            first = args[0]
            _require_array(first[0] if isinstance(first, list | tuple) and first else first)
        values = function(*operand(args), **{key: operand(x) for key, x in kwargs.items()})
        if values is None:  # It has worked in place.
            launch(name, args[1:], args[1:])
            return None
        output = kwargs.get("out")
        if output is None:
            keeps_order = name.endswith("_like") or "order" in kwargs or name == "asfortranarray"
            output = allocate(values) if keeps_order else result(values)
        read = (output, args[1:]) if name in _GATHERS else () if name.endswith("_like") else args
        amounts = {}
        if counters.watchers and name in _REDUCTIONS:
            amounts = _cub_misses(args[0], args[1] if len(args) > 1 else kwargs.get("axis"))
        launch(name, read, output, syncs=int(name in _SYNCHRONISING), **amounts)
        return output

    return call


def _cub_misses(array, axis):
    """CUB reduces only axes that are the fastest-varying ones of a contiguous array."""
    if array.size < LARGE_ENTRIES:
        return {}
    every = list(range(array.ndim))
    axes = every if axis is None else sorted(normalize_axis_tuple(axis, array.ndim))
    if array.flags.f_contiguous and axes == every[: len(axes)]:
        return {}
    if not array.flags.c_contiguous:
        return {"strided_reductions": 1}
    return {} if axes == every[-len(axes) :] else {"column_reductions": 1}


def empty(shape, dtype=float, order="C"):
    return allocate(poison(np.empty(shape, dtype, order)))


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    _require_array(prototype)
    return allocate(poison(np.empty_like(prototype._values, dtype, order, shape=shape)))


@np.errstate(all="ignore")
def matmul(a, b, out=None):
    _require_array(a)
    _require_array(b)
    values = np.matmul(operand(a), operand(b), out=operand(out))
    product = result(values) if out is None else out
    if counters.watchers:
        is_stacked = max(a.ndim, b.ndim) > 2
        for x in (a, b):
            # cuBLAS is given contiguous matrices, and stacks in C order.
            if not (x.flags.c_contiguous if is_stacked else x.flags.forc):
                launch("copy for matmul", x, x)
    launch("matmul", a, b, product)
    return product


def _full_sort(name, function, array, axis, descending=False):
    _require_array(array)
    if descending:
        raise NotImplementedError("The emulation sorts in ascending order only.")
    ordered = result(function(operand(array), axis=axis, kind="stable"))
    launch(name, array, ordered, sorted=array.size)  # Thrust is called with no sync.
    return ordered


def sort(a, axis=-1, kind=None, *, descending=False):
    return _full_sort("sort", np.sort, a, axis, descending)


def argsort(a, axis=-1, kind=None, *, descending=False):
    return _full_sort("argsort", np.argsort, a, axis, descending)


def _selection(name, function, array, kth, axis, syncs):
    """CuPy selects up to 512 entries from a long enough axis, and otherwise sorts it all."""
    _require_array(array)
    length = array.size if axis is None else array.shape[axis]
    selected = result(function(operand(array), kth, axis=axis))
    kept = max(32, 2 ** math.ceil(math.log2(np.max(np.mod(kth, length)) + 1)))
    is_sorted = kept >= 1024 or length < kept + 128
    launch(name, array, selected, sorted=is_sorted * array.size, syncs=syncs)
    return selected


def partition(a, kth, axis=-1):
    return _selection("partition", np.partition, a, kth, axis, syncs=0)


def argpartition(a, kth, axis=-1):
    # It ends in `unravel_index`, which reads two checks of its input back to the host.
    return _selection("argpartition", np.argpartition, a, kth, axis, syncs=2)
