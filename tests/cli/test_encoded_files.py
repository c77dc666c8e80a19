"""Packed variables are decoded, and a damaged matrix is refused before SciPy reads it."""

from pathlib import Path

import numpy as np
import pytest

from karhunen import ProbabilisticPCA
from karhunen.cli import main

X = (np.random.default_rng(0).normal(size=(40, 4)) * [5, 3, 1, 1] + 280).round(2)
PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")  # From importing netCDF4.
@pytest.mark.parametrize("encoding", [PACKING, {"_FillValue": -9999.0}], ids=["packed", "masked"])
@pytest.mark.parametrize("path", ["in.nc", "in.h5", "2.zarr", "3.zarr", "3.zarr/run/values"])
def test_xarray_variables_are_decoded(capsys, path, encoding):
    xarray = pytest.importorskip("xarray")
    values = X.copy()
    values[3, 1] = np.nan
    dataset = xarray.Dataset({"values": (("time", "site"), values)}, {"time": np.arange(40)})
    settings = {"group": "run", "encoding": {"values": encoding}}
    if ".zarr" in path:
        pytest.importorskip("zarr")
        dataset.to_zarr(path[:6], zarr_format=int(path[0]), consolidated=False, **settings)
    else:
        pytest.importorskip("h5py")
        pytest.importorskip("netCDF4")
        dataset.to_netcdf(path, engine="netcdf4", **settings)
    assert main(["embed", path, "--method", "pca"]) == 1
    assert "NaN, first at row 3, column 1" in capsys.readouterr().err
    assert main(["embed", path, "--method", "ppca", "-o", "out.npy"]) == 0
    expected = ProbabilisticPCA(2, random_state=0).fit_transform(values)
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-8)


@pytest.mark.parametrize("form", ["csr", "csc", "bsr"])
def test_a_sparse_matrix_with_no_entries_and_a_huge_indptr_is_refused(capsys, form):
    data = np.empty((0, 1, 1) if form == "bsr" else 0)
    arrays = {"data": data, "indices": np.empty(0, int), "indptr": [0, 2**30, 0, 0]}
    np.savez("in.npz", format=form, shape=(3, 3), **arrays)
    assert main(["embed", "in.npz", "--method", "pca"]) == 1
    assert "in.npz is not a complete sparse matrix" in capsys.readouterr().err


def test_a_damaged_npy_header_is_refused(capsys):
    np.save("in.npy", X)
    Path("in.npy").write_bytes(Path("in.npy").read_bytes().replace(b"}", b"|", 1))
    assert main(["embed", "in.npy"]) == 1
    assert "in.npy is not a complete .npy file" in capsys.readouterr().err
