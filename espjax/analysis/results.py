"""Runs from several folders, pooled by their settings and scored once each."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from espjax.analysis import labels
from espjax.analysis.statistics import Estimate, iqm_interval
from espjax.errors import InputError, unknown
from espjax.store import folder
from espjax.store.plan import Plan, Settings
from espjax.store.tuning import runs_in

if TYPE_CHECKING:
    from espjax.runs import Runs

Source: TypeAlias = "Runs | str | os.PathLike[str]"
Sources: TypeAlias = "Results | Source | Sequence[Source]"

_NEAR = 0.95  # an evaluation stands for a later step if it has had this share of it
_NOT_METRICS = ("algorithm", "env", "seed")


class Origin(NamedTuple):
    name: str
    plan: Plan
    runs: "Runs | None"  # None for a folder, of which only plans and curves were read


@dataclasses.dataclass
class Arm:
    """An algorithm on an environment with one value for every setting. Its runs differ by seed."""

    algorithm: str
    env: str
    settings: Settings
    swept: list[str] = dataclasses.field(default_factory=list)
    label: str = ""  # unique within the environment
    task: str = ""  # the same for arms with one environment, its parameters and one budget

    @functools.cached_property
    def sweep(self) -> str:
        """The same for the arms that differ in swept settings alone."""
        fixed = {path: value for path, value in self.settings.items() if path not in self.swept}
        return json.dumps([self.algorithm, self.env, fixed], sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Results:
    """What `collect` gives. Every table and figure accepts it in place of the runs."""

    arms: dict[int, Arm]
    # A row per run: arm, seed, origin, run, reached, ended, diverged_at, step, score, chooses.
    # The score is -inf after divergence, and NaN for a run that has not got to its end.
    runs: pd.DataFrame
    curves: pd.DataFrame  # arm, seed, step, eval_return (-inf after divergence), other metrics
    origins: list[Origin]
    step: int | None = None  # at which the runs are scored, if not at their ends
    repeats: int = 0  # runs left out because the same settings and seed were given before
    _estimates: dict[int, Estimate] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def envs(self) -> list[str]:
        return list(dict.fromkeys(arm.env for arm in self.arms.values()))

    def only(self, env: str) -> "Results":
        if env not in self.envs:
            raise unknown("environment", env, self.envs)
        arms = {number: arm for number, arm in self.arms.items() if arm.env == env}
        runs, curves = (table[table["arm"].isin(arms)] for table in (self.runs, self.curves))
        return dataclasses.replace(self, arms=arms, runs=runs, curves=curves)

    def scores(self, arm: int, chooses: bool | None = None) -> np.ndarray:
        """[seeds] of the finished runs: all, those that choose a sweep's best, or the others."""
        rows = self._rows[arm]
        scores = self.runs["score"].to_numpy()[rows]
        wanted = chooses is None or self.runs["chooses"].to_numpy()[rows] == chooses
        return scores[~np.isnan(scores) & wanted]

    def estimate(self, arm: int) -> Estimate:
        """The IQM of all finished seeds. Several tables and figures ask, so it is kept."""
        if arm not in self._estimates and len(scores := self.scores(arm)):
            self._estimates[arm] = iqm_interval(scores)
        return self._estimates.get(arm, Estimate(np.nan, np.nan, np.nan))

    @functools.cached_property
    def _rows(self) -> Mapping[int, np.ndarray]:
        return self.runs.groupby("arm").indices


def collect(
    sources: Sources, step: int | None = None, choose_on: Iterable[int] | None = None
) -> Results:
    """Read runs or folders, one or a list.

    Runs are scored at their ends, or at `step`. The best setting of a sweep is chosen on the
    seeds in `choose_on`, by default the lower half of each setting's.
    """
    if isinstance(sources, Results):
        if step is not None or choose_on is not None:
            raise InputError("These runs are scored already; give `collect` the runs themselves.")
        return sources
    listed: Any = sources if isinstance(sources, list | tuple) else [sources]
    known: dict[str, tuple[int, Arm]] = {}
    read = [_read(source, number, known) for number, source in enumerate(listed)]
    if not any(len(curves) for _, _, curves in read):
        raise InputError("No run has been evaluated yet; let the training go on.")
    origins, given, tables = zip(*read, strict=True)
    arms, runs = dict(known.values()), pd.concat(given, ignore_index=True)
    # The same settings and seed give the same run. The copy that got furthest is kept.
    furthest = runs.sort_values(["ended", "reached"], ascending=False, kind="stable")
    kept = furthest.drop_duplicates(["arm", "seed"]).sort_values(["arm", "seed"])
    curves = kept[["arm", "seed", "origin", "run"]].merge(pd.concat(filter(len, tables)))
    curves, kept = _mark_diverged(curves.drop(columns=["origin", "run"]), kept, step)
    _name(list(arms.values()), step)
    scored = kept.merge(_scored_rows(arms, kept, curves, step), how="left")
    seeds = scored.groupby("arm")["seed"]
    lower_half = seeds.cumcount() < seeds.transform("size") // 2
    scored["chooses"] = lower_half if choose_on is None else scored["seed"].isin(list(choose_on))
    curves = curves if step is None else curves[curves["step"] <= step]
    return Results(arms, scored, curves, list(origins), step, len(runs) - len(kept))


