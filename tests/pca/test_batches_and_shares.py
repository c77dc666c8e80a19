"""`partial_fit` solves only on demand, and a share of the variance needs no d × d matrix."""

import pickle

import dask.array as da
import numpy as np
import pytest
import reference as ref
from scipy import sparse

import karhunen as k
from karhunen._backend import HOST
from karhunen.linalg._pca_solvers import BatchAccumulator


@pytest.fixture
def solves(monkeypatch):
    calls, solve = [], BatchAccumulator.compute_axes
    monkeypatch.setattr(
        BatchAccumulator, "compute_axes", lambda *arguments: calls.append(1) or solve(*arguments)
    )
    return calls


@pytest.mark.parametrize("min_singular_value", [1e-2, 1e-7])
def test_batches_are_solved_once_more_when_a_result_is_read(
    backend, rng, solves, min_singular_value
):
    X = (
        ref.draw_with_singular_values(rng, 6000, 150, np.geomspace(1, min_singular_value, 150))
        + 1e-3
    )
    model, buffer = k.PCA(), np.empty((200, 150))
    for batch in np.split(X, 30):
        buffer[:] = batch  # A loader may reuse its memory.
        model.partial_fit(k.asarray(buffer, backend.backend))
    assert (len(solves), model.n_samples_) == (1, 6000)
    exact = np.linalg.svd(X - X.mean(0), compute_uv=False)
    np.testing.assert_allclose(backend.to_numpy(model.singular_values_), exact, rtol=1e-7)
    model.transform(backend.to_device(X[:3]))
    assert len(solves) == 2


def test_the_buffer_is_bounded_and_never_saved(rng, tmp_path):
    X = rng.standard_normal((30_000, 5))
    model = k.PCA(2)
    assert (
        HOST.measure_peak_bytes(lambda: [model.partial_fit(b) for b in np.split(X, 100)])
        < X.nbytes / 2
    )
    assert "components_" in dir(model)
    exact = k.PCA(2).fit(X).components_
    model.set_params(n_components=4)  # The fit keeps the parameters that it was made with.
    pickled = pickle.dumps(model)
    assert len(pickled) < 5000
    np.testing.assert_allclose(pickle.loads(pickled).components_, exact, atol=1e-10)
    k.save(model.set_params(n_components=2).partial_fit(X), tmp_path / "model.npz")
    np.testing.assert_allclose(k.load(tmp_path / "model.npz").components_, exact, atol=1e-10)


def test_a_bad_batch_is_refused_at_once_and_a_fit_starts_afresh(rng):
    X = rng.standard_normal((90, 4))
    model = k.PCA(2).partial_fit(X[:30]).partial_fit(X[30:60])
    with pytest.raises(ValueError, match="NaN, first at row 1"):
        model.partial_fit(np.array([[0.0] * 4, [np.nan] * 4]))
    np.testing.assert_allclose(model.partial_fit(X[60:]).mean_, X.mean(0))
    np.testing.assert_allclose(model.partial_fit(X).fit(X[:9]).mean_, X[:9].mean(0))


@pytest.mark.parametrize("share", [0.2, 0.6])
@pytest.mark.parametrize("shape", [(2500, 1200), (1200, 2500)])
def test_a_variance_fraction_of_sparse_data_within_a_small_budget(rng, shape, share):
    X = sparse.random_array(shape, density=0.01, rng=rng) @ sparse.diags_array(
        np.arange(1.0, shape[1] + 1) ** -0.45
    )
    centred = X.toarray() - X.mean(0)
    exact = np.linalg.eigvalsh(centred.T @ centred if shape[1] < 2000 else centred @ centred.T)[
        ::-1
    ]
    count = np.searchsorted(np.cumsum(exact), share * exact.sum()) + 1
    with k.config_context(memory_budget="48 MiB"):
        model = k.PCA(share).fit(X)
    assert (model.n_components_, model.svd_solver_) == (count, "randomized")
    ref.assert_eigenvalues(model.singular_values_**2, exact[:count], np.float64)


@pytest.mark.parametrize("n_components", [0.9, None])
def test_wide_dask(rng, n_components):
    X = ref.draw_clusters(rng, 40, 6000)
    with k.config_context(memory_budget="200 MiB"):
        actual = k.PCA(n_components).fit(da.from_array(X, (15, -1)))
    exact = k.PCA(n_components, svd_solver="full").fit(X)
    assert actual.n_components_ == exact.n_components_
    ref.assert_eigenvalues(actual.explained_variance_, exact.explained_variance_, np.float64)


def test_a_variance_fraction_that_needs_too_many_components_raises(rng):
    X = sparse.random_array((3000, 2000), density=0.01, rng=rng)
    with k.config_context(memory_budget="48 MiB"), pytest.raises(MemoryError, match="share"):
        k.PCA(0.99).fit(X)


def test_components_without_variance_do_not_depend_on_the_solver(backend, rng):
    X = rng.standard_normal((12, 4)) @ rng.standard_normal((4, 30))
    actual = backend.to_numpy(k.PCA().fit(backend.to_device(X)).components_)
    np.testing.assert_allclose(actual, k.PCA().fit(X[::-1]).components_, atol=1e-9)
    np.testing.assert_allclose(actual @ actual.T, np.eye(12), atol=1e-12)


def test_an_attribute_assigned_before_the_solve_stays(rng):
    X = rng.standard_normal((60, 4)) + 5
    model = k.PCA(2).partial_fit(X[:30]).partial_fit(X[30:])
    model.mean_ = np.zeros(4)
    np.testing.assert_allclose(model.transform(X), X @ model.components_.T)


@pytest.mark.parametrize("tied", [1, 8, 200])
def test_a_few_axes_of_a_covariance_with_ties_and_then_a_batch(rng, tied):
    centred = np.linalg.qr(np.c_[np.ones(600), rng.standard_normal((600, 200))])[0][:, 1:]
    singular = np.r_[np.full(tied, 2.0), np.linspace(1, 0.5, 200 - tied)]
    X = centred * singular @ np.linalg.qr(rng.standard_normal((200, 200)))[0]
    model = k.PCA(4, svd_solver="covariance_eigh").fit(X)
    np.testing.assert_allclose(model.singular_values_, singular[:4], rtol=1e-10)
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(4), atol=1e-12)
    np.testing.assert_allclose(model.noise_variance_, np.mean(singular[4:] ** 2) / 599)
    exact = np.linalg.eigvalsh(np.cov(np.r_[X, 2 * X[:50]].T))[::-1]
    np.testing.assert_allclose(model.partial_fit(2 * X[:50]).explained_variance_, exact[:4])


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("fill_index", [np.s_[0], np.s_[1], np.s_[0, 1]], ids=str)
def test_an_early_fill_value_in_tiny_batches_that_are_each_solved(rng, size, fill_index):
    X = rng.normal(5, [3, 2, 1], (120, 3)).astype(np.float32)
    X[fill_index] = 99999999
    model = k.PCA(3)
    for start in range(0, 120, size):
        actual = model.partial_fit(X[start : start + size]).explained_variance_
    exact = np.linalg.svd(X - X.mean(0, dtype=np.float64), compute_uv=False) ** 2 / 119
    np.testing.assert_allclose(actual, exact, rtol=1e-4)
