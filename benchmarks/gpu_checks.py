"""Checks that need a GPU. Each takes a backend, and yields lines or records for the report.

On a CPU backend, or on the emulation of CuPy, the same code makes a dry run at a small size.
"""

from functools import partial

import numpy as np
import reference as ref
from scipy import stats

import karhunen
from karhunen import asarray
from karhunen.bench import data
from karhunen.bench.timing import measure_call


def is_real_gpu(backend):
    return backend.is_gpu and "emulated" not in backend.get_version()


def scale_size(backend, full_size, min_size=1):
    return full_size if is_real_gpu(backend) else max(min_size, full_size // 1000)


def describe_outcome(call):
    """A library's own behaviour is only recorded, whether it answers or raises."""
    try:
        return call()
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error)[:80]}"


def get_verdict(backend, is_met):
    return "dry run" if not is_real_gpu(backend) else "met" if is_met else "MISSED"


def check_float32_svd(backend):
    host = ref.draw_with_singular_values(
        np.random.default_rng(0), 2000, 200, np.logspace(0, -4, 200)
    ).astype(np.float32)
    exact, X = np.linalg.svd(host.astype(np.float64), compute_uv=False), asarray(host, backend)

    def compute_error(svd):
        return np.abs(asarray(svd(X)[1], "numpy") - exact).max() / 2**-23

    drivers = {"default": partial(backend.xp.linalg.svd, full_matrices=False)}
    if str(backend).startswith("torch"):
        drivers |= {d: partial(drivers["default"], driver=d) for d in ("gesvd", "gesvdj", "gesvda")}
    for name, svd in drivers.items():
        yield f"{name}: {describe_outcome(lambda svd=svd: f'{compute_error(svd):.1f} eps')}"
    yield f"thin_svd: {(thin_svd_error := compute_error(karhunen.linalg.thin_svd)):.1f} eps"
    assert thin_svd_error < 10


def check_large_eigh_stack(backend):
    A = backend.make_sampler(0).draw_normal((scale_size(backend, 2**16 + 1), 8, 8))
    A = A + A.mT
    actual = asarray(values := backend.eigh(A)[0], "numpy")
    np.testing.assert_allclose(actual[:, ::-1], np.linalg.eigvalsh(asarray(A, "numpy")), atol=1e-11)
    error = describe_outcome(
        lambda: float(abs(backend.xp.linalg.eigh(A)[0][:, -1] - values[:, 0]).max())
    )
    yield f"{len(A):,} matrices at once, the library's error: {error}"


def check_indefinite_cholesky(backend):
    for shape in ((2, 2), (3, 2, 2)):
        A = asarray(np.broadcast_to([[1.0, 2.0], [2.0, 1.0]], shape).copy(), backend)
        own = describe_outcome(
            lambda A=A: asarray(backend.xp.linalg.cholesky(A), "numpy").ravel()[:4]
        )
        yield f"shape {shape}: {own}"
        assert np.isnan(asarray(backend.cholesky(A), "numpy")[..., -1, -1]).all()


def check_gamma_draws(backend):
    for degrees in (1.0, 7.0, 1e6):
        draws = backend.make_sampler(0).draw_chi_square(backend.full((1,), degrees), (200_000,))
        p = stats.kstest(asarray(draws, "numpy"), stats.chi2(degrees).cdf).pvalue
        yield f"χ² on {degrees:g} degrees: Kolmogorov-Smirnov p = {p:.2f}"
        assert p > 1e-4
    if str(backend).startswith("torch"):
        import torch

        shapes, stream = backend.full((100_000,), 3.0), torch.Generator(backend.device)
        mean = describe_outcome(lambda: torch._standard_gamma(shapes, stream).mean())
        yield f"_standard_gamma(3): {mean}"


def check_fused_dtype(backend):
    def apply_exponential(x):
        return backend.xp.exp(-0.5 * x)

    x = backend.full((8,), 1.0, backend.xp.float32)
    yield f"float32 in, unfused: {apply_exponential(x).dtype}"
    if str(backend).startswith("cupy"):
        import cupy

        yield f"cupy.fuse: {describe_outcome(lambda: cupy.fuse(apply_exponential)(x).dtype)}"


def check_libraries(backend):
    """How the library behaves where its documentation leaves doubt."""
    for check in (
        check_float32_svd,
        check_indefinite_cholesky,
        check_gamma_draws,
        check_fused_dtype,
        check_large_eigh_stack,
    ):
        yield from check(backend)


def measure_streamed_nystrom(backend):
    """Rows that stay on the host. The float32 eigenvalues must agree with those in float64."""
    host = data.clustered(scale_size(backend, 4_000_000))
    count = scale_size(backend, 1024, 100)
    model = karhunen.NystromKernelPCA(10, n_landmarks=count, landmarks="uniform", random_state=0)
    fit = partial(model.fit_transform, karhunen.stream(host, backend))
    seconds = measure_call(fit, backend, rounds=1).seconds
    yield {"seconds": seconds, "kernel_path_": getattr(model, "kernel_path_", None)}
    actual = asarray(model.eigenvalues_, "numpy")
    expected = model.fit(karhunen.stream(host, backend, dtype="float64")).eigenvalues_
    ref.assert_eigenvalues(actual, asarray(expected, "numpy"), np.float32)
