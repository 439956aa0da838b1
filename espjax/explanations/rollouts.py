"""The one compiled program that plays a trained agent, for recordings and for measurements.

`advance` takes a few steps in many environments. Between calls they are NumPy arrays, so the
caller can drop those that have ended, report progress and be interrupted.
"""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable, rollout
from espjax._jax.keys import Stream, is_key, stream_key
from espjax.envs import Env, EnvBatch
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

STEPS = 25  # that one call of `advance` takes
FREE = -1  # in place of a forced action: the policy chooses
_THREADS = 8  # a block is too small for XLA to share among cores, so blocks run side by side
_SHORT_EPISODE = 1000
T = TypeVar("T")


class Player(NamedTuple):
    """An agent, what it has learned, and the environment that it plays in."""

    agent: Any
    state: Any
    env: Env

    def without_time_limit(self) -> "Player":
        """GVFs bootstrap through a time limit, unless the limit is a rule of the task."""
        env = self.env
        if env.traits.finite_horizon or "max_steps_in_episode" not in env.settings:
            return self
        # The sum keeps the limit's type, so the same compiled program serves.
        limit = 0 * env.params.max_steps_in_episode + LARGEST_INT
        params = dataclasses.replace(env.params, max_steps_in_episode=limit)
        return self._replace(env=env.replace(params=params))


