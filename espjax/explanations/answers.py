"""Explanations of pairs of actions: what the agent believes, and what is then measured."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from espjax import ops
from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import ranking, requests
from espjax.explanations.episode import Purpose, survey
from espjax.explanations.evidence import UNRESOLVED, Evidence
from espjax.explanations.explainer import Explainer, once
from espjax.explanations.explanation import Explanation
from espjax.explanations.ranking import in_blocks
from espjax.explanations.rollouts import Player
from espjax.explanations.table import Terms
from espjax.explanations.trials import Progress, Trials, silent
from espjax.explanations.weights import post_hoc_weights, reward_weights
from espjax.settings import Rule

ROLLOUTS = 1024  # the most for each action of one decision
_FEWEST_ROLLOUTS = 16  # that are worth playing before the verdicts are checked again


def check_alone(explainer: Explainer, observations: np.ndarray) -> None:
    """Raise `InputError` unless these can be explained without the states behind them."""
    if explainer.post_hoc:
        raise InputError(
            "This agent does not predict these features, as esp_dqn does its own, so they have to "
            "be measured from the environment's state. Give state= beside the observation, or "
            "leave the observation out to explain a step of an episode."
        )
    requests.check_bounds(explainer.env, observations, lambda: survey(explainer).extremes)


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
        """`actions` is [count, 2], preferred and other."""
        self.explainer, self.envs, self.actions = explainer, envs, actions
        self.evidence = Evidence(len(actions), len(explainer.env.features) + 1, explainer.exact)
        if explainer.post_hoc:
            self._chosen = ranking.own_scores(explainer, envs).argmax(axis=-1)
        else:
            self._beliefs = believed(explainer, envs.observation, actions, envs.mask)

    def settle(
        self, seeds: np.ndarray, rollouts: int, alone: bool, progress: Progress = silent
    ) -> Explanation:
        """Double the rollouts of each pair until its main verdicts are in, or the budget is spent.

        Pairs that already have evidence are left as they are. Returns are costly if the reward
        has a longer horizon than the features, so they are then summed only post hoc, or for a
        state that is explained `alone`.
        """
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
                return why
            self.play(trials, rows, range(count, count + more), whole=False)
            count, budget = count + more, budget - more * len(rows)

    def play(self, trials: Trials, rows: np.ndarray, rollouts: range, whole: bool) -> None:
        for row, _, sums, peak in trials.play(rows, rollouts, whole):
            self.evidence.add(row, sums, peak, level=whole / len(rollouts))

    def explanation(self, returns: bool) -> Explanation:
        """Explain by the evidence so far. `returns` says whether the returns were summed."""
        explainer, mean, error = self.explainer, self.evidence.mean, self.evidence.error
        if not np.isfinite(mean).all():
            raise InputError(
                f"Playing on in {explainer.env.name} gave a feature or a reward that is not "
                "finite; check the environment and its features."
            )
        why = self._post_hoc(mean) if explainer.post_hoc else self._beliefs
        return dataclasses.replace(
            why,
            terms=_checked_terms(explainer),
            measured_delta=why.delta if explainer.post_hoc else mean[:, :-1],
            measured_error=error[:, :-1],
            rollouts=self.evidence.rollouts,
            measured_gap=mean[:, -1] if returns else None,
            measured_gap_error=error[:, -1] if returns else None,
        )

    def _post_hoc(self, mean: np.ndarray) -> Explanation:
        """Explain by the measured GVFs, as if the agent weighed them with a linear combiner."""
        explainer, level, half = self.explainer, self.evidence.level, mean[:, :-1] / 2
        theta = np.tile(post_hoc_weights(explainer)[0], (len(mean), 1))
        worth = np.sum(theta * half, axis=-1)
        fields = {
            "preferred_q": level[:, -1] + worth,
            "other_q": level[:, -1] - worth,
            "preferred_gvfs": level[:, :-1] + half,
            "other_gvfs": level[:, :-1] - half,
            "theta": theta,
            "chosen": self._chosen,
            **in_blocks(_sufficient, explainer, np.float32(2 * theta * half)),
        }
        return _explanation(explainer, _terms(explainer), self.actions, fields)


def _unsettled(why: Explanation) -> np.ndarray:
    """Whether a member of the MSX, or a main drawback, is still unresolved: [count]."""
    for_winner = why.contributions * np.sign(why.contributions.sum(axis=-1, keepdims=True))
    largest_drawback = (for_winner < 0) & (for_winner == for_winner.min(axis=-1, keepdims=True))
    main = why.reasons | why.drawbacks | largest_drawback
    return (main & (why.verdicts == UNRESOLVED)).any(axis=-1)


def _explanation(
    explainer: Explainer, terms: Terms, actions: np.ndarray, fields: dict[str, np.ndarray]
) -> Explanation:
    env = explainer.env
    names = tuple(map(env.action_name, range(env.spec.num_actions)))
    return Explanation(env.spec.feature_names, names, terms, *actions.T, **fields)


def _terms(explainer: Explainer) -> Terms:
    features = explainer.env.features
    units, decays = tuple(f.unit for f in features), any(f.decay for f in features)
    return Terms(explainer.discounts, units, decays, explainer.epsilon, explainer.post_hoc)


@once
def _checked_terms(explainer: Explainer) -> Terms:
    found = reward_weights(explainer)
    return dataclasses.replace(
        _terms(explainer),
        fitted=explainer.post_hoc and post_hoc_weights(explainer)[1],
        known_weights=tuple(found.known.tolist()),
        groups=found.groups,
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
