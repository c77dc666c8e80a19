"""Pools that measure the bytes in use, and pinned host memory."""

import weakref
from contextlib import contextmanager

import numpy as np

from cupy.cuda.runtime import current


class MemoryPool:
    """Measures the arrays made under `using_allocator`, as a pool with no fragmentation would."""

    def __init__(self):
        self._used = 0
        self._peak = 0

    def malloc(self, size):
        raise NotImplementedError("The emulation has no raw device memory.")

    def track(self, allocation, nbytes):
        self._add(nbytes)
        weakref.finalize(allocation, self._add, -nbytes)

    def _add(self, nbytes):
        self._used += nbytes
        self._peak = max(self._peak, self._used)

    def get_limit(self):
        return 0

    def used_bytes(self):
        return self._used

    def free_bytes(self):
        return self._peak - self._used

    def total_bytes(self):
        return self._peak

    def free_all_blocks(self):
        self._peak = self._used


def get_default_memory_pool():
    return MemoryPool()


def get_default_pinned_memory_pool():
    return MemoryPool()


@contextmanager
def using_allocator(allocator):
    previous = current.pool
    current.pool = allocator.__self__
    try:
        yield
    finally:
        current.pool = previous


class PinnedMemory(bytearray):
    """The buffer behind `cupyx.empty_pinned`."""


def is_pinned(host):
    while isinstance(host, np.ndarray):
        host = host.base
    return isinstance(host, PinnedMemory)


def poison(values):
    """Fill an array with what spoils any result that reads it: NaN, or an impossible index."""
    kind = values.dtype.kind
    values.fill(np.iinfo(values.dtype).max if kind in "iu" else True if kind == "b" else np.nan)
    return values
