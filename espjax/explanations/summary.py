"""A whole policy at a glance: what it earns, what it does where, and where that matters most."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import ranking
from espjax.explanations.episode import (
    EPSILON,
    Episodes,
    Purpose,
    collect,
    entries,
    entry_names,
    play_chunks,
    play_many,
)
from espjax.explanations.explainer import Explainer, Features, Trained
from espjax.explanations.performance import Performance, Score, Split, assess
from espjax.explanations.rollouts import Behaviour, Player, action_range, joined, take
from espjax.explanations.situations import (
    MOST_TRIED,
    Situation,
    Situations,
    distinct,
)
from espjax.explanations.text import Section, action_names, number, percent, quoted, with_error
from espjax.explanations.tree import DEPTH, Tree
from espjax.explanations.trials import Progress, silent

MAP_SECTION = "What it looks at"  # the title of the section that the map belongs to
_BINS = 5  # of a continuous action's range
_CELLS = 24  # along each side of the map
_SHUFFLED = 2048  # states in which each entry is shuffled
_MOST_SHUFFLED, _MOST_TESTED = 256, 16  # entries
_TREE_SAMPLES, _TREE_ROUNDS = 4096, 4
_MOST_ROWS = 12


class PolicyMap(NamedTuple):
    """What the policy does over the one or two entries of the observation that matter most."""

    names: tuple[str, ...]  # of the entries; the first runs across
    edges: tuple[np.ndarray, ...]  # of the cells, for each entry
    # [across, up]: each cell's commonest action, or the mean of one dimension of a continuous
    # action. It is NaN where the agent was never seen.
    actions: np.ndarray
    legend: tuple[str, ...]  # the names of all actions, or of that one dimension
    discrete: bool


class Imitation(NamedTuple):
    """A small decision tree that was fitted to the policy, and then played in its place."""

    rules: tuple[str, ...]  # indented lines
    agreement: float  # the share of the policy's own states in which the tree acts as it does
    mean_return: float  # of the tree, in the same episodes as the policy
    return_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A policy at a glance. Printing it gives a report. Returns and totals are undiscounted."""

    performance: Performance  # its return beside random and constant play, and its endings
    feature_names: tuple[str, ...]
    totals: np.ndarray  # [features], the mean sum of each feature in an episode
    contributions: np.ndarray  # [features], what that adds to the return
    unexplained: float  # the rest of the return
    action_names: tuple[str, ...]  # of the actions, or of a continuous one's dimensions
    # [actions], the share of all steps that take each. For continuous actions it is
    # [dimensions, 5], the share in each fifth of the range.
    action_shares: np.ndarray
    # By entry of the observation, the share of the choices that change when it is shuffled.
    importance: dict[str, float]
    map: PolicyMap | None  # None if no entry changes any choice
    tree: Imitation
    situations: Situations  # `critical`, with what a page needs to question them
    sections: tuple[Section, ...]  # the report

    @property
    def mean_return(self) -> float:
        """The mean return of an episode of the greedy policy."""
        return self.performance.mean_return

    @property
    def critical(self) -> tuple[Situation, ...]:
        """Up to five unlike states in which the choice matters most."""
        return self.situations.each

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.sections))


def summarize(run: Trained, *, features: Features = None, progress: Progress = silent) -> Summary:
    """Play a run's greedy policy for a few hundred episodes, and sum it up.

    Args:
        features: a set's name or a list. By default the run's own.
        progress: called with what is being counted, how many are done, and their total.
    """
    explainer, random = Explainer.of(run, features), np.random.default_rng(0)
    env, names = explainer.env, action_names(explainer.env)
    performance, own = assess(explainer, explainer.seed, progress)
    split = Split.of(explainer, own.totals, own.lengths)
    # A few random actions show what the policy does off its usual path.
    seeds, count = (Purpose.VISIT, explainer.seed), explainer.budget.width
    strayed = play_many(explainer, seeds, Behaviour(EPSILON), count)
    steps = joined([own.sample, strayed.sample])
    steps = take(steps, random.permutation(len(steps.done)))
    choices = ranking.choices(explainer, steps.envs)

    importance = _importance(explainer, take(steps.envs, slice(_SHUFFLED)), random, progress)
    order = [i for i in np.argsort(-importance, kind="stable") if importance[i]]
    by_name = {entry_names(env)[i]: float(importance[i]) for i in order}
    policy_map = _map(explainer, steps.envs, choices, order[:2]) if order else None
    tree = _imitation(explainer, own, steps.envs, choices, order[:_MOST_TESTED], progress)
    situations = _critical(run, features, steps.envs, random, progress)
    shares, share_section = _shares(explainer, own.sample.action)
    sections = (
        split.section("What it earns", str(performance), env.spec.feature_names, "in an episode"),
        share_section,
        _importance_section(by_name),
        _tree_section(tree, performance, env.spec.discrete),
        situations.section(
            "Where the choice matters most",
            "In these unlike states, its choice and the best other action lie furthest apart. They "
            f"come from its own play, and from play with {EPSILON:.0%} of the actions at random. A "
            "negative gap is a mistake.",
            ("chooses", "and not"),
        ),
    )
    totals = np.array([total.mean for total in split.totals])
    earnings = env.spec.feature_names, totals, split.contributions, split.rest.mean
    return Summary(
        performance, *earnings, names, shares, by_name, policy_map, tree, situations, sections
    )


