import tracemalloc
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from threadpoolctl import threadpool_limits

from karhunen import (
    config_context,
    load,
    phase_transition,
    rmt,
    sample_spiked,
    save,
    simulate_spiked,
)
from karhunen.rmt._simulation import dense as dense_model
from karhunen.rmt._simulation.banded import BandedMethod

TRIALS = 6000
HUGE = 10**12
MODELS = [(20, 8, (1.5,)), (7, 15, (3,)), (16, 10, (4, 1)), (9, 14, (2, 2, 0.5)), (12, 12, (0,))]


@cache
def draw_reference_trials(n, d, spikes, center=False):
    """Draw X and call `eigh`. Each row holds r + 1 eigenvalues, then the r overlaps."""
    X = np.random.default_rng(1).standard_normal((TRIALS, n, d))
    X[..., : len(spikes)] *= np.sqrt(1 + np.array(spikes))
    X -= center * X.mean(1, keepdims=True)
    values, vectors = np.linalg.eigh(X.mT @ X / (n - center))
    overlaps = np.diagonal(vectors[..., ::-1], axis1=1, axis2=2)[:, : len(spikes)] ** 2
    return np.hstack([values[:, ::-1][:, : len(spikes) + 1], overlaps])


def compute_min_p_value(draws, expected, get=np.asarray):
    actual = np.hstack([get(draws.eigenvalues), get(draws.overlaps)])
    return stats.ks_2samp(actual, expected, method="asymp").pvalue.min()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("n", "d", "spikes"), MODELS)
@pytest.mark.parametrize("method", ["banded", "dense"])
def test_it_has_the_law_of_plain_draws(backend, method, n, d, spikes, center):
    count = TRIALS if method == "banded" else 2000
    options = {"n_eigenvalues": len(spikes) + 1, "center": center, "method": method}
    draws = simulate_spiked(n, d, spikes, count, **options, backend=backend.backend, random_state=0)
    assert (
        compute_min_p_value(draws, draw_reference_trials(n, d, spikes, center), backend.to_numpy)
        > 1e-4
    )


@pytest.mark.parametrize(("more_rows", "more_columns"), [(1, 0), (-1, 0), (0, 1), (0, -1)])
@pytest.mark.parametrize(("n", "d", "spikes"), MODELS)
def test_that_comparison_fails_one_degree_of_freedom_off(n, d, spikes, more_rows, more_columns):
    k, wrong = len(spikes) + 1, (n + more_rows, d + more_columns)
    draws = simulate_spiked(*wrong, spikes, TRIALS, n_eigenvalues=k, random_state=0)
    draws.eigenvalues[:] *= wrong[0] / n  # The divisor is right; only the χ variables are off.
    assert compute_min_p_value(draws, draw_reference_trials(n, d, spikes)) < 1e-8


@pytest.mark.parametrize(("n", "d"), [(400, 260), (260, 400)])
def test_the_iterative_dense_solver_equals_eigh_on_the_same_data(backend, dtype, monkeypatch, n, d):
    drawn, draw = [], dense_model.draw_matrices

    def record_matrices(trials, noise, directions, span):
        data = draw(trials, noise, directions, span)
        drawn.append(
            (span.start, backend.to_numpy(data.X).copy(), backend.to_numpy(data.directions).mT)
        )
        return data

    monkeypatch.setattr(dense_model, "draw_matrices", record_matrices)
    options = {"noise": "rademacher", "center": True, "dtype": dtype, "backend": backend.backend}
    draws = simulate_spiked(n, d, [[3, 0.8], [0, 0]], 2, **options, random_state=0)
    _, X, directions = zip(*sorted(drawn, key=lambda block: block[0]), strict=True)
    X = np.concat(X) - np.concat(X).mean(1, keepdims=True)
    _, singular, axes = np.linalg.svd(X, full_matrices=False)
    values = backend.to_numpy(draws.eigenvalues, dtype).reshape(4, 2)
    np.testing.assert_allclose(
        values, singular[:, :2] ** 2 / (n - 1), rtol=1e-8 if dtype == np.float64 else 2e-6
    )
    overlaps = (axes[:, :2] * np.concat(directions)).sum(-1) ** 2
    np.testing.assert_allclose(
        backend.to_numpy(draws.overlaps, dtype).reshape(4, 2), overlaps, atol=1e-3
    )


