"""The part of cupyx that the emulation of CuPy covers."""

from contextlib import contextmanager

import numpy as np
from cupy.cuda.memory import PinnedMemory, poison
from cupy.cuda.runtime import current


@contextmanager
def errstate(*, linalg):
    previous = current.linalg_errors
    current.linalg_errors = linalg
    try:
        yield
    finally:
        current.linalg_errors = previous


def empty_pinned(shape, dtype=float, order="C"):
    memory = PinnedMemory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return poison(np.ndarray(shape, dtype, buffer=memory, order=order))
