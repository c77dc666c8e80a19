"""A report as text, Markdown and CSV."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from karhunen._tables import format_table
from karhunen.bench.measurement import DENSIFIED_SUFFIX, LIBRARY_NAME, Measurement, Run

if TYPE_CHECKING:
    from karhunen.bench.report import Report

_TEXT_COLUMNS = ("workload", "run", "dtype", "settings", "backend", "peer", "verdict", "against")


class Table(NamedTuple):
    """Rows of cells by heading, the notes under them, and the lines that end the page."""

    rows: Sequence[dict[str, str]]
    notes: Sequence[str]
    footer: Sequence[str]

    def to_text(self) -> str:
        lines = format_table(self._get_columns(), left_aligned=_TEXT_COLUMNS)
        return "\n".join([*lines, *self.notes, "", *self.footer])

    def to_markdown(self) -> str:
        columns = self._get_columns()
        rules = [":--" if heading in _TEXT_COLUMNS else "--:" for heading in columns]
        rows = [list(columns), rules, *zip(*columns.values(), strict=True)] if columns else []
        lines = ["| " + " | ".join(map(_format_markdown_cell, row)) + " |" for row in rows]
        return "\n".join([*lines, "", *(f"- {line}" for line in [*self.notes, *self.footer]), ""])

    def _get_columns(self) -> dict[str, list[str]]:
        """The columns that are not empty."""
        headings = self.rows[0] if self.rows else {}
        columns = {heading: [row[heading] for row in self.rows] for heading in headings}
        return {heading: cells for heading, cells in columns.items() if any(cells)}


def _format_markdown_cell(cell: str) -> str:
    escaped = cell.replace("|", "\\|")
    return f"*{escaped.strip()}*" if cell.startswith(" ") else escaped  # A peer's name is indented.


def format_significant(value: float | None, unit: float = 1, suffix: str = "") -> str:
    """value/unit to three significant digits, so that nothing but 0 prints as 0. None is blank."""
    if value is None:
        return ""
    value /= unit
    decimals = max(2 - math.floor(math.log10(float(f"{value:.2e}"))), 0) if value else 0
    return f"{value:,.{decimals}f}{suffix}"


def format_size(m: Measurement) -> str:
    shape = " x ".join(f"{length:,}" for length in m.shape)
    if m.nonzeros is not None:
        return f"{shape}, {100 * m.nonzeros / math.prod(m.shape):.2g}% full"
    return shape if m.columns else f"{shape} trials"


def format_error(m: Measurement) -> str:
    """The error, or a simulation's p-value. It is blank if there was no reference."""
    if m.law_p_value is not None:
        return f"p={m.law_p_value:.2g}"
    return "" if m.error is None else f"{m.error:.1e}" if m.error else "0"


def format_interval(low: float | None, high: float | None) -> str:
    return f"{format_significant(low)} to {format_significant(high)}" if low and high else ""


def format_settings(m: Measurement) -> str:
    """The settings as they were used, which a small input can have lowered."""
    return ", ".join(f"{name}={value}" for name, value in (m.settings | m.lowered).items())


def build_report_table(report: "Report") -> Table:
    """Each workload's largest size in each run. Its peers follow our backends, indented."""
    records = report.measurements + report.peers
    rows = []
    titles_by_metric = dict[str, list[str]]()
    for name, measurements in report.by_workload().items():
        for run in dict.fromkeys(m.run for m in measurements):
            size = max(m.size for m in measurements if m.run == run)
            shown = [m for m in records if (m.workload, m.run, m.size) == (name, run, size)]
            rows += [_format_cells(report, m) for m in shown if m.seconds]
            title = name + (f" ({format_settings(shown[0])})" if shown[0].settings else "")
            if metric := next((m.metric for m in shown if m.seconds), ""):
                titles_by_metric.setdefault(metric, []).append(title)
    notes = [
        f"{'; '.join(dict.fromkeys(titles))}: error is {description}."
        for description, titles in titles_by_metric.items()
    ]
    if scaled := dict.fromkeys(m.name for m in report.peers if m.repeats > 1):
        notes.append(f"Timed and tested on some of the trials, and scaled: {'; '.join(scaled)}.")
    if dense := dict.fromkeys(m.workload for m in records if DENSIFIED_SUFFIX in (m.data or "")):
        notes.append(f"Timed on a dense copy of the sparse data: {', '.join(dense)}.")
    notes += _describe_failures(records, len(report.runs) > 1)
    return Table(rows, notes, [_describe_run(report, run) for run in report.runs])