@pytest.mark.parametrize(
    ("noise", "law"),
    [
        ("gaussian", stats.norm()),
        ("uniform", stats.uniform(-(3**0.5), 12**0.5)),
        ("student-t", stats.t(5, scale=0.6**0.5)),
        (lambda rng, shape: rng.laplace(0, 0.5**0.5, shape), stats.laplace(scale=0.5**0.5)),
    ],
)
def test_noise_laws_have_unit_variance(backend, noise, law):
    X, _ = sample_spiked(300, 100, 0, noise=noise, backend=backend.backend, random_state=0)
    assert stats.kstest(backend.to_numpy(X).ravel(), law.cdf).pvalue > 1e-3


def test_rademacher_noise(backend):
    X, _ = sample_spiked(300, 100, 0, noise="rademacher", backend=backend.backend, random_state=0)
    assert set(backend.to_numpy(X).ravel()) == {-1, 1}
    assert abs(backend.to_numpy(X).mean()) < 0.02


def test_a_sample_has_its_known_directions(backend, dtype):
    sample = sample_spiked(40_000, 6, [2, 9], backend=backend.backend, dtype=dtype, random_state=0)
    X, directions = (backend.to_numpy(part, dtype) for part in sample)
    np.testing.assert_allclose(directions @ directions.T, np.eye(2), atol=1e-6)
    np.testing.assert_allclose(
        np.cov(X.T), np.eye(6) + directions.T * [9, 2] @ directions, atol=0.15
    )


def test_a_grid_keeps_its_shape_and_sorts_each_models_spikes(backend):
    spikes = np.array([[[1, 50], [20, 5]], [[0, 0], [100, 9]], [[7, 70], [3, 30]]])
    draws = simulate_spiked(
        4000, 40, backend.to_device(spikes), 300, n_eigenvalues=3, random_state=0
    )
    assert (draws.eigenvalues.shape, draws.overlaps.shape) == ((3, 2, 300, 3), (3, 2, 300, 2))
    np.testing.assert_array_equal(draws.spikes, np.sort(spikes)[..., ::-1])
    means = backend.to_numpy(draws.eigenvalues).mean(2)[..., :2]
    np.testing.assert_allclose(means, rmt.spike_eigenvalue(draws.spikes, 0.01), rtol=0.05)


@pytest.mark.parametrize(("method", "count"), [("banded", 40_000), ("dense", 400)])
def test_a_seed_repeats_whatever_the_budget_and_the_threads(method, count):
    def run_simulation(seed, threads, budget):
        with threadpool_limits(threads, "blas"), config_context(memory_budget=budget):
            return simulate_spiked(90, 60, [[0.5], [2]], count, method=method, random_state=seed)

    first = run_simulation(3, 1, 2**30)
    np.testing.assert_array_equal(run_simulation(3, 1, 2**30).overlaps, first.overlaps)
    for threads, budget in ((3, 2**30), (2, 1e7)):
        other = run_simulation(3, threads, budget)
        np.testing.assert_allclose(other.eigenvalues, first.eigenvalues, rtol=1e-13)
        np.testing.assert_allclose(other.overlaps, first.overlaps, atol=1e-9)
    everything = np.concat([first.eigenvalues, run_simulation(4, 1, 2**30).eigenvalues])
    assert len(np.unique(everything)) == everything.size


def test_a_seed_repeats_on_each_backend(backend):
    first, second = (
        simulate_spiked(50, 30, 1, 500, backend=backend.backend, random_state=5) for _ in "ab"
    )
    np.testing.assert_array_equal(
        backend.to_numpy(first.overlaps), backend.to_numpy(second.overlaps)
    )


def test_float32_keeps_the_tracy_widom_scale_at_large_n(backend):
    n, d = (1_000_000, 500_000) if backend.name != "strict" else (8000, 4000)
    draws = simulate_spiked(n, d, 0, 2000, dtype="float32", backend=backend.backend, random_state=0)
    centre, scale = rmt.TracyWidom().scaling(n, d)
    top = backend.to_numpy(draws.eigenvalues, np.float32)[:, 0]
    assert stats.kstest((top - centre) / scale, rmt.TracyWidom().cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "arguments",
    [
        {"spikes": 0.5, "n_trials": 60_000},
        {"spikes": [3, 1, 0.5], "n_trials": 3000, "n_eigenvalues": 5},
        {"spikes": 1, "n_trials": 40, "noise": "student-t"},
        {"spikes": 1, "n_trials": 2, "noise": "uniform", "n_samples": 700, "n_features": 500},
    ],
)
def test_scratch_stays_inside_the_budget(arguments):
    with config_context(memory_budget=2**25), threadpool_limits(2, "blas"):
        tracemalloc.start()
        draws = simulate_spiked(**{"n_samples": 300, "n_features": 100, **arguments})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - draws.eigenvalues.nbytes - draws.overlaps.nbytes <= 2**25


