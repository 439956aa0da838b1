"""What an agent chooses, how it ranks the other actions, and which of them to compare."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax.keys import Stream, stream_key
from espjax.agents import HasPolicy, HasQValues
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations.episode import Purpose
from espjax.explanations.explainer import Explainer, in_blocks
from espjax.explanations.requests import DEFAULT
from espjax.explanations.rollouts import Player, action_range, is_random, propose, take
from espjax.explanations.trials import Progress, Trials, silent
from espjax.simulators.spaces import is_whole
from espjax.types import PyTree

_FEW_ACTIONS, _SAMPLED_ACTIONS = 8, 4
_EQUAL = 0.002  # two actions are as good as equal within this share of the best less the worst
_A_LITTLE = 0.1  # of the range of a continuous action
_DRAWS = 63  # of a random policy's action, to find its typical one


def kind(agent: Any, carry: PyTree) -> str:
    """What an agent reveals: "values", "probabilities" or only its "choice"."""
    if carry is None and isinstance(agent, HasQValues):
        return "values"
    return "probabilities" if carry is None and isinstance(agent, HasPolicy) else "choice"


class Ranking(NamedTuple):
    """The actions on offer in some states, and how good each seems.

    Continuous actions are the agent's own, and a little more and a little less in the dimension
    that changes the return most.
    """

    actions: np.ndarray  # [states, k], or [states, 3, dimensions]
    scores: np.ndarray  # [states, k]: Q-values, logits or rough returns; -inf for an illegal action
    own: np.ndarray  # [states], which of the k the agent chooses

    @classmethod
    def of(
        cls,
        explainer: Explainer,
        envs: EnvBatch,
        mask: Any = None,
        progress: Progress = silent,
        tried: slice = slice(None),
    ) -> "Ranking":
        """Where the agent shows only its choice, measured returns rank the other actions.

        In the states that are not `tried`, those actions then tie.
        """
        rows = np.arange(len(envs.observation))

        def returns(actions: np.ndarray) -> np.ndarray:
            some, sums = take(envs, tried), np.zeros(actions.shape[:2])
            trials = Trials(
                explainer, some, actions[tried], rows[tried], Purpose.RANK, progress=progress
            )
            sums[tried] = trials.rough_sums().reward
            return sums

        if not explainer.env.spec.discrete:
            actions, legal = neighbours(explainer.env, choices(explainer, envs))
            measured = returns(actions)
            effects = np.abs(measured - measured[:, :1]) + np.where(legal, 0, -1)
            dimension = effects[:, 1:].argmax(axis=1) // 2
            kept = rows[:, None], np.stack([0 * dimension, 2 * dimension + 1, 2 * dimension + 2], 1)
            return cls(actions[kept], np.where(legal, measured, -np.inf)[kept], 0 * rows)
        scores = own_scores(explainer, envs, mask)
        own = scores.argmax(axis=1)
        if kind(explainer.agent, envs.carry) == "choice" and len(rows):
            actions, _ = _discrete_candidates(scores, np.random.default_rng(0))
            measured = returns(actions)
            scores = np.where(scores == -np.inf, -np.inf, measured.min(axis=1, keepdims=True))
            scores[rows[:, None], actions] = measured
        return cls(np.broadcast_to(np.arange(scores.shape[1]), scores.shape), scores, own)

    def at(self, states: np.ndarray) -> "Ranking":
        return Ranking(*(array[states] for array in self))

    def order(self, state: int) -> list[int]:
        """Which of the k are legal in a state: the agent's choice, then from best to worst."""
        scores = self.scores[state]
        legal = np.flatnonzero(scores != -np.inf)
        return legal[np.lexsort((-scores[legal], legal != self.own[state]))].tolist()

    def pairs(self, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fill in the actions that were left out of `asked` [states, 2, ...].

        Returns:
            The actions, whether each is legal [states, 2], and the gaps between their scores.
        """
        discrete, rows = self.actions.ndim == 2, np.arange(len(asked))[:, None]
        picked, legal = pair(
            self.scores, asked if discrete else np.full((len(asked), 2), DEFAULT), self.own
        )
        with np.errstate(invalid="ignore"):  # an illegal pair has no gap
            gaps = -np.diff(self.scores[rows, picked])[:, 0]
        actions = self.actions[rows, picked]
        if discrete:
            return actions.astype(np.int32), legal, gaps
        # One given action meets the agent's own, or a neighbour if it is the agent's own.
        is_own = (asked == actions[:, :1]).all(axis=-1).any(axis=1)
        stand_in = np.where(is_own[:, None], actions[:, 1], actions[:, 0])[:, None]
        filled = np.where(np.isnan(asked), stand_in, asked)
        return actions if np.isnan(asked).all() else filled, legal, gaps

    def opposites(self, states: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Each pair of the agent's continuous action and a neighbour, with the other neighbour.

        Any other pair stays as it is, and so does one whose other neighbour is out of bounds.
        """
        actions, opposites = self.actions[states], pairs.copy()
        for side, other_side in (1, 2), (2, 1):
            found = (pairs == actions[:, [0, side]]).all(axis=(1, 2))
            found &= self.scores[states, other_side] != -np.inf
            opposites[found, 1] = actions[found, other_side]
        return opposites


def own_scores(explainer: Explainer, envs: EnvBatch, mask: Any = None) -> np.ndarray:
    """Q-values, logits, or how often each is chosen: [states, actions], -inf if it is illegal."""
    mask = envs.mask if mask is None else mask
    scores = in_blocks(_scores, explainer, envs.observation, envs.carry, mask)
    if not np.isfinite(scores.max(axis=-1, initial=0)).all():
        raise InputError(f"Seed {explainer.seed} diverged: its values are not finite.")
    return scores


def choices(explainer: Explainer, envs: EnvBatch) -> np.ndarray:
    """The agent's action in each state. For a random policy, it is the typical one."""
    return in_blocks(_choices, explainer, envs.observation, envs.carry, envs.mask)


def next_carries(explainer: Explainer, envs: EnvBatch) -> PyTree:
    """What a recurrent agent remembers once it has seen these observations."""
    return in_blocks(_next_carries, explainer, envs.observation, envs.carry, envs.mask)


def a_little(env: Env) -> np.ndarray:
    """A small change in each dimension of a continuous action. For integers it is at least 1."""
    step = _A_LITTLE * np.diff(action_range(env.spec), axis=0)[0]
    return np.where(is_whole(env.action_space), np.ceil(step), step)


def differ(env: Env, one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """Whether actions differ. Continuous ones must do so by a little, in some dimension."""
    return one != two if env.spec.discrete else (np.abs(one - two) >= a_little(env)).any(axis=-1)


def neighbours(env: Env, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Continuous actions [states, 1 + 2 * dimensions, dimensions], and which of them are of use.

    The first is `own`. Then come a little more and a little less in each dimension.
    """
    step = a_little(env)
    changes = np.stack([np.diag(step), -np.diag(step)], axis=1).reshape(-1, len(step))
    moved = np.clip(own[:, None] + changes, env.spec.action_low, env.spec.action_high)
    actions = np.concatenate([own[:, None], moved], axis=1).astype(np.float32)
    useful = (np.abs(actions - own[:, None]) > step / 10).any(axis=-1)  # not at a bound
    useful[:, 0] = True
    return np.where(useful[..., None], actions, actions[:, :1]), useful


def candidates(
    explainer: Explainer, envs: EnvBatch, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A few actions to try in each state, the agent's own first: [states, k, ...].

    A state with fewer than k is padded with the agent's action. The second array is false there.
    """
    if explainer.env.spec.discrete:
        return _discrete_candidates(own_scores(explainer, envs), random)
    actions, useful = neighbours(explainer.env, choices(explainer, envs))
    if useful.shape[1] <= _FEW_ACTIONS:
        return actions, useful
    rank = useful * (1 + random.random(useful.shape)) + (np.arange(useful.shape[1]) == 0)
    kept = np.arange(len(rank))[:, None], np.argsort(-rank, axis=1)[:, :_SAMPLED_ACTIONS]
    return actions[kept], useful[kept]


def _discrete_candidates(
    scores: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The greedy action, the runner-up, and then other legal ones at random."""
    count = scores.shape[1] if scores.shape[1] <= _FEW_ACTIONS else _SAMPLED_ACTIONS
    best = np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    second = scores == np.where(best, -np.inf, scores).max(axis=1, keepdims=True)
    rank = np.where(scores == -np.inf, -1, random.random(scores.shape) + second + 2 * best)
    actions = np.argsort(-rank, axis=1)[:, :count].astype(np.int32)
    legal = np.take_along_axis(rank, actions, axis=1) >= 0
    return np.where(legal, actions, actions[:, :1]), legal


def pair(scores: Any, asked: Any, own: Any = None) -> tuple[Any, Any]:
    """The asked actions [states, 2] with defaults filled in, and whether each of them is legal.

    The agent's choice meets the runner-up, or the next best action if those are as good as equal.
    It works on NumPy's arrays and on JAX's.
    """
    xp, indices = scores.__array_namespace__(), np.arange(scores.shape[-1])
    own, legal = scores.argmax(axis=-1) if own is None else own, scores != -np.inf

    def best(among: Any) -> Any:
        return xp.where(among, scores, -np.inf).argmax(axis=-1)

    default = xp.where(own == asked[:, 1], best(indices != asked[:, 1:]), own)
    preferred = xp.where(asked[:, 0] == DEFAULT, default, asked[:, 0])[:, None]
    # An illegal action takes the score of the agent's own, which leaves the range as it is.
    of_own = xp.take_along_axis(xp.where(legal, scores, 0), own[:, None], axis=-1)
    finite = xp.where(legal, scores, of_own)
    apart = xp.abs(finite - xp.take_along_axis(finite, preferred, axis=-1))
    unequal = legal & (apart > _EQUAL * xp.ptp(finite, axis=-1, keepdims=True))
    default = xp.where(unequal.any(axis=-1), best(unequal), best(indices != preferred))
    default = xp.where(preferred[:, 0] == own, default, own)
    other = xp.where(asked[:, 1] == DEFAULT, default, asked[:, 1])
    actions = xp.stack([preferred[:, 0], other], axis=-1)
    return actions, xp.take_along_axis(legal, actions, axis=-1)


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
            draws = _draws(player, observation, carry, mask)
            scores = jax.nn.one_hot(draws, env.spec.num_actions).mean(axis=0)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _choices(player: Player, observation: jax.Array, carry: PyTree, mask: Any) -> jax.Array:
    draws, env = _draws(player, observation, carry, mask), player.env
    if not env.spec.discrete:
        typical = env.spec.clip(jnp.median(draws, axis=0)).astype(jnp.float32)
        return jnp.where(is_whole(env.action_space), typical.round(), typical)
    if len(draws) == 1:
        return draws[0].astype(jnp.int32)
    return jax.nn.one_hot(draws, env.spec.num_actions).sum(axis=0).argmax(axis=-1)


def _next_carries(player: Player, observation: jax.Array, carry: PyTree, mask: Any) -> PyTree:
    return player.agent.step(player.state, None, carry, observation, mask)[0]


def _draws(player: Player, observation: jax.Array, carry: PyTree, mask: Any) -> jax.Array:
    """The agent's actions [draws, states, ...]. Only a random policy is asked more than once."""
    envs = EnvBatch(observation, None, carry, mask)

    def draw(key: jax.Array) -> jax.Array:
        return propose(player, jnp.repeat(key[None], len(observation), axis=0), envs)[1]

    key = stream_key(0, Stream.INSPECT)
    if is_random(player.agent):
        return jax.vmap(draw)(jax.random.split(key, _DRAWS))
    return draw(key)[None]
