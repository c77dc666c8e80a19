"""`save` and `load`."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import karhunen
from karhunen import rmt
from karhunen._arguments import check_flag
from karhunen._backend import HOST, get_backend_by_name
from karhunen._data.inputs import get_stored_data
from karhunen._data.source import RowSource
from karhunen._estimator.transfer import move_to_backend
from karhunen._kernels.base import Kernel
from karhunen._kernels.user_defined import Precomputed
from karhunen._schema import get_fields, get_saved_name
from karhunen._storage.archive import CORRUPTION_ERRORS, Archive, write_archive
from karhunen._storage.migrations import migrate_format_1, migrate_format_2
from karhunen._storage.records import RecordReader, write_record
from karhunen._storage.values import ValueWriter

FORMAT = 3
# By the format that each one reads. It returns the record in the next format.
_MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}


def save(model: Any, path: str | PathLike[str], *, include_rows: bool = False) -> None:
    """Write an estimator or a result to one .npz file.

    The file holds numbers and text only, and is written atomically. Every later release can open
    it, on any backend.

    Parameters
    ----------
    model : estimator or result
        An estimator of karhunen, fitted or not, or the result of a simulation or of `select_rank`.
        Its parameters, fitted state, feature names and `set_output` setting are saved.
    path : str or path-like
        The file to write. No suffix is added.
    include_rows : bool, default=False
        Whether to save a `NystromKernelPCA` of which more than half the training rows equal a
        landmark. That happens with under 64 rows, with few sparse rows, and with data such as
        wide noise that no set of centres approximates to `max_error`.

    Raises
    ------
    TypeError
        If `model` is of another class.
    ValueError
        If the model holds a function, or a splitter other than scikit-learn's `KFold`,
        `LeaveOneOut`, `PredefinedSplit`, `ShuffleSplit` and `TimeSeriesSplit`; if it requires
        `include_rows`; or if a fitted array was replaced by one of another shape or dtype.
    OSError
        If `path` cannot be written.

    Examples
    --------
    >>> import os, tempfile
    >>> import karhunen
    >>> model = karhunen.PCA(1).fit([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     karhunen.save(model, os.path.join(directory, "model.npz"))
    ...     os.listdir(directory)
    ['model.npz']
    """
    if _find_public_class(get_saved_name(type(model))) is not type(model):
        raise TypeError(
            f"save takes the model first and then the path, and cannot save a "
            f"{type(model)}. It saves karhunen's estimators and simulation results."
        )
    if not check_flag("include_rows", include_rows) and vars(model).get("_holds_training_rows"):
        raise ValueError(
            f"The landmarks of this {type(model).__name__} contain most of "
            "its training rows verbatim, and the file would disclose them. Pass include_rows=True "
            "to save them, or fit with fewer landmarks or a larger max_error."
        )
    writer = ValueWriter()
    record = write_record(move_to_backend(model, HOST), writer)
    try:
        _read_model(record, writer.arrays.__getitem__)
    except ValueError as error:
        raise ValueError(
            f"This {type(model).__name__} is not saved, because load would refuse it ({error}). "
            "If its fitted attributes were changed by hand, fit it again or keep it with pickle."
        ) from error
    description = {"format": FORMAT, "written_by": karhunen.__version__} | record
    write_archive(Path(path), description, writer.arrays)


def load(path: str | PathLike[str], backend: str = "numpy") -> Any:
    """Read an estimator or a result that `save` wrote, without running code from the file.

    Parameters
    ----------
    path : str or path-like
        A file from this release or an earlier one.
    backend : str, default="numpy"
        "numpy", "torch", "torch:cuda", "torch:cuda:1", "cupy" or "cupy:1".

    Returns
    -------
    estimator or result
        The saved object, with its arrays on `backend`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, not from `save`, or in a newer format. If a field is
        missing or has the wrong type, shape or dtype, the message names it.
    OSError
        If `path` cannot be opened.

    Examples
    --------
    >>> import os, tempfile
    >>> import karhunen
    >>> model = karhunen.PCA(1).fit([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = os.path.join(directory, "model.npz")
    ...     karhunen.save(model, path)
    ...     loaded = karhunen.load(path)
    >>> loaded.explained_variance_.round(2)
    array([2.])
    """
    target = get_backend_by_name(backend)
    with Path(path).open("rb") as file:
        try:
            archive = Archive(file)
            record = _extract_record(archive.read_description(), path)
            model = _read_model(record, archive.get_array)
        except _UnsupportedFileError as error:
            raise ValueError(*error.args) from None
        except CORRUPTION_ERRORS as error:
            raise ValueError(
                f"{path} is truncated or damaged, or is not a file from karhunen.save ({error})."
            ) from error
    return model if target == HOST else move_to_backend(model, target)


class _UnsupportedFileError(Exception):
    """An undamaged file that is not from `save`, or is in a newer format."""


def _extract_record(description: Any, path: str | PathLike[str]) -> dict[str, Any]:
    """The record in a file's description, in the current format."""
    if description is None:
        raise _UnsupportedFileError(f"{path} is an .npz file, but karhunen.save did not write it.")
    if description["format"] > FORMAT:
        raise _UnsupportedFileError(
            f"{path} is in format {description['format']}, and this release reads "
            f"up to format {FORMAT}. Upgrade karhunen."
        )
    record = dict(description)
    for version in range(description["format"], FORMAT):
        record = _MIGRATIONS[version](record)
    return record


def _read_model(record: dict[str, Any], get_array: Callable[[str], NDArray[Any]]) -> Any:
    if (cls := _find_public_class(record.get("class"))) is None:
        raise ValueError(f"its class, {record.get('class')!r}, is not an estimator or a result")
    model = RecordReader(get_array).read_record(cls, record)
    _check_reference_points(model)
    return model


def _find_public_class(name: str | None) -> type | None:
    """The estimator or result that is saved under this name. Importing it registers its parts."""
    for module in (karhunen, rmt):
        if name is not None and name in module.__all__:
            candidate = getattr(module, name)
            if isinstance(candidate, type) and get_saved_name(candidate) == name:
                return candidate
    return None


def _check_reference_points(model: Any) -> None:
    """Raise ValueError unless a model's reference points match the input of its kernels.

    A declared shape cannot express this. For a precomputed kernel or metric they are column
    indices, which are used unchecked. For any other they are rows of the input's width.
    """
    state: dict[str, Any] = {
        name: vars(model).get(declared.attribute or name)
        for name, declared in get_fields(type(model)).items()
    }
    if state.get("expansion") is None:
        return
    width = state["n_features_in_"]
    if (rows := state.get("training_rows")) is not None:
        # Isomap finds a row's neighbours, and then expands its path lengths.
        _check_points_for_kernel(state["metric"], rows, width, "state.training_rows")
        if not 1 <= state["neighbour_count"] <= len(rows):
            raise ValueError(f"state.neighbour_count: it must be from 1 to {len(rows)}")
        width = state["dist_matrix_"].shape[1]
    for name, input_width in (("expansion", width), ("preimage", state["n_components_"])):
        if (part := state.get(name)) is not None:
            path = f"state.{name}.anchors"  # The saved name of `reference_points`.
            _check_points_for_kernel(part.kernel, part.reference_points, input_width, path)


def _check_points_for_kernel(
    kernel: Kernel, reference_points: RowSource, width: int, path: str
) -> None:
    while hasattr(kernel, "inner"):
        kernel = kernel.inner
    if not isinstance(kernel, Precomputed):
        if reference_points.width != width:
            raise ValueError(f"{path}: it must have {width} columns, not {reference_points.width}")
        return
    indices = get_stored_data(reference_points)
    is_integer = isinstance(indices, np.ndarray) and indices.dtype.kind == "i"
    is_column = is_integer and reference_points.width == 1
    if not (is_column and np.all((indices >= 0) & (indices < width))):
        raise ValueError(f"{path}: it must be one column of integers from 0 to {width - 1}")
