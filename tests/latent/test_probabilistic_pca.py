import numpy as np
import pandas as pd
import pytest
import reference as ref
from scipy import optimize, sparse, stats
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris

from karhunen import ConvergenceError, ProbabilisticPCA, config_context, stream


def draw_latent_data(rng, n=200, d=8, k=3, noise=0.5):
    weights = rng.standard_normal((k, d)) * np.linspace(3, 1, k)[:, None]
    return rng.standard_normal((n, k)) @ weights + noise * rng.standard_normal((n, d)) + 5


def insert_nans(rng, X, fraction=0.2):
    return np.where(rng.random(X.shape) < fraction, np.nan, X)


def compute_conditionals(X, mean, W, noise):
    """Each row's log-density, posterior mean and covariance, and imputation, by dense algebra."""
    C, results = W @ W.T + noise * np.eye(len(W)), []
    for x in X:
        o = ~np.isnan(x)
        inverse = np.linalg.inv(C[np.ix_(o, o)])
        r = (x - mean)[o]
        density = (np.linalg.slogdet(inverse / (2 * np.pi))[1] - r @ inverse @ r) / 2
        covariance = np.eye(W.shape[1]) - W[o].T @ inverse @ W[o]
        results.append((density, W[o].T @ inverse @ r, covariance, mean + C[:, o] @ inverse @ r))
    return [np.array(part) for part in zip(*results, strict=True)]


def get_parameters(model, backend):
    return backend.to_numpy(model.mean_), backend.to_numpy(model.loadings_), model.noise_variance_


@pytest.mark.parametrize(("n", "d"), [(200, 8), (20, 200), (3000, 30)])
def test_the_closed_form(backend, dtype, rng, n, d):
    X = draw_latent_data(rng, n, d).astype(dtype)
    model = ProbabilisticPCA(2).fit(device_X := backend.to_device(X))
    values, vectors = np.linalg.eigh(np.cov(X.T.astype(float), ddof=0))
    noise, tol = values[:-2].sum() / (d - 2), ref.TOL[dtype]
    W = vectors[:, :-3:-1] * np.sqrt(values[:-3:-1] - noise)
    C = W @ W.T + noise * np.eye(d)
    assert model.noise_variance_ == pytest.approx(noise, rel=tol)
    ref.assert_eigenvalues(backend.to_numpy(model.explained_variance_, dtype), values[::-1], dtype)
    ref.assert_rounding(backend.to_numpy(model.get_covariance(), dtype), C, dtype)
    ref.assert_rounding(backend.to_numpy(model.get_precision(), dtype), np.linalg.inv(C), dtype)
    densities = stats.multivariate_normal(X.mean(0, dtype=float), C).logpdf(X)
    ref.assert_rounding(backend.to_numpy(model.score_samples(device_X), dtype), densities, dtype)
    assert model.score(device_X) == pytest.approx(densities.mean(), rel=tol)
    assert model.loglike_ == [pytest.approx(densities.sum(), rel=tol)]
    _, means, covariances, _ = compute_conditionals(X[:20], *get_parameters(model, backend))
    ref.assert_rounding(backend.to_numpy(model.transform(device_X), dtype)[:20], means, dtype)
    ref.assert_rounding(backend.to_numpy(model.posterior_covariance_, dtype), covariances[0], dtype)


def test_em_reaches_the_maximum_that_a_general_optimiser_finds(backend, dtype, rng):
    X = insert_nans(rng, draw_latent_data(rng, 60, 4, 2)).astype(dtype)
    model = ProbabilisticPCA(2, tol=1e-11).fit(backend.to_device(X))
    mean, W, noise = get_parameters(model, backend)

    def compute_loss(p):
        return -compute_conditionals(X, p[:4], p[4:12].reshape(4, 2), np.exp(p[12]))[0].sum()

    actual = np.r_[mean, W.ravel(), np.log(noise)]
    assert model.loglike_[-1] == pytest.approx(-compute_loss(actual), rel=1e-7)
    assert np.abs(optimize.approx_fprime(actual, compute_loss, 1e-7)).max() < 2e-3
    assert np.diff(model.loglike_).min() > 0
    assert abs(W[:, 0] @ W[:, 1]) < 1e-4 < np.diff(np.linalg.norm(W, axis=0)[::-1])


