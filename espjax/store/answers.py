"""The folder that `espjax ask` writes: pairs-N.npz and a person's answers-N.csv for each round."""

import itertools
import os
import re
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
_PICTURE = re.compile(r"pair-(\d{1,9})\.png\W*")


class Questions(NamedTuple):
    """The contents of such a folder. Pairs are numbered from 1, across all of its rounds."""

    folder: Path
    rounds: int = 0
    pairs: Segments | None = None  # [pairs, 2, length, ...]
    labels: np.ndarray = np.zeros(0, np.float32)  # [pairs], NaN without an answer

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Questions":
        """Read every round. A folder that does not exist has none."""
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
        if (sheet := folder / f"answers-{number}.csv").exists():
            raise InputError(f"{sheet} exists without {path.name}; restore that, or move it away.")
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
        """Write a new round, and return the path of its answer sheet. No earlier file changes."""
        if self.pairs is not None and _shapes(pairs) != _shapes(self.pairs):
            raise InputError(
                f"{self.folder} holds segments of {self.pairs.valid.shape[-1]} steps, with "
                f"observations {self.pairs.observation.shape[3:]}; match those, or choose another."
            )
        sheet = self.folder / f"answers-{self.rounds + 1}.csv"
        if sheet.exists():
            raise InputError(f"{sheet} has appeared meanwhile; ask again.")
        rows = ["pair,picture,answer"]
        for number, picture in enumerate(pictures, len(self.labels) + 1):
            files.write(self.folder / f"pair-{number:04}.png", picture)
            rows.append(f"{number},pair-{number:04}.png,")
        files.write(sheet, "\n".join([*rows, ""]))
        arrays = {field: np.asarray(array) for field, array in pairs._asdict().items()}
        sheets.write_arrays(self.folder / f"pairs-{self.rounds + 1}.npz", arrays)
        return sheet


def read(folder: str | os.PathLike[str]) -> Answers:
    """Read the answered pairs of every round, and say on standard error how many there are.

    Each `answers-N.csv` is a UTF-8 table with the columns `pair` and `answer`, and any others.
    An answer is `A`, `B` or `same` (also `equal` or `tie`), in either case. `skip`, or nothing,
    leaves the pair out. Rows may come in any order.

    Args:
        folder: What `espjax ask --out` wrote.

    Returns:
        A value for the setting `loop.answers`.

    Raises:
        InputError: A row cannot be read, or seems to have slipped. The message names its line.
    """
    questions = Questions.read(folder)
    if not questions.rounds:
        raise InputError(f"{folder} has no pairs-1.npz; give the folder that `espjax ask` wrote.")
    if (answers := questions.answers) is None:
        raise InputError(f"{folder} has no answer yet; write A, B or same in its answers-1.csv.")
    count, asked = len(answers.needed()["label"]), len(questions.labels)
    sheets.announce(f"answers to {count:,} of the {asked:,} pairs in {folder}", answers.label)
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


def _pair_number(cell: str) -> int:
    """The number in a cell. For other text it is 0, which is no pair's number."""
    try:
        return Rule(int).read("pair", cell)
    except InputError:
        return 0


def _read_labels(path: Path, asked: range) -> Iterator[tuple[int, float]]:
    header, _, rows = sheets.read_sheet(path, ["answer"])
    if "pair" not in header:
        raise InputError(f"{path} has no column named pair; keep the header pair,picture,answer.")
    seen: dict[int, int] = {}
    for line, cells, _ in rows:
        place = f"{path}, line {line}"
        pair, answer = cells[header.index("pair")], cells[header.index("answer")]
        if (number := _pair_number(pair)) not in asked:
            raise InputError(
                f"{place}: pair {pair!r:.40} is not in this round, which has pairs "
                f"{asked[0]} to {asked[-1]}."
            )
        if seen.setdefault(number, line) != line:
            raise InputError(f"{place}: pair {number} is in line {seen[number]} too; keep one.")
        if answer.lower() not in _LABELS:
            raise InputError(f"{place}: the answer {answer!r:.40} is not A, B, same or skip.")
        for title, cell in zip(header, cells, strict=True):
            if (picture := _PICTURE.match(cell)) and int(picture[1]) != number:
                raise InputError(f"{place}: pair {number} stands beside {cell}; match them again.")
            word = cell[picture.end() if picture else 0 :].lower()
            # An answer in another column has probably slipped. Beside a real answer and under a
            # heading, it is allowed as a second opinion.
            if word and word in _LABELS and title != "answer" and not (answer and title):
                raise InputError(
                    f"{place}: {cell!r} is under {title or 'no heading'}; move it to the column "
                    "answer, or write skip there."
                )
        yield number, _LABELS[answer.lower()]
