"""A masked entry is a missing value, and never its fill value."""

import numpy as np
import pytest

import karhunen
from karhunen import linalg


class Variable:
    """Like a netCDF variable: an array on disk whose slices are masked arrays."""

    def __init__(self, masked):
        self._masked = masked
        self.shape = masked.shape
        self.dtype = masked.dtype
        self.ndim = masked.ndim

    def __len__(self):
        return len(self._masked)

    def __getitem__(self, index):
        return self._masked[index]

    def __array__(self, dtype=None, copy=None):
        return self._masked


FORMS = {"array": lambda masked: masked, "list": list, "tuple": tuple, "variable": Variable}
ESTIMATORS = [
    karhunen.PCA(2),
    karhunen.FactorAnalysis(1),
    karhunen.Ridge(),
    karhunen.PCR(2),
    karhunen.PLSRegression(2),
    karhunen.KernelPCA(2),
    karhunen.NystromKernelPCA(2, n_landmarks=20),
    karhunen.ClassicalMDS(2),
    karhunen.Isomap(n_neighbors=10),
    karhunen.GaussianRandomProjection(2),
    karhunen.RandomFourierFeatures(8),
]


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture
def X(rng):
    return rng.standard_normal((80, 1)) * 2 + rng.standard_normal((80, 6))


@pytest.fixture
def masked(X, rng):
    mask = rng.random(X.shape) < 0.03
    return np.ma.masked_array(np.where(mask, -999, X), mask, fill_value=-999)


@pytest.mark.parametrize("stored", [np.float64, np.float32, np.int16])
def test_probabilistic_pca_takes_masked_entries_as_missing(form, masked, stored):
    masked = (10 * masked).astype(stored)
    gappy = masked.astype(np.float64).filled(np.nan)
    model = karhunen.ProbabilisticPCA(1).fit(form(masked))
    expected = karhunen.ProbabilisticPCA(1).fit(gappy)
    np.testing.assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-3)
    np.testing.assert_allclose(model.impute(form(masked)), expected.impute(gappy), atol=0.05)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
def test_other_estimators_reject_them_as_they_do_nan(form, X, masked, estimator):
    model = type(estimator)(**estimator.get_params())
    with pytest.raises(ValueError, match="NaN"):
        model.fit(form(masked), X[:, 0])
    model.fit(X, X[:, 0])
    with pytest.raises(ValueError, match="NaN"):
        (model.predict if hasattr(model, "predict") else model.transform)(form(masked))


@pytest.mark.parametrize(
    "call",
    [
        karhunen.select_rank,
        linalg.thin_svd,
        linalg.Moments.of,
        lambda X: karhunen.PCA(2).partial_fit(X),
        lambda X: karhunen.TSNE(perplexity=5).fit(X),
        lambda X: karhunen.PCA(2).fit(karhunen.stream(X, "numpy")),
        lambda Y: karhunen.Ridge().fit(np.eye(80, 3), Y),
    ],
    ids=["select_rank", "thin_svd", "moments", "partial_fit", "tsne", "stream", "targets"],
)
def test_so_do_the_other_entry_points(form, masked, call):
    with pytest.raises(ValueError, match="NaN"):
        call(form(masked))


def test_moving_to_a_backend_keeps_the_gaps(backend, form, masked):
    moved = karhunen.asarray(form(masked), backend.backend)
    np.testing.assert_array_equal(backend.to_numpy(moved), masked.filled(np.nan))


def test_an_empty_mask_changes_nothing(form, X):
    scores = karhunen.PCA(2).fit_transform(form(np.ma.masked_array(X, False)))
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(scores, karhunen.PCA(2).fit_transform(X), atol=1e-12)
