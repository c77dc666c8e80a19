"""cuSOLVER's routines, in the precision of their input.

NumPy computes float32 in float64, which would flatter it, so float32 goes to SciPy's LAPACK.
"""

import math as _math

import numpy as _np
import scipy.linalg as _scipy

from cupy import _array, _routines, _wheel
from cupy.cuda.runtime import current as _current

matmul = _routines.matmul


def _solver(name, double, single, matrix, *others, syncs=0, is_looped=False):
    """Run `double` or `single`. A failure gives finite garbage unless `cupyx.errstate` asks."""
    arrays = (matrix, *others)
    if not all(isinstance(x, _array.ndarray) for x in arrays):
        raise _np.linalg.LinAlgError("cupy.linalg only supports cupy.ndarray")
    if matrix.ndim < 2:
        raise _np.linalg.LinAlgError("Array must be at least two-dimensional")
    if any(x.dtype == _np.float16 for x in arrays):
        raise TypeError("float16 is unsupported in linalg")
    is_single = all(x.dtype == _np.float32 for x in arrays)
    dtype = _np.float32 if is_single else _np.result_type(_np.float64, *(x.dtype for x in arrays))
    first, *rest = (_array.operand(x).astype(dtype, copy=False) for x in arrays)
    function = single if is_single and matrix.size else double
    is_checked = _current.linalg_errors == "raise"
    with _np.errstate(all="ignore"):
        try:
            values = function(first, *rest)
        except _np.linalg.LinAlgError:
            if is_checked or (name != "svd" and first.shape[-1] != first.shape[-2]):
                raise
            identity = _np.eye(*first.shape[-2:], dtype=dtype)
            values = double(_np.broadcast_to(identity, first.shape), *rest)
    output = _array.result(values)
    calls = _math.prod(matrix.shape[:-2]) if is_looped else 1
    _array.launch(name, arrays, output, launches=calls, syncs=calls * max(syncs, is_checked))
    return output


def _each(function):
    """Apply a function of matrices to each of a stack."""

    def stacked(a, *others):
        if a.ndim == 2:
            return function(a, *others)
        results = [stacked(*parts) for parts in zip(a, *others, strict=True)]
        if isinstance(results[0], tuple):
            return tuple(map(_np.stack, zip(*results, strict=True)))
        return _np.stack(results)

    return stacked


def _lapack(routine, a, *args, **kwargs):
    *values, info = getattr(_scipy.lapack, routine)(a, *args, **kwargs)
    if info:
        raise _np.linalg.LinAlgError(f"{routine} failed with info = {info}")
    return tuple(values)


def cholesky(a):
    single = _each(lambda x: _lapack("spotrf", x, lower=True)[0])
    return _solver("cholesky", _np.linalg.cholesky, single, a)


def eigh(a, UPLO="L"):
    single = _each(lambda x: _lapack("ssyevd", x, lower=UPLO == "L"))
    return _solver("eigh", lambda x: _np.linalg.eigh(x, UPLO), single, a, syncs=1)


def eigvalsh(a, UPLO="L"):
    single = _each(lambda x: _lapack("ssyevd", x, compute_v=False, lower=UPLO == "L")[0])
    return _solver("eigvalsh", lambda x: _np.linalg.eigvalsh(x, UPLO), single, a, syncs=1)


def svd(a, full_matrices=True, compute_uv=True):
    def double(x):
        return _np.linalg.svd(x, full_matrices, compute_uv)

    def single(x):
        factors = _lapack("sgesvd", x, full_matrices=full_matrices, compute_uv=compute_uv)
        return factors if compute_uv else factors[1]

    return _solver("svd", double, _each(single), a, syncs=1, is_looped=max(a.shape[-2:]) > 32)


def qr(a, mode="reduced"):
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode {mode!r}")

    def single(x):
        if mode == "r":
            return _scipy.qr(x, mode="raw", check_finite=False)[1]
        return _scipy.qr(x, mode="full" if mode == "complete" else "economic", check_finite=False)

    return _solver("qr", lambda x: _np.linalg.qr(x, mode), _each(single), a, is_looped=True)


def solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:  # CuPy does not broadcast the batch axes.
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    single = _each(lambda x, y: _lapack("sgesv", x, y)[2])
    return _solver("solve", _np.linalg.solve, single, a, b)


def inv(a):
    single = _each(lambda x: _lapack("sgesv", x, _np.eye(len(x), dtype=x.dtype))[2])
    return _solver("inv", _np.linalg.inv, single, a)


def pinv(a, rcond=1e-15):
    single = _each(lambda x: _scipy.pinv(x, rtol=rcond, check_finite=False))
    return _solver("pinv", lambda x: _np.linalg.pinv(x, rcond), single, a, syncs=1)


globals().update(_routines.namespace("cupy.linalg", _np.linalg, globals()))
__all__ = [name for name in _wheel.names("cupy.linalg") if name in globals()]
