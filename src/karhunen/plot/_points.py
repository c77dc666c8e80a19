"""The scatter plot of an embedding, and helpers that the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from karhunen._backend import asarray

_MAX_GROUPS = 20
_MAX_POINTS = 100_000


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, since matplotlib would typeset the text between them as a formula."""
    return str(text).replace("$", r"\$")


def embedding(
    points: Any, *, color: Any = None, legend_title: str | None = None, ax: Axes | None = None
) -> Any:
    """Draw a scatter plot of the first two columns of `points`.

    A single column is drawn against the row index. Above 100,000 rows, a random sample is drawn.

    Parameters
    ----------
    points : array of shape (n_samples, n_components)
        The coordinates.
    color : array of shape (n_samples,), optional
        A value for each row. Up to 20 labels get a legend, and more numbers a colour bar.
    legend_title : str, optional
        The title of the legend or the colour bar.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `points` is not a non-empty matrix, or `color` does not have one value for each row.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.embedding(X, color=y)
    >>> [text.get_text() for text in figure.axes[0].get_legend().texts]
    ['0', '1', '2']
    >>> plt.close(figure)
    """
    points = asarray(points, "numpy")
    if points.ndim != 2 or 0 in points.shape:
        raise ValueError(f"points must have the shape (n, k), not {points.shape}.")
    n = len(points)
    if color is not None and (color := asarray(color, "numpy")).shape != (n,):
        raise ValueError(f"color must have one value for each of {n} rows, not {color.shape}.")
    # Draw the rows in random order, so that no group hides all the others.
    indices = np.random.default_rng(0).choice(n, min(n, _MAX_POINTS), replace=False)
    if color is None:
        indices = np.sort(indices)
    ax = get_or_create_axes(ax)
    if points.shape[1] == 1:
        x, y = indices, points[indices, 0]
        ax.set(xlabel="row", ylabel="component 1")
    else:
        x, y = points[indices, 0], points[indices, 1]
        ax.set(xlabel="component 1", ylabel="component 2")
        ax.set_aspect("equal", "datalim")
    size = np.clip(20_000 / len(indices), 1, 18)
    title = legend_title and escape_mathtext(legend_title)
    style: dict[str, Any] = {"s": size, "linewidths": 0, "alpha": 0.8, "rasterized": n > 5000}
    if color is None:
        ax.scatter(x, y, **style)
    elif color.dtype.kind in "iuf" and len(np.unique(color)) > _MAX_GROUPS:
        palette = colormaps["viridis"].with_extremes(bad="0.7")
        collection = ax.scatter(x, y, c=color[indices], cmap=palette, plotnonfinite=True, **style)
        ax.figure.colorbar(collection, ax=ax, label=title)
    else:
        labels = color[indices].astype(str) if color.dtype == object else color[indices]
        groups, group_indices = np.unique(labels, return_inverse=True)
        palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
        ax.scatter(x, y, c=palette(group_indices % 20), **style)
        if len(groups) <= _MAX_GROUPS:
            handles = [ax.scatter([], [], s=18, color=palette(j)) for j in range(len(groups))]
            names = [escape_mathtext(f"{g:.12g}" if color.dtype.kind == "f" else g) for g in groups]
            ax.legend(
                handles, names, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
            )
    if n > len(indices):
        ax.set_title(f"{len(indices):,} of {n:,} rows", size="medium")
    return ax.get_figure()
