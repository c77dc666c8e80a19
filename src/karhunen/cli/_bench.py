"""`karhunen bench`."""

from argparse import Namespace
from typing import Any

from karhunen import bench
from karhunen._data.inputs import get_stored_data
from karhunen.bench.comparison import DEFAULT_TOLERANCE, check_tolerance
from karhunen.bench.plan import get_accepted_settings
from karhunen.cli._arguments import RUN_OPTIONS, get_explicit_options
from karhunen.cli._files import read_input
from karhunen.cli._outputs import IMAGE_SUFFIXES, reserve_outputs

REGRESSION_EXIT_STATUS = 3
"""The exit status for a regression. 1 is an error, and 2 a usage error."""

# The parameters of a saved run that an option on the command line overrides.
_OVERRIDDEN_PARAMETERS = {
    "scale": ["rows"],
    "n_sizes": ["rows"],
    "shape": ["rows"],
    "max_error": ["n_landmarks"],
    "n_landmarks": ["max_error"],
    "precision": ["rounds"],
    "max_seconds": ["rounds"],
}


def run_bench(options: Namespace) -> list[str]:
    """Time the workloads or load their times, write the files, and return the summary.

    After a regression it prints the summary itself, and exits with `REGRESSION_EXIT_STATUS`.
    """
    if options.tolerance is not None and not options.compare:
        raise ValueError("--tolerance is for --compare. Name the old report.")
    tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    check_tolerance(tolerance)
    old = bench.load(options.compare) if options.compare else None
    if old and options.out and options.out.exists() and options.out.samefile(options.compare):
        raise ValueError(f"--out {options.out} is also --compare. Choose another name.")
    mismatch = None
    suffixes = {"out": [".json"], "table": [".md", ".csv"], "plot": [*IMAGE_SUFFIXES]}
    with reserve_outputs(options, **suffixes) as files:
        if not options.load:
            report, messages = _run_benchmarks(options, old)
        elif get_explicit_options(options, RUN_OPTIONS) or options.data or options.example:
            raise ValueError("--load times nothing. Leave out the data and the options of the job.")
        else:
            report, messages = bench.merge(*map(bench.load, options.load)), []
        if options.out:
            files["out"].write_text(report.to_json())
        if options.plot:
            files["plot"].write_figure(report.plot())
        try:
            comparison = report.compare(old, tolerance) if old else None
        except ValueError as error:  # Defer the error, so that the measurements are still written.
            comparison, mismatch = None, error
        result = comparison or report
        if options.table:
            is_csv = options.table.suffix.lower() == ".csv"
            files["table"].write_text(result.to_csv() if is_csv else result.to_markdown())
    written = [f"Wrote {path}." for path in (options.out, options.table, options.plot) if path]
    lines = [*messages, str(result), *written]
    if mismatch or (comparison and comparison.regressions):
        print(*lines, sep="\n")
        raise mismatch or SystemExit(REGRESSION_EXIT_STATUS)
    return lines


def _run_benchmarks(options: Namespace, old: bench.Report | None) -> tuple[bench.Report, list[str]]:
    """Return the report, and the messages on how the data was read."""
    arguments = (
        _restore_arguments(old, options) if old else get_explicit_options(options, RUN_OPTIONS)
    )
    data = read_input(options) if options.data or options.example else None
    report = bench.run(data and get_stored_data(data.rows), **arguments)
    if not old and all(m.failure for m in report.measurements):
        raise ValueError(f"Nothing could be timed. {report.measurements[-1].failure}")
    return report, data.messages[1:] if data else []


def _restore_arguments(old: bench.Report, options: Namespace) -> dict[str, Any]:
    """Return the arguments of the last run in `old`, overridden by the explicit options."""
    explicit, last = get_explicit_options(options, RUN_OPTIONS), old.runs[-1]
    has_user_data = any(m.is_of_own_data for m in old.measurements if m.run == last.label)
    if has_user_data and not (options.data or options.example):
        raise ValueError(f"{options.compare} timed a file of data. Name the same file again.")
    dropped = {name for option in explicit for name in _OVERRIDDEN_PARAMETERS.get(option, [])}
    if "workloads" in explicit:
        accepted = get_accepted_settings(explicit["workloads"])
        dropped |= get_accepted_settings(bench.WORKLOADS) - accepted
    saved = {name: last.parameters[name] for name in RUN_OPTIONS if name in last.parameters}
    return {name: value for name, value in saved.items() if name not in dropped} | explicit
