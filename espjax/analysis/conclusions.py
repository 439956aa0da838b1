"""What a report shows, in a sentence or two."""

import collections
import math

from espjax.analysis import selection, statistics
from espjax.analysis.formatting import number
from espjax.analysis.learning import Threshold, speed
from espjax.analysis.results import Results, Sources, collect
from espjax.analysis.selection import Entry

_MOST_NAMES = 4


def conclusion(runs: Sources, threshold: Threshold = None) -> str:
    """Which method ends best, in a sentence or two.

    A method is called clearly better only if its probability of improvement over every other has a
    95% interval above one half. If none is, the one that clearly learns fastest is named.

    Args:
        threshold: as for `speed`.
    """
    results = collect(runs)
    tasks = collections.defaultdict(list)
    for entry in selection.entries(results):
        tasks[entry.task].append(entry)
    for pair in selection.head_to_head(results):  # such as an ablation, if it has no other rival
        if len(pair) == 2 and len(tasks[pair[0].task]) < 2:
            tasks[pair[0].task] = pair
    ranked = [
        sorted(tasks[task], key=lambda entry: (-statistics.iqm(entry.scores), entry.method))
        for task in sorted(tasks)
    ]
    if not ranked:
        return "There are too few finished seeds to conclude anything yet."
    if len(ranked) == 1 and len(ranked[0]) == 1:
        return _of_one_method(results, ranked[0][0])
    contests = [entries for entries in ranked if len(entries) > 1]
    if not contests:
        return (
            "No two methods have the same environment, parameters and budget, so none is compared "
            "with another."
        )
    if len(contests) == 1:
        return _of_one_task(results, contests[0], threshold)
    return _of_several_tasks(contests)


def _of_one_method(results: Results, entry: Entry) -> str:
    value, low, high = statistics.iqm_interval(entry.scores)
    name, seeds = results.arms[entry.arm].label, f"{len(entry.scores):,}"
    if len(entry.tied) < entry.best_of:
        name, seeds = f"the best of {entry.best_of:,} settings, {name},", f"{seeds} held-out"
    if value == -math.inf:
        return f"On {entry.task}, {name} diverges in too many runs to have a score."
    evidence = f"the IQM of {seeds} seed{'s' * (len(entry.scores) > 1)}"
    if low < high:
        evidence += f", with a 95% interval from {number(low)} to {number(high)}"
    return f"On {entry.task}, {name} scores {number(value)}: {evidence}."


def _of_one_task(results: Results, ranked: list[Entry], threshold: Threshold) -> str:
    first, second = ranked[:2]
    best, next_best = (number(statistics.iqm(entry.scores)) for entry in (first, second))
    scores = f"{first.method} scores {best} and {second.method} {next_best} (IQM)"
    if _is_clear(ranked):
        return f"On {first.task}, {first.method} is clearly best: {scores}."
    if min(len(first.scores), len(second.scores)) < statistics.FEWEST_SEEDS:
        return (
            f"On {first.task}, {scores}. It takes {statistics.FEWEST_SEEDS} seeds of each to tell "
            "whether one is better."
        )
    faster = _of_speed(results, ranked, threshold)
    return f"On {first.task}, no method is clearly best: {scores}.{faster}"


def _of_speed(results: Results, entries: list[Entry], threshold: Threshold) -> str:
    """A sentence on the method whose interval of steps lies below all others, if one does."""
    table = speed(results, threshold).set_index(["env", "setting"])
    names = [(results.arms[entry.arm].env, results.arms[entry.arm].label) for entry in entries]
    if not set(names) <= set(table.index):
        return ""
    rows = table.loc[names].assign(method=[entry.method for entry in entries])
    fastest, *others = rows.sort_values("steps").itertuples()
    if not all(fastest.steps_high < other.steps_low for other in others):
        return ""
    return (
        f" But {fastest.method} learns fastest, and reaches {number(fastest.threshold)} in a "
        f"median of {fastest.steps:,.0f} steps."
    )


def _of_several_tasks(contests: list[list[Entry]]) -> str:
    wins: dict[str, list[str]] = collections.defaultdict(list)
    undecided: list[str] = []
    for ranked in contests:
        tasks = wins[ranked[0].method] if _is_clear(ranked) else undecided
        tasks.append(ranked[0].task)
    sentences = []
    if wins:
        parts = (f"{method} on {_listed(tasks)}" for method, tasks in wins.items())
        sentences.append(f"The clearly best method is {', and '.join(parts)}.")
    if undecided:
        sentences.append(f"On {_listed(undecided)}, these seeds show no method to be clearly best.")
    return " ".join(sentences)


def _is_clear(ranked: list[Entry]) -> bool:
    pairs = ([(ranked[0].scores, other.scores)] for other in ranked[1:])
    return all(statistics.probability_of_improvement(pair).low > 0.5 for pair in pairs)


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
