"""Reading the text files that a user gives."""

from pathlib import Path
from typing import Any

from espjax.errors import InputError


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without any byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line} is not UTF-8 text; open the file and save as UTF-8 "
            '(in Excel, as "CSV UTF-8").'
        ) from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from error


def expand(value: Any, folder: Path = Path()) -> Any:
    """`value`, in which each `@FILE` is replaced by the text of that file in `folder`."""
    if isinstance(value, dict):
        return {key: expand(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, folder) for item in value]
    named = isinstance(value, str) and value.startswith("@")
    return read_text(folder / value[1:]) if named else value
