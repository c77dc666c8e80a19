from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest


class Clock:
    """Time that passes only when a test spends it."""

    now = 0.0
    load = 1.0

    def advance_time(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    fake = SimpleNamespace(perf_counter=lambda: clock.now, process_time=float, sleep=lambda _: None)
    monkeypatch.setattr("karhunen.bench.rounds.time", fake)
    control = SimpleNamespace(measure_seconds=lambda: (clock.load, clock.load))
    monkeypatch.setattr("karhunen.bench.rounds.CalibrationWorkload", lambda: control)
    return clock


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("karhunen.bench.rounds._MAX_POLLS", 0)
    yield
    plt.close("all")
