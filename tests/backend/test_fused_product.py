"""The Triton kernel: under its interpreter, or on the GPU if one of the backends has one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference as ref
from backends import BackendFixture

import karhunen
from karhunen import KernelPCA, NystromKernelPCA
from karhunen._backend import exp_product

triton = pytest.importorskip("triton")


def allow_array_bounds_in_interpreter(monkeypatch):
    """Triton 3.6 calls `int` on a loop bound of shape (1,), which NumPy 2.5 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)


@pytest.fixture
def device(request, monkeypatch):
    """A backend on which products are fused, with no record of an earlier calibration."""
    monkeypatch.setattr(exp_product, "_failed_backends", set())
    exp_product._calibrate_kernel.cache_clear()
    if request.param == "interpreter":
        from backend import torch_as_gpu

        torch_as_gpu.simulate_gpu(monkeypatch, capability=90)
        allow_array_bounds_in_interpreter(monkeypatch)
        monkeypatch.setattr(exp_product, "CALIBRATION_BYTES", 2**19)
        monkeypatch.setattr(exp_product, "_CALIBRATION_SHAPE", (70, 31))
    set_kernel_seconds(monkeypatch, 0.5)
    with np.errstate(all="ignore"):  # The interpreter computes masked entries by NumPy too.
        yield BackendFixture("torch" if request.param == "interpreter" else request.param)
    exp_product._calibrate_kernel.cache_clear()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        gpus = [
            fixture.label for fixture in metafunc.config.backend_fixtures if fixture.backend.is_gpu
        ]
        labels = ["interpreter"] if is_interpreted else gpus
        marks = [] if is_interpreted else [pytest.mark.parity]
        metafunc.parametrize(
            "device", [pytest.param(x, marks=marks) for x in labels], indirect=True
        )


def set_kernel_seconds(monkeypatch, seconds):
    """Replace the timings: the kernel takes `seconds`, and the plain form 1."""

    def measure_seconds(backend, implementation, problems):
        return 1 if implementation is exp_product.compute_plain_product else seconds

    monkeypatch.setattr(exp_product, "_measure_seconds", measure_seconds)


def make_operands(rng, a_count, b_count, d, gamma=1.0):
    """Rows A and B with A·Bᵀ = −γ‖x − y‖², at distances of the order of 1/√γ."""
    x, y = (rng.standard_normal((count, d)) / np.sqrt(d * gamma) for count in (a_count, b_count))
    a = np.c_[x, np.sum(x * x, axis=1), np.ones(a_count)]
    b = gamma * np.c_[2 * y, -np.ones(b_count), -np.sum(y * y, axis=1)]
    return a.astype(np.float32), b.astype(np.float32)


def run_kernel(device, a, b, v, offset=None, scale=2**0.5):
    operands = [None if x is None else device.to_device(x) for x in (a, b, v, offset)]
    with device.backend.enter_scope():
        return device.to_numpy(exp_product._load_kernel()(device.backend, *operands, scale))


def assert_float32_accuracy(actual, a, b, v, offset=0):
    tile = np.exp(a.astype(float) @ b.astype(float).T)
    bound = 2e-6 * (tile @ np.abs(v) + np.abs(offset))
    assert (np.abs(actual - (tile @ v - offset)) <= bound).all()


@pytest.mark.parametrize(
    ("a_count", "b_count", "d", "column_count"),
    [(1, 1, 1, 1), (129, 65, 3, 33), (127, 63, 17, 31), (5, 2100, 32, 7), (130, 70, 33, 2)],
)
def test_ragged_shapes_agree_with_float64(device, rng, a_count, b_count, d, column_count):
    a, b = make_operands(rng, a_count, b_count, d)
    magnitudes = np.geomspace(1e-20, 1e20, column_count)
    v = (rng.standard_normal((b_count + 1, column_count)) * magnitudes).astype(np.float32)
    assert_float32_accuracy(run_kernel(device, a, b, v[1:], v[0]), a, b, v[1:], v[0])


@pytest.mark.parametrize("gamma", [1e-10, 1e10])
def test_both_products_are_accurate_at_extreme_gamma(device, rng, gamma):
    a, b = make_operands(rng, 90, 70, 5, gamma)
    v, scale = rng.standard_normal((90, 4), np.float32), (2 * gamma) ** 0.5
    assert_float32_accuracy(run_kernel(device, a, b, v[:70], scale=scale), a, b, v[:70])
    assert_float32_accuracy(run_kernel(device, b, a, v, scale=1 / scale), b, a, v)


def test_distant_rows_give_zero_and_invalid_rows_nan(device, rng):
    a, b = make_operands(rng, 5, 70, 3)
    a[:4, 0], a[:4, 3] = [1e6, 1e20, np.inf, np.nan], [1e12, np.inf, np.inf, np.nan]
    v = np.c_[np.ones(70, np.float32), np.zeros(70, np.float32)]
    actual = run_kernel(device, a, b, v)
    np.testing.assert_array_equal(actual[:4], [[0, 0], [0, 0], [np.nan] * 2, [np.nan] * 2])
    assert_float32_accuracy(actual[4:], a[4:], b, v)