def test_progress_counts_trials(capsys):
    with config_context(progress=True):
        simulate_spiked(30, 10, 1, 10, noise="uniform")
    assert "trials" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"spikes": [1, -0.5]}, ValueError, "spikes holds -0.5"),
        ({"spikes": np.nan}, ValueError, "spikes holds nan"),
        ({"spikes": []}, ValueError, "For noise alone, pass 0"),
        ({"spikes": [1] * 11}, ValueError, r"11 spikes.*at most 10.*\(strengths, 1\)"),
        ({"n_eigenvalues": 11}, ValueError, "n_eigenvalues=11 exceeds"),
        ({"spikes": [2, 1], "n_eigenvalues": 1}, ValueError, "at least 2"),
        ({"n_samples": 10**20}, ValueError, "exceeds the limit"),
        ({"n_trials": 0}, ValueError, "n_trials=0"),
        ({"n_samples": 1, "center": True}, ValueError, "n_samples=1"),
        ({"noise": "cauchy"}, ValueError, "noise='cauchy'"),
        ({"noise": "student-t", "df": 2}, ValueError, "df=2 must be a finite number above 2"),
        ({"noise": "uniform", "method": "banded"}, ValueError, "Gaussian noise only"),
        ({"noise": lambda rng, shape: rng.random(3)}, ValueError, "must return that shape"),
        (
            {"noise": lambda rng, shape: np.full(shape, np.inf)},
            ValueError,
            "noise contains infinity",
        ),
        ({"dtype": "int32"}, ValueError, "float32 or float64"),
        ({"n_trials": 10**13}, MemoryError, "TiB.*Lower n_trials"),
        ({"n_samples": 10**6, "n_features": 10**5, "noise": "uniform"}, MemoryError, "banded"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        simulate_spiked(**{"n_samples": 30, "n_features": 10, "spikes": 1, **arguments})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(phase_transition, HUGE, HUGE), ValueError, "50,000 rows"),
        (partial(phase_transition, HUGE, HUGE, [1.01]), ValueError, "50,000 rows"),
        (partial(phase_transition, HUGE, HUGE, noise="uniform"), MemoryError, "budget"),
        (partial(simulate_spiked, HUGE, HUGE, 0), ValueError, "50,000 rows"),
        (partial(simulate_spiked, HUGE, HUGE, [1] * 100), ValueError, "50,000 rows"),
        (
            partial(simulate_spiked, HUGE, HUGE, 1, 2, n_eigenvalues=10**6),
            ValueError,
            "50,000 rows",
        ),
        (partial(sample_spiked, HUGE, HUGE, 1), MemoryError, "smaller"),
        (partial(sample_spiked, 1, 10**8, np.ones(10**4)), MemoryError, "10,000 spike"),
    ],
)
def test_a_hopeless_size_is_refused_before_any_trial(monkeypatch, call, error, message):
    monkeypatch.delattr(BandedMethod, "run_trials")
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_strong_spike_is_simulated_at_the_largest_size():
    draws = simulate_spiked(HUGE, HUGE, 4, 3, random_state=0)
    np.testing.assert_allclose(draws.eigenvalues, 6.25, rtol=1e-5)


