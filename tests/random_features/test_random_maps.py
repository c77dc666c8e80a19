import tracemalloc

import numpy as np
import pytest
import reference as ref
from scipy import sparse, stats
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist

import karhunen
from karhunen import (
    PCA,
    GaussianRandomProjection,
    KernelPCA,
    RandomFourierFeatures,
    Ridge,
    SparseRandomProjection,
    config_context,
    stream,
)

PROJECTIONS = [GaussianRandomProjection, SparseRandomProjection]


@pytest.mark.parametrize("estimator", PROJECTIONS)
def test_eps_sets_the_dimension_and_bounds_the_measured_distortion(backend, dtype, rng, estimator):
    X = rng.standard_normal((60, 900)).astype(dtype)
    model = estimator(eps=0.4, random_state=0)
    images = backend.to_numpy(model.fit_transform(device_X := backend.to_device(X)), dtype)
    assert images.shape == (60, 280)  # 4·log(60)/(0.08 − 0.0213) is 279.2.
    max_distortion = np.abs(pdist(images, "sqeuclidean") / pdist(X, "sqeuclidean") - 1).max()
    assert model.distortion(device_X) == pytest.approx(max_distortion, rel=1e-4)
    assert 0.1 < max_distortion < 0.4
    round_trip = model.transform(model.inverse_transform(backend.to_device(images, dtype)))
    ref.assert_rounding(backend.to_numpy(round_trip), images, dtype)
    with pytest.raises(ValueError, match="calls for 3,510 dimensions, and X has only 900"):
        estimator().fit(device_X)


@pytest.mark.parametrize("d", [300, 20_000])
@pytest.mark.parametrize("estimator", [*PROJECTIONS, RandomFourierFeatures])
def test_a_seed_gives_one_map_for_every_backend_and_source(backend, rng, estimator, d):
    X = sparse.random_array((40, d), density=0.02, rng=rng)
    expected = estimator(11, random_state=1).fit_transform(X.toarray())
    for source in (X, X.toarray()):
        actual = estimator(11, random_state=1).fit_transform(stream(source, backend.backend))
        np.testing.assert_allclose(backend.to_numpy(actual), expected, atol=1e-10)


def test_the_entries_have_their_laws():
    X = np.ones((2, 500))
    R = GaussianRandomProjection(100, random_state=0).fit(X).components_
    assert stats.kstest(10 * R.ravel(), "norm").pvalue > 0.01
    R = SparseRandomProjection(100, density=0.04, random_state=0).fit(X).components_.toarray()
    values, counts = np.unique(R, return_counts=True)
    assert list(values) == [-0.5, 0, 0.5]
    assert stats.chisquare(counts, [1000, 48_000, 1000]).pvalue > 0.01


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_fourier_features_estimate_the_kernel_far_from_the_origin(backend, dtype, rng, kernel):
    X = (ref.draw_clusters(rng, 40, 5) + 1e5).astype(dtype)
    model = RandomFourierFeatures(20_001, kernel=kernel, random_state=0)
    features = backend.to_numpy(model.fit_transform(backend.to_device(X)), dtype)
    errors = features @ features.T - ref.compute_kernel(kernel, X, X, model.gamma_)
    assert np.abs(errors).max() < 4 / 20_001**0.5


@pytest.mark.parametrize(("n", "m"), [(3000, 300), (100, 2000)])
def test_lazy_features_serve_as_an_array_does(backend, rng, n, m):
    X = backend.to_device(ref.draw_clusters(rng, n, 5))
    features = RandomFourierFeatures(m, random_state=0).fit(X)
    lazy, dense = features.lazy_transform(X), features.transform(X)
    features.set_params(random_state=1).fit(X)
    actual, expected = (backend.to_numpy(PCA(3).fit_transform(rows)) for rows in (lazy, dense))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    fits = (Ridge(cv=2).fit(rows, X[:, 0]).coef_ for rows in (lazy, dense))
    np.testing.assert_allclose(*map(backend.to_numpy, fits), atol=1e-6)


def test_kernel_pca_on_features_that_are_never_stored(rng):
    X = ref.draw_clusters(rng, 40_000, 5).astype(np.float32)
    features = RandomFourierFeatures(1000, random_state=0).fit(X)
    tracemalloc.start()
    with config_context(memory_budget=2**25):
        model = PCA(2).fit(features.lazy_transform(X))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25  # The features are five times that.
    exact = KernelPCA(2, gamma=features.gamma_).fit(X[:3000]).explained_variance_
    np.testing.assert_allclose(model.explained_variance_, exact, rtol=0.15)


def test_one_extreme_row_does_not_hide_the_distortion_of_the_others(rng):
    X = rng.standard_normal((50, 3000)) * np.r_[1e7, np.ones(49)][:, None]
    model = karhunen.GaussianRandomProjection(eps=0.4, random_state=0).fit(X)
    expected = np.abs((pdist(model.transform(X)) / pdist(X)) ** 2 - 1).max()
    assert model.distortion(X) == pytest.approx(expected)


def test_fourier_features_are_the_same_for_sparse_and_dense_rows(rng, dtype):
    X = np.c_[np.full(40, 2000), rng.random((40, 9)) < 0.2].astype(dtype)
    model = karhunen.RandomFourierFeatures(20, random_state=0)
    np.testing.assert_allclose(model.fit_transform(csr_array(X)), model.fit_transform(X), atol=1e-5)


@pytest.mark.parametrize("k", ["auto", 300])
def test_the_automatic_density_keeps_the_distances_of_one_hot_rows(backend, k):
    X = np.eye(200, 5000)
    model = SparseRandomProjection(k, eps=0.3, random_state=0).fit(backend.to_device(X))
    images = backend.to_numpy(model.transform(backend.to_device(X)))
    np.testing.assert_allclose(np.linalg.norm(images, axis=1), 1)
    assert abs(pdist(images, "sqeuclidean") / 2 - 1).max() < 0.3
    assert model.components_.nnz == round(model.density_ * model.n_components_ * 5000)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_the_automatic_density_stays_low_for_dense_rows(rng, unit):
    X = unit * (5 + rng.standard_normal((50, 400)))
    assert SparseRandomProjection(20).fit(X).density_ == 1 / 20
