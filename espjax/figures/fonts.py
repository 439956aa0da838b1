"""Fonts for names in any script. Matplotlib's own lack Chinese, among others."""

import contextlib
import functools
import logging
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from rich.cells import cell_len

_log = logging.getLogger("espjax")
_FILLER = "\0"


def add_fonts(figure: Figure) -> frozenset[str]:
    """Add installed fonts to each text that needs them. Returns the characters that none has."""
    lacking = {text: some for text in figure.findobj(Text) if (some := _lacking(text))}
    families, absent = _fallbacks(frozenset().union(*lacking.values()))
    for text in lacking:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    return absent


@contextlib.contextmanager
def legible(figure: Figure, kind: str) -> Iterator[None]:
    """A context in which to save a figure as a file of this `kind`, with every character drawn.

    If no installed font has a character, an SVG leaves the text to the viewer's fonts. Other kinds
    of file cause one warning that says what to install.
    """
    if not (absent := add_fonts(figure)):
        yield
        return
    if kind != "svg":
        _ask_for_font("".join(sorted(absent))[:8])
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def wrap(text: str, width: int, **options: Any) -> list[str]:
    """As `textwrap.wrap`, but a wide character counts twice."""
    filled = "".join(letter + _FILLER * (cell_len(letter) - 1) for letter in text)
    return [line.replace(_FILLER, "") for line in textwrap.wrap(filled, width, **options)]


def _lacking(text: Text) -> frozenset[str]:
    """The characters of a text that its own font does not have."""
    letters = frozenset(c for c in text.get_text() if c.isprintable() and not c.isascii())
    if not letters:
        return letters
    font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    return letters - _drawn(font, letters)


def _drawn(font: FT2Font, letters: frozenset[str]) -> frozenset[str]:
    return frozenset(letter for letter in letters if font.get_char_index(ord(letter)))


@functools.lru_cache(maxsize=256)
def _fallbacks(letters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """A short list of font families that cover these letters, and the letters that none covers."""
    held: dict[str, frozenset[str]] = {}
    # Matplotlib's own list of fonts is cached on disk, and would miss one that was just installed.
    for path in sorted(font_manager.findSystemFonts()) if letters else ():
        with contextlib.suppress(OSError, RuntimeError):
            font = FT2Font(path)
            if font.scalable and "LastResort" not in path and (some := _drawn(font, letters)):
                _register(path)
                held[font.family_name] = some
    families = []
    for family in sorted(held, key=lambda name: (-len(held[name]), "Sans" not in name)):
        if letters & held[family]:
            families.append(family)
            letters -= held[family]
    return families, letters


_register = functools.cache(font_manager.fontManager.addfont)


@functools.cache
def _ask_for_font(letters: str) -> None:
    _log.warning(
        "No installed font has %s, so the picture shows boxes. Install one, such as Noto Sans "
        "(on Debian, fonts-noto-cjk for Chinese), or write SVG or HTML.",
        letters,
    )
