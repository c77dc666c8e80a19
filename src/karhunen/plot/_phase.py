"""Plots of simulated phase transitions: curves, finite-size scaling and the diagram."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from karhunen.plot._points import get_or_create_axes
from karhunen.rmt import PhaseDiagram, PhaseTransition

_OVERLAP_LABEL = "squared cosine with the true direction"
_WINDOW_HALF_WIDTH = 4  # Of the rescaled strength, on each side of the threshold.


def phase_transition(
    result: PhaseTransition, axes: Sequence[Axes] | None = None, *, label: str | None = None
) -> Any:
    """Draw the simulated means, and the band between the outer quantiles.

    The asymptotic limits and the threshold are added if `result.has_limits`.

    Parameters
    ----------
    result : PhaseTransition
        The simulated curve.
    axes : sequence of matplotlib.axes.Axes, optional
        The two axes for the eigenvalue and the overlap. By default, those of a new figure. Pass
        those of an earlier figure to overlay curves.
    label : str, optional
        The curve's only legend entry. It may hold a formula between dollar signs.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `axes` does not hold two axes.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import phase_transition, plot
    >>> figure = plot.phase_transition(phase_transition(30, 10, [0, 1, 2], 20, random_state=0))
    >>> figure.axes[0].get_ylabel()
    'top eigenvalue'
    >>> plt.close(figure)
    """
    title = f"One spike in {result.model}: {result.n_trials:,} trials for each strength"
    axes = _get_or_create_panels(axes, title if label is None else None)
    model, levels = result.model, result.quantile_levels
    order = np.argsort(result.strengths)
    strengths = result.strengths[order]
    value = "top eigenvalue" if result.estimator is None else "variance along the estimate"
    limit_name = "asymptotic limit" if result.estimator is None else "PCA's asymptotic limit"
    panels = (
        (result.eigenvalue, model.eigenvalue_limit, value),
        (result.overlap, model.overlap_limit, _OVERLAP_LABEL),
    )
    # Matplotlib omits labels with a leading underscore, so a labelled curve has one legend entry.
    prefix = "" if label is None else "_"
    for ax, (curve, limit, quantity) in zip(axes, panels, strict=True):
        name = "mean" if label is None else label
        (points,) = ax.plot(strengths, curve.mean[order], "o", markersize=4, label=name)
        color = points.get_color()
        if len(levels) > 1:
            low, high = curve.quantiles.min(axis=0)[order], curve.quantiles.max(axis=0)[order]
            band = f"{prefix}{100 * levels.min():g}% to {100 * levels.max():g}% of trials"
            ax.fill_between(strengths, low, high, color=color, alpha=0.2, linewidth=0, label=band)
        if result.has_limits:
            color = "0.25" if label is None or result.estimator else color
            # Add the threshold to the grid, because the limit has a corner there.
            corner = np.clip(result.threshold, strengths[0], strengths[-1])
            grid = np.union1d(np.linspace(strengths[0], strengths[-1], 400), corner)
            ax.plot(grid, limit(grid), color=color, lw=1, label=prefix + limit_name)
            ax.axvline(result.threshold, color=color, lw=1, ls="--", label=f"{prefix}threshold")
        ax.set(xlabel="spike strength", ylabel=ax.get_ylabel() or quantity)
    axes[0].legend(loc="upper left", edgecolor="none", framealpha=1)
    axes[1].set_ylim(-0.02, 1.02)
    return axes[0].get_figure()


def finite_size(results: Iterable[PhaseTransition], axes: Sequence[Axes] | None = None) -> Any:
    """Draw curves of several sizes n, rescaled to coincide near the threshold.

    There the strength's window shrinks as n^(−1/3), the eigenvalue's distance from the edge as
    n^(−2/3), and the overlap as n^(−1/3).

    Parameters
    ----------
    results : iterable of PhaseTransition
        Curves that share a model and a ratio d/n.
    axes : sequence of matplotlib.axes.Axes, optional
        The two axes for the eigenvalue and the overlap. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `results` is empty, or a curve has no threshold or no strength near it.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import phase_transition, plot
    >>> curves = [phase_transition(n, n, [0.9, 1.1], 20, random_state=0) for n in (20, 40)]
    >>> figure = plot.finite_size(curves)
    >>> [text.get_text() for text in figure.axes[0].get_legend().texts]
    ['n = 20', 'n = 40']
    >>> plt.close(figure)
    """
    results = [results] if isinstance(results, PhaseTransition) else list(results)
    if not results or not all(result.has_limits for result in results):
        raise ValueError("results must hold one or more curves, each with a known threshold.")
    axes = _get_or_create_panels(axes, "Finite-size scaling at the threshold")
    for result in results:
        root = result.n_samples ** (1 / 3)
        x = root * (result.strengths / result.threshold - 1)
        indices = np.flatnonzero(np.abs(x) <= _WINDOW_HALF_WIDTH)
        if len(indices) == 0:
            max_distance = _WINDOW_HALF_WIDTH * result.threshold / root
            raise ValueError(
                f"The curve for n = {result.n_samples:,} has no strength near its threshold. Use "
                f"strengths within {max_distance:.2g} of {result.threshold:.4g}."
            )
        indices = indices[np.argsort(x[indices])]
        beyond_edge = result.eigenvalue.mean - result.model.eigenvalue_limit(0)
        for ax, y in zip(axes, (root**2 * beyond_edge, root * result.overlap.mean), strict=True):
            ax.plot(x[indices], y[indices], "o-", markersize=3, label=f"n = {result.n_samples:,}")
    quantities = ("$n^{2/3}$ (eigenvalue − edge)", "$n^{1/3}$ overlap")
    for ax, quantity in zip(axes, quantities, strict=True):
        ax.axvline(0, color="0.25", linestyle="--", linewidth=1)
        ax.set(xlabel="$n^{1/3}$ (strength / threshold − 1)", ylabel=quantity)
    axes[0].legend(loc="upper left", frameon=False)
    return axes[0].get_figure()


def phase_diagram(result: PhaseDiagram, ax: Axes | None = None) -> Any:
    """Draw the mean overlap over ratios and strengths, with the threshold.

    Parameters
    ----------
    result : PhaseDiagram
        The simulated grid.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import phase_diagram, plot
    >>> figure = plot.phase_diagram(phase_diagram(20, [0.5, 1], [0, 2], 5, random_state=0))
    >>> figure.axes[0].get_title()
    'n = 20: 5 trials a point'
    >>> plt.close(figure)
    """
    ax = get_or_create_axes(ax)
    ratios, columns = np.unique(result.ratios, return_index=True)
    strengths, rows = np.unique(result.strengths, return_index=True)
    overlaps = result.overlap_mean[columns][:, rows]
    x, y = _compute_cell_edges(ratios), _compute_cell_edges(strengths)
    mesh = ax.pcolormesh(x, y, overlaps.T, vmin=0, vmax=1)
    ax.figure.colorbar(mesh, ax=ax, label=_OVERLAP_LABEL)
    if np.isfinite(result.thresholds).all():
        style = "w--" if len(ratios) > 1 else "wo"
        ax.plot(ratios, result.thresholds[columns], style, label="PCA's threshold")
        ax.legend(loc="lower right", frameon=False, labelcolor="white")
    title = f"n = {result.n_samples:,}: {result.n_trials:,} trials a point"
    ax.set(xlabel="d / n", ylabel="spike strength", ylim=(y[0], y[-1]), title=title)
    return ax.get_figure()


def _compute_cell_edges(centres: Any) -> Any:
    """Return the edges around ascending `centres`. Matplotlib gives a single cell zero width."""
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([centres[0] / 10 or 0.1])
    return np.r_[centres[0] - halves[0], centres + np.append(halves, halves[-1])[: len(centres)]]


def _get_or_create_panels(axes: Sequence[Axes] | None, title: str | None) -> Sequence[Axes]:
    if axes is None:
        figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
        if title:
            figure.suptitle(title)
    if len(axes) != 2:
        raise ValueError(f"axes must hold 2 Axes, one for each panel, and it holds {len(axes)}.")
    return axes
