"""A folder of questions: for each round, pairs-N.npz and a person's answers-N.csv."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from espjax.errors import InputError
from espjax.goals.preferences import Answers
from espjax.networks.reward import Segments
from espjax.settings import Rule
from espjax.store import files, sheets

_LABELS = {"a": 1.0, "b": 0.0, "same": 0.5, "equal": 0.5, "tie": 0.5, "skip": np.nan, "": np.nan}


class Questions(NamedTuple):
    """What a folder holds. Pairs are numbered from 1, across its rounds."""

    folder: Path
    rounds: int = 0
    pairs: Segments | None = None  # [pairs, 2, length, ...]
    labels: np.ndarray = np.zeros(0, np.float32)  # [pairs], NaN without an answer

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Questions":
        """A folder that does not exist has no rounds."""
        folder, rounds = Path(folder).expanduser(), []
        labels: list[float] = []
        for number in itertools.count(1):
            if not (path := folder / f"pairs-{number}.npz").exists():
                break
            rounds.append(_read_pairs(path))
            if _shapes(rounds[-1]) != _shapes(rounds[0]):
                raise InputError(f"{path} has other segments than the first round; remove it.")
            asked = range(len(labels) + 1, len(labels) + 1 + len(rounds[-1].valid))
            given = dict(_read_labels(folder / f"answers-{number}.csv", asked))
            labels += [given.get(pair, np.nan) for pair in asked]
        if len(list(folder.glob("pairs-*.npz"))) > len(rounds):
            raise InputError(f"{path} is missing, though later rounds are there; restore it.")
        if not rounds:
            return cls(folder)
        pairs = Segments._make(map(np.concatenate, zip(*rounds, strict=True)))
        return cls(folder, len(rounds), pairs, np.array(labels, np.float32))

    @property
    def answers(self) -> Answers | None:
        if self.pairs is None or not (answered := ~np.isnan(self.labels)).any():
            return None
        arrays = {**self.pairs._asdict(), "label": self.labels}
        kept = {field: array[answered] for field, array in arrays.items()}
        return Answers.named(self.folder.resolve().name, kept)

    def add(self, pairs: Segments, pictures: Iterator[bytes]) -> Path:
        """Write a new round, and give its file of answers. No earlier file changes."""
        if self.pairs is not None and _shapes(pairs) != _shapes(self.pairs):
            raise InputError(
                f"{self.folder} holds segments of {self.pairs.valid.shape[-1]} steps, with "
                f"observations {self.pairs.observation.shape[3:]}; match those, or choose another."
            )
        sheet = self.folder / f"answers-{self.rounds + 1}.csv"
        if sheet.exists():
            raise InputError(f"{sheet} exists without its pairs; move it away.")
        rows = ["pair,picture,answer"]
        for number, picture in enumerate(pictures, len(self.labels) + 1):
            files.write(self.folder / f"pair-{number:04}.png", picture)
            rows.append(f"{number},pair-{number:04}.png,")
        files.write(sheet, "\n".join([*rows, ""]))
        arrays = {field: np.asarray(array) for field, array in pairs._asdict().items()}
        sheets.write_arrays(self.folder / f"pairs-{self.rounds + 1}.npz", arrays)
        return sheet


def read(folder: str | os.PathLike[str]) -> Answers:
    """The answered pairs of every round."""
    questions = Questions.read(folder)
    if not questions.rounds:
        raise InputError(f"{folder} has no pairs-1.npz; give the folder that `espjax ask` wrote.")
    if (answers := questions.answers) is None:
        raise InputError(f"{folder} has no answer yet; write A, B or same in its answers-1.csv.")
    return answers


def _shapes(pairs: Segments) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in pairs]


def _read_pairs(path: Path) -> Segments:
    arrays = sheets.read_arrays(path)
    leading = arrays["valid"].shape if "valid" in arrays else ()
    for field in reversed(Segments._fields):
        array = arrays.get(field, np.zeros(0))
        shaped = array.shape[1:2] == (2,) and array.ndim > 2 and array.shape[:3] == leading
        if not (shaped and array.dtype.kind in "biuf" and np.isfinite(array).all()):
            raise InputError(f"{path}: {field} is not finite numbers [pairs, 2, length, ...].")
    return Segments(**{field: arrays[field] for field in Segments._fields})  # type: ignore[arg-type]


def _whole(cell: str) -> int:
    """The number of a pair, or 0, which none has."""
    try:
        return Rule(int).read("pair", cell)
    except InputError:
        return 0


def _read_labels(path: Path, asked: range) -> Iterator[tuple[int, float]]:
    header, rows = sheets.read_sheet(path, ["answer"])
    if "pair" not in header:
        raise InputError(f"{path} has no column named pair; keep the header pair,picture,answer.")
    seen: dict[int, int] = {}
    for line, cells in rows:
        pair, answer = cells[header.index("pair")], cells[header.index("answer")]
        if (number := _whole(pair)) not in asked:
            raise InputError(
                f"{path}, line {line}: pair {pair!r:.40} is not in this round, which has pairs "
                f"{asked[0]} to {asked[-1]}."
            )
        if seen.setdefault(number, line) != line:
            raise InputError(
                f"{path}, line {line}: pair {number} is in line {seen[number]} too; keep one."
            )
        if answer.lower() not in _LABELS:
            raise InputError(
                f"{path}, line {line}: the answer {answer!r:.40} is not A, B, same or skip."
            )
        yield number, _LABELS[answer.lower()]
