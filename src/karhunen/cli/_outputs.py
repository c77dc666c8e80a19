"""The command's output files."""

import csv
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from karhunen._backend import Floats
from karhunen._files import reserve_output_file, wrap_write_errors
from karhunen.cli._delimited import NUMBER_PATTERN
from karhunen.cli._tables import Column

RESULT_SUFFIXES = (".npy", ".csv", ".tsv", ".parquet")
IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
_FORMULA = re.compile(r"\s*(=|[-+@].*[^-+])")


@dataclass(frozen=True)
class Output:
    """A path that the user gave, and the temporary file that will replace it."""

    path: Path
    temporary_path: Path

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the temporary file. A write error names `path`."""
        with wrap_write_errors(self.path), self.temporary_path.open("wb") as file:
            yield file

    def write_text(self, text: str) -> None:
        with self.open() as file:
            file.write(text.encode())

    def write_figure(self, figure: Any) -> None:
        with self.open() as file:
            figure.savefig(file, format=self.path.suffix[1:], dpi=150)


@contextmanager
def reserve_outputs(options: Namespace, **suffixes: Sequence[str]) -> Iterator[dict[str, Output]]:
    """Validate the output paths and create their temporary files, before any work is done.

    Each keyword names an output option and gives its allowed suffixes. The result maps the options
    that are set to their outputs, which replace the requested paths if the block succeeds.
    """
    inputs = (getattr(options, key, None) for key in ("data", "model"))
    used_paths = {path.resolve(): "the input" for path in inputs if path}
    outputs = {}
    with ExitStack() as stack:
        for key, allowed in suffixes.items():
            if (path := getattr(options, key)) is None:
                continue
            option, suffix = f"--{key.replace('_', '-')}", path.suffix.lower()
            if suffix not in allowed:
                raise ValueError(f"{option} {path} must name a {' or '.join(allowed)} file.")
            if key == "plot" or suffix == ".parquet":  # Report a missing extra early.
                import_module("karhunen.plot" if key == "plot" else "karhunen.cli._arrow")
            with wrap_write_errors(path):
                for other, role in used_paths.items():
                    is_same_file = path.exists() and other.exists() and path.samefile(other)
                    if is_same_file or other == path.resolve():
                        raise ValueError(f"{option} {path} is {role}. Choose another name.")
            used_paths[path.resolve()] = f"also {option}"
            outputs[key] = Output(path, stack.enter_context(reserve_output_file(path)))
        yield outputs


def write_results(
    output: Output, results: Floats, prefix: str, columns: Mapping[str, Column], verbatim: bool
) -> list[str]:
    """Write the passthrough `columns` and the (n, k) `results`. Return lines for the summary."""
    suffix = output.path.suffix.lower()
    names = [f"{prefix}{j + 1}" for j in range(results.shape[1])]
    conflicts = [name for name in columns if name.lower() in names]
    if conflicts and suffix != ".npy":
        raise ValueError(f"A result has the name of the column {conflicts[0]!r}. Rename it.")
    header = [*columns, *names]
    lines = [f"Wrote {output.path} ({format_shape(results)})."]
    with output.open() as file:
        if suffix == ".npy":
            # Hide the file object, because NumPy's C writer discards the cause of an error.
            np.save(SimpleNamespace(write=file.write), results)
            if columns:
                lines.append("A .npy file omits the other columns.")
        elif suffix == ".parquet":
            from karhunen.cli._arrow import pa, pq

            typed = [column.to_typed() for column in columns.values()]
            pq.write_table(pa.table([*typed, *results.T], names=header), file)
        else:
            texts = [column.to_texts() for column in columns.values()]
            if not verbatim and (count := sum(map(_escape_formulas, [header, *texts]))):
                lines.append(
                    f"{count:,} cell(s) that a spreadsheet would run as formulae now start with an "
                    "apostrophe. --verbatim leaves it out."
                )
            # Let `csv` write CRLF and convert it to LF, because it quotes only its own terminators.
            sink = SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n".encode()))
            writer = csv.writer(sink, delimiter="," if suffix == ".csv" else "\t")
            writer.writerow(header)
            writer.writerows(zip(*texts, *(map(str, x) for x in results.T), strict=True))
    return lines


def format_shape(matrix: Any) -> str:
    return f"{matrix.shape[0]:,} x {matrix.shape[1]:,}"


def _escape_formulas(cells: list[str]) -> int:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate. Return their count."""
    count = 0
    for i, cell in enumerate(cells):
        if _FORMULA.match(cell) and not NUMBER_PATTERN.fullmatch(cell):
            cells[i] = f"'{cell}"
            count += 1
    return count
