"""An unreadable input raises an error before any read, which names what to pass instead."""

import numpy as np
import polars as pl
import pytest
import torch
import xarray as xr
import zarr
from optional_modules import anndata, h5py

import karhunen as k

X = np.arange(12.0).reshape(4, 3) ** 2
CASES = {
    "generator": (lambda: (row for row in X), "partial_fit"),
    "loader": (lambda: torch.utils.data.DataLoader(torch.tensor(X)), "partial_fit"),
    "anndata": (lambda: anndata.AnnData(X), "Pass its X"),
    "dataset": (lambda: xr.Dataset({"heat": (("a", "b"), X)}), "one of them: 'heat'"),
    "group": (lambda: zarr.group(), "one of them"),
    "dictionary": (lambda: {"heat": X}, "one of them: 'heat'"),
    "query": (lambda: pl.DataFrame(X).lazy(), "collect"),
    "path": (lambda: "data.npy", "Open the file"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_entry_point_names_the_remedy(case):
    make, remedy = CASES[case]
    model = k.PCA(1).fit(X)
    calls = (model.fit, model.transform, model.partial_fit, k.linalg.thin_svd, k.select_rank)
    for call in (*calls, k.TSNE().fit, lambda X: k.stream(X, "numpy")):
        with pytest.raises(TypeError, match=remedy):
            call(make())
    assert model.n_samples_ == 4


def test_a_generator_is_not_used_up():
    rows = (row for row in X)
    with pytest.raises(TypeError):
        k.PCA().fit(rows)
    assert len(list(rows)) == len(X)


def test_a_file_lists_its_datasets(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["counts"] = X
        with pytest.raises(TypeError, match="'counts'"):
            k.PCA().fit(file)
