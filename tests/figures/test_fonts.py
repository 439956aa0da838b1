"""Names in a script that Matplotlib's own fonts lack."""

import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.image import imread

from espjax.figures.decision import picture
from espjax.figures.fonts import wrap


def install(monkeypatch, folder, letters):
    """Make a font the only one of the system. It draws each of these letters as a full square."""
    pen, glyphs = TTGlyphPen(None), [".notdef", "square"]
    pen.moveTo((0, 0))
    for corner in (0, 1000), (1000, 1000), (1000, 0):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder(glyphs)
    font.setupCharacterMap(dict.fromkeys(map(ord, letters), "square"))
    font.setupGlyf(dict.fromkeys(glyphs, pen.glyph()))
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Squares", "styleName": "Regular", "psName": "Squares"})
    font.setupOS2()
    font.setupPost()
    font.save(folder / "squares.ttf")
    (folder / "broken.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: map(str, folder.glob("*.ttf")))


def saved(text, kind):
    figure = Figure((3, 2), dpi=72)
    figure.text(0.1, 0.3, text, size=50)
    with warnings.catch_warnings(action="error"):
        return picture(figure, kind)


def test_an_installed_font_draws_what_the_usual_one_lacks(monkeypatch, tmp_path, caplog):
    install(monkeypatch, tmp_path, "速度")
    (tmp_path / "name.png").write_bytes(saved("速度", "png"))

    assert (imread(tmp_path / "name.png")[..., 0] < 0.5).sum() == pytest.approx(2 * 50**2, rel=0.05)
    assert b"Squares" in saved("速度", "svg") and b"Squares" in saved("速度", "pdf")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_without_a_font_an_svg_keeps_the_text_and_others_say_what_to_install(monkeypatch, caplog):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert "角度</text>" in saved("角度", "svg").decode()
    assert "font" not in caplog.text
    for kind in "png", "pdf":
        saved("角度", kind)
    assert caplog.text.count("No installed font has 度角") == 1


def test_wide_characters_count_twice_in_a_line():

    assert wrap("ab 速度 cd 角度速度角", 7) == ["ab 速度", "cd 角度", "速度角"]
