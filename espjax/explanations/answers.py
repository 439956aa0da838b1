"""Explanations of pairs of actions: what the agent believes, and what is then measured."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from espjax import ops
from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import ranking, requests
from espjax.explanations.episode import Purpose, entries, survey
from espjax.explanations.evidence import RIGHT_SIGN, UNRESOLVED, Evidence, beyond_noise
from espjax.explanations.explainer import Explainer, in_blocks, once
from espjax.explanations.explanation import Explanation
from espjax.explanations.rollouts import ROLLOUTS, Columns, Player, is_random
from espjax.explanations.table import Terms
from espjax.explanations.text import action_names
from espjax.explanations.trials import Progress, Trials, silent
from espjax.explanations.weights import feature_ranges, post_hoc_weights, reward_weights
from espjax.settings import Rule

_FEWEST_ROLLOUTS = 16  # that are worth playing before the verdicts are checked again


def check_alone(explainer: Explainer, observations: np.ndarray) -> None:
    """Raise `InputError` unless these can be explained without the states behind them."""
    if explainer.post_hoc:
        raise InputError(
            "This agent does not predict these features, as esp_dqn does its own, so they have to "
            "be measured from the environment's state. Give state= beside the observation, or "
            "leave the observation out to explain a step of an episode."
        )
    requests.check_bounds(
        explainer.env, observations, lambda: entries(survey(explainer).envs.observation)
    )


def believed(
    explainer: Explainer,
    observations: ArrayLike,  # [count, ...]
    asked: np.ndarray,  # [count, 2], preferred and other
    mask: ArrayLike | None = None,  # [count, actions]
    leading: tuple[int, ...] | None = None,  # the batch's shape, for messages
) -> Explanation:
    """An ESP agent's own explanation, unchecked: [count]."""
    env, leading = explainer.env, (len(asked),) if leading is None else leading
    fields, actions, allowed = in_blocks(_believe, explainer, observations, asked, mask)
    requests.check_pairs(env, asked, actions, allowed, leading)
    total = fields["preferred_q"] + fields["other_q"] + fields["theta"].sum(axis=-1)
    if (faults := ~np.isfinite(total)).any():
        raise InputError(
            f"The agent's values are not finite in {requests.place(faults, leading)}: the run "
            "diverged, or the observation is far outside its range. Explain another."
        )
    return _explanation(explainer, _terms(explainer), actions, fields)


