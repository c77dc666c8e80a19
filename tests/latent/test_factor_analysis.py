import warnings

import numpy as np
import pandas as pd
import pytest
import reference as ref
import sklearn.decomposition
from scipy import optimize, stats
from sklearn.datasets import load_wine

from karhunen import ConvergenceError, FactorAnalysis, HeywoodWarning
from karhunen.bench import data


def draw_factor_data(rng, n=400, d=9, k=3):
    weights = 0.3 * rng.standard_normal((k, d)) + (np.arange(d) % k == np.arange(k)[:, None])
    return rng.standard_normal((n, k)) @ weights + rng.standard_normal((n, d)) * rng.uniform(
        0.5, 1, d
    )


def compute_min_discrepancy(R, k, floor=1e-6):
    """By a general optimiser on the textbook's profile likelihood."""

    def compute_loss(logs):
        trailing = np.linalg.eigvalsh(R * np.exp(-(logs + logs[:, None]) / 2))
        trailing = np.r_[trailing[:-k], trailing[-k:].clip(max=1)]
        return np.sum(trailing - np.log(trailing) - 1)

    start = np.log((1 - k / len(R) / 2) / np.diag(np.linalg.inv(R)))
    bounds, options = [(np.log(floor), 1)] * len(R), {"ftol": 1e-15, "gtol": 1e-9}
    result = optimize.minimize(compute_loss, start, jac="3-point", bounds=bounds, options=options)
    return result.fun, np.exp(result.x)


