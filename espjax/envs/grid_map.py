"""Text maps for the grid world: the format, and the maps that come with it."""

import dataclasses
import enum
import functools
import re
import string
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from espjax.errors import InputError, match_name

MAX_SIDE = 1000
MAX_REWARD = 1e9  # leaves float32 room for sums and squares


class Kind(enum.IntEnum):
    """What a cell does. The agent can stand on the first two."""

    FLOOR = 0
    START = 1
    WALL = 2
    GOAL = 3  # ends the episode
    TRAP = 4  # ends the episode
    CLIFF = 5  # sends the agent back to the start


class Cell(NamedTuple):
    kind: Kind
    reward: float = 0.0


SYMBOLS = {
    ".": Cell(Kind.FLOOR),
    "S": Cell(Kind.START),
    "#": Cell(Kind.WALL),
    "G": Cell(Kind.GOAL, 1.0),
    "T": Cell(Kind.TRAP, -1.0),
    "C": Cell(Kind.CLIFF, -1.0),
}
_KINDS = {kind.name.lower(): kind for kind in Kind}
_ENTRY = re.compile(rf"(.|blocked)=({'|'.join(_KINDS)}|bounce|(?=[-+\d]))[-+.\d]*")  # no spaces
_ROWS = "give each row and legend entry its own line, with only spaces or tabs between cells"


@dataclasses.dataclass(frozen=True, eq=False)
class GridMap:
    """A parsed map. Its arrays are shared between callers, so they are read-only."""

    kinds: np.ndarray  # [rows, columns]
    rewards: np.ndarray  # [rows, columns]
    start: tuple[int, int]  # row, column
    bounce: bool  # whether a blocked move goes the opposite way instead of nowhere

    @property
    def shape(self) -> tuple[int, int]:
        return self.kinds.shape[0], self.kinds.shape[1]

    @property
    def standable(self) -> np.ndarray:
        """Where the agent can be when it acts [rows, columns]."""
        return self.kinds <= Kind.START


class _Token(NamedTuple):
    text: str
    line: int
    column: int

    def error(self, problem: str) -> InputError:
        return InputError(f"Map line {self.line}, column {self.column}: {problem}")


class _Line(NamedTuple):
    text: str
    number: int
    comment: str

    @property
    def symbols(self) -> str:
        return "".join(self.text.split())

    def tokens(self, pattern: str) -> list[_Token]:
        found = re.finditer(pattern, self.text)
        return [_Token(match[0], self.number, match.start() + 1) for match in found]


def load_map(source: str) -> GridMap:
    """The built-in map of that name, or the map that the text describes.

    Each cell is one character, and a line `SYMBOL = KIND REWARD` defines a symbol or changes one.
    Without a kind, a usual symbol keeps its own and a new one is a floor. Without a reward, the
    kind's applies. Rewards lie within ±10⁹, and a map has at most 1,000 rows and 1,000 columns.

    The maps `lecture`, `sparse`, `shaped` and `misleading` are our reading of the workshop lecture
    "Rethinking data efficiency in reinforcement learning", whose pictures are lost. Its value table
    is 26.24 · 0.9^distance. On `lecture` at discount 0.9, value iteration gives
    26.32 · 0.9^distance, within 0.5% of every printed cell but the top left, printed as 0.

    Args:
        source: A key of `MAPS`, or a map's text.

    Returns:
        The map, with each cell's kind and reward `[rows, columns]`.

    Raises:
        InputError: The text is no map, or a part of it would be ignored. The message names the line
            and the column.
    """
    if not isinstance(source, str):
        raise InputError(f"map={source!r} is not text; give a map, or one of {', '.join(MAPS)}.")
    name = source.strip()
    # A single line has no legend, so a lowercase word in it must be a map's name.
    if "\n" not in name and "\r" not in name and re.search("[a-z]{3}", name.split(";")[0]):
        source = MAPS[match_name("map", name, MAPS)]
    return parse_map(source)


def as_stored(source: str) -> str:
    """The map on which a folder's runs were really trained.

    Earlier versions ignored a part of some maps that are refused today. Such a map is returned
    without that part.
    """
    try:
        load_map(source)
    except InputError:
        return _bare(source)
    return source


def is_mended(stored: str, asked: str) -> bool:
    """Whether a stored map is refused today, and the asked one is what its runs were trained on."""
    return as_stored(stored) != stored and _bare(stored) == _bare(asked)


