from itertools import combinations

import numpy as np
import pytest
import reference as ref
from sklearn.datasets import load_breast_cancer, load_iris, make_circles

from karhunen import KernelPCA, NystromKernelPCA, config_context, stream
from karhunen._data.inputs import as_rows
from karhunen._kernels.radial import Gaussian
from karhunen.kernel_pca import _nystrom_solver
from karhunen.kernel_pca._landmarks import LandmarkSampler


def assert_matches_dense(backend, model, X, scores, name="rbf", **parameters):
    """Against dense float64 algebra on the same landmarks with the same ridge."""
    dtype = X.dtype.type
    points = backend.to_numpy(model.landmarks_)
    K, inner = (
        ref.compute_kernel(name, A, points, gamma=model.gamma_, **parameters) for A in (X, points)
    )
    values, exact = ref.solve_nystrom(K, inner, model.regularization_)
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_, dtype), values, dtype)
    ref.assert_columns(backend.to_numpy(scores, dtype), exact, values, dtype)
    return K, inner


@pytest.mark.parametrize("solver", ["dense", "lanczos"])
@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly", "cosine", "linear"])
def test_each_kernel_against_dense_algebra(backend, dtype, rng, name, solver):
    X = ref.draw_clusters(rng, 2500, 9).astype(dtype)
    model = NystromKernelPCA(5, n_landmarks=150, kernel=name, eigen_solver=solver, random_state=0)
    scores = model.fit_transform(backend.to_device(X))
    assert model.eigen_solver_ == solver
    assert_matches_dense(backend, model, X, scores, name)
    ref.assert_rounding(
        backend.to_numpy(model.transform(backend.to_device(X))), backend.to_numpy(scores), dtype
    )
    variances = backend.to_numpy(scores).var(0, ddof=1)
    np.testing.assert_allclose(backend.to_numpy(model.explained_variance_), variances, rtol=1e-5)


@pytest.mark.parametrize("name", ["rbf", "sigmoid", "poly"])
def test_with_every_row_a_landmark_it_is_exact(backend, dtype, rng, name):
    X = backend.to_device(ref.draw_clusters(rng, 200, 5), dtype)
    exact, model = KernelPCA(4, kernel=name), NystromKernelPCA(4, kernel=name, n_landmarks=200)
    expected = backend.to_numpy(exact.fit_transform(X))
    expected *= np.sign(np.sum(expected**3, axis=0))
    np.testing.assert_allclose(backend.to_numpy(model.fit_transform(X)), expected, atol=1e-4)
    ratios = backend.to_numpy(exact.explained_variance_ratio_)
    np.testing.assert_allclose(backend.to_numpy(model.explained_variance_ratio_), ratios, rtol=1e-5)
    assert backend.to_numpy(model.approximation_error_).max() < 1e-4
    assert model.negative_eigenvalue_ == pytest.approx(exact.negative_eigenvalue_, rel=1e-5)


def test_linear_landmarks_span_what_they_span_from_the_true_origin(backend, dtype, rng):
    X = (ref.draw_clusters(rng, 300, 12) + 6).astype(dtype)
    model = NystromKernelPCA(3, n_landmarks=5, kernel="linear", random_state=0)
    assert_matches_dense(backend, model, X, model.fit_transform(backend.to_device(X)), "linear")


def test_hallgrens_iris_result(backend, dtype):
    """Figures from Fredrik Hallgren's nystrompca (da60c98), whose variances divide by n."""
    X = np.delete(load_iris().data, slice(4, None, 5), axis=0)
    chosen = [1, 4, 8, 19, 28, 32, 52, 56, 64, 66, 69, 72, 73, 84, 85, 89, 102, 111, 112, 117]
    model = NystromKernelPCA(3, landmarks=chosen, gamma=0.2).fit(backend.to_device(X, dtype))
    variances = backend.to_numpy(model.eigenvalues_) / 120
    np.testing.assert_allclose(variances, [0.3277085264, 0.1126539215, 0.0385087022], rtol=1e-6)


@pytest.mark.parametrize("data", ["rings", "gaussian", "repeated rows"])
def test_singular_landmarks(backend, dtype, rng, data):
    X = {
        "rings": lambda: make_circles(6000, factor=0.35, noise=0.06, random_state=0)[0],
        "gaussian": lambda: 0.3 * rng.standard_normal((6000, 2)),
        "repeated rows": lambda: rng.standard_normal((25, 2))[rng.integers(25, size=6000)],
    }[data]().astype(dtype)
    model = NystromKernelPCA(8, n_landmarks=500, gamma=3.0, eigen_solver="lanczos", random_state=0)
    K, inner = assert_matches_dense(backend, model, X, model.fit_transform(backend.to_device(X)))
    pseudo = ref.solve_nystrom(K, inner)[0]
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), pseudo[:8], rtol=1e-4)


