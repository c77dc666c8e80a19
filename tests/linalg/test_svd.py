import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from reference import TOL, assert_columns, draw_with_singular_values

from karhunen import config_context
from karhunen.linalg import randomized_svd, thin_svd

SPECTRA = {
    "flat": np.ones(40),
    "cond-1e3": np.logspace(0, -3, 40),
    "cond-1e7": np.logspace(0, -7, 40),
    "cond-1e12": np.logspace(0, -12, 40),
    "cond-1e20": np.logspace(0, -20, 40),
    "rank-3": np.ones(3),
}


def assert_thin_svd(backend, X, dtype):
    X = X.astype(dtype)
    U, S, Vh = (backend.to_numpy(part, dtype) for part in thin_svd(backend.to_device(X)))
    X, eps, r = X.astype(np.float64), np.finfo(dtype).eps, min(X.shape[-2:])
    exact = np.linalg.svd(X, compute_uv=False)
    assert (np.abs(S - exact) <= 30 * eps * exact[..., :1]).all()
    assert np.abs(U.mT @ U - np.eye(r)).max() <= 50 * eps
    assert np.abs(Vh @ Vh.mT - np.eye(r)).max() <= 50 * eps
    residual = np.linalg.norm(U * S[..., None, :] @ Vh - X, 2, axis=(-2, -1))
    assert (residual <= 50 * eps * exact[..., 0]).all()


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(1500, 40), (40, 1500), (50, 40), (15, 50, 40)])
def test_thin_svd_is_accurate_at_any_condition(backend, dtype, rng, spectrum, shape):
    *batch, n, d = shape
    members = [draw_with_singular_values(rng, n, d, SPECTRA[spectrum]) for _ in np.ndindex(*batch)]
    assert_thin_svd(backend, np.reshape(members, shape), dtype)


@pytest.mark.parametrize("weak", [1, 30, 100])
@pytest.mark.parametrize("level", [3e-4, 3e-5, 1e-7, 0])
def test_thin_svd_of_a_square_float32_matrix_with_small_values(backend, rng, weak, level):
    values = np.r_[np.ones(150 - weak), level * np.linspace(1, 0.8, weak)]
    assert_thin_svd(backend, draw_with_singular_values(rng, 150, 150, values), np.float32)


@pytest.mark.parametrize("shape", [(9000, 12), (150, 150)])
@pytest.mark.parametrize(
    "fault",
    ["zero column", "zero rows", "repeated column", "graded", "zeros", "offset"],
)
def test_thin_svd_of_degenerate_columns(backend, dtype, rng, fault, shape):
    X = rng.standard_normal(shape)
    match fault:
        case "zero column":
            X[:, 3] = 0
        case "zero rows":
            X[:20] = 0
        case "repeated column":
            X[:, 3] = X[:, 7]
        case "graded":
            X *= np.logspace(0, -30, shape[1])
        case "zeros":
            X[:] = 0
        case "offset":
            X += 1e4
    assert_thin_svd(backend, X, dtype)


@pytest.mark.parametrize("constant", [2, 150])
def test_thin_svd_of_constant_float32_columns(backend, rng, constant):
    """The rounding errors of their Gram matrix all have one sign, and can pass for signal."""
    X = rng.standard_normal((1100, 150)) / 100
    X[:, :constant] = 0.1
    assert_thin_svd(backend, X, np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (30_000, 1), (2, 3, 8, 4)])
def test_thin_svd_of_odd_shapes(backend, dtype, rng, shape):
    assert_thin_svd(backend, rng.standard_normal(shape), dtype)


def test_thin_svd_of_a_batch_with_unlike_members(backend, dtype, rng):
    members = [draw_with_singular_values(rng, 900, 40, SPECTRA[name]) for name in SPECTRA]
    assert_thin_svd(backend, np.stack(members) * np.logspace(-12, 12, 6)[:, None, None], dtype)


@pytest.mark.parametrize("shape", [(44, 40), (40, 44)])
def test_thin_svd_of_a_stack_that_the_budget_takes_in_parts(backend, dtype, rng, shape):
    members = [draw_with_singular_values(rng, *shape, values) for values in SPECTRA.values()]
    members += [np.zeros(shape), np.eye(*shape) * (np.arange(shape[1]) > 0)]
    X = np.stack(members) * np.array([1e-30, 1, 1e30])[:, None, None, None]
    with config_context(memory_budget=2e6):  # The whole stack would need more.
        assert_thin_svd(backend, X, dtype)
        signs = np.sign(backend.to_numpy(thin_svd(backend.to_device(X, dtype)).Vh)[:, 1, 0])
    alone = np.sign(backend.to_numpy(thin_svd(backend.to_device(X[1, 1], dtype)).Vh)[0])
    np.testing.assert_array_equal(signs, [alone] * 3)