def test_incomplete_rows_are_conditioned_on_what_they_have(backend, dtype, rng):
    X = draw_latent_data(rng).astype(dtype)
    model, incomplete = ProbabilisticPCA(3).fit(backend.to_device(X)), insert_nans(rng, X[:40], 0.5)
    incomplete[3], incomplete[4] = np.nan, X[4]
    densities, means, covariances, imputed = compute_conditionals(
        incomplete, *get_parameters(model, backend)
    )
    device_X = backend.to_device(incomplete, dtype)
    ref.assert_rounding(backend.to_numpy(model.score_samples(device_X), dtype), densities, dtype)
    ref.assert_rounding(backend.to_numpy(model.transform(device_X), dtype), means, dtype)
    for actual, expected in zip(model.posterior(device_X), (means, covariances), strict=True):
        ref.assert_rounding(backend.to_numpy(actual, dtype), expected, dtype)
    filled = backend.to_numpy(model.impute(device_X), dtype)
    ref.assert_rounding(filled, imputed, dtype)
    np.testing.assert_array_equal(filled[~np.isnan(incomplete)], incomplete[~np.isnan(incomplete)])
    assert model.score(device_X) == pytest.approx(densities.mean(), rel=ref.TOL[dtype])


@pytest.mark.parametrize("seed", range(6))
def test_em_never_loses_likelihood_whatever_the_blocks_units_and_offset(seed):
    rng = np.random.default_rng(seed)
    X = insert_nans(rng, draw_latent_data(rng, 300, 10, 3, 10.0 ** -(seed % 3)), 0.1 + seed / 15)
    model = ProbabilisticPCA(3, tol=1e-11).fit(X)
    assert np.diff(model.loglike_).min() > 0
    unit = 10.0 ** rng.integers(-100, 100)
    with config_context(memory_budget=200_000):
        rescaled = ProbabilisticPCA(3, tol=1e-11).fit((X + 1e6) * unit)
    np.testing.assert_allclose(rescaled.components_ / unit, model.components_, atol=1e-3)


def test_a_row_with_nothing_observed_changes_nothing(rng):
    X = insert_nans(rng, draw_latent_data(rng))
    fits = [ProbabilisticPCA(3, tol=1e-12).fit(x) for x in (X, np.r_[X, np.full((9, 8), np.nan)])]
    np.testing.assert_allclose(*(fit.get_covariance() for fit in fits), atol=1e-4)


def test_noiseless_rows_are_completed_exactly(backend, rng):
    X = draw_latent_data(rng, 100, 12, 2, noise=0)
    for training in (X, insert_nans(rng, X)):
        model = ProbabilisticPCA(2).fit(backend.to_device(training))
        assert model.noise_variance_ < 1e-12
        filled = backend.to_numpy(model.impute(backend.to_device(insert_nans(rng, X))))
        np.testing.assert_allclose(filled, X, atol=1e-6)


@pytest.mark.parametrize("k", [7, 8])
def test_enough_components_give_the_free_gaussian(backend, rng, k):
    X = draw_latent_data(rng)
    C = np.cov(X.T, ddof=0)
    expected = stats.multivariate_normal(X.mean(0), C).logpdf(X).mean()
    model = ProbabilisticPCA(k).fit(backend.to_device(X))
    assert model.score(backend.to_device(X)) == pytest.approx(expected, rel=1e-9)
    assert model.transform(backend.to_device(X)).shape == (200, k)


