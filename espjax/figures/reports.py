"""A whole report: its tables and figures, as one page or as a folder of files."""

import base64
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from espjax import analysis
from espjax.analysis import formatting, selection, tables
from espjax.analysis.learning import Threshold
from espjax.analysis.results import Results, Sources, collect
from espjax.errors import InputError
from espjax.figures import curves, paper, scores, sweeps
from espjax.figures.paper import PaperFigure
from espjax.store import files

_FIGURE_FORMATS = ("pdf", "svg", "png")
_PAGE_FIGURE_WIDTH = 3.8  # inches. Its text is legible when it fills a phone's screen
_RECORD = ".espjax-export.json"
_EXPORTED = re.compile(
    r"(best|improvement|aggregate|diverged|unfinished)\.(csv|md|tex)"
    r"|(profiles|(curves|spread|sensitivity|losses)-[\w-]+)\.(pdf|svg|png)"
)


class Item(NamedTuple):
    kind: str  # the page has a heading and a caption for each
    env: str | None
    content: pd.DataFrame | Figure | str  # text says why there is nothing to show


class Report:
    """Everything that `espjax report` shows, made once.

    Args:
        threshold: as for `analysis.speed`.
    """

    def __init__(self, runs: Sources, threshold: Threshold = None) -> None:
        self.results, self.threshold = collect(runs), threshold

    @functools.cached_property
    def items(self) -> list[Item]:
        """The tables and figures, in the order of the page. The figures have a paper's width."""
        return self._with_figures(paper.WIDTH)

    def _with_figures(self, width: float) -> list[Item]:
        with paper.sized(width):
            figures = list(_figures(self.results))
        findings, details = self._tables
        return [
            item
            for item in [*findings, *figures, *details]
            if not (isinstance(item.content, pd.DataFrame) and item.content.empty)
        ]

    @functools.cached_property
    def _tables(self) -> tuple[list[Item], list[Item]]:
        """Those that come before the figures, and those that come after."""
        ordered = tables.for_reading(self.results)
        details = [Item("seeds", None, analysis.seeds(ordered))]
        for table in (analysis.diverged, analysis.unfinished, analysis.settings, analysis.versions):
            details.append(Item(table.__name__, None, table(self.results)))
        return list(_findings(self.results, ordered, self.threshold)), details

    def html(self) -> str:
        """The text of one page, which needs no other file, no network and no script."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("espjax.figures"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(
            readable=formatting.readable,
            numeric=formatting.right_aligned,
            svg=_svg,
            css=_css_string,
            zip=zip,
        )
        templates.tests["bold"] = lambda cell: isinstance(cell, formatting.Bold)
        templates.tests["figure"] = lambda content: isinstance(content, PaperFigure)
        return templates.get_template("report.html").render(
            results=self.results,
            items=self._with_figures(_PAGE_FIGURE_WIDTH),
            conclusion=analysis.conclusion(self.results, self.threshold),
            notes=analysis.notes(self.results),
        )

    def export(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each figure as PDF, SVG and PNG, and each table as CSV, Markdown and LaTeX.

        Args:
            folder: created if necessary. Files that are left over from an earlier export are
                removed, unless you have edited them. Your own files stay.

        Returns:
            The files written.
        """
        stems = {env: re.sub(r"[^\w-]+", "-", env)[:60] for env in self.results.envs}
        if len({stem.lower() for stem in stems.values()}) < len(stems):
            stems = {env: f"{stem}-{n}" for n, (env, stem) in enumerate(stems.items(), 1)}
        contents: dict[str, bytes] = {}
        for kind, env, content in self.items:
            stem = kind if env is None else f"{kind}-{stems[env]}"
            if isinstance(content, PaperFigure):
                contents |= {f"{stem}.{end}": content.to_bytes(end) for end in _FIGURE_FORMATS}
            elif isinstance(content, pd.DataFrame):
                contents |= {
                    stem + end: to(content).encode() for end, to in formatting.FORMATS.items()
                }
        return _replace_export(Path(folder).expanduser(), contents)


def _replace_export(folder: Path, contents: dict[str, bytes]) -> list[Path]:
    """Write the files, with a record of their digests by which the next export recognises them."""
    record, others = folder / _RECORD, [p for p in folder.glob("*") if p.name not in contents]
    if record.exists():
        earlier = files.read(record, lambda text: dict(json.loads(text)))
    elif (folder / "versions.tex").exists():  # an export from before there were records
        earlier = {}
        if stale := sorted(path.name for path in others if _EXPORTED.fullmatch(path.name)):
            raise InputError(
                f"{folder} holds files of an earlier report, which this one would not replace: "
                f"{', '.join(stale)}. Remove them, or choose another folder."
            )
    else:
        earlier = {}
    with files.writing(folder):
        for path in others:
            if path.name in earlier and earlier[path.name] == _digest(path.read_bytes()):
                path.unlink()
    files.write(record, json.dumps({name: _digest(data) for name, data in contents.items()}))
    for name, data in contents.items():
        files.write(folder / name, data)
    return [folder / name for name in contents]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _findings(results: Results, ordered: Results, threshold: Threshold) -> Iterator[Item]:
    if len(selection.candidates(results)) > 1:
        yield Item("comparison", None, analysis.comparison(results))
    yield Item("best", None, tables.winners(results))
    yield Item("summary", None, analysis.summary(ordered))
    yield Item("improvement", None, analysis.improvement(results))
    yield Item("speed", None, analysis.speed(ordered, threshold))
    yield Item("area", None, analysis.area(ordered))
    if len(results.envs) > 1:
        yield _attempt("aggregate", None, analysis.aggregate, results)


def _figures(results: Results) -> Iterator[Item]:
    for env in results.envs:
        own = results.only(env)
        yield Item("curves", env, curves.learning_curves(own))
        yield Item("seed-curves", env, curves.seed_curves(own))
        yield Item("spread", env, scores.spread(own))
        if len({arm.sweep_key for arm in own.arms.values()}) < len(own.arms):
            yield Item("sensitivity", env, sweeps.sensitivity(own))
        yield _attempt("losses", env, curves.losses, own)
    if len(selection.candidates(results)) > 1:
        yield _attempt("profiles", None, scores.profiles, results)


def _attempt(
    kind: str, env: str | None, make: Callable[[Results], pd.DataFrame | Figure], results: Results
) -> Item:
    """The item, or the reason why these results do not allow it."""
    try:
        return Item(kind, env, make(results))
    except InputError as reason:
        return Item(kind, env, str(reason))


def _css_string(text: str) -> str:
    """Every character as an escape, so that no text can end the string or the style sheet."""
    return "".join(f"\\{ord(letter):06x}" for letter in text)


def _svg(figure: PaperFigure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(figure.to_bytes('svg')).decode()}"
