"""A fitted model's scores and loadings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from karhunen._arguments import check_count
from karhunen._backend import asarray
from karhunen.plot._points import embedding, escape_mathtext, get_or_create_axes


def scores(
    model: Any,
    X: Any,
    *,
    color: Any = None,
    components: Sequence[int] = (0, 1),
    ax: Axes | None = None,
) -> Any:
    """Draw the scores of `X` on two components.

    Parameters
    ----------
    model : estimator
        A fitted PCA, kernel PCA or latent model.
    X : array of shape (n_samples, n_features)
        The rows to transform and draw.
    color : array of shape (n_samples,), optional
        A value for each row. Up to 20 labels get a legend, and more numbers a colour bar.
    components : sequence of int, default=(0, 1)
        The indices of the two components, from 0.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `model` is not fitted, or `components` does not hold two valid indices.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCA, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.scores(PCA(2).fit(X), X, color=y)
    >>> figure.axes[0].get_xlabel()
    'PC1 (92.5%)'
    >>> plt.close(figure)
    """
    labels = _build_component_labels(model, components, required_count=2)
    points = asarray(model.transform(X), "numpy")[:, list(components)]
    ax = get_or_create_axes(ax)
    embedding(points, color=color, ax=ax)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax.get_figure()


def loadings(
    model: Any,
    *,
    components: Sequence[int] | None = None,
    n_features: int = 20,
    ax: Axes | None = None,
) -> Any:
    """Draw a bar chart of the largest loadings.

    Parameters
    ----------
    model : estimator
        A fitted `PCA`, `ProbabilisticPCA` or `FactorAnalysis`.
    components : sequence of int, optional
        The indices of the components, from 0. By default, the first two.
    n_features : int, default=20
        The maximum number of features to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `model` has no `loadings_`, or an index in `components` is out of range.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCA, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.loadings(PCA(2).fit(X), n_features=1)
    >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
    ['x2']
    >>> plt.close(figure)
    """
    if components is None:
        components = range(min(2, getattr(model, "n_components_", 2)))
    labels = _build_component_labels(model, components)
    names, values = _select_largest_loadings(model, components, n_features)
    ax, height = get_or_create_axes(ax), 0.8 / len(labels)
    for j, label in enumerate(labels):
        ax.barh(np.arange(len(names)) - 0.4 + (j + 0.5) * height, values[:, j], height, label=label)
    ax.set_yticks(range(len(names)), names)
    ax.axvline(0, color="0.4", linewidth=1)
    ax.set(xlabel="loading", ylim=(len(names) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(labels), frameon=False)
    return ax.get_figure()


def biplot(
    model: Any,
    X: Any,
    *,
    color: Any = None,
    components: Sequence[int] = (0, 1),
    n_features: int = 8,
    ax: Axes | None = None,
) -> Any:
    """Draw the scores, with arrows for the largest loadings.

    The arrows share one scale, which is independent of that of the scores.

    Parameters
    ----------
    model : estimator
        A fitted `PCA`, `ProbabilisticPCA` or `FactorAnalysis`.
    X : array of shape (n_samples, n_features)
        The rows to transform and draw.
    color : array of shape (n_samples,), optional
        A value for each row. Up to 20 labels get a legend, and more numbers a colour bar.
    components : sequence of int, default=(0, 1)
        The indices of the two components, from 0.
    n_features : int, default=8
        The maximum number of arrows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `model` has no `loadings_`, or `components` does not hold two valid indices.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCA, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.biplot(PCA(2).fit(X), X, color=y)
    >>> figure.axes[0].get_ylabel()
    'PC2 (5.3%)'
    >>> plt.close(figure)
    """
    _build_component_labels(model, components, required_count=2)
    names, values = _select_largest_loadings(model, components, n_features)
    ax = get_or_create_axes(ax)
    figure = scores(model, X, color=color, components=components, ax=ax)
    tips = values * 0.9 * np.abs(ax.dataLim.extents).mean() / (np.hypot(*values.T).max() or 1)
    radius, label_angle = 1.04 * np.hypot(*tips.T).max(), -np.inf
    angles = np.arctan2(tips[:, 1], tips[:, 0])
    for angle, name, tip in sorted(zip(angles, names, map(tuple, tips), strict=True)):
        ax.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "->", "color": "0.2"})
        # Space the labels at least 0.08 radians apart on a circle, so that they do not overlap.
        label_angle = max(angle, label_angle + 0.08)
        x, y = radius * np.cos(label_angle), radius * np.sin(label_angle)
        label = ax.text(x, y, name, ha="left" if x >= 0 else "right", va="center", size=8)
        label.set(rotation=(np.degrees(label_angle) + 90) % 180 - 90, rotation_mode="anchor")
        label_extent = 1.1 + 0.045 * min(len(name), 30)  # The label's approximate end, in radii.
        ax.update_datalim([(label_extent * x, label_extent * y)])
    ax.autoscale_view()
    return figure


def _build_component_labels(
    model: Any, components: Sequence[int], required_count: int | None = None
) -> list[str]:
    if hasattr(model, "explained_variance_ratio_"):
        ratios = asarray(model.explained_variance_ratio_, "numpy")
        labels = [f"PC{j} ({ratio:.1%})" for j, ratio in enumerate(ratios, 1)]
    elif hasattr(model, "loadings_"):
        labels = [f"factor {j + 1}" for j in range(model.n_components_)]
    else:
        raise ValueError(
            f"model={model!r} must be a fitted PCA, KernelPCA, NystromKernelPCA, "
            "ProbabilisticPCA or FactorAnalysis."
        )
    if len(labels) < (required_count or 1):
        raise ValueError(
            f"model has {len(labels)} component(s). Fit {required_count or 1} or more."
        )
    if len(components) != (required_count or max(1, len(components))):
        raise ValueError(
            f"components={components!r} must hold {required_count or 'one or more'} indices."
        )
    bound = ("the last component's index", len(labels) - 1)
    return [labels[check_count("components", j, minimum=0, maximum=bound)] for j in components]


def _select_largest_loadings(
    model: Any, components: Sequence[int], count: int
) -> tuple[list[str], Any]:
    """Return the names and loadings of the `count` features of largest norm, in column order."""
    if not hasattr(model, "loadings_"):
        raise ValueError(f"model={model!r} has no loadings on the features. Use plot.scores.")
    values = asarray(model.loadings_, "numpy")[:, list(components)]
    names = model._columns or [f"x{j}" for j in range(len(values))]
    order = np.argsort(-np.linalg.norm(values, axis=1))
    selected = np.sort(order[: check_count("n_features", count)])
    return [escape_mathtext(names[j]) for j in selected], values[selected]
