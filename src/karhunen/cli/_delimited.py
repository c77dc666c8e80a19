"""Delimited text, such as CSV, parsed by Python's `csv` module.

The separator, title lines and header are detected from the first lines.
An ambiguous layout raises an error that names the option to resolve it.

The parser works a row at a time, so its cost follows the number of cells for any table shape.
"""

import csv
import gzip
import math
import re
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from karhunen.cli._arguments import INPUT_FORMATS
from karhunen.cli._tables import INDEX_NAME, Table, to_number, to_numbers

SEPARATORS = "\t;|, "  # In order of priority: a comma may be a decimal mark, and a space text.
NUMBER_PATTERN = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*")

_SAMPLE_LINES = 100
# End the sample four lines after a line of this many characters, because it cannot be a title.
_LONG_LINE_LENGTH = 20_000

Row = list[str]

MAX_LINE_LENGTH = 64_000_000  # Enough for `MAX_COLUMNS` numbers at full precision.
MAX_COLUMNS = 2_000_000
_BLOCK_ROWS = 256
_BLOCK_CELLS = 2**21
_PLINK_LABELS = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]  # The start of a .raw header.
_CELL_SEPARATOR = "\udcff"  # No decoded text holds it, and "surrogateescape" stores it in one byte.


class Layout(NamedTuple):
    """`dialect` is for `csv.reader`, and `start` counts the lines above the table."""

    dialect: dict[str, Any]
    start: int
    width: int
    header: Row | None
    is_triangular: bool


def read_text(path: Path, options: Namespace) -> Table:
    """Read a delimited file, and detect the parts of its layout that `options` do not set."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    open_text: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_text(path, "rt", encoding=options.encoding, newline="") as file:
            lines = _read_lines(file, options.separator or SEPARATORS)
            sample = list(islice(lines, options.skip_rows or 0))
            for line in islice(lines, _SAMPLE_LINES):
                sample.append(line)
                if len(line) > _LONG_LINE_LENGTH:
                    sample += islice(lines, 4)
                    break
            layout = _detect_layout(sample, options)
            rows = _read_rows(chain(sample, lines), layout)
            names = next(rows)
            columns = _parse_columns(rows, len(names), options.decimal_comma)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {options.encoding} text. Save it as CSV in UTF-8, or pass --encoding: "
            f'utf-16 for Excel\'s "Unicode Text", or cp1252 for its plain "CSV". The supported '
            f"formats are {INPUT_FORMATS}."
        ) from None
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None
    table = Table(names, columns)
    table.has_names = layout.header is not None
    if names[:6] == _PLINK_LABELS:
        table.labels = {*_PLINK_LABELS}
    elif ".eigenvec" in path.suffixes and not table.has_names:  # PLINK 1.9 omits "FID IID".
        table.labels = {*names[:2]}
    if layout.start:
        table.messages.append(f"Skipped {layout.start} line(s) above the table.")
    if not table.has_names:
        table.messages.append("The file has no header row (see --header).")
    return table


def _read_records(lines: Iterable[str], skip: int, **dialect: Any) -> Iterator[tuple[int, Row]]:
    """Yield each non-blank row with the index of its first line."""
    if dialect["delimiter"] == " ":
        lines = (line.rstrip() + "\n" for line in lines)
    reader = csv.reader(islice(lines, skip, None), **dialect)
    start = skip
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = skip + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {start + 1} has a quotation mark out of place ({error}). Put the whole cell in "
            "quotation marks, and double those inside it."
        ) from None


def _detect_layout(sample: list[str], options: Namespace) -> Layout:
    """Detect the separator, title lines and header from `sample`, unless `options` set them."""
    skip = options.skip_rows or 0
    splits = []
    for separator in options.separator or SEPARATORS:
        # Skip spaces after the separator only if it always has one. Otherwise they are cell text.
        is_spaced = all(x.count(separator) == x.count(f"{separator} ") for x in sample[skip:])
        dialect: dict[str, Any] = {"delimiter": separator}
        dialect["skipinitialspace"] = is_spaced or separator == " "
        splits.append((dialect, dict(_read_records(sample, skip, **dialect))))
    dialect, rows_by_line = max(splits, key=lambda split: _score_split(*split))
    if not rows_by_line:
        raise ValueError("the file has no rows of data.")
    rows = [[cell.strip() for cell in row] for row in rows_by_line.values()]
    width = _find_width(rows)
    lengths = [max(j + 1 for j, cell in enumerate(row) if cell) for row in rows]
    is_triangular = len(rows) > 3 and all(b == a + 1 for a, b in pairwise(lengths[1:]))
    title_rows = _count_title_rows(rows, lengths, width) if options.skip_rows is None else 0
    has_header = options.header
    if is_triangular:  # One cell above it is a title, such as PHYLIP's count of rows.
        title_rows = int(lengths[0] == 1 and lengths[1] != 2)
        if has_header is None:
            has_header = lengths[title_rows] + 1 != lengths[title_rows + 1]
    start, first, below = [*rows_by_line][title_rows], rows[title_rows], rows[title_rows + 1 :]
    if has_header is None:
        has_header = _is_header(first, below, start)
    title_has_numbers = any(len(_parse_numbers(row)) > 1 for row in rows[:title_rows])
    if title_rows and (title_has_numbers or not has_header):
        raise ValueError(
            f"line {start + 1} starts a table of {width:,} columns separated by "
            f"{dialect['delimiter']!r}, and the lines above it do not fit that. If they are a "
            f"title, pass --skip-rows {start}. Otherwise correct them, or pass --skip-rows 0."
        )
    if has_header and not is_triangular:
        first = _align_header(first, below, width, dialect["delimiter"])
    return Layout(dialect, start, width, first if has_header else None, is_triangular)


def _score_split(dialect: dict[str, Any], rows: dict[int, Row]) -> tuple[bool, bool, int]:
    """Prefer a separator that yields numbers, then any to a space, then most equal-length rows."""
    width = _find_width([*rows.values()][1:])
    matching = [row for row in rows.values() if len(row) == width > 1]
    return any(map(_has_number, matching)), dialect["delimiter"] != " ", len(matching)


def _find_width(rows: list[Row]) -> int:
    """Return the row length that accounts for the most cells."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: width * counts[width], default=0)


