import numpy as np
import pytest
import reference as ref
from sklearn.datasets import load_digits, make_circles

from karhunen import PCA, KernelPCA, NystromKernelPCA

ESTIMATORS = pytest.mark.parametrize(
    "make",
    [KernelPCA, lambda *k, **more: NystromKernelPCA(*k, n_landmarks=200, random_state=0, **more)],
    ids=["exact", "nystrom"],
)


def draw_rings(n, seed):
    return make_circles(n, factor=0.35, noise=0.03, random_state=seed)[0]


@pytest.mark.parametrize("name", ["rbf", "poly", "linear", "matern"])
@ESTIMATORS
def test_the_error_is_the_squared_distance_in_feature_space(backend, dtype, rng, make, name):
    X, new = np.split(ref.draw_clusters(rng, 240, 5).astype(dtype), [200])
    model = make(3, kernel=name, gamma=0.1).fit(backend.to_device(X))
    K, K_new = ref.compute_kernel(name, X, X, 0.1), ref.compute_kernel(name, new, X, 0.1)
    from_mean = np.diag(ref.compute_kernel(name, new, new, 0.1)) - 2 * K_new.mean(1) + K.mean()
    expected = from_mean - np.sum(ref.solve_kernel_pca(K, K_new)[1][:, :3] ** 2, axis=1)
    actual = backend.to_numpy(model.reconstruction_error(backend.to_device(new)), dtype)
    np.testing.assert_allclose(actual, expected, atol=10 * ref.TOL[dtype] * from_mean.max())


@ESTIMATORS
def test_rows_between_the_rings_are_outliers(backend, make):
    model = make(30, gamma=10.0).fit(backend.to_device(draw_rings(1000, 0), np.float32))
    angles = np.linspace(0, 2 * np.pi, 50)
    between = 0.67 * np.c_[np.cos(angles), np.sin(angles)]
    assert backend.to_numpy(model.is_outlier(backend.to_device(between, np.float32))).all()
    flagged = backend.to_numpy(
        model.is_outlier(backend.to_device(draw_rings(2000, 1), np.float32), 0.95)
    )
    assert 0.03 < flagged.mean() < 0.09


@pytest.mark.parametrize(
    ("kernel", "message"), [("precomputed", "k\\(x, x\\)"), ("sigmoid", "negative eigenvalue")]
)
@ESTIMATORS
def test_novelty_is_refused_where_there_is_no_distance(rng, make, kernel, message):
    X = ref.draw_clusters(rng, 100, 4)
    X = X @ X.T if kernel == "precomputed" else X
    with pytest.raises(ValueError, match=message):
        make(2, kernel=kernel).fit(X).reconstruction_error(X)


@ESTIMATORS
def test_denoising_digits_beats_ridge_and_the_best_linear_pca(rng, make):
    train, clean = np.split(load_digits().data / 16, [1500])
    noisy = clean + 0.4 * rng.standard_normal(clean.shape)

    def compute_error(model):
        return np.mean((model.fit(train).inverse_transform(model.transform(noisy)) - clean) ** 2)

    fixed_point = compute_error(make(64))
    assert fixed_point < compute_error(make(64, preimage="ridge"))
    assert fixed_point < min(compute_error(PCA(k)) for k in (4, 8, 12, 16, 24))


def test_a_preimage_is_a_stationary_point_of_its_distance(backend, dtype, rng):
    X = ref.draw_clusters(rng, 150, 3).astype(dtype)
    model = KernelPCA(10, gamma=0.3).fit(backend.to_device(X))
    scores = model.transform(backend.to_device(X[:20]))
    actual = backend.to_numpy(model.inverse_transform(scores), dtype)
    values, exact = ref.solve_kernel_pca(ref.compute_kernel("rbf", X, X, 0.3))
    terms = (exact[:20, :10] / values[:10] @ exact[:, :10].T + 1 / 150) * ref.compute_kernel(
        "rbf", actual, X, 0.3
    )
    np.testing.assert_allclose(terms @ X / terms.sum(1, keepdims=True), actual, atol=0.01)


@pytest.mark.parametrize("fill", [1e20, 1e36])
@ESTIMATORS
def test_a_fill_value_leaves_the_preimages_of_other_rows(backend, dtype, rng, make, fill):
    X = ref.draw_clusters(rng, 150, 3).astype(dtype)

    def compute_preimages(far):
        X[-1] = far
        model = make(5, gamma=0.1).fit(backend.to_device(X))
        return backend.to_numpy(model.inverse_transform(model.transform(backend.to_device(X[:20]))))

    np.testing.assert_allclose(compute_preimages(fill), compute_preimages(1e3), atol=0.02)


@ESTIMATORS
def test_scores_that_no_row_has_get_finite_preimages(backend, dtype, rng, make):
    model = make(4, gamma=50.0).fit(backend.to_device(draw_rings(300, 0), dtype))
    scores = np.r_[np.zeros((1, 4)), 1e6 * rng.standard_normal((30, 4))]
    assert (
        np.abs(backend.to_numpy(model.inverse_transform(backend.to_device(scores, dtype)))).max()
        < 3
    )


def test_the_fixed_point_is_refused_for_other_kernels(rng):
    with pytest.raises(ValueError, match="preimage='fixed-point' is for kernel='rbf'"):
        KernelPCA(kernel="poly", preimage="fixed-point").fit(rng.random((20, 2)))