def _shares(explainer: Explainer, taken: np.ndarray) -> tuple[np.ndarray, Section]:
    spec, names = explainer.env.spec, action_names(explainer.env)
    if spec.discrete:
        shares = np.bincount(taken, minlength=spec.num_actions) / len(taken)
        parts = [(names[i], shares[i]) for i in np.argsort(-shares, kind="stable")]
    else:
        low, high = action_range(spec)
        edges = np.linspace(low, high, _BINS + 1).T  # [dimensions, bins + 1]
        bins = (taken[..., None] >= edges[:, 1:-1]).sum(axis=-1)
        shares = np.mean(bins[..., None] == np.arange(_BINS), axis=0)
        parts = [
            (f"{names[d]} from {edges[d, b]:.3g} to {edges[d, b + 1]:.3g}", shares[d, b])
            for d, b in np.ndindex(shares.shape)
        ]
    if spec.discrete and len(parts) > _MOST_ROWS:
        rest = parts[_MOST_ROWS - 1 :]
        parts[_MOST_ROWS - 1 :] = [(f"{len(rest)} others", sum(share for _, share in rest))]
    rows, bars = [(name, percent(share)) for name, share in parts], [s for _, s in parts]
    return shares, Section("What it does", "", ("action", "share of steps"), rows, bars)


def _importance(
    explainer: Explainer, envs: EnvBatch, random: np.random.Generator, progress: Progress
) -> np.ndarray:
    """Permutation importance: the share of choices that change if one entry is shuffled."""
    seen, own = entries(envs.observation), ranking.choices(explainer, envs)
    importance, spread = np.zeros(seen.shape[1]), seen.std(axis=0) * (np.ptp(seen, axis=0) > 0)
    varying = [i for i in np.argsort(-spread)[:_MOST_SHUFFLED] if spread[i]]
    for done, entry in enumerate(varying):
        progress("entries shuffled", done, len(varying))
        shuffled: Any = np.array(envs.observation)
        shuffled.reshape(seen.shape)[:, entry] = random.permutation(seen[:, entry])
        changed = ranking.choices(explainer, envs._replace(observation=shuffled))
        importance[entry] = ranking.differ(explainer.env, own, changed).mean()
    return importance


def _importance_section(importance: dict[str, float]) -> Section:
    title, names = MAP_SECTION, list(importance)[:_MOST_ROWS]
    if not names:
        return Section(title, "No single entry of the observation changes its choices.")
    text = (
        f"Its choices depend most on {quoted(names[:2])}, by how many change when one is shuffled."
    )
    rows = [(name, percent(importance[name])) for name in names]
    return Section(title, text, ("entry", "choices changed"), rows, [importance[n] for n in names])


def _map(
    explainer: Explainer, envs: EnvBatch, choices: np.ndarray, axes: Sequence[int]
) -> PolicyMap:
    env, seen, names = (
        explainer.env,
        entries(envs.observation)[:, axes],
        action_names(explainer.env),
    )

    def edges(values: np.ndarray) -> np.ndarray:
        if 1 < len(levels := np.unique(values)) <= _CELLS:  # a cell for each value
            middles = (levels[1:] + levels[:-1]) / 2
            return np.array([2 * levels[0] - middles[0], *middles, 2 * levels[-1] - middles[-1]])
        low, high = np.quantile(values, [0.002, 0.998])
        return np.linspace(
            *((low, high) if low < high else (values.min(), values.max())), _CELLS + 1
        )

    bins = tuple(map(edges, seen.T))

    def counts(weights: np.ndarray | None) -> np.ndarray:
        return np.histogramdd(seen, bins, weights=weights)[0].reshape(len(bins[0]) - 1, -1)

    visits = counts(None)
    if env.spec.discrete:
        taken = np.unique(choices)
        actions = taken[np.argmax([counts(choices == action) for action in taken], axis=0)]
    else:
        dimension = int(np.argmax(choices.std(axis=0) / ranking.a_little(env)))
        actions, names = counts(choices[:, dimension]) / np.maximum(visits, 1), (names[dimension],)
    axis_names = tuple(entry_names(env)[axis] for axis in axes)
    return PolicyMap(axis_names, bins, np.where(visits, actions, np.nan), names, env.spec.discrete)


