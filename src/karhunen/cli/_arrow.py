"""Arrow tables with typed columns, from Parquet files and data frames."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from karhunen.cli._extras import import_optional
from karhunen.cli._tables import INDEX_NAME, Table, to_numbers

pa = import_optional("pyarrow", "Parquet or AnnData")
pq = import_optional("pyarrow.parquet", "Parquet")


class _ArrowColumn:
    def __init__(self, array: Any, decimal_comma: bool) -> None:
        self._array = array
        self._decimal_comma = decimal_comma
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        self.is_text = not any(is_kind(array.type) for is_kind in kinds)

    def to_texts(self) -> list[str]:
        array = self._array
        with suppress(pa.ArrowException):  # Arrow has no text form of lists, structures or bytes.
            array = array.cast(pa.large_string())
        return ["" if value is None else str(value) for value in array.to_pylist()]

    def to_floats(self) -> NDArray[np.float64]:
        if self.is_text:
            return to_numbers(self.to_texts(), self._decimal_comma)
        return np.asarray(self._array.cast(pa.float64(), safe=False))

    def to_typed(self) -> Any:
        return self._array


def read_parquet(path: Path, decimal_comma: bool) -> Table:
    """Read a Parquet file. The index and the categories in pandas' metadata become labels."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{path} is not a complete Parquet file: {error}") from None
    if len(table) == 0:
        raise ValueError(f"{path} has no rows of data.")
    frame = table.schema.pandas_metadata or {"columns": [], "index_columns": []}
    labels = [
        column["field_name"]
        for column in frame["columns"]
        if column["field_name"] in frame["index_columns"]
        or column["pandas_type"] == "categorical"
        or column["numpy_type"].startswith(("timedelta", "period"))
    ]
    if any(isinstance(index, dict) for index in frame["index_columns"]):
        # A RangeIndex is stored as its bounds, which pyarrow discards if the row count changed.
        import_optional("pandas", "A Parquet file with a RangeIndex")
        index = table.select([]).to_pandas().index
        if index.name or (index.start, index.step) != (0, 1):
            labels.append(str(index.name or INDEX_NAME))
            table = table.add_column(0, labels[-1], pa.array(index))
    names = [name.strip() for name in table.column_names]
    result = Table(names, [_ArrowColumn(array, decimal_comma) for array in table.columns])
    result.labels = {name.strip() for name in labels}
    strings = (pa.string(), pa.large_string(), pa.string_view())
    for name, column in result.columns.items():  # Only numbers and strings can be features.
        if column.is_text and column.to_typed().type not in strings:
            result.labels.add(name)
    return result


def from_frame(frame: Any) -> Table:
    """Convert a pandas frame to a table of its index and its columns."""
    names = [str(name) for name in (frame.index.name or INDEX_NAME, *frame.columns)]
    columns = [frame.index, *(column for _, column in frame.items())]
    return Table([*map(str.strip, names)], [_ArrowColumn(pa.array(x), False) for x in columns])