@pytest.mark.parametrize("unit", [1, 1e-15, 3e-5, 1e15])
def test_nystrom_agrees_with_the_dense_reference(device, rng, unit):
    X, new = np.split((ref.draw_clusters(rng, 700, 20) * unit).astype(np.float32), [601])
    gamma = 0.02 / unit**2
    model = NystromKernelPCA(
        3, gamma=gamma, landmarks=X[:100], eigen_solver="lanczos", random_state=0
    )
    scores = device.to_numpy(model.fit_transform(device.to_device(X)), np.float32)
    assert model.kernel_path_ == "fused"
    values, expected = ref.solve_nystrom(
        *(ref.compute_kernel("rbf", x, X[:100], gamma) for x in (X, X[:100]))
    )
    ref.assert_eigenvalues(device.to_numpy(model.eigenvalues_), values, np.float32)
    ref.assert_columns(scores, expected, values, np.float32)
    expected = model.to("numpy").transform(new)
    ref.assert_rounding(
        device.to_numpy(model.transform(device.to_device(new))), expected, np.float32
    )
    on_host = NystromKernelPCA(**model.get_params()).fit(X)
    errors = device.to_numpy(model.eigenvalue_error_)
    np.testing.assert_allclose(errors, on_host.eigenvalue_error_, rtol=0.5, atol=1e-4)


def test_exact_kernel_pca_agrees_with_the_dense_reference(device, rng):
    X = ref.draw_clusters(rng, 521, 6).astype(np.float32)
    model = KernelPCA(3, gamma=0.05, eigen_solver="lanczos")
    scores = device.to_numpy(model.fit_transform(device.to_device(X)), np.float32)
    assert model.kernel_path_ == "fused"
    values, expected = ref.solve_kernel_pca(ref.compute_kernel("rbf", X, X, 0.05))
    ref.assert_eigenvalues(device.to_numpy(model.eigenvalues_), values, np.float32)
    ref.assert_columns(scores, expected, values, np.float32)
    ref.assert_rounding(device.to_numpy(model.transform(device.to_device(X))), scores, np.float32)
    X[7, 2] = np.inf
    with pytest.raises(ValueError, match="row 7, column 2"):
        model.transform(device.to_device(X[:9]))


def fit_small_model(device):
    X = ref.draw_clusters(np.random.default_rng(0), 300, 20).astype(np.float32)
    model = NystromKernelPCA(3, gamma=0.05, landmarks=X[:100], eigen_solver="lanczos")
    model.fit(device.to_device(X))
    values = ref.solve_nystrom(
        *(ref.compute_kernel("rbf", x, X[:100], 0.05) for x in (X, X[:100]))
    )[0]
    ref.assert_eigenvalues(device.to_numpy(model.eigenvalues_), values, np.float32)
    return model


def round_to_half(x, xp):
    return xp.astype(xp.astype(x, xp.float16), xp.float32)


def fail_to_compile(*_):
    raise RuntimeError("ptxas failed")


FAULTS = {
    "half precision": lambda run, backend, a, *rest: run(
        backend, round_to_half(a, backend.xp), *rest
    ),
    "last row dropped": lambda run, backend, a, b, v, *rest: run(backend, a, b[:-1], v[:-1], *rest),
    "offset ignored": lambda run, backend, a, b, v, _, scale: run(backend, a, b, v, None, scale),
    "NaN": lambda run, *operands: run(*operands) * np.nan,
    "compilation": fail_to_compile,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_gives_one_warning_and_the_plain_path(device, monkeypatch, fault):
    run = exp_product._load_kernel()
    monkeypatch.setattr(exp_product, "_load_kernel", lambda: lambda *x: FAULTS[fault](run, *x))
    with pytest.warns(RuntimeWarning, match="fused Triton kernel is disabled") as caught:
        assert fit_small_model(device).kernel_path_ == "plain"
    assert len(caught) == 1
    assert not exp_product.is_fused(device.backend, 20)  # Another width does not warn again.


def test_a_slower_kernel_is_not_used(device, monkeypatch):
    set_kernel_seconds(monkeypatch, 2)
    assert fit_small_model(device).kernel_path_ == "plain"


def test_gradients_take_the_plain_path(device):
    if not device.name.startswith("torch"):
        pytest.skip("Only Torch has gradients.")
    model = fit_small_model(device)
    X = karhunen.asarray(np.ones((4, 20), np.float32), device.backend).requires_grad_()
    model.transform(X)[:, 0].sum().backward()
    on_host, step = model.to("numpy"), 1e-4 * np.eye(20)
    expected = (on_host.transform(1 + step) - on_host.transform(1 - step))[:, 0] / 2e-4
    assert model.kernel_path_ == "fused"
    np.testing.assert_allclose(device.to_numpy(X.grad[0]), expected, atol=1e-5)


def test_the_kernel_compiles_to_tensor_cores_without_spills():
    """In another process, because this one may have Triton's interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernel.py")]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [line.split()[0] for line in lines] == ["80", "89", "90"] * 2
    assert all(re.search(r"STACK:0 .*LOCAL:0 .*mma", line) for line in lines), lines