def test_samples_have_the_models_law_and_are_the_same_everywhere(backend, rng):
    X = draw_latent_data(rng)
    model, host_model = ProbabilisticPCA(3).fit(backend.to_device(X)), ProbabilisticPCA(3).fit(X)
    draws = backend.to_numpy(model.sample(20_000, random_state=1))
    np.testing.assert_allclose(draws, host_model.sample(20_000, random_state=1), atol=1e-8)
    white = (draws - host_model.mean_) @ np.linalg.cholesky(host_model.get_precision())
    np.testing.assert_allclose(white.T @ white / len(white), np.eye(8), atol=0.04)


def test_a_covariance_a_stream_and_a_sparse_matrix_give_the_same_fit(backend, rng):
    X = draw_latent_data(rng)
    expected = ProbabilisticPCA(3).fit(X)
    S = backend.to_device(np.cov(X.T, ddof=0))
    for model in (
        ProbabilisticPCA(3).fit_covariance(S, 200, mean=X.mean(0)),
        ProbabilisticPCA(3).fit(stream(sparse.csr_array(X), backend.backend)),
    ):
        np.testing.assert_allclose(
            backend.to_numpy(model.components_), expected.components_, atol=1e-8
        )
        assert model.score(backend.to_device(X)) == pytest.approx(expected.score(X))
        assert model.loglike_ == pytest.approx(expected.loglike_)


def test_bad_input_is_refused_by_name(rng):
    X = insert_nans(rng, draw_latent_data(rng))
    with pytest.raises(ValueError, match=r"no observed value in the column\(s\) 'c'"):
        ProbabilisticPCA().fit(pd.DataFrame(X, columns=list("abcdefgh")).assign(c=np.nan))
    for constant in (np.ones((9, 3)), insert_nans(rng, np.full((9, 3), 0.1))):
        with pytest.raises(ValueError, match="Every column of X is constant"):
            ProbabilisticPCA().fit(constant)
    with pytest.raises(ConvergenceError, match="max_iter=1"):
        ProbabilisticPCA(max_iter=1).fit(X)
    model, X[7, 2] = ProbabilisticPCA().fit(X), np.inf
    for method in (model.fit, model.transform, model.impute, model.score):
        with pytest.raises(ValueError, match="infinity, first at row 7, column 2"):
            method(X)


@pytest.mark.parametrize("has_sum", [False, True])
def test_incomplete_rows_under_a_model_with_no_noise(backend, has_sum):
    X = load_iris().data
    X = np.c_[X, X.sum(1)] if has_sum else X
    incomplete, S, observed = X.copy(), np.cov(X.T, ddof=0), X[:, 2:] - X[:, 2:].mean(0)
    incomplete[:, :2] = np.nan
    model = ProbabilisticPCA(4).fit(backend.to_device(X))
    expected = multivariate_normal(cov=S[2:, 2:]).logpdf(observed).mean()
    assert model.score(backend.to_device(incomplete)) == pytest.approx(expected, abs=1e-7)
    expected = X[:, :2].mean(0) + observed @ np.linalg.solve(S[2:, 2:], S[2:, :2])
    np.testing.assert_allclose(
        backend.to_numpy(model.impute(backend.to_device(incomplete)))[:, :2], expected
    )


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1e7), (np.float64, 1e10)])
def test_one_missing_entry_with_a_column_in_huge_units(rng, dtype, unit):
    X = np.c_[load_iris().data, unit * rng.standard_normal(150)].astype(dtype)
    expected, X[0, 0] = ProbabilisticPCA(3).fit(X.astype(float)).noise_variance_, np.nan
    assert ProbabilisticPCA(3).fit(X).noise_variance_ == pytest.approx(expected, rel=0.02)


def test_a_frame_keeps_its_order_and_may_hold_pandas_missing_value():
    frame = load_iris(as_frame=True).data.astype("Float64")
    frame.iloc[0, 0] = None
    model = ProbabilisticPCA().fit(frame)
    np.testing.assert_array_equal(model.impute(frame.iloc[:, ::-1]), model.impute(frame)[:, ::-1])
