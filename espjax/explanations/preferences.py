"""How an agent ranks the actions, and which of them to compare."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable
from espjax._jax.bit_width import in_32_bits
from espjax.agents import HasPolicy, HasQValues
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations.blocks import in_blocks
from espjax.explanations.episode import Purpose
from espjax.explanations.evidence import ROUNDING
from espjax.explanations.measuring import Trials
from espjax.explanations.requests import DEFAULT
from espjax.explanations.subject import Subject
from espjax.types import PyTree

_FEW_ACTIONS, _SAMPLED_ACTIONS = 8, 4
_RANKING_ROLLOUTS = 8


def kind(agent: Any, carry: PyTree) -> str:
    """What an agent shows of its preferences: "values", "chances" or only its "choice"."""
    if carry is None and isinstance(agent, HasQValues):
        return "values"
    return "chances" if carry is None and isinstance(agent, HasPolicy) else "choice"


def own_scores(subject: Subject, envs: EnvBatch, mask: np.ndarray | None = None) -> np.ndarray:
    """Q-values, logits, or 1 for the choice: [states, actions], -inf for an illegal action."""
    shared = subject.agent, subject.state, subject.env
    mask = envs.mask if mask is None else mask  # type: ignore[assignment]
    scores = in_blocks(_scores, subject.env.spec, shared, envs.observation, envs.carry, mask)
    if not np.isfinite(scores.max(axis=-1, initial=0)).all():
        raise InputError(f"Seed {subject.seed} diverged: its values are not finite.")
    return scores


def scores(subject: Subject, envs: EnvBatch, mask: np.ndarray | None = None) -> np.ndarray:
    """As `own_scores`. Where those show only the choice, rough returns rank the other actions."""
    own = own_scores(subject, envs, mask)
    if kind(subject.agent, envs.carry) != "choice" or not len(own):
        return own
    (actions, _), rows = candidates(own, np.random.default_rng(0)), np.arange(len(own))
    trials = Trials(subject, envs, actions, rows, Purpose.RANK)
    returns = trials.samples(_RANKING_ROLLOUTS, levels=False)[0][..., -1].mean(axis=1)
    ranked = np.where(own == -np.inf, -np.inf, np.median(returns, axis=1, keepdims=True))
    ranked[rows[:, None], actions] = returns
    best = returns.max(axis=1)
    ranked[rows, actions[:, 0]] = best + ROUNDING * (1 + np.abs(best))  # the choice stays first
    return ranked.astype(np.float32)


def candidates(scores: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The greedy action, the runner-up, then other legal ones at random: [states, k].

    A state with fewer repeats its greedy action. The second array is false there.
    """
    count = scores.shape[1] if scores.shape[1] <= _FEW_ACTIONS else _SAMPLED_ACTIONS
    best = np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    second = scores == np.where(best, -np.inf, scores).max(axis=1, keepdims=True)
    rank = np.where(scores == -np.inf, -1, random.random(scores.shape) + second + 2 * best)
    actions = np.argsort(-rank, axis=1)[:, :count].astype(np.int32)
    legal = np.take_along_axis(rank, actions, axis=1) >= 0
    return np.where(legal, actions, actions[:, :1]), legal


@jax.jit
@in_32_bits
def pair(scores: jax.Array, asked: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two actions [states, 2], the best standing in for `DEFAULT`, and whether each is legal."""

    def or_best(action: jax.Array, apart_from: jax.Array) -> jax.Array:
        rest = jnp.where(jnp.arange(scores.shape[-1]) == apart_from[:, None], -jnp.inf, scores)
        return jnp.where(action == DEFAULT, jnp.argmax(rest, axis=-1), action)

    preferred = or_best(asked[:, 0], apart_from=asked[:, 1])
    actions = jnp.stack([preferred, or_best(asked[:, 1], apart_from=preferred)], axis=-1)
    return actions, jnp.take_along_axis(scores, actions, axis=-1) != -jnp.inf


@repeatable.jit
@jax.default_matmul_precision("highest")
@in_32_bits
def _scores(
    agent: Any, state: Any, env: Env, observation: jax.Array, carry: PyTree, mask: jax.Array | None
) -> jax.Array:
    mask = env.spec.legal(observation, mask)
    match kind(agent, carry):
        case "values":
            return agent.q_values(state, observation, mask)
        case "chances":
            scores = agent.policy(state, observation, mask).logits
        case _:
            choice = agent.step(state, None, carry, observation, mask)[1]
            scores = jax.nn.one_hot(choice, env.spec.num_actions)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)