def _format_cells(report: "Report", m: Measurement) -> dict[str, str]:
    jobs = {other.job[2] for other in report.measurements if other.workload == m.workload}
    return {
        "workload": m.workload if m.is_ours else f"  {m.name}",
        "size": format_size(m),
        "run": m.run if len(report.runs) > 1 else "",
        "dtype": m.dtype if m.dtype != report.dtype else "",
        "settings": format_settings(m) if len(jobs) > 1 and m.is_ours else "",
        "backend": m.backend,
        "ms": format_significant(m.seconds, 1e-3),
        "+/-": f"{m.estimate().compute_margin():,.0%}",
        "copy ms": format_significant(m.transfer_seconds or None, 1e-3),
        "MiB": format_significant(m.peak_bytes, 2**20),
        "landmarks": f"{m.n_landmarks:,}" if m.n_landmarks else "",
        "error": format_error(m),
        "speed-up": format_significant(m.ratio, suffix="x"),
        "95% interval": format_interval(*_get_speed_up_interval(report, m)),
        "peer": m.peer,
        "wins from": _format_crossover(report, m),
    }


def _get_speed_up_interval(report: "Report", m: Measurement) -> tuple[float | None, float | None]:
    peer = report.peer_of(m) if m.ratio else None
    return m.speed_up_interval(peer) if peer else (None, None)


def _format_crossover(report: "Report", m: Measurement) -> str:
    has_cpu = any(not other.is_gpu and other.run == m.run for other in report.measurements)
    if not (m.is_gpu and has_cpu and m.is_ours):
        return ""
    size = report.crossover(m.workload, m.backend, m.run)
    return "larger" if size is None else f"{size:,}"


def _describe_failures(measurements: Iterable[Measurement], include_run: bool) -> Iterator[str]:
    """A line for each call that failed, at the largest size. One cause shares one line."""
    largest = {(m.run, m.workload, m.name, m.backend): m for m in measurements if m.failure}
    causes = dict[tuple[Any, ...], list[Measurement]]()
    for m in largest.values():
        causes.setdefault((m.run, m.name, m.backend, m.failure), []).append(m)
    for (run, name, backend, failure), failed in causes.items():
        subject = ", ".join(m.workload for m in failed) + (
            "" if name == LIBRARY_NAME else f" by {name}"
        )
        location = backend + (f" in {run}" if include_run else "")
        unit = "matrices" if failed[0].stack else "rows"
        size = f" on {failed[0].size:,} {unit}" if len(failed) == 1 else ""
        yield f"{subject} on {location} did not run{size}: {failure}"


def _describe_run(report: "Report", run: Run) -> str:
    label = f"{run.label}: " if len(report.runs) > 1 else ""
    date = f", on {run.date}" if run.date else ""
    machine = "; ".join(f"{name} {value}" for name, value in run.machine.items())
    return f"{label}In {run.parameters.get('dtype', report.dtype)}{date}. {machine}."


def format_report_csv(report: "Report") -> str:
    runs = {run.label: run for run in report.runs}
    records = [_build_record(report, m, runs[m.run]) for m in report.measurements + report.peers]
    return as_csv(records)


def as_csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]) if records else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _build_record(report: "Report", m: Measurement, run: Run) -> dict[str, Any]:
    def copy_fields(*names: str) -> dict[str, Any]:
        return {name: getattr(m, name) for name in names}

    peer = report.peer_of(m) if m.ratio else None
    low, high = m.interval or (None, None)
    ratio_low, ratio_high = _get_speed_up_interval(report, m)
    return {
        **copy_fields(
            "workload", "name", "backend", "dtype", "stack", "rows", "columns", "nonzeros"
        ),
        "settings": format_settings(m),
        "seconds": m.seconds,
        "seconds_low": low,
        "seconds_high": high,
        "rounds": len(m.timings) or None,
        **copy_fields("transfer_seconds", "peak_bytes", "n_landmarks", "error", "metric"),
        **copy_fields("law_distance", "law_p_value", "peer", "ratio"),
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "peer_error": peer.error if peer else None,
        **copy_fields("failure", "run"),
        "date": run.date,
        "cpu": run.machine.get("CPU"),
        "gpu": run.machine.get("GPU"),
    }
