"""The Matérn, chi-squared and Tanimoto kernels, and the checks on a kernel function."""

import numpy as np
import pytest
import reference as ref
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

from karhunen import KernelPCA, NystromKernelPCA

KERNELS = [("matern", 0.5), ("matern", 1.5), ("matern", 2.5), ("chi2", 1.5), ("tanimoto", 1.5)]


def draw_counts(rng, n):
    """Mostly zeros, and no empty row."""
    return np.c_[rng.poisson(0.08, (n, 60)), np.ones(n)]


@pytest.mark.parametrize(("name", "nu"), KERNELS)
def test_against_dense_algebra(backend, dtype, rng, name, nu):
    X, new = np.split(np.abs(ref.draw_clusters(rng, 330, 6)).astype(dtype), [300])
    model = KernelPCA(4, kernel=name, nu=nu, gamma=0.2).fit(backend.to_device(X))
    values, exact = ref.solve_kernel_pca(
        *(ref.compute_kernel(name, A, X, 0.2, nu=nu) for A in (X, new))
    )
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_, dtype), values, dtype)
    ref.assert_columns(
        backend.to_numpy(model.transform(backend.to_device(new)), dtype), exact, values, dtype
    )


@pytest.mark.parametrize(("name", "nu"), KERNELS)
def test_sparse_rows(rng, name, nu):
    X = draw_counts(rng, 200)
    model = KernelPCA(4, kernel=name, nu=nu, gamma=0.2).fit(sparse.csr_array(X))
    values, _ = ref.solve_kernel_pca(ref.compute_kernel(name, X, X, 0.2, nu=nu))
    ref.assert_eigenvalues(model.eigenvalues_, values, np.float64)


def test_empty_rows_are_alike_for_tanimoto(rng):
    X = np.r_[np.minimum(draw_counts(rng, 50), 1), np.zeros((3, 61))]
    K = 1 - ref.cdist(X, X, "jaccard")
    model = KernelPCA(4, kernel="tanimoto").fit(X)
    ref.assert_eigenvalues(model.eigenvalues_, ref.solve_kernel_pca(K)[0], np.float64)


@pytest.mark.parametrize("estimator", [KernelPCA, NystromKernelPCA])
def test_chi_squared_refuses_negative_data(backend, rng, estimator):
    X = rng.random((50, 3))
    model = estimator(kernel="chi2").fit(backend.to_device(X))
    for call in (model.fit, model.transform, model.reconstruction_error):
        with pytest.raises(ValueError, match=r"X holds -0\.\d+, and kernel='chi2'"):
            call(backend.to_device(X - 0.5))
    assert np.isfinite(backend.to_numpy(model.transform(backend.to_device(X)))).all()


@pytest.mark.parametrize("arguments", [{}, {"n_landmarks": 20}], ids=str)
@pytest.mark.parametrize("n", [300, 4000])
def test_one_nan_from_a_kernel_function_is_an_error(rng, n, arguments):
    def compute_tanimoto(a, b):
        with np.errstate(invalid="ignore"):
            return ref.compute_kernel("tanimoto", a, b)

    X = draw_counts(rng, n)
    X[17] = 0
    with pytest.raises(ValueError, match=r"[Tt]he kernel.*(NaN|finite)"):
        NystromKernelPCA(kernel=compute_tanimoto, random_state=0, **arguments).fit(X)


@pytest.mark.parametrize("estimator", [KernelPCA, NystromKernelPCA])
def test_a_parameter_that_a_kernel_function_would_ignore_is_an_error(rng, estimator):
    with pytest.raises(ValueError, match=r"gamma.*kernel_params"):
        estimator(kernel=rbf_kernel, gamma=0.1).fit(rng.random((30, 2)))
