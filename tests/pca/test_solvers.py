"""Every solver against a float64 SVD, on easy inputs and on those that break other libraries."""

import tracemalloc

import numpy as np
import pytest
import reference as ref
import scipy.sparse

from karhunen import PCA, config_context, stream
from karhunen._backend import HOST
from karhunen.linalg._pca_solvers import choose_solver

SOLVERS = ["full", "covariance_eigh", "gram", "randomized"]


def solve_reference_pca(X, standardize=False):
    X = np.asarray(X, np.float64) - X[0]
    X = (X - X.mean(0)) / (X.std(0, ddof=1) if standardize else 1)
    U, S, Vh = np.linalg.svd(X, full_matrices=False)
    return S**2 / (len(X) - 1), U * S, Vh


def assert_matches_reference(backend, model, X, data=None):
    dtype, data = X.dtype.type, backend.to_device(X) if data is None else data
    scores = backend.to_numpy(model.fit_transform(data), dtype)
    variances, exact, axes = solve_reference_pca(X, model.standardize)
    k, d = model.n_components_, X.shape[1]
    np.testing.assert_allclose(
        backend.to_numpy(model.explained_variance_, dtype), variances[:k], rtol=ref.TOL[dtype]
    )
    shares = backend.to_numpy(model.explained_variance_ratio_, dtype)
    np.testing.assert_allclose(shares, variances[:k] / variances.sum(), rtol=ref.TOL[dtype])
    ref.assert_columns(backend.to_numpy(model.components_, dtype).T, axes.T, variances, dtype)
    ref.assert_columns(scores, exact, variances, dtype)
    ref.assert_rounding(backend.to_numpy(model.transform(data)), scores, dtype)
    noise = variances[k:].sum() / max(d - k, 1)
    assert model.noise_variance_ == pytest.approx(
        noise, rel=ref.TOL[dtype], abs=ref.TOL[dtype] * variances.sum() / d / 10
    )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("offset", [0, 50])
@pytest.mark.parametrize("shape", [(400, 130), (130, 400)])
@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_agree(backend, dtype, rng, solver, shape, offset, standardize):
    X = (30 * ref.draw_with_singular_values(rng, *shape, 0.8 ** np.arange(130)) + offset).astype(
        dtype
    )
    model = PCA(5, svd_solver=solver, standardize=standardize)
    assert_matches_reference(backend, model, X)
    assert model.svd_solver_ == solver


@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "randomized"])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1.7e9)])
def test_large_offset_with_sorted_rows(backend, rng, solver, dtype, offset):
    X = rng.standard_normal((1000, 3)) * [3, 2, 1]
    X = (X[np.argsort(X[:, 0])] + offset).astype(dtype)
    model = PCA(3, svd_solver=solver)
    with config_context(memory_budget=1e5):
        assert_matches_reference(backend, model, X)
    np.testing.assert_allclose(backend.to_numpy(model.explained_variance_), [9, 4, 1], rtol=0.1)


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
def test_long_float32_sums(backend, solver):
    model = PCA(svd_solver=solver).fit(
        backend.to_device(np.tile([180, 220, 241], (100_000, 1)), np.float32)
    )
    np.testing.assert_array_equal(backend.to_numpy(model.mean_), [180, 220, 241])
    np.testing.assert_array_equal(backend.to_numpy(model.explained_variance_), 0)
    np.testing.assert_array_equal(backend.to_numpy(model.explained_variance_ratio_), 0)


@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "randomized"])
@pytest.mark.parametrize(("dtype", "digits"), [(np.float32, 5), (np.float64, 10)])
def test_ill_conditioned_whitening(backend, rng, solver, dtype, digits):
    values = np.logspace(0, -digits, 10)
    X = ref.draw_with_singular_values(rng, 3000, 10, values)
    model = PCA(whiten=True, svd_solver=solver)
    scores = backend.to_numpy(model.fit_transform(backend.to_device(X, dtype)))
    np.testing.assert_allclose(scores.var(0, ddof=1), 1, rtol=2e-3 if dtype == np.float32 else 1e-5)
    # An axis is good to 10·eps, which lets that share of a larger score into a smaller one. Each
    # score also has rounding of 10·eps of the largest, which averages out over the rows.
    larger, smaller = np.maximum.outer(values, values), np.minimum.outer(values, values)
    leak = 10 * np.finfo(dtype).eps * (larger + values[0] / np.sqrt(len(X))) / smaller
    np.testing.assert_array_less(np.abs(np.corrcoef(scores.T) - np.eye(10)), ref.TOL[dtype] + leak)


