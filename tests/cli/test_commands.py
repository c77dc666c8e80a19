import os
import subprocess
import sys
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
import reference as ref

from karhunen import (
    KernelPCA,
    NystromKernelPCA,
    Ridge,
    phase_diagram,
    phase_transition,
    sample_spiked,
    save,
)
from karhunen.cli import main
from karhunen.cli._arguments import METHODS


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = ref.draw_clusters(rng, 300, 5).astype(np.float32)
    np.save("X.npy", X)
    return X


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_it_writes_the_estimators_scores(X, capsys, name):
    assert main(f"embed X.npy --out Z.npy -k 3 -m 80 --backend {name}".split()) == 0
    model = NystromKernelPCA(3, n_landmarks=80, random_state=0)
    ref.assert_rounding(np.load("Z.npy"), model.fit_transform(X), np.float32)
    summary = capsys.readouterr().out
    assert f"300 x 5, in float32 on {name}" in summary
    assert f"{model.explained_variance_ratio_[0]:.1%}" in summary


def test_exact_method_and_kernel_options(X):
    options = "--method kernel-pca --kernel poly --gamma 0.1 --degree 2 --coef0 3 --dtype float64"
    assert main(f"embed X.npy -o Z.npy {options} --memory-budget 50MiB".split()) == 0
    model = KernelPCA(kernel="poly", gamma=0.1, degree=2, coef0=3)
    np.testing.assert_array_equal(np.load("Z.npy"), model.fit_transform(X.astype(np.float64)))


@pytest.mark.parametrize(("stored", "used"), [("uint8", "float32"), ("int64", "float64")])
def test_integers_take_the_narrowest_exact_float(X, stored, used):
    np.save("X.npy", (10 * X + 100).astype(stored))
    assert main(["embed", "X.npy", "--out", "Z.npy"]) == 0
    assert np.load("Z.npy").dtype == used


def test_the_example_needs_no_file(capsys):
    assert main(["embed", "--example", "digits"]) == 0
    assert "digits: 1,797 x 64" in capsys.readouterr().out


