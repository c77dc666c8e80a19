"""Dask, and a file larger than the process's memory."""

import os
import subprocess
import sys
import time
from unittest import mock

import dask
import dask.array as da
import dask_ml.decomposition
import numpy as np
import psutil
import pytest
import reference as ref
from distributed import Client, LocalCluster, wait
from sklearn.base import clone

import karhunen
from karhunen.bench import data

CHUNK = 125_000


@pytest.fixture
def client():
    """Dask's settings for its workers would stay in the environment, and bind later commands."""
    with (
        mock.patch.dict(os.environ),
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def scatter_chunks(client, X):
    """X in chunks that the workers hold."""
    parts = client.scatter(np.split(X, len(X) // CHUNK), hash=False)
    remote = da.concatenate([da.from_delayed(part, (CHUNK, X.shape[1]), X.dtype) for part in parts])
    return wait(remote := remote.persist()) and remote


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pca_against_dask_ml(timer, client, dtype):
    """Even against its settings that are far less accurate. With 8 iterations it overflows."""
    X = data.make_decaying(2_000_000, 100).astype(dtype)
    exact, remote = np.linalg.eigvalsh(np.cov(X.T))[:-11:-1], scatter_chunks(client, X)
    model, ratios = timer.measure_karhunen(lambda: karhunen.PCA(10).fit(remote)), {}
    ref.assert_eigenvalues(model.explained_variance_, exact, dtype)
    for solver, power in (("randomized", 0), ("randomized", 4), ("full", 0)):
        peer = dask_ml.decomposition.PCA(
            10, svd_solver=solver, iterated_power=power, random_state=0
        )
        ratio = timer.measure_peer(
            f"dask-ml {solver} {power}", lambda peer=peer: peer.fit(remote), 1
        )
        timer.add_note(f"its error {np.abs(peer.explained_variance_ / exact - 1).max():.0e}")
        ratios[solver, power] = ratio
    assert min(ratios.values()) >= 2


@pytest.mark.parametrize(
    "model",
    [
        karhunen.PCA(10),
        karhunen.NystromKernelPCA(10, n_landmarks=2000, landmarks="uniform", random_state=0),
    ],
    ids=["PCA", "Nystrom"],
)
def test_traffic(timer, client, model):
    """The bytes are all that crossed loopback, so nothing else may be using it."""
    X = data.clustered(2_000_000)
    remote = scatter_chunks(client, X)

    def count_sent_bytes():
        """In all, and as chunks that Dask's scheduler chose to move to a less busy worker."""
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log)).values()
        sizes = [size for log in logs for entry in log for size in entry["keys"].values()]
        chunks = sum(size for size in sizes if size >= X[:CHUNK].nbytes)
        return np.array([psutil.net_io_counters(pernic=True)["lo"].bytes_sent, chunks])

    def measure_traffic(part):
        before = count_sent_bytes()
        clone(model).fit(part)
        total, chunks = (count_sent_bytes() - before) / 1e6
        timer.add_note(
            f"{len(part):,} rows: {total - chunks:.1f} MB, and {chunks:.0f} MB of chunks"
        )
        return 1e6 * (total - chunks)

    measure_traffic(scatter_chunks(client, X[:1_000_000]))
    moved = timer.measure_karhunen(lambda: measure_traffic(remote), rounds=1, warm_up=False)
    timer.measure_peer("in one process", lambda: clone(model).fit(X), 1)
    assert moved < X.nbytes / 5


def test_a_ten_gigabyte_file(timer, tmp_path):
    """The process's own memory is what is resident, less the file cache."""
    block, copies = data.clustered(1_000_000, 128), 20
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (copies * 10**6, 128))
    for j, part in enumerate(np.split(X, copies)):
        part[:] = block + j / 100
    del X, part

    def measure_peak_memory():
        command = [sys.executable, "-m", "karhunen", "embed", "X.npy", "--out", "scores.npy"]
        process, max_bytes = psutil.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            memory = process.memory_info()
            max_bytes = max(max_bytes, memory.rss - memory.shared)
            time.sleep(0.02)
        assert process.returncode == 0
        return max_bytes

    try:
        max_bytes = timer.measure_karhunen(measure_peak_memory, rounds=1, warm_up=False)
        timer.add_note(f"own memory {max_bytes / 2**20:.0f} MiB")
    finally:
        (tmp_path / "X.npy").unlink()
    assert np.load(tmp_path / "scores.npy", "r").shape == (copies * 10**6, 2)
    assert max_bytes < 2 * 2**30


@pytest.mark.parametrize(("arguments", "max_seconds"), [("--help", 0.5), ("bench", 60)])
def test_the_command_answers_in_time(timer, arguments, max_seconds):
    command = [sys.executable, "-m", "karhunen", arguments]
    timer.measure_karhunen(
        lambda: subprocess.run(command, check=True, capture_output=True), 1, warm_up=False
    )
    assert timer.seconds < max_seconds
