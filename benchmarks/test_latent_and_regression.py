import numpy as np
import pytest
import sklearn.cross_decomposition
import sklearn.decomposition
import sklearn.linear_model
from regression_reference import fit_reference
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from speed_targets import assert_lower_bound, mark_known_miss

from karhunen import PCR, FactorAnalysis, PLSRegression, ProbabilisticPCA, Ridge
from karhunen.bench import data


def test_factor_analysis(timer):
    X, peer = data.factors(100_000, 300), sklearn.decomposition.FactorAnalysis(10)
    model = timer.measure_karhunen(lambda: FactorAnalysis(10).fit(X))
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X), 1)
    timer.add_note(f"log-likelihood per row {model.score(X) - peer.score(X):+.1e}")
    assert model.score(X) >= peer.score(X) - 1e-11
    assert ratio >= 5


def test_pls(timer):
    X = data.factors(100_000, 300)
    y, peer = data.make_response(X), sklearn.cross_decomposition.PLSRegression(20)
    model = timer.measure_karhunen(lambda: PLSRegression(20).fit(X, y))
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X, y), 1)
    np.testing.assert_allclose(model.predict(X), peer.predict(X), atol=1e-8)
    assert ratio >= 5


def test_choosing_k_for_pcr(timer):
    y = data.make_response(X := data.factors(100_000, 300))
    search = GridSearchCV(
        make_pipeline(sklearn.decomposition.PCA(), LinearRegression()),
        {"pca__n_components": range(1, 31)},
        scoring="neg_mean_squared_error",
    )
    model = timer.measure_karhunen(lambda: PCR(30, cv=5).fit(X, y))
    ratio = timer.measure_peer("GridSearchCV", lambda: search.fit(X, y), 1)
    np.testing.assert_allclose(model.mse_path_.mean(1)[1:], -search.cv_results_["mean_test_score"])
    assert ratio >= 20


def compute_relative_error(actual, exact):
    return np.linalg.norm(np.ravel(actual) - np.ravel(exact)) / np.linalg.norm(exact)


def make_pcr_pipeline(k):
    return make_pipeline(sklearn.decomposition.PCA(k, random_state=0), LinearRegression())


@pytest.mark.parametrize(
    ("model", "peer"),
    [
        pytest.param(
            Ridge(),
            sklearn.linear_model.Ridge(),
            marks=mark_known_miss("0.54x: a fit forms XᵀX in float64"),
        ),
        (PCR(10), make_pcr_pipeline(10)),
        pytest.param(
            PLSRegression(),
            sklearn.cross_decomposition.PLSRegression(),
            marks=mark_known_miss("0.54x: a fit forms XᵀX in float64"),
        ),
        (PLSRegression(10), sklearn.cross_decomposition.PLSRegression(10)),
    ],
    ids=["ridge", "pcr-10", "pls-2", "pls-10"],
)
def test_one_fit_on_many_features(timer, model, peer):
    y = data.make_response(X := data.make_decaying(2500, 1200))
    timer.measure_karhunen(lambda: model.fit(X, y))
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X, y), 5)
    exact = fit_reference(model, X, y)[0]
    peer_coef = peer.coef_ if hasattr(peer, "coef_") else peer[1].coef_ @ peer[0].components_
    error = compute_relative_error(model.coef_, exact)
    timer.add_note(
        f"error of coef_ {error:.0e}, and the peer's {compute_relative_error(peer_coef, exact):.0e}"
    )
    assert error <= 1e-4
    assert_lower_bound(ratio, 1)


@pytest.mark.parametrize("density", [0.001, 0.01, 0.075])
@mark_known_miss("0.14x to 0.26x: a fit forms XᵀX, and the peer iterates")
def test_sparse_ridge(timer, density):
    rng = np.random.default_rng(0)
    X = sparse.random(40_000, 1200, density, "csr", random_state=rng)
    y = X @ rng.standard_normal(1200) + rng.standard_normal(40_000)
    peer = sklearn.linear_model.Ridge(tol=1e-8)
    model = timer.measure_karhunen(lambda: Ridge().fit(X, y))
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X, y), 5)
    exact = sklearn.linear_model.Ridge().fit(X.toarray(), y).coef_
    error = compute_relative_error(model.coef_, exact)
    peer_error = compute_relative_error(peer.coef_, exact)
    timer.add_note(f"error of coef_ {error:.0e}, and the peer's {peer_error:.0e}")
    assert error <= 1e-8
    assert_lower_bound(ratio, 0.5)


def test_em_with_a_fifth_missing(timer):
    X = data.factors(50_000, 200)
    X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
    model = timer.measure_karhunen(lambda: ProbabilisticPCA(10).fit(X), rounds=1)
    timer.add_note(f"{model.n_iter_} rounds")
    assert np.diff(model.loglike_).min() > 0
    assert timer.measure_scratch(lambda: model.fit(X)) <= 2**30


@pytest.mark.parametrize(
    "model", [FactorAnalysis(10), ProbabilisticPCA(10), PCR(10), PLSRegression(10)], ids=str
)
def test_wide(timer, model):
    y = data.make_response(X := data.factors(100, 50_000))
    timer.measure_karhunen(lambda: model.fit(X, y), rounds=1)
    assert timer.measure_scratch(lambda: model.fit(X, y)) <= 2**30
