"""The rounds and their statistics, on a clock that the tests control."""

import itertools
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from karhunen import bench
from karhunen._backend import HOST
from karhunen.bench import rounds
from karhunen.bench.intervals import RUN_DEVIATION
from karhunen.bench.rounds import Implementation, StoppingRule, run_interleaved


def make_implementation(clock, seconds, name="a", log=None):
    """A warmed-up implementation whose calls take these times, over and over."""
    costs = itertools.cycle(seconds)

    def run_call():
        clock.advance_time(next(costs))
        if log is not None:
            log.append(name)

    implementation = Implementation(name, HOST, run_call, ())
    implementation.warm_up(())
    return implementation


def test_each_round_visits_every_workload_and_the_order_alternates(clock):
    log = []
    a, b, c = (make_implementation(clock, [1], name, log) for name in "abc")
    run_interleaved([[[a, b]], [[c]]], StoppingRule(3, 0.05, 1))
    assert "".join(log[3:]) == "abc" + "bac" + "abc"
    assert a.rounds == [[1]] * 3


def test_rounds_go_on_until_the_interval_is_narrow(clock, rng):
    steady, noisy, baseline = (
        make_implementation(clock, rng.lognormal(0, sd, 999)) for sd in (0, 0.2, 0)
    )
    run_interleaved([[[steady]], [[noisy, baseline]]], StoppingRule(None, 0.05, 1e9))
    assert len(steady.rounds) == 8
    assert 30 < len(noisy.rounds) == len(baseline.rounds) < 300
    assert noisy.compute_margin() <= 0.05


@pytest.mark.parametrize(("seconds", "cost", "count"), [(20.5, 1, 21), (0.1, 1, 3), (0.1, 9, 1)])
def test_rounds_stop_when_time_is_up(clock, seconds, cost, count):
    implementation = make_implementation(clock, [0.75 * cost, 1.25 * cost])
    clock.advance_time(1000)  # Preparing does not count.
    run_interleaved([[[implementation]]], StoppingRule(None, 1e-6, seconds if cost == 1 else -1))
    assert len(implementation.rounds) == count


def test_a_narrow_interval_is_not_trusted_before_ten_seconds(clock):
    implementation = make_implementation(clock, [0.25])
    run_interleaved([[[implementation]]], StoppingRule(None, 0.05, 1e9))
    assert len(implementation.rounds) == 40


def test_a_short_call_is_warmed_up_and_repeated_in_each_round(clock):
    implementation = make_implementation(clock, [0.02, 0.05, 0.008, 0.008, 0.008])
    implementation.run_round()
    assert implementation.rounds == [pytest.approx([0.008] * 3)]


def test_queued_work_counts_for_the_step_that_queued_it(clock, monkeypatch):
    queue = [100]  # Left by an earlier call.

    def synchronize():
        clock.advance_time(sum(queue))
        queue.clear()

    gpu = SimpleNamespace(is_gpu=True, synchronize=synchronize, enter_device=nullcontext)
    monkeypatch.setattr(rounds, "asarray", lambda *_: queue.append(3))
    implementation = Implementation("a", gpu, lambda _: queue.append(7), [None])
    implementation.warm_up([None])
    run_interleaved([[[implementation]]], StoppingRule(2, 0.05, 1))
    assert (implementation.rounds, implementation.transfers) == ([[7], [7]], [3, 3])


def test_a_failure_in_a_later_round_does_not_stop_the_others(clock):
    class DriverError(Exception):
        pass

    def run_call():
        clock.advance_time(1)
        if clock.now > 4:
            raise DriverError("illegal\n address")

    failing, other = Implementation("b", HOST, run_call, ()), make_implementation(clock, [1])
    run_interleaved([[[failing, other]]], StoppingRule(5, 0.05, 1))
    assert (failing.failure, len(other.rounds)) == ("illegal address", 5)


def test_the_next_library_waits_for_spinning_threads(clock, monkeypatch):
    monkeypatch.setattr(rounds, "_MAX_POLLS", 30)
    rounds.time.sleep = clock.advance_time
    rounds.time.process_time = lambda: min(clock.now, 0.1)
    rounds.wait_for_idle_threads()
    assert clock.now == pytest.approx(0.11)


def simulate_report(rng, jobs, count, noise, factor=1, between_runs=0.03):
    """A report whose times differ from run to run, with one round in 12 disturbed."""
    measurements = []
    for rows in range(1, jobs + 1):
        times = factor * rng.lognormal(0, between_runs) * rng.lognormal(0, noise, count)
        times *= np.where(rng.random(count) < 1 / 12, 2, 1)
        timed = {"seconds": np.median(times), "timings": times[:, None].tolist()}
        measurements.append(bench.Measurement("PCA", "numpy", False, rows, 2, **timed))
    return bench.Report(measurements, "float32", {})


@pytest.mark.parametrize(("count", "noise"), [(1, 0.03), (3, 0.2), (8, 0.01), (8, 0.2), (40, 0.05)])
def test_the_interval_of_a_ratio_covers_the_truth(count, noise, rng):
    old, new = (simulate_report(rng, 300, count, noise, factor) for factor in (1, 2))
    covered = [change.low <= 2 <= change.high for change in new.compare(old).changes]
    assert np.mean(covered) >= (0.93 if count > 1 else 0.8)  # One round can be a disturbed one.


