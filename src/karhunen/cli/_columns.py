"""Choosing a table's feature columns, checking their cells, and detecting a distance matrix."""

import re
import shlex
import warnings
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen.cli._tables import INDEX_NAME, Column, Table, check_names, format_names, to_number

_SAMPLE_SIZE = 32

Features = dict[str, NDArray[np.float64]]

_MIN_ID_ROWS = 8  # Fewer integers are often sorted by chance.
_INDEX_NAMES = re.compile(rf"{INDEX_NAME}|Unnamed: \d+|__index_level_\d+__")
_ID_NAMES = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z]I[dD]|#?[FI]ID")
_DATE_NAMES = re.compile(r"(?i:(.*[ _.-])?(date|datetime|timestamp)([ _.-].*)?)|.*[a-z]Date")
_NUMBER_LIKE = re.compile(
    r"""[\s$¢-¥₠-⃀(<>~+\-−']*+                   # A currency, a bracket or a sign.
    (?=[.,]?\d) \d*+ (,\d\d)* ([\s.,'’]\d{3})*  # Digits, in lakhs or thousands.
    ([.,]\d*+)? ([eE][+\-−]?\d++)?
    [\s$¢-¥₠-⃀%)\-]*+""",
    re.VERBOSE,
)


def has_distance_diagonal(vectors: Sequence[NDArray[Any]] | NDArray[Any]) -> bool:
    """Whether these rows or columns form a square matrix that is 0 on its diagonal only."""
    if len(vectors) < 3 or len(vectors) != len(vectors[0]):
        return False
    block = np.array([x[:_SAMPLE_SIZE] for x in vectors[:_SAMPLE_SIZE]], np.float64)
    block = np.fmax(block, block.T)  # One triangle may be blank or 0.
    return bool(block.diagonal().max() < 0.05 * np.median(block))


def is_distance_matrix(X: Any) -> bool:
    """Whether a stored matrix looks like distances, based on its leading block."""
    row_count, column_count = X.shape
    if row_count != column_count or getattr(X, "format", None) or X.dtype.kind not in "iuf":
        return False
    return has_distance_diagonal(np.asarray(X[:_SAMPLE_SIZE, :_SAMPLE_SIZE]))