def _bare(text: str) -> str:
    """A map's text without comments, spare spaces and legend entries that no cell uses."""
    lines = [line for line in _lines(text) if line.symbols]
    rows = [line.symbols for line in lines if "=" not in line.text]
    used = set().union(*rows)
    entries = (line.text.partition("=") for line in lines if "=" in line.text)
    legend = ((key.strip(), " ".join(words.split())) for key, _, words in entries)
    kept = [f"{key} = {words}" for key, words in legend if len(key) != 1 or key in used]
    return "".join(f"{line}\n" for line in [*rows, *kept])


def _lines(text: str) -> list[_Line]:
    parts = (line.partition(";") for line in text.removeprefix("\ufeff").splitlines())
    return [_Line(own, number, comment) for number, (own, _, comment) in enumerate(parts, 1)]


@functools.lru_cache(maxsize=16)
def parse_map(text: str) -> GridMap:
    """Read rows of one-character cells, and legend lines such as `G = goal 10`."""
    lines = _lines(text)
    rows = [line for line in lines if line.text.strip() and "=" not in line.text]
    legend, bounce = _read_legend([line for line in lines if "=" in line.text], rows)
    if not rows:
        raise _Token("", 1, 1).error("there are no cells; write rows such as 'S..G'.")
    if len(rows) > MAX_SIDE:
        raise _cell(rows[MAX_SIDE], 0).error(f"a map has at most {MAX_SIDE} rows.")

    codes = {symbol: code for code, symbol in enumerate(legend)}
    _check_comments(lines, codes)
    _check_tabs(lines[rows[0].number - 1 : rows[-1].number], rows)
    width = len(rows[0].symbols)
    cells = np.array([_read_row(row, codes, width) for row in rows])
    kinds = np.array([cell.kind for cell in legend.values()], np.int8)[cells]
    rewards = np.array([cell.reward for cell in legend.values()], np.float32)[cells]
    kinds.flags.writeable = rewards.flags.writeable = False
    return GridMap(kinds, rewards, _find_start(kinds, rows), bounce)


def _cell(row: _Line, index: int) -> _Token:
    return row.tokens(r"\S")[index]


def _read_row(row: _Line, codes: dict[str, int], width: int) -> list[int]:
    symbols = row.symbols
    cells = [codes.get(symbol, -1) for symbol in symbols[:MAX_SIDE]]
    if -1 in cells:
        cell = _cell(row, cells.index(-1))
        if cell.text in ',|"':
            raise cell.error(f"unknown cell {cell.text!r}; {_ROWS}.")
        raise cell.error(
            f"unknown cell {cell.text!r}; use one of {' '.join(codes)}, define it on a line "
            f"such as '{cell.text} = floor 1', or start a comment with ';'."
        )
    if len(symbols) > MAX_SIDE:
        raise _cell(row, MAX_SIDE).error(f"a map has at most {MAX_SIDE} columns.")
    if len(cells) != width:
        raise _cell(row, min(width, len(cells) - 1)).error(
            f"this row has {len(cells)} cells and the first has {width}; make them equal. "
            "Spaces do not count: an empty cell is '.'."
        )
    return cells


def _check_comments(lines: list[_Line], known: Collection[str]) -> None:
    """Refuse a semicolon used as a separator, as the cells after it would become a comment."""
    for line in (line for line in lines if line.symbols):
        for piece in ("".join(piece.split()) for piece in line.comment.split(";")):
            cells = piece and all(c in known for c in piece) and not re.search("[a-z]{2}", piece)
            # In `G = 10 ; G = 5` the comment is a real one: it notes an earlier value.
            entry = _ENTRY.fullmatch(piece) and not line.symbols.startswith(piece[:2])
            if entry or (cells and "=" not in line.text):
                raise _Token(";", line.number, len(line.text) + 1).error(
                    f"';' starts a comment, so {piece!r:.20} would be lost; {_ROWS}."
                )


def _check_tabs(lines: list[_Line], rows: list[_Line]) -> None:
    """Refuse a spreadsheet's empty cells. Tabs are ignored, so the cells after one would shift."""
    tabs = {row.text.count("\t") for row in rows}
    if not (any("\t" in row.text.strip() for row in rows) or (len(tabs) == 1 and tabs != {0})):
        return
    indent = min(re.split(r"\S", row.text)[0].count("\t") for row in rows)
    gap = re.compile(rf"(?: *\t){{{indent}}}.*?(?:^|(?<=\t)) *\t")
    for line in (line for line in lines if "=" not in line.text):
        if found := gap.match(line.text.rstrip() or line.text):
            empty = _Token("\t", line.number, found.end())
            raise empty.error("the cell before this tab is empty; write '.' for a floor.")


