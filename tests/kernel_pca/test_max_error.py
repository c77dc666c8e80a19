"""The automatic count of landmarks, against exact kernel PCA."""

import numpy as np
import pytest
import reference as ref
from scipy import sparse
from scipy.sparse.linalg import eigsh
from sklearn.exceptions import ConvergenceWarning

from karhunen import KernelPCA, NystromKernelPCA, config_context, stream
from karhunen._backend import get_backend
from karhunen.kernel_pca import _landmark_search


def compute_exact_eigenvalues(X, k, name="rbf", **parameters):
    K = ref.center_kernel(ref.compute_kernel(name, X, X, **parameters))
    return np.sort(eigsh(K, k, which="LA", return_eigenvectors=False))[::-1]


@pytest.mark.parametrize(("d", "max_error"), [(24, 1e-2), (24, 3e-3), (40, 5e-3)])
def test_each_eigenvalue_is_within_max_error(backend, rng, d, max_error):
    X = ref.draw_clusters(rng, 3000, d).astype(np.float32)
    model = NystromKernelPCA(5, max_error=max_error, random_state=0).fit(backend.to_device(X))
    errors = np.abs(
        backend.to_numpy(model.eigenvalues_) / compute_exact_eigenvalues(X, 5, gamma=model.gamma_)
        - 1
    )
    assert 32 <= model.n_landmarks_ < len(X) / 4
    assert model.landmark_indices_ is None
    assert errors.max() <= max_error
    np.testing.assert_allclose(
        backend.to_numpy(model.eigenvalue_error_), errors, atol=max_error / 3
    )


@pytest.mark.parametrize("bounds", [(1100, 1100), (4096, 4096)], ids=["subsample", "no subsample"])
def test_landmarks_are_added_until_they_are_enough(rng, monkeypatch, bounds):
    monkeypatch.setattr(_landmark_search, "_SUBSAMPLE_ROWS", bounds)
    X = ref.draw_clusters(rng, 4500, 30)
    exact = compute_exact_eigenvalues(X, 5, gamma=0.02)
    few, enough = (
        NystromKernelPCA(5, gamma=0.02, max_error=2e-3, n_landmarks=m, random_state=0).fit(X)
        for m in (256, "auto")
    )
    assert np.abs(few.eigenvalues_ / exact - 1).max() > 2e-3
    assert 256 < enough.n_landmarks_ < len(X)
    np.testing.assert_allclose(enough.eigenvalues_, exact, rtol=2e-3)


def test_where_the_exact_method_is_cheaper_it_is_used(backend, dtype, rng):
    X = rng.standard_normal((1500, 10)).astype(dtype)
    model = NystromKernelPCA(3, gamma=0.3, max_error=1e-3, random_state=0)
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    np.testing.assert_array_equal(model.landmark_indices_, np.arange(1500))
    exact = compute_exact_eigenvalues(X, 3, gamma=0.3)
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), exact, rtol=1e-3)
    ref.assert_rounding(backend.to_numpy(model.transform(backend.to_device(X))), scores, dtype)


def test_a_target_beyond_the_budget_is_reported_with_the_error_reached(rng):
    X = ref.draw_clusters(rng, 4000, 30)
    with (
        config_context(memory_budget="3M"),
        pytest.warns(ConvergenceWarning, match="max_error=1e-05.*memory_budget") as caught,
    ):
        model = NystromKernelPCA(5, max_error=1e-5, random_state=0).fit(X)
    truth = np.abs(
        model.eigenvalues_ / compute_exact_eigenvalues(X, 5, gamma=model.gamma_) - 1
    ).max()
    reported = float(str(caught[0].message).split("up to ")[1].split(",")[0])
    assert truth / 2 < reported < 2 * truth


@pytest.mark.parametrize("arguments", [{}, {"landmarks": "uniform"}, {"n_landmarks": 300}], ids=str)
def test_a_rare_group_is_not_missed(arguments):
    X = np.random.default_rng(0).standard_normal((10_000, 2))
    X[:20] = 10 + 0.1 * X[:20]
    exact = KernelPCA(18, tol=1e-5).fit(X)
    assert np.abs(exact.transform(X[:1])).max() > 0.5  # The group has a component of its own.
    for seed in range(6):
        model = NystromKernelPCA(18, random_state=seed, **arguments).fit(X)
        np.testing.assert_allclose(model.eigenvalues_, exact.eigenvalues_, rtol=0.01)


def test_centres_beat_as_many_rows(rng):
    X = ref.draw_clusters(rng, 3000, 60)
    exact = compute_exact_eigenvalues(X, 5, gamma=0.01)
    models = (
        NystromKernelPCA(5, gamma=0.01, n_landmarks=100, landmarks=method, random_state=0)
        for method in ("kmeans", "uniform")
    )
    centres, rows = (np.abs(model.fit(X).eigenvalues_ / exact - 1).max() for model in models)
    assert centres < rows / 3


def test_one_seed_gives_the_same_centres_on_every_backend_and_source(backend, dtype, rng, tmp_path):
    X = ref.draw_clusters(rng, 2000, 40).astype(dtype)
    np.save(tmp_path / "X.npy", X)
    mapped = stream(np.load(tmp_path / "X.npy", mmap_mode="r"), backend.backend)
    model = NystromKernelPCA(3, n_landmarks=60, landmarks="kmeans", random_state=3)
    expected = model.fit(X).landmarks_
    for rows in (backend.to_device(X), mapped, stream(sparse.csr_array(X), backend.backend)):
        np.testing.assert_allclose(
            backend.to_numpy(model.fit(rows).landmarks_), expected, atol=1e-5
        )


