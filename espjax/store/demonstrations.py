"""Demonstrations in a file: .npz, or CSV with a row for each step. See docs/goals.md."""

import array
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from espjax.errors import InputError
from espjax.goals.demonstrations import FIELDS, FLAGS, Demonstrations
from espjax.store import files, sheets

# D4RL's and Minari's names among them. `done` is not: it may or may not include time limits.
_FIELD_OF = {
    **{name: field for field in FIELDS for name in (field, f"{field}s", field.removesuffix("s"))},
    "obs": "observation",
    "next_obs": "next_observation",
    **dict.fromkeys(["terminal", "terminals", "terminations"], "terminated"),
    **dict.fromkeys(["timeout", "timeouts", "truncations"], "truncated"),
}
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read(path: str | os.PathLike[str]) -> Demonstrations:
    """Other arrays and columns, such as an episode's number, are left out."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".npz":
        return _read_csv(path)
    arrays = sheets.read_arrays(path)
    names = _by_field(path, (name for name in arrays if name.lower() in _FIELD_OF))
    return Demonstrations.of({field: arrays[name] for field, name in names.items()}, path.name)


def write(path: str | os.PathLike[str], demonstrations: Demonstrations) -> None:
    """As .npz, or under any other name as CSV."""
    path, arrays = Path(path).expanduser(), demonstrations.needed()
    if path.suffix.lower() == ".npz":
        return sheets.write_arrays(path, arrays)
    header = [
        field if rows.shape[1] == 1 else f"{field}_{column}"
        for field, rows in arrays.items()
        for column in range(rows.shape[1])
    ]
    cells = np.concatenate(list(arrays.values()), axis=1, dtype=np.float32).astype(str)
    rows = (",".join(cell.removesuffix(".0") for cell in row) for row in cells)
    return files.write(path, "\n".join([",".join(header), *rows, ""]))


def _by_field(path: Path, names: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (other := found.setdefault(_FIELD_OF[name.lower()], name)) != name:
            raise InputError(f"{path} has both {other} and {name}; keep one.")
    return found


def _columns(path: Path, header: list[str]) -> dict[str, list[int]]:
    """The columns of each field, in the order of their numbers."""
    numbered: dict[str, list[tuple[int, int]]] = {}
    for column, title in enumerate(header):
        found = re.fullmatch(r"(\D+?)_?(\d{0,9})", title)
        if found and found[1] in _FIELD_OF:
            numbered.setdefault(found[1], []).append((int(found[2] or 0), column))
    columns = {}
    for field, name in _by_field(path, numbered).items():
        numbers, places = zip(*sorted(numbered[name]), strict=True)
        first = min(numbers[0], 1)
        if numbers != tuple(range(first, first + len(numbers))):
            raise InputError(
                f"{path}: the columns of {name} skip or repeat a number; name them {name}_0, "
                f"{name}_1 and so on."
            )
        columns[field] = list(places)
    return columns


def _read_csv(path: Path) -> Demonstrations:
    header, rows = sheets.read_sheet(path, ["action", "actions", "action_0", "action_1", "action0"])
    columns = _columns(path, header)
    values, lines = {field: array.array("d") for field in columns}, []
    for line, cells in rows:
        lines.append(line)
        for field, places in columns.items():
            for place in places:
                try:
                    values[field].append(_number(cells[place], field))
                except ValueError as error:
                    raise InputError(f"{path}, line {line}: {header[place]} {error}.") from None
    if not lines:
        raise InputError(f"{path} has a header but no steps.")
    arrays = {field: np.reshape(numbers, (len(lines), -1)) for field, numbers in values.items()}
    return Demonstrations.of(arrays, path.name, lines)


def _number(cell: str, field: str) -> float:
    if field in FLAGS and cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    if "," in cell and _THOUSANDS.fullmatch(cell):
        whole, decimal = cell.replace(",", ""), cell.replace(",", ".")
        raise ValueError(f"is {cell!r}, which may be {whole} or {decimal}; write one of those")
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        wanted = "true or false" if field in FLAGS else "one number"
        raise ValueError(f"is {f'{cell!r:.40}' if cell else 'empty'}; give {wanted}") from None