class Budget(NamedTuple):
    """How much simulation a task can afford. Every such choice is made here."""

    width: int  # environments in a block, which is what one call of the program steps
    episode_width: int  # the same while a single episode is recorded
    decisions: int  # a large batch of decisions shares the rollouts that this many would get

    @classmethod
    def of(cls, player: Player) -> "Budget":
        width = 256 if jax.default_backend() == "cpu" else 4096
        # Padding a short episode to a whole block is quicker than compiling a second program.
        episode_width = width if int(player.env.time_limit) <= _SHORT_EPISODE else 1
        # The size of the state stands in for the cost of a step.
        leaves = jax.tree.leaves(batch_shapes(player, width))
        size = sum(math.prod(leaf.shape[1:]) for leaf in leaves) + player.env.spec.num_actions
        return cls(width, episode_width, decisions=min(max(512 // size, 2), 32))


class Rollouts(NamedTuple):
    """Environments that are played side by side. Every array starts with [envs]."""

    envs: EnvBatch
    seeds: Any  # [envs, 3], uint32; environments with equal seeds meet equal random numbers
    epsilon: Any  # the chance of a random legal action
    forced: Any  # the next action, or FREE

    @classmethod
    def of(cls, envs: EnvBatch, seeds: Any, epsilon: Any, forced: Any = FREE) -> "Rollouts":
        """`epsilon`, `forced` and the three `seeds` are each one number, or an array [envs]."""
        count = len(envs.observation)
        seeds = np.stack([np.full(count, seed, np.uint32) for seed in seeds], axis=1)
        epsilon, forced = np.full(count, epsilon, np.float32), np.full(count, forced, np.int32)
        return cls(envs, seeds, epsilon, forced)


class Steps(NamedTuple):
    """What happened. Every array starts with [steps, envs], and goes on past an episode's end."""

    envs: EnvBatch  # before the action
    action: Any
    proposed: Any  # what the agent would have done
    signals: Any  # [..., features + 1], the features and then the reward
    discounts: Any  # [..., features + 1], of what follows the step; 0 where the episode ends
    done: Any
    terminated: Any


class Sums(NamedTuple):
    """The signals of one call, up to the end of each episode. Arrays are [envs, features + 1]."""

    total: Any  # discounted
    discount: Any  # of whatever follows the call; 0 once the episode has ended
    peak: Any  # the largest magnitude in one step


class KeyData(flax.struct.PyTreeNode):
    """A random key in an environment's state, in a form that NumPy can hold."""

    data: Any
    impl: Any = flax.struct.field(pytree_node=False)


def start(player: Player, seeds: tuple[int, int], count: int) -> EnvBatch:
    """New episodes. The same seeds give the same ones."""
    return jax.device_get(_start(player, np.array([*seeds, 0], np.uint32), count))


def batch_shapes(player: Player, count: int) -> EnvBatch:
    """The shapes and types of a batch of this task's states."""
    return _traced_start.eval_shape(player, np.zeros(3, np.uint32), count)


def advance(
    player: Player,
    rollouts: Rollouts,
    time: int,
    discounts: np.ndarray,
    width: int,
    record: bool = True,
) -> tuple[Rollouts, Steps | None, Sums]:
    """Take `STEPS` steps in any number of environments. Every rollout goes through here.

    Args:
        time: the steps that these rollouts have taken so far.
        discounts: [features + 1], of each feature and of the reward.
        width: how many environments the compiled program steps at once.
        record: whether to return the steps too, and not only their sums.
    """

    def play(rows: np.ndarray) -> tuple:
        envs, steps, sums = _advance(player, take(rollouts, rows), time, discounts)
        return jax.tree.map(np.asarray, ((envs, sums), steps if record else None))

    count = len(rollouts.seeds)
    # The last block wraps around, so that all have one shape.
    blocks = np.resize(np.arange(count), (math.ceil(count / width), width))
    results = side_by_side(play, list(blocks), first_alone=time == 0)
    envs, sums = take(joined([result[0] for result in results]), slice(count))
    steps = take(joined([result[1] for result in results], axis=1), np.s_[:, :count])
    return rollouts._replace(envs=envs, forced=np.full_like(rollouts.forced, FREE)), steps, sums


def side_by_side(fn: Callable[[Any], T], items: list, first_alone: bool) -> list[T]:
    """`fn` of each item, on threads. A first call that may compile should run alone."""
    alone = 1 if first_alone or len(items) == 1 else 0
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return [*map(fn, items[:alone]), *pool.map(fn, items[alone:])]


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def joined(trees: list[PyTree], axis: int = 0) -> PyTree:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *trees)


def without_keys(tree: PyTree) -> PyTree:
    """The tree with each random key as `KeyData`."""

    def plain(leaf: Any) -> Any:
        if is_key(leaf):
            return KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(plain, tree)


def map_keys(fn: Callable[[KeyData], Any], tree: PyTree) -> PyTree:
    def wanted(node: Any) -> bool:
        return isinstance(node, KeyData)

    return jax.tree.map(lambda node: fn(node) if wanted(node) else node, tree, is_leaf=wanted)


@jax.jit
def masks(env: Env, observations: jax.Array, states: PyTree) -> jax.Array | None:
    """The legal actions [envs, actions] of an environment that gives masks."""
    inner = env.inner_state(_with_keys(states))
    return jax.vmap(env.mask_of)(jax.vmap(env.layout.decode)(observations), inner)


@functools.partial(jax.jit, static_argnames="count")
@jax.default_matmul_precision("highest")
def _traced_start(player: Player, seeds: jax.Array, count: int) -> EnvBatch:
    key = jax.random.fold_in(_key(seeds), LARGEST_INT)  # no step has this number
    policy = rollout.greedy(player.agent, player.state)
    return without_keys(rollout.start(player.env, policy, key, count))


_start = repeatable.jit(_traced_start, effort=1, static_argnames="count")


@functools.partial(repeatable.jit, effort=1)
@jax.default_matmul_precision("highest")
def _advance(
    player: Player, block: Rollouts, time: jax.Array, discounts: jax.Array
) -> tuple[EnvBatch, Steps, Sums]:
    env, policy = player.env, rollout.greedy(player.agent, player.state)
    root_keys = jax.vmap(_key)(block.seeds)

    def step_alone(key: jax.Array, envs: EnvBatch, action: jax.Array) -> PyTree:
        """Step a batch of one, as an environment's random numbers depend on its place in it."""
        alone = jax.tree.map(lambda array: array[None], (envs, action))
        return jax.tree.map(lambda array: array[0], env.step(key, *alone))

    def step(envs: EnvBatch, offset: jax.Array) -> tuple[EnvBatch, Steps]:
        keys = jax.vmap(jax.random.fold_in, (0, None))(root_keys, time + offset)
        action_keys, env_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        carry, proposed = policy.step(action_keys[0], envs.carry, *envs.seen)
        action = proposed
        if env.spec.discrete:
            legal = env.spec.legal(envs.observation, envs.mask)
            explore = jax.vmap(_explore, (0, 0, 0, 0, None))
            action = explore(action_keys, proposed, block.epsilon, legal, env.spec.num_actions)
            action = jnp.where((offset == 0) & (block.forced != FREE), block.forced, action)
        moved, result = jax.vmap(step_alone)(env_keys, envs, action)
        reward, done = result.reward[:, None], result.done
        signals = reward if result.features is None else jnp.hstack([result.features, reward])
        onward = discounts * ~done[:, None]
        if result.feature_discounts is not None:
            onward *= jnp.hstack([result.feature_discounts, jnp.ones_like(reward)])
        seen = Steps(without_keys(envs), action, proposed, signals, onward, done, result.terminated)
        return moved._replace(carry=carry), seen

    envs, steps = jax.lax.scan(step, _with_keys(block.envs), jnp.arange(STEPS))
    return without_keys(envs), steps, _sums(steps)


def _with_keys(tree: PyTree) -> PyTree:
    return map_keys(lambda key: jax.random.wrap_key_data(key.data, impl=key.impl), tree)


def _key(seeds: jax.Array) -> jax.Array:
    key = stream_key(seeds[0], Stream.INSPECT)
    for seed in seeds[1:]:
        key = jax.random.fold_in(key, seed)
    return key


def _explore(
    key: jax.Array, proposed: jax.Array, epsilon: jax.Array, legal: jax.Array | None, count: int
) -> jax.Array:
    """With chance ε a random legal action, and otherwise the proposed one."""
    chance, place = jax.random.uniform(key, (2,))
    if legal is None:
        drawn = jnp.minimum(place * count, count - 1)
    else:
        drawn = jnp.argmax(jnp.cumsum(legal) > place * legal.sum())
    return jnp.where(chance < epsilon, drawn.astype(jnp.int32), proposed.astype(jnp.int32))


def _sums(steps: Steps) -> Sums:
    def add(sums: Sums, step: tuple[jax.Array, jax.Array]) -> tuple[Sums, None]:
        signals, discounts = step
        signals = jnp.where(sums.discount != 0, signals, 0)
        peak = jnp.maximum(sums.peak, jnp.abs(signals))
        return Sums(sums.total + sums.discount * signals, sums.discount * discounts, peak), None

    zeros = jnp.zeros_like(steps.signals[0])
    return jax.lax.scan(add, Sums(zeros, zeros + 1, zeros), (steps.signals, steps.discounts))[0]
