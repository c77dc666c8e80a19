"""Every model, real and complex, against plain dense draws and against its limits."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from karhunen import (
    phase_diagram,
    phase_transition,
    rmt,
    sample_spiked,
    simulate_spiked,
    simulate_wigner,
)
from karhunen.cli import main
from karhunen.rmt._simulation import banded as banded_method
from karhunen.rmt._simulation import banded_eigh

TRIALS = 5000
ONE, THREE = (1.5,), (4, 2, 0.5)
CASES = [
    (name, beta, n, d, spikes)
    for name, beta in [("covariance", 2), ("signal", 1), ("signal", 2)]
    for n, d in [(12, 7), (6, 11)]
    for spikes in (ONE, THREE)
] + [("wigner", beta, 8, 8, spikes) for beta in (1, 2) for spikes in (ONE, THREE)]


@cache
def draw_reference_trials(name, beta, n, d, spikes, center=False, variances=None):
    """Each row holds r + 1 eigenvalues, the r overlaps, and a signal's r left overlaps."""
    rng, r = np.random.default_rng(1), len(spikes)

    def draw_normal(*shape):
        parts = rng.standard_normal((beta, TRIALS, *shape))
        return parts[0] if beta == 1 else (parts[0] + 1j * parts[1]) / 2**0.5

    def adjoint(A):
        return A.conj().mT

    def compute_overlaps(actual, truth):
        return np.abs(np.sum(actual[..., :r].conj() * truth, axis=1)) ** 2

    G, V, U = draw_normal(n, d), np.linalg.qr(draw_normal(d, r))[0], draw_normal(n, r)
    if name == "wigner":
        values, vectors = np.linalg.eigh(
            (G + adjoint(G)) / (2 * n) ** 0.5 + V * spikes @ adjoint(V)
        )
        return np.hstack([values[:, ::-1][:, : r + 1], compute_overlaps(vectors[..., ::-1], V)])
    if name == "signal":
        U = np.linalg.qr(U - center * U.mean(1, keepdims=True))[0] * (n - center) ** 0.5
    X = G * np.sqrt(variances or 1) + U * np.sqrt(spikes) @ adjoint(V)
    left, singular, right = np.linalg.svd(X - center * X.mean(1, keepdims=True), False)
    columns = [singular[:, : r + 1] ** 2 / (n - center), compute_overlaps(adjoint(right), V)]
    return np.hstack(columns + [compute_overlaps(left, U) / (n - center)] * (name == "signal"))


def simulate_model(name, beta, n, d, spikes, count=TRIALS, **options):
    options |= {"beta": beta, "n_eigenvalues": len(spikes) + 1, "random_state": 0}
    if name == "wigner":
        return simulate_wigner(n, spikes, count, **options)
    return simulate_spiked(n, d, spikes, count, model=name, **options)


def compute_min_p_value(draws, expected, get=np.asarray):
    parts = (draws.eigenvalues, draws.overlaps, draws.left_overlaps)
    actual = np.hstack([get(part) for part in parts if part is not None])
    return stats.ks_2samp(actual, expected, method="asymp").pvalue.min()


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(("method", "count"), [("banded", TRIALS), ("dense", 1500)])
def test_it_has_the_law_of_plain_draws(backend, method, count, case):
    draws = simulate_model(*case, count, method=method, backend=backend.backend)
    assert compute_min_p_value(draws, draw_reference_trials(*case), backend.to_numpy) > 1e-4


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_that_comparison_fails_one_degree_of_freedom_off(case, step):
    name, beta, n, d, spikes = case
    power = 0.5 if name == "wigner" else 1
    for rows, columns in [(n + step, d)] + [(n, d + step)] * (name != "wigner"):
        # The divisor and the signal's size stay right, so that only the χ variables are off.
        factor = (rows / n) ** power
        same = spikes if name == "covariance" else np.divide(spikes, factor)
        draws = simulate_model(name, beta, rows, columns, same)
        draws.eigenvalues[:] *= factor
        assert compute_min_p_value(draws, draw_reference_trials(*case)) < 1e-8


@pytest.mark.parametrize("method", ["banded", "dense"])
@pytest.mark.parametrize(("n", "spikes"), [(9, ONE), (9, THREE), (5, THREE), (3, ONE)])
def test_a_centred_signal(method, n, spikes):
    case = ("signal", 1, n, 6, spikes)
    draws = simulate_model(*case, center=True, method=method)
    assert compute_min_p_value(draws, draw_reference_trials(*case, center=True)) > 1e-4


@pytest.mark.parametrize(("name", "beta"), [("covariance", 1), ("signal", 2)])
def test_unequal_noise(backend, name, beta):
    case, variances = (name, beta, 12, 7, THREE), (0.2, 0.5, 1, 1, 1, 2, 4)
    draws = simulate_model(*case, 1500, noise_variances=variances, backend=backend.backend)
    assert (
        compute_min_p_value(
            draws, draw_reference_trials(*case, variances=variances), backend.to_numpy
        )
        > 1e-4
    )
    assert compute_min_p_value(draws, draw_reference_trials(*case), backend.to_numpy) < 1e-8


