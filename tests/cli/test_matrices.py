"""HDF5, Zarr, AnnData and sparse files give the result of the matrix that they hold."""

import sys
import tracemalloc
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from optional_modules import anndata, h5py

from karhunen import load, sample_spiked
from karhunen.cli import main

# AnnData warns of its own future defaults when it writes a Zarr store.
pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr.*:UserWarning")

X = np.random.default_rng(0).poisson(np.linspace(0.2, 3, 6), (40, 6)).astype(np.float64)
GENES = list("abcdef")
CELLS = [f"{i:03d}" for i in range(40)]
FORMS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_index(values):
    return pd.Index(values, dtype=object)


def make_anndata(form=np.asarray):
    kinds = pd.Categorical.from_codes([0, 1] * 20, make_index(["NA", "T"]))
    obs = pd.DataFrame({"kind": kinds, "depth": X.sum(1)}, make_index(CELLS))
    others = {"layers": {"root": form(np.sqrt(X))}, "obsm": {"X_few": X[:, :3]}}
    return anndata.AnnData(form(X), obs, pd.DataFrame(index=make_index(GENES)), **others)


def run_embed(arguments):
    return main(["embed", "--method", "pca", "-o", "out.csv", *arguments.split()])


def read_output():
    return pd.read_csv("out.csv", dtype=str, na_filter=False)


def assert_scores(matrix):
    U, s, _ = np.linalg.svd(matrix - matrix.mean(0), full_matrices=False)
    expected = U[:, :2] * s[:2]
    actual = read_output()[["component1", "component2"]].to_numpy(float)
    np.testing.assert_allclose(actual * np.sign(np.sum(actual * expected, 0)), expected, atol=1e-7)


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_npz(form):
    scipy.sparse.save_npz("in.npz", getattr(scipy.sparse, form)(X))
    assert run_embed("in.npz") == 0
    assert_scores(X)


@pytest.mark.parametrize("name", ["in.h5", "in.zarr"])
def test_the_only_matrix_needs_no_option_and_several_are_listed(capsys, name):
    def add_datasets(datasets):
        root = h5py.File(name, "a") if name == "in.h5" else zarr.open_group(name)
        for path, values in datasets.items():
            root[path] = values
        getattr(root, "close", list)()

    add_datasets({"run/values": X, "run/times": np.arange(40)})
    assert run_embed(name) == 0
    assert_scores(X)
    assert f"{name} (run/values): 40 x 6" in capsys.readouterr().out
    add_datasets({"other": X[:9, :4]})
    for option, fault in [("", "several matrices"), ("--dataset run/times", "matrix 'run/times'")]:
        assert run_embed(f"{name} {option}") == 1
        choices = "Choose one with --dataset: other (9 x 4), run/values (40 x 6)."
        assert f"{fault}. {choices}" in capsys.readouterr().err
    assert run_embed(f"{name} --dataset /other") == 0
    assert_scores(X[:9, :4])


def test_a_zarr_array_under_any_name():
    zarr.create_array("directory", data=X, chunks=(7, 4))
    assert run_embed("directory --backend torch") == 0
    assert_scores(X)


def test_datasets_named_obs_and_var_do_not_make_a_file_anndata():
    with h5py.File("in.h5", "w") as file:
        file["obs"], file["var"] = X, X.var(0)
    assert run_embed("in.h5") == 0
    assert_scores(X)


def test_hdf5_links_that_loop_or_dangle():
    with h5py.File("in.hdf5", "w") as file:
        file["group/X"] = X
        file["group/again"] = file["group"]
        file["gone"] = h5py.SoftLink("/nowhere")
    assert run_embed("in.hdf5") == 0
    assert_scores(X)


@pytest.mark.parametrize("form", FORMS)
def test_anndata_passes_obs_through_and_names_its_columns(form):
    make_anndata(FORMS[form]).write_h5ad("in.h5ad")
    assert run_embed("in.h5ad --save-model model.npz") == 0
    assert_scores(X)
    assert list(read_output()) == ["index", "kind", "depth", "component1", "component2"]
    assert list(read_output()["index"]) == CELLS
    assert list(read_output().kind) == ["NA", "T"] * 20
    assert list(load("model.npz").feature_names_in_) == GENES
    for option, matrix in {
        "--dataset layers/root": np.sqrt(X),
        "--dataset obsm/X_few": X[:, :3],
        "--ignore a c": X[:, [1, 3, 4, 5]],
        "--columns e b d --save-model model.npz": X[:, [4, 1, 3]],
    }.items():
        assert run_embed(f"in.h5ad {option}") == 0
        assert_scores(matrix)
        assert list(read_output()["index"]) == CELLS
    make_anndata(FORMS[form])[:, ::-1].copy().write_h5ad("reversed.h5ad")
    assert main(["transform", "model.npz", "reversed.h5ad", "-o", "out.csv"]) == 0
    assert_scores(X[:, [4, 1, 3]])


