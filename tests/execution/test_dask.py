"""On a real cluster of two worker processes, on loopback."""

import os
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference as ref
from distributed import Client, LocalCluster
from sklearn.base import clone
from sklearn.model_selection import KFold

import karhunen as k

pytestmark = pytest.mark.xdist_group("cluster")

CHUNKS = ((700, 0, 1, 1299, 2000), (5, 7))
MODELS = [
    k.PCA(3),
    k.PCA(3, svd_solver="randomized", standardize=True, whiten=True),
    k.PCA(0.9, svd_solver="full"),
    k.NystromKernelPCA(3, n_landmarks=150, random_state=0),
    k.NystromKernelPCA(
        3, n_landmarks=150, eigen_solver="lanczos", landmarks="rpcholesky", random_state=0
    ),
    k.ProbabilisticPCA(3),
    k.FactorAnalysis(2, rotation="varimax"),
    k.PCR(5, cv=3),
    k.Ridge(cv=KFold(2, shuffle=True, random_state=0)),
    k.PLSRegression(3),
    k.GaussianRandomProjection(4, random_state=0),
    k.SparseRandomProjection(4, random_state=0),
    k.RandomFourierFeatures(9, random_state=0),
]


@pytest.fixture(scope="module")
def cluster():
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        # An idle worker would otherwise fetch a chunk now and then, and count as traffic.
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        # At its default estimate of 100 MB/s, the scheduler also moves chunks to balance the load.
        dask.config.set({"distributed.scheduler.bandwidth": 1000}),
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    with cluster.as_current():
        yield cluster


@pytest.fixture
def X(rng):
    return ref.draw_clusters(rng, 4000, 12) + 100


def make_logged_array(X, log, chunks=CHUNKS):
    """X as a Dask array that notes in a file each time that a process computes its last chunk."""

    def log_last_chunk(block, block_id=None):
        if block_id == (len(chunks[0]) - 1, 0):
            with Path(log).open("a") as file:
                print(os.getpid(), file=file)
        return block

    Path(log).touch()
    return da.from_array(X, chunks).map_blocks(log_last_chunk, meta=X[:0])


def apply_model(model, X):
    return model.predict(X) if hasattr(model, "predict") else model.transform(X)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_the_result_is_the_local_one_and_is_lazy(client, X, tmp_path, model):
    y, log = X[:, 0] * X[:, 1], tmp_path / "log"
    expected = apply_model(clone(model).fit(X, y), X)
    model = clone(model).fit(remote := make_logged_array(X, log), da.from_array(y, 1500))
    passes = log.read_text().split()
    lazy = apply_model(model, remote)
    assert log.read_text().split() == passes
    assert str(os.getpid()) not in passes
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-6)
    np.testing.assert_allclose(apply_model(model, X), expected, atol=1e-6)


def test_the_other_methods_and_missing_values(client, X):
    gappy = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)
    for model, data, methods in [
        (k.PCA(3), X, ["score", "score_samples", "mahalanobis", "is_outlier", "fit_transform"]),
        (k.ProbabilisticPCA(3), gappy, ["score", "impute", "transform"]),
        (k.NystromKernelPCA(n_landmarks=50, random_state=0), X, ["fit_transform"]),
    ]:
        local_model, remote_model = (
            clone(model).fit(data),
            model.fit(remote := da.from_array(data, 2500)),
        )
        for name in methods:
            actual = np.asarray(getattr(remote_model, name)(remote), float)
            np.testing.assert_allclose(actual, getattr(local_model, name)(data), atol=1e-5)
    np.testing.assert_allclose(
        remote_model.approximation_error_, local_model.approximation_error_, rtol=1e-5
    )
    remote, y = da.from_array(X, 2500), X[:, 0] ** 2
    assert k.Ridge().fit(remote, y).score(remote, y) == pytest.approx(
        k.Ridge().fit(X, y).score(X, y)
    )


