"""Reading CSV files that people have edited or saved from a spreadsheet, and .npz files.

`pandas.read_csv` does not do for these. It takes a title for the header, lets a stray quote swallow
rows without an error, and cannot name the line of a bad cell.
"""

import csv
import functools
import io
import re
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.store import files
from espjax.store.text import read_text

_MOST_TITLE_LINES = 20
_COMMENT = re.compile(r' *"?#( |[,;\s]*$)')  # "#DIV/0!" is a cell, not a comment
_NUMBER = re.compile(r"\s*[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


class Row(NamedTuple):
    line: int  # the line of the file on which it begins
    cells: list[str]  # one for each column
    written: int  # how many cells the line itself has


class Sheet(NamedTuple):
    header: list[str]  # in lower case, with underscores between words
    delimiter: str
    rows: Iterator[Row]


def read_sheet(path: Path, required: Collection[str]) -> Sheet:
    """Read the table whose header is the first line that names one of the `required` columns.

    Commas, semicolons or tabs separate cells. Titles, empty rows and `# ` comments are skipped.
    Anything else that would lose a row is refused.
    """
    lines = io.StringIO(read_text(path)).readlines()
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t":
            header = [_column_name(name) for name in line.split(delimiter)]
            if len(header) > 1 and any(name in required for name in header):
                _check_titles(path, lines[: number - 1], delimiter)
                lines[number:] = ["\n" if _COMMENT.match(x) else x for x in lines[number:]]
                records = _records(path, lines, delimiter, number)
                header = [_column_name(name) for name in next(records)[1]]
                for name in (name for name in header if name and header.count(name) > 1):
                    raise InputError(f"{path}, line {number}: two columns are named {name}.")
                return Sheet(header, delimiter, _rows(path, len(header), records))
    raise InputError(
        f"{path} has no header with a column named {next(iter(required))}; name the columns in "
        "line 1, with commas between them."
    )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


@functools.lru_cache(maxsize=64)  # a sweep reads a file for each of its experiments
def announce(what: str, label: str) -> None:
    """Say what was read. `label` identifies the contents, so that the cache drops repeats."""
    print(f"Read {what}.", file=sys.stderr)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a .npz file. Nothing is ever unpickled."""
    field = ""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {(field := name): np.asarray(archive[name]) for name in archive}
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(
            f"Cannot read {f'{field} in ' * bool(field)}{path}: {reason}. Give arrays of numbers, "
            "as numpy.savez writes them."
        ) from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    file = io.BytesIO()
    np.savez_compressed(file, allow_pickle=False, **arrays)
    files.write(path, file.getvalue())


def _column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _check_titles(path: Path, lines: list[str], delimiter: str) -> None:
    for number, line in enumerate(lines, 1):
        first, *others = (cell.strip().strip('"') for cell in line.split(delimiter))
        if is_number(first) and any(others):
            raise InputError(f"{path}, line {number} is a row above the header; move it below.")


def _records(
    path: Path, lines: list[str], delimiter: str, first: int
) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each record from line `first` on."""
    # A stray quote swallows rows, even in csv's strict mode. If it is never closed, it reaches the
    # line that is added here. If a later quote closes it, its cell has lines that look like rows.
    reader = csv.reader([*lines[first - 1 :], "\n"], delimiter=delimiter, skipinitialspace=True)
    start = first
    try:
        for cells in reader:
            end = first + reader.line_num - 1
            if end > start and (end > len(lines) or any(_has_row(c, delimiter) for c in cells)):
                raise csv.Error
            yield start, [cell.strip() for cell in cells]
            start = end + 1
    except csv.Error as error:
        quote = 'a quote (") opens and takes in the lines below; close it or remove it'
        problem = quote if first + reader.line_num - 1 > start else error
        raise InputError(f"{path}, line {start}: {problem}.") from error


def _has_row(cell: str, delimiter: str) -> bool:
    lines = cell.split("\n")[1:]
    return any(any(map(is_number, line.split(delimiter))) for line in lines if delimiter in line)


def _rows(path: Path, width: int, records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    for line, cells in records:
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {width}."
            )
        if any(cells):
            yield Row(line, cells[:width] + [""] * (width - len(cells)), len(cells))
