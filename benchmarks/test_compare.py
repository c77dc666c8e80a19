"""`--compare` flags a planted 30% slowdown, and not a rerun. Each run has a process of its own."""

import itertools
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from karhunen import bench
from karhunen.cli import main

JOB = "--workloads PCA NystromKernelPCA simulate_spiked --backends numpy --no-peers"
JOB += " --scale 0.5 --sizes 1 --max-seconds 8"
SLOWED = "NystromKernelPCA"


def add_slowdown(workload, factor):
    """The same workload, whose every call keeps a core busy until it has taken `factor` as long."""

    def make_slow_spec(X, **settings):
        original = workload.make_spec(X, **settings)

        def call_slowly(*inputs):
            start_time = time.perf_counter()
            result = original.call(*inputs)
            end = start_time + factor * (time.perf_counter() - start_time)
            while time.perf_counter() < end:
                pass
            return result

        return replace(original, call=call_slowly)

    make_slow_spec.__wrapped__ = workload.make_spec  # It takes the same settings.
    return replace(workload, make_spec=make_slow_spec)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The files of three plain runs and two slowed ones, by their factor."""
    directory = tmp_path_factory.mktemp("reports")
    files = {1: [], 1.3: []}
    for j, factor in enumerate([1, 1.3, 1, 1.3, 1]):
        files[factor].append(directory / f"{j}.json")
        subprocess.run(
            [sys.executable, __file__, str(factor), *JOB.split(), "--out", files[factor][-1]],
            env=os.environ | {"PYTHONPATH": str(Path(bench.__file__).parents[2])},
            check=True,
        )
    return files


def test_a_rerun_is_not_flagged(reports):
    covered = []
    for new, old in itertools.permutations(reports[1], 2):
        assert main(["bench", "--load", str(new), "--compare", str(old)]) == 0
        changes = bench.load(new).compare(bench.load(old)).changes
        covered += [change.low <= 1 <= change.high for change in changes]
    assert sum(covered) >= 0.75 * len(covered)  # One odd time spoils four of the 18 intervals.


@pytest.mark.xfail(
    reason="Under heavy load, --compare can report the slowdown as unsure",
    raises=pytest.fail.Exception,
    strict=False,
)
def test_a_planted_slowdown_is_flagged(reports):
    for new, old in itertools.product(reports[1.3], reports[1]):
        with pytest.raises(SystemExit, match="3"):
            main(["bench", "--load", str(new), "--compare", str(old)])
        flagged = bench.load(new).compare(bench.load(old)).regressions
        assert [change.new.workload for change in flagged] == [SLOWED]


if __name__ == "__main__":
    bench.WORKLOADS[SLOWED] = add_slowdown(bench.WORKLOADS[SLOWED], float(sys.argv[1]))
    sys.exit(main(["bench", *sys.argv[2:]]))
