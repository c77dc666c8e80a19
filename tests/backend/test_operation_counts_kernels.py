"""Bounds on the launches, synchronizations and memory traffic of kernel PCA and randomized SVD."""

import numpy as np
import pytest
from backend import torch_as_gpu

import karhunen
from karhunen import KernelPCA, NystromKernelPCA
from karhunen.bench import data
from karhunen.linalg import randomized_svd

pytestmark = pytest.mark.counted


@pytest.fixture(autouse=True)
def _fused_kernel(monkeypatch):
    torch_as_gpu.simulate_fused_kernel(monkeypatch)


def count_operations(function, X, *arguments):
    X = karhunen.asarray(X, "torch")
    with torch_as_gpu.count_operations() as counts:
        result = function(X, *arguments)
    counts["syncs"] += counts["blocking_uploads"]
    return counts, result


def test_default_nystrom_and_its_transform():
    X, model = data.clustered(500_000), NystromKernelPCA(10, max_error=1e-3, random_state=0)
    counts, scores = count_operations(model.fit_transform, X)
    assert model.kernel_path_ == "fused"
    assert float(model.eigenvalue_error_.max()) <= 1e-3
    assert 0 < counts["launches"] <= 600
    assert counts["syncs"] <= 25
    assert counts["traffic"] <= 3e9

    counts, first = count_operations(model.transform, X[:1])
    assert 0 < counts["launches"] <= 12
    np.testing.assert_allclose(first, scores[:1], atol=1e-4)


def test_exact_kernel_pca():
    model = KernelPCA(10)
    counts, _ = count_operations(model.fit_transform, data.clustered(20_000))
    assert model.kernel_path_ == "fused"
    assert 0 < counts["launches"] <= 400


def test_randomized_svd():
    X = data.make_decaying(20_000, 2000)
    counts, result = count_operations(randomized_svd, X, 50)
    assert 0 < counts["launches"] <= 250
    np.testing.assert_allclose(result.S**2, randomized_svd(X, 50, tol=1e-6).S ** 2, rtol=1e-4)