def run_under_load(clock, rng, factor, load, machine=None):
    """A run of a call that takes `factor` seconds when the machine is idle."""

    def run_call():
        clock.load = load * rng.lognormal(0, 0.1)
        clock.advance_time(factor * clock.load * rng.lognormal(0, 0.05))

    clock.load = load
    one = Implementation("a", HOST, run_call, ())
    run_interleaved([[[one]]], StoppingRule(25, 0.05, 1))
    timed = {"seconds": np.median(one.rounds), "control_timings": one.calibration_times}
    m = bench.Measurement("PCA", "numpy", False, 9, 2, timings=one.rounds, **timed)
    return bench.Report([m], "float32", machine or {})


@pytest.mark.parametrize("load", [0.7, 1, 1.4])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (1.3, "slower"), (0.7, "faster")])
def test_the_machines_load_neither_makes_nor_hides_a_change(clock, rng, load, factor, verdict):
    old = run_under_load(clock, rng, 1, 1)
    (change,) = run_under_load(clock, rng, factor, load).compare(old).changes
    assert change.verdict == verdict
    assert change.low < factor < change.high
    assert change.load == pytest.approx(load, rel=0.12)


@pytest.mark.parametrize("fact", ["CPU", "numpy", "threads", "karhunen", "torch"])
def test_a_change_that_slows_the_control_too_is_not_taken_for_load(clock, rng, fact):
    old, new = (run_under_load(clock, rng, 1, j, {fact: str(j)}) for j in (1, 2))
    (change,) = new.compare(old).changes
    slows_control = fact not in ("karhunen", "torch")
    assert change.ratio == pytest.approx(2 if slows_control else 1, rel=0.12)
    assert (change.load is None) == slows_control


@pytest.mark.parametrize("busy_cores", [1, 2])
def test_a_program_that_takes_one_of_two_cores_slows_only_a_threaded_call(busy_cores):
    def make_report(seconds, threaded_control, busy_cores):
        timed = {"timings": [[seconds]] * 9, "control_timings": [[1, threaded_control]] * 9}
        m = bench.Measurement("PCA", "numpy", False, 9, 2, seconds=seconds, **timed)
        return bench.Report([replace(m, busy_cores=busy_cores)], "", {"threads": "2"})

    (change,) = make_report(1, 1, busy_cores).compare(make_report(busy_cores, 2, 1)).changes
    assert (change.ratio, change.load) == pytest.approx((1, 1 / busy_cores))


def test_a_gpus_time_is_not_divided_by_the_cpus_control(clock, rng):
    (m,) = run_under_load(clock, rng, 1, 1).measurements
    assert replace(m, is_gpu=True).over_control(0) is None


def test_a_wide_interval_is_not_called_the_same():
    timed = {"seconds": 1.4, "timings": [[1.0]] * 4 + [[1.4]] * 26}
    busy = bench.Report([bench.Measurement("PCA", "numpy", False, 9, 2, **timed)], "", {})
    assert busy.measurements[0].interval[0] < 1.01
    assert [change.verdict for change in busy.compare(busy).changes] == ["unsure"]


@pytest.mark.parametrize("count", [3, 6, 30])
def test_the_interval_of_a_speed_up_covers_the_truth_and_leaves_out_shared_load(count, rng):
    def make_measurement(times):
        timed = {"seconds": np.median(times), "timings": times[:, None].tolist()}
        return bench.Measurement("PCA", "numpy", False, 9, 2, **timed)

    intervals, unpaired = [], []
    for load in rng.lognormal(0, 0.3, (300, count)):
        measurement, peer = (
            make_measurement(j * load * rng.lognormal(0, 0.05, count)) for j in (1, 3)
        )
        intervals.append(measurement.speed_up_interval(peer))
        unpaired.append(peer.estimate().divide_by(measurement.estimate()).compute_margin())
    low, high = np.transpose(intervals)
    assert np.mean((low < 3) & (high > 3)) >= 0.95
    assert np.median(np.sqrt(high / low) - 1) < np.median(unpaired) / 4


def test_a_slowdown_of_30_percent_is_flagged_unless_it_is_tolerated(rng):
    old, new = (simulate_report(rng, 3, 20, 0.03, factor, between_runs=0) for factor in (1, 1.3))
    assert len(new.compare(old).regressions) == 3
    assert not new.compare(old, tolerance=0.5).regressions
    assert sum(change.verdict == "faster" for change in old.compare(new).changes) == 3


def test_a_rerun_of_many_jobs_is_unsure_and_not_slower(rng):
    old, new = (simulate_report(rng, 200, 8, 0.001, between_runs=RUN_DEVIATION) for _ in range(2))
    comparison = new.compare(old, tolerance=0)
    assert any(change.low > 1 for change in comparison.changes)  # By chance alone.
    assert not comparison.regressions
    assert "To settle an unsure one" in str(comparison)