def _find_start(kinds: np.ndarray, rows: list[_Line]) -> tuple[int, int]:
    starts = np.argwhere(kinds == Kind.START)[:2].tolist()
    if not starts:
        raise _cell(rows[0], 0).error("the grid that begins here has no start; mark one cell 'S'.")
    row, column = starts[-1]
    if len(starts) > 1:
        raise _cell(rows[row], column).error(
            "a second start; keep one, or set random_start to begin anywhere."
        )
    return row, column


def _read_legend(lines: list[_Line], rows: list[_Line]) -> tuple[dict[str, Cell], bool]:
    legend, bounce = dict(SYMBOLS), False
    defined: dict[str, _Token] = {}
    for line in lines:
        name, *rest = line.tokens(r"=|[^\s=]+")
        if len(rest) < 2 or rest[0].text != "=" or name.text == "=":
            raise name.error("write a legend line as 'SYMBOL = KIND REWARD', like 'G = goal 10'.")
        words = rest[1:]
        key = name.text if len(name.text) == 1 else name.text.lower()
        if defined.setdefault(key, name) != name:
            raise name.error(f"{key!r} is already defined on line {defined[key].line}; keep one.")
        if key == "blocked":
            bounce = _read_bounce(words)
        elif len(key) == 1:
            legend[key] = _read_cell(words, legend.get(key, SYMBOLS["."]))
        else:
            raise name.error(f"{name.text!r} is neither one character nor the setting 'blocked'.")
    used = set().union(*(row.text for row in rows))
    for key, name in defined.items():
        if key not in used and (meant := key.swapcase()) in used - defined.keys():
            raise name.error(f"the map has no {key!r}; did you mean {meant!r}?")
    return legend, bounce


def _read_bounce(words: list[_Token]) -> bool:
    rule = " ".join(word.text for word in words).lower()
    if rule not in ("stay", "bounce"):
        raise words[0].error(f"blocked is {rule!r}; write 'stay' or 'bounce'.")
    return rule == "bounce"


def _read_cell(words: list[_Token], cell: Cell) -> Cell:
    """Read a kind, a reward, or both in that order. A kind alone has its usual reward."""
    if (kind := _KINDS.get(words[0].text.lower())) is not None:
        cell, words = next(usual for usual in SYMBOLS.values() if usual.kind == kind), words[1:]
    if not words:
        return cell
    word, *extra = words
    try:
        reward = float(word.text)
    except ValueError:
        raise word.error(
            f"cannot read {word.text!r}; write a kind ({', '.join(_KINDS)}), then a reward "
            "such as -0.5."
        ) from None
    if not abs(reward) <= MAX_REWARD:
        raise word.error(f"the reward {word.text} is not between ±{MAX_REWARD:g}; scale it down.")
    if cell.kind == Kind.WALL and reward:
        raise word.error("a wall is never entered, so it pays nothing; remove the reward.")
    if extra:
        raise extra[0].error(f"{extra[0].text!r} follows the reward; write 'KIND REWARD'.")
    return Cell(cell.kind, reward)


def _lecture_grid(legend: str, marks: dict[tuple[int, int], str] | None = None) -> str:
    """An open 15×15 grid, from the top left to `G` at the bottom right."""
    marks = {**(marks or {}), (0, 0): "S", (14, 14): "G"}
    rows = ["".join(marks.get((row, column), ".") for column in range(15)) for row in range(15)]
    return "\n".join([*rows, legend])


def _shaped_grid() -> str:
    """Each step costs 0.01 for every cell that still lies between the agent and the goal."""
    symbols = f"G{string.ascii_lowercase}ZS"  # by distance, 0 to 28
    costs = [f"{symbol} = {-distance / 100}" for distance, symbol in enumerate(symbols)][1:]
    marks = {(row, column): symbols[28 - row - column] for row, column in np.ndindex(15, 15)}
    return _lecture_grid("\n".join(["G = goal 5", *costs]), marks)


MAPS = {
    "lecture": _lecture_grid("G = floor 5\nblocked = bounce"),
    "sparse": _lecture_grid("G = goal 5"),
    "shaped": _shaped_grid(),
    "misleading": _lecture_grid("G = goal 5\n+ = floor 0.5", {(3, 3): "+"}),
    "cliff": """
        ............
        ............
        ............
        SCCCCCCCCCCG
        . = -1
        S = -1
        C = -99  ; -100 with the step's own cost
        G = 0
    """,
    "rooms": """
        S...#....
        .......T.
        ..T.#....
        ....#....
        #.#####.#
        ....#....
        ..T.#.T..
        .........
        ....#...G
    """,
}
