"""Data in HDF5, Zarr and AnnData files, and in batches. The files take 14 GB of disk."""

import anndata
import h5py
import numpy as np
import pytest
import reference as ref
import zarr
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import IncrementalPCA
from speed_targets import assert_lower_bound, assert_upper_bound, mark_known_miss

import karhunen
from karhunen.bench import data

BUDGET = 256 * 2**20
PART, PARTS, COLUMNS = 250_000, 32, 128
MODELS = pytest.mark.parametrize(
    "model",
    [karhunen.PCA(10), karhunen.NystromKernelPCA(10, random_state=0)],
    ids=["pca", "nystrom"],
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The same 4.1 GB as a memory map, as plain HDF5, and as Zarr with its default chunks."""
    directory, shape = tmp_path_factory.mktemp("files"), (PART * PARTS, COLUMNS)
    mapped = np.lib.format.open_memmap(directory / "x.npy", "w+", np.float32, shape)
    part = data.clustered(PART, COLUMNS)
    for j in range(PARTS):
        mapped[j * PART : (j + 1) * PART] = part + j / 100
    chunked = zarr.create_array(directory / "x.zarr", shape=shape, dtype=np.float32)
    for start in range(0, shape[0], chunked.chunks[0]):
        chunked[start : start + chunked.chunks[0]] = mapped[start : start + chunked.chunks[0]]
    with h5py.File(directory / "x.h5", "w") as file:
        file["x"] = mapped
    with h5py.File(directory / "x.h5") as file:
        yield {"hdf5": file["x"], "zarr": chunked, "path": directory / "x.npy"}
    for name in ("x.npy", "x.h5"):
        (directory / name).unlink()


def fit_within_budget(timer, model, X):
    """One fit, whose scratch is traced while it is timed."""
    model = clone(model)
    with karhunen.config_context(memory_budget=BUDGET):
        scratch = timer.measure_karhunen(
            lambda: timer.measure_scratch(lambda: model.fit(X)), rounds=1, warm_up=False
        )
    assert scratch <= BUDGET
    return model


@MODELS
def test_hdf5_against_memory_map(timer, files, model):
    actual, mapped = clone(model), clone(model)
    rounds = 3 if isinstance(model, karhunen.PCA) else 1
    with karhunen.config_context(memory_budget=BUDGET):
        timer.measure_karhunen(lambda: actual.fit(files["hdf5"]), rounds, warm_up=rounds > 1)
        ratio = timer.measure_peer("a map", lambda: mapped.fit(np.load(files["path"], "r")), rounds)
    ref.assert_eigenvalues(actual.explained_variance_, mapped.explained_variance_, np.float32)
    assert 1 / ratio <= 1.5


@MODELS
@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_four_gigabytes_in_the_budget(timer, files, model, kind):
    actual = fit_within_budget(timer, model, files[kind])
    with karhunen.config_context(memory_budget=BUDGET):
        mapped = clone(model).fit(np.load(files["path"], "r"))
    ref.assert_eigenvalues(actual.explained_variance_, mapped.explained_variance_, np.float32)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """200,000 × 2000 log counts in 20 groups, 11% full: 350 MB, which is more than the budget."""
    rng = np.random.default_rng(0)
    rates = 0.12 * rng.gamma(2, 0.5, (20, 2000))
    counts = rng.poisson(rates[rng.integers(20, size=20_000)])
    X = sparse.vstack([sparse.csr_matrix(np.log1p(counts, dtype=np.float32))] * 10, format="csr")
    anndata.AnnData(X).write_h5ad(path := tmp_path_factory.mktemp("cells") / "x.h5ad")
    table = anndata.read_h5ad(path, backed="r")
    yield X, table.X
    table.file.close()


@pytest.mark.parametrize(
    "model",
    [karhunen.PCA(10), karhunen.NystromKernelPCA(10, n_landmarks=500, random_state=0)],
    ids=["pca", "nystrom"],
)
def test_a_backed_sparse_matrix(timer, cells, model):
    """Counts are mostly noise, on which the search for the number of landmarks takes minutes."""
    X, backed = cells
    actual, in_memory = fit_within_budget(timer, model, backed), clone(model)
    with karhunen.config_context(memory_budget=BUDGET):
        timer.measure_peer("in memory", lambda: in_memory.fit(X), rounds=1)
    ref.assert_eigenvalues(actual.explained_variance_, in_memory.explained_variance_, np.float32)


@pytest.mark.parametrize(
    "k",
    [pytest.param(2, marks=mark_known_miss("the scatter's cost does not fall with k")), 50, None],
)
def test_partial_fit(timer, k):
    X = data.make_decaying(64 * 256, 768)

    def fit_batches(model):
        for batch in np.split(X, 64):
            model.partial_fit(batch)
        return model.explained_variance_

    exact = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    ref.assert_eigenvalues(
        timer.measure_karhunen(lambda: fit_batches(karhunen.PCA(k))), exact, np.float32
    )
    fit_ratio = timer.measure_peer("one fit", lambda: karhunen.PCA(k).fit(X))
    peer = IncrementalPCA(k)
    peer_ratio = timer.measure_peer("IncrementalPCA", lambda: fit_batches(clone(peer)), rounds=1)
    leading = fit_batches(peer)[:50]
    timer.add_note(f"its error {np.abs(leading / exact[: len(leading)] - 1).max():.0e}")
    assert_upper_bound(1 / fit_ratio, 3)
    assert_lower_bound(peer_ratio, 3)
