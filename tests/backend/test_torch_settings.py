"""A caller's process-wide Torch settings neither change our results nor are changed by us."""

import numpy as np
import pytest
import reference as ref
import torch

from karhunen import NystromKernelPCA
from karhunen.linalg import thin_svd


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_lowered_products_and_autocast(backend, rng, precision):
    X = backend.to_device(ref.draw_clusters(rng, 3000, 64), np.float32)
    model = NystromKernelPCA(3, n_landmarks=256, eigen_solver="lanczos", random_state=0)
    expected = backend.to_numpy(model.fit_transform(X))
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast("cuda" if "cuda" in backend.name else "cpu", dtype=torch.bfloat16):
            actual = backend.to_numpy(model.fit_transform(X), np.float32)
        assert torch.get_float32_matmul_precision() == precision
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_array_equal(actual, expected)


def test_an_inherited_precision_stays_inherited():
    engines = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    for engine in engines:
        engine.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    try:
        thin_svd(torch.eye(3))
        assert [engine.fp32_precision for engine in engines] == ["tf32", "tf32"]
    finally:
        torch.backends.fp32_precision = "none"
    assert [engine.fp32_precision for engine in engines] == ["none", "none"]


def test_the_older_switch_can_be_read_during_a_fit():
    def kernel(a, b):
        assert not torch.backends.cuda.matmul.allow_tf32
        return a @ b.T

    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        NystromKernelPCA(kernel=kernel).fit(torch.eye(5))
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_sparse_tensors_are_refused():
    with pytest.raises(ValueError, match="SciPy sparse"):
        thin_svd(torch.eye(3).to_sparse())


def test_gradients_are_left_alone():
    X = torch.rand(30, 4, requires_grad=True)
    assert not thin_svd(X).U.requires_grad
    assert not NystromKernelPCA().fit_transform(X).requires_grad
    assert X.requires_grad


@pytest.mark.parametrize(
    ("given", "promoted"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.uint8, torch.float64),
        (torch.bool, torch.float64),
    ],
)
def test_promotion(given, promoted):
    X = (3 * torch.rand(40, 5, generator=torch.Generator().manual_seed(0))).floor().to(given)
    model = NystromKernelPCA(random_state=0)
    torch.testing.assert_close(model.fit_transform(X), model.fit_transform(X.to(promoted)))
