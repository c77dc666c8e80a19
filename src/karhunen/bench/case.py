"""Creating the implementations of one case, and recording their errors and times."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from karhunen._backend import HOST, Backend
from karhunen._data.sparse import is_sparse
from karhunen.bench.measurement import LIBRARY_NAME, Measurement
from karhunen.bench.plan import CaseInput
from karhunen.bench.rounds import Implementation, describe_error
from karhunen.bench.spec import Accuracy, BenchmarkSpec, ErrorMetric, Peer
from karhunen.bench.workloads import WORKLOADS

_MAX_SEARCH_SECONDS = 60  # For the number of landmarks with which a peer reaches `max_error`.
_MAX_ERROR_RATIO = 2  # A peer's error may be this many times karhunen's.


class BenchmarkCase:
    """Karhunen's call on each backend and the peers' calls, on one input.

    Making it warms up each call, and measures its error and its memory. `unavailable` holds the
    backends that could not start, each with the reason.
    """

    def __init__(
        self,
        case: CaseInput,
        dtype: str,
        backends: Sequence[Backend],
        unavailable: Mapping[str, str],
        has_peers: bool,
    ) -> None:
        workload = WORKLOADS[case.workload]
        *stack, rows, columns = case.rows.shape
        self._common = Measurement(
            case.workload,
            "",
            False,
            rows,
            columns * workload.reads_data,
            stack=stack[0] if stack else None,
            nonzeros=case.rows.nnz if is_sparse(case.rows) else None,
            dtype=dtype,
            settings=case.settings,
            data=case.data,
        )
        self._unavailable = unavailable
        self._results = dict[Implementation, dict[str, Any]]()
        self.nbytes = 0
        try:
            spec = workload.make_spec(case.rows.astype(dtype, copy=False), **case.settings)
        except Exception as error:
            for backend in backends:
                self._results[
                    Implementation(LIBRARY_NAME, backend, int, (), failure=describe_error(error))
                ] = {}
            return
        self.nbytes = sum(2 * x.data.nbytes if is_sparse(x) else x.nbytes for x in spec.inputs)
        metric = _build_metric(spec, case.rows)
        columns = spec.inputs[0].shape[-1] * workload.reads_data
        lowered = {
            key: x for key, x in spec.effective_settings.items() if x < case.settings.get(key, x)
        }
        self._common = replace(
            self._common, columns=columns, metric=metric.description, lowered=lowered
        )
        for backend in backends:
            self._add_implementation(Peer(LIBRARY_NAME, spec.call), backend, spec, metric)
        devices = () if is_sparse(case.rows) else backends  # No peer can stream sparse rows.
        for peer in spec.peers if has_peers else ():
            for backend in _select_backends(peer, devices):
                self._add_implementation(peer, backend, spec, metric)

    @property
    def implementations(self) -> list[Implementation]:
        return list(self._results)

    def get_measurements(self, run: str) -> list[Measurement]:
        """Return each implementation's record. Karhunen's come first, and name the best peer."""
        common = replace(self._common, run=run)
        records = [
            _build_measurement(common, implementation, fields)
            for implementation, fields in self._results.items()
        ]
        peers = [m for m in records if not m.is_ours]
        karhunen_records = [_attach_best_peer(m, peers) for m in records if m.is_ours]
        for name, reason in self._unavailable.items():
            is_gpu = name.startswith(("cupy", "torch:cuda"))
            karhunen_records.append(replace(common, backend=name, is_gpu=is_gpu, failure=reason))
        return karhunen_records + peers

    def _add_implementation(
        self, entry: Peer, backend: Backend, spec: BenchmarkSpec, metric: ErrorMetric
    ) -> None:
        name = entry.name.format(library=str(backend).partition(":")[0])
        implementation = Implementation(name, backend, entry.call, spec.inputs)
        fields = self._results[implementation] = {"repeats": entry.repeats}
        with implementation.record_failure():
            inputs = implementation.transfer_inputs()
            if entry.landmark_counts and spec.max_error:
                attempts = _try_landmark_counts(implementation, inputs, entry, metric)
                fields["n_landmarks"], accuracy = _find_first_accurate(attempts, spec.max_error)
            else:
                result = implementation.warm_up(inputs)
                accuracy = metric.evaluate(result)
                if spec.max_error:
                    fields["n_landmarks"] = result[0].n_landmarks_
                del result
            if not all(math.isfinite(value or 0) for value in accuracy):
                raise ArithmeticError("The result is not finite.")
            fields |= accuracy._asdict()
            fields["peak_bytes"] = backend.measure_peak_bytes(partial(implementation.call, *inputs))


def _build_metric(spec: BenchmarkSpec, rows: Any) -> ErrorMetric:
    """Build the metric of `spec`, or a placeholder that says why there is no reference."""
    assert spec.make_metric is not None
    try:
        # Start from the rows again: casting the inputs would hide what rounding them lost.
        return spec.make_metric(rows.astype(np.float64, copy=False))
    except Exception as error:
        return ErrorMetric(
            f"unknown, as the reference failed: {describe_error(error)}", lambda _: Accuracy()
        )


def _select_backends(peer: Peer, backends: Sequence[Backend]) -> list[Backend]:
    if peer.runs_on == "gpu":
        return [backend for backend in backends if backend.is_gpu]
    return list(dict.fromkeys([HOST, *backends])) if peer.runs_on == "all" else [HOST]


def _try_landmark_counts(
    implementation: Implementation, inputs: Sequence[Any], peer: Peer, metric: ErrorMetric
) -> Iterator[tuple[int, Accuracy]]:
    """Run with increasing landmark counts, and yield each count with its accuracy."""
    deadline = time.perf_counter() + _MAX_SEARCH_SECONDS
    for count in peer.landmark_counts:
        implementation.call = partial(peer.call, count=count)
        yield count, metric.evaluate(implementation.warm_up(inputs))
        if time.perf_counter() > deadline:
            return


def _find_first_accurate(
    attempts: Iterator[tuple[int, Accuracy]], max_error: float
) -> tuple[int, Accuracy]:
    for count, accuracy in attempts:
        if accuracy.error is None:
            raise ArithmeticError("There is no reference by which to choose its landmarks.")
        if accuracy.error <= max_error:
            return count, accuracy
    raise ArithmeticError(
        f"It missed max_error={max_error:g}: {count:,} landmarks gave {accuracy.error:.1e}."
    )


def _build_measurement(
    common: Measurement, implementation: Implementation, fields: dict[str, Any]
) -> Measurement:
    backend = implementation.backend
    record = replace(common, name=implementation.name, backend=str(backend), is_gpu=backend.is_gpu)
    if implementation.failure is not None:
        return replace(record, failure=implementation.failure)
    times = [fields["repeats"] * statistics.median(calls) for calls in implementation.rounds]
    return replace(
        record,
        seconds=statistics.median(times),
        spread=(max(times) - min(times)) / 2 if len(times) > 1 else None,
        timings=implementation.rounds,
        control_timings=implementation.calibration_times,
        busy_cores=statistics.median(implementation.busy_cores)
        if implementation.busy_cores
        else None,
        transfer_seconds=statistics.median(implementation.transfers or [0.0]),
        transfer_timings=implementation.transfers,
        **fields,
    )


def _attach_best_peer(measurement: Measurement, peers: Sequence[Measurement]) -> Measurement:
    best = select_best_peer(measurement, peers)
    return replace(measurement, peer=best.name, peer_seconds=best.seconds) if best else measurement


def select_best_peer(measurement: Measurement, peers: Sequence[Measurement]) -> Measurement | None:
    """The fastest peer that is as accurate as `measurement`, or else the most accurate."""
    candidates = [
        m for m in peers if m.seconds and (not m.is_gpu or m.backend == measurement.backend)
    ]
    max_error = measurement.allowed_error(_MAX_ERROR_RATIO)
    # Errors within the allowance tie, and then the time decides.
    return min(
        candidates, key=lambda m: (max(m.error or 0, max_error), m.seconds or 0), default=None
    )
