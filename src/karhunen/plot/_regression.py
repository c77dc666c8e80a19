"""A fitted regression's shrinkage and validation curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from karhunen._backend import asarray
from karhunen.plot._points import get_or_create_axes


def shrinkage(*models: Any, ax: Axes | None = None) -> Any:
    """Draw the factor by which each model shrinks each principal direction.

    A factor is the ratio of the model's coefficient to that of least squares.

    Parameters
    ----------
    *models : estimator
        Fitted `PCR`, `Ridge` or `PLSRegression` models.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If there is no model, or one is not fitted or is a PLS of several responses.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCR, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.shrinkage(PCR(2).fit(X, y))
    >>> figure.axes[0].lines[0].get_label()
    'PCR, k = 2'
    >>> plt.close(figure)
    """
    if not models or any(_check_fitted(model).shrinkage_factors_ is None for model in models):
        raise ValueError(
            f"models={models!r} must be one or more regressions. PLS has factors only for one "
            "response."
        )
    ax = get_or_create_axes(ax)
    for model in models:
        factors = asarray(model.shrinkage_factors_, "numpy")
        size = f"df = {model.df_:.3g}" if hasattr(model, "df_") else f"k = {model.n_components_}"
        label = f"{type(model).__name__}, {size}"
        marker = "o" if len(factors) <= 60 else ""
        ax.plot(np.arange(1, len(factors) + 1), factors, marker=marker, markersize=4, label=label)
    ax.axhline(1, color="0.7", linewidth=1, zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="principal component", ylabel="shrinkage factor")
    ax.legend()
    return ax.get_figure()


def validation_curve(model: Any, *, ax: Axes | None = None) -> Any:
    """Draw the cross-validated error for each penalty or number of components.

    The band extends one standard error over the folds to each side of the mean.

    Parameters
    ----------
    model : estimator
        A `PCR`, `Ridge` or `PLSRegression` fitted with `cv`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `model` is not fitted, or was fitted with `cv=None`.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCR, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.validation_curve(PCR(cv=5).fit(X, y))
    >>> figure.axes[0].lines[0].get_label()
    'mean of 5 folds'
    >>> plt.close(figure)
    """
    if _check_fitted(model).mse_path_ is None:
        raise ValueError(f"model={model!r} was fitted without cv. Set cv=5, and fit again.")
    errors = asarray(model.mse_path_, "numpy")
    ax = get_or_create_axes(ax)
    if hasattr(model, "alphas_"):
        values = asarray(model.alphas_, "numpy")
        selected = model.alpha_
        if values.all():
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=values[values > 0].min(initial=1))
        ax.set_xlabel("penalty")
    else:
        values = np.arange(len(errors))
        selected = model.n_components_
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel("components")
    order = np.argsort(values)
    fold_count = errors.shape[1]
    values, errors = values[order], errors[order]
    mean = errors.mean(1)
    margin = errors.std(1) / np.sqrt(max(1, fold_count - 1))
    ax.plot(values, mean, label=f"mean of {fold_count} folds")
    ax.fill_between(values, mean - margin, mean + margin, alpha=0.25, linewidth=0)
    ax.axvline(selected, color="0.4", linestyle="--", label=f"chosen: {selected:.3g}")
    ax.set(
        ylabel="held-out mean squared error",
        yscale="log" if 0 < 20 * mean.min() < mean.max() else "linear",
    )
    ax.legend()
    return ax.get_figure()


def _check_fitted(model: Any) -> Any:
    if not hasattr(model, "shrinkage_factors_"):
        raise ValueError(f"model={model!r} must be a fitted PCR, Ridge or PLSRegression.")
    return model