def test_the_fit_leaves_squaring_only_when_it_must(backend, rng):
    X = backend.to_device(ref.draw_with_singular_values(rng, 3000, 10, np.logspace(0, -9, 10)))
    assert [PCA(k).fit(X).svd_solver_ for k in (3, 9)] == ["covariance_eigh", "full"]


def test_features_in_very_different_units(backend, rng):
    X = (rng.standard_normal((9000, 3)) * [1e4, 1, 1e-4]).astype(np.float32)
    assert_matches_reference(backend, PCA(), X)


@pytest.mark.parametrize("solver", SOLVERS)
def test_components_beyond_the_rank_whiten_to_zero(backend, dtype, rng, solver):
    X = rng.standard_normal((400, 3)) @ rng.standard_normal((3, 80))
    X[:, 5] = 7
    scores = backend.to_numpy(
        PCA(6, whiten=True, svd_solver=solver).fit_transform(backend.to_device(X, dtype))
    )
    np.testing.assert_allclose(scores.std(0, ddof=1), [1, 1, 1, 0, 0, 0], atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("is_tall", [False, True])
def test_duplicate_rows_or_columns_add_no_variance(backend, rng, solver, is_tall):
    """From order 26, LAPACK's SVD returns up to 32·eps·s₁ for a zero singular value."""
    X = rng.standard_normal((40, 100))
    X[-3:] = X[:3]
    X = X.T if is_tall else X
    rank = np.linalg.matrix_rank(X - X.mean(0))
    model = PCA(39, whiten=True, svd_solver=solver, random_state=0).fit(backend.to_device(X))
    assert np.count_nonzero(backend.to_numpy(model.singular_values_)) == rank
    scores = backend.to_numpy(
        model.transform(backend.to_device(rng.standard_normal((5, X.shape[1]))))
    )
    np.testing.assert_array_equal(scores[:, rank:], 0)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.float32, 1e-22), (np.float32, 1e18), (np.float64, 1e200)]
)
def test_extreme_units(backend, rng, solver, dtype, unit, standardize):
    X = ref.draw_clusters(rng, 400, 60) + 1
    plain, scaled = (PCA(3, svd_solver=solver, whiten=True, standardize=standardize) for _ in "ab")
    data, expected = backend.to_device(X * unit, dtype), plain.fit_transform(X)
    ref.assert_rounding(backend.to_numpy(scaled.fit_transform(data)), expected, dtype)
    ratios = backend.to_numpy(scaled.explained_variance_ratio_)
    np.testing.assert_allclose(ratios, plain.explained_variance_ratio_, rtol=1e-4)
    np.testing.assert_allclose(
        backend.to_numpy(scaled.mahalanobis(data)), plain.mahalanobis(X), rtol=1e-3
    )


@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_flat_spectrum(backend, dtype, rng, solver):
    X, model = rng.standard_normal((600, 150)).astype(dtype), PCA(5, svd_solver=solver)
    assert_matches_reference(backend, model, X)
    assert (
        np.abs((backend.to_numpy(model.components_) * solve_reference_pca(X)[2][:5]).sum(1)).min()
        > 0.9999
    )


@pytest.mark.parametrize("shape", [(2500, 1500), (1500, 2500)])
@pytest.mark.parametrize("offset", [0, 5])
def test_iterating_on_a_large_matrix(backend, rng, shape, offset):
    X = (ref.draw_with_singular_values(rng, *shape, 90 / np.arange(1, 200)) + offset).astype(
        np.float32
    )
    model = PCA(6)
    with config_context(memory_budget=6e7):
        scores = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    centred = X - X.mean(0, dtype=np.float64)
    values, vectors = ref.compute_leading_eigenpairs(centred @ centred.T, 8)
    assert model.svd_solver_ == "randomized"
    ref.assert_eigenvalues(backend.to_numpy(model.singular_values_) ** 2, values, np.float32)
    ref.assert_columns(scores, vectors * values**0.5, values, np.float32)


