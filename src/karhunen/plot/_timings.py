"""A benchmark's times against the size of the input."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

if TYPE_CHECKING:
    from karhunen.bench import Measurement, Report

_PEER_MARKERS = "s^vDPX<>"
_PEER_DASHES = ("--", "-.", (0, (1, 1)))


def benchmark(report: Report) -> Any:
    """Draw time against size, with 95% intervals, in a panel for each job.

    Solid lines are karhunen's and dashed lines the peers', in the colour of their backend. A
    vertical line marks the size from which a GPU is faster than every CPU backend.

    Parameters
    ----------
    report : karhunen.bench.Report
        The measurements.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import bench, plot
    >>> timing = bench.Measurement("PCA", "numpy", False, 1000, 8, seconds=0.01)
    >>> figure = plot.benchmark(bench.Report([timing], "float32", {}))
    >>> figure.axes[0].get_xlabel()
    'rows'
    >>> plt.close(figure)
    """
    records = report.measurements + report.peers
    panels = _group_into_panels(records)
    series_keys = dict.fromkeys((m.run, m.backend) for m in records)
    colors = {key: f"C{j}" for j, key in enumerate(series_keys)}
    column_count = math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    figure_size = (1.2 + 3.4 * column_count, 0.8 + 3.3 * row_count)
    figure = plt.figure(figsize=figure_size, layout="constrained")
    lines = {}
    for position, measurements in enumerate(panels, 1):
        ax = figure.add_subplot(row_count, column_count, position, xscale="log", yscale="log")
        timed = [m for m in measurements if m.is_ours and m.seconds]
        for (run, backend), color in colors.items():
            if series := [m for m in timed if (m.run, m.backend) == (run, backend)]:
                label = backend if len(report.runs) == 1 else f"{backend}, {run}"
                lines[label] = _draw_series(ax, series, marker="o", color=color, zorder=3)
                first = series[0]
                if first.is_gpu and (size := report.crossover(first.workload, backend, run)):
                    ax.axvline(size, color=color, linestyle=":")
        _draw_peers(ax, [m for m in measurements if not m.is_ours and m.seconds], colors)
        _set_panel_labels(ax, measurements, report.dtype)
    has_gpu = any(m.is_gpu and m.seconds for m in records)
    figure.supylabel("seconds, transfer included" if has_gpu else "seconds", size="medium")
    if lines:
        labels = [f"karhunen on {label}" for label in lines]
        handles, ncols = lines.values(), min(len(lines), column_count)
        figure.legend(handles, labels, loc="outside upper center", ncols=ncols, frameon=False)
    return figure


def _group_into_panels(measurements: Sequence[Measurement]) -> list[list[Measurement]]:
    """Group the measurements by job. Runs share a panel only if their column counts are equal."""
    series: dict[Any, list[Measurement]] = {}
    for m in measurements:
        series.setdefault((m.job, m.run), []).append(m)
    panels: dict[Any, list[Measurement]] = {}
    for (job, _), group in series.items():
        panels.setdefault((job, _describe_input(group)), []).extend(group)
    return list(panels.values())


def _describe_input(measurements: Sequence[Measurement]) -> str:
    """Describe the dimensions that all sizes share. Kernel matrices and trials have none."""
    timed = [m for m in measurements if m.seconds] or measurements
    first = timed[0]
    if first.stack:
        return f"each {first.rows:,} × {first.columns:,}"
    if not first.columns or all(m.rows == m.columns for m in timed):
        return ""
    return f"{first.columns:,} {'columns' if first.nonzeros is None else 'sparse columns'}"


def _draw_series(ax: Any, measurements: Sequence[Measurement], **style: Any) -> Any:
    measurements = sorted(measurements, key=lambda m: m.size)
    seconds = np.array([m.seconds for m in measurements])
    bars = np.abs(np.array([m.interval for m in measurements]).T - seconds)
    totals = seconds + [m.transfer_seconds or 0 for m in measurements]
    sizes = [m.size for m in measurements]
    return ax.errorbar(sizes, totals, bars, markersize=3.5, capsize=2, **style)


def _draw_peers(ax: Any, peers: Sequence[Measurement], colors: dict[tuple[str, str], str]) -> None:
    names = dict.fromkeys(m.name for m in peers)
    markers = dict(zip(names, cycle(_PEER_MARKERS)))
    dashes = dict(zip(names, cycle(_PEER_DASHES)))
    lines: dict[str, Any] = {}
    for name, run, backend in dict.fromkeys((m.name, m.run, m.backend) for m in peers):
        series = [m for m in peers if (m.name, m.run, m.backend) == (name, run, backend)]
        style = {"color": colors[run, backend], "alpha": 0.65, "linewidth": 1, "fillstyle": "none"}
        container = _draw_series(ax, series, marker=markers[name], linestyle=dashes[name], **style)
        lines.setdefault(name, container[0])
    if lines:
        legend_position = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17)}
        ax.legend(
            lines.values(), lines, fontsize=7.5, frameon=False, handlelength=3.5, **legend_position
        )


def _set_panel_labels(ax: Any, measurements: Sequence[Measurement], default_dtype: str) -> None:
    largest = max(measurements, key=lambda m: m.size)
    settings = largest.settings | largest.lowered
    details = [_describe_input(measurements)]
    details += [f"{name}={value}" for name, value in settings.items()]
    if largest.dtype != default_dtype:
        details.append(largest.dtype)
    subtitle = textwrap.wrap(", ".join(filter(None, details)), 44)
    ax.set_title("\n".join([largest.workload, *subtitle]), size=9)
    ax.set_xlim(min(m.size for m in measurements) / 1.6, largest.size * 1.6)
    unit = "matrices" if largest.stack else "rows" if largest.columns else "trials"
    ax.set_xlabel(unit, size=9)
    for axis in (ax.xaxis, ax.yaxis):
        low, high = axis.get_view_interval()
        steps = (1,) if high > 300 * low else (1, 3) if high > 20 * low else (1, 2, 5)
        if high > 2.5 * low:
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_minor_formatter(NullFormatter())
        else:  # Label the minor ticks, because a short range may contain no major tick.
            axis.set_minor_formatter(FuncFormatter(_format_tick))
        axis.set_major_formatter(FuncFormatter(_format_tick))
    ax.grid(color="0.92", linewidth=0.6)
    ax.tick_params(which="both", labelsize=8)


def _format_tick(value: float, _: Any) -> str:
    return f"{value:,.10f}".rstrip("0").rstrip(".")
