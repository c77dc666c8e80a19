from functools import partial

import numpy as np
import pytest
import reference as ref
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from karhunen import TSNE
from karhunen._kernels.neighbors import Neighbors
from karhunen.manifold._tsne import MULTIRATE, SINGLE_RATE, MultirateGradient, choose_schedule
from karhunen.manifold._tsne_gradient import (
    Affinities,
    GridRepulsion,
    compute_conditional_affinities,
    compute_exact_repulsion,
)


def find_neighbors(X, k):
    D = cdist(X, X)
    indices = D.argsort()[:, 1 : k + 1]
    return indices, np.take_along_axis(D, indices, 1)


def compute_dense_affinities(X, perplexity):
    P = np.zeros((len(X), len(X)))
    for row, near, d in zip(P, *find_neighbors(X, 3 * perplexity + 1), strict=True):

        def compute_weights(log_beta, d=d):
            return special.softmax(-np.exp(log_beta) * (d**2 - d[0] ** 2))

        def compute_excess_entropy(log_beta):  # `stats.entropy` would take most of the tests' time.
            return special.entr(compute_weights(log_beta)).sum() - np.log(perplexity)

        row[near] = compute_weights(optimize.brentq(compute_excess_entropy, -20, 20))
    return (P + P.T) / (2 * len(X))


def compute_divergence_and_gradient(P, Y):
    W = 1 / (1 + cdist(Y, Y, "sqeuclidean")) - np.eye(len(Y))
    Q = W / W.sum()
    forces = (P - Q) * W
    return stats.entropy(P.ravel(), Q.ravel()), 4 * (forces.sum(1)[:, None] * Y - forces @ Y)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_every_row_gets_the_perplexity(backend, rng, unit):
    X = rng.standard_normal((300, 4)) * 10.0 ** rng.integers(-4, 4, (300, 1))
    with backend.backend.enter_scope():
        p = compute_conditional_affinities(
            backend.backend, backend.to_device(unit * find_neighbors(X, 40)[1]), 12.5
        )
    np.testing.assert_allclose(np.exp(stats.entropy(backend.to_numpy(p), axis=1)), 12.5, rtol=1e-6)


@pytest.mark.parametrize("spread", [1e-4, 1, 10])
@pytest.mark.parametrize(("method", "c"), [("exact", 2), ("exact", 3), ("fft", 1), ("fft", 2)])
def test_the_gradient_against_the_dense_formula(backend, dtype, rng, method, c, spread):
    X, array_backend = ref.draw_clusters(rng, 300, 5), backend.backend
    Y = (spread * X[:, :c]).astype(dtype)
    divergence, expected = compute_divergence_and_gradient(
        compute_dense_affinities(X, 8), Y.astype(float)
    )
    with array_backend.enter_scope():
        neighbors = Neighbors(*map(backend.to_device, find_neighbors(X, 25)))
        P = Affinities.from_neighbors(
            array_backend,
            neighbors,
            8,
            array_backend.resolve_float_dtype(dtype),
            MULTIRATE.weak_fraction,
        )
        order = backend.to_numpy(P.order).astype(int)
        repulsion = (
            GridRepulsion(array_backend)
            if method == "fft"
            else partial(compute_exact_repulsion, array_backend)
        )
        points = backend.to_device(Y[order].T)
        gradient = backend.to_numpy(
            MultirateGradient(P, repulsion, MULTIRATE)(points, 0 * points), dtype
        ).T
        reported = P.compute_divergence(array_backend.to_float64(points), repulsion(points)[1])
    tolerance = 0.01 if method == "fft" else 1e-4 if dtype == np.float32 else 1e-7
    assert np.linalg.norm(gradient - expected[order]) <= tolerance * np.linalg.norm(expected)
    assert reported == pytest.approx(divergence, abs=tolerance)


@pytest.mark.parametrize(("perplexity", "min_weak_fraction"), [(10, 0.5), (99, 0)])
def test_weak_affinities_hold_little_of_the_sum(backend, rng, perplexity, min_weak_fraction):
    """At a perplexity of n − 1 the affinities are equal, so that a split by count would fail."""
    X, array_backend = rng.standard_normal((100, 5)), backend.backend
    with array_backend.enter_scope():
        neighbors = Neighbors(*map(backend.to_device, find_neighbors(X, min(99, 3 * perplexity))))
        P = Affinities.from_neighbors(
            array_backend, neighbors, perplexity, array_backend.xp.float64, 0.2
        )
    strong, weak = (
        np.concatenate([backend.to_numpy(values).ravel() for _, values in part.blocks.values()])
        for part in (P.strong, P.weak)
    )
    assert strong.sum() + weak.sum() == pytest.approx(1)
    assert weak.sum() <= 0.2
    assert np.count_nonzero(weak) > min_weak_fraction * np.count_nonzero(np.r_[strong, weak])


