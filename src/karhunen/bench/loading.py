"""Reading a report from its JSON file, of this version or of 0.1.0."""

import json
import math
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from karhunen.bench.measurement import Measurement, Run
from karhunen.bench.report import FORMAT, Report

# Version 0.1.0 had one job for each workload, and did not record it.
_FORMAT_1_SETTINGS: dict[str, dict[str, Any]] = {
    "randomized_svd": {"k": 20},
    "double_center": {"kernel": "rbf"},
    "NystromKernelPCA": {"k": 10, "m": 500, "landmarks": "uniform", "kernel": "rbf"},
    "simulate_spiked": {"n": 300, "d": 100, "strength": 1, "noise": "gaussian"},
    "RandomFourierFeatures": {"k": 500},
    **{name: {"k": 10, "kernel": "rbf"} for name in ("top_eigh", "KernelPCA")},
    **{name: {"k": 10} for name in ("PCA", "ProbabilisticPCA", "FactorAnalysis")},
    **{name: {"k": 10} for name in ("PCR", "PLSRegression")},
    **{name: {"k": 2} for name in ("ClassicalMDS", "Isomap")},
    **{name: {"k": 100} for name in ("GaussianRandomProjection", "SparseRandomProjection")},
}
_FORMAT_1_METRIC = "the largest difference from the same call in float64, over the largest value"
_FAILED_PEER_SUFFIX = ", which failed"
_TEXT_FIELDS = ("workload", "backend", "peer", "name", "dtype", "metric", "run")
_NUMERIC_FIELDS = (
    *("rows", "columns", "stack", "nonzeros", "n_landmarks", "peak_bytes", "error", "law_p_value"),
    *("seconds", "spread", "peer_seconds", "transfer_seconds", "busy_cores"),
)


def load(path: str | PathLike[str]) -> Report:
    """Read a report that `Report.save`, `Report.to_json` or ``karhunen bench --out`` wrote.

    A file of version 0.1.0 has no date, raw timings or control, so its intervals are at least ±35%.
    It does not record which data was timed.

    Parameters
    ----------
    path : str or path-like
        The JSON file.

    Returns
    -------
    Report
        The saved report.

    Raises
    ------
    ValueError
        If the file is not a valid report, or has a newer format.
    OSError
        If the file cannot be read.

    Examples
    --------
    >>> import tempfile
    >>> from karhunen.bench import Report, load
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Report([], "float32", {}).save(f"{directory}/report.json")
    ...     load(f"{directory}/report.json").dtype
    'float32'
    """
    text = Path(path).read_bytes()
    try:
        content = json.loads(text)
        version = content.get("format", 1)
        if version in (1, FORMAT):
            return _parse_format_1(content) if version == 1 else _parse_current_format(content)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a report of karhunen bench: {reason}.") from None
    raise ValueError(
        f"{path} has format {version!r}, and this version reads up to {FORMAT}. Upgrade karhunen."
    )


def _parse_current_format(content: dict[str, Any]) -> Report:
    measurements, peers = (
        list(map(_parse_measurement, content[key])) for key in ("measurements", "peers")
    )
    runs = [
        Run(str(run["label"]), run["date"], dict(run["machine"]), dict(run["parameters"]))
        for run in content["runs"]
    ]
    if unknown := {m.run for m in measurements + peers} - {run.label for run in runs}:
        raise ValueError(f"it does not describe the run {unknown.pop()!r}")
    return Report(measurements, str(content["dtype"]), dict(content["machine"]), peers, runs)


def _parse_format_1(content: dict[str, Any]) -> Report:
    dtype, machine = str(content["dtype"]), dict(content["machine"])
    gpu_names = [text.partition(" on ")[2] for text in machine.values() if " on " in text]
    label = gpu_names[0] if gpu_names else machine["system"]
    measurements = [
        replace(
            m,
            dtype=dtype,
            settings=dict(_FORMAT_1_SETTINGS.get(m.workload, {})),
            metric="" if m.error is None else _FORMAT_1_METRIC,
            run=label,
        )
        for m in map(_parse_measurement, content["measurements"])
    ]
    peers = {(m.workload, m.rows): _build_format_1_peer(m) for m in measurements if m.peer}
    names = list(dict.fromkeys(m.workload for m in measurements))
    parameters = {
        "workloads": names,
        "backends": list(dict.fromkeys(m.backend for m in measurements)),
        "dtype": dtype,
        "rows": {
            name: sorted({m.rows for m in measurements if m.workload == name}) for name in names
        },
    }
    runs = [Run(label, None, machine, parameters)]
    return Report(measurements, dtype, machine, list(peers.values()), runs)


def _build_format_1_peer(measurement: Measurement) -> Measurement:
    return Measurement(
        measurement.workload,
        "numpy",
        False,
        measurement.rows,
        measurement.columns,
        seconds=measurement.peer_seconds,
        failure=None if measurement.peer_seconds else "The reason was not recorded.",
        name=measurement.peer.removesuffix(_FAILED_PEER_SUFFIX),
        dtype=measurement.dtype,
        settings=measurement.settings,
        run=measurement.run,
    )


def _parse_measurement(record: dict[str, Any]) -> Measurement:
    """Validate the fields of `record`, and ignore its derived values."""
    m = Measurement(**{f.name: record[f.name] for f in fields(Measurement) if f.name in record})
    for name in _TEXT_FIELDS:
        if not isinstance(getattr(m, name), str):
            raise ValueError(f"{name}={getattr(m, name)!r} is not text")
    for name in _NUMERIC_FIELDS:
        value = getattr(m, name)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ValueError(f"{name}={value!r} is not a number of at least 0")
    if not m.seconds and m.failure is None:
        raise ValueError(f"{m.workload} has neither a time nor a failure")
    if any(len(times) != 2 for times in m.control_timings):
        raise ValueError(f"{m.workload} has a round without two times of the control")
    rounds = [*m.timings, *m.control_timings]
    if not all(times and all(0 < t < math.inf for t in times) for times in rounds):
        raise ValueError(f"{m.workload} has a round without positive times")
    return replace(m, settings=dict(m.settings), lowered=dict(m.lowered))
