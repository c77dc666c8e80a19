"""CuPy together with Torch, pandas and the command line."""

import subprocess
import sys

import numpy as np
import pytest
import reference as ref

from karhunen import PCA, NystromKernelPCA, asarray, stream

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("name", ["cupy", "cupy:1"])
@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[:, ::-1], np.s_[::-2, 1:]], ids=str)
def test_reversed_views_move_to_torch_and_back(torch_gpu, cupy, rng, name, key):
    X = rng.random((6, 4))
    with torch_gpu.counters.count_operations(), cupy.counters.count_operations() as counts:
        view = asarray(X, name)[key]
        tensor = asarray(view, "torch")
        back = asarray(tensor, name)
    assert (counts["uploaded"], counts["downloaded"]) == (X.nbytes, 0)  # Not by way of the host.
    assert back.device == view.device
    np.testing.assert_array_equal(tensor.numpy(), X[key])
    np.testing.assert_array_equal(back.get(), X[key])


def test_a_model_moves_to_torch(torch_gpu, rng):
    X = ref.draw_clusters(rng, 100, 5)
    model = PCA(3).fit(asarray(X, "cupy:1")).to("torch")
    ref.assert_rounding(
        model.transform(torch_gpu.to_device(X)).numpy(), PCA(3).fit_transform(X), np.float64
    )


@pytest.mark.parametrize("method", ["transform", "fit_transform"])
def test_pandas_output_is_a_frame_on_the_host(rng, method):
    host = rng.random((20, 4))
    X = asarray(host, "cupy:1")
    frame = getattr(PCA(2).fit(X).set_output(transform="pandas"), method)(X)
    assert list(frame.columns) == ["pca0", "pca1"]
    np.testing.assert_allclose(frame, PCA(2).fit_transform(host), atol=1e-12)


def test_pandas_output_gathers_a_dask_array_of_cupy_chunks(rng):
    host = rng.random((20, 4))
    X = pytest.importorskip("dask.array").from_array(asarray(host, "cupy:1"), 12, asarray=False)
    frame = PCA(2).set_output(transform="pandas").fit_transform(X)
    np.testing.assert_allclose(frame, PCA(2).fit_transform(host), atol=1e-12)


def test_a_broken_installation_is_reported_before_any_fit(cupy, monkeypatch):
    from karhunen._backend import cupy_backend

    def missing(*_):
        raise RuntimeError("libcusolver.so: cannot open shared object file")

    cupy_backend._check_installation.cache_clear()
    monkeypatch.setattr(cupy.linalg, "cholesky", missing)
    with pytest.raises(ImportError, match=r"libcusolver.*'cuda12' or 'cuda13' extra"):
        stream(np.ones((3, 2)), "cupy:1")


def test_the_embed_command_gives_numpys_answer(rng, tmp_path):
    X = ref.draw_clusters(rng, 3000, 20).astype(np.float32)
    np.save(tmp_path / "X.npy", X)
    command = [sys.executable, "-W", "error", "-m", "karhunen", "embed", tmp_path / "X.npy"]
    command += ["--out", tmp_path / "Z.npy", "-k", "3", "-m", "200", "--backend", "cupy:1"]
    assert "in float32 on cupy:1" in subprocess.check_output(command, text=True)
    expected = NystromKernelPCA(3, n_landmarks=200, random_state=0).fit_transform(X)
    ref.assert_rounding(np.load(tmp_path / "Z.npy"), expected, np.float32)