def test_keeping_forces_halves_the_repulsions_and_does_as_well(monkeypatch):
    X, calls = load_digits().data[:600], []

    def count_repulsion_calls(backend, Y):
        calls.append(None)
        return compute_exact_repulsion(backend, Y)

    def fit_divergence(schedule):
        monkeypatch.setattr("karhunen.manifold._tsne.choose_schedule", lambda *_: schedule)
        return TSNE(max_iter=300, learning_rate=600 / 48).fit(X).kl_divergence_

    plain = fit_divergence(SINGLE_RATE)
    monkeypatch.setattr("karhunen.manifold._tsne.compute_exact_repulsion", count_repulsion_calls)
    assert fit_divergence(MULTIRATE) < 1.05 * plain
    assert len(calls) < 155


@pytest.mark.parametrize(
    ("n", "rate", "exaggeration", "expected"),
    [
        (20_000, 20_000 / 48, 12, MULTIRATE),
        (1000, 10, 12, SINGLE_RATE),
        (20_000, 5000, 1, SINGLE_RATE),
        (20_000, 400, 100, SINGLE_RATE),
    ],
)
def test_forces_are_kept_only_for_many_points_and_short_steps(n, rate, exaggeration, expected):
    assert choose_schedule(n, rate, exaggeration) == expected


@pytest.mark.parametrize("method", ["exact", "fft"])
def test_digits_keep_their_neighbours(backend, rng, method):
    X = load_digits().data[:300] + 1e-3 * rng.random((300, 64))
    model = TSNE(perplexity=15, max_iter=300, method=method)
    Y = backend.to_numpy(model.fit_transform(backend.to_device(X)), np.float64)
    assert trustworthiness(X, Y) > 0.985
    divergence = compute_divergence_and_gradient(compute_dense_affinities(X, 15), Y)[0]
    assert model.kl_divergence_ == pytest.approx(divergence, abs=0.005)


def test_a_seed_repeats_and_distances_serve_as_well_as_points(rng):
    X = ref.draw_clusters(rng, 80, 5, spread=0.1)
    first, second = (TSNE(perplexity=5, init="random").fit_transform(X) for _ in "ab")
    np.testing.assert_array_equal(first, second)
    assert (
        trustworthiness(X, TSNE(perplexity=5, metric="precomputed").fit_transform(cdist(X, X)))
        > 0.98
    )


@pytest.mark.parametrize("method", ["exact", "fft"])
def test_identical_rows_give_finite_output(backend, dtype, method):
    model = TSNE(perplexity=5, max_iter=60, method=method).fit(
        backend.to_device(np.ones((40, 3)), dtype)
    )
    assert np.isfinite(backend.to_numpy(model.embedding_, dtype)).all()
    assert np.isfinite(model.kl_divergence_)


def test_bad_settings_are_refused(rng):
    for settings, message in [
        ({"perplexity": 30}, "perplexity=30 must be from 1 to n_samples - 1 = 19"),
        ({"method": "fft", "n_components": 3}, "1 or 2 components"),
        ({"init": np.ones((20, 3))}, r"shape \(20, 2\)"),
        ({"learning_rate": 0}, "learning_rate=0"),
    ]:
        with pytest.raises(ValueError, match=message):
            TSNE(**{"perplexity": 5} | settings).fit(rng.random((20, 3)))
    with pytest.raises(MemoryError, match="Embed a sample"):
        TSNE().fit(np.broadcast_to(0.0, (10**7, 2)))


def test_repulsion_keeps_its_digits_among_far_points(backend, rng):
    Y = (1000 * rng.standard_normal((2, 100))).astype(np.float32)
    with backend.backend.enter_scope():
        total = float(compute_exact_repulsion(backend.backend, backend.to_device(Y))[1])
    assert total == pytest.approx(2 * np.sum(1 / (1 + pdist(Y.T) ** 2)), rel=1e-4)


@pytest.mark.parametrize("n", range(5, 11))
def test_a_handful_of_points(n):
    X = np.random.default_rng(6).standard_normal((n, 4))
    model = TSNE(perplexity=2).fit(X)
    P = compute_dense_affinities(X, 2)
    divergence = compute_divergence_and_gradient(P, model.embedding_)[0]
    assert model.kl_divergence_ == pytest.approx(divergence, abs=1e-6)
    collapsed = compute_divergence_and_gradient(P, np.zeros((n, 2)))[0]
    assert divergence < collapsed / 4
