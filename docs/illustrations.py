"""Pictures of what the manual's examples compute, where the plotting would crowd the example.

Each function takes the variables of the page that links to its picture. `figures.py` calls them.
"""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.decomposition import PCA

from karhunen import plot

Variables = dict[str, Any]


def create_panels(count: int, width: float, height: float) -> tuple[Figure, Any]:
    return plt.subplots(1, count, figsize=(width, height), layout="constrained")


def draw_matrices(titled: dict[str, Any], **style: Any) -> Figure:
    """Matrices side by side, as images."""
    figure, axes = create_panels(len(titled), 10, 2.9)
    for ax, (title, matrix) in zip(axes, titled.items(), strict=True):
        ax.imshow(matrix, **style)
        ax.set(title=title, xticks=[], yticks=[])
    return figure


def draw_digit_strips(titled: dict[str, Any]) -> Figure:
    """The first ten rows of each array, as 8 × 8 images. NaN is red."""
    figure, axes = plt.subplots(len(titled), figsize=(8, 2.6), layout="constrained")
    palette = plt.colormaps["gray_r"].with_extremes(bad="lightcoral")
    for ax, (title, rows) in zip(axes, titled.items(), strict=True):
        ax.imshow(np.hstack(rows[:10].reshape(10, 8, 8)), cmap=palette, vmin=0, vmax=16)
        ax.set(ylabel=title, xticks=[], yticks=[])
    return figure


def draw_overview(page: Variables) -> Figure:
    """The three files that the README's examples write, with the rings as an inset."""
    titles = ("Kernel PCA of a big file", "A phase diagram", "A comparison of backends")
    pictures = [plt.imread(name) for name in ("scores.png", "diagram.png", "backends.png")]
    widths = [picture.shape[1] / picture.shape[0] for picture in pictures]
    size = (3.5 * sum(widths), 3.9)
    figure, axes = plt.subplots(1, 3, figsize=size, width_ratios=widths, layout="constrained")
    for ax, title, picture in zip(axes, titles, pictures, strict=True):
        ax.imshow(picture)
        ax.set_title(title, size="x-large")
        ax.set_axis_off()
    inset = axes[0].inset_axes((0.12, 0.66, 0.22, 0.3), aspect="equal", xticks=[], yticks=[])
    inset.scatter(*page["X"][:3000].T, c=np.where(page["ring"][:3000], "C1", "C0"), s=1, lw=0)
    inset.set_xlabel("the data", size="small")
    return figure


def draw_rings(page: Variables) -> Figure:
    figure, (left, right) = create_panels(2, 9, 3.8)
    plot.embedding(page["points"], color=page["ring"], ax=left)
    plot.embedding(page["scores"], color=page["ring"], legend_title="ring", ax=right)
    left.set(xlabel="feature 1", ylabel="feature 2", title="points")
    left.get_legend().remove()
    right.set(title="scores")
    return figure


def draw_novelty(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 3)
    for label, rows in (("other digits", page["usual"][1::2]), ("fours", page["fours"])):
        errors = page["detector"].reconstruction_error(rows)
        ax.hist(errors, 25, density=True, alpha=0.6, label=label)
    ax.set(xlabel="reconstruction error", ylabel="density")
    ax.legend(frameon=False)
    return figure


def draw_preimages(page: Variables) -> Figure:
    return draw_digit_strips({name: page[name] for name in ("clean", "noisy", "denoised")})


def draw_landmarks(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 3)
    for rule, errors in page["errors"].items():
        ax.loglog(page["counts"], errors, "o-", label=f'landmarks="{rule}"')
    ax.set(xlabel="landmarks", ylabel="largest eigenvalue error")
    ax.set_xticks(page["counts"], page["counts"])
    ax.set_xticks([], minor=True)
    ax.legend(frameon=False)
    return figure


def draw_imputation(page: Variables) -> Figure:
    return draw_digit_strips({name: page[name] for name in ("digits", "gappy", "filled")})


