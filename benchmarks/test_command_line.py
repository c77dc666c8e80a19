"""The command on wide and tall CSV files, from the start of Python to the written scores."""

import os
import subprocess
import sys
from functools import partial

import numpy as np


def write_table(path, n, d):
    X = np.random.default_rng(0).standard_normal((n, d))
    names = ",".join(f"gene{j}" for j in range(d))
    np.savetxt(path, X, "%.6f", ",", header=names, comments="")
    return path


def run_embed(path, *options):
    command = [sys.executable, "-m", "karhunen", "embed", path, *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    out = ["--out", path.with_name("scores.csv")]
    subprocess.run([*command, *out], check=True, env=environment, stdout=subprocess.DEVNULL)


def test_wide_csv(timer, tmp_path):
    small, large = (write_table(tmp_path / f"{d}.csv", 50, d) for d in (20_000, 200_000))
    timer.measure_karhunen(partial(run_embed, small), rounds=3)
    assert timer.seconds <= 4
    assert timer.measure_peer("ten times the columns", partial(run_embed, large), 1) <= 12


def test_tall_csv(timer, tmp_path):
    small, large = (write_table(tmp_path / f"{n}.csv", n, 30) for n in (100_000, 1_000_000))
    timer.measure_karhunen(partial(run_embed, small, "--method", "pca"), rounds=2)
    ratio = timer.measure_peer(
        "ten times the rows", partial(run_embed, large, "--method", "pca"), 1
    )
    assert ratio <= 12
