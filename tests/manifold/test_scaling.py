"""Classical MDS, neighbours and Isomap."""

import numpy as np
import pytest
import reference as ref
from scipy import sparse, stats
from scipy.sparse import csr_array
from scipy.sparse.csgraph import floyd_warshall
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.datasets import make_swiss_roll

from karhunen import PCA, ClassicalMDS, Isomap, KernelPCA, config_context, stream
from karhunen._data.inputs import as_rows
from karhunen._execution.executor import enter_execution_context
from karhunen._kernels.metrics import make_metric
from karhunen._kernels.neighbors import build_neighbor_graph

METRICS = [
    "euclidean",
    "sqeuclidean",
    "cityblock",
    "chebyshev",
    "cosine",
    "correlation",
    "braycurtis",
]


def compute_scaling(D, new=None):
    return ref.solve_kernel_pca(-(D**2) / 2, None if new is None else -(new**2) / 2)


def compute_geodesics(X, k):
    D = cdist(X, X)
    is_near = np.sort(D)[:, k : k + 1] >= D
    return floyd_warshall(np.where(is_near | is_near.T, D + 1e-7, 0))


@pytest.mark.parametrize("metric", [*METRICS, "minkowski"])
def test_every_metric_and_new_points(backend, dtype, rng, metric):
    X, new = np.split(np.abs(ref.draw_clusters(rng, 90, 6)).astype(dtype), [70])
    params = {"p": 3} if metric == "minkowski" else {}
    model = ClassicalMDS(3, metric=metric, metric_params=params)
    actual = backend.to_numpy(model.fit_transform(backend.to_device(X)), dtype)
    D = cdist(X, X, metric, **params)
    values, expected = compute_scaling(D)
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_, dtype), values, dtype)
    assert model.negative_eigenvalue_ == pytest.approx(values[-1], abs=1e-6 * values[0])
    new_points = backend.to_numpy(model.transform(backend.to_device(new)), dtype)
    all_expected = np.r_[expected, compute_scaling(D, cdist(new, X, metric, **params))[1]]
    ref.assert_columns(np.r_[actual, new_points], all_expected, values, dtype)


def test_iterating_finds_both_ends_of_the_spectrum_from_any_form(backend, dtype, rng):
    X = ref.draw_clusters(rng, 900, 5).astype(dtype)
    condensed = pdist(X, "cityblock")
    values, expected = compute_scaling(D := squareform(condensed))
    xp = backend.backend.xp

    def compute_cityblock(a, b):
        return xp.sum(xp.abs(a[:, None, :] - b), axis=2)

    for data, metric in ((D, "precomputed"), (condensed, "precomputed"), (X, compute_cityblock)):
        with config_context(memory_budget=2e7):  # Too little for the dense solver.
            model = ClassicalMDS(3, metric=metric).fit(backend.to_device(data, dtype))
        ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_), values, dtype)
        ref.assert_columns(backend.to_numpy(model.embedding_), expected, values, dtype)
        assert model.negative_eigenvalue_ == pytest.approx(values[-1], rel=ref.TOL[dtype])


def test_mds_pca_and_kernel_pca_agree(backend, dtype, rng):
    X = (ref.draw_clusters(rng, 80, 5) + 1e4).astype(dtype)
    device_X, scores = backend.to_device(X), PCA(3).fit_transform(X.astype(float))
    for actual in (
        ClassicalMDS(3).fit_transform(device_X),
        ClassicalMDS(3, metric="precomputed").fit_transform(backend.to_device(cdist(X, X), dtype)),
        KernelPCA(3, kernel="linear").fit_transform(device_X),
    ):
        ref.assert_rounding(np.abs(backend.to_numpy(actual)), np.abs(scores), dtype)
    distances = backend.to_device(np.sqrt(2 - 2 * ref.compute_kernel("rbf", X, X, 0.2)), dtype)
    actual = backend.to_numpy(ClassicalMDS(3, metric="precomputed").fit_transform(distances))
    ref.assert_rounding(
        actual, backend.to_numpy(KernelPCA(3, gamma=0.2).fit_transform(device_X)), dtype
    )


def test_the_city_block_example(backend, dtype, rng):
    X = rng.normal(size=(50, 5)) @ rng.normal(size=(5, 5))
    model = ClassicalMDS(metric="cityblock", full_spectrum=True).fit(backend.to_device(X, dtype))
    spectrum = backend.to_numpy(model.spectrum_, dtype)
    assert np.count_nonzero(spectrum < -1e-9 * spectrum[0]) == 28
    assert (round(spectrum[0]), round(model.negative_eigenvalue_)) == (3404, -407)
    values = compute_scaling(cdist(X, X, "cityblock"))[0]
    totals = np.abs(values).sum(), values.clip(0).sum()
    assert model.goodness_of_fit_ == pytest.approx(values[:2].sum() / np.array(totals))