def test_the_maximum_and_the_test_of_fit(backend, dtype, rng):
    X = draw_factor_data(rng, 3000).astype(dtype)
    model = FactorAnalysis(3).fit(device_X := backend.to_device(X))
    discrepancy, uniquenesses = compute_min_discrepancy(np.corrcoef(X.T), 3)
    np.testing.assert_allclose(
        backend.to_numpy(model.uniquenesses_, dtype), uniquenesses, atol=1e-5
    )
    statistic = (2999 - 23 / 6 - 2) * discrepancy
    expected = (statistic, 12, stats.chi2.sf(statistic, 12))
    assert model.likelihood_ratio_test() == pytest.approx(expected, rel=ref.TOL[dtype] * 10)

    W, noise = (
        backend.to_numpy(model.loadings_, dtype),
        backend.to_numpy(model.noise_variance_, dtype),
    )
    C, mean = W @ W.T + np.diag(noise), X.mean(0, dtype=float)
    densities = stats.multivariate_normal(mean, C).logpdf(X)
    ref.assert_rounding(backend.to_numpy(model.score_samples(device_X), dtype), densities, dtype)
    assert model.loglike_[-1] == pytest.approx(densities.sum(), rel=ref.TOL[dtype])
    assert np.diff(model.loglike_).min() >= 0
    scores = (X - mean) @ np.linalg.solve(C, W)
    ref.assert_rounding(backend.to_numpy(model.transform(device_X), dtype), scores, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_no_peer_finds_a_higher_likelihood(seed):
    rng = np.random.default_rng(seed)
    n, d, k = [(300, 12, 3), (40, 10, 4), (30, 80, 3), (500, 25, 7)][seed % 4]
    X = draw_factor_data(rng, n, d)
    with warnings.catch_warnings(action="ignore"):
        model = FactorAnalysis(k).fit(X)
        peer = sklearn.decomposition.FactorAnalysis(k, svd_method="lapack").fit(X)
    assert model.score(X) >= peer.score(X) - 1e-9
    assert model.n_iter_ < 80


@pytest.mark.parametrize("rotation", [None, "varimax", "quartimax", "promax"])
def test_units_and_offsets_only_rescale_and_rotation_keeps_the_model(backend, rng, rotation):
    X, units = draw_factor_data(rng), 10.0 ** rng.integers(-30, 30, 9)
    plain, model = FactorAnalysis(3).fit(X), FactorAnalysis(3, rotation=rotation).fit(X)
    rescaled = FactorAnalysis(3, rotation=rotation).fit(
        device_X := backend.to_device((X + 1e4) * units)
    )
    np.testing.assert_allclose(
        backend.to_numpy(rescaled.components_) / units, model.components_, atol=1e-7
    )
    np.testing.assert_allclose(
        backend.to_numpy(rescaled.noise_variance_) / units**2, model.noise_variance_, 1e-7
    )
    np.testing.assert_allclose(
        backend.to_numpy(rescaled.transform(device_X)), model.transform(X), atol=1e-7
    )
    common = model.loadings_ @ model.factor_correlation_ @ model.components_
    np.testing.assert_allclose(common, plain.loadings_ @ plain.components_, atol=1e-10)
    np.testing.assert_allclose(np.diag(model.factor_correlation_), 1)
    reconstructed = (fit.inverse_transform(fit.transform(X)) for fit in (model, plain))
    np.testing.assert_allclose(*reconstructed, atol=1e-10)


def test_varimax_maximises_its_criterion_and_promax_finds_correlated_factors(backend):
    pattern, correlation = np.kron(np.eye(2), [[0.8], [0.7], [0.6]]), np.array([[1, 0.4], [0.4, 1]])
    S = pattern @ correlation @ pattern.T
    S = backend.to_device(S + np.diag(1 - np.diag(S)))
    loadings = backend.to_numpy(FactorAnalysis(rotation="varimax").fit_covariance(S, 100).loadings_)
    rows = (loadings / np.linalg.norm(loadings, axis=1, keepdims=True)) @ [1, 1j]
    rotated = rows * np.exp(1j * np.linspace(0, np.pi / 2, 200))[:, None]
    criterion = (rotated.real**2).var(1) + (rotated.imag**2).var(1)
    assert criterion[0] >= criterion.max() - 1e-12 > criterion.min() + 0.1
    oblique = FactorAnalysis(rotation="promax").fit_covariance(S, 100)
    np.testing.assert_allclose(
        np.sort(backend.to_numpy(oblique.loadings_)), np.sort(pattern), atol=0.005
    )
    np.testing.assert_allclose(
        backend.to_numpy(oblique.factor_correlation_), correlation, atol=0.005
    )


def test_a_heywood_case_is_bounded_and_reported(backend):
    """One factor fits these correlations only with a first loading of 1.13."""
    S = backend.to_device([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    for floor in (1e-6, 0.005):
        with pytest.warns(HeywoodWarning, match=r"column\(s\) 0,"):
            model = FactorAnalysis(1, min_uniqueness=floor).fit_covariance(S, 100)
        assert list(model.heywood_features_) == [0]
        assert backend.to_numpy(model.uniquenesses_) == pytest.approx([floor, 0.36, 0.36], rel=0.01)


def test_a_duplicated_column_is_a_heywood_case_with_no_test(rng):
    X = draw_factor_data(rng, 3000)
    with pytest.warns(HeywoodWarning):
        model = FactorAnalysis(3).fit(np.c_[X, 2 * X[:, 4]])
    assert {4, 9} <= set(model.heywood_features_)
    with pytest.raises(ValueError, match="full rank"):
        model.likelihood_ratio_test()


def test_a_low_noise_is_not_mistaken_for_a_heywood_case(rng):
    X = rng.standard_normal((4000, 2)) @ rng.uniform(-2, 2, (2, 12))
    model = FactorAnalysis(2).fit(X + 0.02 * rng.standard_normal(X.shape))
    np.testing.assert_allclose(model.noise_variance_, 4e-4, rtol=0.15)


def test_a_covariance_is_taken_as_it_is():
    wine = load_wine(as_frame=True).data
    expected = FactorAnalysis(2).fit(wine)
    model = FactorAnalysis(2).fit_covariance(wine.cov(ddof=0), len(wine), mean=wine.mean())
    np.testing.assert_allclose(model.components_, expected.components_, rtol=1e-6)
    np.testing.assert_allclose(
        model.transform(wine.iloc[:, ::-1]), expected.transform(wine), atol=1e-6
    )


def test_bad_input_is_refused_by_name(rng):
    X = draw_factor_data(rng)
    with pytest.raises(ValueError, match=r"column\(s\) 'c' are constant"):
        FactorAnalysis().fit(pd.DataFrame(X, columns=list("abcdefghi")).assign(c=0.1))
    for S, message in [
        ([[1, 2], [2, 1]], "positive semidefinite"),
        ([[1, 0.5], [0.1, 1]], "symmetric"),
        ([[1, 0.5]], "square"),
        ([[1, np.nan], [np.nan, 1]], "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            FactorAnalysis(1).fit_covariance(S, 50)
    with pytest.raises(ValueError, match="0 degrees of freedom"):
        FactorAnalysis(1).fit_covariance(0.5 + np.eye(3), 50).likelihood_ratio_test()
    with pytest.raises(ConvergenceError, match="max_iter=2"):
        FactorAnalysis(3, max_iter=2).fit(X)
    model, X[5, 1] = FactorAnalysis(3).fit(X), np.nan
    for method in (model.fit, model.transform, model.score, model.score_samples):
        with pytest.raises(ValueError, match="NaN, first at row 5, column 1"):
            method(X)


@pytest.mark.parametrize("shape", [(900, 520), (510, 700)])
def test_many_features_reach_the_optimum_of_the_full_decomposition(monkeypatch, shape):
    X = data.factors(*shape, k=3)
    lanczos = FactorAnalysis(3).fit(X)
    monkeypatch.setattr("karhunen.latent._factor_analysis._MIN_LANCZOS_SIZE", 10**6)
    full = FactorAnalysis(3).fit(X)
    np.testing.assert_allclose(lanczos.noise_variance_, full.noise_variance_, rtol=1e-6)
    assert lanczos.loglike_[-1] == pytest.approx(shape[0] * full.score(X), rel=1e-12)
    assert lanczos._discrepancy == pytest.approx(full._discrepancy)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fill", [-9999, 1e5, 5e5])
def test_a_fill_row_takes_a_factor_and_leaves_the_noise(rng, dtype, fill):
    X = (draw_factor_data(rng, d=12, k=2) / 2).astype(dtype)
    # As the fill grows, the fit tends to a limit. This one is too small to reach the bound.
    X[7] = 1000
    peer = FactorAnalysis(3).fit(X.astype(np.float64))
    X[7] = fill
    with warnings.catch_warnings(action="error"):
        model = FactorAnalysis(3).fit(X)
    assert model.uniquenesses_.min() < model.min_uniqueness < peer.uniquenesses_.min()
    np.testing.assert_allclose(model.noise_variance_, peer.noise_variance_, rtol=1e-2)


@pytest.mark.parametrize("fill", [1e8, 1e20])
def test_a_fill_row_that_hides_the_noise_is_refused(rng, fill):
    X = draw_factor_data(rng)
    X[7] = fill
    with pytest.raises(ValueError, match="fill values"):
        FactorAnalysis(4).fit(X)
