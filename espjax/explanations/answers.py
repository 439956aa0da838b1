"""Explanations of pairs of actions: what the agent believes, and what is then measured."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from espjax import ops, repeatable
from espjax._jax.bit_width import in_32_bits
from espjax.agents import Explainable
from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import preferences, requests
from espjax.explanations.blocks import in_blocks
from espjax.explanations.episode import Purpose, batch_like, survey
from espjax.explanations.evidence import UNRESOLVED, Evidence
from espjax.explanations.explanation import Explanation, Terms
from espjax.explanations.measuring import Progress, Trials, silent
from espjax.explanations.subject import Subject, once
from espjax.explanations.weights import post_hoc_weights, reward_weights
from espjax.settings import Rule

ROLLOUTS = 1024  # of each action of one decision, at most
_FEWEST_ROLLOUTS = 16  # of a look


def check_alone(subject: Subject, observations: np.ndarray) -> None:
    """Raise `InputError` unless these can be explained without the states behind them."""
    if subject.post_hoc:
        raise InputError(
            "This agent does not predict these features, as esp_dqn does its own, so they have to "
            "be measured from the environment's state. Give state= beside the observation, or "
            "leave the observation out to explain a step of an episode."
        )
    requests.check_bounds(subject.env, observations, lambda: survey(subject).extremes)


def believed(
    subject: Subject,
    observations: ArrayLike,  # [count, ...]
    asked: np.ndarray,  # [count, 2], preferred and other
    mask: ArrayLike | None = None,  # [count, actions]
    leading: tuple[int, ...] | None = None,  # the batch's shape, for messages
) -> Explanation:
    """An ESP agent's own explanation, unchecked: [count]."""
    env, leading = subject.env, (len(asked),) if leading is None else leading
    shared = subject.agent, subject.state
    fields, actions, allowed = in_blocks(_believe, env.spec, shared, observations, asked, mask)
    requests.check_pairs(env, asked, actions, allowed, leading)
    total = fields["preferred_q"] + fields["other_q"] + fields["theta"].sum(axis=-1)
    if (faults := ~np.isfinite(total)).any():
        raise InputError(
            f"The agent's values are not finite in {requests.place(faults, leading)}: the run "
            "diverged, or the observation is far outside its range. Explain another."
        )
    return _explanation(subject, _terms(subject), actions, fields)


