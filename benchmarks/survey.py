"""Time every method against its peers on inputs it was not tuned to, with each side's error.

Each line is printed as it is measured, and then all of them again, worst first. The speed-up is
over the fastest peer that is as accurate, as in `karhunen bench`, and "usual" is that over the
usual peer, whatever its error. Times come from a few calls: confirm a loss with `karhunen bench`.
"""

import argparse
import csv
import math
import os
import signal
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from survey_cases import generate_array_cases, generate_container_cases

import karhunen
from karhunen.bench import Measurement
from karhunen.bench.case import select_best_peer
from karhunen.bench.measurement import LIBRARY_NAME
from karhunen.bench.rounds import describe_error, wait_for_idle_threads
from karhunen.bench.spec import Accuracy, ErrorMetric, Peer
from karhunen.bench.tables import format_error, format_significant
from karhunen.bench.timing import measure_call

PEER_TIMEOUT = 3  # A peer is then stopped, and the speed-up is a lower bound.
REFERENCE_TIMEOUT = 15  # A reference is then stopped, and the errors are unknown.
LONG_SECONDS = 1  # A first call that takes longer is not repeated.
REPEAT_SECONDS = 0.15
MAX_REPEATS = 15
SHORT_SECONDS = 0.005  # Fixed costs decide the ratio of a shorter call, so those are listed apart.
MIN_ROWS = 60
STOPPED = "stopped"

ROW_FORMAT = "{:>9} {:>9} {:>9} {:>9} {:>8} {:>8}  {}"
HEADING = ROW_FORMAT.format("speed-up", "usual", "ms", "peer ms", "error", "peer's", "case: peer")
COLUMNS = (
    *("case", "dtype", "backend", "shape", "speed_up", "peer", "is_best_peer"),
    *("seconds", "error", "law_p_value", "failure"),
    *("peer_seconds", "peer_error", "peer_law_p_value", "peer_failure", "metric"),
)


class Result(NamedTuple):
    """Our measurement, the peers' with the usual one first, and the input's shape."""

    measurement: Measurement
    peers: list[Measurement]
    shape: tuple[int, ...]

    @property
    def best_peer(self):
        """A stopped peer has no error, so it counts only if no other one finished."""
        finished = [peer for peer in self.peers if peer.failure is None]
        return select_best_peer(self.measurement, finished or self.peers) or self.peers[0]

    @property
    def is_short(self):
        return 0 < (self.measurement.seconds or 0) < SHORT_SECONDS

    def compute_speed_up(self, peer):
        return (
            peer.seconds / self.measurement.seconds
            if peer.seconds and self.measurement.seconds
            else None
        )

    def __str__(self):
        measurement, best = self.measurement, self.best_peer
        ratios = [
            ">" * (peer.failure == STOPPED)
            + format_significant(self.compute_speed_up(peer), suffix="x")
            for peer in (best, self.peers[0])
        ]
        failed = [m for m in (measurement, *self.peers) if m.failure not in (None, STOPPED)]
        name = f"{measurement.workload}, {measurement.dtype}, {measurement.backend}"
        name += f" {self.shape}: {best.name}"
        name += "".join(f". {m.name} FAILED: {m.failure}" for m in failed)
        times = (format_significant(m.seconds, 1e-3) for m in (measurement, best))
        return ROW_FORMAT.format(
            *ratios, *times, format_error(measurement) or "?", format_error(best) or "?", name
        )

    def generate_records(self):
        """A line of `COLUMNS` for each peer."""
        measurement = self.measurement
        case = (
            measurement.workload,
            measurement.dtype,
            measurement.backend,
            "x".join(map(str, self.shape)),
        )
        for peer in self.peers:
            sides = [
                x
                for m in (measurement, peer)
                for x in (m.seconds, m.error, m.law_p_value, m.failure)
            ]
            yield (
                *case,
                self.compute_speed_up(peer),
                peer.name,
                peer is self.best_peer,
                *sides,
                measurement.metric,
            )


class TimeoutInterrupt(BaseException):
    """Not an `Exception`, so that the code which it interrupts does not handle it."""


@contextmanager
def limit_time(seconds):
    """Leave the block after this long, or when the compiled call that it is then in returns."""

    def raise_timeout(*_):
        raise TimeoutInterrupt

    signal.signal(signal.SIGALRM, raise_timeout)
    with suppress(TimeoutInterrupt):
        signal.alarm(seconds)
        try:
            yield
        finally:
            signal.alarm(0)