def test_anndata_in_zarr_with_raw_columns_of_its_own():
    data = make_anndata(scipy.sparse.csr_matrix)
    data.raw = data
    data[:, :3].copy().write_zarr("in.zarr")
    assert run_embed("in.zarr --dataset raw/X --ignore e") == 0
    assert_scores(np.delete(X, 4, axis=1))


def test_obs_colours_the_plot_and_keeps_its_types():
    data = make_anndata()
    data.write_h5ad("in.h5ad")
    assert run_embed("in.h5ad --color kind --plot out.png -o out.parquet") == 0
    assert [text.get_text() for text in plt.gca().get_legend().get_texts()] == ["NA", "T"]
    plt.close("all")
    actual = pd.read_parquet("out.parquet")
    assert actual.kind.dtype == "category"
    np.testing.assert_array_equal(actual.depth, X.sum(1))


def test_rank_reads_anndata(capsys):
    spiked = sample_spiked(300, 40, [9, 5], random_state=0).X
    frames = [pd.DataFrame(index=make_index([*map(str, range(n))])) for n in spiked.shape]
    anndata.AnnData(spiked, *frames).write_h5ad("in.h5ad")
    assert main(["rank", "in.h5ad"]) == 0
    assert "Rank 2 by" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("form", "option"), [("dense", ""), ("csr", ""), ("dense", "--columns 0 199")]
)
def test_neither_x_nor_a_layer_is_loaded_whole(rng, form, option):
    large = rng.random((20_000, 200))
    frames = [pd.DataFrame(index=make_index([*map(str, range(n))])) for n in large.shape]
    anndata.AnnData(FORMS[form](large), *frames, layers={"same": large}).write_h5ad("in.h5ad")
    make_anndata().write_h5ad("imports.h5ad")
    assert run_embed("imports.h5ad") == 0
    tracemalloc.start()
    status = run_embed(f"in.h5ad -o out.npy --memory-budget 12M {option}")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0
    assert peak < large.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.zarr", "cannot read missing.zarr: No such file"),
        ("directory", "directory cannot be opened as a Zarr store"),
        ("parts.parquet", "cannot read parts.parquet: "),
        ("cut.h5ad", "cut.h5ad cannot be opened as an HDF5 file"),
        ("flat.h5", "flat.h5 holds no two-dimensional dataset of numbers"),
        ("short.h5ad", "short.h5ad (X): obs must be a data frame of 5 rows"),
        ("short.h5ad --dataset shapeless", "short.h5ad has damaged or unknown metadata"),
        ("dense.npz", "dense.npz is not a complete sparse matrix"),
        ("damaged.npz", "damaged.npz is not a complete sparse matrix"),
        ("dense.npz --dataset X", "--dataset is for HDF5, Zarr and AnnData"),
        ("in.h5ad --dataset root", "X (40 x 6), layers/root (40 x 6), obsm/X_few (40 x 3)"),
        ("in.h5ad --color type", "no column type among index, kind, depth"),
        ("in.h5ad --columns a z", "no column z among a, b, c"),
        ("in.h5ad --ignore a b c d e f", "--ignore leaves no column"),
        ("in.h5ad --dataset obsm/X_few --ignore a", "which in.h5ad (obsm/X_few) lacks"),
    ],
)
def test_a_fault_is_named_in_one_line(capsys, arguments, message):
    Path("directory").mkdir()
    Path("parts.parquet").mkdir()
    if ".h5" in arguments:
        make_anndata().write_h5ad("in.h5ad")
        Path("cut.h5ad").write_bytes(Path("in.h5ad").read_bytes()[:5000])
        Path("short.h5ad").write_bytes(Path("in.h5ad").read_bytes())
        with h5py.File("short.h5ad", "a") as short, h5py.File("flat.h5", "w") as flat:
            del short["X"]
            short.create_group("shapeless").attrs["encoding-type"] = "csr_matrix"
            short["X"], flat["x"] = X[:5], X[0]
    np.savez("dense.npz", X=X)
    damaged = scipy.sparse.csr_array(X)
    damaged.indices[3] = 10**6
    scipy.sparse.save_npz("damaged.npz", damaged)

    assert run_embed(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("module", "name"), [("h5py", "in.h5ad"), ("anndata.io", "in.h5ad"), ("zarr", ".")]
)
def test_a_missing_library_names_the_extra(monkeypatch, capsys, module, name):
    make_anndata().write_h5ad("in.h5ad")
    monkeypatch.setitem(sys.modules, module, None)
    assert run_embed(name) == 1
    assert f"needs {module}. Install karhunen with its 'cli' extra." in capsys.readouterr().err