@pytest.mark.parametrize(("metric", "value"), [("cosine", 0), ("correlation", 0.3)])
def test_a_row_with_no_direction_is_at_distance_0_from_itself(backend, dtype, rng, metric, value):
    X = rng.random((30, 40)).astype(dtype)
    D = np.ones((30, 30))
    D[:2, :2], D[2:, 2:] = 0, cdist(X[2:], X[2:], metric)
    X[:2] = value
    values, expected = compute_scaling(D)
    model = ClassicalMDS(2, metric=metric).fit(backend.to_device(X))
    ref.assert_eigenvalues(backend.to_numpy(model.eigenvalues_), values, dtype)
    for actual in (model.embedding_, model.transform(backend.to_device(X))):
        ref.assert_columns(backend.to_numpy(actual), expected, values, dtype)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_distances_with_float32_rounding_are_accepted_in_any_dtype(backend, dtype, rng, metric):
    X = (rng.normal(size=(700, 30)) * np.geomspace(3, 0.3, 30) + 20).astype(np.float32)
    X[1] = X[0]
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    if metric == "cosine":
        D = 1 - (X / norms) @ X.T / norms.T
    else:
        D = np.sqrt((norms**2 - 2 * X @ X.T + norms.T**2).clip(0))
    assert D.diagonal().any()
    assert (D != D.T).any()
    values = compute_scaling(cdist(X, X, metric))[0]
    with config_context(memory_budget=1e7):  # Too little for the dense solver.
        model = ClassicalMDS(2, metric="precomputed").fit(backend.to_device(D, dtype))
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), values[:2], rtol=1e-4)
    actual = Isomap(metric="precomputed").fit(backend.to_device(D[:60, :60], dtype)).eigenvalues_
    expected = Isomap(metric=metric).fit(X[:60].astype(float)).eigenvalues_
    np.testing.assert_allclose(backend.to_numpy(actual), expected, rtol=1e-2)


def test_a_hub_and_three_leaves(backend, dtype):
    model = ClassicalMDS(4, metric="precomputed").fit(backend.to_device([1, 1, 1, 2, 2, 2], dtype))
    np.testing.assert_allclose(backend.to_numpy(model.eigenvalues_), [2, 2, 0, 0], atol=1e-6)
    assert not backend.to_numpy(model.embedding_)[:, 2:].any()
    assert model.negative_eigenvalue_ == pytest.approx(-0.25)


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize("unit", [1e-22, 1, 1e18])
def test_landmarks_that_span_the_points_give_the_exact_answer(backend, rng, metric, unit):
    X = ref.draw_clusters(rng, 200, 3)
    data = backend.to_device(unit * (X if metric == "euclidean" else cdist(X, X)), np.float32)
    model = ClassicalMDS(4, metric=metric, n_landmarks=20)
    actual = backend.to_numpy(model.fit_transform(data)) / unit
    ref.assert_rounding(actual, ClassicalMDS(4).fit_transform(X), np.float32)
    ref.assert_rounding(backend.to_numpy(model.transform(data)) / unit, actual, np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "precomputed"])
@pytest.mark.parametrize(("n", "k", "budget"), [(9, 8, 2**30), (1501, 4, 2**30), (700, 3, 2**20)])
def test_neighbours_are_exact(backend, dtype, rng, metric, n, k, budget):
    X = (rng.standard_normal((n, 3)) + 1e3 * rng.integers(2, size=(n, 1))).astype(dtype)
    X[:6] = X[0]
    D = cdist(X, X, metric.replace("precomputed", "chebyshev"))
    rows = as_rows(backend.to_device(D if metric == "precomputed" else X, dtype))
    with config_context(memory_budget=budget), enter_execution_context(rows.backend, ""):
        metric_object = make_metric(rows, metric, None)
        references = metric_object.select_reference_points(rows, np.arange(n))
        indices, distances = map(
            backend.to_numpy,
            build_neighbor_graph(
                rows, metric_object.calibrate_to_points(references), references, k
            ),
        )
    np.fill_diagonal(D, np.inf)
    np.testing.assert_allclose(distances, np.sort(D)[:, :k], rtol=1e-7)
    np.testing.assert_allclose(np.take_along_axis(D, indices.astype(int), 1), distances, rtol=1e-7)


def test_isomap_unrolls_the_spiral(backend, dtype):
    t = np.linspace(1.5 * np.pi, 4.5 * np.pi, 300)
    X = backend.to_device(np.c_[t * np.cos(t), t * np.sin(t)], dtype)
    actual = backend.to_numpy(Isomap(n_neighbors=10, n_components=1).fit_transform(X), dtype)
    assert round(abs(stats.spearmanr(actual[:, 0], t).statistic), 2) == 1