def test_phase_transition_summarises_its_draws(backend):
    result = phase_transition(
        300, 100, [8, 0, 3], 4000, level=0.1, backend=backend.backend, random_state=0
    )
    table = pd.DataFrame(result.table())
    for name, draws in (("eigenvalue", result.eigenvalues), ("overlap", result.overlaps)):
        draws = backend.to_numpy(draws)
        np.testing.assert_allclose(table[f"{name}_mean"], draws.mean(1))
        np.testing.assert_allclose(table[f"{name}_se"], stats.sem(draws, axis=1))
        bands = table[[f"{name}_q10", f"{name}_q50", f"{name}_q90"]]
        np.testing.assert_allclose(bands.T, np.quantile(draws, [0.1, 0.5, 0.9], axis=1))
    assert result.threshold == pytest.approx(3**-0.5)
    np.testing.assert_allclose(table.eigenvalue_limit, [9.375, 2.488, 4.444], atol=1e-3)
    np.testing.assert_allclose(table.overlap_mean, table.overlap_limit, atol=0.012)
    np.testing.assert_allclose(table.power, [1, 0.1, 1], atol=0.025)
    centre, scale = rmt.TracyWidom().scaling(300, 100)
    assert result.critical_value == pytest.approx(
        centre + scale * rmt.TracyWidom().isf(0.1), abs=0.008
    )


def test_power_keeps_its_level_under_heavy_tails():
    result = phase_transition(40, 20, 0, 3000, noise="student-t", df=3, center=True, random_state=0)
    assert result.power[0] == pytest.approx(0.05, abs=0.02)


def test_the_powers_standard_error_is_its_spread_over_seeds():
    runs = [
        phase_transition(20, 5, 0.8, 300, noise="uniform", random_state=seed) for seed in range(60)
    ]
    reported = np.mean([run.table()["power_se"] for run in runs])
    assert np.std([run.power for run in runs]) == pytest.approx(reported, rel=0.25)


def test_float32_does_not_bias_what_lies_under_a_strong_spike():
    single, double = (
        simulate_spiked(60, 30, [1e8, 3], 20, noise="uniform", dtype=dtype, random_state=0)
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(single.eigenvalues, double.eigenvalues, rtol=1e-6)


def test_the_picture_shows_the_results_numbers():
    import matplotlib.pyplot as plt

    result = phase_transition(60, 20, [2, 0, 1], 50, random_state=0)
    figure = result.plot()
    for ax, curve in zip(figure.axes, (result.eigenvalue, result.overlap), strict=True):
        means, limit, threshold = ax.lines
        np.testing.assert_array_equal(means.get_ydata(), curve.mean[[1, 2, 0]])
        np.testing.assert_allclose(limit.get_ydata()[[0, -1]], curve.limit[[1, 0]])
        assert threshold.get_xdata()[0] == result.threshold
    plt.close(figure)


def draw_unequal_noise(rng, shape):
    return rng.standard_normal(shape) * np.sqrt(np.resize([0.5, 1.5], shape[-1]))


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"noise": draw_unequal_noise}, False),
        ({"noise": lambda rng, shape: 3 * rng.standard_normal(shape)}, False),
        ({"noise": "student-t", "df": 3}, False),
        ({"noise": "student-t", "df": 4}, False),
        ({"noise": "student-t", "df": 4.5}, True),
        ({"noise": "rademacher"}, True),
        ({"noise": "uniform", "df": 3}, True),
        ({"noise": "gaussian", "df": 3}, True),
    ],
)
def test_theory_is_given_only_where_it_holds(tmp_path, options, holds):
    import matplotlib.pyplot as plt

    made = phase_transition(40, 10, [0, 2], 5, level=0.5, random_state=0, **options)
    save(made, tmp_path / "curve.npz")
    for result in (made, load(tmp_path / "curve.npz")):
        table = result.table()
        theory = [result.threshold, *table["eigenvalue_limit"], *table["overlap_limit"]]
        np.testing.assert_allclose(theory, [0.5, 2.25, 3.375, 0, 5 / 6] if holds else np.nan)
        assert result.has_limits == holds
        assert ("limit" in str(result)) == ("threshold" in str(result)) == holds
        assert ("fourth moment" in str(result)) != holds
        assert "nan" not in str(result)
    figure = made.plot()
    for ax in figure.axes:
        labels = [line.get_label() for line in ax.lines]
        assert labels == (["mean", "asymptotic limit", "threshold"] if holds else ["mean"])
    plt.close(figure)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strengths": [1, -1]}, "strengths holds -1"),
        ({"strengths": np.ones((2, 2))}, "1-D"),
        ({"level": 1e-9}, "level=1e-09"),
        ({"level": 5}, "level=5"),
        ({"quantiles": [10, 90]}, "quantiles="),
        ({"n_trials": 1}, "n_trials=1"),
    ],
)
def test_bad_phase_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        phase_transition(30, 10, **arguments)
