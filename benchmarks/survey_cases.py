"""The survey's cases: the workloads of `karhunen.bench` on other shapes and other kinds of input.

Each function returns a `BenchmarkSpec`, and the rows from which its error metric is built.
"""

from dataclasses import replace
from functools import partial

import anndata
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import zarr
from scipy import sparse
from sklearn import decomposition, linear_model
from sklearn.base import clone

import karhunen
from karhunen.bench import WORKLOADS, baselines, data, error_metrics
from karhunen.bench import reference_spectra as spectra
from karhunen.bench.estimator_calls import fit_coefficients, fit_transform
from karhunen.bench.spec import BenchmarkSpec, Peer


def make_white_noise(n, d):
    return np.random.default_rng(0).standard_normal((n, d))


def make_fortran(n, d):
    return np.asfortranarray(data.factors(n, d))


def make_stack(count, n, d):
    return make_white_noise(count * n, d).reshape(count, n, d)


def make_sparse_noise(n, d):
    return sparse.random_array((n, d), density=50 / d, rng=0, format="csr")


def make_dense_noise(n, d):
    """The same matrix, for the specs and error metrics that take dense rows."""
    return make_sparse_noise(n, d).toarray()


def make_log_counts(n, d):
    """Sparse Poisson counts in 20 groups of rows, about 7.5% full."""
    rng = np.random.default_rng(0)
    rates = 0.08 * rng.gamma(2, 0.5, (20, d))
    groups = [sparse.csr_matrix(rng.poisson(rate, (-(-n // 20), d))) for rate in rates]
    return sparse.vstack(groups, format="csr").log1p()


TINY = (data.clustered, 150, 12)
LINEAR = {
    "tiny": (data.factors, 150, 12),
    "narrow": (data.factors, 300_000, 12),
    "tall": (data.factors, 30_000, 150),
    "Fortran": (make_fortran, 30_000, 150),
    "square": (data.factors, 2500, 1200),
    "flat": (make_white_noise, 1500, 600),
    "wide": (data.factors, 200, 20_000),
}
PAIRWISE = {
    "tiny": TINY,
    "2-D": (make_white_noise, 2000, 2),
    "flat": (make_white_noise, 2000, 60),
    "wide": (data.clustered, 800, 1500),
}
LANDMARKS = {
    "tiny": TINY,
    "2-D": (make_white_noise, 20_000, 2),
    "flat": (make_white_noise, 10_000, 60),
    "wide": (data.clustered, 4000, 1500),
}
STACKS = {"stack": (make_stack, 200, 300, 100), "stack of small ones": (make_stack, 5000, 40, 20)}
INPUTS = dict.fromkeys(WORKLOADS, LINEAR) | {
    **dict.fromkeys(["top_eigh", "double_center", "KernelPCA", "ClassicalMDS"], PAIRWISE),
    **dict.fromkeys(["NystromKernelPCA", "RandomFourierFeatures"], LANDMARKS),
    # Each side joins the parts of a disconnected graph in its own way, so clusters would not do.
    "Isomap": PAIRWISE | {"wide": (data.factors, 800, 1500)},
    "thin_svd": LINEAR | STACKS,
    "TSNE": {"tiny": TINY, "flat": (make_white_noise, 1000, 60)},
    "simulate_spiked": {"tiny": (make_white_noise, 10, 1), "many": (make_white_noise, 50_000, 1)},
}
KERNELS = {"KernelPCA": 2500, "NystromKernelPCA": 5000}
SPARSE = {
    "Ridge": (20_000, 1000),
    "Isomap": (800, 4000),
    **dict.fromkeys(["KernelPCA", "NystromKernelPCA", "RandomFourierFeatures"], (3000, 4000)),
    **dict.fromkeys(["GaussianRandomProjection", "SparseRandomProjection"], (8000, 4000)),
}
# With these, a peer's result for sparse rows is as accurate as karhunen's, or as dense.
PEER_SETTINGS = {"Ridge": {"tol": 1e-8}, "SparseRandomProjection": {"dense_output": True}}
FRAMES = {
    "pandas": lambda X: pd.DataFrame(to_columns(X)),
    "Polars": lambda X: pl.DataFrame(to_columns(X)),
    "Arrow": lambda X: pa.table(to_columns(X)),
}


def to_columns(X):
    return {f"x{j}": np.array(column) for j, column in enumerate(X.T)}


def write_hdf5(X, directory, **options):
    with h5py.File(directory / "x.h5", "w") as file:
        file.create_dataset("x", data=X, **options)
    return h5py.File(directory / "x.h5")["x"]


def write_zarr(X, directory):
    return zarr.create_array(directory / "x.zarr", data=X)


def write_anndata(X, directory):
    anndata.AnnData(X).write_h5ad(directory / "x.h5ad")
    return anndata.io.sparse_dataset(h5py.File(directory / "x.h5ad")["X"])


STORES = {"HDF5": write_hdf5, "chunked HDF5": partial(write_hdf5, chunks=True), "Zarr": write_zarr}


def make_array_spec(name, X, **settings):
    spec = WORKLOADS[name].make_spec(X, **settings)
    if name == "thin_svd":  # On the CPU, Torch's SVD is a baseline for NumPy's input too.
        svd = Peer("torch.linalg.svd", lambda X: baselines.library_svd(torch.from_numpy(X)))
        spec = replace(spec, peers=[*spec.peers, svd])
    return spec, X


def make_converted_spec(convert, name, X, *, load=lambda source: source):
    """Both sides start from `convert(X)`. The peer's time includes `load`."""
    spec = WORKLOADS[name].make_spec(X)
    peer_estimator = spec.models[1]
    peer_estimator.set_params(**PEER_SETTINGS.get(name, {}))
    call = fit_coefficients if hasattr(peer_estimator, "predict") else fit_transform
    peer = Peer("scikit-learn", lambda source, *y: call(peer_estimator, load(source), *y))
    return replace(spec, inputs=(convert(X), *spec.inputs[1:]), peers=[peer]), X


def make_stored_spec(write, make_directory, name, X):
    return make_converted_spec(
        partial(write, directory=make_directory()), name, X, load=lambda source: source[:]
    )


def get_variances(result):
    return karhunen.asarray(result[0].explained_variance_, "numpy")


def make_pca_spec(X, k, solvers=("auto",), *, source=None, load=lambda source: source):
    """PCA of dense or sparse rows, for a count of components or a fraction of the variance."""

    def make_peer(solver):
        model = decomposition.PCA(k, svd_solver=solver, random_state=0)
        return Peer(f"scikit-learn, {solver}", lambda source: fit_transform(model, load(source)))

    def make_metric(X):
        return error_metrics.make_eigenvalue_metric(compute_exact_variances(X, k), get_variances)

    inputs = (X if source is None else source,)
    call = partial(fit_transform, karhunen.PCA(k))
    return BenchmarkSpec.from_peers(
        [*map(make_peer, solvers)], inputs, call, make_metric=make_metric
    ), X


def compute_exact_variances(X, k):
    count = k if k >= 1 else min(X.shape)
    values = spectra.compute_squared_singular_values(spectra.center_columns(X), count)
    if k < 1:
        count = np.searchsorted(np.cumsum(values) / values.sum(), k, "right") + 1
    return values[:count] / (X.shape[0] - 1)


def make_backed_pca_spec(make_directory, X):
    return make_pca_spec(
        X, 20, ["arpack"], source=write_anndata(X, make_directory()), load=lambda source: source[:]
    )


def make_partial_fit_spec(batch_size, X):
    def fit_batches(model, X):
        model = clone(model)
        for start in range(0, X.shape[0], batch_size):
            model.partial_fit(X[start : start + batch_size])
        return model, model.components_

    peer = Peer("IncrementalPCA", partial(fit_batches, decomposition.IncrementalPCA(10)))
    return replace(
        make_pca_spec(X, 10)[0], call=partial(fit_batches, karhunen.PCA(10)), peers=[peer]
    ), X


def draw_integer_weights(X):
    """Whole numbers, so that the reference can repeat the rows."""
    return np.random.default_rng(2).integers(3, size=len(X))


def make_weighted_pca_spec(X):
    def run_karhunen(X, weights):
        return karhunen.PCA(10).fit(X, sample_weight=weights).explained_variance_

    def run_baseline(X, weights):
        centred = (X - weights @ X / weights.sum()) * np.sqrt(weights)[:, None]
        return np.linalg.eigh(centred.T @ centred / (weights.sum() - 1))[0]

    def make_metric(X):
        return error_metrics.make_eigenvalue_metric(
            compute_exact_variances(X.repeat(counts, 0), 10)
        )

    counts = draw_integer_weights(X)
    peers = [Peer("weighted covariance and eigh", run_baseline)]
    return BenchmarkSpec.from_peers(
        peers, (X, counts.astype(X.dtype)), run_karhunen, make_metric=make_metric
    ), X


def make_weighted_ridge_spec(X):
    def fit(estimator, X, y, weights):
        return estimator().fit(X, y, sample_weight=weights).coef_

    def make_metric(X):
        return error_metrics.make_ridge_metric(X.repeat(counts, 0), y.repeat(counts))

    y, counts = data.make_response(X), draw_integer_weights(X)
    peers = [Peer("scikit-learn", partial(fit, linear_model.Ridge))]
    inputs = X, y, counts.astype(X.dtype)
    return BenchmarkSpec.from_peers(
        peers, inputs, partial(fit, karhunen.Ridge), make_metric=make_metric
    ), X


def make_inference_spec(name, leading_shape, backends, X):
    """`transform` or `predict` of fitted models, on training rows in the shape (*leading, d)."""
    spec = WORKLOADS[name].make_spec(X)
    estimator, peer_estimator = spec.models
    method = "predict" if hasattr(estimator, "predict") else "transform"
    models = {
        backend: clone(estimator).fit(*(karhunen.asarray(x, backend) for x in spec.inputs))
        for backend in backends
    }
    peer = clone(peer_estimator).fit(*spec.inputs)

    def run_karhunen(rows):
        backend = "torch" if torch.is_tensor(rows) else "numpy"
        return models[backend], getattr(models[backend], method)(rows), backend

    def run_peer(rows):
        return peer, getattr(peer, method)(rows.reshape(-1, X.shape[1])), "numpy"

    def extend_to_all_rows(result):
        """The timed result, and the model's own for the training rows that it leaves out."""
        model, timed, backend = result
        rest = karhunen.asarray(getattr(model, method)(karhunen.asarray(X, backend)), "numpy")
        timed = karhunen.asarray(timed, "numpy").reshape(-1, *rest.shape[1:])[: len(X)]
        actual = np.concatenate([timed, rest[len(timed) :]])
        return actual if method == "predict" else (model, actual)

    def make_metric(rows):
        if method == "predict":
            exact = clone(peer_estimator).fit(rows, spec.inputs[1].astype(np.float64)).predict(rows)
            whole = error_metrics.make_entry_metric(exact, "prediction")
        else:
            whole = spec.make_metric(rows)
        return whole._replace(evaluate=lambda result: whole.evaluate(extend_to_all_rows(result)))

    inputs = (np.resize(X, (*leading_shape, X.shape[1])),)
    return BenchmarkSpec.from_peers(
        [Peer("scikit-learn", run_peer)], inputs, run_karhunen, make_metric=make_metric
    ), X


def generate_array_cases(backends):
    """Each case on every backend: its name, a function of X, and X's maker and shape."""
    for name, inputs in INPUTS.items():
        for label, matrix in inputs.items():
            yield f"{name}, {label}", partial(make_array_spec, name), matrix
    for name, n in KERNELS.items():
        for kernel in ("poly", "cosine", "linear", "laplacian"):
            make = partial(make_array_spec, name, kernel=kernel)
            yield f"{name}, {kernel} kernel", make, (data.clustered, n, 40)
    training = data.factors, 2000, 150
    for name, workload in WORKLOADS.items():
        if name != "TSNE" and workload.make_spec(make_white_noise(60, 12)).models:
            for label, leading in {"1 new row": (1,), "8000 new rows": (8000,)}.items():
                yield (
                    f"{name}, {label}",
                    partial(make_inference_spec, name, leading, backends),
                    training,
                )
    for name in ("PCA", "NystromKernelPCA", "Ridge"):
        yield (
            f"{name}, leading axes",
            partial(make_inference_spec, name, (64, 256), backends),
            training,
        )
    for label in ("tall", "square"):
        yield f"PCA, sample_weight, {label}", make_weighted_pca_spec, LINEAR[label]
        yield f"Ridge, sample_weight, {label}", make_weighted_ridge_spec, LINEAR[label]
    for label, shape in {"tall": (30_000, 150), "wide": (500, 10_000)}.items():
        yield f"PCA, fraction, {label}", partial(make_pca_spec, k=0.7), (data.make_decaying, *shape)
    for size, shape in {32: (4096, 50), 256: (8192, 768), 2000: (40_000, 150)}.items():
        yield (
            f"PCA, partial_fit by {size}",
            partial(make_partial_fit_spec, size),
            (data.make_decaying, *shape),
        )


def generate_container_cases(make_directory):
    """The same for input that is not an array. `make_directory()` creates a temporary directory."""
    for name, shape in SPARSE.items():
        yield (
            f"{name}, sparse",
            partial(make_converted_spec, sparse.csr_array, name),
            (make_dense_noise, *shape),
        )
    counts = make_log_counts, 20_000, 1500
    yield "PCA, sparse noise", partial(make_pca_spec, k=10), (make_sparse_noise, 20_000, 20_000)
    solvers = ["arpack", "covariance_eigh"]
    yield "PCA, sparse counts", partial(make_pca_spec, k=50, solvers=solvers), counts
    yield (
        "PCA, fraction, sparse counts",
        partial(make_pca_spec, k=0.05, solvers=solvers[1:]),
        counts,
    )
    yield "PCA, store, sparse AnnData", partial(make_backed_pca_spec, make_directory), counts
    for name, n in {"PCA": 200_000, "NystromKernelPCA": 15_000}.items():
        for label, write in STORES.items():
            make = partial(make_stored_spec, write, make_directory, name)
            yield f"{name}, store, {label}", make, (data.clustered, n, 100)
    for label, convert in FRAMES.items():
        for name, shape in (("PCA", "tall"), ("PCA", "wide"), ("Ridge", "tall")):
            yield (
                f"{name}, frame, {label}, {shape}",
                partial(make_converted_spec, convert, name),
                LINEAR[shape],
            )
