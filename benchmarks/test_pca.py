import fashion_mnist
import numpy as np
import pytest
import reference as ref
import scipy.sparse
import sklearn.decomposition
from sklearn.datasets import load_iris
from speed_targets import assert_lower_bound, mark_known_miss

from karhunen import PCA, sample_spiked, select_rank
from karhunen.bench import WORKLOADS, data


@pytest.mark.parametrize(
    ("n", "d", "k", "target"),
    [
        (500_000, 256, 20, 1),
        pytest.param(
            20_000, 4000, 50, 3, marks=mark_known_miss("1.8x to 1.9x: cause not established")
        ),
        (500, 100_000, 20, 2),
    ],
)
def test_pca(timer, n, d, k, target):
    X = data.make_decaying(n, d)
    (model, _), ratio = timer.run_spec(WORKLOADS["PCA"].make_spec(X, k=k), 7, 5)
    centred = X - X.mean(0, dtype=np.float64)
    exact = ref.compute_leading_eigenpairs(
        centred.T @ centred if n > d else centred @ centred.T, k
    )[0] / (n - 1)
    ref.assert_eigenvalues(model.explained_variance_, exact, np.float32)
    assert_lower_bound(ratio, target)


def format_variance_error(actual, exact):
    return f"{np.abs(np.asarray(actual) / exact - 1).max():.0e}"


@mark_known_miss("0.93x to 1.2x, depending on the machine's load")
def test_pca_of_fashion_mnist(timer):
    X, model, peer = fashion_mnist.load_images(), PCA(50), sklearn.decomposition.PCA(50)
    timer.measure_karhunen(lambda: model.fit_transform(X), 9)
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit_transform(X), 9)
    exact = ref.compute_leading_eigenpairs(np.cov(X.T), 50)[0]
    errors = [format_variance_error(fit.explained_variance_, exact) for fit in (model, peer)]
    timer.add_note(f"error {errors[0]}, and the peer's {errors[1]}")
    ref.assert_eigenvalues(model.explained_variance_, exact, np.float32)
    assert_lower_bound(ratio, 1)


def make_log_counts(n, d):
    """Cells of 30 types, at unequal depths, with 7.5% of their counts above 0."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-3.43, 1.2, d) * rng.lognormal(0, 0.8, (30, d))
    parts = []
    for _ in range(n // 5000):
        depths = rng.lognormal(0, 0.4, (5000, 1))
        counts = rng.poisson(depths * rates[rng.integers(30, size=5000)])
        parts.append(scipy.sparse.csr_matrix(np.log1p(counts / depths, dtype=np.float32)))
    return scipy.sparse.vstack(parts, format="csr")


@mark_known_miss("1.1x to 2.3x, depending on the machine's load")
def test_pca_of_sparse_log_counts(timer):
    import scanpy

    X, model = make_log_counts(60_000, 2500), PCA(50, random_state=0)
    timer.measure_karhunen(lambda: model.fit_transform(X), 3)
    exact = ref.compute_leading_eigenpairs(np.cov(X.toarray().T), 50)[0]
    timer.add_note(
        f"{X.nnz / 1.5e8:.1%} full, error {format_variance_error(model.explained_variance_, exact)}"
    )
    ref.assert_eigenvalues(model.explained_variance_, exact, np.float32)
    peer = sklearn.decomposition.PCA(50, svd_solver="arpack", random_state=0)
    arpack_ratio = timer.measure_peer("scikit-learn's ARPACK", lambda: peer.fit_transform(X))
    timer.add_note(f"error {format_variance_error(peer.explained_variance_, exact)}")
    cells = scanpy.AnnData(X)
    scanpy_ratio = timer.measure_peer("scanpy", lambda: scanpy.pp.pca(cells, 50))
    timer.add_note(f"error {format_variance_error(cells.uns['pca']['variance'], exact)}")
    assert_lower_bound(min(arpack_ratio, scanpy_ratio), 1.5)


def test_a_thousand_fits_of_iris(timer):
    X = load_iris().data

    def make_fit_loop(estimator):
        return lambda: [estimator(2).fit_transform(X) for _ in range(1000)]

    timer.measure_karhunen(make_fit_loop(PCA))
    assert (
        timer.measure_peer("scikit-learn", make_fit_loop(sklearn.decomposition.PCA), 5) >= 1 / 1.5
    )


@pytest.mark.parametrize(
    ("n", "d", "target"), [(300, 100, 3), (40, 6, 1), (20_000, 30, 1), (100, 3000, 1)]
)
def test_parallel_analysis(timer, n, d, target):
    X, rng = sample_spiked(n, d, 50, random_state=0).X, np.random.default_rng(0)

    def fit_permutations():
        return [sklearn.decomposition.PCA().fit(rng.permuted(X, axis=0)) for _ in range(99)]

    assert timer.measure_karhunen(lambda: select_rank(X, "parallel")).rank == 1
    assert timer.measure_peer("scikit-learn loop", fit_permutations) >= target


def test_sign_flips_take_at_most_twice_as_long_as_parallel_analysis(timer):
    X = sample_spiked(300, 100, 50, random_state=0).X
    assert timer.measure_karhunen(lambda: select_rank(X)).rank == 1
    assert timer.measure_peer("parallel analysis", lambda: select_rank(X, "parallel"), 5) >= 1 / 2


def test_sign_flips_on_fashion_mnist(timer):
    X = fashion_mnist.load_images()
    rank = timer.measure_karhunen(lambda: select_rank(X), rounds=1, warm_up=False).rank
    assert abs(rank - 68) <= 68 / 3  # Standardised parallel analysis gives 68.
    assert timer.seconds < 60


def test_sign_flips_on_a_large_sparse_matrix(timer):
    """20,000 × 8000 with 1.2% stored. Four groups of rows have frequent columns of their own."""
    rng = np.random.default_rng(0)

    def draw_sparse(shape, density):
        return scipy.sparse.random_array(shape, density=density, format="csr", rng=rng)

    groups = [draw_sparse((4000, 400), 0.05) for _ in range(4)]
    signal = scipy.sparse.block_diag([*groups, draw_sparse((4000, 6400), 0)], format="csr")
    X = draw_sparse((20_000, 8000), 0.01) + signal
    assert timer.measure_karhunen(lambda: select_rank(X), rounds=1, warm_up=False).rank == 4
    assert timer.seconds < 60
