import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import karhunen


def test_asarray_moves_between_every_pair_of_backends(backend, dtype, rng, pytestconfig):
    X = rng.random((5, 3)).astype(dtype)[::-1, ::-1]
    for other in pytestconfig.backend_fixtures:
        moved = karhunen.asarray(karhunen.asarray(X, backend.backend), other.backend)
        np.testing.assert_array_equal(other.to_numpy(moved, dtype), X)


def test_a_failed_cholesky_is_nan_and_never_finite(backend):
    indefinite = backend.to_device([[4.0, 5, 0], [5, 4, 0], [0, 0, 1]])
    with backend.backend.enter_scope():
        assert np.isnan(backend.to_numpy(backend.backend.cholesky(indefinite))[-1, -1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("jax", "backend='jax' must be 'numpy'"),
        ("cuda", "torch:cuda"),
        ("torch:cuda:99", "CUDA device 99"),
        ("cupy:99", "CUDA device 99"),
    ],
)
def test_unknown_backends_and_devices(name, message):
    with pytest.raises(ValueError, match=message):
        karhunen.asarray([1.0], name)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"not installed.*'cuda12' or 'cuda13'"):
        karhunen.stream(np.ones((2, 2)), backend="cupy")


def test_imports_stay_light():
    code = """if True:
        import sys, karhunen
        assert "numpy" not in sys.modules
        karhunen.linalg.thin_svd([[1.0, 2.0]])
        assert "sklearn" not in sys.modules
        karhunen.NystromKernelPCA().fit([[1.0], [2.0], [4.0]])
        print(sorted({"torch", "cupy", "dask", "matplotlib"} & set(sys.modules)))
    """
    source = Path(karhunen.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=source, text=True) == "[]\n"