def build_metric(spec, rows):
    with limit_time(REFERENCE_TIMEOUT):
        return spec.make_metric(rows.astype(np.float64, copy=False))
    return ErrorMetric("unknown, as the reference took too long", lambda _: Accuracy())


def measure_entry(common, entry, inputs, metric):
    """The entry's median time and its error, or its failure."""
    record = replace(common, name=entry.name)
    measure_once = partial(measure_call, partial(entry.call, *inputs), long_seconds=0)
    first = None
    try:
        wait_for_idle_threads()
        with limit_time(0 if entry.name == LIBRARY_NAME else PEER_TIMEOUT):
            first = measure_once()
        if first is None:
            return replace(record, seconds=entry.repeats * PEER_TIMEOUT, failure=STOPPED)
        seconds = first.seconds
        if seconds < LONG_SECONDS:
            count = min(math.ceil(REPEAT_SECONDS / seconds), MAX_REPEATS)
            seconds = statistics.median(measure_once().seconds for _ in range(count))
        accuracy = metric.evaluate(first.result)
        return replace(record, seconds=entry.repeats * seconds, **accuracy._asdict())
    except Exception as error:
        return replace(record, failure=describe_error(error))


def generate_results(name, spec, rows, backends):
    """A result for each backend. Its peers are those on NumPy, and those on that backend."""
    metric = build_metric(spec, rows)
    common = Measurement(
        name, "numpy", False, 0, 0, dtype=rows.dtype.name, metric=metric.description
    )
    timed_peers = {}
    for backend in backends:
        inputs = {"numpy": spec.inputs}
        if backend != "numpy":
            inputs[backend] = [karhunen.asarray(x, backend) for x in spec.inputs]
        entry = Peer(LIBRARY_NAME, spec.call)
        measurement = measure_entry(
            replace(common, backend=backend), entry, inputs[backend], metric
        )
        entries = {}
        for library in inputs:
            for peer in spec.peers:
                if peer.runs_on == "all" or (peer.runs_on, library) == ("host", "numpy"):
                    label = peer.name.format(library=library)
                    entries.setdefault(label, (replace(peer, name=label), inputs[library]))
        for label, (peer, arguments) in entries.items():
            if label not in timed_peers:
                timed_peers[label] = measure_entry(common, peer, arguments, metric)
        shape = rows.shape if name.startswith("simulate") else spec.inputs[0].shape
        yield Result(measurement, [timed_peers[label] for label in entries], tuple(shape))


def run_survey(keywords, scale, make_directory):
    """Yield the results of the cases whose name, dtype and backend hold all the words."""
    backends = [name for name in ("numpy", "torch") if name in keywords] or ["numpy", "torch"]
    cases = [(*case, backends) for case in generate_array_cases(backends)]
    cases += [(*case, ["numpy"]) for case in generate_container_cases(make_directory)]
    for dtype in ("float32", "float64"):
        for name, make, (matrix, n, *shape), supported in cases:
            if selected := [
                b for b in supported if all(w in f"{name}, {dtype}, {b}" for w in keywords)
            ]:
                X = matrix(max(round(scale * n), min(n, MIN_ROWS)), *shape).astype(dtype)
                yield from generate_results(name, *make(X), selected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="keep the cases that hold them all: PCA float32")
    parser.add_argument("--csv", default=os.devnull, help="write a line for each case and peer")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rows")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    results = []
    start_time = time.perf_counter()
    print(HEADING, flush=True)
    with (
        Path(options.csv).open("w", buffering=1, encoding="utf-8") as file,
        tempfile.TemporaryDirectory() as root,
        suppress(KeyboardInterrupt),
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for result in run_survey(
            options.words, options.scale, lambda: Path(tempfile.mkdtemp(dir=root))
        ):
            print(result, flush=True)
            writer.writerows(result.generate_records())
            results.append(result)
    if not results:
        parser.error(f"no case holds all of {options.words}")
    print(f"\n{len(results)} results in {time.perf_counter() - start_time:.0f} s.")
    results.sort(key=lambda result: result.compute_speed_up(result.best_peer) or 0)
    limit = f"{1000 * SHORT_SECONDS:g} ms"
    for is_short, title in ((True, f"under {limit}"), (False, f"{limit} or more")):
        if part := [result for result in results if result.is_short == is_short]:
            print(f"\nWhere karhunen takes {title}, worst first:", HEADING, *part, sep="\n")


if __name__ == "__main__":
    main()