@pytest.mark.parametrize("spikes", [(1.2,), THREE])
@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("name", ["covariance", "signal", "wigner"])
def test_the_recurrences_equal_eigh_on_a_continued_band(backend, monkeypatch, name, beta, spikes):
    monkeypatch.setattr(banded_method, "_estimate_row_count", lambda _: 16)
    actual = []
    for is_dense in (False, True):
        monkeypatch.setattr(banded_eigh, "_is_dense_cheaper", lambda *_, answer=is_dense: answer)
        draws = simulate_model(name, beta, 26, 26, spikes, 12, backend=backend.backend)
        last = draws.overlaps if draws.left_overlaps is None else draws.left_overlaps
        actual.append([backend.to_numpy(draws.eigenvalues), backend.to_numpy(last)])
    np.testing.assert_allclose(actual[0][0], actual[1][0], rtol=1e-11)
    np.testing.assert_allclose(actual[0][1], actual[1][1], atol=1e-8)


@pytest.mark.parametrize("wigner", [False, True])
def test_complex_noise_follows_the_second_tracy_widom_law(wigner):
    options = {"beta": 2, "random_state": 0}
    draws = (
        simulate_wigner(5000, 0, 3000, **options)
        if wigner
        else simulate_spiked(4000, 2000, 0, 3000, **options)
    )
    centre, scale = draws.model.edge_scaling()
    top = (draws.eigenvalues[:, 0] - centre) / scale
    assert stats.kstest(top, rmt.TracyWidom(2).cdf).pvalue > 1e-3
    assert stats.kstest(top, rmt.TracyWidom(1).cdf).pvalue < 1e-8


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("model", ["covariance", "signal", "wigner"])
def test_large_curves_meet_their_limits(model, beta):
    d = None if model == "wigner" else 40_000
    curve = phase_transition(
        80_000, d, [0.3, 1.5, 4], 200, model=model, beta=beta, level=0.5, random_state=0
    )
    table = curve.table()
    assert ("left_overlap_mean" in table) == (model == "signal")
    for name in [key.removesuffix("_limit") for key in table if key.endswith("_limit")]:
        np.testing.assert_allclose(table[f"{name}_mean"], table[f"{name}_limit"], atol=0.01)


def test_unequal_noise_meets_its_limits():
    variances = np.repeat([0.5, 1, 3], 100)
    options = {"model": "signal", "noise_variances": variances, "level": 0.5, "random_state": 0}
    curve = phase_transition(500, 300, [0.2, 7, 15], 24, **options)
    assert 1 < curve.threshold < 7
    for part in (curve.overlap, curve.left_overlap):
        np.testing.assert_allclose(part.mean, part.limit, atol=0.02)
    np.testing.assert_allclose(curve.eigenvalue.mean, curve.eigenvalue.limit, rtol=0.025)
    assert not phase_transition(
        9, 4, noise_variances=[1, 1, 2, 2], directions=2, n_trials=2
    ).has_limits


def test_a_grid_in_runs_has_independent_trials_of_the_right_strengths():
    strengths = np.array([[4.0], [4], [0], [0], [9], [1]])
    values = simulate_spiked(400, 100, strengths, 8000, random_state=0).eigenvalues[..., 0]
    assert len(np.unique(values)) == values.size
    np.testing.assert_allclose(
        values.mean(1), rmt.spike_eigenvalue(strengths[:, 0], 0.25), rtol=0.03
    )


def test_sparse_and_given_directions(backend):
    options = {"backend": backend.backend, "random_state": 0}
    sparse = backend.to_numpy(sample_spiked(5, 30, [3, 2], directions=4, **options).directions)
    np.testing.assert_array_equal(np.sort(np.abs(sparse))[:, -5:], [[0, 0.5, 0.5, 0.5, 0.5]] * 2)
    assert not (sparse[0] * sparse[1]).any()
    X, given = map(backend.to_numpy, sample_spiked(20_000, 3, 8, directions=[3, 0, 4], **options))
    np.testing.assert_allclose(given, [[0.6, 0, 0.8]])
    np.testing.assert_allclose(np.cov(X.T), np.eye(3) + 8 * given.T @ given, atol=0.2)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("model", ["covariance", "signal", "wigner"])
def test_pca_as_the_users_estimator_gives_the_dense_curve(backend, model, beta):
    xp = backend.backend.xp

    def estimate_by_pca(X):
        vectors = xp.linalg.eigh(X if model == "wigner" else xp.conj(X).mT @ X)[1]
        X[...] = 0  # The batch is the estimator's own.
        return -7 * vectors[..., -1]

    options = {"model": model, "beta": beta, "backend": backend.backend, "random_state": 0}
    built_in, user_defined = (
        phase_transition(9, 9, [0, 3], 40, **options, **more).table()
        for more in ({"method": "dense"}, {"estimator": estimate_by_pca})
    )
    for name, column in built_in.items():
        np.testing.assert_allclose(user_defined[name], column, atol=1e-8, err_msg=name)


