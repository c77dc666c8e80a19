"""Inputs on which other libraries go silently wrong, for both estimators."""

import numpy as np
import pytest
import reference as ref
import scipy.sparse
from sklearn.datasets import load_digits

from karhunen import KernelPCA, NystromKernelPCA, config_context
from karhunen.linalg._eigh import EigenSolver


def assert_exact(backend, model, X, K):
    dtype, (values, exact) = X.dtype.type, ref.solve_kernel_pca(K)
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X)), dtype)
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_), values, dtype)
    ref.assert_columns(scores, exact, values, dtype)


@pytest.mark.parametrize("name", ["linear", "rbf", "laplacian"])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1.7e9)])
def test_large_offset(backend, exact_estimator, rng, name, dtype, offset):
    X = (rng.standard_normal((1000, 3)) * [3, 2, 1] + offset).astype(dtype)
    model, moved = exact_estimator(3, kernel=name, gamma=0.05), X.astype(np.float64) - offset
    assert_exact(backend, model, X, ref.compute_kernel(name, moved, moved, 0.05))
    if name == "linear":
        np.testing.assert_allclose(backend.to_numpy(model.explained_variance_), [9, 4, 1], rtol=0.1)


@pytest.mark.parametrize(
    ("name", "gamma", "offset"),
    [("rbf", 1e-6, 0), ("rbf", 30.0, 0), ("poly", 1e-4, 100), ("cosine", None, 300)],
    ids=["wide", "narrow", "offset polynomial", "offset cosine"],
)
def test_kernels_that_float32_tiles_cannot_resolve(
    backend, exact_estimator, rng, name, gamma, offset
):
    X = (ref.draw_clusters(rng, 700, 4) + offset).astype(np.float32)
    model = exact_estimator(3, kernel=name, gamma=gamma, eigen_solver="lanczos")
    assert_exact(backend, model, X, ref.compute_kernel(name, X, X, gamma))


@pytest.mark.parametrize("distance", [1e3, 1e9])
def test_a_distant_group(backend, exact_estimator, dtype, rng, distance):
    X = ref.draw_clusters(rng, 600, 4)
    X[:90, 0] += distance
    X = X.astype(dtype)
    model = exact_estimator(3, gamma=0.2, eigen_solver="lanczos")
    assert_exact(backend, model, X, ref.compute_kernel("rbf", X, X, 0.2))


@pytest.mark.parametrize("name", ["rbf", "laplacian", "linear", "cosine", "poly"])
@pytest.mark.parametrize("unit", [1e-22, 1e18])
def test_extreme_units(backend, exact_estimator, rng, name, unit):
    X = ref.draw_clusters(rng, 520, 4)
    plain, scaled = (exact_estimator(3, kernel=name, eigen_solver="lanczos") for _ in "ab")
    expected = plain.fit_transform(X)
    actual = backend.to_numpy(
        scaled.fit_transform(backend.to_device(X * unit, np.float32)), np.float32
    )
    actual /= unit if name == "linear" else 1
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
    ratios = backend.to_numpy(scaled.explained_variance_ratio_)
    np.testing.assert_allclose(ratios, plain.explained_variance_ratio_, rtol=1e-4)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "linear", "cosine", "poly"])
@pytest.mark.parametrize("unit", [1e-22, 1e18])
def test_extreme_units_meet_max_error(backend, rng, name, unit):
    X = ref.draw_clusters(rng, 520, 4)
    expected = KernelPCA(3, kernel=name).fit(X).explained_variance_ratio_
    model = NystromKernelPCA(3, kernel=name, random_state=0)
    ratios = model.fit(backend.to_device(X * unit, np.float32)).explained_variance_ratio_
    np.testing.assert_allclose(backend.to_numpy(ratios), expected, rtol=model.max_error)


def test_no_phantom_components(backend, estimator, dtype, rng):
    X = (rng.standard_normal((30, 3)) + 5).astype(dtype)
    for kernel, data in (("linear", X), ("precomputed", X @ X.T)):
        assert estimator(None, kernel=kernel).fit_transform(backend.to_device(data)).shape == (
            30,
            3,
        )
        kept = backend.to_numpy(estimator(6, kernel=kernel).fit_transform(backend.to_device(data)))
        np.testing.assert_array_equal(kept[:, 3:], 0)
    assert estimator(6, kernel="linear", remove_zero_eig=True).fit(X).n_components_ == 3


@pytest.mark.parametrize("name", ["rbf", "linear", "cosine", "poly"])
@pytest.mark.parametrize("row", [(180, 220, 241), (0, 0, 0)])
def test_identical_rows_have_no_variance(backend, estimator, dtype, name, row):
    X = backend.to_device(np.tile(row, (600, 1)), dtype)
    model = estimator(2, kernel=name)
    np.testing.assert_array_equal(backend.to_numpy(model.fit_transform(X)), 0)
    np.testing.assert_array_equal(backend.to_numpy(model.explained_variance_ratio_), 0)
    assert estimator(None, kernel=name).fit(X).transform(X).shape == (600, 0)