def symmetrize_triangle(X: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return the symmetric matrix if X is NaN outside one triangle, and otherwise None.

    Without its diagonal, a triangle lacks one column, and may lack its empty row too.
    """
    row_count, column_count = X.shape
    if row_count - column_count not in (0, 1) or row_count < 3:
        return None
    lower_mask = np.tri(row_count, column_count, column_count - row_count, bool)
    for step in (1, -1):  # Reversing both axes turns an upper triangle into a lower one.
        triangle = X[::step, ::step]
        if np.array_equal(~np.isnan(triangle), lower_mask):
            # A constant diagonal is the matrix's own: 0, or 1 for similarities.
            has_diagonal = np.ptp(triangle.diagonal()) <= 0.05 * np.nanmedian(np.abs(triangle))
            size = row_count if has_diagonal else column_count + 1
            square = np.zeros((size, size))
            square[size - row_count :, :column_count] = np.nan_to_num(triangle)
            return (square + np.tril(square, -1).T)[::step, ::step]
    return None


def choose_features(table: Table, excluded: Collection[str], included: Collection[str]) -> Features:
    """Select the `included` columns, and the numeric ones that are not `excluded` or labels.

    Labels are indices (see `_INDEX_NAMES`), integers with a name like an id (`_ID_NAMES`),
    zero-padded codes, and the columns in `table.labels`. A column of less than half numbers is
    text. A feature with a name like a date (`_DATE_NAMES`) causes a warning.
    """
    features, mixed = {}, []
    for name, column in table.columns.items():
        if name in included:
            features[name] = column.to_floats()
            continue
        if name in excluded or name in table.labels or _INDEX_NAMES.fullmatch(name):
            continue
        values = column.to_floats()
        if np.isnan(values).all() or (_ID_NAMES.fullmatch(name) and _is_integral(values)):
            continue
        if _is_mostly_text(column, values):
            if np.isfinite(values).any():
                mixed.append(name)
        elif not _is_code(column, values):
            features[name] = values
    if not has_distance_diagonal([*features.values()]):
        features = _drop_id_column(features, included)
    if names := format_names(mixed):
        warnings.warn(f"Less than half numbers, so taken as text: {names}.", stacklevel=1)
    # Warn about date names, because spreadsheets may export a date as a count of days or seconds.
    dates = [name for name in features if _DATE_NAMES.fullmatch(name) and name not in included]
    if names := format_names(dates):
        warnings.warn(f"Used as features: {names}. If they are dates, pass --ignore.", stacklevel=1)
    return features


def _drop_id_column(features: Features, included: Collection[str]) -> Features:
    """Drop the first feature if it increments by 1. Raise for a column that may be an id.

    From `_MIN_ID_ROWS` rows, that is a first feature of distinct integers that are sorted or dense,
    or a later feature that increments by 1.
    """
    for index, (name, values) in enumerate(list(features.items())):
        row_count = len(values)
        if name in included or row_count < 3 or (index and values[0] + 1 != values[1]):
            continue
        if not (np.isfinite(values).all() and _is_integral(values)):
            continue
        steps = np.diff(values)
        is_counter = (steps == 1).all()
        if is_counter and index == 0:
            del features[name]
            continue
        # n random integers in a range of r are distinct with a probability of about exp(−n²/2r).
        is_dense = row_count**2 > 6 * np.ptp(values) and len(np.unique(values)) == row_count
        is_ambiguous = is_counter if index else is_dense or (steps > 0).all() or (steps < 0).all()
        if is_ambiguous and row_count >= _MIN_ID_ROWS:
            raise ValueError(
                f"Column {name!r} ({', '.join(f'{x:.0f}' for x in values[:3])}, ...) holds "
                "distinct integers, and could be an id, a date or a feature. Pass --ignore "
                f"{shlex.quote(name)} or --keep {shlex.quote(name)}."
            )
    return features


def to_matrix(table: Table, features: Features, decimal_comma: bool) -> NDArray[np.float64]:
    """Stack the features as columns, with NaN for missing cells. Raise for an invalid cell."""
    X = np.column_stack(list(features.values()))
    if (has_invalid_cell := np.isinf(X).any(axis=0)).any():
        name = list(features)[has_invalid_cell.argmax()]
        raise _make_invalid_cell_error(name, table.columns[name], decimal_comma)
    return X


def validate_rows(X: NDArray[np.float64], names: list[str], allows_missing: bool) -> None:
    """Raise for a row of totals, and for missing values unless `allows_missing`."""
    is_missing = np.isnan(X)
    if is_missing.any() and not allows_missing:
        j = is_missing.any(axis=0).argmax()
        raise ValueError(
            f"Column {names[j]!r} has no value in data row {is_missing[:, j].argmax() + 1} "
            f"({is_missing[:, j].sum():,} such in all). Fill them in, leave the column out "
            "with --ignore, or embed with --method ppca, which takes missing values."
        )
    sums = X[:-1].sum(axis=0, where=~is_missing[:-1])
    if len(X) > 5 and np.count_nonzero(sums) > 1 and np.allclose(X[-1], sums, 1e-4, 0):
        raise ValueError("The last row holds the totals of the others. Remove it.")


def to_colors(table: Table, name: str) -> NDArray[Any]:
    """Return column `name` as numbers if it is entirely numeric, and otherwise as text."""
    check_names([name], table.columns)
    column = table.columns[name]
    values = column.to_floats()
    if np.isinf(values).any() or np.isnan(values).all() or _is_code(column, values):
        return np.array(column.to_texts(), object)
    return values


def _is_integral(values: NDArray[np.float64]) -> bool:
    return not np.count_nonzero(np.floor(values) < values)


def _is_mostly_text(column: Column, values: NDArray[np.float64]) -> bool:
    """Whether most non-missing cells are neither numbers nor formatted numbers, such as $5."""
    is_invalid = np.isinf(values)
    if not (np.count_nonzero(is_invalid) and column.is_text):
        return False
    invalid_cells = compress(column.to_texts(), is_invalid)
    text_count = sum(not _NUMBER_LIKE.fullmatch(text) for text in invalid_cells)
    return 2 * text_count > int(np.count_nonzero(~np.isnan(values)))


def _is_code(column: Column, values: NDArray[np.float64]) -> bool:
    """Whether the cells that have a value are digits, and some have a leading zero."""
    if not (column.is_text and _is_integral(values)):
        return False
    texts = [text.strip() for text in set(column.to_texts())]
    is_padded = any(text.startswith("0") and text != "0" for text in texts)
    return is_padded and all(text.isdigit() or np.isnan(to_number(text)) for text in texts)


def _make_invalid_cell_error(name: str, column: Column, decimal_comma: bool) -> ValueError:
    rows = np.flatnonzero(np.isinf(column.to_floats()))
    text = column.to_texts()[rows[0]].strip()
    example = "-1234,5" if decimal_comma else "-1234.5"
    remedy = f"Write it as plain ASCII digits, like {example}"
    if "," in text and not decimal_comma:
        remedy += ", pass --decimal-comma if the comma is a decimal mark"
    elif rows[-1] < 2:
        remedy += ", pass --skip-rows if the header comes later"
    return ValueError(
        f"Column {name!r} holds {text[:40]!r} in data row {rows[0] + 1}, which is not a finite "
        f"number ({len(rows):,} such in all). {remedy}, or leave the column out with --ignore."
    )
