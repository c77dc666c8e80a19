"""Timing many calls in interleaved rounds, until their intervals are narrow or a timeout."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any, NamedTuple

from karhunen._backend import HOST, Backend, asarray
from karhunen._data.inputs import stream
from karhunen._data.sparse import is_sparse
from karhunen.bench.calibration import CalibrationWorkload
from karhunen.bench.intervals import MIN_ROUNDS, estimate_median

_LONG_SECONDS = 5  # On a CPU, warming up cannot matter to a call this long.
_COLD_SECONDS = 0.03  # A shorter call is slowed by the cold caches that another has left.
_ROUND_SECONDS = 0.02
_MAX_CALLS = 7  # In a round.
_MIN_STOP_ROUNDS = 8  # Fewer can agree by chance, which would stop the run too soon.
_MIN_STOP_SECONDS = 10  # A shorter run can lie wholly inside one period of high load.
_POLL_SECONDS = 0.01
_MAX_POLLS = 30


@dataclass(eq=False)
class Implementation:
    """One call on one backend, with its timings.

    Attributes
    ----------
    name : "karhunen", or a peer's name
    call, inputs : the call, and its arguments on the host
    rounds : the seconds of each call, in a list for each round
    controls : the two `CalibrationWorkload` times of each round, except a long first call
    busy_cores : each round's processor time over its elapsed time
    transfers : the seconds that each round took to copy the inputs to a GPU
    failure : the message of the exception that ended its part in the run
    """

    name: str
    backend: Backend
    call: Callable[..., Any]
    inputs: Sequence[Any]
    rounds: list[list[float]] = field(default_factory=list)
    calibration_times: list[list[float]] = field(default_factory=list)
    busy_cores: list[float] = field(default_factory=list)
    transfers: list[float] = field(default_factory=list)
    failure: str | None = None
    _last_seconds: float = 0

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Run on its device, and record an exception as its failure, so that the others go on."""
        try:
            with self.backend.enter_device():
                yield
        except Exception as error:
            self.failure = describe_error(error)

    def transfer_inputs(self) -> list[Any]:
        return [_transfer_input(x, self.backend) for x in self.inputs]

    def warm_up(self, inputs: Sequence[Any]) -> Any:
        """Make the first call, and return its result. A long one counts as the first round."""
        self._last_seconds, result = self._measure_call(lambda: self.call(*inputs))
        self.rounds = [[self._last_seconds]] if self.is_long else []
        return result

    @property
    def is_long(self) -> bool:
        return self._last_seconds > _LONG_SECONDS and not self.backend.is_gpu

    def run_round(self) -> None:
        """Copy the inputs again, so that a device holds those of one implementation at a time."""
        with self.record_failure():
            transfer, inputs = self._measure_call(self.transfer_inputs)
            if self._last_seconds < _COLD_SECONDS:
                self.call(*inputs)
            times = list[float]()
            start_time = time.process_time()
            while sum(times) < _ROUND_SECONDS and len(times) < _MAX_CALLS:
                times.append(self._measure_call(lambda: self.call(*inputs))[0])
            self.busy_cores.append((time.process_time() - start_time) / sum(times))
            self._last_seconds = times[-1]
            self.rounds.append(times)
            if self.backend.is_gpu:
                self.transfers.append(transfer)

    def compute_margin(self) -> float:
        """How far the interval of its rounds reaches, as a fraction of its time."""
        if len(self.rounds) < _MIN_STOP_ROUNDS:
            return math.inf
        return estimate_median([statistics.median(times) for times in self.rounds]).compute_margin()

    def _measure_call(self, call: Callable[[], Any]) -> tuple[float, Any]:
        self.backend.synchronize()
        start_time = time.perf_counter()
        result = call()
        self.backend.synchronize()
        return time.perf_counter() - start_time, result


def _transfer_input(x: Any, backend: Backend) -> Any:
    """A sparse matrix stays on the host, so copying its blocks is part of the call."""
    if not is_sparse(x):
        return asarray(x, backend)
    return x if backend == HOST else stream(x, backend)


class StoppingRule(NamedTuple):
    """Stop after a number of `rounds`, or else at a `precision` or after `seconds`."""

    rounds: int | None
    precision: float
    seconds: float


def describe_error(error: Exception) -> str:
    """The exception's message on one line, or its type if it has none."""
    return " ".join(str(error).split()) or type(error).__name__


def run_interleaved(
    workloads: Sequence[Sequence[Sequence[Implementation]]],
    stopping: StoppingRule,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Time implementations, grouped by workload and size, and call `advance(1)` for each round.

    A round visits every workload, so each call's rounds are spread over the whole run, and a period
    of high load affects all equally. The implementations at one size stop together, so that they
    are compared over the same period. The control is timed between consecutive calls' rounds.
    """
    calibration = CalibrationWorkload()
    start_time = time.perf_counter()
    wait_for_idle_threads()
    before = calibration.measure_seconds()
    for round_index in count():
        has_run = False
        for sizes in workloads:
            elapsed = time.perf_counter() - start_time
            pending = [
                candidate
                for implementations in sizes
                for candidate in _select_pending(implementations, stopping, elapsed)
            ]
            # All the sizes of one call run together, since they need no pause between them.
            pending.sort(key=_get_group_key)
            groups = [list(group) for _, group in groupby(pending, _get_group_key)]
            for group in groups[::-1] if round_index % 2 else groups:
                for implementation in group:
                    implementation.run_round()
                wait_for_idle_threads()
                after = calibration.measure_seconds()
                calibration_time = [math.sqrt(a * b) for a, b in zip(before, after, strict=True)]
                for implementation in group:
                    implementation.calibration_times.append(calibration_time)
                before = after
                has_run = True
        if not has_run:
            return
        advance(1)


def _get_group_key(implementation: Implementation) -> tuple[str, str]:
    return implementation.name, str(implementation.backend)


def _select_pending(
    implementations: Sequence[Implementation], stopping: StoppingRule, elapsed: float
) -> list[Implementation]:
    """Select the implementations at one size that need another round."""
    active = [candidate for candidate in implementations if candidate.failure is None]
    if stopping.rounds is not None:
        return [candidate for candidate in active if len(candidate.rounds) < stopping.rounds]
    if elapsed > stopping.seconds:
        return [
            candidate
            for candidate in active
            if len(candidate.rounds) < MIN_ROUNDS and not candidate.is_long
        ]
    is_precise = all(candidate.compute_margin() <= stopping.precision for candidate in active)
    return [] if is_precise and elapsed >= _MIN_STOP_SECONDS else active


def wait_for_idle_threads() -> None:
    """BLAS and OpenMP threads spin for up to 0.2 s after a call, and would slow the next one."""
    for _ in range(_MAX_POLLS):
        start_time = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - start_time < _POLL_SECONDS / 4:
            return
