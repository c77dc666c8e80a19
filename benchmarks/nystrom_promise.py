"""How often `NystromKernelPCA` meets `max_error`: the table in docs/kernel-pca.md.

Each fit is on float32 data, and its true error is against exact kernel PCA in float64. The exit
status is 1 if under 99% are within `max_error`, or if one is twice over it without a warning.
"""

import sys
import warnings
from collections import defaultdict

import fashion_mnist
import numpy as np
from scipy.sparse.linalg import eigsh
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from karhunen import KernelPCA, NystromKernelPCA
from karhunen.bench import data

ROW_COUNT = 17_000  # Enough for a subsample fit to choose the count.
LARGE_ROW_COUNT = 200_000
FEWER_ROWS = 6000
REQUESTS = [(2, 1e-2), (10, 1e-2), (10, 2e-3), (18, 1e-2), (50, 2e-2)]  # k and max_error.


def generate_problems():
    """Each one's family, rows and kernel parameters."""
    rng, n = np.random.default_rng(0), ROW_COUNT
    images = fashion_mnist.load_images()[:n]
    small = images.reshape(n, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(n, -1)
    roll, clusters = data.make_swiss_roll(n), data.clustered(n)
    rings = make_circles(n, factor=0.35, noise=0.06, random_state=0)[0]

    def scale_gamma(X, factor):
        return {"gamma": factor * data.compute_rbf_gamma(X)}

    for X in (images, small, (small > 0.3 * small.max()).astype(float)):
        yield "Images", X, {}
    for X in (roll, rings, clusters):
        yield "Manifolds and clusters", X, {}
    tails = [rng.standard_t(2, (n, 5)), rng.standard_t(3, (n, 20)), rng.lognormal(0, 1.5, (n, 8))]
    for X in tails:
        yield "Heavy tails", X, {}
    yield "Heavy tails", tails[1][:FEWER_ROWS], {"kernel": "poly", "gamma": 0.01}
    yield "Heavy tails", tails[2][:FEWER_ROWS], {"kernel": "laplacian"}
    for d, members, distance in [(2, 20, 3), (2, 20, 5), (2, 20, 10), (2, 5, 100), (10, 60, 4)]:
        X = rng.standard_normal((n, d))
        X[:members] = distance + 0.1 * X[:members]
        yield "Rare groups", rng.permutation(X), {}
    X = clusters.copy()
    X[:150] = 0.3 * X[:150] + np.repeat(30 * np.eye(32)[:3], 50, axis=0)
    yield "Rare groups", X, scale_gamma(clusters, 4)
    for X, factor in [(roll, 30), (rings, 100), (small, 5), (clusters, 8)]:
        yield "Narrow γ", X, scale_gamma(X, factor)
    for X, factor in [(roll, 0.05), (small, 0.01), (clusters, 0.01)]:
        yield "Wide γ", X, scale_gamma(X, factor)
    kernels = [{"kernel": "matern", "nu": nu} for nu in (0.5, 1.5, 2.5)]
    kernels += [{"kernel": name} for name in ("laplacian", "poly", "cosine", "linear")]
    kernels += [{"kernel": name} for name in ("sigmoid", "chi2", "tanimoto")]
    for parameters in kernels:
        for X in (small, np.abs(clusters)):
            yield "The other kernels", X[:FEWER_ROWS], parameters


def generate_grouped_problems():
    """Each one's family, distinct points, the index of each row's point, and γ."""
    rng = np.random.default_rng(1)
    for n in (ROW_COUNT, LARGE_ROW_COUNT):
        for group_count, extra_count in [(400, 40), (400, 0), (150, 25)]:
            labels = rng.integers(group_count, size=n)
            labels[: extra_count * n // ROW_COUNT] = 0
            yield "Hundreds of groups", 3 * rng.standard_normal((group_count, 16)), labels, 1.0
        points = np.repeat(3 * rng.standard_normal((200, 16)), 20, axis=0)
        points += 0.1 * rng.standard_normal(points.shape)  # Diffuse groups.
        yield "Hundreds of groups", points, rng.integers(len(points), size=n), 1.0
        for level_count, extra_count in [(300, 30), (300, 0), (100, 30)]:
            labels = rng.integers(level_count, size=n)
            labels[:extra_count] = 0
            yield "One-hot rows", np.eye(level_count), labels, 0.5
        for spread in (0, 0.15):
            # 500 scattered outliers, then 60 points off the plane of all the others.
            points = rng.standard_normal((4560, 10)) * np.r_[1, 1, np.full(8, 0.05)]
            points[:500] = 10 * rng.standard_normal((500, 10))
            points[500:560] = 3.5 * np.eye(10)[2] + spread * rng.standard_normal((60, 10))
            rare = np.r_[:500, np.tile(np.r_[500:560], n // ROW_COUNT)]
            labels = np.r_[rare, rng.integers(560, len(points), size=n - len(rare))]
            yield "A rare group among outliers", points, labels, 0.33


def compute_grouped_eigenvalues(points, labels, gamma, k):
    """Those of exact kernel PCA on `points[labels]`, from the kernel among the points."""
    counts = np.bincount(labels, minlength=len(points))
    K, fractions = rbf_kernel(points, gamma=gamma), counts / len(labels)
    K -= fractions @ K
    K -= (K @ fractions)[:, None]
    K *= np.sqrt(np.outer(counts, counts))
    values = np.linalg.eigvalsh(K) if len(K) < 1000 else eigsh(K, k, return_eigenvectors=False)
    return np.sort(values)[::-1][:k]


def generate_cases():
    """Each one's family, float32 rows, kernel parameters and exact eigenvalues."""
    max_k, rng = max(k for k, _ in REQUESTS), np.random.default_rng(2)
    for family, points, labels, gamma in generate_grouped_problems():
        points = points.astype(np.float32)
        expected = compute_grouped_eigenvalues(points.astype(np.float64), labels, gamma, max_k)
        yield family, points[rng.permutation(labels)], {"gamma": gamma}, expected
    for family, X, parameters in generate_problems():
        X = X.astype(np.float32)
        exact = KernelPCA(max_k, tol=1e-6, **parameters).fit(X.astype(np.float64))
        if exact.gamma_ is not None:
            parameters = parameters | {"gamma": exact.gamma_}
        yield family, X, parameters, exact.eigenvalues_


def run_trials(X, parameters, eigenvalues, first_seed):
    """For each request: the true error over `max_error`, whether it warned, and if it was exact."""
    requests = REQUESTS if len(X) < LARGE_ROW_COUNT else REQUESTS[:-1]
    for seed, (k, max_error) in enumerate(requests, first_seed):
        model = NystromKernelPCA(k, max_error=max_error, random_state=seed, **parameters)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(X)
        truth = eigenvalues[:k]
        rounding = 10 * np.finfo(np.float32).eps * truth[0]
        gaps = np.maximum(np.abs(model.eigenvalues_ - truth) - rounding, 0)
        error = float(np.max(gaps / np.maximum(truth, rounding))) / max_error
        has_warned = any(warning.category is ConvergenceWarning for warning in caught)
        print(
            f"{X.shape} {parameters} k={k} max_error={max_error}: {model.n_landmarks_} landmarks, "
            f"{error:.2f} of max_error, estimate {model.eigenvalue_error_.max() / max_error:.2f}",
            file=sys.stderr,
        )
        yield error, has_warned, model.n_landmarks_ == len(X)


def main():
    families = defaultdict(list)
    for number, (family, *case) in enumerate(generate_cases()):
        families[family].extend(run_trials(*case, number * len(REQUESTS)))
    families["All"] = [trial for trials in families.values() for trial in trials]
    print("| Data | Cases | Within `max_error` | Worst, as a multiple | Solved exactly | Warned |")
    print("|---|---|---|---|---|---|")
    for family, trials in families.items():
        errors, warned, exact = map(np.array, zip(*trials, strict=True))
        print(
            f"| {family} | {len(trials)} | {np.sum(errors <= 1)} | {errors.max():.2f} "
            f"| {exact.sum()} | {warned.sum()} |"
        )
    return int(np.mean(errors <= 1) < 0.99 or np.any((errors > 2) & ~warned))


if __name__ == "__main__":
    sys.exit(main())
