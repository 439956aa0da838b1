"""Demonstrations in a file: .npz, or CSV with a row for each step. See docs/goals.md."""

import array
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from espjax.errors import InputError
from espjax.goals.demonstrations import FIELDS, FLAGS, Demonstrations
from espjax.store import files, sheets

# The names that a file may use, including D4RL's and Minari's. `done` is left out, because it may
# or may not include time limits.
_FIELD_OF = {
    **{name: field for field in FIELDS for name in (field, f"{field}s", field.removesuffix("s"))},
    "obs": "observation",
    "next_obs": "next_observation",
    **dict.fromkeys(["terminal", "terminals", "terminations"], "terminated"),
    **dict.fromkeys(["timeout", "timeouts", "truncations"], "truncated"),
}
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# A number such as 1,107, whose mark may separate either thousands or decimals.
_AMBIGUOUS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([,.])\d{3}(?!\S)")


def read(path: str | os.PathLike[str]) -> Demonstrations:
    """Read demonstrated steps, and say on standard error how many there are.

    A `.npz` file has an array `[steps, ...]` for each field, and nothing in it is unpickled. Any
    other file is a UTF-8 table with a row for each step, and columns such as `observation_0`,
    `observation_1` and `action`. Commas, semicolons or tabs separate cells. It may have title
    lines, empty rows, `# ` comments and decimal commas. `1,107` is read as 1.107 only if the
    file's other numbers or its semicolons show that it uses decimal commas.

    | Field | Also read as | Needed for |
    |---|---|---|
    | `observation`, `action` | `obs`, and plurals | Everything. A discrete action counts from 0 |
    | `reward`, `next_observation` | `next_obs`, and plurals | Replay |
    | `terminated` | `terminals`, `terminations` | Replay |
    | `truncated` | `timeouts`, `truncations` | Nothing |
    | `features`, `feature_discounts` | | Replay with `env.features` |
    | `action_mask`, `next_action_mask` | | Replay where masks come from the state |

    Other arrays and columns are left out. So is `done`, as it may include time limits.

    Returns:
        A value for the setting `loop.demonstrations`.

    Raises:
        InputError: A part of the file cannot be read. The message names the line or the field.
    """
    path = Path(path).expanduser()
    shown, others = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path)
    steps = len(shown.needed()["action"])
    rest = f", leaving out {textwrap.shorten(', '.join(others), 80)}" * bool(others)
    sheets.announce(f"{steps:,} step{'s' * (steps > 1)} from {path}{rest}", shown.label)
    return shown


def write(path: str | os.PathLike[str], demonstrations: Demonstrations) -> None:
    """Write demonstrated steps, so that `read` gives them back exactly.

    A path that ends in `.npz` gets NumPy's format, and any other gets CSV.
    """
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


def _read_npz(path: Path) -> tuple[Demonstrations, list[str]]:
    """The steps, and the names of the arrays that are not used."""
    arrays = sheets.read_arrays(path)
    names = _by_field(path, (name for name in arrays if name.lower() in _FIELD_OF))
    shown = Demonstrations.of({field: arrays[name] for field, name in names.items()}, path.name)
    return shown, [name for name in arrays if name not in names.values()]


def _read_csv(path: Path) -> tuple[Demonstrations, list[str]]:
    sheet = sheets.read_sheet(path, ["action", "actions", "action_0", "action_1", "action0"])
    header, columns = sheet.header, _columns(path, sheet.header)
    used = [place for places in columns.values() for place in places]
    values, lines, typed = {field: array.array("d") for field in columns}, [], []
    for line, cells, _ in _aligned(path, sheet, used):
        lines.append(line)
        typed.append(" ".join([cells[place] for place in used]))
        for field, places in columns.items():
            for place in places:
                try:
                    values[field].append(_number(cells[place], field))
                except ValueError as error:
                    raise InputError(f"{path}, line {line}: {header[place]} {error}.") from None
    if not lines:
        raise InputError(f"{path} has a header but no steps.")
    _check_decimals(path, lines, typed, sheet.delimiter)
    arrays = {field: np.reshape(numbers, (len(lines), -1)) for field, numbers in values.items()}
    others = [title for place, title in enumerate(header) if title and place not in used]
    return Demonstrations.of(arrays, path.name, lines), others


def _aligned(path: Path, sheet: sheets.Sheet, used: Sequence[int]) -> Iterator[sheets.Row]:
    """The rows, refusing any whose numbers may have shifted into a column that is not read."""
    after = range(max(used, default=0) + 1, len(sheet.header))
    first_of_width: dict[int, int] = {}
    ends_in_numbers = False
    for row in sheet.rows:
        first_of_width.setdefault(row.written, row.line)
        for place in (place for place in after if sheets.is_number(row.cells[place])):
            ends_in_numbers = True
            if not sheet.header[place]:
                raise InputError(
                    f"{path}, line {row.line}: {row.cells[place]} is under no heading; move the "
                    "row's numbers back to their columns, or name this one."
                )
        if ends_in_numbers and len(first_of_width) > 1:
            (usual, first), (width, line), *_ = first_of_width.items()
            raise InputError(
                f"{path}, line {line} has {width} cells and line {first} has {usual}, so one of "
                "them may have shifted; give every row a cell for each column."
            )
        yield row


def _check_decimals(path: Path, lines: Sequence[int], rows: Sequence[str], delimiter: str) -> None:
    """Refuse a number such as 1,107, unless the rest of the file shows that it has decimals."""
    text = "\n".join(rows)
    if "," not in text:
        return
    marks = {",", "."} & set(_AMBIGUOUS.sub("", text)) or {"," if delimiter == ";" else "."}
    for found in (found for found in _AMBIGUOUS.finditer(text) if marks != {found[1]}):
        line, number = lines[text.count("\n", 0, found.start())], found[0]
        whole, decimal = number.replace(found[1], ""), number.replace(",", ".")
        raise InputError(
            f"{path}, line {line}: {number} may be {whole} or {decimal}; write the numbers with "
            "one kind of decimal mark, and no thousands separators."
        )


def _number(cell: str, field: str) -> float:
    if field in FLAGS and cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        wanted = "true or false" if field in FLAGS else "one number, such as -1234.5"
        raise ValueError(f"is {f'{cell!r:.40}' if cell else 'empty'}; give {wanted}") from None
