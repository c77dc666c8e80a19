"""Opening a stored matrix: .npy, sparse .npz, or a dataset of HDF5, netCDF-4, Zarr or AnnData.

Only a sparse .npz file is read here. The others stay on disk, and are read in blocks of rows.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from karhunen._data.sparse import validate_sparse_indices
from karhunen._storage import CORRUPTION_ERRORS
from karhunen.cli._extras import import_optional
from karhunen.cli._tables import Table, format_names, make_unique

MATRIX_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".nc", ".nc4", ".h5ad", ".zarr")
_READ_BLOCK_ENTRIES = 2**20
_VAR_PATHS = {"X": "var", "layers": "var", "raw/X": "raw/var"}  # Where AnnData names their columns.
# AnnData's encodings of a sparse matrix, as a group.
_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
# The CF attributes of packed or masked data. In Zarr 2, xarray stores `_FillValue` in the array's
# metadata instead, so `_ARRAY_DIMENSIONS` is the only sign of it.
_ENCODING_ATTRIBUTES = {
    *("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"),
    "_ARRAY_DIMENSIONS",
}


class Matrix(NamedTuple):
    """An open matrix.

    Attributes
    ----------
    X : anything with a shape (n, d), a dtype and row slices
    title : the file and the dataset, for messages
    names : the d columns' names, or None
    obs : a table that describes the n rows, or None
    """

    X: Any
    title: str
    names: list[str] | None = None
    obs: Table | None = None


class ColumnSubset:
    """A lazy selection of columns, applied to each slice of a stored matrix as it is read."""

    def __init__(self, stored: Any, indices: Sequence[int]) -> None:
        self._stored = stored
        self._indices = np.array(indices, np.intp)
        self.shape = (stored.shape[0], len(indices))
        self.dtype = stored.dtype
        self.format = getattr(stored, "format", None)
        chunks = getattr(stored, "chunks", None)
        self.chunks = chunks and (chunks[0], len(indices))

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Any:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        indices = self._indices[columns]
        if self.format == "csc":
            ascending, order = np.unique(indices, return_inverse=True)
            return self._stored[:, ascending][rows][:, order]
        # Read in sub-blocks, because the caller's block size counts only the selected columns.
        chunk_rows = self.chunks[0] if self.chunks else 1
        step = chunk_rows * math.ceil(_READ_BLOCK_ENTRIES / (chunk_rows * self._stored.shape[1]))
        start, stop, _ = rows.indices(self.shape[0])
        span = slice(int(indices.min()), int(indices.max()) + 1)
        parts = [
            self._stored[i : min(i + step, stop), span][:, indices - span.start]
            for i in range(start, stop, step)
        ]
        return scipy.sparse.vstack(parts, "csr") if self.format else np.concatenate(parts)


def open_matrix(path: Path, dataset: str | None) -> Matrix:
    """Open the matrix in `path`. `dataset` selects one in a file that can hold several."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        if dataset:
            raise ValueError(f"--dataset is for HDF5, Zarr and AnnData, and {path} is not.")
        return Matrix(_open_memory_map(path) if suffix == ".npy" else _load_sparse(path), str(path))
    try:
        return _open_dataset(_open_root(path), path, dataset)
    except (AttributeError, KeyError, TypeError) as error:  # The readers validate no metadata.
        raise ValueError(f"{path} has damaged or unknown metadata: {error!r}") from None


def _open_dataset(root: Any, path: Path, dataset: str | None) -> Matrix:
    obs = None if hasattr(root, "shape") else root.get("obs")
    is_anndata = obs is not None and obs.attrs.get("encoding-type") == "dataframe"
    dataset = _choose_dataset(root, path, dataset or ("X" if is_anndata else None))
    X = root[dataset] if dataset else root
    if X.attrs.get("encoding-type") in _SPARSE_ENCODINGS:
        X = import_optional("anndata.io", "A sparse dataset").sparse_dataset(X)
    elif _ENCODING_ATTRIBUTES.intersection(X.attrs):
        X = _open_with_xarray(path, dataset)
    title = f"{path} ({dataset})" if dataset else str(path)
    return _annotate_matrix(X, title, root, dataset) if is_anndata else Matrix(X, title)