class Comparison:
    """Pairs of actions in known states, and the evidence on them so far."""

    def __init__(self, subject: Subject, envs: EnvBatch, actions: np.ndarray) -> None:
        """`actions` is [count, 2], preferred and other."""
        self.subject, self.envs, self.actions = subject, envs, actions
        self.evidence = Evidence(len(actions), len(subject.env.features) + 1, subject.exact)
        if subject.post_hoc:
            self._chosen = preferences.own_scores(subject, envs).argmax(axis=-1)
        else:
            self._beliefs = believed(subject, envs.observation, actions, envs.mask)

    def settle(
        self, lots: np.ndarray, rollouts: int, alone: bool, progress: Progress = silent
    ) -> Explanation:
        """Double the rollouts of each pair until its main verdicts are in, or the budget is spent.

        Pairs that have evidence already are left as they are. Returns that take longer to fade than
        the features are summed only for a state that is `alone`, or post hoc.
        """
        rollouts = Rule(int, low=_FEWEST_ROLLOUTS).read("rollouts", rollouts)
        subject, rows = self.subject, np.flatnonzero(self.evidence.rollouts == 0)
        returns = alone or subject.post_hoc or subject.reward_discount <= max(subject.discounts)
        trials = Trials(subject, self.envs, self.actions, lots, Purpose.CHECK, returns, progress)
        budget = _shares(subject) * rollouts
        first = min(rollouts // 4, max(budget // (8 * max(len(rows), 1)), budget // ROLLOUTS))
        count = 1 if subject.exact else max(first, _FEWEST_ROLLOUTS)
        self.play(trials, rows, range(count), levels=subject.post_hoc)
        while True:
            why = self.explanation(trials.returns)
            rows = rows[_unsettled(why)[rows]]
            more = min(count, rollouts - count, budget // max(len(rows), 1))
            if not len(rows) or more < _FEWEST_ROLLOUTS:
                return why
            self.play(trials, rows, range(count, count + more), levels=False)
            count, budget = count + more, budget - more * len(rows)

    def play(self, trials: Trials, rows: np.ndarray, rollouts: range, levels: bool) -> None:
        for row, _, sums, peak in trials.play(rows, rollouts, levels):
            self.evidence.add(row, sums, peak, level=levels / len(rollouts))

    def explanation(self, returns: bool) -> Explanation:
        """As the evidence now stands. `returns` says whether it includes them."""
        subject, mean, error = self.subject, self.evidence.mean, self.evidence.error
        if not np.isfinite(mean).all():
            raise InputError(
                f"Playing on in {subject.env.name} gave a feature or a reward that is not finite; "
                "check the environment and its features."
            )
        why = self._post_hoc(mean) if subject.post_hoc else self._beliefs
        return dataclasses.replace(
            why,
            terms=_checked_terms(subject),
            measured_delta=why.delta if subject.post_hoc else mean[:, :-1],
            measured_error=error[:, :-1],
            rollouts=self.evidence.rollouts,
            measured_gap=mean[:, -1] if returns else None,
            measured_gap_error=error[:, -1] if returns else None,
        )

    def _post_hoc(self, mean: np.ndarray) -> Explanation:
        """The measured GVFs, under a linear combiner. Its integrated gradients are its weights."""
        subject, level, half = self.subject, self.evidence.level, mean[:, :-1] / 2
        theta = np.tile(post_hoc_weights(subject)[0], (len(mean), 1))
        worth = np.sum(theta * half, axis=-1)
        fields = {
            "preferred_q": level[:, -1] + worth,
            "other_q": level[:, -1] - worth,
            "preferred_gvfs": level[:, :-1] + half,
            "other_gvfs": level[:, :-1] - half,
            "theta": theta,
            "chosen": self._chosen,
            **in_blocks(_sufficient, subject.env.spec, (), np.float32(2 * theta * half)),
        }
        return _explanation(subject, _terms(subject), self.actions, fields)


def _shares(subject: Subject) -> int:
    """After a first look, many decisions share the budget of this many. Large tasks are slow."""
    state = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batch_like(subject)))
    return min(max(512 // (state + subject.env.spec.num_actions), 2), 32)


def _unsettled(why: Explanation) -> np.ndarray:
    """Whether a member of the MSX, or a main drawback, is still unresolved: [count]."""
    for_winner = why.contributions * np.sign(why.contributions.sum(axis=-1, keepdims=True))
    largest_drawback = (for_winner < 0) & (for_winner == for_winner.min(axis=-1, keepdims=True))
    main = why.reasons | why.drawbacks | largest_drawback
    return (main & (why.verdicts == UNRESOLVED)).any(axis=-1)


def _explanation(
    subject: Subject, terms: Terms, actions: np.ndarray, fields: dict[str, np.ndarray]
) -> Explanation:
    env = subject.env
    names = tuple(map(env.action_name, range(env.spec.num_actions)))
    return Explanation(env.spec.feature_names, names, terms, *actions.T, **fields)


def _terms(subject: Subject) -> Terms:
    features = subject.env.features
    units, decays = tuple(f.unit for f in features), any(f.decay for f in features)
    return Terms(subject.discounts, units, decays, subject.epsilon, subject.post_hoc)


@once
def _checked_terms(subject: Subject) -> Terms:
    found = reward_weights(subject)
    return dataclasses.replace(
        _terms(subject),
        fitted=subject.post_hoc and post_hoc_weights(subject)[1],
        known_weights=tuple(found.known.tolist()),
        groups=found.groups,
    )


@repeatable.jit
@jax.default_matmul_precision("highest")
@in_32_bits
def _believe(
    agent: Explainable,
    state: Any,
    observation: jax.Array,  # [block, ...]
    asked: jax.Array,  # [block, 2]
    mask: jax.Array | None,  # [block, actions]
) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """The arrays of an `Explanation`, the two actions, and whether each of them is legal."""
    q = agent.q_values(state, observation, mask)
    actions, allowed = preferences.pair(q, asked)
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
        **_sufficient(theta * (preferred_gvfs - other_gvfs)),
    }
    return fields, actions, allowed


@jax.jit
@in_32_bits
def _sufficient(contributions: jax.Array) -> dict[str, jax.Array]:
    """The MSX and the MSX- of whichever action wins."""
    for_winner = contributions * jnp.sign(contributions.sum(axis=-1, keepdims=True))
    return {"reasons": ops.msx(for_winner), "drawbacks": ops.msx_minus(for_winner)}
