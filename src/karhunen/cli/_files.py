"""Reading the command's input, in whichever format its suffix names."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from karhunen._data.inputs import stream
from karhunen._data.source import RowSource
from karhunen.cli._arguments import INPUT_FORMATS
from karhunen.cli._columns import (
    choose_features,
    is_distance_matrix,
    symmetrize_triangle,
    to_colors,
    to_matrix,
    validate_rows,
)
from karhunen.cli._delimited import read_text
from karhunen.cli._matrices import MATRIX_SUFFIXES, ColumnSubset, Matrix, open_matrix
from karhunen.cli._outputs import format_shape
from karhunen.cli._tables import Column, Table, check_names, format_names

# Any other suffix is text too, unless it is a directory.
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".gz")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_OTHER_TEXT_FORMATS = {".json", ".jsonl", ".mtx", ".vcf"}  # They could be misread as tables.
_DISTANCE_METHODS = ("mds", "isomap", "tsne")


@dataclass
class InputData:
    """The input matrix, and the metadata of its rows.

    Attributes
    ----------
    rows : the features, one sample a row
    messages : lines for the summary, which say how the file was read
    color : a value for each row, to colour the plot by, or None
    passthrough : the columns that are copied to the output unchanged, by name
    """

    rows: RowSource
    messages: list[str] = field(default_factory=list)
    color: Any = None
    passthrough: dict[str, Column] = field(default_factory=dict)


def read_input(
    options: Namespace, features: Sequence[str] | None = None, *, allows_missing: bool = False
) -> InputData:
    """Read the file or the example that the options name.

    `features` selects columns by name, instead of --columns and the automatic choice.
    """
    path = options.data
    if path is None:
        from sklearn.datasets import load_digits

        X, digits = load_digits(return_X_y=True)
        return _create_input_data(X, options, color=digits)
    suffix = path.suffix.lower()
    is_zarr = path.is_dir() and suffix not in (*_TEXT_SUFFIXES, *_PARQUET_SUFFIXES)
    if not is_zarr:
        path.open("rb").close()  # Report a missing or unreadable file with its OSError.
    if is_zarr or suffix in MATRIX_SUFFIXES:
        return _from_matrix(open_matrix(path, options.dataset), options, features)
    if Path(path.name.lower().removesuffix(".gz")).suffix in _OTHER_TEXT_FORMATS:
        raise ValueError(f"{path} must be a {INPUT_FORMATS} file.")
    if options.dataset:
        raise ValueError(f"--dataset is for HDF5, Zarr and AnnData, and {path} is a table.")
    if suffix not in _PARQUET_SUFFIXES:
        return _from_table(read_text(path, options), options, features, allows_missing)
    from karhunen.cli._arrow import read_parquet

    return _from_table(read_parquet(path, options.decimal_comma), options, features, allows_missing)


def _from_table(
    table: Table, options: Namespace, features: Sequence[str] | None, allows_missing: bool
) -> InputData:
    color = getattr(options, "color", None)
    excluded = [*options.ignore, color] if color else options.ignore
    requested = features or options.columns or []
    check_names([*requested, *options.ignore, *options.keep], table.columns)
    selected = {name: table.columns[name].to_floats() for name in requested}
    selected = selected or choose_features(table, {*excluded}, {*options.keep})
    if not selected:
        raise ValueError(
            f"{options.data} has no column of numbers among {format_names([*table.columns])}. Give "
            "each feature a column. If text was split wrongly, pass --separator or --skip-rows."
        )
    names = list(selected)
    passthrough = {name: column for name, column in table.columns.items() if name not in selected}
    X = to_matrix(table, selected, options.decimal_comma)
    is_precomputed = getattr(options, "metric", None) == "precomputed"
    if is_precomputed and len(X) == X.shape[1] and not (np.triu(X).any() and np.tril(X).any()):
        X = X + X.T  # One triangle is filled with zeros.
    if not allows_missing and (square := symmetrize_triangle(X)) is not None:
        if not is_precomputed:
            raise ValueError(
                f"{options.data} holds one triangle of a matrix. If it holds distances, embed it "
                "with --method mds --metric precomputed."
            )
        passthrough = {name: cells for name, cells in passthrough.items() if any(cells.to_texts())}
        if passthrough and len(square) > len(X):
            raise ValueError(
                f"{options.data} holds the distances among {len(square):,} points, and labels "
                f"for {len(X):,}. Save the triangle with its diagonal, so each point has a row."
            )
        X = square
    validate_rows(X, names, allows_missing)
    colors = color and to_colors(table, color)
    data = _create_input_data(X, options, color=colors, passthrough=passthrough)
    data.rows.column_names = names if table.has_names and len(names) == X.shape[1] else None
    data.messages += [*table.messages, *_describe_columns(names, [*passthrough], options)]
    return data


def _from_matrix(matrix: Matrix, options: Namespace, features: Sequence[str] | None) -> InputData:
    color = getattr(options, "color", None)
    X, title, names, obs = matrix
    if (color and not obs) or ((options.columns or options.ignore) and not names):
        raise ValueError(f"--color, --columns and --ignore name columns, which {title} lacks.")
    if names:
        indices = {name: j for j, name in enumerate(names)}
        ignored = set(options.ignore)
        names = list(features or options.columns or (n for n in names if n not in ignored))
        check_names([*names, *options.ignore], indices)
        if not names:
            raise ValueError(f"--ignore leaves no column of {title}.")
        if names != matrix.names:
            X = ColumnSubset(X, [indices[name] for name in names])
    passthrough = obs.columns if obs else {}
    colors = to_colors(obs, color) if obs and color else None
    data = _create_input_data(X, options, title, color=colors, passthrough=passthrough)
    data.rows.column_names = names
    data.messages += _describe_columns(names or [], [*passthrough], options)
    return data


def _describe_columns(
    used: Sequence[str], passthrough: Sequence[str], options: Namespace
) -> list[str]:
    passthrough_role = "passed through" if options.command in ("embed", "transform") else "left out"
    lists = {"used": format_names(used), passthrough_role: format_names(passthrough, 1000)}
    return [f"Columns {role}: {names}" for role, names in lists.items() if names]


def _create_input_data(
    X: Any, options: Namespace, title: str | None = None, **fields: Any
) -> InputData:
    dtype = options.dtype or ("float32" if np.can_cast(X.dtype, np.float32) else "float64")
    rows = stream(X, options.backend, dtype=dtype)
    source = title or options.data or options.example
    takes_distances = options.command == "embed" and options.method in _DISTANCE_METHODS
    if takes_distances and not options.metric and is_distance_matrix(X):
        raise ValueError(
            f"{source} is square with a zero diagonal, like a distance matrix. Pass --metric "
            "precomputed, or --metric euclidean if its rows are points."
        )
    message = f"{source}: {format_shape(rows)}, in {dtype} on {rows.backend}"
    return InputData(rows, [message], **fields)
