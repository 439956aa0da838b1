"""Two policies side by side: their gap in return by feature, and where they disagree."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.envs.wrapping import innermost
from espjax.errors import InputError
from espjax.explanations import ranking
from espjax.explanations.episode import Chunk, Episodes, Purpose, collect, play_chunks, play_many
from espjax.explanations.explainer import Explainer, Features, Trained, check_is_run
from espjax.explanations.performance import Score, Split
from espjax.explanations.rollouts import Behaviour, joined, put, start, take
from espjax.explanations.situations import (
    MOST_TRIED,
    Situation,
    Situations,
    distinct,
)
from espjax.explanations.text import Section, number, percent, with_error
from espjax.explanations.trials import Progress, silent
from espjax.types import PyTree

_SURE = 2  # standard errors that a gap must clear to be called one


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """How policy A differs from policy B: return_gap = sum(contributions) + unexplained.

    Printing it gives a report. Returns and totals are undiscounted, and each gap is A less B.
    """

    returns: tuple[float, float]  # the mean of an episode, for A and for B
    return_gap: float
    return_gap_error: float  # its standard error
    episodes: int  # that each played, with the same starts and chances
    feature_names: tuple[str, ...]
    total_gaps: np.ndarray  # [features], how much more of each feature A gets in an episode
    weights: np.ndarray  # [features], as the rewards give them; NaN where they do not
    contributions: np.ndarray  # [features], the product of the two, or else 0
    contribution_errors: np.ndarray  # [features], its standard error
    unexplained: float  # the part of the gap that no feature carries
    unexplained_error: float
    disagreement: float  # the share of both policies' states in which they choose differently
    situations: Situations | None  # `worst`, with what a page needs to question them
    sections: tuple[Section, ...]  # the report

    @property
    def worst(self) -> tuple[Situation, ...]:
        """Up to five unlike states in which the weaker policy's choice costs most.

        `preferred` is the stronger policy's action, and that policy plays on after either.
        """
        return () if self.situations is None else self.situations.each

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.sections))


def compare(
    a: Trained, b: Trained, *, features: Features = None, progress: Progress = silent
) -> Comparison:
    """Play two greedy policies in the same episodes, and split their gap in return by feature.

    Args:
        a: a run, or a checkpoint of one such as `runs.at(0, step)`.
        b: another on the same task. If its environment has other parameters, it plays in `a`'s.
        features: a set's name or a list. By default those of `a`.
        progress: called with what is being counted, how many are done, and their total.
    """
    first = Explainer.of(a, features)
    check_is_run(b)
    same_task = _is_same_task(first.env, b.experiment.env)
    if not same_task:
        task = a.experiment.env.set({"features": b.experiment.env.features})
        b = dataclasses.replace(b, experiment=b.experiment.replace(env=task))  # type: ignore[type-var]
    features = first.env.features
    second = Explainer.of(b, features)

    progress("policies played", 0, 3)
    pilot = play_many(first, (Purpose.SCREEN, 0), Behaviour(), first.budget.width)
    count = first.budget.episodes(pilot.lengths.mean())
    progress("policies played", 1, 3)
    ours = _watched(first, second, count)
    progress("policies played", 2, 3)
    theirs = _watched(second, first, count)
    gap, means = (
        Score.of(ours.returns - theirs.returns),
        (ours.returns.mean(), theirs.returns.mean()),
    )
    split = Split.of(first, ours.totals - theirs.totals, ours.lengths - theirs.lengths)

    # The two policies' states count equally, and each policy has its own memory of them.
    random, size = np.random.default_rng(0), min(len(each.sample.done) for each in (ours, theirs))
    of_a, of_b = (
        take(each.sample.envs, random.permutation(len(each.sample.done))[:size])
        for each in (ours, theirs)
    )
    views = [
        joined([of_a._replace(carry=of_a.carry[side]), of_b._replace(carry=of_b.carry[1 - side])])
        for side in (0, 1)
    ]
    choices = np.stack(list(map(ranking.choices, (first, second), views)), axis=1)
    differs = ranking.differ(first.env, choices[:, 0], choices[:, 1])

    text = _opening(means, gap, count, float(differs.mean()), same_task)
    sections = [split.section("The gap in return", text, first.env.spec.feature_names, "A less B")]
    situations, side = None, int(gap.mean < 0)
    if differs.any():
        pairs = choices[:, ::-1] if side else choices
        envs, pairs = take((views[side], pairs), differs)
        situations = _costliest((a, b)[side], features, envs, pairs, progress)
        better, worse = "BA" if side else "AB"
        text = f"In these unlike states, {worse}'s choice costs most if {better} plays on after it."
        text += f" The explanations are of {better}."
        sections.append(situations.section("Where they disagree", text, (better, worse)))
    return Comparison(
        returns=(float(means[0]), float(means[1])),
        return_gap=gap.mean,
        return_gap_error=gap.error,
        episodes=count,
        feature_names=first.env.spec.feature_names,
        total_gaps=np.array([total.mean for total in split.totals]),
        weights=split.weights,
        contributions=split.contributions,
        contribution_errors=split.errors,
        unexplained=split.rest.mean,
        unexplained_error=split.rest.error,
        disagreement=float(differs.mean()),
        situations=situations,
        sections=tuple(sections),
    )


def _is_same_task(one: Env, two: Env) -> bool:
    """False if only their parameters or wrappers differ. Any other two tasks are refused."""

    def kind(env: Env) -> tuple:
        spec = env.spec
        actions = spec.num_actions, spec.action_low, spec.action_high
        return type(innermost(env.gymnax)).__qualname__, spec.observation_shape, actions

    if kind(one) != kind(two):
        raise InputError(
            f"{one.name} and {two.name} differ in their task, observations or actions; compare "
            "two policies for the same task."
        )
    ours, theirs = (jax.tree.leaves(env.params) for env in (one, two))
    if type(one.gymnax) is not type(two.gymnax) or len(ours) != len(theirs):
        return False
    return all(map(np.array_equal, map(np.float32, ours), map(np.float32, theirs)))


def _watched(player: Explainer, watcher: Explainer, count: int) -> Episodes:
    """One policy's episodes. Each state's carry is a pair: its memory, and the watcher's."""
    budget, seeds = player.budget, (Purpose.SCORE, 0)
    memories: PyTree = take(
        start(watcher.player, (0, 0, 0), budget.width).carry, np.zeros(count, int)
    )

    def with_memories() -> Iterator[Chunk]:
        for chunk in play_chunks(player.unshaped.player, seeds, Behaviour(), count, budget.width):
            envs, carries = chunk.steps.envs, []
            for time in range(len(chunk.running) if memories is not None else 0):
                carries.append(take(memories, chunk.episodes))
                seen = take(envs, time)._replace(carry=carries[-1])
                put(memories, chunk.episodes, ranking.next_carries(watcher, seen))
            watched = jax.tree.map(lambda *parts: np.stack(parts), *carries) if carries else None
            yield chunk._replace(
                steps=chunk.steps._replace(envs=envs._replace(carry=(envs.carry, watched)))
            )

    return collect(with_memories(), count, budget.samples)


def _costliest(
    run: Trained, features: Features, envs: EnvBatch, pairs: np.ndarray, progress: Progress
) -> Situations:
    """As in DISAGREEMENTS (Amitai and Amir, 2022), but by measured returns."""
    most = Explainer.of(run, features).budget.scaled(MOST_TRIED, 32)
    envs, pairs = take((envs, pairs), distinct(envs, np.random.default_rng(0))[:most])
    return Situations.of(run, features, envs, pairs, np.positive, progress)


def _opening(means: Any, gap: Score, count: int, disagreement: float, same_task: bool) -> str:
    if abs(gap.mean) > _SURE * gap.error:
        verdict = (
            f"A earns {with_error(abs(gap.mean), gap.error)} {'more' if gap.mean > 0 else 'less'}"
        )
    elif gap.error:
        verdict = f"there is no clear difference ({with_error(*gap, signed=True)})"
    else:
        verdict = "there is no difference"
    moved = (
        ""
        if same_task
        else " The two were trained in different environments, and both play in A's."
    )
    return (
        f"In the same {count:,} episodes, A earns {number(means[0])} and B {number(means[1])} on "
        f"average, so {verdict}. They choose differently in {percent(disagreement)} of the states "
        f"that they reach.{moved}"
    )
