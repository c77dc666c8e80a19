"""Nyström kernel PCA against scikit-learn at equal eigenvalue error, and denoising."""

import fashion_mnist
import numpy as np
import pytest
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from speed_targets import assert_lower_bound, mark_known_miss

from karhunen import KernelPCA, NystromKernelPCA
from karhunen.bench import data

K = 10
PROBLEMS = {
    "fashion-mnist": (fashion_mnist.load_images, 2e-3),
    "clustered": (lambda: data.clustered(1_000_000), 1e-3),
    "swiss-roll": (lambda: data.make_swiss_roll(1_000_000).astype(np.float32), 1e-3),
}


def compute_reference_eigenvalues(X, gamma):
    """Exact where that can be computed. Otherwise a far closer fit, plus its estimated error."""
    if len(X) <= 100_000:
        return KernelPCA(K, gamma=gamma, tol=1e-5).fit(X).eigenvalues_
    close = NystromKernelPCA(K, gamma=gamma, n_landmarks=4000, tol=1e-6, random_state=99).fit(X)
    assert close.eigenvalue_error_.max() < 2e-4
    return close.eigenvalues_ * (1 + close.eigenvalue_error_)


@pytest.fixture(scope="module")
def problem(request):
    make, max_error = PROBLEMS[request.param]
    X = make()
    gamma = data.compute_rbf_gamma(X)
    return X, gamma, max_error, compute_reference_eigenvalues(X, gamma)


def measure_nystrom(timer, problem):
    """Each round has another seed, since the seed decides how long the search is."""
    X, gamma, max_error, exact = problem
    models = []

    def fit_transform():
        models.append(
            NystromKernelPCA(K, gamma=gamma, max_error=max_error, random_state=len(models))
        )
        models[-1].fit_transform(X)

    timer.measure_karhunen(fit_transform, rounds=9)
    worst = max(np.abs(model.eigenvalues_ / exact - 1).max() for model in models)
    timer.add_note(f"landmarks {[model.n_landmarks_ for model in models]}, worst error {worst:.1e}")
    assert worst <= max_error


def fit_uniform_baseline(X, gamma, points, count):
    pca = PCA(K, svd_solver="covariance_eigh")
    pca.fit_transform(
        Nystroem(gamma=gamma, n_components=count, random_state=0).fit(points).transform(X)
    )
    return pca.explained_variance_ * (len(X) - 1)


def fit_kmeans_baseline(X, gamma, count):
    """The fastest of the k-means settings tried that reached each target."""
    sample = X[np.random.default_rng(0).choice(len(X), 60 * count, replace=False)]
    k_means = MiniBatchKMeans(
        count,
        init="random",
        batch_size=4096,
        max_iter=3,
        n_init=1,
        compute_labels=False,
        random_state=0,
    )
    return fit_uniform_baseline(X, gamma, k_means.fit(sample).cluster_centers_, count)


@pytest.mark.parametrize(
    ("problem", "target"),
    [
        pytest.param(
            "fashion-mnist", 1.5, marks=mark_known_miss("1.1x: the baseline is given its count")
        ),
        ("clustered", 3),
        pytest.param(
            "swiss-roll", 3, marks=mark_known_miss("0.86x: the baseline is given its count")
        ),
    ],
    indirect=["problem"],
    scope="module",
)
def test_against_kmeans_baseline(timer, problem, target):
    """The baseline is given the least count that suffices."""
    X, gamma, max_error, exact = problem
    measure_nystrom(timer, problem)
    count = next(
        count
        for count in (64, 80, 96, 128, 192, *range(256, 1000, 64))
        if np.abs(fit_kmeans_baseline(X, gamma, count) / exact - 1).max() <= max_error
    )
    ratio = timer.measure_peer(f"{count} centres", lambda: fit_kmeans_baseline(X, gamma, count))
    assert_lower_bound(ratio, target)


@pytest.mark.parametrize(
    ("problem", "count", "fraction"),
    [
        ("fashion-mnist", 3500, 1),
        pytest.param("clustered", 1000, 4, marks=mark_known_miss("15x: few random rows suffice")),
    ],
    indirect=["problem"],
    scope="module",
)
def test_against_uniform_baseline(timer, problem, count, fraction):
    """Where the peer's n × m matrices outgrow memory, its time on a part of the rows is scaled."""
    X, gamma, max_error, exact = problem
    measure_nystrom(timer, problem)
    same = NystromKernelPCA(K, gamma=gamma, n_landmarks=count, landmarks="uniform", random_state=0)
    uniform_error = np.abs(same.fit(X).eigenvalues_ / exact - 1).max()
    timer.add_note(f"{count} random rows reach {uniform_error:.1e}")
    assert uniform_error >= 0.9 * max_error  # The peer is not given more landmarks than it needs.
    part = X[: len(X) // fraction]
    ratio = timer.measure_peer(
        "Nystroem + PCA", lambda: fit_uniform_baseline(part, gamma, part, count), 1, fraction
    )
    assert_lower_bound(ratio, 25)


@pytest.mark.parametrize(("noise", "target"), [(0.25, 0.013), (0.5, 0.020)])
def test_denoising(timer, noise, target):
    images = fashion_mnist.load_images()
    train, clean = images[:20_000], images[-1000:]
    noisy = clean + noise * np.random.default_rng(0).standard_normal(clean.shape, np.float32)

    def compute_error(model):
        return np.mean((model.inverse_transform(model.transform(noisy)) - clean) ** 2)

    model = NystromKernelPCA(128, n_landmarks=1000, random_state=0).fit(train)
    actual = timer.measure_karhunen(lambda: compute_error(model), rounds=3)
    linear = min(
        compute_error(PCA(k, random_state=0).fit(train)) for k in (16, 32, 48, 64, 96, 128)
    )
    timer.add_note(f"mean squared error {actual:.4f}, and {linear:.4f} for the best linear PCA")
    assert actual <= target