def _read(
    source: Any, number: int, known: dict[str, tuple[int, Arm]]
) -> tuple[Origin, pd.DataFrame, pd.DataFrame]:
    """A source's runs and curves. Its arms are added to `known`."""
    if isinstance(source, str | os.PathLike):
        stored = runs_in(source)
        origin = Origin(os.fspath(source), stored.plan(), None)
        ids, waves = range(len(origin.plan.runs)), stored.waves()
    elif hasattr(source, "plan"):
        origin = Origin(f"runs {number + 1}", source.plan, source)
        ids, waves = source.ids, source.waves
    else:
        raise InputError(
            f"A {type(source).__name__} is not runs; give what espjax.train, sweep or load "
            "returned, or a folder's path, or a list of these."
        )
    plan = origin.plan
    # Before the curves are read: a wave that ends in between would be scored too early.
    ended = [wave.runs for wave in waves if max(wave.runs) < len(plan.runs) and wave.finished(plan)]
    curves = folder.curves(plan, waves)
    arm_of = functools.cache(lambda config: _arm(plan, config, known))
    rows = [(arm_of(plan.runs[run][0]), plan.runs[run][1], number, run) for run in ids]
    runs = pd.DataFrame(rows, columns=["arm", "seed", "origin", "run"], dtype=int)
    runs["reached"] = runs["run"].map(curves.groupby("run")["step"].max()).fillna(0).astype(int)
    runs["ended"] = runs["run"].isin(set().union(*ended))
    return origin, runs, curves.drop(columns=[*_NOT_METRICS, *plan.swept]).assign(origin=number)


def _arm(plan: Plan, config: int, known: dict[str, tuple[int, Arm]]) -> int:
    algorithm, env = plan.bases[plan.configs[config].base][:2]
    settings = plan.settings(config)
    effective = settings | {"loop.snapshots": 0}  # keeping policies changes no result
    identity = json.dumps([algorithm, env, effective], sort_keys=True)
    number, arm = known.setdefault(identity, (len(known), Arm(algorithm, env, settings)))
    arm.swept = max(arm.swept, [path for path in plan.swept if path in settings], key=len)
    return number


def _mark_diverged(
    curves: pd.DataFrame, runs: pd.DataFrame, step: int | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    curves = curves.sort_values(["arm", "seed", "step"], ignore_index=True)
    broken = curves.pop("diverged").astype(bool) | ~np.isfinite(curves["eval_return"])
    diverged = broken.groupby([curves["arm"], curves["seed"]]).cummax()
    curves["eval_return"] = curves["eval_return"].mask(diverged, -np.inf)
    seen = curves[diverged & (curves["step"] <= (step or np.inf))]
    first = seen.groupby(["arm", "seed"], as_index=False).agg(diverged_at=("step", "min"))
    return curves, runs.merge(first, how="left")


def _name(arms: list[Arm], step: int | None) -> None:
    peers = collections.defaultdict(list)
    for arm in arms:
        peers[arm.env, arm.algorithm].append(arm)
    for (_, algorithm), group in peers.items():
        swept = {"loop.steps", *(path for arm in group for path in arm.swept)}
        names = labels.distinct(algorithm, [arm.settings for arm in group], list(swept))
        for arm, label in zip(group, names, strict=True):
            arm.label = label
    for env in {arm.env for arm in arms}:
        group = [arm for arm in arms if arm.env == env]
        terms = [_terms(arm.settings, step) for arm in group]
        kinds = {json.dumps(own, sort_keys=True): own for own in terms}
        tasks = dict(zip(kinds, labels.distinct(env, [*kinds.values()]), strict=True))
        for arm, own in zip(group, terms, strict=True):
            arm.task = tasks[json.dumps(own, sort_keys=True)]


def _terms(settings: Settings, step: int | None) -> Settings:
    """What a fair comparison holds equal. Features are the agent's business."""
    world = {p: v for p, v in settings.items() if p.startswith("env.") and p != "env.features"}
    world.setdefault("env.sticky_actions", 0.0)  # a folder may be older than this setting
    return world | {"loop.steps": step or settings["loop.steps"]}


def _scored_rows(
    arms: dict[int, Arm], runs: pd.DataFrame, curves: pd.DataFrame, step: int | None
) -> pd.DataFrame:
    """The evaluation that counts, for each run that has got there."""
    there = runs[runs["ended"] | (runs["reached"] >= _NEAR * (step or np.inf))]
    rows = there[["arm", "seed"]].merge(curves[curves["step"] <= (step or np.inf)])
    last = rows.drop_duplicates(["arm", "seed"], keep="last")
    if step is not None:
        # A slower run of the same setting may still be on its way to this evaluation.
        last = last[last["step"] == last.groupby("arm")["step"].transform("max")]
        missed = set(there["arm"]) - set(last.loc[last["step"] >= _NEAR * step, "arm"])
        if missed:
            own = curves.loc[curves["arm"] == min(missed), "step"].unique()
            raise _no_evaluation(arms[min(missed)], step, own)
    return last[["arm", "seed", "step", "eval_return"]].rename(columns={"eval_return": "score"})


def _no_evaluation(arm: Arm, step: int, steps: np.ndarray) -> InputError:
    nearest = " or ".join(map(str, sorted(sorted(steps, key=lambda at: abs(at - step))[:2])))
    return InputError(
        f"{arm.label} on {labels.text(arm.env)}, with a budget of {arm.settings['loop.steps']:,} "
        f"steps, has no evaluation at step {step:,} or up to {1 - _NEAR:.0%} before it. "
        f"Choose a step at which every setting was evaluated; this one has {nearest}."
    )