def test_frames_unknown_sizes_wide_data_and_lazy_features(client, X, rng):
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcdefghijkl")), npartitions=3)
    frame = frame.astype({"b": "Float64"})
    model, kept = k.PCA(2).fit(frame[frame.a > 100]), X[X[:, 0] > 100]
    actual = model.transform(frame[list("lkjihgfedcba")]).compute()
    np.testing.assert_allclose(actual, k.PCA(2).fit(kept).transform(X), atol=1e-9)
    wide = ref.draw_clusters(rng, 150, 900)
    features = k.RandomFourierFeatures(60, random_state=0).fit(X)
    for remote_model, local_model in (
        (da.from_array(wide, 60), wide),
        (features.lazy_transform(da.from_array(X, 1500)), features.transform(X)),
    ):
        np.testing.assert_allclose(
            k.PCA(2).fit(remote_model).components_, k.PCA(2).fit(local_model).components_, atol=1e-5
        )


def test_pca_reads_the_data_twice_and_moves_only_summaries(client, tmp_path):
    def get_transferred_bytes():
        between = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(between.values())

    X = da.random.default_rng(0).normal(size=(400_000, 20), chunks=(50_000, 20))
    before = get_transferred_bytes()
    k.PCA(3).fit(X)
    assert 0 < get_transferred_bytes() - before < X.nbytes / 100
    k.PCA(3).fit(make_logged_array(np.random.default_rng(0).random((4000, 12)), tmp_path / "log"))
    assert len((tmp_path / "log").read_text().split()) == 2


def test_a_worker_killed_in_mid_fit_changes_nothing(client, X, tmp_path):
    def kill_worker_once(block, block_id=None):
        if block_id == (13, 0) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return block

    model = k.PCA(3).fit(da.from_array(X, (200, 12)).map_blocks(kill_worker_once, meta=X[:0]))
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(
        model.explained_variance_, k.PCA(3).fit(X).explained_variance_, rtol=1e-12
    )
    client.wait_for_workers(2, timeout=60)


def test_what_cannot_be_distributed_says_so_and_computes_nothing(X, tmp_path):
    remote = make_logged_array(X, tmp_path / "log")
    for call in (
        *(model().fit for model in (k.KernelPCA, k.ClassicalMDS, k.Isomap, k.TSNE)),
        k.linalg.thin_svd,
        k.select_rank,
        lambda X: k.stream(X, "numpy"),
        lambda X: k.asarray(X, "numpy"),
        lambda X: k.FactorAnalysis().fit(X.T),
    ):
        with pytest.raises(
            (TypeError, ValueError), match=r"cannot be distributed|not support for Dask"
        ):
            call(remote)
    assert not (tmp_path / "log").read_text()


@pytest.mark.parametrize("model", [MODELS[0], MODELS[3], MODELS[-1]])
def test_nan_is_named_by_its_row_in_the_whole_array(client, X, model):
    model, X[2345, 6] = clone(model).fit(X), np.nan
    for call in (model.fit, lambda X: model.transform(X).compute()):
        with pytest.raises(ValueError, match="NaN, first at row 2345, column 6"):
            call(da.from_array(X, CHUNKS))


@pytest.mark.parametrize(("noise", "trials"), [("gaussian", 40_000), ("uniform", 3000)])
def test_simulations_do_not_depend_on_the_workers(client, noise, trials):
    def simulate_curve(**where):
        return k.phase_transition(30, 20, [0, 2], trials, noise=noise, random_state=0, **where)

    both = simulate_curve(client=client)
    with dask.annotate(workers=list(client.scheduler_info()["workers"])[:1]):
        np.testing.assert_array_equal(simulate_curve(client=client).eigenvalues, both.eigenvalues)
    np.testing.assert_allclose(both.eigenvalues, simulate_curve().eigenvalues, rtol=1e-10)
    assert len(np.unique(both.eigenvalues)) == 2 * trials


def test_cupy_chunks(backend, X):
    """Dask takes NumPy's and CuPy's chunks. Only a machine with a GPU has the second."""
    if backend.name not in ("numpy", "cupy"):
        with pytest.raises(ValueError, match="fitted on"):
            k.PCA(2).fit(backend.to_device(X)).transform(da.from_array(X))
        return
    remote = da.from_array(backend.to_device(X), 1500, asarray=False)
    for model in (MODELS[0], MODELS[3], MODELS[7]):
        actual = apply_model(clone(model).fit(remote, X[:, 0] ** 2), remote).compute()
        np.testing.assert_allclose(
            backend.to_numpy(actual), apply_model(clone(model).fit(X, X[:, 0] ** 2), X), atol=1e-6
        )
