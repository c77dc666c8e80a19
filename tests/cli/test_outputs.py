"""A write that fails names the user's path and the cause, and leaves what was there."""

import errno
import io
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from karhunen import PCA, save
from karhunen.cli import main

resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")

EMBED = "embed X.npy --method pca"
PHASE = "phase --n 9 --d 4 --trials 3"
BENCH = "bench --workloads PCA --backends numpy --scale 0.01 --sizes 1 --rounds 1"
WRITERS = [
    *(f"{EMBED} --out out.{suffix}" for suffix in ("npy", "csv", "tsv", "parquet")),
    *(f"{EMBED} --plot out.{suffix}" for suffix in ("png", "pdf", "svg")),
    f"{EMBED} --save-model out.npz",
    "transform model.npz X.npy --out out.csv",
    f"{PHASE} --out out.csv",
    f"{PHASE} --plot out.png",
    f"{BENCH} --out out.json",
]


@pytest.fixture(autouse=True)
def _inputs(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", X := rng.normal(size=(1000, 3)))
    save(PCA(2).fit(X), "model.npz")
    yield
    plt.close("all")


@contextmanager
def limit_file_size(n_bytes):
    """Writes fail partway, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("command", WRITERS)
def test_a_write_that_fails_partway(capsys, monkeypatch, command):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = command.split()[-1]
    Path(name).write_text("earlier")
    before = read_directory()
    with limit_file_size(200):
        status = main(command.split())
    assert status == 1
    assert capsys.readouterr().err == f"karhunen: error: cannot write {name}: File too large\n"
    assert read_directory() == before


def test_of_several_outputs_the_one_that_failed_is_named(capsys):
    before = read_directory()
    with limit_file_size(10_000):
        status = main(f"{EMBED} --out out.csv --save-model out.npz".split())
    assert status == 1
    assert "cannot write out.csv" in capsys.readouterr().err
    assert read_directory() == before


@pytest.mark.parametrize(
    ("step", "code"),
    [
        ("os.fsync", errno.ENOSPC),
        ("pathlib.Path.touch", errno.EACCES),
        ("pathlib.Path.replace", errno.EPERM),
    ],
)
def test_a_failure_before_or_after_the_write(monkeypatch, capsys, step, code):
    def raise_os_error(*_, **__):
        raise OSError(code, os.strerror(code), "a temporary name")

    before = read_directory()
    monkeypatch.setattr(step, raise_os_error)
    assert main(f"{EMBED} --out out.csv".split()) == 1
    assert f"cannot write out.csv: {os.strerror(code)}\n" in capsys.readouterr().err
    assert read_directory() == before


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_during_a_write_leaves_no_file(monkeypatch, name):
    before, number = read_directory(), signal.Signals[name]
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(number))
    previous_handler = signal.signal(number, signal.SIG_DFL)
    try:
        assert main(f"{EMBED} --out out.csv --save-model out.npz".split()) == 130
        assert read_directory() == before
        assert signal.signal(number, signal.SIG_IGN) == signal.SIG_DFL  # As under nohup.
        assert main(f"{EMBED} --out out.csv".split()) == 0
    finally:
        signal.signal(number, previous_handler)


def test_a_refused_model_keeps_the_scores_and_names_the_option(monkeypatch, capsys):
    def save_if_allowed(model, path, **keywords):
        if keywords != {"include_rows": True}:
            raise ValueError("Pass include_rows=True.")
        save(model, path)

    monkeypatch.setattr("karhunen.save", save_if_allowed)
    command = f"{EMBED} --out out.npy --save-model out.npz".split()
    assert main(command) == 1
    assert "out.npz was not saved. Pass --include-rows. Wrote out.npy." in capsys.readouterr().err
    assert sorted(read_directory()) == ["X.npy", "model.npz", "out.npy"]
    np.testing.assert_allclose(np.load("out.npy"), PCA(2).fit_transform(np.load("X.npy")))
    assert main([*command, "--include-rows"]) == 0
    assert "out.npz" in read_directory()


def test_save_names_its_path_and_keeps_the_error_number():
    model = PCA(2).fit(np.load("X.npy"))
    with (
        pytest.raises(OSError, match=r"^cannot write out.npz: File too") as raised,
        limit_file_size(200),
    ):
        save(model, "out.npz")
    assert raised.value.errno == errno.EFBIG


def test_a_summary_that_cannot_be_written(monkeypatch, capsys):
    with Path("log").open("w") as log, monkeypatch.context() as patch, limit_file_size(10):
        patch.setattr(sys, "stdout", log)
        status = main(EMBED.split())
    assert status == 1
    assert "cannot write the summary to standard output: File too" in capsys.readouterr().err


def test_a_summary_in_a_narrow_encoding(monkeypatch):
    Path("in.csv").write_text("α,b\n1,2\n3,7\n4,1\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["embed", "in.csv", "--method", "pca"]) == 0
    assert rb"Columns used: \u03b1, b" in stdout.buffer.getvalue()