@pytest.mark.parametrize("zeros", [0, 8, 30])
def test_a_stack_is_decomposed_inside_the_budget(rng, zeros):
    X = rng.standard_normal((300, 60, 30), np.float32) * (np.arange(30) >= zeros)
    with config_context(memory_budget=2e6):
        tracemalloc.start()
        result = thin_svd(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - sum(factor.nbytes for factor in result) <= 2e6


@pytest.mark.parametrize("decompose", [thin_svd, lambda X: randomized_svd(X, 5)])
@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.float32, 1e-22), (np.float32, 1e18), (np.float64, 1e200)]
)
def test_extreme_units(backend, rng, decompose, dtype, unit):
    X = draw_with_singular_values(rng, 800, 60, 0.7 ** np.arange(60))
    _, S, Vh = decompose(backend.to_device(X * unit, dtype))
    _, exact, directions = np.linalg.svd(X, full_matrices=False)
    np.testing.assert_allclose(backend.to_numpy(S)[:5] / unit, exact[:5], rtol=1e-5)
    assert_columns(backend.to_numpy(Vh)[:5].T, directions.T, exact**2, dtype)


def test_tied_loadings_get_the_same_signs_everywhere(backend, dtype):
    four_people = np.array([[10, 10], [-10, -10], [5, -5], [-5, 5]])
    _, S, Vh = thin_svd(backend.to_device(four_people, dtype))
    np.testing.assert_allclose(backend.to_numpy(S) ** 2, [400, 100], rtol=1e-6)
    np.testing.assert_allclose(
        backend.to_numpy(Vh), np.array([[1, 1], [1, -1]]) / 2**0.5, rtol=1e-6
    )


LEADING = {
    "power law": np.arange(1, 501) ** -0.5,
    "geometric": 0.3 ** np.arange(500),
    "dominant mean": np.r_[1e4, 0.97 ** np.arange(499)],
    "rank below k": np.ones(4),
    "steps": np.repeat([1, 1e-3, 1e-5, 1e-7, 1e-10], [4, 4, 4, 4, 484]),
}


@pytest.mark.parametrize("spectrum", LEADING)
def test_randomized_svd_keeps_small_singular_values(backend, dtype, rng, spectrum):
    X = draw_with_singular_values(rng, 1200, 500, LEADING[spectrum]).astype(dtype)
    with config_context(memory_budget=10e6):  # Too small for the dense solver.
        U, S, Vh = (
            backend.to_numpy(part, dtype) for part in randomized_svd(backend.to_device(X), 18)
        )
    X, eps = X.astype(np.float64), np.finfo(dtype).eps
    exact = np.linalg.svd(X, compute_uv=False)[:18]
    assert (np.abs(S - exact) <= TOL[dtype] / 2 * exact + 10 * eps * exact[0]).all()
    assert np.abs(U.T @ U - np.eye(18)).max() <= 100 * eps
    assert np.abs(X @ Vh.T - U * S).max() <= 100 * eps * exact[0]


@pytest.mark.parametrize("shape", [(600, 150), (150, 600), (3, 200, 70)])
def test_randomized_svd_of_a_flat_spectrum_is_the_dense_answer(backend, dtype, rng, shape):
    X = rng.standard_normal(shape).astype(dtype)
    _, S, Vh = randomized_svd(backend.to_device(X), 5)
    _, exact, directions = np.linalg.svd(X.astype(np.float64), full_matrices=False)
    np.testing.assert_allclose(backend.to_numpy(S), exact[..., :5], rtol=TOL[dtype] / 2)
    assert np.abs((backend.to_numpy(Vh) * directions[..., :5, :]).sum(-1)).min() > 0.9999


def test_randomized_svd_iterates_on_a_batch(backend, dtype, rng):
    spectra = [0.8 ** np.arange(300), np.ones(2), 0.1 ** np.arange(300)]
    X = np.stack([draw_with_singular_values(rng, 400, 300, values) for values in spectra]).astype(
        dtype
    )
    with config_context(memory_budget=8e6):
        S = backend.to_numpy(randomized_svd(backend.to_device(X), 6).S)
    exact = np.linalg.svd(X.astype(np.float64), compute_uv=False)[:, :6]
    np.testing.assert_allclose(S, exact, rtol=TOL[dtype] / 2, atol=10 * np.finfo(dtype).eps)


def test_both_svds_choose_the_same_signs(backend, dtype, rng):
    X = backend.to_device(draw_with_singular_values(rng, 700, 90, 0.6 ** np.arange(90)), dtype)
    thin, leading = thin_svd(X), randomized_svd(X, 4)
    np.testing.assert_allclose(
        backend.to_numpy(leading.U), backend.to_numpy(thin.U)[:, :4], atol=1e-4
    )
    np.testing.assert_allclose(
        backend.to_numpy(leading.Vh), backend.to_numpy(thin.Vh)[:4], atol=1e-4
    )


def test_wide_data_forms_no_square_matrix(backend, rng):
    X = rng.standard_normal((103, 207_400), np.float32)
    S = backend.to_numpy(randomized_svd(backend.to_device(X), 3).S)
    exact = np.linalg.eigvalsh(X.astype(np.float64) @ X.T)[::-1]
    np.testing.assert_allclose(S**2, exact[:3], rtol=1e-4)


@pytest.mark.parametrize("shape", [(400, 90), (90, 400)])
def test_sparse_equals_dense(shape):
    X = scipy.sparse.random_array(shape, density=0.1, rng=0)
    for sparse, dense in zip(randomized_svd(X, 4), randomized_svd(X.toarray(), 4), strict=True):
        np.testing.assert_allclose(sparse, dense, atol=1e-10)


def test_k_beyond_the_shape_is_refused():
    with pytest.raises(ValueError, match=r"k=4 exceeds min\(n, d\)=3"):
        randomized_svd(np.ones((9, 3)), 4)
