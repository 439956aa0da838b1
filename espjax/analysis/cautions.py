"""What a reader must know before trusting the tables."""

from collections.abc import Iterable, Iterator

from espjax.analysis import formatting, labels, selection, tables
from espjax.analysis.arms import grouped
from espjax.analysis.results import Results, Sources, collect, shared_steps
from espjax.analysis.statistics import FEWEST_EQUAL, FEWEST_SEEDS

_MOST_NAMES = 4


def notes(runs: Sources) -> list[str]:
    """A sentence or two on each thing that was left out, ranked last or not compared."""
    results = collect(runs)
    topics = _on_runs, _on_head_starts, _on_choices, _on_tasks, _on_steps
    return [note for topic in topics for note in topic(results)]


def _on_runs(results: Results) -> Iterator[str]:
    runs = results.runs
    if count := runs["diverged_at"].count():
        yield (
            f"{count:,} of {len(runs):,} runs diverged. They rank below all others, so a figure "
            "that depends on one reads -inf."
        )
    if count := runs["score"].isna().sum():
        yield (
            f"{count:,} of {len(runs):,} runs are unfinished. They have no score, and are in the "
            "curves as far as they got."
        )
    if count := runs["cut"].sum():
        yield (
            f"{count:,} of {len(runs):,} runs are scored on episodes that were cut short. "
            "Their returns are of the first loop.eval_steps steps."
        )
    if results.repeats:
        yield f"{results.repeats:,} runs are copies of others, and count once."
    if split := {
        arm.settings["source"] for arm in results.arms.values() if "source" in arm.settings
    }:
        yield (
            "These have the same stored settings, but other curves for the same seed, so they "
            f"are not pooled: {_some(split)}. Their code, devices or versions differ."
        )
    summary = tables.summary(results)
    if few := summary["seeds"].between(1, FEWEST_SEEDS - 1).sum():
        yield (
            f"{few:,} of {len(results.arms):,} settings have too few seeds for an interval, which "
            f"needs {FEWEST_SEEDS}."
        )
    if formatting.few_and_equal(summary):
        yield (
            "Seeds that all score the same do not show how far off another might be. It takes "
            f"{FEWEST_EQUAL} of them to pin down the IQM."
        )
    plans = [origin.plan.versions | {"device": origin.plan.device} for origin in results.origins]
    values = {name: {own[name] for own in plans if name in own} for name in labels.differing(plans)}
    if changed := sorted(labels.text(name) for name in values if len(values[name]) > 1):
        yield f"The sources were trained with a different {', '.join(changed)}."


def _on_head_starts(results: Results) -> Iterator[str]:
    arms = results.arms.values()
    if warm := {f"{a.label} ({a.earlier_steps:,} steps)" for a in arms if a.earlier_steps}:
        yield f"These start from trained weights, and that earlier training counts: {_some(warm)}."
    if unknown := {arm.label for arm in arms if arm.warm_start.steps is None}:
        yield (
            "These start from trained weights, and their folders do not say how long that earlier "
            f"training was: {_some(unknown)}. So they have no speed or area, and are compared only "
            "with runs from the same weights. Repeating their training commands records it."
        )
    if shown := {arm.label for arm in arms if arm.settings.get("loop.demonstrations")}:
        yield f"These also learn from demonstrations, which count as no steps: {_some(shown)}."


def _on_choices(results: Results) -> Iterator[str]:
    tuned = [group for group in selection.candidates(results) if len(group) > 1]
    winners = [entry for entry in selection.entries(results) if entry.best_of]
    arms = [[results.arms[number] for number in group] for group in tuned]
    if by_hand := {own[0].method for own in arms if len({arm.sweep_key for arm in own}) > 1}:
        yield (
            f"The settings of {_some(by_hand)} count as tuning: the best is chosen on some seeds "
            "and compared on the others. If they are different methods, give each folder a label."
        )
    if sum(entry.best_of > 1 for entry in winners) < len(tuned):
        yield (
            "A method has no best setting yet: that needs finished seeds to choose on, and others "
            "to report on."
        )
    if equal := {f"{e.method} on {e.task}" for e in winners if 1 < e.best_of == len(e.tied)}:
        yield f"No setting is best, as all tie on the seeds that choose: {_some(equal)}."
    if any(len(entry.scores) < FEWEST_SEEDS for entry in winners):
        yield (
            "A best setting has too few seeds left for an interval; "
            f"{2 * FEWEST_SEEDS} seeds leave {FEWEST_SEEDS} after choosing."
        )


def _on_tasks(results: Results) -> Iterator[str]:
    for env in results.envs:
        arms = [arm for arm in results.arms.values() if arm.env == env]
        if len(tasks := {arm.task for arm in arms}) > 1:
            yield (
                "These differ in budget or parameters, so their final returns are not compared: "
                f"{_some(tasks)}."
            )
        if results.step is not None and any(a.budget > results.step for a in arms):
            yield (
                f"Runs on {env} are scored at step {results.step:,}, before their end. Schedules "
                "follow a run's whole budget, so a shorter run would differ."
            )


def _on_steps(results: Results) -> Iterator[str]:
    """Suggest a step at which runs with unequal budgets, or unfinished ones, can be compared."""
    known = {n: arm for n, arm in results.arms.items() if arm.warm_start.steps is not None}
    by_env = grouped(known, lambda arm: arm.env_key)
    unequal = any(len({results.arms[n].task for n in group}) > 1 for group in by_env)
    behind = (results.runs["score"].isna() & (results.runs["reached"] > 0)).any()
    if not (unequal or behind):
        return
    if len(steps := shared_steps(results.curves)):
        yield f"To compare the runs at the last evaluation that they share, use --step {steps[-1]}."
    else:
        yield "There is no step at which every run was evaluated, so none to compare them all at."


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names, key=lambda name: (len(name), name))
    return "; ".join(ordered[:_MOST_NAMES]) + "; …" * (len(ordered) > _MOST_NAMES)
