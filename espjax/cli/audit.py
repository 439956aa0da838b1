"""`espjax audit`."""

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from espjax.cli import cache, choosing, common, output
from espjax.errors import InputError

if TYPE_CHECKING:
    from espjax.explanations.audit import Audit
    from espjax.policies.audit_file import Record

_MOST_DETAILED = 8  # runs whose findings are printed
_MOST_STATES = 3


def audit(
    folder: common.RunFolder,
    seed: Annotated[int | None, typer.Option(help="Audit this seed alone.")] = None,
    run_id: choosing.RunId = None,
    step: Annotated[int | None, typer.Option(help="A snapshot, not the last policy.")] = None,
    states: Annotated[
        int | None,
        typer.Option(min=2, help="States per run: 1000, or fewer in a Python simulator."),
    ] = None,
    rollouts: Annotated[int, typer.Option(min=1, help="Rollouts of each action.")] = 16,
    features: choosing.FeatureSet = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
) -> None:
    """Judge what agents achieve, believe and choose by playing them; write DIR/audit.json."""
    cache.use_compilation_cache()
    from espjax.policies import audit_file

    source = choosing.Source(folder, imports or (), step, features, opponents or (), changed_code)
    runs, counter, records = source.runs, output.Counter(), []
    audited = []
    chosen = choosing.matching(runs, seed, run_id)
    if len(chosen) < len(runs):
        audit_file.read(folder)  # if it is damaged, say so before the work
    options = {"states": states, "rollouts": rollouts, "features": source.features}
    for run in chosen:
        record, result = audit_file.audit_run(runs, run, step, progress=counter, **options)
        for place, state in enumerate(record.get("worst", ()), 1):
            state["command"] = source.command("explain", "--run", run, "--worst", place)
        records.append(record | {"options": source.options})
        counter.clear()
        if result is not None:
            audited.append((record, result))
            print(f"Audited run {run} (seed {record['seed']}).", file=sys.stderr)
    if not any(map(audit_file.is_judged, records)):
        raise InputError(records[0]["left_out"])
    try:
        audit_file.store(folder, runs, records)
    finally:  # a folder that cannot be written loses no score
        _print_verdicts(audited, whole=len(records) == 1)
        if len(records) > 1:
            _print_scores(audit_file.summary(runs, records)["settings"])
            _print_notes(records)
    print(f"\nStored in {folder.expanduser() / audit_file.FILE}.")


def _print_scores(settings: Sequence["Record"]) -> None:
    from espjax.explanations.audit import SCORES

    def known(rows: Sequence["Record"], names: Iterable[str]) -> list[str]:
        return [name for name in names if any(row[name] == row[name] for row in rows)]

    print()
    if len(settings) == 1 and (features := settings[0]["features"]):
        columns = known(features, features[0])
        output.print_table(columns, (_cells(row[name] for name in columns) for row in features))
        print()
    columns = ["audited", "diverged", *known(settings, SCORES)]
    columns = [name for name in columns if name != "constant_mse"]
    rows = ([*each["setting"].values(), *_cells(each[c] for c in columns)] for each in settings)
    output.print_table([*settings[0]["setting"], *columns], rows)
    print("\nMedians over seeds. 0 is best for regret and for an mse, where a constant scores 1.")


def _print_notes(records: Sequence["Record"]) -> None:
    from espjax.explanations.text import paragraph

    notes = collections.defaultdict(list)
    for record in records:
        said = [f"Left out. {record['left_out']}"] if "left_out" in record else record["notes"]
        for note in said:
            notes[note].append(record["run"])
    for note, concerned in notes.items():
        print(paragraph(f"Run {output.some(concerned)}: {note}"))
    verdicts = collections.Counter(record["verdict"] for record in records if "verdict" in record)
    if verdicts:
        print(f"\nIn all: {', '.join(f'{n} {verdict}' for verdict, n in verdicts.most_common())}.")


def _print_verdicts(audited: Sequence[tuple["Record", "Audit"]], whole: bool) -> None:
    """The gravest first. Unless each is printed `whole`, its scores are left to a joint table."""
    order = sorted(audited, key=lambda each: (each[1].verdict != "unsound", not each[1].findings))
    for record, result in order[:_MOST_DETAILED]:
        print(f"\nRun {record['run']} (seed {record['seed']}) is {result.verdict}.")
        print(result if whole else result.report())
        if result.findings:
            print("Open its worst states:")
            distinct: dict[str, str] = {}
            for state in record["worst"]:
                distinct.setdefault(str(state["observation"]), state["command"])
            print(*(f"  {command}" for command in [*distinct.values()][:_MOST_STATES]), sep="\n")


def _cells(values: Iterable[Any]) -> list[Any]:
    return [f"{v:.3f}".replace("nan", "-") if isinstance(v, float) else v for v in values]