def test_singular_landmarks_at_full_size():
    X = make_circles(100_000, factor=0.35, noise=0.06, random_state=0)[0].astype(np.float32)
    model = NystromKernelPCA(10, n_landmarks=2000, gamma=3.0, random_state=0).fit(X)
    points = model.landmarks_
    values, vectors = np.linalg.eigh(ref.compute_kernel("rbf", points, points, 3.0))
    whitening = (vectors / np.sqrt(np.abs(values)))[:, values > 1e-12 * values[-1]]
    features = np.vstack(
        [ref.compute_kernel("rbf", part, points, 3.0) @ whitening for part in np.split(X, 50)]
    )
    exact = np.linalg.eigvalsh(np.cov(features.T))[::-1]
    np.testing.assert_allclose(model.explained_variance_, exact[:10], rtol=1e-4)


def test_the_largest_group_is_found_though_it_has_the_fewest_landmarks(backend, dtype, rng):
    sizes = np.r_[600, np.linspace(60, 30, 39).astype(int)]
    X = np.repeat(20 * np.eye(40), sizes, axis=0) + 1e-3 * rng.standard_normal((sizes.sum(), 40))
    firsts = np.cumsum(sizes) - sizes
    chosen = np.r_[
        0,
        np.concatenate(
            [
                first + np.arange(size // 8)
                for first, size in zip(firsts[1:], sizes[1:], strict=True)
            ]
        ),
    ]
    model = NystromKernelPCA(3, landmarks=chosen, gamma=0.5, eigen_solver="lanczos", random_state=0)
    X = X.astype(dtype)
    assert_matches_dense(backend, model, X, model.fit_transform(backend.to_device(X)))


def test_a_start_from_a_sample_of_rows(backend, dtype, rng, monkeypatch):
    monkeypatch.setattr(_nystrom_solver, "_MIN_WARM_UP_ROWS", (1, 1))
    X = ref.draw_clusters(rng, 9000, 6).astype(dtype)
    model = NystromKernelPCA(4, n_landmarks=120, eigen_solver="lanczos", random_state=0)
    assert_matches_dense(backend, model, X, model.fit_transform(backend.to_device(X)))


@pytest.mark.parametrize(
    ("n", "m", "within"), [(900, 30, 1.001), (4500, 30, 1.5), (4500, 300, 1.5)]
)
def test_approximation_error_and_ratio_against_the_truth(backend, rng, n, m, within):
    X = ref.draw_clusters(rng, n, 10).astype(np.float32)
    model = NystromKernelPCA(4, n_landmarks=m, gamma=0.1, random_state=0)
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    K, values = (
        ref.center_kernel(ref.compute_kernel("rbf", X, X, 0.1)),
        backend.to_numpy(model.eigenvalues_),
    )
    vectors = scores / np.linalg.norm(scores, axis=0)
    truth = np.linalg.norm(K @ vectors - vectors * values, axis=0) / values
    assert np.abs(np.log(backend.to_numpy(model.approximation_error_) / truth)).max() < np.log(
        within
    )
    ratios = backend.to_numpy(model.explained_variance_ratio_)
    np.testing.assert_allclose(ratios, values / np.trace(K), rtol=(within - 1) / 100)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", ["heavy tails", "narrow kernel"])
def test_approximation_error_when_it_sits_on_a_few_rows(case, seed):
    rng = np.random.default_rng(seed)
    if case == "heavy tails":
        X, name, gamma = rng.standard_t(3, (4000, 20)), "poly", 0.01
    else:
        X, name, gamma = rng.standard_normal((4000, 10)), "rbf", 2.0
    model = NystromKernelPCA(
        3, kernel=name, gamma=gamma, n_landmarks=300, landmarks="uniform", random_state=0
    )
    vectors, values = model.fit_transform(X) / model.eigenvalues_**0.5, model.eigenvalues_
    K = ref.center_kernel(ref.compute_kernel(name, X, X, gamma))
    truth = np.linalg.norm(K @ vectors - vectors * values, axis=0) / values
    np.testing.assert_allclose(model.approximation_error_, truth, rtol=0.4)


def test_a_component_that_no_landmark_reaches_has_infinite_error(backend, dtype, rng):
    X = np.c_[rng.standard_normal(5000), np.zeros((5000, 2))]
    model = NystromKernelPCA(2, kernel="linear", landmarks=np.arange(100))
    assert backend.to_numpy(model.fit(backend.to_device(X, dtype)).approximation_error_)[1] == 0
    X[-5:, 1] = 300
    assert (
        backend.to_numpy(model.fit(backend.to_device(X, dtype)).approximation_error_)[1] == np.inf
    )


def test_the_ridge_does_not_bias_badly_scaled_features():
    X = load_breast_cancer().data
    exact = np.linalg.svd(X - X.mean(0), compute_uv=False)[:20] ** 2
    np.testing.assert_allclose(
        NystromKernelPCA(20, kernel="linear", max_error=1e-4, random_state=0).fit(X).eigenvalues_,
        exact,
        rtol=1e-4,
    )


@pytest.mark.parametrize("method", ["uniform", "rpcholesky"])
@pytest.mark.parametrize("d", [1, 6])
def test_one_seed_gives_the_same_fit_on_every_backend(backend, dtype, rng, method, d):
    X = ref.draw_clusters(rng, 1500, d).astype(dtype)
    here, there = (
        NystromKernelPCA(3, n_landmarks=160, landmarks=method, random_state=7) for _ in "ab"
    )
    expected, actual = here.fit_transform(X), there.fit_transform(backend.to_device(X))
    np.testing.assert_array_equal(there.landmark_indices_, here.landmark_indices_)
    assert len(set(here.landmark_indices_)) == 160
    np.testing.assert_allclose(backend.to_numpy(actual), expected, atol=ref.TOL[dtype])


def test_pivoted_landmarks_reach_small_distant_groups(rng):
    X = np.vstack([0.1 * rng.standard_normal((5000, 3)), np.repeat(10 * np.eye(3), 4, axis=0)])
    model = NystromKernelPCA(n_landmarks=40, landmarks="rpcholesky", gamma=1.0, random_state=0).fit(
        X
    )
    groups = (model.landmark_indices_[model.landmark_indices_ >= 5000] - 5000) // 4
    assert sorted(groups) == [0, 1, 2]


def test_pivoting_in_blocks_has_the_law_of_pivoting_one_at_a_time(rng):
    X = np.array([[0.0], [0.1], [0.5], [2.0]])
    rows, K = as_rows(X), ref.compute_kernel("rbf", X, X)
    second = (1 - K**2) / (1 - K**2).sum(1, keepdims=True)
    pairs = list(combinations(range(4), 2))
    expected = np.array([second[i, j] + second[j, i] for i, j in pairs]) / 4 * 600
    kernel = Gaussian(rows.backend, 1.0)
    draws = [
        tuple(LandmarkSampler(rows, kernel, "rpcholesky", rng).draw_landmarks(2).indices)
        for _ in range(600)
    ]
    counts = np.array([draws.count(pair) for pair in pairs])
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # χ² with 5 degrees, at 0.1%.


@pytest.mark.parametrize(
    ("stored", "order"),
    [("float32", "C"), ("float64", "F"), ("uint8", "C"), (">f4", "F"), ("float16", "C")],
)
def test_a_memory_map_streams_to_any_backend(backend, rng, tmp_path, stored, order):
    if backend.name == "strict" and stored == "float16":
        stored = "float32"  # The standard has no half floats.
    X = np.asarray(12 * ref.draw_clusters(rng, 2500, 32) + 128, order=order).astype(stored)
    np.save(tmp_path / "X.npy", X)
    rows = stream(np.load(tmp_path / "X.npy", mmap_mode="r"), backend=backend.backend)
    dtype = np.float64 if stored in ("float64", "uint8") else np.float32
    model = NystromKernelPCA(3, n_landmarks=50, gamma=3e-5, random_state=0)
    with config_context(memory_budget=6e5):  # Too little to move all the rows at once.
        scores = model.fit_transform(rows)
    assert_matches_dense(backend, model, X.astype(dtype), scores)
    model.set_params(landmarks=model.landmarks_)  # A small budget gives k-means fewer rows.
    ref.assert_rounding(
        backend.to_numpy(model.fit_transform(rows)), backend.to_numpy(scores), dtype
    )
    ref.assert_rounding(backend.to_numpy(model.transform(rows)), backend.to_numpy(scores), dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n_components": 6, "n_landmarks": 5}, ValueError, "n_components=6 exceeds n_landmarks=5"),
        ({"n_landmarks": 0}, ValueError, "n_landmarks=0"),
        ({"landmarks": "grid"}, ValueError, "landmarks='grid' must be one of"),
        ({"landmarks": [0, 1, 50_000]}, ValueError, "landmarks holds 50000.*0 to 49999"),
        ({"landmarks": [0, -1, 2]}, ValueError, "landmarks holds -1"),
        ({"landmarks": np.ones(4)}, ValueError, "integer row indices"),
        ({"landmarks": np.ones((4, 3))}, ValueError, "landmarks has 3 columns, and X has 2"),
        ({"landmarks": np.full((4, 2), np.nan)}, ValueError, "landmarks .*NaN"),
        ({"n_landmarks": "many"}, ValueError, "n_landmarks='many' must be"),
        ({"max_error": 0}, ValueError, "max_error=0"),
        ({"max_error": 1}, ValueError, "max_error=1"),
        ({"max_error": np.nan}, ValueError, "max_error=nan"),
        ({"n_landmarks": 40_000}, MemoryError, "40,000 landmarks needs .* GiB.*fewer landmarks"),
    ],
)
def test_bad_arguments_leave_the_earlier_fit_usable(rng, arguments, error, message):
    X = rng.random((50_000, 2))
    model = NystromKernelPCA().fit(X[:100])
    before = model.transform(X[:5])
    with pytest.raises(error, match=message):
        model.set_params(**arguments).fit(X)
    np.testing.assert_array_equal(model.transform(X[:5]), before)
