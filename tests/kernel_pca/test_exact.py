import numpy as np
import pytest
import reference as ref
from scipy.spatial.distance import pdist
from sklearn.datasets import make_circles

from karhunen import KernelPCA, config_context

KERNELS = {
    "rbf": {"gamma": 0.1},
    "laplacian": {"gamma": 0.1},
    "poly": {"gamma": 0.2, "degree": 3, "coef0": 0.5},
    "sigmoid": {"gamma": 0.05, "coef0": 0.3},
    "cosine": {},
    "linear": {},
}


@pytest.mark.parametrize("solver", ["dense", "lanczos"])
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_against_the_textbook(backend, dtype, rng, name, solver):
    X, new = np.split(ref.draw_clusters(rng, 650, 7).astype(dtype), [600])
    model = KernelPCA(5, kernel=name, eigen_solver=solver, **KERNELS[name])
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X)), dtype)
    K, K_new = (ref.compute_kernel(name, rows, X, **KERNELS[name]) for rows in (X, new))
    values, exact = ref.solve_kernel_pca(K, np.vstack([K, K_new]))

    assert model.eigen_solver_ == solver
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_, dtype), values, dtype)
    ref.assert_eigenvalues(backend.to_numpy(model.explained_variance_, dtype), values / 599, dtype)
    ratios = backend.to_numpy(model.explained_variance_ratio_, dtype)
    ref.assert_eigenvalues(ratios, values / values.sum(), dtype)
    both = np.vstack([scores, backend.to_numpy(model.transform(backend.to_device(new)), dtype)])
    ref.assert_columns(both, exact, values, dtype)
    vectors = backend.to_numpy(model.eigenvectors_, dtype)
    ref.assert_columns(vectors, exact[:600, :5] / values[:5] ** 0.5, values, dtype)
    ref.assert_rounding(backend.to_numpy(model.transform(backend.to_device(X))), scores, dtype)
    assert model.negative_eigenvalue_ == pytest.approx(values[-1], rel=1e-3, abs=1e-6)


def test_rings(backend, dtype):
    X, ring = make_circles(300, factor=0.35, noise=0.06, random_state=0)
    model = KernelPCA(2, gamma=3.0)
    first = backend.to_numpy(model.fit_transform(backend.to_device(X, dtype)))[:, 0]
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), [39.90, 36.27], atol=0.005)
    assert first[ring == 0].max() < first[ring == 1].min()


def test_matrix_free_from_a_nystrom_start(backend, dtype, rng):
    X = ref.draw_clusters(rng, 4200, 6).astype(dtype)
    model = KernelPCA(4, gamma=0.1)
    with config_context(memory_budget=32e6):  # K would take 70 MB in float32.
        scores = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    K, values = (
        ref.center_kernel(ref.compute_kernel("rbf", X, X, 0.1)),
        backend.to_numpy(model.eigenvalues_),
    )
    exact, vectors = ref.compute_leading_eigenpairs(K, 6)
    assert model.n_iter_ <= 4
    ref.assert_eigenvalues(values, exact, dtype)
    ref.assert_columns(scores, vectors * exact**0.5, exact, dtype)


@pytest.mark.parametrize("solver", ["auto", "lanczos"])
def test_flat_spectrum_is_the_dense_answer_both_ways(backend, dtype, rng, solver):
    X = rng.standard_normal((600, 150)).astype(dtype)
    model = KernelPCA(5, kernel="linear", eigen_solver=solver)
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    values, exact = ref.solve_kernel_pca(ref.compute_kernel("linear", X, X))
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_), values, dtype)
    assert min(abs(np.corrcoef(scores[:, j], exact[:, j])[0, 1]) for j in range(5)) > 0.9999
    ref.assert_rounding(backend.to_numpy(model.transform(backend.to_device(X))), scores, dtype)


@pytest.mark.parametrize(("n", "solver"), [(5, "arpack"), (200, "arpack"), (200, "dense")])
def test_indefinite_kernel_gives_its_positive_part(backend, dtype, rng, n, solver):
    axes = np.linalg.qr(np.c_[np.ones(n), rng.standard_normal((n, 3))])[0][:, 1:]
    K = backend.to_device(axes * [10, 3, -5] @ axes.T, dtype)
    model = KernelPCA(2, kernel="precomputed", eigen_solver=solver).fit(K)
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), [10, 3], rtol=1e-5)
    assert model.negative_eigenvalue_ == pytest.approx(-5, rel=1e-5)
    everything = KernelPCA(n, kernel="precomputed").fit_transform(K)
    np.testing.assert_array_equal(backend.to_numpy(everything)[:, 2:], 0)


@pytest.mark.parametrize(("name", "metric"), [("rbf", "sqeuclidean"), ("laplacian", "cityblock")])
def test_median_gamma_ignores_repeated_rows(backend, dtype, rng, name, metric):
    X = np.repeat(rng.standard_normal((30, 4)) + 100, [90] + [1] * 29, axis=0).astype(dtype)
    distances = pdist(X, metric)
    model = KernelPCA(kernel=name).fit(backend.to_device(X))
    assert model.gamma_ == pytest.approx(1 / np.median(distances[distances > 0]), rel=1e-9)


def test_gamma_none_is_one_over_d(rng):
    assert KernelPCA(gamma=None).fit(rng.random((9, 4))).gamma_ == 0.25


def test_a_job_too_large_is_refused_with_the_way_out():
    X = np.broadcast_to(np.float32(1), (3_000_000, 1))
    with pytest.raises(MemoryError, match=r"GiB of scratch.*NystromKernelPCA.*memory_budget"):
        KernelPCA(10).fit(X)