def _count_title_rows(rows: list[Row], lengths: list[int], width: int) -> int:
    """Count the rows above the table: those of another length, or at least half padding."""
    matching = [i for i, row in enumerate(rows) if lengths[i] <= width <= len(row)]
    # Every row may be padded.
    median_length = median(lengths[i] for i in matching[len(matching) // 2 :])
    first_index = next(i for i in matching if 2 * lengths[i] > median_length)
    above = rows[first_index - 1] if first_index else []
    is_short_header = len(above) == width - 1 > 1 and all(above)  # See `_align_header`.
    return first_index - 1 if is_short_header and _has_number(rows[first_index]) else first_index


def _is_header(first: Row, below: list[Row], start: int) -> bool:
    """Return whether the `first` row holds names. Raise ValueError if it is ambiguous.

    Its numbers could be names if three or more are sorted, if they are distinct integers, or if
    most lie outside the range of the next 20 rows or have fewer decimals.
    """
    numbers = _parse_numbers(first)
    if not numbers or first == [str(j) for j in range(len(first))]:  # pandas' default names.
        return True
    name_count = outlier_count = 0
    for cell, *cells in zip(first, *below[:20], strict=False):
        if (values := _parse_numbers(cells)) and NUMBER_PATTERN.fullmatch(cell):
            is_rounder = _count_decimals(cell) < min(map(_count_decimals, cells))
            is_in_range = min(values) <= _parse_numbers([cell])[0] <= max(values)
            outlier_count += is_rounder or not is_in_range
        elif values:
            name_count += math.isinf(to_number(cell))
    # Years, wavelengths and sample ids are sorted, or distinct integers, or unlike their columns.
    is_sorted = len(numbers) > 2 and sorted({*numbers}) in (numbers, numbers[::-1])
    is_ids = len({*numbers}) == len(numbers) and all(x.is_integer() for x in numbers)
    has_names = name_count or is_sorted or is_ids
    has_index = not first[0] and all(first[1:]) and all(row[0] for row in below)
    if name_count > len(numbers) or (has_names and has_index):  # pandas and R leave it unnamed.
        return True
    if has_names or 2 * outlier_count > len(numbers) or not first[0]:
        raise ValueError(
            f"line {start + 1} ({', '.join(first[:5])[:200]}) could be the columns' names or a "
            "row of data. Pass --header or --no-header."
        )
    return False


def _align_header(header: Row, below: list[Row], width: int, separator: str) -> Row:
    """Pad or trim `header` for rows that start with R's row names or end with a separator."""
    if len(header) != width - 1:
        return header if any(header[width:]) else header[:width]
    if not any(row[-1] for row in below):
        return [*header, ""]
    ids = _parse_numbers([row[0] for row in below])
    is_index = len({*ids}) == len(ids) and all(x.is_integer() for x in ids)
    if not is_index or (separator == "," and ids != [*range(1, len(ids) + 1)]):
        raise ValueError(
            "the rows have one field more than the header. If they start with row names, add a "
            "name for them to the header; if a comma is a decimal mark, save the file with "
            "semicolons."
        )
    return ["", *header]


def _count_decimals(cell: str) -> int:
    return sum(map(len, re.findall(r"[.,](\d+)", cell)))


def _has_number(cells: Row) -> bool:
    return any(map(NUMBER_PATTERN.fullmatch, cells))


def _parse_numbers(cells: Row) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if NUMBER_PATTERN.fullmatch(cell)]


@dataclass
class _TextColumn:
    """A column whose cells are joined in blocks, which takes a sixth of a list's memory."""

    blocks: tuple[bytes, ...]
    values: NDArray[np.float64]
    is_text: bool = True

    def to_texts(self) -> list[str]:
        blocks = [block.decode(errors="surrogateescape") for block in self.blocks]
        return _CELL_SEPARATOR.join(blocks).split(_CELL_SEPARATOR)

    def to_floats(self) -> NDArray[np.float64]:
        return self.values

    def to_typed(self) -> list[str | None]:
        return [text or None for text in self.to_texts()]


def _read_lines(file: TextIO, separators: str) -> Iterator[str]:
    """Yield the lines, and raise before parsing one over `MAX_COLUMNS` or `MAX_LINE_LENGTH`."""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        is_wide = len(line) >= MAX_COLUMNS and any(
            (len(line.split(None, MAX_COLUMNS)) - 1 if separator == " " else line.count(separator))
            >= MAX_COLUMNS
            for separator in separators
        )
        if is_wide or len(line) > MAX_LINE_LENGTH:
            limit = f"{MAX_COLUMNS:,} columns" if is_wide else f"{MAX_LINE_LENGTH:,} characters"
            raise ValueError(
                f"line {number} is over the limit of {limit}. Write one sample on each line, or "
                "save the matrix as a .npy file."
            )
        yield line.removeprefix("\ufeff")  # A byte order mark.


def _read_rows(lines: Iterable[str], layout: Layout) -> Iterator[Row]:
    """Yield the column names, and then each row below the header."""
    header, width = layout.header, layout.width
    records = _read_records(lines, layout.start, strict=True, **layout.dialect)
    if header:
        next(records)
    if layout.is_triangular:  # Pad the rows to the length of the last.
        ragged = list(records)
        width = max(len(header or []), *(len(cells) for _, cells in ragged))
        header = header and [""] * (width - len(header)) + header
        records = ((start, cells + [""] * (width - len(cells))) for start, cells in ragged)
    names = _fill_blank_names(header) if header else [f"column{j + 1}" for j in range(width)]
    yield names
    for start, cells in records:
        if len(cells) != len(names):
            raise ValueError(
                f"line {start + 1} has {len(cells):,} field(s) separated by "
                f"{layout.dialect['delimiter']!r}, and the table has {len(names):,}. It "
                f"starts with {cells[0][:40]!r}. Correct it, or pass --separator or --skip-rows."
            )
        yield cells


def _fill_blank_names(header: list[str]) -> list[str]:
    unnamed = next(j for j, name in enumerate(header) if name)
    digits = len(str(len(header) - 1))  # Zero-pad, because saved models store these names.
    names = [name or f"column{j:0{digits}}" for j, name in enumerate(header)]
    names[:unnamed] = [f"Unnamed: {j}" for j in range(unnamed)]
    if unnamed and INDEX_NAME not in names:
        names[0] = INDEX_NAME
    return names


def _parse_columns(rows: Iterator[list[str]], width: int, decimal_comma: bool) -> list[_TextColumn]:
    block_rows = min(_BLOCK_ROWS, math.ceil(_BLOCK_CELLS / width))
    texts, numbers = [], []
    while block := list(zip(*islice(rows, block_rows), strict=True)):
        joined = map(_CELL_SEPARATOR.join, block)
        texts.append([text.encode(errors="surrogateescape") for text in joined])
        numbers.append(np.array([to_numbers(cells, decimal_comma) for cells in block]))
    if not texts:
        raise ValueError("the file has no rows of data.")
    return list(map(_TextColumn, zip(*texts, strict=True), np.hstack(numbers)))
