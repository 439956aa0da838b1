"""How an agent ranks the actions, and which of them to compare."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable
from espjax._jax.bit_width import in_32_bits
from espjax.agents import HasPolicy, HasQValues
from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations.episode import Purpose
from espjax.explanations.evidence import ROUNDING
from espjax.explanations.explainer import Explainer
from espjax.explanations.requests import DEFAULT
from espjax.explanations.rollouts import Player
from espjax.explanations.trials import Trials
from espjax.types import PyTree

_FEW_ACTIONS, _SAMPLED_ACTIONS = 8, 4
_RANKING_ROLLOUTS = 8
# Any batch is cut into blocks of one of two sizes, which bounds both memory and compilations.
_SMALL_BLOCK, _LARGE_BLOCK = 16, 4096
_NUMBERS_IN_A_BLOCK = 2**19


def in_blocks(fn: Callable[..., PyTree], explainer: Explainer, *rows: Any) -> PyTree:
    """Compile `fn(player, *rows)`, apply it to any number of rows, and gather the results."""
    spec, count = explainer.env.spec, len(rows[0])
    width = math.prod(spec.observation_shape) + spec.num_actions + len(spec.features)
    large = min(_LARGE_BLOCK, max(_SMALL_BLOCK, _NUMBERS_IN_A_BLOCK // width))
    size = large if count > large // 4 else _SMALL_BLOCK

    def block(start: int) -> PyTree:
        def cut(array: np.ndarray) -> np.ndarray:
            if not count:
                return np.zeros((size, *array.shape[1:]), array.dtype)
            return array[np.minimum(np.arange(start, start + size), count - 1)]

        return _compiled(fn)(explainer.player, *jax.tree.map(cut, rows))

    running = block(0)
    results = jax.tree.map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), running)
    for start in range(0, count, size):
        # The next block is computed while this one is copied.
        done, running = running, block(start + size) if start + size < count else None
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(done), strict=True):
            whole[start : start + size] = np.asarray(part)[: count - start]
    return results


@functools.cache
def _compiled(fn: Callable) -> Callable:
    """It computes as `Run.act` does: in float32, with full precision on any device."""
    return repeatable.jit(jax.default_matmul_precision("highest")(in_32_bits(fn)), effort=1)


def kind(agent: Any, carry: PyTree) -> str:
    """What an agent reveals: "values", "probabilities" or only its "choice"."""
    if carry is None and isinstance(agent, HasQValues):
        return "values"
    return "probabilities" if carry is None and isinstance(agent, HasPolicy) else "choice"


def own_scores(explainer: Explainer, envs: EnvBatch, mask: np.ndarray | None = None) -> np.ndarray:
    """Q-values, logits, or 1 for the choice: [states, actions], -inf for an illegal action."""
    mask = envs.mask if mask is None else mask  # type: ignore[assignment]
    scores = in_blocks(_scores, explainer, envs.observation, envs.carry, mask)
    if not np.isfinite(scores.max(axis=-1, initial=0)).all():
        raise InputError(f"Seed {explainer.seed} diverged: its values are not finite.")
    return scores


def scores(explainer: Explainer, envs: EnvBatch, mask: np.ndarray | None = None) -> np.ndarray:
    """As `own_scores`, but where only the choice is known, measured returns rank the others."""
    own = own_scores(explainer, envs, mask)
    if kind(explainer.agent, envs.carry) != "choice" or not len(own):
        return own
    (actions, _), rows = candidates(own, np.random.default_rng(0)), np.arange(len(own))
    trials = Trials(explainer, envs, actions, rows, Purpose.RANK)
    returns = trials.samples(_RANKING_ROLLOUTS, whole=False)[0][..., -1].mean(axis=1)
    ranked = np.where(own == -np.inf, -np.inf, np.median(returns, axis=1, keepdims=True))
    ranked[rows[:, None], actions] = returns
    best = returns.max(axis=1)
    ranked[rows, actions[:, 0]] = best + ROUNDING * (1 + np.abs(best))  # the choice stays first
    return ranked.astype(np.float32)


def candidates(scores: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The greedy action, the runner-up, then other legal ones at random: [states, k].

    A state with fewer than k is padded with its greedy action. The second array is false there.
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
    """The asked actions [states, 2] with the best in place of `DEFAULT`, and which are legal."""

    def or_best(action: jax.Array, apart_from: jax.Array) -> jax.Array:
        rest = jnp.where(jnp.arange(scores.shape[-1]) == apart_from[:, None], -jnp.inf, scores)
        return jnp.where(action == DEFAULT, jnp.argmax(rest, axis=-1), action)

    preferred = or_best(asked[:, 0], apart_from=asked[:, 1])
    actions = jnp.stack([preferred, or_best(asked[:, 1], apart_from=preferred)], axis=-1)
    return actions, jnp.take_along_axis(scores, actions, axis=-1) != -jnp.inf


def _scores(
    player: Player, observation: jax.Array, carry: PyTree, mask: jax.Array | None
) -> jax.Array:
    agent, state, env = player
    mask = env.spec.legal(observation, mask)
    match kind(agent, carry):
        case "values":
            return agent.q_values(state, observation, mask)
        case "probabilities":
            scores = agent.policy(state, observation, mask).logits
        case _:
            choice = agent.step(state, None, carry, observation, mask)[1]
            scores = jax.nn.one_hot(choice, env.spec.num_actions)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)