def _imitation(
    explainer: Explainer,
    own: Episodes,
    envs: EnvBatch,
    choices: np.ndarray,
    tested: Sequence[int],
    progress: Progress,
) -> Imitation:
    """As in VIPER (Bastani et al., 2018), each tree also learns from the states of the last one."""
    env, budget, seed = explainer.unshaped.env, explainer.budget, explainer.seed
    seen, actions = entries(envs.observation[:_TREE_SAMPLES]), choices[:_TREE_SAMPLES]
    tried = []

    def play(tree: Tree, purpose: Purpose, count: int) -> Episodes:
        player = jax.device_put(Player(tree, None, env))
        chunks = play_chunks(player, (purpose, seed), Behaviour(), count, budget.width)
        return collect(chunks, count, _TREE_SAMPLES)

    for done in range(_TREE_ROUNDS):
        progress("trees played", done, _TREE_ROUNDS)
        tree = Tree.fit(env.spec, seen, actions, np.array(tested, int))
        played = play(tree, Purpose.IMITATE, budget.width)
        tried.append((played.returns.mean(), tree))
        if envs.carry is not None:  # the agent has no memory of the tree's episodes
            break
        seen = np.concatenate([seen, entries(played.sample.envs.observation)])
        actions = np.concatenate([actions, ranking.choices(explainer, played.sample.envs)])
    tree = max(tried, key=lambda each: each[0])[1]
    fresh = play_many(explainer, (Purpose.IMITATE, seed + 1), Behaviour(), budget.width).sample
    disagrees = ranking.differ(env, np.asarray(tree.act(*fresh.envs.seen)), fresh.action)
    score = Score.of(play(tree, Purpose.SCORE, len(own.returns)).returns)
    rules = tree.rules(entry_names(env), action_names(env))
    return Imitation(tuple(rules), 1 - float(disagrees.mean()), *score)


def _tree_section(tree: Imitation, performance: Performance, discrete: bool) -> Section:
    agrees = (
        "acts as the agent does"
        if discrete
        else "comes within a tenth of the range of the agent's action"
    )
    text = (
        f"This tree of at most {DEPTH} tests in a row {agrees} in {percent(tree.agreement)} of the "
        f"agent's states. Played in its place, it earns {with_error(*tree[2:])}, where the agent "
        f"earns {number(performance.mean_return)}."
    )
    return Section("As a few rules", text, lines=tree.rules)


def _critical(
    run: Trained,
    features: Features,
    envs: EnvBatch,
    random: np.random.Generator,
    progress: Progress,
) -> Situations:
    """As in HIGHLIGHTS (Amir and Amir, 2018), but by measured returns and not by Q-values."""
    explainer, rows = Explainer.of(run, features), distinct(envs, random)
    believed = np.zeros(len(rows))
    if explainer.env.spec.discrete and ranking.kind(explainer.agent, envs.carry) != "choice":
        best_two = np.sort(ranking.own_scores(explainer, take(envs, rows)), axis=1)[:, -2:]
        believed = np.nan_to_num(best_two[:, -1] - best_two[:, 0], posinf=-1)
    # Half are the states that matter most to the agent, which win any ties. Half are any others.
    order = np.argsort(-believed, kind="stable")
    most = explainer.budget.scaled(MOST_TRIED, 32)
    tried = np.concatenate([order[: most // 2], np.sort(order[most // 2 :])])[:most]
    envs = take(envs, rows[tried])
    actions, legal = ranking.candidates(explainer, envs, random)
    if not (has_choice := legal[:, 1:].any(axis=1)).any():
        raise InputError("The agent never had a choice, so there is no policy to sum up.")
    envs, actions = take((envs, actions), has_choice)
    return Situations.of(run, features, envs, actions, np.abs, progress)