def draw_factors(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 3.8)
    cells = ax.imshow(page["loadings"].T, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    ax.set_xticks(range(3), ["factor 1", "factor 2", "factor 3"])
    ax.set_yticks(range(page["wine"].shape[1]), page["wine"].columns)
    figure.colorbar(cells, label="standardised loading")
    return figure


def draw_isomap(page: Variables) -> Figure:
    figure = plt.figure(figsize=(10, 3.4), layout="constrained")
    left = figure.add_subplot(1, 3, 1, projection="3d", elev=10, azim=-75)
    left.scatter(*page["roll"].T, c=page["position"], s=4)
    left.set(title="roll", xticks=[], yticks=[], zticks=[])
    right = figure.add_subplot(1, 3, (2, 3), title="flat")
    plot.embedding(page["flat"], color=page["position"], legend_title="position", ax=right)
    return figure


def draw_projection(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 2.8)
    ax.hist(pdist(page["narrow"], "sqeuclidean") / pdist(page["wide"], "sqeuclidean"), 50)
    eps = page["projection"].eps
    for bound in (1 - eps, 1 + eps):
        ax.axvline(bound, color="0.25", linestyle="--")
    ax.set(xlabel="squared distance after, over before", ylabel="pairs of rows")
    return figure


def draw_low_rank(page: Variables) -> Figure:
    shown = {name: page[name] for name in ("terrain", "rank_20", "rank_5")}
    return draw_matrices(shown, cmap="gray", vmin=page["terrain"].min(), vmax=page["terrain"].max())


def draw_denoise(page: Variables) -> Figure:
    shown = {name: page[name] for name in ("signal", "noisy", "estimate")}
    return draw_matrices(shown, cmap="RdBu_r", vmin=-1.5, vmax=1.5, interpolation="nearest")


def draw_covariance(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 3.4)
    ranks = np.arange(1, len(page["variances"]) + 1)
    ax.semilogx(ranks, page["variances"], color="0.25", label="true")
    for label, matrix in (("sample", np.cov(page["X"].T)), ("shrunk", page["covariance"])):
        ax.semilogx(ranks, np.linalg.eigvalsh(matrix)[::-1], ".", label=label)
    ax.set(xlabel="component", ylabel="eigenvalue")
    ax.legend(frameon=False)
    return figure


def draw_calibration(page: Variables) -> Figure:
    figure, (left, middle, right) = create_panels(3, 11, 3.3)
    left.plot(page["wavelengths"], page["X"][:10].T, linewidth=0.8)
    left.set(xlabel="wavelength", ylabel="absorbance")
    plot.validation_curve(page["pls"], ax=middle)
    right.scatter(page["y_new"], page["pls"].predict(page["X_new"]), s=10)
    right.axline((0, 0), slope=1, color="0.25", linewidth=1)
    right.set(xlabel="true concentration", ylabel="predicted")
    return figure


def draw_saved(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 4)
    ax.scatter(*page["old_scores"].numpy().T, color="0.85", s=8)
    labels = page["digit"][len(page["old"]) :]
    plot.embedding(page["new_scores"], color=labels, legend_title="new rows", ax=ax)
    ax.set_title("The training rows are grey")
    return figure


def draw_fill_value(page: Variables) -> Figure:
    figure, axes = plt.subplots(1, 2, figsize=(7, 2.8), sharey=True, layout="constrained")
    for ax, name in zip(axes, ("as_data", "as_missing"), strict=True):
        bars = ax.bar(np.arange(len(page[name])) + 1, page[name], log=True)
        ax.bar_label(bars, fmt="%.2g")
        ax.set(title=name, xlabel="component", xticks=[1, 2, 3], xlim=(0.4, 3.6), ylim=(1, 1e15))
    axes[0].set_ylabel("variance")
    return figure


def draw_same_search(page: Variables) -> Figure:
    figure, ax = create_panels(1, 6, 3)
    search = page["search"]
    peer_search = clone(search).set_params(estimator__pca=PCA()).fit(page["X"], page["y"])
    counts = search.param_grid["pca__n_components"]
    ax.plot(counts, search.cv_results_["mean_test_score"], "o-", label="karhunen")
    ax.plot(counts, peer_search.cv_results_["mean_test_score"], "x", ms=11, label="scikit-learn")
    ax.set(xlabel="components", ylabel="held-out accuracy", xticks=counts)
    ax.legend(frameon=False)
    return figure


ILLUSTRATIONS: dict[str, Callable[[Variables], Figure]] = {
    "overview.png": draw_overview,
    "rings.png": draw_rings,
    "novelty.png": draw_novelty,
    "preimages.png": draw_preimages,
    "landmarks.png": draw_landmarks,
    "imputation.png": draw_imputation,
    "factors.png": draw_factors,
    "isomap.png": draw_isomap,
    "projection.png": draw_projection,
    "low-rank.png": draw_low_rank,
    "denoise.png": draw_denoise,
    "covariance.png": draw_covariance,
    "calibration.png": draw_calibration,
    "saved.png": draw_saved,
    "fill-value.png": draw_fill_value,
    "same-search.png": draw_same_search,
}