def test_it_says_when_to_add_landmarks(X, capsys):
    assert main(["embed", "X.npy", "-m", "3"]) == 0
    assert "Set --max-error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy", "cannot read missing.npy: No such file"),
        ("table.mtx", "table.mtx must be a .csv, .tsv, .parquet, .npy"),
        ("cut.npy", "cut.npy is not a complete .npy file"),
        ("empty.npy", "empty.npy is not a complete .npy file"),
        ("pickled.npy", "pickled.npy is not a complete .npy file"),
        ("nan.npy", "NaN, first at row 0, column 1"),
        ("flat.npy", "must be a 2-D array"),
        ("X.npy -k 999", "n_components=999 exceeds n_samples=300"),
        ("X.npy --backend tpu", "backend='tpu'"),
        ("X.npy --memory-budget 10K", "the budget is 10.0 KiB"),
        ("X.npy --out X.npy", "is the input"),
        ("X.npy --out Z.doc", "must name a .npy or .csv"),
        ("X.npy --perplexity 5", "--perplexity cannot be used with --method nystrom"),
        ("X.npy --color a", "which X.npy lacks"),
        ("X.npy --out nowhere/Z.npy", "cannot write nowhere/Z.npy: its directory does not exist"),
    ],
)
def test_an_error_is_one_line_and_touches_no_file(X, tmp_path, capsys, arguments, message):
    np.savetxt("table.mtx", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "X.npy").read_bytes()[:-9])
    (tmp_path / "empty.npy").touch()
    np.save("pickled.npy", np.array([[{}]]))
    np.save("nan.npy", [[1, np.nan], [2, 3]])
    np.save("flat.npy", X[0])
    np.save("Z.npy", [1])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert main(["embed", "--out", "Z.npy", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_interrupt_is_clean(X, tmp_path, capsys, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(NystromKernelPCA, "fit_transform", raise_interrupt)
    assert main(["embed", "X.npy", "--out", "Z.npy"]) == 130
    assert capsys.readouterr().err == "karhunen: interrupted\n"
    assert [path.name for path in tmp_path.iterdir()] == ["X.npy"]


def test_phase_writes_the_picture_and_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--n 60 --d 20 --strengths 0 3 --trials 50 --plot out.png --out table.csv"
    assert main(["phase", *options.split()]) == 0
    expected = phase_transition(60, 20, [0, 3], 50, random_state=0)
    assert str(expected) in capsys.readouterr().out
    table = np.genfromtxt("table.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["overlap_q90"], expected.overlap.quantiles[-1])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ("--model wigner --beta 2", partial(phase_transition, 20, model="wigner", beta=2)),
        (
            "--d 4 --noise-variances 1 3",
            partial(phase_transition, 20, 4, noise_variances=[1, 1, 3, 3]),
        ),
        ("--model signal --ratios 0.5 2", partial(phase_diagram, 20, [0.5, 2], model="signal")),
    ],
)
def test_phase_reaches_the_models_and_the_diagram(tmp_path, monkeypatch, capsys, options, call):
    monkeypatch.chdir(tmp_path)
    assert main(["phase", *f"--n 20 --strengths 0 3 --trials 9 -o t.csv {options}".split()]) == 0
    expected = call(strengths=[0, 3], n_trials=9, random_state=0)
    assert str(expected) in capsys.readouterr().out
    table = np.genfromtxt("t.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["overlap_mean"], expected.table()["overlap_mean"])


def test_phase_gives_no_limit_for_noise_without_a_fourth_moment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--n 20 --d 5 --strengths 0 3 --trials 5 --noise student-t --df 3 --out table.csv"
    assert main(["phase", *options.split()]) == 0
    assert "limit" not in capsys.readouterr().out
    table = np.genfromtxt("table.csv", delimiter=",", names=True)
    empty = [name for name in table.dtype.names if np.isnan(table[name]).all()]
    assert empty == ["eigenvalue_limit", "overlap_limit"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--strengths -1 --plot a.png", "strengths holds -1"), ("--plot a.doc", ".png or .pdf")],
)
def test_a_failed_phase_leaves_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["phase", "--n", "9", "--d", "4", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_embeds_plots_saves_and_reapplies(X, tmp_path, capsys, method):
    own = {"tsne": "--max-iter 20", "isomap": "--disconnected bridge"}.get(method, "")
    files = "-o Z.npy --plot Z.png --save-model M.npz"
    assert main(f"embed X.npy --method {method} --backend torch {files} {own}".split()) == 0
    assert METHODS[method] in capsys.readouterr().out
    assert (tmp_path / "Z.png").read_bytes().startswith(b"\x89PNG")
    plt.close("all")
    assert main(["transform", "M.npz", "X.npy", "-o", "again.npy"]) == (method == "tsne")
    if method != "tsne":
        ref.assert_rounding(np.load("again.npy"), np.load("Z.npy"), np.float32)


def test_a_saved_regression_predicts(X):
    save(model := Ridge().fit(X, X[:, 0]), "M.npz")
    assert main(["transform", "M.npz", "X.npy", "-o", "y.csv"]) == 0
    np.testing.assert_allclose(np.loadtxt("y.csv", skiprows=1), model.predict(X), rtol=1e-6)


def test_rank(X, capsys):
    np.save("X.npy", sample_spiked(300, 40, [9, 5], random_state=0).X)
    assert main(["rank", "X.npy", "--method", "tracy-widom"]) == 0
    assert "Rank 2 by the 'tracy-widom' rule" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    code = "import sys, karhunen.cli as c; c.build_parser().format_help()"
    code += "; assert 'numpy' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code], check=True, env={"PYTHONPATH": os.pathsep.join(sys.path)}
    )
