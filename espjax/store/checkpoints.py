"""Named arrays in a NumPy `.npz` file. It appears whole or not at all, and zip checks its CRCs."""

import contextlib
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from espjax.errors import StoreError
from espjax.store import files

Arrays = dict[str, np.ndarray]
_DTYPES = "dtypes.json"  # NumPy's header cannot name bfloat16


class Rows(NamedTuple):
    """An array in pieces along its first axis, so that the host never holds all of it."""

    length: int
    pieces: Iterable[np.ndarray]

    def joined(self) -> np.ndarray:
        return np.concatenate(list(self.pieces))


def save(path: Path, arrays: Mapping[str, Rows], label: str = "") -> None:
    """`label` becomes the zip file's comment, and says whose arrays these are."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment, dtypes = label.encode(), {}
        for name, rows in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                dtypes[name] = _write(member, rows).name
        archive.writestr(zipfile.ZipInfo(_DTYPES), json.dumps(dtypes))


def load(path: Path, label: str = "") -> Arrays:
    """The arrays, exactly as saved."""
    with opened(path, label) as archive:
        dtypes = json.loads(archive.read(_DTYPES))
        return {name: _read(archive, name).view(dtype) for name, dtype in dtypes.items()}


@contextlib.contextmanager
def opened(path: Path, label: str) -> Iterator[zipfile.ZipFile]:
    """Open the file without reading any array. Refuse one that is cut short or mislabelled."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment == label.encode():
                yield archive
                return
    except MemoryError:
        raise
    except Exception as error:  # damage to a zip file or an array's header takes many forms
        reason = "fails its checksum" if "CRC" in str(error) else "cannot be read"
        raise StoreError(f"{path} is damaged: it {reason}.") from error
    raise StoreError(f"{path} is damaged: it is cut short, or is a copy of another file.")


def _write(member: IO[bytes], rows: Rows) -> np.dtype:
    pieces = iter(rows.pieces)
    first = next(pieces)
    shape, kind = (rows.length, *first.shape[1:]), np.lib.format.dtype_to_descr(first.dtype)
    header = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, header)
    for piece in itertools.chain([first], pieces):
        member.write(piece.ravel().view(np.uint8).data)
    return first.dtype


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # the checksum is compared at the end, however short the header says it is
    return array