def test_long_float32_sums(backend):
    X = backend.to_device(np.tile([180, 220, 241], (100_000, 1)), np.float32)
    model = NystromKernelPCA(1, n_landmarks=20, kernel="linear", random_state=0).fit(X)
    assert backend.to_numpy(model.explained_variance_) == 0
    mean = backend.to_numpy(model.inverse_transform(backend.to_device([[0]], np.float32)))
    np.testing.assert_array_equal(mean, [[180, 220, 241]])


def test_tied_scores_get_the_same_signs_everywhere(backend, estimator, dtype):
    four_people = backend.to_device([[180, 78], [160, 58], [175, 63], [165, 73]], dtype)
    scores = backend.to_numpy(estimator(2, kernel="linear").fit_transform(four_people))
    expected = np.array([[20, 0], [-20, 0], [0, 10], [0, -10]]) / 2**0.5
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_wide_data(backend, exact_estimator, rng):
    X = (
        rng.standard_normal((103, 207_400), np.float32)
        * np.linspace(1, 3, 103, dtype="f4")[:, None]
    )
    assert_exact(
        backend, exact_estimator(2, kernel="linear"), X, ref.compute_kernel("linear", X, X)
    )


def test_linear_preimage_is_the_input(backend, estimator, dtype, rng):
    X = (rng.standard_normal((100, 2)) + 5).astype(dtype)
    model = estimator(2, kernel="linear", fit_inverse_transform=True)
    rebuilt = model.inverse_transform(model.fit_transform(backend.to_device(X)))
    ref.assert_rounding(backend.to_numpy(rebuilt, dtype), X, dtype)


def test_preimages_denoise_digits_better_than_pca(backend, estimator, rng):
    train, test = np.split(rng.permutation(load_digits().data / 16), [1000])
    noisy_train, noisy = (rows + 0.25 * rng.standard_normal(rows.shape) for rows in (train, test))

    def compute_error(X, k, **arguments):
        model = estimator(k, **arguments).fit(backend.to_device(X, np.float32))
        denoised = model.inverse_transform(model.transform(backend.to_device(noisy, np.float32)))
        return np.mean((backend.to_numpy(denoised) - test) ** 2)

    assert compute_error(train, 32) < 0.85 * compute_error(train, 20, kernel="linear")
    assert compute_error(noisy_train, 16) < 0.45 * 0.25**2


def test_repeated_calls_change_nothing(backend, estimator, dtype, rng):
    X = backend.to_device(ref.draw_clusters(rng, 80, 3), dtype)
    lazy, eager = estimator(3).fit(X), estimator(3, fit_inverse_transform=True).fit(X)
    scores = backend.to_device(backend.to_numpy(lazy.transform(X)), dtype)
    first = backend.to_numpy(lazy.inverse_transform(scores))
    np.testing.assert_array_equal(backend.to_numpy(lazy.inverse_transform(scores)), first)
    np.testing.assert_array_equal(backend.to_numpy(eager.inverse_transform(scores)), first)
    np.testing.assert_array_equal(backend.to_numpy(lazy.transform(X)), backend.to_numpy(scores))


def test_the_model_does_not_share_the_callers_array(estimator, rng):
    X = ref.draw_clusters(rng, 50, 3)
    new, model = X.copy(), estimator(2).fit(X)
    before = model.inverse_transform(model.transform(new))
    X[:] = 0
    np.testing.assert_array_equal(model.inverse_transform(model.transform(new)), before)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "cosine", "linear", "poly", "sigmoid"])
@pytest.mark.parametrize(("density", "year"), [(0.2, 0), (0.05, 0), (0.05, 2000)])
def test_sparse_equals_dense(exact_estimator, dtype, name, density, year):
    """Some rows are empty, and one column may be full and far from 0."""
    X = scipy.sparse.random_array((300, 40), density=density, rng=0, dtype=dtype).toarray()
    X[:, 7] += year * (name in ("rbf", "linear"))
    model, dense = (exact_estimator(3, kernel=name, eigen_solver="dense") for _ in range(2))
    expected = dense.fit_transform(X)
    ref.assert_rounding(model.fit_transform(scipy.sparse.coo_array(X)), expected, dtype)
    ref.assert_rounding(model.transform(X), expected, dtype)
    ref.assert_rounding(model.explained_variance_ratio_, dense.explained_variance_ratio_, dtype)


def test_sparse_rows_cost_only_their_entries(exact_estimator, rng):
    X = scipy.sparse.csr_array(ref.draw_clusters(rng, 1000, 6))
    expected = exact_estimator(3, gamma=0.02).fit_transform(X.toarray())
    X.resize(1000, 200_000)
    ref.assert_rounding(exact_estimator(3, gamma=0.02).fit_transform(X), expected, np.float64)


