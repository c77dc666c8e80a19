"""Times are for a whole run of karhunen, and for the same number of trials of a peer's loop."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import scipy.linalg
from speed_targets import assert_lower_bound, assert_upper_bound, mark_known_miss

from karhunen import phase_diagram, phase_transition, simulate_spiked, simulate_wigner
from karhunen.bench.workloads import draw_and_eigh


def solve_band_with_scipy(rng, n, d, spikes):
    """Truncate the band at the usual size, without checking the truncation error."""
    r = len(spikes)
    size = min(d - r, round(12 * np.cbrt(r * r * d)))
    i, U = np.arange(size), np.zeros((r + 1, size))
    U[0], U[r] = np.sqrt(rng.chisquare([n - i, d - r - i]))
    U[1:r] = rng.standard_normal((r - 1, size))
    for column, spike in enumerate(spikes):
        U[np.arange(column + 1), column - np.arange(column + 1)] *= (1 + spike) ** 0.5
    bands = np.zeros((r + 1, size))
    for j in range(r + 1):
        for b in range(j + 1):
            bands[r - b, j:] += U[j, : size - j] * U[j - b, : size - j] / n
    top = {"select": "i", "select_range": (size - r, size - 1), "check_finite": False}
    if r == 1:
        values, vectors = scipy.linalg.eigh_tridiagonal(bands[1], bands[0, 1:], **top)
    else:
        values, vectors = scipy.linalg.eig_banded(bands, **top)
    return values, vectors[:r] ** 2


@pytest.mark.parametrize(
    ("n", "d", "spikes", "noise", "trials", "loop_trials", "target"),
    [
        pytest.param(300, 100, [0.58], "gaussian", 200_000, 500, 200, id="300x100"),
        pytest.param(2000, 1000, [0.71], "gaussian", 100_000, 5, 5000, id="2000x1000"),
        pytest.param(2000, 1000, [3, 1, 0.4], "gaussian", 10_000, 5, 300, id="three-spikes"),
        pytest.param(
            *(2000, 1000, [0.71], "rademacher", 32, 5, 3),
            id="rademacher",
            marks=mark_known_miss("2.6x: non-Gaussian noise needs dense trials"),
        ),
        pytest.param(300, 100, [0.58], "rademacher", 2000, 500, 2, id="rademacher-300x100"),
    ],
)
def test_spiked(timer, n, d, spikes, noise, trials, loop_trials, target):
    """A single spike sits at the threshold, where the solvers are slowest."""
    rng = np.random.default_rng(0)
    draws = timer.measure_karhunen(
        lambda: simulate_spiked(n, d, spikes, trials, noise=noise, random_state=0)
    )
    timer.add_note(f"{timer.seconds / trials * 1e6:.1f} µs a trial")

    def measure_loop(name, trial, count):
        return timer.measure_peer(
            name, lambda: [trial() for _ in range(count)], repeats=trials / count
        )

    ratio = measure_loop(
        "draw and eigh", lambda: draw_and_eigh(rng, n, d, spikes, noise), loop_trials
    )
    if noise == "gaussian":
        assert (
            measure_loop("SciPy loop", lambda: solve_band_with_scipy(rng, n, d, spikes), 300) >= 3
        )
        expected = np.mean([solve_band_with_scipy(rng, n, d, spikes)[0] for _ in range(300)], 0)
        np.testing.assert_allclose(draws.eigenvalues.mean(0), expected[::-1], rtol=0.01)
    assert_lower_bound(ratio, target)


def test_a_million_by_half_a_million(timer):
    def run_simulation():
        return simulate_spiked(1_000_000, 500_000, 0.71, 10_000, random_state=0)

    timer.measure_karhunen(run_simulation, rounds=3)
    assert timer.measure_scratch(run_simulation) <= 2**30


@mark_known_miss("0.82 s: the χ draws take a third, and short operations contend for the GIL")
def test_a_whole_curve(timer):
    timer.measure_karhunen(lambda: phase_transition(300, 100, n_trials=10_000, random_state=0))
    assert_upper_bound(timer.seconds, 0.6)


def test_a_diagram(timer):
    timer.measure_karhunen(lambda: phase_diagram(300, random_state=0), rounds=3)
    assert timer.seconds <= 5


def solve_dense_wigner(rng):
    G = rng.standard_normal((1000, 1000))
    W = (G + G.T) / 2000**0.5
    W[0, 0] += 1
    return np.linalg.eigh(W)


def solve_dense_signal(rng):
    X = rng.standard_normal((2000, 1000))
    X[0, 0] += (2000 * 0.71) ** 0.5
    return np.linalg.eigh(X.T @ X / 2000)


def solve_dense_complex(rng):
    X = rng.standard_normal((2000, 2000)).view(np.complex128) / 2**0.5
    X[:, 0] *= 1.71**0.5
    return np.linalg.eigh(X.conj().T @ X / 2000)


@pytest.mark.parametrize(
    ("simulate", "peer"),
    [
        pytest.param(partial(simulate_wigner, 1000, 1), solve_dense_wigner, id="wigner"),
        pytest.param(
            partial(simulate_spiked, 2000, 1000, 0.71, model="signal"),
            solve_dense_signal,
            id="signal",
        ),
        pytest.param(
            partial(simulate_spiked, 2000, 1000, 0.71, beta=2), solve_dense_complex, id="complex"
        ),
    ],
)
def test_other_models(timer, simulate, peer):
    trials = 100_000
    timer.measure_karhunen(lambda: simulate(trials, random_state=0))
    timer.add_note(f"{timer.seconds / trials * 1e6:.1f} µs a trial")
    rng = np.random.default_rng(0)
    assert timer.measure_peer("draw and eigh", partial(peer, rng), repeats=trials) >= 5000


FIRST_CALL = """
import time
from karhunen import phase_transition

times = []
for _ in range(4):
    began = time.perf_counter()
    phase_transition(300, 100, random_state=0)
    times.append(time.perf_counter() - began)
print(times[0] - min(times[1:]))
"""


@mark_known_miss("0.07 s: the first call loads SciPy's BLAS")
def test_the_first_call_in_a_process(timer):
    extras = []
    timer.measure_karhunen(
        lambda: extras.append(float(subprocess.check_output([sys.executable, "-c", FIRST_CALL])))
    )
    timer.add_note(f"the first call takes {np.median(extras):.3f} s more")
    assert_upper_bound(np.median(extras), 0.05)
