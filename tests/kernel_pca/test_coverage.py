"""Leading components that a sample of the rows would miss, and signs across seeds."""

import numpy as np
import pytest
import reference as ref
from sklearn.datasets import load_digits

from karhunen import KernelPCA, NystromKernelPCA
from karhunen._backend import HOST
from karhunen.kernel_pca._error_estimate import _hash_to_uniform


def compute_grouped_eigenvalues(points, labels, k, gamma):
    """Those of exact kernel PCA on `points[labels]`, from the kernel among the points."""
    counts = np.bincount(labels, minlength=len(points))
    K, fractions = ref.compute_kernel("rbf", points, points, gamma), counts / counts.sum()
    K = K - fractions @ K
    K -= (K @ fractions)[:, None]
    return np.linalg.eigvalsh(K * np.sqrt(np.outer(counts, counts)))[::-1][:k]


@pytest.mark.parametrize("seed", range(2))
def test_the_largest_of_hundreds_of_isolated_groups_is_found(backend, rng, seed):
    points, labels = 3 * rng.standard_normal((400, 16)), rng.integers(400, size=17_000)
    labels[:40] = 0
    model = NystromKernelPCA(2, gamma=1.0, random_state=seed)
    model.fit(backend.to_device(points[labels], np.float32))
    expected = compute_grouped_eigenvalues(points, labels, 2, 1.0)
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), expected, rtol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_largest_level_of_a_one_hot_column_is_found(rng, seed):
    points, labels = np.eye(300, dtype=np.float32), rng.integers(300, size=17_000)
    labels[:30] = 0
    model = NystromKernelPCA(2, random_state=seed).fit(points[labels])
    expected = compute_grouped_eigenvalues(points, labels, 2, model.gamma_)
    np.testing.assert_allclose(model.eigenvalues_, expected, rtol=0.01)


@pytest.mark.parametrize("spread", [0.0, 0.15], ids=["tight", "diffuse"])
def test_outliers_do_not_hide_a_rare_group(rng, spread):
    X = rng.standard_normal((8000, 10)) * np.r_[1, 1, np.full(8, 0.05)]
    X[:400] = 10 * rng.standard_normal((400, 10))
    X[400:440] = 3.5 * np.eye(10)[2] + spread * rng.standard_normal((40, 10))
    X = rng.permutation(X).astype(np.float32)
    expected = KernelPCA(20).fit(X).eigenvalues_
    for seed in range(4):
        model = NystromKernelPCA(20, random_state=seed).fit(X)
        np.testing.assert_allclose(model.eigenvalues_, expected, rtol=0.01)


def test_a_fixed_count_reports_the_component_that_it_misses(rng):
    points, labels = 3 * rng.standard_normal((100, 16)), rng.integers(100, size=4000)
    labels[:60] = 0
    model = NystromKernelPCA(2, gamma=1.0, landmarks=points[1:40]).fit(points[labels])
    errors = 1 - model.eigenvalues_ / compute_grouped_eigenvalues(points, labels, 2, 1.0)
    assert model.eigenvalue_error_[0] == pytest.approx(errors[0], abs=0.03)
    assert errors[0] > 0.3


@pytest.mark.parametrize("period", [1, 24, 144, 987])
def test_periodic_rows_are_sampled_independently(period):
    """Forty rows, each sampled with probability 9/40, have under two in 0.05% of the samples."""
    indices = period * np.arange(40)
    seeds = np.random.default_rng(0).random(2000)
    counts = np.array([np.sum(_hash_to_uniform(HOST, indices, seed) < 9 / 40) for seed in seeds])
    assert counts.mean() == pytest.approx(9, abs=0.2)
    assert np.sum(counts < 2) <= 5


def make_grid():
    return np.stack(np.meshgrid(np.arange(30.0), np.arange(51.0)), axis=-1).reshape(-1, 2)


@pytest.mark.parametrize(
    "X",
    [load_digits().data, np.random.default_rng(0).normal(0, [3, 2, 1.3], (5000, 3)), make_grid()],
    ids=["digits", "gaussian", "symmetric grid"],
)
def test_signs_do_not_depend_on_the_seed(X):
    first, *others = (NystromKernelPCA(4, random_state=seed).fit_transform(X) for seed in range(8))
    for scores in others:
        assert (np.sum(first * scores, axis=0) > 0.9 * np.sum(first * first, axis=0)).all()


def test_skewed_scores_have_a_positive_third_moment(backend):
    X = backend.to_device(load_digits().data)
    for n_landmarks in ("auto", 60):
        model = NystromKernelPCA(4, n_landmarks=n_landmarks, random_state=0)
        for scores in (model.fit_transform(X), model.transform(X)):
            assert (np.sum(backend.to_numpy(scores) ** 3, axis=0) > 0).all()
