"""A file of distances, square or triangular, gives the embedding of its points."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from karhunen.cli import main

POINTS = np.random.default_rng(0).normal(size=(120, 2)) * [3, 1]
D = cdist(POINTS, POINTS)
LABELS = [f"p{i}" for i in range(len(D))]
MASKS = {
    "square": np.ones_like(D, bool),
    "lower": np.tri(len(D), dtype=bool),
    "lower without diagonal": np.tri(len(D), k=-1, dtype=bool),
    "upper": ~np.tri(len(D), k=-1, dtype=bool),
    "upper without diagonal": ~np.tri(len(D), dtype=bool),
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_lines(shape, style, matrix=D):
    rows = np.where(MASKS[shape], matrix.astype(str), "").tolist()
    if "labelled" in style:
        rows = [["", *LABELS], *([label, *row] for label, row in zip(LABELS, rows, strict=True))]
    if "ragged" in style:
        return [",".join(row).rstrip(",") for row in rows]
    return [" ".join(row) if "spaces" in style else ",".join(row) for row in rows]


def run_mds(lines, options="--metric precomputed"):
    Path("in.csv").write_text("\n".join(lines))
    return main(f"embed in.csv --method mds -o out.npy {options}".split())


@pytest.mark.parametrize(
    ("shape", "style"),
    [
        *((shape, style) for shape in MASKS for style in ("padded", "labelled")),
        *(
            (shape, style)
            for shape in ("lower", "lower without diagonal")
            for style in ("ragged", "labelled ragged", "spaces", "labelled spaces")
        ),
    ],
)
def test_distances_need_the_metric_and_then_give_the_points(capsys, shape, style):
    lines = format_lines(shape, style)
    header = "--no-header" if (shape, style) == ("upper without diagonal", "padded") else ""
    assert run_mds(lines, header) == 1
    assert "--metric precomputed" in capsys.readouterr().err
    assert run_mds(lines, f"--metric precomputed {header}") == 0
    scores = np.load("out.npy")
    np.testing.assert_allclose(cdist(scores, scores), D, atol=1e-6)


def test_a_stored_matrix_needs_the_metric(capsys):
    np.save("in.npy", D)
    assert main(["embed", "in.npy", "--method", "mds"]) == 1
    assert "Pass --metric precomputed, or --metric euclidean" in capsys.readouterr().err
    assert main(["embed", "in.npy", "--method", "mds", "--metric", "euclidean"]) == 0


def test_distances_that_count_upwards_are_not_an_id():
    line = np.arange(len(D), dtype=float)[:, None]
    assert run_mds(format_lines("square", "labelled", cdist(line, line))) == 0
    np.testing.assert_allclose(np.abs(np.diff(np.load("out.npy")[:, 0])), 1)


def test_a_triangle_that_cannot_be_completed_is_refused(capsys):
    assert run_mds(format_lines("lower", "ragged", np.exp(-D))) == 1
    assert "must have zeros on its diagonal" in capsys.readouterr().err
    header, _, *lines = format_lines("lower without diagonal", "labelled")
    assert run_mds([header, *lines]) == 1
    assert "among 120 points, and labels for 119" in capsys.readouterr().err


def test_a_phylip_row_count_is_a_title(capsys):
    lines = ["120", *format_lines("lower without diagonal", "labelled spaces")[1:]]
    assert run_mds(lines) == 1
    assert "pass --skip-rows 1" in capsys.readouterr().err
    assert run_mds(lines, "--metric precomputed --skip-rows 1") == 0
    scores = np.load("out.npy")
    np.testing.assert_allclose(cdist(scores, scores), D, atol=1e-6)


@pytest.mark.parametrize("triangle", [np.tril(D), np.triu(D)], ids=["lower", "upper"])
def test_a_triangle_filled_with_zeros_gives_the_points(triangle):
    assert run_mds(format_lines("square", "labelled", triangle)) == 0
    scores = np.load("out.npy")
    np.testing.assert_allclose(cdist(scores, scores), D, atol=1e-6)
