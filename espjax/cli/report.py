"""`espjax report`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from espjax.cli import output
from espjax.errors import InputError

T = TypeVar("T")
_FEW_ROWS = 8  # for the speed and area tables of a large sweep


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="One or more run folders.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write one self-contained page.")
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write figures as PDF, SVG, PNG and tables as CSV, Markdown, LaTeX."
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Score the runs at this step, not at their ends."),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TEXT",
            help="Your name for a folder, an algorithm or an environment. Folders with different "
            "labels are different methods. Repeatable.",
        ),
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[ENV=]RETURN",
            help="The return to which learning is timed. By default 90% of the way from the first "
            "return to the best final one. Repeatable.",
        ),
    ] = None,
) -> None:
    """Compare runs: final returns and speed of learning with intervals, and a page of figures."""
    if out is not None and (out.suffix.lower() not in (".html", ".htm") or out.is_dir()):
        raise InputError(
            f"--out {out} is not an HTML file, such as report.html. For other formats, use "
            "--export DIR."
        )
    if export is not None and export.is_file():
        raise InputError(f"--export {export} is a file; give a folder.")
    labels = _without_repeats("--label", (_label(text, folders) for text in label or ()))
    levels = _without_repeats("--threshold", map(_threshold, threshold or ()))
    from espjax import analysis, figures
    from espjax.analysis.tables import MOST_ROWS, for_reading
    from espjax.store import files

    results = analysis.collect(folders, step, labels=labels)
    everywhere = dict.fromkeys(results.envs, levels.pop("")) if "" in levels else {}
    levels = everywhere | {labels.get(env, env): level for env, level in levels.items()}
    ordered = for_reading(results)
    speed = analysis.speed(ordered, levels)  # first, as it may refuse a threshold
    few = MOST_ROWS if ordered is results else _FEW_ROWS
    print(analysis.conclusion(results, levels), end="\n\n")
    output.print_frame(
        "Interquartile mean (IQM) of the return", analysis.summary(ordered), MOST_ROWS
    )
    output.print_frame(output.BEST, analysis.best(results), MOST_ROWS)
    output.print_frame("Probability of improvement", analysis.improvement(results), MOST_ROWS)
    output.print_frame("Median time to a threshold", speed, few, once=["env", "threshold"])
    area, title = analysis.area(ordered), "Area under the curve, as a mean return"
    output.print_frame(title, area, few, once=["env"])
    for note in analysis.notes(results):
        print(note)
    if out is None and export is None:
        print("Add --out FILE.html for a page with figures, or --export DIR for a paper's files.")
        return
    whole = figures.Report(results, levels)
    if out is not None:
        files.write(out.expanduser(), whole.html())
        print(f"Wrote {out}.")
    if export is not None:
        print(f"Wrote {len(whole.export(export))} files to {export}.")


def _label(given: str, folders: Sequence[Path]) -> tuple[str, str]:
    """Split NAME=TEXT. Either part may contain `=`, so a split that names a folder comes first."""
    splits = [(given[:at], given[at + 1 :]) for at, sign in enumerate(given) if sign == "="]
    if not (splits and splits[0][0]):
        raise InputError(f"--label {given} is not NAME=TEXT, such as {folders[0]}=Baseline.")
    named = {folder.resolve(): str(folder) for folder in folders}
    for name, text in reversed(splits):
        if folder := named.get(Path(name).resolve()):
            return folder, text
    return splits[0]


def _threshold(given: str) -> tuple[str, float]:
    env, _, number = given.rpartition("=")
    try:
        return env, float(number)
    except ValueError:
        raise InputError(
            f"--threshold {given} is not a return, such as 475 or CartPole-v1=475."
        ) from None


def _without_repeats(option: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise InputError(f"{option} is given twice{f' for {name}' * bool(name)}; keep one.")
        found[name] = value
    return found