@pytest.mark.parametrize(
    "model", [KernelPCA(4), NystromKernelPCA(4, n_landmarks=120, random_state=0)], ids=str
)
def test_block_size_changes_rounding_only(backend, dtype, rng, model, monkeypatch):
    # On a GPU the budget also limits the width of a Lanczos block, which moves results within tol.
    monkeypatch.setattr(EigenSolver, "_should_use_wide_blocks", lambda *_: False)
    X = backend.to_device(ref.draw_clusters(rng, 1100, 5), dtype)
    model.set_params(eigen_solver="lanczos", gamma=0.2)
    expected = backend.to_numpy(model.fit_transform(X))
    with config_context(memory_budget=8e6 if isinstance(model, KernelPCA) else 1e6):
        ref.assert_rounding(backend.to_numpy(model.fit_transform(X)), expected, dtype)


@pytest.mark.parametrize("seed", range(6))
def test_rigid_motions_scalings_and_row_order_change_nothing(exact_estimator, seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(20, 400), rng.integers(2, 9)
    X, order = ref.draw_clusters(rng, n, d), rng.permutation(n)
    moved = (X @ ref.draw_orthonormal(rng, d, d) + 100 * rng.random(d))[order] * 10 ** rng.uniform(
        -9, 9
    )
    expected = exact_estimator(2).fit_transform(X)[order]
    np.testing.assert_allclose(exact_estimator(2).fit_transform(moved), expected, atol=1e-4)


@pytest.mark.parametrize("arguments", [{}, {"eigen_solver": "lanczos"}])
def test_precomputed_and_callable_kernels_equal_the_named_one(
    backend, estimator, dtype, rng, arguments
):
    X, new = np.split(ref.draw_clusters(rng, 560, 6).astype(dtype), [520])
    K, K_new = (ref.compute_kernel("poly", rows, X, 0.1, 2) for rows in (X, new))
    values, exact = ref.solve_kernel_pca(K, K_new)

    given = estimator(3, kernel="precomputed", **arguments).fit(backend.to_device(K, dtype))
    custom = estimator(
        3, kernel=lambda a, b, c: (c * (a @ b.mT) + 1) ** 2, kernel_params={"c": 0.1}, **arguments
    )
    for model, rows in ((given, K_new), (custom.fit(backend.to_device(X)), new)):
        ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_), values, dtype)
        ratios = backend.to_numpy(model.explained_variance_ratio_)
        np.testing.assert_allclose(ratios, values[:3] / values.sum(), rtol=1e-4)
        ref.assert_columns(
            backend.to_numpy(model.transform(backend.to_device(rows, dtype))), exact, values, dtype
        )
        assert model.negative_eigenvalue_ == 0


@pytest.mark.parametrize("estimator", [KernelPCA, NystromKernelPCA])
def test_a_fill_row_does_not_erase_the_linear_kernels_other_components(rng, dtype, estimator):
    X = (rng.standard_normal((1500, 8)) * [5, 3, 1, 1, 1, 1, 1, 1]).astype(dtype)
    model = estimator(3, kernel="linear", random_state=0)
    for fill in (-9999, 1e6):
        X[0] = fill
        exact = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False)[:3] ** 2
        np.testing.assert_allclose(model.fit(X).eigenvalues_, exact, rtol=1e-2)
    for fill in (99999999, 1e20):
        X[0] = fill
        with pytest.raises(ValueError, match="fill values"):
            model.fit(X)


@pytest.mark.parametrize(
    ("name", "gamma", "offset", "distance"),
    [
        ("rbf", 0.05, 1e4, 0),
        ("laplacian", 0.05, 1e4, 0),
        ("linear", None, 1e4, 0),
        ("rbf", 1e-6, 0, 0),
        ("rbf", 30.0, 0, 0),
        ("poly", 1e-4, 100, 0),
        ("cosine", None, 300, 0),
        ("rbf", 0.2, 0, 1e3),
        ("rbf", 0.2, 0, 1e9),
    ],
)
def test_default_nystrom_meets_max_error_on_hard_inputs(
    backend, rng, name, gamma, offset, distance
):
    X = ref.draw_clusters(rng, 700, 4) + offset
    X[:90, 0] += distance
    X = X.astype(np.float32)
    centered = X - np.float64(offset if name == "linear" else 0)
    expected = ref.solve_kernel_pca(ref.compute_kernel(name, centered, centered, gamma))[0][:3]
    model = NystromKernelPCA(3, kernel=name, gamma=gamma, random_state=0).fit(backend.to_device(X))
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), expected, rtol=0.01)


def test_a_negative_trace_gives_no_variance_ratio(backend, rng):
    X = backend.to_device(rng.standard_normal((300, 4)) + 3)
    for model in (KernelPCA(2), NystromKernelPCA(2, random_state=0)):
        model.set_params(kernel="sigmoid", gamma=0.1).fit(X)
        assert (backend.to_numpy(model.eigenvalues_) > 0).all()
        assert np.isnan(backend.to_numpy(model.explained_variance_ratio_)).all()
