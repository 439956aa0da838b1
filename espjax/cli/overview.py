"""`espjax summarize` and `espjax compare`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from espjax.cli import cache, choosing, common, output
from espjax.cli.explain import check_outs
from espjax.errors import InputError

if TYPE_CHECKING:
    from espjax.explanations.comparison import Comparison
    from espjax.explanations.summary import Summary

_KINDS = (".html", ".png", ".svg", ".pdf", ".json")
Outs = Annotated[
    list[Path] | None,
    typer.Option("--out", metavar="FILE", help=f"Also write a file: {', '.join(_KINDS)}."),
]
_TWICE = "Give it once for both, or once for each."


def summarize(
    folder: common.RunFolder,
    seed: choosing.Seed = None,
    run_id: choosing.RunId = None,
    step: choosing.Snapshot = None,
    features: choosing.FeatureSet = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
    outs: Outs = None,
) -> None:
    """Sum a policy up: what it earns, what it does where, and where its choice matters most."""
    check_outs(outs or [], _KINDS)
    cache.use_compilation_cache()
    from espjax.explanations.summary import summarize

    source = choosing.Source(folder, imports or (), step, features, opponents or (), changed_code)
    run, label = choosing.choose(source.runs, seed, run_id, step, "esp")
    print(label, flush=True)
    _show(summarize(run, features=source.features, progress=Stages()), label, outs or [])


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="A run folder.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another, or the same one.")],
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", metavar="S", help=f"A run's seed. {_TWICE}")
    ] = None,
    run_ids: Annotated[
        list[int] | None, typer.Option("--run", metavar="ID", help=f"A run's id. {_TWICE}")
    ] = None,
    steps: Annotated[
        list[int] | None, typer.Option("--step", metavar="N", help=f"A snapshot. {_TWICE}")
    ] = None,
    features: choosing.FeatureSet = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
    outs: Outs = None,
) -> None:
    """Split the gap in return between two policies by feature, and show where they disagree."""
    check_outs(outs or [], _KINDS)
    given = {"--seed": seeds, "--run": run_ids, "--step": steps}
    sides = list(
        zip((first, second), *(_for_each(*option) for option in given.items()), strict=True)
    )
    cache.use_compilation_cache()
    from espjax.explanations.comparison import compare

    runs, labels = [], []
    for letter, (folder, seed, run_id, step) in zip("AB", sides, strict=True):
        source = choosing.Source(
            folder, imports or (), step, features, opponents or (), changed_code
        )
        run, label = choosing.choose(source.runs, seed, run_id, step)
        runs.append(run)
        labels.append(f"{letter} is {label}, in {folder}.")
    if first.resolve() == second.resolve() and len({(run.id, run.step) for run in runs}) == 1:
        raise InputError("A and B are the same policy; give --seed, --run or --step once for each.")
    print(*labels, sep="\n", flush=True)
    result = compare(*runs, features=source.features, progress=Stages())
    _show(result, " ".join(labels), outs or [])


class Stages(output.Counter):
    """Shows progress though no single stage is slow, as there are many and each may compile."""

    def __call__(self, what: str, done: int, total: int) -> None:
        self._what = what
        super().__call__(what, done, total)


def _for_each(option: str, values: list[int] | None) -> list[int | None]:
    if values and len(values) > 2:
        raise InputError(f"{option} is given {len(values)} times. {_TWICE}")
    return [values[0], values[-1]] if values else [None, None]


def _show(result: "Summary | Comparison", title: str, outs: list[Path]) -> None:
    from espjax.store import files

    output.Counter().clear()
    print(f"\n{result!r}\n", flush=True)
    for out in (out.expanduser() for out in outs):
        files.write(out, _content(result, title, out.suffix.lower()[1:]))
        print(f"Wrote {out}.")
    if not outs:
        print(
            "Add --out FILE.html for a page that explains these states, or FILE.png for a figure."
        )


def _content(result: "Summary | Comparison", title: str, kind: str) -> str | bytes:
    if kind == "json":
        from espjax.explanations.text import to_json

        return to_json({"title": title} | _record(result))
    from espjax.figures.decision import picture
    from espjax.figures.overview import overview_figure, overview_page

    if kind == "html":
        return overview_page(result, title)
    return picture(overview_figure(result, title), kind)


def _record(result: Any) -> Any:
    """The attributes of a result under the same names, without any environment's state."""
    if isinstance(result, tuple | list) and not hasattr(result, "_fields"):
        return list(map(_record, result))
    if dataclasses.is_dataclass(result):
        names = [
            *vars(result),
            *(n for n in ("mean_return", "critical", "worst") if hasattr(result, n)),
        ]
    elif not (names := getattr(result, "_fields", [])):
        return result
    hidden = "situations", "sections", "state", "carry"
    return {name: _record(getattr(result, name)) for name in names if name not in hidden}
