"""Ufuncs, the operators that call them, and `fuse`."""

import functools

import numpy as np

from cupy._array import allocate, launch, ndarray, operand, result

_SCALARS = (int, float, complex, np.generic)
_OPERANDS = (ndarray, *_SCALARS)


class Traced:
    """An argument or an intermediate of a fused function. It allows elementwise work only."""

    __array_priority__ = 100
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values):
        self.values = values
        self.is_read = self.is_written = False

    @property
    def dtype(self):
        return np.result_type(self.values)

    @property
    def ndim(self):
        return np.ndim(self.values)

    def astype(self, dtype, copy=True):
        return Traced(np.asarray(_untraced(self)).astype(dtype, copy=copy))

    @np.errstate(all="ignore")
    def __setitem__(self, key, value):
        if key is not ...:
            raise ValueError("The fusion supports `[...]` or `[:]`.")
        self.values[...] = _untraced(value)
        self.is_written = True

    def __bool__(self):
        raise TypeError("Cannot convert to Python scalar in cupy.fuse")


def _untraced(x):
    if isinstance(x, Traced):
        x.is_read = True
        return x.values
    if not isinstance(x, _SCALARS):
        raise TypeError(f"A fused function cannot use a {type(x)} that is not its argument.")
    return x


class ufunc:
    def __init__(self, function):
        self._function = function
        self.name = self.__name__ = function.__name__
        self.nin = function.nin

    @np.errstate(all="ignore")
    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        if len(args) > self.nin:
            *args, out = args
        for x in args:
            if isinstance(x, Traced):
                return self._trace(args, out, dtype)
            if not isinstance(x, _OPERANDS):
                raise TypeError(f"Unsupported type {type(x)}")
        values = self._function(
            *map(operand, args), out=operand(out), dtype=dtype, casting=casting, order="C"
        )
        if out is None:
            out = allocate(np.asarray(values))
        launch(self.name, args, out)
        return out

    def _trace(self, args, out, dtype):
        if out is None:
            return Traced(self._function(*map(_untraced, args), dtype=dtype))
        self._function(*map(_untraced, args), out=_untraced(out), dtype=dtype)
        out.is_written = True
        return out

    def at(self, a, indices, b):
        self._function.at(operand(a), operand(indices), operand(b))
        launch(f"{self.name}.at", indices, b, b)


def where(condition, x, y):
    args = (condition, x, y)
    if any(isinstance(arg, Traced) for arg in args):
        return Traced(np.where(*map(_untraced, args)))
    if not isinstance(condition, ndarray):
        raise TypeError(f"Unsupported type {type(condition)}")
    with np.errstate(all="ignore"):
        chosen = result(np.where(*operand(args)))
    launch("where", args, chosen)
    return chosen


def fuse(function=None, *, kernel_name=None):
    """One launch, whose traffic is the function's arguments and results alone."""
    if function is None:
        return fuse

    @functools.wraps(function)
    def fused(*args):
        if not any(isinstance(x, ndarray) for x in args):
            return function(*args)
        if not all(x is None or isinstance(x, _OPERANDS) for x in args):
            raise TypeError(f"Invalid argument type for a fused function: {[*map(type, args)]}")
        traced = [None if x is None else Traced(operand(x)) for x in args]
        returned = function(*traced)
        if isinstance(returned, tuple):
            outputs = tuple(map(_output, returned))
        else:
            outputs = None if returned is None else _output(returned)
        pairs = [(x, t) for x, t in zip(args, traced, strict=True) if t is not None]
        read = [x for x, t in pairs if t.is_read or not t.is_written]
        launch("fuse", read, [x for x, t in pairs if t.is_written], outputs)
        return outputs

    return fused


def _output(traced):
    if not isinstance(traced, Traced):
        raise TypeError(f"Fusion function can't return {type(traced)}")
    return result(np.array(traced.values, order="C"))


_UNARY = {"neg": np.negative, "invert": np.invert}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}


def _add_operators(cls):
    for name, function in (_UNARY | _COMPARISONS | _ARITHMETIC).items():
        kernel = ufunc(function)
        setattr(cls, f"__{name}__", lambda *args, kernel=kernel: kernel(*args))
        if name in _ARITHMETIC:
            setattr(cls, f"__r{name}__", lambda x, y, kernel=kernel: kernel(y, x))
            setattr(cls, f"__i{name}__", lambda x, y, kernel=kernel: kernel(x, y, out=x))


_add_operators(ndarray)
_add_operators(Traced)
del Traced.__rpow__  # CuPy's traced variables have neither this nor `__abs__`.
