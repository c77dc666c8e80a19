"""`is_outlier` keeps its rate on clean new rows, for linear and kernel models."""

import numpy as np
import pytest

from karhunen import PCA, KernelPCA, NystromKernelPCA
from karhunen._backend import HOST
from karhunen.linalg._outliers import estimate_leave_one_out_errors


@pytest.mark.parametrize(
    ("model", "n", "d"),
    [
        (PCA(0.95), 50, 500),
        (PCA(10), 100, 100),
        (PCA(3, standardize=True), 100, 1000),
        (PCA(50), 100, 100),
        (PCA(40), 200, 50),
        (PCA(2), 1000, 10),
        (KernelPCA(40), 200, 20),
        (KernelPCA(40, kernel="linear"), 50, 500),
        (KernelPCA(5, gamma=2.0), 200, 20),
        (NystromKernelPCA(40, random_state=0), 200, 20),
        (NystromKernelPCA(10, random_state=0), 300, 3),
    ],
    ids=str,
)
def test_clean_rows_are_flagged_at_the_stated_rate(model, n, d):
    rates = []
    for seed in range(20):
        X, new = np.split(np.random.default_rng(seed).standard_normal((n + 500, d)), [n])
        model.fit(X)
        rates.append([model.is_outlier(new, quantile).mean() for quantile in (0.99, 0.95)])
    ratios = np.mean(rates, axis=0) / [0.01, 0.05]
    assert ((ratios > 0.5) & (ratios < 2)).all(), ratios


def test_noisier_rows_of_wide_data_are_flagged(backend, dtype, rng):
    model = PCA(0.95).fit(backend.to_device(rng.standard_normal((50, 500)), dtype))
    noisier = backend.to_device(3 * rng.standard_normal((100, 500)), dtype)
    assert backend.to_numpy(model.is_outlier(noisier)).all()


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern"])
@pytest.mark.parametrize("estimator", [KernelPCA, NystromKernelPCA])
def test_distant_rows_are_flagged_despite_gross_training_outliers(backend, rng, estimator, kernel):
    X = rng.standard_normal((600, 5))
    X[:12] *= 100
    model = estimator(3, kernel=kernel, random_state=0).fit(backend.to_device(X, np.float32))
    distant = rng.standard_normal((50, 5)) + 1000 * rng.choice([-1, 1], (50, 5))
    assert backend.to_numpy(model.is_outlier(backend.to_device(distant, np.float32))).all()
    assert not backend.to_numpy(model.is_outlier(backend.to_device(X[12:], np.float32))).any()


def test_the_estimate_is_exact_when_one_direction_is_discarded(rng):
    X = rng.standard_normal((12, 40))

    def fit_subspace(rows):
        _, singular, directions = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        return rows.mean(axis=0), singular[:10], directions[:10]

    def compute_errors(rows, mean, _, directions):
        return np.sum((rows - mean) ** 2, -1) - np.sum(((rows - mean) @ directions.T) ** 2, -1)

    mean, singular, directions = subspace = fit_subspace(X)
    scores = (X - mean) @ directions.T
    errors = compute_errors(X, *subspace)
    actual = estimate_leave_one_out_errors(HOST, errors, scores, 1 / singular, 12)
    expected = [compute_errors(X[i], *fit_subspace(np.delete(X, i, axis=0))) for i in range(12)]
    has_gap = 11 / 12 - np.sum((scores / singular) ** 2, axis=1) > 0.01
    assert has_gap.sum() > 6
    np.testing.assert_allclose(actual[has_gap], np.array(expected)[has_gap], rtol=1e-8)
