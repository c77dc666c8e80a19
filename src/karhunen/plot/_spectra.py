"""Plots of the eigenvalues of data, compared with those of noise."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from karhunen._arguments import Seed, check_count
from karhunen._backend import Floats, asarray
from karhunen.plot._points import get_or_create_axes
from karhunen.rmt import MarchenkoPastur, SpikedDraws, SpikedModel, TracyWidom, select_rank

# Use a logarithmic axis above this ratio of variances, because a linear one hides the small ones.
_LOG_SCALE_RATIO = 20
_MAX_HISTOGRAMS = 5
_ZERO_EIGENVALUE_RATIO = 1e-12  # Eigenvalues under this fraction of the first are 0.


def scree(
    X: Any,
    n_components: int = 20,
    *,
    method: str = "sign-flip",
    standardize: bool = False,
    random_state: Seed = 0,
    ax: Axes | None = None,
) -> Any:
    """Draw the leading eigenvalues, with the thresholds of a `select_rank` rule.

    Filled points are those that the rule counts as signal. The axis is logarithmic if the first
    eigenvalue exceeds 20 times the median of those shown.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), or estimator
        The data, or a fitted model, whose `explained_variance_` is drawn without thresholds.
    n_components : int, default=20
        The maximum number of eigenvalues to draw.
    method : str, default="sign-flip"
        The rule. For "sign-flip", the eigenvalues are those of the rescaled data.
    standardize : bool, default=False
        Whether to scale the columns to unit variance first.
    random_state : int, Generator or None, default=0
        The seed of the rule's resampling.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `X` is a model without `explained_variance_`, or a model with `method` or `standardize`
        set.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import PCA, plot
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> figure = plot.scree(PCA().fit(X))
    >>> figure.axes[0].lines[0].get_ydata().round(2).tolist()
    [4.23, 0.24, 0.08, 0.02]
    >>> plt.close(figure)
    """
    count = check_count("n_components", n_components)
    test = None
    if not hasattr(X, "get_params"):
        test = select_rank(
            X, method, standardize=standardize, min_eigenvalues=count, random_state=random_state
        )
        values = test.eigenvalues[:count]
    elif not hasattr(X, "explained_variance_"):
        raise ValueError(f"X={X!r} must be data, or a fitted model with explained_variance_.")
    elif standardize or method != "sign-flip":
        raise ValueError("method and standardize apply to data, and X is a fitted model.")
    else:
        values = asarray(X.explained_variance_, "numpy")[:count]
    ax, ranks = get_or_create_axes(ax), np.arange(1, len(values) + 1)
    ax.plot(ranks, values, "o-", color="C0", markerfacecolor="white", label="eigenvalue")
    if test is not None:
        ax.plot(ranks[: test.rank], values[: test.rank], "o", color="C0", label="signal")
        if test.thresholds is not None:
            label = f"threshold of the {method} rule"
            ax.plot(ranks, test.thresholds[:count], color="C1", label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ylabel = "variance after rescaling" if test is not None and test.is_rescaled else "variance"
    ax.set(xlabel="component", ylabel=ylabel)
    nonzero = values[values > _ZERO_EIGENVALUE_RATIO * values.max(initial=0)]
    if len(nonzero) and nonzero[0] > _LOG_SCALE_RATIO * nonzero[len(nonzero) // 2]:
        ax.set(yscale="log", ylim=(nonzero[-1] / 2, 2 * nonzero[0]))
    else:
        ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return ax.get_figure()


def spectrum(
    X: Any, *, standardize: bool = False, bins: int | None = None, ax: Axes | None = None
) -> Any:
    """Draw a histogram of the non-zero eigenvalues over the Marchenko-Pastur density.

    Eigenvalues that Tracy-Widom tests count as signal are marked separately. If the noise variances
    are clearly unequal, the law does not hold: the histogram is then drawn alone, on a logarithmic
    axis, with a warning.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), or SpikedDraws
        The data, or draws of one set of spikes. Draws of the whole spectrum are shown over the
        model's law. Otherwise each of the first five eigenvalues has a histogram.
    standardize : bool, default=False
        Whether to scale the columns to unit variance first.
    bins : int, optional
        The number of bins. By default, about the square root of the number of values.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that was drawn on.

    Raises
    ------
    ValueError
        If `X` has no noise, or holds draws for a grid of spikes.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from karhunen import plot, sample_spiked
    >>> figure = plot.spectrum(sample_spiked(200, 50, 5, random_state=0).X)
    >>> [line.get_label() for line in figure.axes[0].lines]
    ['Marchenko-Pastur density', 'signal']
    >>> plt.close(figure)
    """
    bins = None if bins is None else check_count("bins", bins)
    if isinstance(X, SpikedDraws):
        return _draw_simulated_spectrum(X, bins, ax)
    test = select_rank(X, "tracy-widom", standardize=standardize)
    if test.noise_variance == 0:
        raise ValueError(f"X has rank {test.rank} exactly, so it has no noise to compare.")
    ax = get_or_create_axes(ax)
    if test.caveat is not None:
        values = test.eigenvalues[test.eigenvalues > 0]
        count = bins or math.isqrt(len(values)) + 1
        ax.hist(values, np.geomspace(values[-1], values[0], count + 1).tolist(), alpha=0.5)
        ax.set(xscale="log", xlabel="eigenvalue", ylabel="count")
        ax.set_title("The noise is unequal, so Marchenko-Pastur does not apply", size="medium")
        return ax.get_figure()
    law = MarchenkoPastur(test.n_features / (test.n_samples - 1), test.noise_variance)
    signal, bulk = np.split(test.eigenvalues, [test.rank])
    ax.hist(bulk, bins or "sqrt", density=True, alpha=0.5, label="eigenvalues of noise")
    x = np.linspace(*law.support(), 400)
    ax.plot(x, law.pdf(x) / (1 - law.atom), color="C1", label="Marchenko-Pastur density")
    if test.rank:
        ax.plot(signal, np.zeros_like(signal), "^", color="C3", clip_on=False, label="signal")
        _set_symlog_beyond_bulk(ax, 0, x[-1], signal[0])
    ax.set(xlabel="eigenvalue", ylabel="density")
    ax.legend(frameon=False)
    return ax.get_figure()


def _draw_simulated_spectrum(draws: SpikedDraws, bins: int | None, ax: Axes | None) -> Any:
    model, values = draws.model, asarray(draws.eigenvalues, "numpy")
    if values.ndim > 2:
        raise ValueError(
            f"The draws are of a grid of shape {values.shape[:-2]}. Simulate one set of spikes."
        )
    ax = get_or_create_axes(ax)
    if model is not None and values.shape[1] == model.rank:
        count = bins or min(100, math.isqrt(values.size) + 1)
        variances = model.noise_variances
        if variances is not None and variances.max() > _LOG_SCALE_RATIO * variances.min():
            _draw_log_spectrum(ax, values, model, count)
        else:
            _draw_full_spectrum(ax, values, model, count, int(np.count_nonzero(draws.spikes)))
    else:
        for j, column in enumerate(values.T[:_MAX_HISTOGRAMS], 1):
            count = bins or min(60, math.isqrt(len(column)) + 1)
            ax.hist(column, count, density=True, alpha=0.5, label=f"eigenvalue {j}")
        if model and model.has_limits and model.noise_variances is None and not draws.spikes.any():
            centre, scale = model.edge_scaling()
            x = np.linspace(-5, 3, 200)
            density = TracyWidom(model.beta).pdf(x) / scale
            ax.plot(centre + scale * x, density, color="0.25", label="Tracy-Widom density")
    if model is not None and model.has_limits:
        limits = np.unique(model.eigenvalue_limit(draws.spikes))
        ax.plot(limits, 0 * limits, "^", color="C3", clip_on=False, label="limit")
    ax.set(xlabel="eigenvalue", ylabel=ax.get_ylabel() or "density")
    ax.legend(frameon=False)
    return ax.get_figure()


def _draw_full_spectrum(
    ax: Axes, values: Floats, model: SpikedModel, bin_count: int, r: int
) -> None:
    """Draw a histogram with `bin_count` bins for the bulk, and wider bins for the `r` spikes."""
    bulk = values[:, r:] if r < values.shape[1] else values
    edges, top = np.histogram_bin_edges(bulk, bin_count), float(values.max())
    width, edge = edges[1] - edges[0], edges[-1]
    if top > edge:
        tail_bin_count = min(bin_count, math.ceil((top - edge) / width))
        edges = np.r_[edges, edge + np.geomspace(width, max(width, top - edge), tail_bin_count + 1)]
        edges[-1] = max(edges[-1], top)  # The sum may have been rounded down.
    ax.hist(values.ravel(), np.unique(edges).tolist(), density=True, alpha=0.5, label="eigenvalues")
    if model.has_limits:
        x = np.linspace(*model.bulk.support(), 600)
        ax.plot(x, _compute_bulk_density(model, x), color="C1", label="limiting density")
    if edge > 0:
        _set_symlog_beyond_bulk(ax, min(0, edges[0]), edge, top)


def _draw_log_spectrum(ax: Axes, values: Floats, model: SpikedModel, bin_count: int) -> None:
    """Draw the density of the eigenvalues' logarithm, for very unequal noise variances."""
    heights, edges = np.histogram(np.log(values[values > 0]), bin_count, density=True)
    ax.stairs(heights, np.exp(edges), fill=True, alpha=0.5, label="eigenvalues")
    if model.has_limits:
        low, high = model.bulk.support()
        x = np.geomspace(max(low, math.exp(edges[0] - 1)), high, 600)
        ax.plot(x, x * _compute_bulk_density(model, x), color="C1", label="limiting density")
    ax.set(xscale="log", ylabel="density of the natural logarithm")


def _compute_bulk_density(model: SpikedModel, x: Floats) -> Any:
    """Return the limiting density of the non-zero eigenvalues at `x`."""
    return model.bulk.pdf(x) * model.n_features / model.rank


def _set_symlog_beyond_bulk(ax: Axes, left: float, edge: float, top: float) -> None:
    """Make the axis logarithmic above `edge`, if the bulk would fill under a third of it."""
    if top > 3 * edge:
        ax.set_xscale("symlog", linthresh=edge, linscale=max(1, math.log10(top / edge)))
        ticks = np.r_[left, 0 if left else edge / 2, np.geomspace(edge, top, 3)]
        ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        ax.set_xlim(left, 1.3 * top)
        ax.set_title("The axis is logarithmic beyond the bulk", size="medium")
