"""HDF5, Zarr, netCDF, xarray and backed AnnData give the in-memory answer, inside the budget."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import dask.array as da
import netCDF4
import numpy as np
import pytest
import reference as ref
import xarray as xr
import zarr
from optional_modules import HAS_HDF5, anndata, h5py, skip_without_hdf5
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

import karhunen as k
from karhunen._backend import HOST

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:anndata")

SMALL = "2 MiB"  # Under it, no test matrix is read whole.
MODELS = [
    k.PCA(3),
    k.PCA(3, svd_solver="randomized", standardize=True),
    k.NystromKernelPCA(3, n_landmarks=40, landmarks="uniform", random_state=0),
    k.Ridge(cv=KFold(2, shuffle=True, random_state=0)),
]


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    X = ref.draw_clusters(rng, 3000, 60) * np.linspace(3, 1, 60)
    return X * (rng.random(X.shape) < 0.3)


def open_hdf5_stores(X, directory, stack):
    with h5py.File(directory / "x.h5", "w") as file:
        file["plain"] = X
        file.create_dataset("gzip", data=X, chunks=(700, 7), compression="gzip")
    hdf5 = stack.enter_context(h5py.File(directory / "x.h5"))
    stores = {"hdf5": hdf5["plain"], "hdf5-gzip": hdf5["gzip"]}
    formats = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": np.array}
    for name, convert in formats.items():
        anndata.AnnData(convert(X)).write_h5ad(directory / f"{name}.h5ad")
        table = anndata.read_h5ad(directory / f"{name}.h5ad", backed="r")
        stack.callback(table.file.close)
        stores[f"anndata-{name}"] = table.X
    return stores


@pytest.fixture(scope="module")
def stores(X, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    with netCDF4.Dataset(directory / "x.nc", "w") as file:
        file.createDimension("row", len(X))
        file.createDimension("column", X.shape[1])
        file.createVariable("x", "f8", ("row", "column"), chunksizes=(500, 60), zlib=True)[:] = X
    with ExitStack() as stack:
        hdf5 = open_hdf5_stores(X, directory, stack) if HAS_HDF5 else defaultdict(skip_without_hdf5)
        yield hdf5 | {
            "zarr": zarr.create_array(directory / "x.zarr", data=X, chunks=(1100, 40)),
            "netcdf": stack.enter_context(netCDF4.Dataset(directory / "x.nc"))["x"],
            "xarray-file": stack.enter_context(xr.open_dataset(directory / "x.nc"))["x"],
            "xarray": xr.DataArray(X),
            "xarray-dask": xr.DataArray(X).chunk({"dim_0": 1000}),
            "dask-csr": da.from_array(X, (1100, 40)).map_blocks(sparse.csr_array),
            "dask-csc": da.from_array(X, (1100, -1)).map_blocks(sparse.csc_matrix),
        }


KINDS = [
    "hdf5",
    "hdf5-gzip",
    "zarr",
    "netcdf",
    "xarray-file",
    "xarray",
    "anndata-csr",
    "anndata-csc",
    "anndata-dense",
]


def fit_and_apply(model, data, y):
    model = clone(model).fit(data, y)
    return np.asarray(model.predict(data) if hasattr(model, "predict") else model.transform(data))


@pytest.mark.parametrize("kind", [*KINDS, "xarray-dask", "dask-csr", "dask-csc"])
def test_each_source_gives_the_answer_of_the_array(X, stores, kind):
    y = X[:, 0] + np.sin(np.arange(len(X)))
    with k.config_context(memory_budget=SMALL):
        for model in MODELS:
            expected = fit_and_apply(model, X, y)
            actual = fit_and_apply(model, stores[kind], y)
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    variances = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    ref.assert_eigenvalues(k.PCA().fit(stores[kind]).explained_variance_, variances, np.float64)


@pytest.mark.parametrize("kind", ["zarr", "anndata-csr"])
def test_a_stream_of_a_store(backend, X, stores, kind):
    with k.config_context(memory_budget=SMALL):
        scores = k.PCA(3).fit_transform(k.stream(stores[kind], backend.backend))
    np.testing.assert_allclose(backend.to_numpy(scores), k.PCA(3).fit_transform(X), atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_and_the_models_that_keep_rows(X, stores, kind, tmp_path):
    with k.config_context(memory_budget="4 MiB"):
        singular = k.linalg.thin_svd(stores[kind]).S
        model = k.NystromKernelPCA(2, n_landmarks=30, random_state=0).fit(stores[kind])
    ref.assert_rounding(singular, np.linalg.svd(X, compute_uv=False), np.float64)
    k.save(model, tmp_path / "model.npz")
    np.testing.assert_array_equal(k.load(tmp_path / "model.npz").transform(X), model.transform(X))


class Slices:
    """The least that a store offers. It records its reads, and fails if two of them overlap."""

    def __init__(self, X, chunks=None):
        self.X, self.dtype, self.chunks = X, X.dtype, chunks
        self.reads, self._busy = [], threading.Lock()

    @property
    def shape(self):
        return self.X.shape

    def __getitem__(self, rows):
        start, stop = rows.start, rows.stop
        assert self._busy.acquire(blocking=False)
        time.sleep(1e-4)
        self.reads.append((start, stop))
        self._busy.release()
        return self.X[rows].copy()


@pytest.mark.parametrize("chunk", [1, 333, 7000])
def test_a_pass_reads_each_chunk_once_and_whole(rng, chunk):
    X = rng.standard_normal((40_000, 20))
    model = k.NystromKernelPCA(2, n_landmarks=50, random_state=0).fit(X[:500])
    store = Slices(X, (chunk, 20))
    with k.config_context(memory_budget="8 MiB"):
        scores = model.transform(store)
    np.testing.assert_allclose(scores, model.transform(X), atol=1e-12)
    reads = Counter(read for read in store.reads if read != (0, 1))
    assert len(reads) > 5
    assert set(reads.values()) == {1}
    assert all(start % chunk == 0 for start, _ in reads)
    assert sum(stop - start for start, stop in reads) == len(X)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("chunks", [None, (50_000, 5)])
def test_scratch_stays_inside_the_budget(rng, form, chunks):
    X = rng.standard_normal((100_000, 40), np.float32)
    store, nbytes = Slices(form(X * (X > 0)), chunks), 8 * 2**20
    nystrom = k.NystromKernelPCA(2, n_landmarks=30, gamma=0.02, random_state=0)
    with k.config_context(memory_budget=nbytes):
        for model in (k.PCA(2), nystrom):
            assert HOST.measure_peak_bytes(lambda model=model: model.fit(store)) < nbytes < X.nbytes


@pytest.mark.parametrize("kind", ["hdf5", "csr", "rows only"])
def test_wide_stores(rng, tmp_path, kind):
    X = ref.draw_clusters(rng, 30, 12_000) * (rng.random((30, 12_000)) < 0.5)
    exact = np.linalg.svd(X - X.mean(0), compute_uv=False)
    with h5py.File(tmp_path / "x.h5", "w") as file, k.config_context(memory_budget="64 MiB"):
        anndata.io.write_elem(file, "csr", sparse.csr_matrix(X))
        file["dense"] = X
        kinds = {"hdf5": file["dense"], "csr": anndata.io.sparse_dataset(file["csr"])}
        store = kinds.get(kind, Slices(X))
        with k.config_context(memory_budget="48 MiB" if kind == "rows only" else "16 MiB"):
            actual = k.PCA(3).fit(store).singular_values_
    ref.assert_eigenvalues(actual**2, exact[:3] ** 2, np.float64)


def test_packed_and_masked_netcdf(rng, tmp_path):
    X = np.round(ref.draw_clusters(rng, 9000, 12), 2)
    missing = rng.random(X.shape) < 0.01
    missing[:5000] = False
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("row", len(X))
        file.createDimension("column", 12)
        variable = file.createVariable("x", "i2", ("row", "column"), fill_value=-999)
        variable.scale_factor = 0.01
        variable[:] = np.ma.masked_array(X, missing)
        with k.config_context(memory_budget=SMALL):
            actual = k.ProbabilisticPCA(2, tol=1e-3).fit(variable)
            with pytest.raises(ValueError, match=f"NaN, first at row {missing.any(1).argmax()},"):
                k.PCA(2).fit(variable)
    expected = k.ProbabilisticPCA(2, tol=1e-3).fit(np.where(missing, np.nan, X))
    np.testing.assert_allclose(actual.explained_variance_, expected.explained_variance_, rtol=1e-6)


def test_leading_axes_of_a_store(X, tmp_path):
    model = k.PCA(3).fit(X)
    store = zarr.create_array(tmp_path / "x", data=X.reshape(100, 30, 60), chunks=(7, 30, 60))
    with k.config_context(memory_budget=SMALL):
        np.testing.assert_allclose(model.transform(store), model.transform(X).reshape(100, 30, 3))


def test_a_closed_file_is_named_and_the_earlier_fit_stays(X, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=X)
        stream = k.stream(dataset, "numpy")
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("n", 60)
        variable = file.createVariable("x", "f8", ("n", "n"))
    anndata.AnnData(sparse.csr_matrix(X)).write_h5ad(tmp_path / "x.h5ad")
    table = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r")
    backed = table.X
    table.file.close()
    model = k.PCA(2).fit(X[:100])
    before = model.transform(X)
    for closed in (dataset, stream, variable, backed):
        for method in (model.fit, model.partial_fit, model.transform):
            with pytest.raises(ValueError, match=r"X could not be read.*closed"):
                method(closed)
    np.testing.assert_array_equal(model.transform(X), before)


@pytest.mark.parametrize("change", [-100, 100])
def test_a_length_that_changes_between_passes(X, change):
    class Changing(Slices):
        def __getitem__(self, rows):
            block = super().__getitem__(rows)
            if rows.stop == len(X):
                self.X = np.resize(X, (len(X) + change, X.shape[1]))
            return block

    model = k.PCA(2).fit(X[:100])
    with (
        k.config_context(memory_budget=SMALL),
        pytest.raises(ValueError, match=r"changed its shape from \(3000, 60\)"),
    ):
        model.fit_transform(Changing(X))
    assert model.n_samples_ == 100


def test_a_chunk_over_the_budget_and_a_store_of_text(X):
    with (
        k.config_context(memory_budget="1 MiB"),
        pytest.raises(MemoryError, match="smaller chunks"),
    ):
        k.PCA(2).fit(Slices(X, X.shape))
    with pytest.raises(ValueError, match="numbers only"):
        k.PCA(2).fit(Slices(X[:9].astype(str)))


@pytest.mark.parametrize("budget", ["1 GiB", "256 KiB"])
def test_masked_integers_stay_missing_in_a_stream(backend, rng, budget):
    X = np.ma.masked_array(
        rng.integers(900, 1100, (8000, 4), np.int16), rng.random((8000, 4)) < 0.1
    )
    X.mask[0] = False
    with k.config_context(memory_budget=budget):
        model = k.ProbabilisticPCA(1, tol=1e-2).fit(k.stream(Slices(X), backend.backend))
    np.testing.assert_allclose(backend.to_numpy(model.mean_), X.mean(0), rtol=1e-3)


def test_responses_views_and_masks_are_not_copied(rng):
    X = rng.standard_normal((3, 8001, 50))
    flat, nbytes = X.reshape(-1, 50), 4 * 2**20
    model = k.PCA(2).fit(X[0])
    expected = model.reconstruction_error(X)
    masked = np.ma.masked_greater(flat, 4)
    calls = [
        lambda: np.testing.assert_allclose(model.reconstruction_error(X[:, 1:]), expected[:, 1:]),
        lambda: k.Ridge().fit(flat[:, :3], Slices(flat)),
        lambda: k.ProbabilisticPCA(1).fit(flat[:99]).transform(masked),
    ]
    with k.config_context(memory_budget=nbytes):
        assert max(map(HOST.measure_peak_bytes, calls)) < nbytes < X.nbytes / 2
        ridge = k.Ridge().fit(flat[:, :3], Slices(flat))
    np.testing.assert_allclose(ridge.coef_, k.Ridge().fit(flat[:, :3], flat).coef_, atol=1e-10)


def test_a_wide_store_with_a_weight_of_zero(rng):
    X = ref.draw_clusters(rng, 40, 20_000)
    with k.config_context(memory_budget="16 MiB"):
        model = k.PCA(3).fit(xr.DataArray(X), sample_weight=np.arange(40) > 0)
    exact = np.linalg.svd(X[1:] - X[1:].mean(0), compute_uv=False)
    ref.assert_eigenvalues(model.singular_values_**2, exact**2, np.float64)


def test_a_sparse_index_out_of_range_is_an_error(X, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        anndata.io.write_elem(file, "X", sparse.csr_matrix(X))
        file["X/indices"][20_000] = 70
        with pytest.raises(ValueError, match="damaged"):
            k.PCA(2).fit(anndata.io.sparse_dataset(file["X"]))
