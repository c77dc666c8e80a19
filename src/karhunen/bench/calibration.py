"""The control: a fixed workload without karhunen, which measures the machine's current speed.

On a shared or throttled machine every call slows and speeds up together, by 20% or more and for
longer than a run. Dividing by the control's time removes that. Saved reports hold its times, so
changing the work needs a new `report.FORMAT`.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from karhunen.bench.machine import get_blas_thread_count

MACHINE_KEYS = ("CPU", "system", "BLAS", "threads", "Python", "numpy")
"""Two runs' controls are the same work only if their machines agree in these."""

_MAX_THREADS = 4
_SHAPE = (64, 48, 48)  # BLAS starts no threads of its own for such small products.


class CalibrationWorkload:
    """Interpreted code, products, exponentials and sorts, in one thread and then in several.

    A program that takes one core slows only the second, so both are timed.
    """

    def __init__(self) -> None:
        stack = np.random.default_rng(0).random(_SHAPE, np.float32)
        count = min(get_blas_thread_count(), _MAX_THREADS)
        self._inputs = [stack.copy() for _ in range(count)]
        self._outputs = [stack.copy() for _ in range(count)]

    def measure_seconds(self) -> tuple[float, float]:
        """The time in one thread, and in several. Each is about 10 ms."""
        start_time = time.perf_counter()
        total = 0
        for j in range(60_000):
            total += j * j
        _run_array_operations(self._inputs[0], self._outputs[0])
        middle = time.perf_counter()
        with ThreadPoolExecutor(len(self._inputs)) as pool:
            list(pool.map(_run_array_operations, self._inputs, self._outputs))
        return middle - start_time, time.perf_counter() - middle


def estimate_parallel_fraction(busy_cores: float, threads: int) -> float:
    """The fraction of a call's time in which all the threads work, if in the rest only one does."""
    return min(max(busy_cores - 1, 0) / max(min(threads, _MAX_THREADS) - 1, 1), 1)


def _run_array_operations(stack: Any, out: Any) -> None:
    for _ in range(12):
        np.matmul(stack, stack, out=out)
    for _ in range(30):
        np.exp(stack, out=out)
    for _ in range(4):
        out[...] = stack
        out.ravel().sort()