def test_isomap_against_the_textbook(backend, dtype):
    X, new = np.split(make_swiss_roll(240, random_state=0)[0].astype(dtype), [220])
    model, G = Isomap(n_neighbors=7).fit(backend.to_device(X)), compute_geodesics(X, 7)
    np.testing.assert_allclose(backend.to_numpy(model.dist_matrix_, dtype), G, atol=1e-5)
    G, D = backend.to_numpy(model.dist_matrix_), cdist(new, X)
    new_paths = (np.where(np.sort(D)[:, 6:7] >= D, D, np.inf)[:, :, None] + G).min(1)
    values, expected = compute_scaling(G, np.r_[G, new_paths])
    actual = backend.to_numpy(model.transform(backend.to_device(np.r_[X, new])), dtype)
    ref.assert_columns(actual, expected, values, dtype)
    ref.assert_rounding(actual[:220], backend.to_numpy(model.embedding_), dtype)
    for data, metric in ((cdist(X, X), "precomputed"), (sparse.csr_array(X), "euclidean")):
        same = Isomap(n_neighbors=7, metric=metric).fit_transform(stream(data, backend.backend))
        ref.assert_rounding(backend.to_numpy(same), actual[:220], dtype)


def test_landmark_isomap_flattens_the_roll(backend):
    X, t = make_swiss_roll(1500, random_state=0)
    model = Isomap(n_neighbors=10, n_landmarks=60)
    actual = backend.to_numpy(model.fit_transform(backend.to_device(X)))
    length = (t * np.hypot(1, t) + np.arcsinh(t)) / 2
    assert np.corrcoef(pdist(actual), pdist(np.c_[length, X[:, 1]]))[0, 1] > 0.999
    np.testing.assert_allclose(
        backend.to_numpy(model.transform(backend.to_device(X))), actual, atol=1e-8
    )


def test_a_disconnected_graph_is_refused_or_bridged(backend):
    x = np.r_[np.zeros(4), 1, 2, 50 + np.arange(8), 100 + np.arange(5)]
    with pytest.raises(ValueError, match=r"3 parts, of 8, 6, 5 rows.*disconnected='bridge'"):
        Isomap(n_neighbors=3).fit(backend.to_device(x[:, None]))
    model = Isomap(n_neighbors=3, disconnected="bridge").fit(backend.to_device(x[:, None]))
    np.testing.assert_allclose(backend.to_numpy(model.dist_matrix_), np.abs(x[:, None] - x))


@pytest.mark.parametrize("estimator", [ClassicalMDS, Isomap])
def test_bad_distances_are_refused(rng, estimator):
    D = squareform(pdist(rng.standard_normal((12, 3))))

    def set_entries(value, *indices):
        copy = D.copy()
        copy[tuple(zip(*indices, strict=True))] = value
        return copy

    for data, message in [
        (set_entries(9, (1, 2)), "must be symmetric"),
        (set_entries(-1, (1, 2), (2, 1)), "holds -1, and distances are at least 0"),
        (set_entries(np.nan, (1, 2), (2, 1)), "NaN, first at row 1, column 2"),
        (set_entries(1, (3, 3)), "zeros on its diagonal"),
        (D[:5], "must be square"),
        (np.ones(7), "7 is no such number"),
        (sparse.csr_array(D), "sparse distance matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(metric="precomputed").fit(data)


def test_jobs_that_cannot_fit_are_refused_at_once():
    X = np.broadcast_to(0.0, (3_000_000, 2))
    for model in (Isomap(), ClassicalMDS(full_spectrum=True)):
        with pytest.raises(MemoryError, match="n_landmarks"):
            model.fit(X)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_neighbours_are_exact_in_a_group_far_from_the_rest(backend, rng, is_sparse):
    X = np.c_[rng.standard_normal((150, 3)), np.zeros((150, 60))]
    expected = Isomap(n_neighbors=10).fit(X[:50]).dist_matrix_
    X[:50, 5] = 1.7e9
    rows = stream(csr_array(X), backend.backend) if is_sparse else backend.to_device(X)
    actual = Isomap(n_neighbors=10, disconnected="bridge").fit(rows).dist_matrix_
    np.testing.assert_allclose(backend.to_numpy(actual)[:50, :50], expected, atol=1e-12)


@pytest.mark.parametrize(
    "metric", [lambda a, b: np.exp(-cdist(a, b)), lambda a, b: -1e-9 * cdist(a, b)]
)
def test_a_metric_function_must_give_distances(rng, metric):
    with pytest.raises(ValueError, match="0 from a row to itself"):
        ClassicalMDS(metric=metric).fit(rng.random((20, 3)))
