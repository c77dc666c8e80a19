"""A table's named columns, as text and as numbers."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

INDEX_NAME = "index"
"""The name given to a first column that has none."""

_MISSING_MARKERS = {"", "NA", "N/A", "#N/A", "NULL"}


class Column(Protocol):
    """The n cells of one column. `is_text` is false where the file stores them as numbers."""

    is_text: bool

    def to_texts(self) -> list[str]: ...

    def to_floats(self) -> NDArray[np.float64]:
        """Parse the cells with `to_number`."""

    def to_typed(self) -> Any:
        """Return the cells in a form that `pyarrow.table` accepts."""


class Table:
    """Named columns.

    Attributes
    ----------
    columns : each column, by its `make_unique` name
    labels : the columns that the file marks as not being measurements, such as an index
    has_names : whether the names come from the file
    messages : lines for the summary
    """

    def __init__(self, names: Sequence[str], columns: Iterable[Column]) -> None:
        self.columns = dict(zip(make_unique(names), columns, strict=True))
        self.labels: set[str] = set()
        self.has_names = True
        renamed = [new for new, old in zip(self.columns, names, strict=True) if new != old]
        self.messages = [f"Repeated names are numbered: {format_names(renamed)}"] if renamed else []


def to_numbers(texts: Sequence[str], decimal_comma: bool) -> NDArray[np.float64]:
    if decimal_comma:  # Invalidate cells with a point, because it may separate thousands.
        texts = [text.replace(".", "_").replace(",", ".") for text in texts]
    if "_" not in "".join(texts):
        with suppress(ValueError):
            return np.fromiter(map(float, texts), np.float64)  # Twice as fast as `to_number`.
    return np.array([to_number(text) for text in texts])


def to_number(text: str) -> float:
    """Parse a cell. Return NaN if it is missing, and infinity if it is not a finite number."""
    try:
        return math.inf if "_" in text else float(text)  # Python would read 2020_01 as 202001.
    except ValueError:
        return math.nan if text.strip().upper() in _MISSING_MARKERS else math.inf


def check_names(names: Iterable[str], columns: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in columns]:
        available = format_names([*columns])
        raise ValueError(f"There is no column {format_names(missing)} among {available}.")


def format_names(names: Sequence[str], max_count: int = 30) -> str:
    """Join at most `max_count` of `names` with commas, for a message."""
    shown = names if len(names) <= max_count else [*names[: max_count - 1], names[-1]]
    texts = [x[:80] if x.isprintable() and "," not in x else repr(x[:80]) for x in shown]
    if len(names) > max_count:
        texts.insert(-1, f"... ({len(names) - max_count:,} more)")
    return ", ".join(texts)


def make_unique(names: Sequence[str]) -> list[str]:
    """Append a suffix to each repeated name: a, a_1, a_2."""
    originals = set(names)
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        while seen[name] and f"{name}_{seen[name]}" in originals:
            seen[name] += 1
        numbered.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return numbered
