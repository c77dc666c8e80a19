"""Comparing two reports, to catch a slowdown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from karhunen._arguments import check_number
from karhunen.bench import calibration
from karhunen.bench.intervals import CONFIDENCE_LEVEL, Estimate
from karhunen.bench.machine import BACKGROUND_LOAD_KEY
from karhunen.bench.measurement import Measurement
from karhunen.bench.tables import (
    Table,
    as_csv,
    format_error,
    format_interval,
    format_settings,
    format_significant,
    format_size,
)

if TYPE_CHECKING:
    from karhunen.bench.report import Report

DEFAULT_TOLERANCE = 0.1
# "same" requires an interval that excludes a slowdown of this many tolerances.
_MAX_INTERVAL_TOLERANCES = 3
# The fraction of a change in load that affects a call and the control differently.
_CALIBRATION_MISMATCH = 0.3
_ERROR_GROWTH = 10

Verdict = Literal["slower", "faster", "same", "unsure", "fails"]


@dataclass(frozen=True)
class Change:
    """One job at one size on one backend, in the new report and in the old.

    Parameters
    ----------
    new, old : Measurement
        The two measurements.
    verdict : {"slower", "faster", "same", "unsure", "fails"}
        "slower" or "faster" for a significant change beyond the tolerance. "same" if `ratio` is at
        most 1 + tolerance and `high` at most 1 + 3 × tolerance. "fails" if the call now raises.
        Otherwise "unsure".
    ratio, low, high : float or None
        The new time over the old and over `load`, and its 95% interval. The error includes 30% of
        the change in load.
    load : float or None
        The slowdown of the machine itself, measured by the control. It is None on a GPU, with under
        three rounds, or if the CPU, system, BLAS, thread count, Python or NumPy differ.

    Examples
    --------
    >>> from karhunen.bench import Measurement, Report
    >>> def make_report(seconds):
    ...     timing = Measurement("PCA", "numpy", False, 1000, 8, seconds=seconds)
    ...     return Report([timing], "float32", {})
    >>> (change,) = make_report(2.0).compare(make_report(1.0)).changes
    >>> change.verdict, change.ratio
    ('slower', 2.0)
    """

    new: Measurement
    old: Measurement
    verdict: Verdict
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    load: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `Report.compare`.

    Printing it shows every change. Among many ratios, some 95% intervals miss by chance, so
    "slower" and "faster" require significance after Bonferroni's correction for the number of
    ratios.

    Parameters
    ----------
    changes : list of Change
        One for each pair with the same workload, settings, dtype, data, shape and backend.
    tolerance : float
        The accepted slowdown, as a fraction.
    notes : list of str
        The differences between the machines, the measurements that were not compared, and each
        error that grew tenfold and exceeds its tolerance.

    Examples
    --------
    >>> from karhunen.bench import Measurement, Report
    >>> def make_report(seconds):
    ...     timing = Measurement("PCA", "numpy", False, 1000, 8, seconds=seconds)
    ...     return Report([timing], "float32", {})
    >>> make_report(0.5).compare(make_report(1.0)).regressions
    []
    """

    changes: list[Change]
    tolerance: float
    notes: list[str]

    @property
    def regressions(self) -> list[Change]:
        """The changes whose verdict is "slower" or "fails"."""
        return [change for change in self.changes if change.verdict in ("slower", "fails")]

    def to_markdown(self) -> str:
        """Format the printed table and its notes as Markdown.

        Returns
        -------
        str
            A table with a row for each change.
        """
        return self._build_table().to_markdown()

    def to_csv(self) -> str:
        """Format the changes as CSV.

        Returns
        -------
        str
            A header and a line for each change, in seconds.
        """
        return as_csv([_build_record(change) for change in self.changes])

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _build_table(self) -> Table:
        has_runs = len({(change.new.run, change.old.run) for change in self.changes}) > 1
        verdicts = [change.verdict for change in self.changes]
        counts = ", ".join(
            f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts)
        )
        footer = [f"At a tolerance of {100 * self.tolerance:g}%: {counts}."]
        if "unsure" in verdicts:
            footer.append("To settle an unsure one, give both runs more time or fewer jobs.")
        return Table(
            [_format_cells(change, has_runs) for change in self.changes], self.notes, footer
        )


def check_tolerance(tolerance: Any) -> float:
    if check_number("tolerance", tolerance) < 0:
        raise ValueError(f"tolerance={tolerance!r} must be at least 0. Pass 0.1 for 10%.")
    return float(tolerance)


def compare_reports(new: "Report", old: "Report", tolerance: float) -> Comparison:
    tolerance = check_tolerance(tolerance)
    pairs = [(m, before) for m in new.measurements for before in _find_matches(m, new, old)]
    if not pairs:
        raise ValueError(
            "The reports have nothing in common to compare. Time the same workloads on the same "
            "data, with the same sizes, dtype, settings and backends."
        )
    joint_level = 1 - (1 - CONFIDENCE_LEVEL) / len(pairs)
    changes = []
    for m, before in pairs:
        calibrated = _compute_calibrated_ratio(
            m, before, _get_machine(new, m), _get_machine(old, before)
        )
        changes.append(_compute_change(m, before, calibrated, tolerance, joint_level))
    return Comparison(changes, tolerance, list(dict.fromkeys(_generate_notes(new, old, changes))))