@pytest.mark.parametrize(
    "kernel", ["tanimoto", "precomputed", "sparse", lambda a, b: (a @ b.T + 1) ** 2]
)
def test_landmarks_are_rows_where_a_centre_makes_no_sense(rng, kernel):
    X = (rng.random((400, 100)) < 0.05).astype(float)
    rows = {"precomputed": X @ X.T, "sparse": sparse.csr_array(X)}.get(kernel, X)
    model = NystromKernelPCA(
        kernel="rbf" if kernel == "sparse" else kernel, n_landmarks=30, random_state=0
    )
    assert len(set(model.fit(rows).landmark_indices_)) == 30
    if kernel != "precomputed":
        points = model.landmarks_.toarray() if kernel == "sparse" else model.landmarks_
        np.testing.assert_array_equal(points, X[model.landmark_indices_])


def test_given_points_are_copied_and_used(backend, dtype, rng):
    X, points = (
        ref.draw_clusters(rng, 500, 4).astype(dtype),
        rng.standard_normal((30, 4)).astype(dtype),
    )
    model = NystromKernelPCA(3, landmarks=points, gamma=0.1).fit(backend.to_device(X))
    K, inner = (ref.compute_kernel("rbf", A, points, 0.1) for A in (X, points))
    ref.assert_eigenvalues(
        backend.to_numpy(model.eigenvalues_), ref.solve_nystrom(K, inner)[0], dtype
    )
    expected = points.copy()
    points[:] = 0
    np.testing.assert_array_equal(backend.to_numpy(model.landmarks_), expected)
    assert model.landmark_indices_ is None


def compute_repeated_eigenvalues(distinct, counts, k, gamma):
    """Those of exact kernel PCA on the rows `np.repeat(distinct, counts, axis=0)`."""
    K, shares = ref.compute_kernel("rbf", distinct, distinct, gamma), counts / counts.sum()
    K = K - shares @ K
    K -= (K @ shares)[:, None]
    values = np.linalg.eigvalsh(K * np.sqrt(np.outer(counts, counts)))[::-1]
    return np.r_[values, np.zeros(k)][:k]


@pytest.mark.parametrize(
    ("count", "d", "k"),
    [(1, 8, 3), (3, 8, 6), (1000, 1, 20)],
    ids=["constant", "few", "one column"],
)
def test_rounding_does_not_call_for_more_landmarks(backend, rng, count, d, k):
    distinct, counts = rng.standard_normal((count, d)), np.full(count, 12_000 // count)
    X = backend.to_device(np.repeat(distinct, counts, 0))
    model = NystromKernelPCA(k, random_state=0).fit(X)
    assert model.n_landmarks_ < max(400, get_backend(X).profile.min_landmark_count + 32)
    exact = compute_repeated_eigenvalues(distinct, counts, k, model.gamma_)
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), exact, rtol=0.01, atol=1e-10)


def test_an_error_that_the_ridge_causes_is_solved_exactly_or_reported(rng):
    distinct, counts = rng.standard_normal((300, 3)), np.full(300, 8)
    X, exact = (
        np.repeat(distinct, counts, 0),
        compute_repeated_eigenvalues(distinct, counts, 5, 1e-6),
    )
    model = NystromKernelPCA(5, gamma=1e-6, random_state=0)
    np.testing.assert_allclose(model.fit(X).eigenvalues_, exact, rtol=0.01)
    with (
        config_context(memory_budget="8M"),
        pytest.warns(ConvergenceWarning, match="too near rounding") as caught,
    ):
        model.fit(X)
    assert caught[0].filename == __file__
    assert model.n_landmarks_ <= 256
    errors = np.abs(model.eigenvalues_ / exact - 1)
    assert errors.max() / 2 < model.eigenvalue_error_.max() < 2 * errors.max()


def test_a_loose_tol_does_not_overrule_max_error(rng):
    X = rng.standard_normal((1600, 8))
    model = NystromKernelPCA(5, gamma=1.0, tol=0.3, random_state=0).fit(X)
    np.testing.assert_allclose(
        model.eigenvalues_, compute_exact_eigenvalues(X, 5, gamma=1.0), rtol=0.01
    )


@pytest.mark.parametrize("case", ["one large column", "two distant groups", "mostly one row"])
def test_float32_eigenvalues_far_below_the_first_meet_max_error(rng, case):
    X, name = rng.standard_normal((1500, 40), np.float32), "linear"
    if case == "one large column":
        X[:, 0] *= 1e4
    elif case == "mostly one row":
        X[15:] = 1e5
    else:
        X[750:] += 1e3
        name = "rbf"
    model = NystromKernelPCA(4, kernel=name, random_state=0).fit(X)
    centered = X - X.mean(axis=0, dtype=float)
    if name == "linear":
        expected = np.linalg.svd(centered, compute_uv=False)[:4] ** 2
    else:
        expected = compute_exact_eigenvalues(centered, 4, gamma=model.gamma_)
    np.testing.assert_allclose(model.eigenvalues_, expected, rtol=0.01)
