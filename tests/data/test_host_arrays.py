"""NumPy arrays with unusual strides or dtypes, and Dask results as frames."""

import numpy as np
import pytest

import karhunen as k
from karhunen._backend import HOST


def compute_variances(X):
    return np.linalg.eigvalsh(np.cov(X.astype(np.float64).T))[::-1][:2]


def test_a_reversed_view_of_one_row_is_streamed(backend, rng):
    X = rng.normal(size=(20, 4))
    model = k.PCA(2).fit(backend.to_device(X))
    actual = backend.to_numpy(model.transform(k.stream(X[::-1][:1], backend.backend)))
    np.testing.assert_allclose(actual, (X[-1:] - X.mean(0)) @ backend.to_numpy(model.components_).T)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_read_as_float32(backend, rng, name):
    X = rng.normal(size=(200, 4)).astype(getattr(pytest.importorskip("ml_dtypes"), name))
    for data in (k.stream(X, backend.backend), k.asarray(X, backend.backend)):
        actual = backend.to_numpy(k.PCA(2).fit(data).explained_variance_, np.float32)
        np.testing.assert_allclose(actual, compute_variances(X), rtol=1e-5)


def test_a_large_bfloat16_array_is_converted_in_blocks(rng, tmp_path):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    X = np.memmap(tmp_path / "X", bfloat16, "w+", shape=(200_000, 20))
    X[:] = rng.standard_normal(X.shape, np.float32)
    model = k.PCA(2).fit(X[:9])
    with k.config_context(memory_budget="8 MiB"):
        assert HOST.measure_peak_bytes(lambda: model.fit(X)) < 8 * 2**20
    np.testing.assert_allclose(model.explained_variance_, compute_variances(X), rtol=1e-5)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_gathers_dask_scores(rng, library):
    X = rng.normal(size=(40, 4)).astype(pytest.importorskip("ml_dtypes").bfloat16)
    chunked = pytest.importorskip("dask.array").from_array(X, (10, 4))
    scores = k.PCA(2).set_output(transform=library).fit_transform(chunked)
    assert isinstance(scores, pytest.importorskip(library).DataFrame)
    np.testing.assert_allclose(scores.to_numpy().var(0, ddof=1), compute_variances(X), rtol=1e-5)
