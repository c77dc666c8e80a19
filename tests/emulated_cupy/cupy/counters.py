"""What the emulated work would cost on a card. Real CuPy has no such module.

launches
    Kernels and library calls. A routine that CuPy builds from several kernels counts once.
syncs
    Times that the host waits for the stream that computes.
traffic
    Bytes of device memory read and written, if each launch touches each entry once.
uploaded, downloaded
    Bytes that cross the bus.
uploaded_async
    The part of `uploaded` that goes from pinned memory, on a stream of its own.
uploaded_overlapped
    The part of `uploaded_async` with a launch between the copy's start and the wait for it.
copy_waits
    Times that the host waits for a stream that only copies. The card keeps computing meanwhile.
sorted
    Entries that go through a full sort.
strided_reductions
    Reductions of large arrays that miss CUB because the array is not C-contiguous.
column_reductions
    Reductions of large C-contiguous arrays that miss CUB because they keep the last axis.
"""

import math
from collections import Counter
from contextlib import contextmanager

watchers = []


@contextmanager
def observe_operations(watcher):
    """Call `watcher(operation, amounts)` for each operation, from any thread."""
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


@contextmanager
def count_operations():
    """Yield a Counter of the amounts above, which grows until the block ends."""
    totals = Counter()
    with observe_operations(lambda _, amounts: totals.update(amounts)):
        yield totals


def record(operation, **amounts):
    for watcher in watchers:
        watcher(operation, amounts)


def stored_bytes(values):
    """The bytes behind a NumPy array. A broadcast axis is stored once."""
    lengths = (n for n, stride in zip(values.shape, values.strides, strict=True) if stride)
    return math.prod(lengths) * values.itemsize
