"""Writing files so that a crash or a full disk never leaves half of one."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pandas as pd

from espjax.errors import StoreError
from espjax.store import ownership

T = TypeVar("T")
PARTIAL = ".partial"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Stop a job that has lost its folder, and turn a failure of the file system into a message."""
    ownership.check()
    try:
        yield
    except OSError as error:
        ownership.check()
        raise StoreError(
            f"Cannot write {path}: {error.strerror or error}. What was stored before is "
            "unchanged; repeat the command once this is fixed."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` in one step if all goes well."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            ownership.check()  # Check again, since writing a checkpoint may take minutes.
            partial.replace(path)
        except BaseException:
            # If the folder was replaced, a file of this name belongs to another job.
            ownership.check()
            partial.unlink(missing_ok=True)
            raise


def write(path: Path, content: str | bytes) -> None:
    """Replace a file in one step. One that already has this content is left alone."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if path.is_file() and path.read_bytes() == data:
            return
    with replacing(path) as file:
        file.write(data)


def read(path: Path, parse: Callable[[str], T]) -> T:
    """Parse one of our own files."""
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip()
        raise StoreError(f"{path} is damaged, or is not espjax's: {reason}.") from error


def versioned(text: str, latest: int, what: str) -> dict[str, Any]:
    """Parse one of our JSON files, and refuse it if a later espjax wrote it."""
    data = json.loads(text)
    if data["format"] > latest:
        raise StoreError(
            f"This {what} has format {data['format']}, and this espjax reads up to {latest}; "
            "upgrade espjax."
        )
    return data


def as_text(value: Any) -> Any:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which text stays text."""
    words = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.assign(**{name: table[name].map(as_text) for name in words})
    return safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n")


def from_csv(text: str) -> pd.DataFrame:
    return pd.read_csv(io.StringIO(text))