def _open_with_xarray(path: Path, dataset: str) -> Any:
    """Open a packed or masked variable, which xarray decodes as each slice is read."""
    xarray = import_optional("xarray", "A variable with a scale_factor or a _FillValue")
    if path.is_dir():
        array_path = (path / dataset).absolute()
        path, name = array_path.parent, array_path.name
        settings: dict[str, Any] = {"engine": "zarr", "consolidated": False}
    else:
        import_optional("netCDF4", "A netCDF variable")
        group, _, name = dataset.rpartition("/")
        settings = {"engine": "netcdf4", "group": group or None}
    return xarray.open_dataset(path, cache=False, decode_times=False, **settings)[name]


def _open_memory_map(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (EOFError, SyntaxError, TokenError, ValueError) as error:
        raise ValueError(
            f"{path} is not a complete .npy file of numbers ({error}). Write it with numpy.save."
        ) from None


def _load_sparse(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            X: Any = scipy.sparse.load_npz(file)
            validate_sparse_indices(X)
        except CORRUPTION_ERRORS:
            raise ValueError(
                f"{path} is not a complete sparse matrix. Write one with scipy.sparse.save_npz, or "
                "a dense one with numpy.save, as a .npy file."
            ) from None
    return X.tocsr()


def _open_root(path: Path) -> Any:
    """Open a Zarr store or an HDF5 file. It closes when its last dataset is garbage-collected."""
    is_zarr = path.suffix.lower() == ".zarr" or path.is_dir()
    kind = "a Zarr store" if is_zarr else "an HDF5 file"
    try:
        if is_zarr:
            return import_optional("zarr", "A Zarr store").open(path, mode="r")
        return import_optional("h5py", "An HDF5 or .h5ad file").File(path, "r")
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be opened as {kind}: {error}") from None


def _choose_dataset(root: Any, path: Path, requested: str | None) -> str:
    """Return the path of the `requested` matrix, or else of the only one."""
    if requested and not hasattr(root, "shape") and _get_matrix_shape(root.get(requested)):
        return requested.strip("/")
    shapes = dict(sorted(_find_matrices(root, "", set())))
    if not requested and len(shapes) == 1:
        return next(iter(shapes))
    if not shapes:
        raise ValueError(f"{path} holds no two-dimensional dataset of numbers.")
    choices = format_names([f"{name or '/'} ({n} x {d})" for name, (n, d) in shapes.items()])
    problem = f"has no matrix {requested!r}" if requested else "holds several matrices"
    remedy = "Leave out --dataset" if "" in shapes else f"Choose one with --dataset: {choices}"
    raise ValueError(f"{path} {problem}. {remedy}.")


def _find_matrices(
    node: Any, name: str, visited: set[Any]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the path and shape of each matrix at or below `node`."""
    if shape := _get_matrix_shape(node):
        yield name, shape
    elif hasattr(node, "keys") and (identity := getattr(node, "id", name)) not in visited:
        visited.add(identity)  # HDF5's links may form a cycle.
        for key in node:
            yield from _find_matrices(node.get(key), f"{name}/{key}".lstrip("/"), visited)


def _get_matrix_shape(node: Any) -> tuple[int, ...] | None:
    """Return the shape of a dense or sparse numeric matrix, or None for any other `node`."""
    if node is not None and node.attrs.get("encoding-type") in _SPARSE_ENCODINGS:
        return tuple(node.attrs["shape"])
    if getattr(node, "ndim", None) == 2 and node.dtype.kind in "biufc":
        return tuple(node.shape)
    return None


def _annotate_matrix(X: Any, title: str, root: Any, dataset: str) -> Matrix:
    """Return `X` with the `obs` and `var` that describe `dataset` in an AnnData file.

    `anndata.read_h5ad` would load every layer and all of `obsm`, even in its backed mode.
    """
    read = import_optional("anndata.io", "An AnnData file").read_elem
    from karhunen.cli._arrow import from_frame

    def read_frame(name: str, length: int) -> Any:
        try:
            frame = read(root[name])
        except Exception as error:  # AnnData's errors have no common base.
            raise ValueError(f"{title}: AnnData cannot read {name}: {error}") from None
        if not hasattr(frame, "columns") or len(frame) != length:
            raise ValueError(f"{title}: {name} must be a data frame of {length:,} rows.")
        return frame

    n, d = X.shape
    part = dataset if dataset == "raw/X" else dataset.partition("/")[0]
    obs = from_frame(read_frame("obs", n)) if part in (*_VAR_PATHS, "obsm", "obsp") else None
    if part not in _VAR_PATHS:
        return Matrix(X, title, obs=obs)
    names = [str(name) for name in read_frame(_VAR_PATHS[part], d).index]
    return Matrix(X, title, make_unique(names), obs)
