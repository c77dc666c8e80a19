"""Every estimator, with small data on which its work is mostly passes over the rows."""

from typing import NamedTuple

import numpy as np
from sklearn.base import clone

import karhunen as k


class Workload(NamedTuple):
    """`budget` is small enough that a thousand rows span several blocks."""

    model: object
    budget: int = 2**19
    is_pairwise: bool = False
    has_missing: bool = False

    def make_data(self, n, d):
        """Three strong factors in unequal noise, and a response. All sizes share one law."""
        rng = np.random.default_rng(0)
        loadings = rng.standard_normal((3, d)) * [[3.0], [2.0], [1.0]]
        noise = rng.uniform(0.3, 0.6, d)
        factors = rng.standard_normal((n, 3))
        X = factors @ loadings + noise * rng.standard_normal((n, d))
        if self.has_missing:
            X[rng.random(X.shape) < 0.05] = np.nan
        y = factors.sum(axis=1) + rng.standard_normal(n)
        return X.astype(np.float32), y.astype(np.float32)

    def fit(self, X, y):
        return clone(self.model).fit(X, y)

    def fit_transform(self, X, y):
        return clone(self.model).fit_transform(X, y)


WORKLOADS = {
    "pca": Workload(k.PCA(3)),
    "pca-full": Workload(k.PCA(3, svd_solver="full")),
    "pca-randomized": Workload(k.PCA(3, svd_solver="randomized")),
    "pca-standardized": Workload(k.PCA(3, standardize=True)),
    "ppca": Workload(k.ProbabilisticPCA(3)),
    "ppca-missing": Workload(k.ProbabilisticPCA(3, tol=1e-4), has_missing=True),
    "factor-analysis": Workload(k.FactorAnalysis(3)),
    "pcr": Workload(k.PCR(3)),
    "ridge": Workload(k.Ridge()),
    "ridge-leave-one-out": Workload(k.Ridge(alphas=[0.1, 1.0, 10.0])),
    "pls": Workload(k.PLSRegression(3)),
    "pls-folds": Workload(k.PLSRegression(3, cv=2)),
    "nystrom": Workload(k.NystromKernelPCA(3, n_landmarks=128, random_state=0), 2**21),
    "nystrom-laplacian": Workload(
        k.NystromKernelPCA(3, n_landmarks=128, kernel="laplacian", random_state=0), 2**21
    ),
    "fourier": Workload(k.RandomFourierFeatures(128, random_state=0), 2**21),
    "gaussian-projection": Workload(k.GaussianRandomProjection(4, random_state=0)),
    "sparse-projection": Workload(k.SparseRandomProjection(4, random_state=0)),
    "mds-landmarks": Workload(k.ClassicalMDS(3, n_landmarks=32)),
    "mds-cityblock": Workload(k.ClassicalMDS(3, metric="cityblock"), 2**22, is_pairwise=True),
    "kernel-pca": Workload(k.KernelPCA(3), 2**22, is_pairwise=True),
    "isomap": Workload(k.Isomap(n_neighbors=10, n_landmarks=32), 2**22, is_pairwise=True),
    "tsne": Workload(k.TSNE(perplexity=5, max_iter=3), 2**22, is_pairwise=True),
}
