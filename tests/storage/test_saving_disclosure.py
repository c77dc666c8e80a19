"""A file holds no more of the training rows than docs/saving.md says."""

import numpy as np
import pytest
from saved_models import CASES, read_archive
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone

import karhunen as k
from karhunen.cli import main

SHAPES = {"tall": (40, 7), "wide": (24, 90)}
NONE, LANDMARKS, ALL = "no rows", "the landmarks", "all rows"
MODELS = [
    (k.PCA(2), NONE),
    (k.PCA(2, svd_solver="full", standardize=True), NONE),
    (k.PCA(2, svd_solver="randomized"), NONE),
    (k.ProbabilisticPCA(), NONE),
    (k.FactorAnalysis(1), NONE),
    (k.PCR(2), NONE),
    (k.PLSRegression(2, cv=2), NONE),
    (k.Ridge(cv=2), NONE),
    (k.ClassicalMDS(), NONE),
    (k.ClassicalMDS(n_landmarks=9), NONE),
    (k.ClassicalMDS(metric="cityblock"), ALL),
    (k.ClassicalMDS(metric="cityblock", n_landmarks=9), LANDMARKS),
    (k.Isomap(), ALL),
    (k.Isomap(n_landmarks=9), ALL),
    (k.TSNE(perplexity=3, max_iter=2), NONE),
    (k.GaussianRandomProjection(2), NONE),
    (k.SparseRandomProjection(2), NONE),
    (k.RandomFourierFeatures(4), NONE),
]


def make_data(n, d):
    rng = np.random.default_rng(0)
    return 3 + rng.standard_normal((n, d)) + rng.standard_normal((n, 1)), rng.standard_normal(n)


def read_saved_vectors(model, tmp_path):
    """Every row or column in the model's file that has a training row's length."""
    k.save(model, tmp_path / "m")
    matrices = [np.atleast_2d(x) for x in read_archive(tmp_path / "m")[1].values()]
    d = model.n_features_in_
    turned = (side for x in matrices for side in (x, x.T))
    return np.concatenate([np.empty((0, d)), *(x for x in turned if x.shape[1] == d)])


def find_disclosed_rows(vectors, X):
    """The rows of X that some vector is a multiple of: as given, centred or standardised."""
    centred = X - X.mean(axis=0)
    is_disclosed = np.zeros(len(X), dtype=bool)
    for rows in (X, centred, centred / X.std(axis=0), X - X[0]):
        lengths = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(vectors, axis=1))
        is_disclosed |= (np.abs(rows @ vectors.T) > (1 - 1e-6) * lengths).any(axis=1)
    return set(np.flatnonzero(is_disclosed))


def compute_spanned_fraction(vectors, X):
    """The share of the centred rows' sum of squares that lies in the span of the vectors."""
    centred = X - X.mean(axis=0)
    _, singular, directions = np.linalg.svd(vectors, full_matrices=False)
    inside = centred @ directions[singular > 1e-13 * singular[0]].T
    return np.sum(inside**2) / np.sum(centred**2)


def test_every_estimator_but_the_kernel_pcas_is_listed():
    listed = {type(model) for model, _ in MODELS} | {k.KernelPCA, k.NystromKernelPCA}
    assert listed == {type(model) for model, _ in CASES.values()}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("model", "kept"), MODELS, ids=str)
def test_a_file_holds_the_rows_that_the_manual_says(tmp_path, model, kept, shape):
    X, y = make_data(*SHAPES[shape])
    model = clone(model).fit(X, y)
    vectors = read_saved_vectors(model, tmp_path)
    if kept == NONE:
        assert not find_disclosed_rows(vectors, X)
        assert shape == "tall" or not len(vectors) or compute_spanned_fraction(vectors, X) < 0.95
    else:
        assert find_disclosed_rows(vectors, X) == set(
            range(len(X)) if kept == ALL else model.landmark_indices_
        )


@pytest.mark.parametrize("landmarks", ["auto", "uniform"])
def test_a_nystrom_file_holds_no_row_but_its_landmarks(tmp_path, landmarks):
    X, _ = make_data(*SHAPES["tall"])
    model = k.NystromKernelPCA(n_landmarks=8, landmarks=landmarks, random_state=0).fit(X)
    assert find_disclosed_rows(read_saved_vectors(model, tmp_path), X) == find_disclosed_rows(
        model.landmarks_, X
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_partial_fit_keeps_the_scatter_and_no_row(tmp_path, shape):
    X, _ = make_data(*SHAPES[shape])
    model = k.PCA(2)
    for seen in (10, len(X)):
        vectors = read_saved_vectors(model.partial_fit(X[10:] if seen > 10 else X[:10]), tmp_path)
        assert not find_disclosed_rows(vectors, X[:seen])
        assert compute_spanned_fraction(vectors, X[:seen]) == pytest.approx(1)


@pytest.mark.parametrize("n", [60, 100, 150])
def test_a_wide_ridge_does_not_keep_the_span_of_its_rows(tmp_path, n):
    X, y = make_data(n, 2000)
    assert compute_spanned_fraction(read_saved_vectors(k.Ridge().fit(X, y), tmp_path), X) < 0.8


@pytest.mark.parametrize("n", [150, 1000, 5000])
def test_a_default_nystrom_file_holds_centres_and_few_rows(tmp_path, n):
    X, _ = make_data(n, 4)
    model = k.NystromKernelPCA(random_state=0).fit(X)
    assert model.landmark_indices_ is None
    saved = cdist(X, read_saved_vectors(model, tmp_path)).min(axis=1) < 1e-9
    assert saved.mean() < 0.1


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (k.NystromKernelPCA(), make_data(40, 7)[0]),
        (k.NystromKernelPCA(), np.random.default_rng(0).standard_normal((1500, 100))),
        (k.NystromKernelPCA(), np.repeat(make_data(30, 50)[0], 4, axis=0)),
        (k.NystromKernelPCA(), sparse.random_array((40, 500), density=0.05, rng=0)),
        (k.NystromKernelPCA(n_landmarks=90), make_data(100, 7)[0]),
        (k.NystromKernelPCA(n_landmarks=60, landmarks="uniform"), make_data(100, 7)[0]),
    ],
    ids=["few rows", "noise", "repeated rows", "sparse", "clusters of one", "uniform"],
)
def test_a_nystrom_model_with_most_rows_is_saved_only_on_request(tmp_path, model, X):
    model = clone(model).set_params(random_state=0).fit(X)
    with pytest.raises(ValueError, match="include_rows=True"):
        k.save(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())
    k.save(model, tmp_path / "m", include_rows=True)
    loaded = k.load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.transform(X), model.transform(X))
    with pytest.raises(ValueError, match="include_rows=True"):
        k.save(loaded, tmp_path / "copy")


def test_the_command_saves_training_rows_only_on_request(tmp_path, capsys):
    np.save(tmp_path / "X.npy", make_data(40, 7)[0])
    arguments = ["embed", str(tmp_path / "X.npy"), "--save-model", str(tmp_path / "m.npz")]
    assert main(arguments) != 0
    assert "--include-rows" in capsys.readouterr().err
    assert not (tmp_path / "m.npz").exists()
    assert main([*arguments, "--include-rows"]) == 0
    assert k.load(tmp_path / "m.npz").n_landmarks_ == 40
