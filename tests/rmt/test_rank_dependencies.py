"""Dependent rows and columns are not signal for any rank rule, whichever axis is shorter."""

import numpy as np
import pytest
import scipy.sparse
from rank_cases import DEPENDENT_NULLS, draw_dummies, draw_spiked, remove_covariates
from scipy.stats import binom

from karhunen import select_rank

RULES = ["sign-flip", "parallel", "tracy-widom", "gavish-donoho", "mle", "cv"]
MAIN_RULES = ["sign-flip", "tracy-widom"]


def assert_few_false_alarms(draw, method, count=4):
    """A true rate of 5% fails this for one seed in a hundred at most."""
    rng = np.random.default_rng(0)
    ranks = [select_rank(draw(rng), method, n_permutations=19).rank for _ in range(count)]
    assert np.count_nonzero(ranks) <= binom.isf(0.01, count, 0.05)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("name", DEPENDENT_NULLS)
def test_dependent_noise_has_no_signal(name, method):
    assert_few_false_alarms(DEPENDENT_NULLS[name], method)


def standardize_columns(X):
    return (X - X.mean(0)) / X.std(0)


VARIANTS = {
    "standardised dummies": lambda rng: standardize_columns(draw_dummies(rng, 100, 50, 4)),
    "sparse dummies": lambda rng: scipy.sparse.csr_array(draw_dummies(rng, 200, 40, 10)),
    "wide binary dummies": lambda rng: draw_dummies(rng, 60, 100, 2),
    "groups of shares": lambda rng: rng.dirichlet([4, 4, 4], (60, 60)).reshape(60, -1),
    "rounded residuals": lambda rng: remove_covariates(rng, rng.normal(size=(30, 900)), 3).round(3),
    "residuals plus means": lambda rng: remove_covariates(rng, rng.normal(size=(30, 900)), 3) + 50,
    "a bootstrap sample": lambda rng: rng.normal(size=(200, 50))[rng.integers(200, size=200)],
    "wide rows three times": lambda rng: np.repeat(rng.normal(size=(20, 300)), 3, axis=0),
    "binary rows twice": lambda rng: np.repeat(rng.integers(2, size=(100, 50)), 2, axis=0),
}


@pytest.mark.parametrize("method", MAIN_RULES)
@pytest.mark.parametrize("name", VARIANTS)
def test_other_forms_of_dependent_noise_have_no_signal(name, method):
    assert_few_false_alarms(VARIANTS[name], method)


@pytest.mark.parametrize("method", MAIN_RULES)
@pytest.mark.parametrize("intercept", [True, False])
def test_signal_is_found_in_residuals(backend, dtype, rng, method, intercept):
    X = remove_covariates(rng, draw_spiked(rng, 30, 1000, [90, 60]), 2, intercept=intercept)
    assert select_rank(backend.to_device(X.astype(dtype)), method, level=0.01).rank == 2


@pytest.mark.parametrize("method", MAIN_RULES)
def test_two_populations_are_found_in_wide_dummies(backend, rng, method):
    levels = np.where(
        rng.random((100, 50)) < 0.3, np.c_[np.arange(100) % 2], rng.integers(4, size=(100, 50))
    )
    X = standardize_columns(np.eye(4)[levels].reshape(100, -1))
    assert select_rank(backend.to_device(X), method, n_permutations=19).rank == 1


@pytest.mark.parametrize("method", ["sign-flip", "parallel", "tracy-widom", "cv"])
@pytest.mark.parametrize("shape", [(120, 30), (30, 120)])
def test_duplicates_do_not_change_the_evidence(backend, dtype, rng, method, shape):
    X = draw_spiked(rng, *shape, [60, 40]).astype(dtype)
    repeated = np.c_[X, -X[:, :9], 0.3 * X[:, 5:12]]
    repeated = np.r_[repeated, repeated[:11], np.zeros_like(repeated[:7])]
    actual = select_rank(backend.to_device(repeated), method, n_permutations=19)
    expected = select_rank(X, method, n_permutations=19)
    assert (actual.rank, actual.n_samples, actual.n_features) == (2, *shape)
    np.testing.assert_allclose(actual.eigenvalues[:3], expected.eigenvalues[:3], rtol=0.02)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: 1.0 * (rng.random((1000, 10)) < 0.3),
        lambda rng: draw_dummies(rng, 1000, 4, 4),
        lambda rng: 1.0 + (rng.random((1000, 1)) + rng.random((1000, 6)) < 1),
    ],
    ids=["binary", "dummies", "correlated"],
)
def test_rows_that_repeat_by_chance_are_kept(rng, draw):
    X = draw(rng)
    assert len(np.unique(X, axis=0)) < 500
    assert select_rank(X, "elbow").n_samples > 950


@pytest.mark.parametrize("method", MAIN_RULES)
def test_noiseless_blocks_keep_their_rank(rng, method):
    assert select_rank(np.kron(rng.normal(size=(4, 4)), np.ones((20, 10))), method).rank == 3
    assert select_rank(np.outer(rng.normal(size=50), rng.normal(size=20)), method).rank == 1


def test_columns_with_the_same_fill_values_are_not_duplicates(rng):
    X = draw_spiked(rng, 200, 30, [40, 25])
    X[:2, :15] = 1e20
    assert select_rank(X, n_permutations=19).n_features == 30


def test_the_warning_names_the_column_of_x(rng):
    X = rng.normal(size=(150, 30)) * np.r_[np.ones(29), 30]
    with pytest.warns(UserWarning, match=r"a single column \(34, from 0\)"):
        select_rank(np.c_[X[:, :5], X], "tracy-widom")


def test_a_majority_of_identical_rows_is_not_a_regression(rng):
    X = np.zeros((6, 30))
    X[:2, :15], X[3] = 1e20, rng.normal(size=30)
    assert np.isfinite(select_rank(X, n_permutations=19).eigenvalues).all()


@pytest.mark.parametrize("rank", [0, 2])
def test_transposed_residuals_of_unequal_noise(backend, dtype, rank):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(30, 600)) * rng.lognormal(0, 0.5, (30, 1))
    signal = rng.normal(size=(30, rank)) @ rng.normal(size=(rank, 600))
    X = remove_covariates(rng, signal + noise, 2).T + rng.normal(size=30)
    result = select_rank(backend.to_device(X.astype(dtype)))
    assert (result.rank, result.n_samples, result.n_features) == (rank, 600, 30)


def test_log_ratios_of_unequal_noise_have_no_signal():
    def draw_log_ratios(rng):
        X = rng.normal(rng.normal(size=20), rng.lognormal(0, 0.5, 20), (500, 20))
        return X - X.mean(axis=1, keepdims=True)

    assert_few_false_alarms(draw_log_ratios, "sign-flip")
