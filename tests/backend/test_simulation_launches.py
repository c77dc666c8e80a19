"""Monte Carlo on a GPU: its launches, and the law of the draws that it makes there."""

from dataclasses import replace

import pytest
from scipy import stats

from karhunen import asarray, config_context, simulate_spiked
from karhunen._backend import get_backend_by_name

SHRINK = 50


# With no spike, the most trials reach the cut of their matrix and have to be continued.
@pytest.mark.parametrize("spike", [0.0, 0.71])
def test_a_million_trials_take_at_most_12000_launches(gpu, monkeypatch, spike):
    """A fiftieth of the trials, on a card a fiftieth the size, takes the same blocks and solvers.

    The cost of a launch shrinks too, since it decides the solver for a given number of trials.
    """
    backend = get_backend_by_name(gpu.name)
    profile = backend.profile
    sizes = ("tile_bytes", "banded_seed_block_bytes", "banded_chunk_entries")
    smaller = {name: getattr(profile, name) // SHRINK for name in sizes}
    smaller["launch_microseconds"] = profile.launch_microseconds / SHRINK
    monkeypatch.setattr(type(backend), "profile", replace(profile, **smaller))
    trials = 1_000_000 // SHRINK
    with (
        config_context(memory_budget=39 * 2**30 // SHRINK),
        gpu.counters.count_operations() as counts,
    ):
        simulate_spiked(2000, 1000, spike, trials, backend=gpu.name, random_state=0)
    assert 0 < counts["launches"] <= 12_000


def test_launches_do_not_grow_with_the_trials(gpu):
    for trials in (20_000, 200_000):
        with gpu.counters.count_operations() as counts:
            simulate_spiked(60, 30, 0.7, trials, backend=gpu.name, random_state=0)
        assert 0 < counts["launches"] <= 15_000
        assert counts["syncs"] <= 100
        assert counts["downloaded"] < 400


@pytest.mark.parametrize("noise", ["gaussian", "rademacher", "student-t"])
def test_gpu_draws_have_the_hosts_law(gpu, noise):
    there = simulate_spiked(12, 5, [2, 1], 9000, noise=noise, backend=gpu.name, random_state=0)
    here = simulate_spiked(12, 5, [2, 1], 9000, noise=noise, random_state=0)
    actual = asarray(there.eigenvalues, "numpy")
    assert stats.ks_2samp(actual, here.eigenvalues).pvalue.min() > 1e-3