@pytest.mark.parametrize("k", [3, None])
def test_wide_data(backend, rng, k):
    X = rng.standard_normal((103, 207_400), np.float32)
    centred = X - X.mean(0, dtype=np.float64)
    exact = np.linalg.eigvalsh(centred @ centred.T)[::-1] / 102
    variances = backend.to_numpy(PCA(k).fit(backend.to_device(X)).explained_variance_)
    ref.assert_eigenvalues(variances, exact, np.float32)
    assert len(variances) == (k or 103)


def test_noise_level_of_wide_data(backend, dtype, rng):
    model = PCA(2).fit(backend.to_device(rng.standard_normal((20, 200)), dtype))
    assert model.noise_variance_ == pytest.approx(0.85, abs=0.05)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(300, 90), (90, 300)])
def test_a_faint_noise_level_is_not_lost_in_the_total(backend, rng, solver, shape):
    X = rng.standard_normal((shape[0], 2)) @ rng.standard_normal((2, shape[1]))
    X = (X + 1e-4 * rng.standard_normal(shape)).astype(np.float32)
    actual = PCA(2, svd_solver=solver).fit(backend.to_device(X)).noise_variance_
    assert actual == pytest.approx(solve_reference_pca(X)[0][2:].sum() / (shape[1] - 2), rel=1e-3)


@pytest.mark.parametrize("constant", [1.7e12, 1.7e18])
def test_a_huge_constant_column_carries_nothing(backend, dtype, rng, constant):
    X = (rng.standard_normal((3000, 10)) * np.arange(10) + constant * np.eye(10)[0]).astype(dtype)
    assert_matches_reference(backend, PCA(2), X)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
@pytest.mark.parametrize("shape", [(400, 130), (130, 400)])
def test_a_fraction_of_the_variance(backend, dtype, rng, solver, shape):
    X = ref.draw_with_singular_values(rng, *shape, 0.9 ** np.arange(130)).astype(dtype)
    model, variances = PCA(0.9, svd_solver=solver), solve_reference_pca(X)[0]
    assert_matches_reference(backend, model, X)
    assert model.n_components_ == (variances.cumsum() < 0.9 * variances.sum()).sum() + 1


def test_a_few_long_rows_among_sparse_float32_ones(rng):
    """The rows are the levels of 4 factors, and a common level has ones in most columns."""
    shares = np.arange(1.0, 301) ** -3
    rows = rng.choice(300, (4, 20_000), p=shares / shares.sum()) + 300 * np.arange(4)[:, None]
    columns = np.tile(np.arange(20_000), 4)
    X = scipy.sparse.csr_array((np.ones(rows.size, np.float32), (rows.ravel(), columns)))
    centring = np.eye(X.shape[0]) - 1 / X.shape[0]
    expected = ref.compute_leading_eigenpairs(centring @ (X @ X.T).toarray() @ centring, 4)[0]
    model = PCA(4)
    scores = model.fit_transform(X).astype(float)
    ref.assert_eigenvalues(model.singular_values_**2, expected, np.float32)
    ref.assert_eigenvalues((scores**2).sum(0), expected, np.float32)
    np.testing.assert_allclose((scores[:, 0] ** 2).sum(), expected[0], rtol=1e-5)


def test_sparse_data_with_a_huge_offset(rng):
    X = rng.standard_normal((50, 600)) + 1.7e12 * np.eye(600)[0]
    assert_matches_reference(HostFixture, PCA(3), X, scipy.sparse.csr_array(X))


class HostFixture:
    to_device = staticmethod(np.asarray)

    @staticmethod
    def to_numpy(x, dtype=None):
        assert dtype is None or x.dtype == dtype
        return x.astype(np.float64)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(900, 300), (300, 900), (60, 8)])
