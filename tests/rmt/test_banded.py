"""The fast solver against dense `eigh`, on the very same banded matrices."""

import numpy as np
import pytest
from scipy import stats

from karhunen._backend import HOST, RandomSampler
from karhunen._execution.planner import Budget
from karhunen.rmt._simulation import banded as banded_model
from karhunen.rmt._simulation import banded_eigh
from karhunen.rmt._simulation.banded import CovarianceForm
from karhunen.rmt._simulation.model import SpikedModel, Trials

MODELS = {
    "strong": (300, 100, [8], 1),
    "threshold": (300, 100, [3**-0.5], 1),
    "no spike": (300, 100, [0], 1),
    "wide": (40, 150, [2], 3),
    "equal spikes": (240, 120, [2, 2, 2], 3),
    "mixed spikes": (50, 90, [1e4, 1.3, 0], 5),
    "every eigenvalue": (6, 4, [1, 1, 1, 1], 4),
    "one sample": (1, 9, [3], 1),
}


def create_trials(backend, n, d, spikes, k, count):
    return Trials(
        backend, SpikedModel("covariance", n, d), np.array([spikes], float), count, k, seed=0
    )


def solve_dense_reference(U, n, d, spikes, k):
    """From U written out in full, with none of the library's code."""
    rows, width, count = U.shape
    full = np.zeros((count, rows, rows + width + d))
    for j in range(width):
        full[:, np.arange(rows), np.arange(rows) + j] = U[:, j].T
    full = full[:, :n, : min(d, rows + width - 1)]
    full[..., : len(spikes)] *= np.sqrt(1 + np.array(spikes))
    values, vectors = np.linalg.eigh(full.mT @ full / n)
    return values[:, : -k - 1 : -1], np.diagonal(vectors[..., ::-1], axis1=1, axis2=2)[
        :, : len(spikes)
    ] ** 2


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_dense_eigh_on_every_backend(backend, monkeypatch, name):
    (n, d, spikes, k), count = MODELS[name], 150
    monkeypatch.setattr(banded_eigh, "_is_dense_cheaper", lambda *_: False)
    dense_calls, dense = [], banded_eigh._dense_eigh
    monkeypatch.setattr(
        banded_eigh, "_dense_eigh", lambda *a: dense_calls.append(a[1].shape[2]) or dense(*a)
    )
    trials = create_trials(backend.backend, n, d, spikes, k, count)
    U = CovarianceForm(trials).draw_rows(
        HOST.make_sampler(1), slice(0, min(d, n + len(spikes))), count
    )
    with backend.backend.enter_scope():
        bands = (
            CovarianceForm(trials)
            .build_band(backend.to_device(U), trials.get_strengths(slice(0, count)).mT)
            .bands
        )
        values, vectors = map(backend.to_numpy, banded_eigh.banded_eigh(backend.backend, bands, k))
    exact, overlaps = solve_dense_reference(U, n, d, spikes, k)
    np.testing.assert_allclose(values.T, exact, atol=1e-13 * exact.max(), rtol=0)
    np.testing.assert_allclose(np.diagonal(vectors)[:, : len(spikes)] ** 2, overlaps, atol=1e-8)
    assert sum(dense_calls) <= 2  # The recurrences did the work.


@pytest.mark.parametrize("guess", [None, 6])
@pytest.mark.parametrize("name", ["strong", "threshold", "no spike", "equal spikes"])
def test_cutting_and_continuing_give_the_whole_matrixs_answer(backend, monkeypatch, name, guess):
    (n, d, spikes, k), count = MODELS[name], 40
    trials = create_trials(backend.backend, n, d, spikes, k, count)
    U = CovarianceForm(trials).draw_rows(HOST.make_sampler(1), slice(0, d), count)
    # Serve each trial's rows from U, as if its generator had drawn them.
    monkeypatch.setattr(Trials, "derive_seed", lambda _, trial, *key: trial)
    monkeypatch.setattr(type(HOST), "make_sampler", lambda self, trial: (self, trial))
    monkeypatch.setattr(type(backend.backend), "make_sampler", lambda self, trial: (self, trial))
    monkeypatch.setattr(
        CovarianceForm,
        "draw_rows",
        lambda _, stream, rows, size: stream[0].asarray(U[rows, :, stream[1] : stream[1] + size]),
    )
    if guess:
        monkeypatch.setattr(banded_model, "_estimate_row_count", lambda *_: guess)
    model = banded_model.BandedMethod(trials, Budget(2**30))
    assert model.size < d
    with backend.backend.enter_scope():
        values, overlaps = map(backend.to_numpy, model.run_trials(slice(0, count)))
    exact = solve_dense_reference(U, n, d, spikes, k)
    np.testing.assert_allclose(values, exact[0], rtol=1e-13)
    np.testing.assert_allclose(overlaps, exact[1], atol=1e-9)


@pytest.mark.parametrize(("n", "d", "k"), [(10, 12, 10), (10**9, 100, 2)])
def test_small_eigenvalues_with_a_huge_spike(monkeypatch, n, d, k):
    monkeypatch.setattr(banded_eigh, "_is_dense_cheaper", lambda *_: False)
    trials = create_trials(HOST, n, d, [1e8, 0], k, 1500)
    U = CovarianceForm(trials).draw_rows(HOST.make_sampler(1), slice(0, d), 1500)
    with HOST.enter_scope():
        bands = CovarianceForm(trials).build_band(U, trials.get_strengths(slice(0, 1500)).mT).bands
        values, vectors = banded_eigh.banded_eigh(HOST, bands, k)
    exact, overlaps = solve_dense_reference(U, n, d, [1e8, 0], k)
    np.testing.assert_allclose(values.T, exact, atol=1e-6)  # The reference's own rounding.
    np.testing.assert_allclose(vectors[1, 1] ** 2, overlaps[:, 1], atol=1e-4)


def test_repeated_eigenvalues_fall_to_the_dense_solver(monkeypatch):
    monkeypatch.setattr(banded_eigh, "_is_dense_cheaper", lambda *_: False)
    bands = np.zeros((5, 2, 3))
    bands[:, 0] = [[2, 1, 0], [2, 2, 0], [1, 3, 0], [0, 4, 0], [0, 5, 0]]
    with HOST.enter_scope():
        np.testing.assert_allclose(
            banded_eigh.banded_eigh(HOST, bands, 2)[0], [[2, 5, 0], [2, 4, 0]]
        )


@pytest.mark.parametrize("sampler", ["its own", "portable"])
@pytest.mark.parametrize("degrees", [1, 2, 7, 1e6])
def test_chi_square_draws(backend, sampler, degrees):
    with backend.backend.enter_scope():
        draws = backend.backend.make_sampler(0)
        sample = (
            type(draws).draw_chi_square if sampler == "its own" else RandomSampler.draw_chi_square
        )
        values = backend.to_numpy(sample(draws, backend.to_device([[degrees], [3.0]]), (2, 50_000)))
    assert stats.kstest(values[0], stats.chi2(degrees).cdf).pvalue > 1e-3
    assert stats.kstest(values[1], stats.chi2(3).cdf).pvalue > 1e-3
