"""Timing one call."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from karhunen._backend import HOST, Backend


class Timing(NamedTuple):
    """The median time of the rounds, half their range (None for one round), and the last result."""

    seconds: float
    spread: float | None
    result: Any


def measure_call(
    call: Callable[[], Any],
    backend: Backend = HOST,
    *,
    rounds: int = 3,
    long_seconds: float = 0.5,
    pause_seconds: float = 0,
) -> Timing:
    """Time `rounds` calls after one call to warm up, waiting for the device around each.

    On the host, a first call that exceeds `long_seconds` gives the time, and is not repeated.
    Each call follows a sleep of `pause_seconds`, because BLAS threads keep a core busy for about
    0.1 s after the previous call.
    """
    times = list[float]()
    for _ in range(rounds + 1):
        result = None  # Free the previous result before the next call allocates its own.
        time.sleep(pause_seconds)
        backend.synchronize()
        start_time = time.perf_counter()
        result = call()
        backend.synchronize()
        times.append(time.perf_counter() - start_time)
        if times[0] > long_seconds and not backend.is_gpu:
            return Timing(times[0], None, result)
    spread = (max(times[1:]) - min(times[1:])) / 2 if rounds > 1 else None
    return Timing(statistics.median(times[1:]), spread, result)
