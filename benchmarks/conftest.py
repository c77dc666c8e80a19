"""Timing against a peer, and the table of results."""

import time
import tracemalloc
from functools import partial

import pytest
from threadpoolctl import threadpool_info

from karhunen import asarray
from karhunen.bench.timing import measure_call

_TABLE = []
_LONG_SECONDS = 20  # Seconds from which warming up cannot matter.
_PAUSE_SECONDS = 0.3  # Seconds for the previous implementation's BLAS threads to stop spinning.


class BenchmarkTimer:
    """Every time is a median after one warm-up call, or a peer's single long call."""

    def __init__(self, benchmark, name):
        self._benchmark, self._name = benchmark, name

    def measure_karhunen(self, call, rounds=5, warm_up=True):
        result = self._benchmark.pedantic(
            call,
            setup=lambda: time.sleep(_PAUSE_SECONDS),
            rounds=rounds,
            warmup_rounds=int(warm_up),
        )
        self.seconds = self._benchmark.stats.stats.median
        self.add_note(f"{self.seconds:.3f} s")
        return result

    def measure_peer(self, peer, call, rounds=3, repeats=1):
        """How many times longer the peer takes, if `repeats` calls do the same work as karhunen."""
        seconds = (
            repeats
            * measure_call(
                call, rounds=rounds, long_seconds=_LONG_SECONDS, pause_seconds=_PAUSE_SECONDS
            ).seconds
        )
        self.add_note(f"{peer}: {seconds:.3f} s, {seconds / self.seconds:.2f}x")
        return seconds / self.seconds

    def run_spec(self, spec, rounds=5, peer_rounds=3, backend="numpy"):
        """Time both sides of a `BenchmarkSpec`, and return karhunen's result and the speed-up."""
        result = self.measure_karhunen(
            partial(spec.call, *(asarray(x, backend) for x in spec.inputs)), rounds
        )
        return result, self.measure_peer(
            spec.peer_name, partial(spec.peer_call, *spec.inputs), peer_rounds
        )

    def measure_scratch(self, call):
        """Peak host bytes during a call, less those still held after it."""
        tracemalloc.start()
        result = call()
        retained, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del result
        self.add_note(f"scratch {(peak - retained) / 2**20:.0f} MiB")
        return peak - retained

    def add_note(self, text):
        self._benchmark.extra_info.setdefault("notes", []).append(text)
        _TABLE.append((self._name, text))


@pytest.fixture
def timer(benchmark, request):
    return BenchmarkTimer(benchmark, request.node.name.removeprefix("test_"))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("comparison with the peers")
    for library in threadpool_info():
        if library["user_api"] == "blas":
            keys = ("internal_api", "version", "architecture", "num_threads")
            terminalreporter.line(" ".join(str(library.get(key)) for key in keys))
    for name in dict(_TABLE):
        terminalreporter.line(f"{name}: {'; '.join(text for row, text in _TABLE if row == name)}")
