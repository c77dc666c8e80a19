"""Columns that are constant, constant up to rounding, or exact sums of others."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.decomposition import PCA as ReferencePCA

from karhunen import PCA, PCR, FactorAnalysis, PLSRegression, Ridge, select_rank

SOLVERS = ["auto", "full", "covariance_eigh", "gram", "randomized"]


def draw_with_constants(rng, n, d, dtype):
    """Column 1 mixes two neighbouring floats, such as 0.3 and 0.1 + 0.2, and column 3 is 7."""
    X = (rng.standard_normal((n, d)) + 2 * rng.standard_normal((n, 1))).astype(dtype)
    X[:, 1] = np.where(rng.random(n) < 0.5, dtype(0.3), np.nextafter(dtype(0.3), dtype(1)))
    X[:, 3] = 7
    return X, np.delete(X, [1, 3], axis=1).astype(np.float64)


def assert_ignores_constants(model, scores, rest, to_numpy=np.asarray):
    U, S, _ = np.linalg.svd((rest - rest.mean(0)) / rest.std(0, ddof=1), full_matrices=False)
    np.testing.assert_allclose(to_numpy(model.singular_values_), S[:3], rtol=1e-4)
    np.testing.assert_allclose(
        to_numpy(model.explained_variance_ratio_), S[:3] ** 2 / np.sum(S**2), rtol=1e-4
    )
    np.testing.assert_allclose(abs(to_numpy(scores)[:, 0]), abs(U[:, 0] * S[0]), atol=1e-3)
    np.testing.assert_array_equal(to_numpy(model.components_)[:, [1, 3]], 0)
    np.testing.assert_array_equal(to_numpy(model.scale_)[[1, 3]], 1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(150, 8), (20, 90)])
def test_standardising_refuses_or_ignores_constant_columns(backend, dtype, rng, solver, shape):
    X, rest = draw_with_constants(rng, *shape, dtype)
    model = PCA(3, standardize=True, svd_solver=solver)
    with pytest.raises(ValueError, match=r"constant column\(s\).*1.*3.*constant_columns='ignore'"):
        model.fit(backend.to_device(X))
    scores = model.set_params(constant_columns="ignore").fit_transform(backend.to_device(X))
    assert_ignores_constants(model, scores, rest, backend.to_numpy)


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_data_has_the_same_constant_columns(dtype, rng, solver):
    X, rest = draw_with_constants(rng, 150, 8, dtype)
    model = PCA(3, standardize=True, constant_columns="ignore", svd_solver=solver)
    assert_ignores_constants(model, model.fit_transform(scipy.sparse.csr_array(X)), rest)


def test_batches_have_the_same_constant_columns(dtype, rng):
    X, rest = draw_with_constants(rng, 150, 8, dtype)
    model = PCA(3, standardize=True)
    for batch in np.split(X, [1, 3, 80]):
        model.partial_fit(batch)
    assert_ignores_constants(model, model.transform(X), rest)


def test_an_ignored_column_does_not_move_new_scores_and_is_restored(rng):
    X = draw_with_constants(rng, 150, 8, np.float64)[0]
    model = PCA(3, standardize=True, constant_columns="ignore", whiten=True).fit(X)
    scores = model.transform(X)
    np.testing.assert_array_equal(model.transform(X + 1e3 * np.eye(8)[1]), scores)
    np.testing.assert_allclose(model.inverse_transform(scores)[:, [1, 3]], X[:, [1, 3]])


def test_the_refusal_names_a_frames_columns_and_a_bad_choice_is_refused(rng):
    frame = pd.DataFrame(draw_with_constants(rng, 50, 5, np.float64)[0], columns=list("vwxyz"))
    with pytest.raises(ValueError, match=r"'w', 'y'"):
        PCA(standardize=True).fit(frame)
    with pytest.raises(ValueError, match="constant_columns='drop'"):
        PCA(constant_columns="drop").fit(frame)


@pytest.mark.parametrize("make", [Ridge, PCR, PLSRegression])
@pytest.mark.parametrize("shape", [(150, 8), (20, 90)])
def test_regressions_give_rounding_no_coefficient(dtype, rng, make, shape):
    X, rest = draw_with_constants(rng, *shape, dtype)
    y = rest[:, 0] + rng.standard_normal(len(X))
    scaled = {"scale" if "scale" in make().get_params() else "standardize": True}
    coefficients = make(3, **scaled).fit(X, y).coef_.ravel()
    np.testing.assert_array_equal(coefficients[[1, 3]], 0)
    expected = make(3, **scaled).fit(rest, y).coef_.ravel()
    np.testing.assert_allclose(np.delete(coefficients, [1, 3]), expected, atol=1e-4)


def test_factor_analysis_refuses_them(dtype, rng):
    with pytest.raises(ValueError, match="1, 3 are constant"):
        FactorAnalysis(1).fit(draw_with_constants(rng, 150, 8, dtype)[0])


@pytest.mark.parametrize("method", ["sign-flip", "parallel", "tracy-widom", "mle", "cv"])
def test_rank_rules_leave_them_out(dtype, rng, method):
    actual = select_rank(draw_with_constants(rng, 150, 12, dtype)[0], method, standardize=True)
    assert (actual.rank, actual.n_features) == (1, 10)


@pytest.mark.parametrize("shape", [(200, 12), (5000, 12), (12, 200)])
def test_minka_finds_an_exact_low_rank(backend, dtype, rng, shape):
    X = rng.standard_normal((shape[0], 8)) @ rng.standard_normal((8, shape[1]))
    assert PCA("mle").fit(backend.to_device(X, dtype)).n_components_ == 8


def test_minka_keeps_all_but_a_column_that_is_a_sum(backend, dtype, rng):
    X = rng.standard_normal((200, 12))
    X[:, -1] = X[:, :3].sum(axis=1)
    assert ReferencePCA("mle").fit(X).n_components_ == 11
    assert PCA("mle").fit(backend.to_device(X, dtype)).n_components_ == 11
    assert PCA("mle").partial_fit(backend.to_device(X, dtype)).n_components_ == 11


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("solver", ["randomized", "gram"])
def test_units_far_apart_do_not_make_columns_constant(backend, rng, solver, is_sparse):
    X = rng.standard_normal((150, 50)) + rng.standard_normal((150, 1))
    scaled = X * 10.0 ** rng.integers(-200, 200, 50)
    data = scipy.sparse.csr_array(scaled) if is_sparse else backend.to_device(scaled)
    actual = PCA(2, standardize=True, svd_solver=solver).fit(data).explained_variance_
    expected = np.linalg.eigvalsh(np.corrcoef(X.T))[:-3:-1]
    np.testing.assert_allclose(actual if is_sparse else backend.to_numpy(actual), expected)