def _find_matches(m: Measurement, new: "Report", old: "Report") -> list[Measurement]:
    """Return the old measurements of the same job, preferring those on the same hardware."""
    matches = [
        before
        for before in old.measurements
        if before.seconds
        and (before.backend, before.size, before.workload) == (m.backend, m.size, m.workload)
        and (before.dtype, before.settings) == (m.dtype, m.settings)
        and (before.data is None or m.data is None or before.data == m.data)
        and (before.shape == m.shape or m.failure is not None)
    ]

    def get_hardware(report: "Report", one: Measurement) -> list[str | None]:
        return [_get_machine(report, one).get(name) for name in ("CPU", "GPU", "system")]

    return [one for one in matches if get_hardware(old, one) == get_hardware(new, m)] or matches


def _get_machine(report: "Report", m: Measurement) -> dict[str, str]:
    return next(run.machine for run in report.runs if run.label == m.run)


def _compute_change(
    new: Measurement,
    old: Measurement,
    calibrated: Estimate | None,
    tolerance: float,
    joint_level: float,
) -> Change:
    if not (new.seconds and old.seconds):
        return Change(new, old, "fails")
    ratio = calibrated or new.estimate().divide_by(old.estimate())
    load = new.seconds / old.seconds / ratio.value if calibrated else None
    return Change(
        new,
        old,
        _classify_ratio(ratio, tolerance, joint_level),
        ratio.value,
        *ratio.compute_interval(),
        load,
    )


def _compute_calibrated_ratio(
    new: Measurement, old: Measurement, new_machine: dict[str, str], old_machine: dict[str, str]
) -> Estimate | None:
    """Return the ratio corrected for load, or None if the controls are not comparable."""
    if any(new_machine.get(name) != old_machine.get(name) for name in calibration.MACHINE_KEYS):
        return None
    busy_cores = max(new.busy_cores or 0, old.busy_cores or 0)  # Load only ever lowers it.
    fraction = calibration.estimate_parallel_fraction(
        busy_cores, int(new_machine.get("threads", 1))
    )
    new_time, old_time = new.over_control(fraction), old.over_control(fraction)
    if new_time is None or old_time is None:
        return None
    serial, parallel = np.log(np.median(new.control_timings, 0) / np.median(old.control_timings, 0))
    mismatch = math.hypot(serial + fraction * (parallel - serial), parallel - serial)
    return new_time.divide_by(old_time).add_uncertainty(_CALIBRATION_MISMATCH * mismatch)


def _classify_ratio(ratio: Estimate, tolerance: float, joint_level: float) -> Verdict:
    joint_low, joint_high = ratio.compute_interval(joint_level)
    if ratio.value > 1 + tolerance:
        return "slower" if joint_low > 1 else "unsure"
    if ratio.value < 1 / (1 + tolerance) and joint_high < 1:
        return "faster"
    return (
        "same"
        if ratio.compute_interval()[1] <= 1 + _MAX_INTERVAL_TOLERANCES * tolerance
        else "unsure"
    )


def _generate_notes(new: "Report", old: "Report", changes: list[Change]) -> Iterator[str]:
    for change in changes:
        m, previous = change.new, change.old
        if change.verdict == "fails":
            yield f"{m.workload} on {m.backend} fails: {m.failure}"
        elif m.metric == previous.metric and (m.error or 0) > previous.allowed_error(_ERROR_GROWTH):
            errors = f"was {format_error(previous)}, and is {format_error(m)}"
            yield f"The error of {m.workload} on {m.backend} at {format_size(m)} {errors}."
        new_machine, old_machine = _get_machine(new, m), _get_machine(old, previous)
        for side, machine in (("new", new_machine), ("old", old_machine)):
            if BACKGROUND_LOAD_KEY in machine:
                load = f"{BACKGROUND_LOAD_KEY} {machine[BACKGROUND_LOAD_KEY]}"
                yield f"In the {side} run, {load}, so a verdict may be wrong."
        for name in new_machine:
            if (
                name != BACKGROUND_LOAD_KEY
                and old_machine.get(name, new_machine[name]) != new_machine[name]
            ):
                yield f"{name} was {old_machine[name]}, and is {new_machine[name]}."
    if any(change.load for change in changes):
        yield "load is how much slower the machine itself ran, by a control. new/old leaves it out."
    if any(change.ratio and not change.load for change in changes):
        yield "Where no load is given, a busier machine counts as a slowdown."
    for report, side in ((new, "new"), (old, "old")):
        compared = {id(getattr(change, side)) for change in changes}
        if unmatched := [m for m in report.measurements if m.seconds and id(m) not in compared]:
            names = ", ".join(dict.fromkeys(m.workload for m in unmatched))
            yield f"{len(unmatched)} time(s) in the {side} report were not compared: {names}."


def _format_cells(change: Change, has_runs: bool) -> dict[str, str]:
    new, old = change.new, change.old
    return {
        "workload": new.workload,
        "size": format_size(old),
        "backend": new.backend,
        "run": new.run if has_runs else "",
        "against": old.run if has_runs else "",
        "old ms": format_significant(old.seconds, 1e-3),
        "new ms": format_significant(new.seconds, 1e-3),
        "load": format_significant(change.load, suffix="x"),
        "new/old": format_significant(change.ratio, suffix="x"),
        "95% interval": format_interval(change.low, change.high),
        "verdict": change.verdict,
    }


def _build_record(change: Change) -> dict[str, Any]:
    new, old = change.new, change.old
    identity = ("workload", "backend", "dtype", "stack", "rows", "columns")
    return {
        **{name: getattr(old, name) for name in identity},
        "settings": format_settings(old),
        "old_run": old.run,
        "new_run": new.run,
        "old_seconds": old.seconds,
        "new_seconds": new.seconds,
        **{name: getattr(change, name) for name in ("load", "ratio", "low", "high", "verdict")},
    }