def test_an_estimator_that_knows_the_support_beats_the_threshold():
    truth = np.r_[np.ones(3), np.zeros(197)]

    def estimate_on_support(X):
        actual = np.linalg.eigh(X[..., :3].mT @ X[..., :3])[1][..., -1]
        return np.pad(actual, [(0, 0), (0, 197)])

    curve = phase_transition(
        100,
        200,
        [1.0],
        30,
        directions=truth,
        estimator=estimate_on_support,
        level=0.5,
        random_state=0,
    )
    assert curve.overlap.limit[0] == 0
    assert curve.overlap.mean[0] > 0.9
    assert "estimate_on_support" in str(curve)


def test_a_diagram_has_a_curve_for_each_ratio(backend):
    diagram = phase_diagram(
        900, [0.25, 1.0004], [0, 4, 9], 300, backend=backend.backend, random_state=0
    )
    np.testing.assert_array_equal(diagram.ratios, [0.25, 1])
    np.testing.assert_allclose(diagram.thresholds, [0.5, 1])
    table = diagram.table()
    np.testing.assert_allclose(
        table["overlap_limit"], rmt.spike_overlap(table["strength"], table["ratio"])
    )
    np.testing.assert_allclose(table["overlap_mean"], table["overlap_limit"], atol=0.01)
    np.testing.assert_allclose(table["eigenvalue_mean"], table["eigenvalue_limit"], rtol=0.02)
    expected = rmt.spike_fluctuation(9, 900, 225) / 300**0.5
    assert diagram.eigenvalue_se[0, 2] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"estimator": lambda X: X[0, 0]}, ValueError, r"one direction for each matrix.*\(4,\)"),
        ({"estimator": lambda X: np.nan * X[:, 0]}, ValueError, "direction with NaN"),
        ({"estimator": lambda X: 0 * X[:, 0]}, ValueError, "one of zeros"),
        ({"estimator": lambda X: None}, TypeError, "must return an array"),
        ({"estimator": "pca"}, TypeError, "must be a function"),
        ({"estimator": np.sum, "method": "banded"}, ValueError, "never forms the data"),
        ({"noise_variances": [1, -2, 1, 1]}, ValueError, "noise_variances holds -2"),
        ({"noise_variances": [1, 2]}, ValueError, "2 entries, and n_features=4"),
        ({"noise_variances": [1] * 4, "method": "banded"}, ValueError, "needs white noise"),
        ({"model": "wigner"}, ValueError, "A Wigner matrix is square"),
        ({"model": "wigner", "n_features": 9, "center": True}, ValueError, "no such Wigner"),
        ({"model": "wishart"}, ValueError, "model='wishart' must be one of"),
        ({"n_features": None}, (TypeError, ValueError), "n_features=None"),
        ({"beta": 4}, ValueError, "beta=4"),
        ({"directions": 5}, ValueError, "directions=5 exceeds"),
        ({"directions": [1, 0]}, ValueError, r"shape \(1, 4\)"),
        ({"directions": [0, 0, 0, 0]}, ValueError, "not zero"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        phase_transition(**{"n_samples": 9, "n_features": 4, "n_trials": 5, **arguments})


def test_float32_keeps_the_eigenvalues_under_an_outlying_variance():
    options = {"noise_variances": np.r_[1e8, np.ones(19)], "n_eigenvalues": 4, "random_state": 0}
    single, double = (
        simulate_spiked(10, 20, 0, 5, dtype=dtype, **options) for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(single.eigenvalues, double.eigenvalues, rtol=1e-5)


def test_an_estimator_gets_the_dtype_asked_for_at_any_strength():
    seen = set()

    def get_first_row(X):
        seen.add(X.dtype.name)
        return X[:, 0]

    phase_transition(5, 3, [1e4], 2, estimator=get_first_row, dtype="float32", level=0.5)
    assert seen == {"float32"}


def test_scores_of_zero_have_no_left_overlap():
    curve = phase_transition(
        4,
        2,
        [0],
        2,
        model="signal",
        noise=lambda _, shape: np.zeros(shape),
        estimator=lambda X: np.ones((len(X), 2)),
    )
    np.testing.assert_array_equal(curve.left_overlaps, 0)


def test_a_diagram_refuses_a_ratio_that_would_overflow():
    with pytest.raises(ValueError, match="ratios"):
        phase_diagram(20, [1e308])


@pytest.mark.parametrize(
    ("options", "message"),
    [("--d 2 --noise-variances 1 2 30", "3 levels"), ("--d 0 --diagram", "neither --d")],
)
def test_the_command_refuses_options_that_it_would_drop(options, message, capsys):
    assert main(["phase", "--n", "20", "--trials", "2", *options.split()]) != 0
    assert message in capsys.readouterr().err
