"""The results of one or more benchmark runs."""

import json
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from karhunen._files import write_atomically
from karhunen.bench import tables
from karhunen.bench.comparison import DEFAULT_TOLERANCE, Comparison, compare_reports
from karhunen.bench.measurement import Measurement, Run

FORMAT = 2
"""The JSON format's version. Version 0.1.0 wrote format 1, which has no number in the file."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `run`, `load` or `merge`.

    Printing it shows each workload's largest size.

    Parameters
    ----------
    measurements : list of Measurement
        The measurements of karhunen, for each workload, size and backend.
    dtype : str
        The precision, or both if it merges runs of each.
    machine : dict
        The hardware and the versions that all its runs share.
    peers : list of Measurement, optional
        The measurements of the peers.
    runs : list of Run, optional
        The date, machine and parameters of each run.

    Examples
    --------
    >>> from karhunen.bench import Measurement, Report
    >>> timing = Measurement("PCA", "numpy", False, 1000, 8, seconds=0.01)
    >>> list(Report([timing], "float32", {}).by_workload())
    ['PCA']
    """

    measurements: list[Measurement]
    dtype: str
    machine: dict[str, str]
    peers: list[Measurement] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.runs:
            object.__setattr__(self, "runs", [Run("", None, self.machine, {})])

    def by_workload(self) -> dict[str, list[Measurement]]:
        """Group the measurements by workload.

        Returns
        -------
        dict of str to list of Measurement
            The measurements of each workload, in their original order.
        """
        names = dict.fromkeys(m.workload for m in self.measurements)
        return {name: [m for m in self.measurements if m.workload == name] for name in names}

    def peer_of(self, ours: Measurement) -> Measurement | None:
        """Find the peer that `ours.ratio` refers to.

        Parameters
        ----------
        ours : Measurement
            One of `measurements`.

        Returns
        -------
        Measurement or None
            The peer's record, with its error and its memory, or None if there is no peer.
        """
        key = ours.run, ours.job, ours.shape, ours.peer, ours.peer_seconds
        matches = (p for p in self.peers if (p.run, p.job, p.shape, p.name, p.seconds) == key)
        return next(matches, None)

    def crossover(self, workload: str, backend: str, run: str | None = None) -> int | None:
        """Find the smallest size from which a GPU, transfer included, beats every CPU backend.

        Parameters
        ----------
        workload : str
            The workload's name.
        backend : str
            The GPU backend's name.
        run : str, optional
            The run's label in a merged report. By default, the first run with that backend.

        Returns
        -------
        int or None
            The size, or None if the GPU is not faster at the largest size.

        Raises
        ------
        KeyError
            If the report has no such workload.
        """
        timed = [m for m in self.by_workload()[workload] if m.seconds]
        if run is None:
            run = next((m.run for m in timed if m.backend == backend), None)
        timed = [m for m in timed if m.run == run]
        min_size = None
        for m in sorted((m for m in timed if m.backend == backend), key=lambda m: -m.size):
            cpu_seconds = [r.seconds or 0 for r in timed if r.size == m.size and not r.is_gpu]
            if not cpu_seconds or (m.seconds or 0) + (m.transfer_seconds or 0) >= min(cpu_seconds):
                break
            min_size = m.size
        return min_size

    def compare(self, old: "Report", tolerance: float = DEFAULT_TOLERANCE) -> Comparison:
        """Divide these times by those of `old`, for each job, size and backend in both.

        Parameters
        ----------
        old : Report
            The baseline.
        tolerance : float, default=0.1
            The slowdown to accept, as a fraction.

        Returns
        -------
        Comparison
            A ratio and a verdict for each pair of measurements.

        Raises
        ------
        ValueError
            If `tolerance` is negative, or the reports have no measurement in common.
        """
        return compare_reports(self, old, tolerance)

    def to_json(self) -> str:
        """Serialize the whole report, with each GPU's crossover.

        Returns
        -------
        str
            JSON in the format that `load` reads.
        """
        gpus = dict.fromkeys(m.backend for m in self.measurements if m.is_gpu)
        content = {
            "format": FORMAT,
            "machine": self.machine,
            "dtype": self.dtype,
            "runs": [asdict(run) for run in self.runs],
            "measurements": [
                asdict(m) | {"ratio": m.ratio, "interval": m.interval} for m in self.measurements
            ],
            "peers": [asdict(m) | {"interval": m.interval} for m in self.peers],
            "gpu_wins_from_rows": {
                name: {gpu: self.crossover(name, gpu) for gpu in gpus}
                for name in self.by_workload()
            },
        }
        return json.dumps(content, indent=1)

    def to_markdown(self) -> str:
        """Format the printed table and its notes as Markdown.

        Returns
        -------
        str
            The table of each workload's largest size.
        """
        return tables.build_report_table(self).to_markdown()

    def to_csv(self) -> str:
        """Format every measurement as CSV, those of the peers included.

        Returns
        -------
        str
            A header and a line for each measurement, in seconds and bytes.
        """
        return tables.format_report_csv(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report to a file.

        Parameters
        ----------
        path : str or path-like
            A .json, .md or .csv file. Only JSON can be loaded again.

        Raises
        ------
        ValueError
            If `path` has another suffix.
        OSError
            If the file cannot be written.
        """
        writers = {".json": self.to_json, ".md": self.to_markdown, ".csv": self.to_csv}
        path = Path(path)
        if path.suffix.lower() not in writers:
            raise ValueError(f"{path} must name a .json, .md or .csv file.")
        with write_atomically(path) as partial:
            partial.write_text(writers[path.suffix.lower()](), encoding="utf-8")

    def plot(self) -> Any:
        """Draw time against size, in a panel for each workload.

        Returns
        -------
        matplotlib.figure.Figure
            The figure of `karhunen.plot.benchmark`.
        """
        from karhunen.plot import benchmark

        return benchmark(self)

    def __repr__(self) -> str:
        return tables.build_report_table(self).to_text()


def merge(*reports: Report) -> Report:
    """Combine the runs of several reports, such as those of two machines.

    A repeated label gets a number. A repeated run is omitted.

    Parameters
    ----------
    *reports : Report
        The reports to combine.

    Returns
    -------
    Report
        A report with every distinct run.

    Raises
    ------
    ValueError
        If no report is given.

    Examples
    --------
    >>> from karhunen.bench import Measurement, Report, merge
    >>> def make_report(seconds):
    ...     timing = Measurement("PCA", "numpy", False, 1000, 8, seconds=seconds)
    ...     return Report([timing], "float32", {})
    >>> len(merge(make_report(1.0), make_report(2.0)).runs)
    2
    """
    if not reports:
        raise ValueError("merge needs at least one report.")
    runs, measurements, peers = list[Run](), list[Measurement](), list[Measurement]()
    seen = []
    for report in reports:
        for run in report.runs:
            run_measurements = [m for m in report.measurements if m.run == run.label]
            identity = run.date, [(m.seconds, m.failure) for m in run_measurements]
            if identity in seen:
                continue
            seen.append(identity)
            candidates = [run.label, *(f"{run.label} ({j + 2})" for j in range(len(runs)))]
            label = next(
                candidate
                for candidate in candidates
                if all(candidate != existing.label for existing in runs)
            )
            runs.append(replace(run, label=label))
            measurements += [replace(m, run=label) for m in run_measurements]
            peers += [replace(m, run=label) for m in report.peers if m.run == run.label]
    shared = {
        name: value
        for name, value in runs[0].machine.items()
        if all(run.machine.get(name) == value for run in runs)
    }
    dtypes = {dtype for report in reports for dtype in report.dtype.split(" and ")}
    return Report(measurements, " and ".join(sorted(dtypes)), shared, peers, runs)
