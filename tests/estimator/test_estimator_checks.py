import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import karhunen as k


@pytest.mark.filterwarnings("ignore::karhunen.HeywoodWarning")
@parametrize_with_checks(
    [
        k.KernelPCA(),
        k.NystromKernelPCA(),
        k.NystromKernelPCA(n_landmarks=8, landmarks="rpcholesky"),
        k.ProbabilisticPCA(),
        k.FactorAnalysis(),
        k.PCR(),
        k.PCR(cv=2),
        k.Ridge(),
        k.PLSRegression(),
        k.PCA(),
        k.PCA(2, whiten=True, svd_solver="randomized"),
        k.ClassicalMDS(),
        k.ClassicalMDS(metric="cityblock", n_landmarks=8),
        k.Isomap(disconnected="bridge"),
        k.TSNE(perplexity=2, max_iter=30),
        k.GaussianRandomProjection(2),
        k.SparseRandomProjection(2),
        k.RandomFourierFeatures(9),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)
