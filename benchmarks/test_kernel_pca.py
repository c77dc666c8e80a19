from functools import partial

import fashion_mnist
import numpy as np
import pytest
import reference as ref
import sklearn.decomposition
from sklearn.metrics.pairwise import rbf_kernel
from speed_targets import assert_lower_bound, mark_known_miss

import karhunen
from karhunen import KernelPCA, NystromKernelPCA
from karhunen.bench import WORKLOADS, data


def compute_dense_nystrom_eigenvalues(X, model):
    points = karhunen.asarray(model.landmarks_, "numpy").astype(np.float64)
    values, vectors = np.linalg.eigh(rbf_kernel(points, gamma=model.gamma_))
    whitening, scatter, total = vectors / np.sqrt(values + model.regularization_), 0, 0
    for part in np.array_split(X, len(X) // 5000):
        features = rbf_kernel(part.astype(np.float64), points, gamma=model.gamma_) @ whitening
        scatter, total = scatter + features.T @ features, total + features.sum(0)
    return np.linalg.eigvalsh(scatter - np.outer(total, total) / len(X))[::-1]


@pytest.mark.parametrize(
    ("source", "k", "gamma_factor", "backend", "target"),
    [
        pytest.param("clustered", 10, 1, "numpy", 10, id="clustered"),
        pytest.param(
            "fashion",
            10,
            1,
            "numpy",
            5,
            id="fashion-mnist",
            marks=mark_known_miss("4.97x: bound by the kernel's matrix products"),
        ),
        pytest.param("clustered", 10, 30, "numpy", 1, id="narrow"),
        pytest.param("clustered", 200, 1, "numpy", 1, id="k=200"),
        pytest.param("clustered", 10, 1, "torch", 4, id="clustered-torch"),
    ],
)
def test_nystrom(timer, source, k, gamma_factor, backend, target):
    X = data.clustered(200_000) if source == "clustered" else fashion_mnist.load_images()
    spec = WORKLOADS["NystromKernelPCA"].make_spec(X, k=k, m=2000, gamma_factor=gamma_factor)
    (model, _), ratio = timer.run_spec(spec, *((5, 3) if target > 1 else (2, 1)), backend)
    actual = karhunen.asarray(model.eigenvalues_, "numpy")
    ref.assert_eigenvalues(actual, compute_dense_nystrom_eigenvalues(X, model), np.float32)
    assert_lower_bound(ratio, target)


def test_nystrom_on_two_million_rows(timer):
    X = data.clustered(2_000_000)
    model = NystromKernelPCA(10, n_landmarks=2000, landmarks="uniform", random_state=0)
    timer.measure_karhunen(lambda: model.fit_transform(X), rounds=3)
    ratio = timer.measure_peer("a tenth of the rows", lambda: model.fit_transform(X[:200_000]))
    assert 1 / ratio <= 12
    assert timer.measure_scratch(lambda: model.fit_transform(X)) <= 2**30


def test_exact(timer):
    """The dense solver is left out: it takes minutes."""
    X = data.clustered(20_000)
    make_spec = partial(WORKLOADS["KernelPCA"].make_spec, k=10)
    (model, _), arpack = timer.run_spec(make_spec(X))
    ratios = (
        arpack,
        timer.measure_peer("randomized", partial(make_spec(X, solver="randomized").peer_call, X)),
    )
    peer = sklearn.decomposition.KernelPCA(
        10, kernel="rbf", gamma=model.gamma, eigen_solver="arpack"
    )
    exact = peer.fit(X.astype(np.float64)).eigenvalues_
    ref.assert_eigenvalues(model.eigenvalues_, exact, np.float32)
    assert min(ratios) >= 6


def test_exact_on_100_000_rows(timer):
    X, model = data.clustered(100_000), KernelPCA(10)
    timer.measure_karhunen(lambda: model.fit_transform(X), rounds=1)
    assert timer.measure_scratch(lambda: model.fit_transform(X)) <= 2**30
