"""An emulation of CuPy with two devices, for tests on a machine with no GPU.

It has the names and signatures of the installed CuPy wheel, computes with NumPy and SciPy, and
raises where CuPy would raise or give garbage. `cupy.counters` says what the work would cost on a
GPU. `pytest --backends emulated-cupy` puts this directory ahead of the wheel on the import path.
"""

import numpy as _numpy

from cupy import _core, _wheel, counters, cuda, fft, linalg, random
from cupy._array import ndarray
from cupy._elementwise import fuse, ufunc, where
from cupy._routines import (
    argpartition,
    argsort,
    empty,
    empty_like,
    matmul,
    namespace,
    partition,
    sort,
)
from cupy._transfers import array, asarray, ascontiguousarray, asnumpy, from_dlpack
from cupy.cuda.memory import get_default_memory_pool, get_default_pinned_memory_pool

__version__ = _wheel.version()

globals().update(namespace("cupy", _numpy, globals()))
del namespace