class Measurement:
    """Pairs of actions in known states, and the evidence on them so far."""

    def __init__(self, explainer: Explainer, envs: EnvBatch, actions: np.ndarray) -> None:
        """`actions` is [count, 2, ...], preferred and other."""
        self.explainer, self.envs, self.actions = explainer, envs, actions
        self.evidence = Evidence(len(actions), len(explainer.env.features), explainer.exact)
        if explainer.post_hoc:
            self._chosen = ranking.choices(explainer, envs)
        else:
            self._beliefs = believed(explainer, envs.observation, actions, envs.mask)

    def settle(
        self, seeds: np.ndarray, rollouts: int | None, alone: bool, progress: Progress = silent
    ) -> Explanation:
        """Double the rollouts of each pair until its main verdicts are in, or the budget is spent.

        Pairs that already have evidence are left as they are. Returns are costly if the reward
        has a longer horizon than the features, so they are then summed only post hoc, or for a
        few states that are explained `alone`.
        """
        rollouts = self.explainer.budget.rollouts if rollouts is None else rollouts
        rollouts = Rule(int, low=_FEWEST_ROLLOUTS).read("rollouts", rollouts)
        explainer, rows = self.explainer, np.flatnonzero(self.evidence.rollouts == 0)
        returns = (
            alone or explainer.post_hoc or explainer.reward_discount <= max(explainer.discounts)
        )
        trials = Trials(explainer, self.envs, self.actions, seeds, Purpose.CHECK, returns, progress)
        budget = explainer.budget.decisions * rollouts
        first = min(rollouts // 4, max(budget // (8 * max(len(rows), 1)), budget // ROLLOUTS))
        count = 1 if explainer.exact else max(first, _FEWEST_ROLLOUTS)
        self.play(trials, rows, range(count), whole=explainer.post_hoc)
        while True:
            why = self.explanation(trials.returns)
            rows = rows[_unsettled(why)[rows]]
            more = min(count, rollouts - count, budget // max(len(rows), 1))
            if not len(rows) or more < _FEWEST_ROLLOUTS:
                return dataclasses.replace(why, timeline=self.evidence.timeline)
            self.play(trials, rows, range(count, count + more), whole=False)
            count, budget = count + more, budget - more * len(rows)

    def play(
        self, trials: Trials, rows: np.ndarray, rollouts: range, whole: bool, timeline: bool = True
    ) -> None:
        watch = self.evidence.add_steps if timeline else None
        for row, _, sums, peak, cut in trials.play(rows, rollouts, whole, watch):
            self.evidence.add(row, sums, peak, cut, level=whole / len(rollouts))

    def explanation(self, returns: bool) -> Explanation:
        """Explain by the evidence so far. `returns` says whether the returns were summed."""
        explainer, evidence = self.explainer, self.evidence
        mean, error = Columns.of(evidence.mean), Columns.of(evidence.error)
        if not np.isfinite(evidence.mean).all():
            raise InputError(
                f"Playing on in {explainer.env.name} gave a feature or a reward that is not "
                "finite; check the environment and its features."
            )
        why = self._post_hoc(mean, error) if explainer.post_hoc else self._beliefs
        why = dataclasses.replace(
            why,
            terms=_checked_terms(explainer),
            measured_delta=why.delta if explainer.post_hoc else mean.features,
            measured_error=error.features,
            rollouts=evidence.rollouts,
            undiscounted_delta=np.where(evidence.finished[:, None], mean.undiscounted, np.nan),
            undiscounted_error=error.undiscounted,
        )
        if not returns:
            return why
        return dataclasses.replace(
            why,
            measured_gap=why.q_gap if explainer.post_hoc else mean.reward,
            measured_gap_error=error.reward,
            episode_gap=mean.episode_reward,
            episode_gap_error=error.episode_reward,
        )

    def _post_hoc(self, mean: Columns, error: Columns) -> Explanation:
        """Explain by the measured GVFs and returns, with a linear combiner between them."""
        explainer, level = self.explainer, Columns.of(self.evidence.level)
        count, gap = mean.features.shape[1], mean.reward

        def misses(weights: np.ndarray) -> np.ndarray:
            left_over = np.sum(weights * mean.features, axis=1) - gap
            return beyond_noise(left_over, error.reward, count) - np.abs(gap) / 2

        # Where fitted weights miss this decision's return, they would only make up reasons.
        fitted, plain = post_hoc_weights(explainer)[0], reward_weights(explainer).weights
        theta = np.where((misses(fitted) > np.maximum(misses(plain), 0))[:, None], plain, fitted)
        contributions = theta * mean.features
        # There are reasons only for a sure gap in return, which the features mostly account for.
        explained = beyond_noise(gap, error.reward, count) > 0
        explained &= np.abs(contributions.sum(axis=1) - gap) <= np.abs(gap) / 2
        fields = {
            "preferred_q": level.reward + gap / 2,
            "other_q": level.reward - gap / 2,
            "preferred_gvfs": level.features + mean.features / 2,
            "other_gvfs": level.features - mean.features / 2,
            "theta": theta,
            "chosen": self._chosen,
            **in_blocks(_sufficient, explainer, np.float32(contributions * explained[:, None])),
        }
        return _explanation(explainer, _terms(explainer), self.actions, fields)


def _unsettled(why: Explanation) -> np.ndarray:
    """Whether a member of the MSX, or a main drawback, still lacks a final verdict: [count]."""
    for_winner = why.contributions * np.sign(why.contributions.sum(axis=-1, keepdims=True))
    largest_drawback = (for_winner < 0) & (for_winner == for_winner.min(axis=-1, keepdims=True))
    main = why.reasons | why.drawbacks | largest_drawback
    is_open = (main & np.isin(np.asarray(why.verdicts), (UNRESOLVED, RIGHT_SIGN))).any(axis=-1)
    # Post hoc, more rollouts may yet show a difference in return.
    return is_open | (why.post_hoc & ~why.reasons.any(axis=-1) & (why.q_gap != 0))


def _explanation(
    explainer: Explainer, terms: Terms, actions: np.ndarray, fields: dict[str, Any]
) -> Explanation:
    env = explainer.env
    return Explanation(
        env.spec.feature_names, action_names(env), terms, actions[:, 0], actions[:, 1], **fields
    )


def _terms(explainer: Explainer) -> Terms:
    features, later = explainer.env.features, explainer.later
    return Terms(
        explainer.discounts,
        units=tuple(feature.unit for feature in features),
        decays=any(feature.decay for feature in features),
        epsilon=later.behaviour.epsilon,
        later=later.phrase,
        post_hoc=explainer.post_hoc,
        random=is_random(explainer.agent),
    )


@once
def _checked_terms(explainer: Explainer) -> Terms:
    """With what only playing can tell."""
    found, (low, high, is_event, is_ending) = reward_weights(explainer), feature_ranges(explainer)
    # A sample bounds a feature's sign, but its size only if it takes a single value.
    with np.errstate(divide="ignore"):
        times = np.where(is_ending, 1, 1 / (1 - np.array(explainer.discounts)))
    most = np.where(is_event, times, np.inf) * np.where(size := np.maximum(-low, high), size, 1)
    lowest = np.where((low >= 0) & (high > 0), 0, -most)
    highest = np.where((high <= 0) & (low < 0), 0, most)
    return dataclasses.replace(
        _terms(explainer),
        fitted=explainer.post_hoc and post_hoc_weights(explainer)[1],
        known_weights=tuple(found.known.tolist()) if found.exact else (),
        groups=found.groups,
        contradicted=tuple(np.flatnonzero(found.contradicted).tolist()),
        ranges=tuple(zip(lowest.tolist(), highest.tolist(), strict=True)),
        step_sizes=tuple(size.tolist()),
    )


def _believe(
    player: Player,
    observation: jax.Array,  # [block, ...]
    asked: jax.Array,  # [block, 2]
    mask: jax.Array | None,  # [block, actions]
) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """The arrays of an `Explanation`, the two actions, and whether each of them is legal."""
    agent, state, _ = player
    q = agent.q_values(state, observation, mask)
    actions, allowed = ranking.pair(q, asked)
    # The network sees the pair in sorted order, so a swap changes none of its arithmetic.
    low, high = jax.vmap(lambda action: agent.gvfs(state, observation, action))(
        jnp.stack([actions.min(axis=-1), actions.max(axis=-1)])
    )
    ascending = actions[:, :1] < actions[:, 1:]
    preferred_gvfs, other_gvfs = jnp.where(ascending, low, high), jnp.where(ascending, high, low)
    theta = ops.relu_integrated_gradients(agent.combiner_layers(state), low, high)
    values = jnp.take_along_axis(q, actions, axis=-1)
    fields = {
        "preferred_q": values[:, 0],
        "other_q": values[:, 1],
        "preferred_gvfs": preferred_gvfs,
        "other_gvfs": other_gvfs,
        "theta": theta,
        **_sufficient(player, theta * (preferred_gvfs - other_gvfs)),
    }
    return fields, actions, allowed


def _sufficient(_: Player, contributions: jax.Array) -> dict[str, jax.Array]:
    """The MSX and the MSX- of whichever action wins."""
    for_winner = contributions * jnp.sign(contributions.sum(axis=-1, keepdims=True))
    return {"reasons": ops.msx(for_winner), "drawbacks": ops.msx_minus(for_winner)}