@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_sparse_equals_dense(dtype, solver, shape, standardize):
    X = (
        scipy.sparse.random_array(shape, density=0.2, rng=0).toarray()
        / np.arange(1, shape[1] + 1) ** 0.5
    )
    X[:, 3] += 1000
    X = X.astype(dtype)
    assert_matches_reference(
        HostFixture,
        PCA(3, svd_solver=solver, standardize=standardize),
        X,
        scipy.sparse.csc_matrix(X),
    )


@pytest.mark.parametrize("shape", [(30_000, 8000), (8000, 30_000)])
def test_sparse_input_is_never_densified(shape):
    X = scipy.sparse.random_array(shape, density=0.001, rng=0).multiply(
        1 / np.arange(1, shape[1] + 1)
    )
    tracemalloc.start()
    model = PCA(3)
    scores = model.fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8  # Dense, it is 1.9 GB.
    np.testing.assert_allclose(scores.var(0, ddof=1), model.explained_variance_, rtol=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_memory_map_streams(backend, dtype, rng, tmp_path, solver):
    X = (ref.draw_clusters(rng, 300, 80) + 3).astype(dtype)
    np.save(tmp_path / "X.npy", X)
    rows = stream(np.load(tmp_path / "X.npy", mmap_mode="r"), backend.backend)
    assert_matches_reference(backend, PCA(3, svd_solver=solver), X, rows)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("d", [4, 150])
def test_any_chunking_equals_the_one_shot_fit(backend, dtype, rng, size, d, standardize):
    X = (ref.draw_clusters(rng, 101, d) + (1e4 if dtype == np.float32 else 1.7e9)).astype(dtype)
    model, whole = PCA(3, standardize=standardize), PCA(3, standardize=standardize).fit(X)
    for start in range(0, 101, size):
        model.partial_fit(backend.to_device(X[start : start + size]))
    assert (model.n_samples_, model.noise_variance_) == (101, pytest.approx(whole.noise_variance_))
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_"):
        ref.assert_rounding(
            backend.to_numpy(getattr(model, name), dtype), getattr(whole, name), dtype
        )


@pytest.mark.parametrize("standardize", [False, True])
def test_partial_fit_continues_a_fit_or_raises(rng, standardize):
    X = ref.draw_clusters(rng, 9000, 6) + 9
    continued = PCA(3, standardize=standardize).fit(X[:5000]).partial_fit(X[5000:])
    expected = solve_reference_pca(X, standardize)[0][:3]
    np.testing.assert_allclose(continued.explained_variance_, expected, rtol=1e-10)
    with pytest.raises(ValueError, match="svd_solver_='gram': no scatter matrix was stored"):
        PCA(2, svd_solver="gram").fit(X.T).partial_fit(X.T)


@pytest.mark.parametrize("seed", range(12))
def test_shifts_scalings_rotations_row_order_and_block_size(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(12, 300, 2)
    X, order, unit = ref.draw_clusters(rng, n, d), rng.permutation(n), 10 ** rng.uniform(-30, 30)
    moved = (X @ ref.draw_orthonormal(rng, d, d) + 1e3 * rng.random(d))[order] * unit
    expected = PCA(3).fit_transform(X)[order]
    with config_context(memory_budget=rng.choice([1e7, 1e9])):
        actual = PCA(3, svd_solver=SOLVERS[seed % 4]).fit_transform(moved) / unit
    np.testing.assert_allclose(np.abs(actual), np.abs(expected), atol=1e-6)
    stretched = PCA(3, standardize=True).fit_transform(X * 10 ** rng.uniform(-9, 9, d))
    np.testing.assert_allclose(stretched, PCA(3, standardize=True).fit_transform(X), atol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "solver"),
    [
        ((150, 4, 2, 8), "full"),
        ((500_000, 256, 20, 4), "covariance_eigh"),
        ((20_000, 4000, 50, 4), "randomized"),
        ((20_000, 4000, None, 4), "covariance_eigh"),
        ((500, 100_000, 20, 4), "gram"),
        ((500, 100_000, None, 4), "full"),
    ],
)
def test_choose_solver(arguments, solver):
    assert choose_solver(HOST.profile, *arguments, entries=arguments[0] * arguments[1]) == solver
