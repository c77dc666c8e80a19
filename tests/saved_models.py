"""One of everything that can be saved. Run it to add the missing files for the current format.

A file that has been released is never rewritten.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.model_selection import KFold

import karhunen as k
from karhunen._storage import FORMAT

SAVED_DIRECTORY = Path(__file__).parent / "saved"
X = np.sin(np.outer(np.arange(1, 17), [1, 2, 3, 5]) ** 1.5) + np.linspace(2, 4, 16)[:, None]
INPUTS = {
    "frame": pd.DataFrame(X, columns=["a", "b", "é", "d"]),
    "float32": X.astype(np.float32),
    "sparse": sparse.csr_array(X),
    "distances": cdist(X, X, "cityblock"),
    "array": X,
}
FORMAT_2_KERNELS = ("matern", "chi2", "tanimoto")
SINCE_FORMAT_2 = {
    "nystrom-centres",
    "signal",
    "coloured-curve",
    "diagram",
    *(f"kernel-{name}" for name in FORMAT_2_KERNELS),
}
CASES = {
    "pca": (k.PCA(2, standardize=True, whiten=True), "frame"),
    "pca-float32": (k.PCA(2, random_state=np.random.default_rng(0)), "float32"),
    "ppca": (k.ProbabilisticPCA(random_state=np.random.RandomState(0)), "array"),
    "factor": (k.FactorAnalysis(rotation="promax"), "array"),
    "pcr": (k.PCR(3, cv=KFold(2)), "frame"),
    "ridge": (k.Ridge(alphas=np.array([1.0, 2.0]), cv=2), "array"),
    "pls": (k.PLSRegression(), "float32"),
    "nystrom": (k.NystromKernelPCA(n_landmarks=8, random_state=0), "sparse"),
    **{
        f"kernel-{name}": (
            k.KernelPCA(kernel=name, fit_inverse_transform=name == "linear"),
            "array",
        )
        for name in ("laplacian", "poly", "sigmoid", "cosine", "linear", *FORMAT_2_KERNELS)
    },
    "nystrom-centres": (k.NystromKernelPCA(n_landmarks=6, random_state=0), "float32"),
    **{
        f"mds-{name}": (k.ClassicalMDS(metric=name, full_spectrum=True), "array")
        for name in ("cityblock", "correlation", "braycurtis")
    },
    "mds-precomputed": (k.ClassicalMDS(metric="precomputed", n_landmarks=8), "distances"),
    "isomap": (k.Isomap(), "array"),
    "tsne": (k.TSNE(perplexity=3, max_iter=5), "array"),
    "gaussian-projection": (k.GaussianRandomProjection(2), "array"),
    "sparse-projection": (k.SparseRandomProjection(2), "array"),
    "fourier": (k.RandomFourierFeatures(5), "array"),
}
METHODS = ("transform", "predict", "predict_path", "score_samples", "is_outlier")
RESULTS = {
    "draws": lambda **where: k.simulate_spiked(9, 4, [2, 1], 3, **where),
    "curve": lambda **where: k.phase_transition(9, 4, [0, 2], 3, **where),
    "signal": lambda **where: k.simulate_spiked(9, 4, [2, 1], 3, model="signal", beta=2, **where),
    "coloured-curve": lambda **where: k.phase_transition(
        9, 4, [0, 2], 3, model="signal", noise_variances=[1, 1, 2, 3], **where
    ),
    "diagram": lambda **where: k.phase_diagram(9, [0.5, 1], [0, 1, 2], 3, **where),
    "rank": lambda **_: k.select_rank(X),
}


def build_case(name, backend="numpy"):
    if name in RESULTS:
        return RESULTS[name](backend=backend)
    model, input_name = CASES[name]
    with warnings.catch_warnings(action="ignore", category=k.HeywoodWarning):
        return clone(model).fit(k.stream(INPUTS[input_name], backend), X[:, 0] ** 2)


def collect_outputs(name, instance, backend="numpy", methods=None):
    """What a user can get from it, as NumPy arrays by name. `methods` limits the methods called."""
    public = (key for key in dir(instance) if key[0] != "_" and (key[-1] == "_" or name in RESULTS))
    outputs = {key: getattr(instance, key) for key in public}
    if (model := outputs.pop("model", None)) is not None:
        outputs["model"] = np.array([str(model), str(model.center), str(model.threshold)])
    if name in CASES:
        rows = k.stream(INPUTS[CASES[name][1]], backend)
        for method in METHODS:
            is_available = hasattr(instance, method) and (methods is None or method in methods)
            if is_available and (name, method) != ("kernel-sigmoid", "is_outlier"):
                outputs[method] = getattr(instance, method)(rows)
        if hasattr(instance, "inverse_transform"):
            outputs["inverse_transform"] = instance.inverse_transform(outputs["transform"])
    arrays = {
        key: k.asarray(x.toarray() if sparse.issparse(x) else getattr(x, "quantiles", x), "numpy")
        for key, x in outputs.items()
        if x is not None and not callable(x)
    }
    return {key: x.astype(str) if x.dtype == object else x for key, x in arrays.items()}


def read_archive(path):
    """A file's description and its other members, read without karhunen."""
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("karhunen").tobytes()), arrays


if __name__ == "__main__":
    (directory := SAVED_DIRECTORY / f"format-{FORMAT}").mkdir(parents=True, exist_ok=True)
    for name in CASES | RESULTS:
        if not (directory / f"{name}.npz").exists():
            k.save(instance := build_case(name), directory / f"{name}.npz")
            np.savez_compressed(
                directory / f"{name}.expected.npz", **collect_outputs(name, instance)
            )
