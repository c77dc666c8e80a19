"""Plain-text tables, for the printed form of results."""

from collections.abc import Collection, Iterable, Mapping

_COLUMN_GAP = "  "


def format_table(
    columns: Mapping[str, Iterable[str]], *, left_aligned: Collection[str] = ()
) -> list[str]:
    """Return the lines of a table: the headings, and then one line for each row.

    `columns` maps each heading to its cells, which are already formatted. All columns must have
    the same length. Each is as wide as its widest entry, and is aligned to the right unless
    `left_aligned` holds its heading.
    """
    padded = []
    for heading, cells in columns.items():
        entries = [heading, *cells]
        width = max(map(len, entries))
        align = str.ljust if heading in left_aligned else str.rjust
        padded.append([align(entry, width) for entry in entries])
    return [_COLUMN_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]
