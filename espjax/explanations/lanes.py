"""The one compiled program that plays a trained agent, for recordings and for measurements.

It takes a few steps in a block of lanes. Between calls the lanes are NumPy arrays, so the host
can drop those that have ended, report progress and be interrupted.
"""

import functools
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable, rollout
from espjax._jax.keys import Stream, is_key, stream_key
from espjax.envs import Env, EnvBatch
from espjax.settings import LARGEST_INT
from espjax.types import PyTree

STEPS = 25  # of one call
FREE = -1  # in place of an action: the policy chooses


class Lanes(NamedTuple):
    """Environments that play side by side. Every array starts with [lanes]."""

    envs: EnvBatch
    luck: Any  # [lanes, words], uint32: equal rows meet equal random numbers
    epsilon: Any  # the chance of a random legal action
    forced: Any  # the next action, or FREE

    @classmethod
    def of(cls, envs: EnvBatch, luck: Any, epsilon: Any, forced: Any = FREE) -> "Lanes":
        """`luck` is three words, each one number or [lanes]."""
        count = len(envs.observation)
        words = np.stack([np.full(count, word, np.uint32) for word in luck], axis=1)
        return cls(
            envs, words, np.full(count, epsilon, np.float32), np.full(count, forced, np.int32)
        )


class Steps(NamedTuple):
    """What happened. Every array starts with [steps, lanes], and goes on past an episode's end."""

    envs: EnvBatch  # before the action
    action: Any
    proposed: Any  # what the agent would have done
    signals: Any  # [..., features + 1], the reward last
    factors: Any  # [..., features + 1], the discounts of what follows; 0 where the episode ends
    done: Any
    terminated: Any


class Sums(NamedTuple):
    """The signals of the steps before each lane's episode ended."""

    total: Any  # [lanes, signals], discounted
    weight: Any  # [lanes, signals], the discount of what follows; 0 after the end
    peak: Any  # [signals], the largest size in one step


class KeyData(flax.struct.PyTreeNode):
    """A random key in an environment's state, in a form that NumPy can hold."""

    data: Any
    impl: Any = flax.struct.field(pytree_node=False)


def width() -> int:
    """Lanes in a block. An accelerator takes no longer for more."""
    return 256 if jax.default_backend() == "cpu" else 4096


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def joined(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def without_keys(tree: PyTree) -> PyTree:
    def plain(leaf: Any) -> Any:
        return (
            KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if is_key(leaf) else leaf
        )

    return jax.tree.map(plain, tree)


def map_keys(fn: Any, tree: PyTree) -> PyTree:
    def wanted(node: Any) -> bool:
        return isinstance(node, KeyData)

    return jax.tree.map(lambda node: fn(node) if wanted(node) else node, tree, is_leaf=wanted)


@repeatable.jit
@jax.default_matmul_precision("highest")
def start(agent: Any, state: Any, env: Env, luck: jax.Array) -> EnvBatch:
    """A block of new episodes. `luck` is one row."""
    key = jax.random.fold_in(_key(luck), LARGEST_INT)  # which no step reaches
    return without_keys(rollout.start(env, rollout.greedy(agent, state), key, width()))


@functools.partial(repeatable.jit, static_argnames="length")
@jax.default_matmul_precision("highest")
def advance(
    agent: Any,
    state: Any,
    env: Env,
    lanes: Lanes,
    time: jax.Array,  # [], steps so far
    discounts: jax.Array,  # [signals]
    length: int = STEPS,
) -> tuple[EnvBatch, Steps, Sums]:
    policy, lucky = rollout.greedy(agent, state), jax.vmap(_key)(lanes.luck)

    def step_one(key: jax.Array, envs: EnvBatch, action: jax.Array) -> PyTree:
        """A batch of one, since a batch's random numbers depend on the place in it."""
        alone = jax.tree.map(lambda array: array[None], (envs, action))
        return jax.tree.map(lambda array: array[0], env.step(key, *alone))

    def one(envs: EnvBatch, offset: jax.Array) -> tuple[EnvBatch, Steps]:
        keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, time + offset)))(lucky)
        carry, proposed = policy.step(keys[0, 0], envs.carry, *envs.seen)
        action = proposed
        if env.spec.discrete:
            legal = env.spec.legal(envs.observation, envs.mask)
            explore = jax.vmap(_explore, (0, 0, 0, 0, None))
            action = explore(keys[:, 0], proposed, lanes.epsilon, legal, env.spec.num_actions)
            action = jnp.where((offset == 0) & (lanes.forced != FREE), lanes.forced, action)
        moved, step = jax.vmap(step_one)(keys[:, 1], envs, action)
        reward = step.reward[:, None]
        signals = reward if step.features is None else jnp.hstack([step.features, reward])
        factors = discounts * ~step.done[:, None]
        if step.feature_discounts is not None:
            factors *= jnp.hstack([step.feature_discounts, jnp.ones_like(reward)])
        seen = without_keys(envs), action, proposed, signals, factors, step.done, step.terminated
        return moved._replace(carry=carry), Steps(*seen)

    envs, steps = jax.lax.scan(one, _with_keys(lanes.envs), jnp.arange(length))
    return without_keys(envs), steps, _sums(steps.signals, steps.factors)


@jax.jit
def masks(env: Env, observations: jax.Array, states: PyTree) -> jax.Array | None:
    """The legal actions [lanes, actions] of an environment that gives masks."""
    inner = env.inner_state(_with_keys(states))
    return jax.vmap(env.mask_of)(jax.vmap(env.layout.decode)(observations), inner)


def _with_keys(tree: PyTree) -> PyTree:
    return map_keys(lambda key: jax.random.wrap_key_data(key.data, impl=key.impl), tree)


def _key(luck: jax.Array) -> jax.Array:
    key = stream_key(luck[0], Stream.INSPECT)
    for word in luck[1:]:
        key = jax.random.fold_in(key, word)
    return key


def _explore(
    key: jax.Array, proposed: jax.Array, epsilon: jax.Array, legal: jax.Array | None, count: int
) -> jax.Array:
    """With chance ε, any legal action."""
    chance, place = jax.random.uniform(key, (2,))
    if legal is None:
        drawn = jnp.minimum(place * count, count - 1)
    else:
        drawn = jnp.argmax(jnp.cumsum(legal) > place * legal.sum())
    return jnp.where(chance < epsilon, drawn.astype(jnp.int32), proposed.astype(jnp.int32))


def _sums(signals: jax.Array, factors: jax.Array) -> Sums:
    def add(sums: Sums, step: tuple[jax.Array, jax.Array]) -> tuple[Sums, None]:
        values = jnp.where(sums.weight != 0, step[0], 0)
        peak = jnp.maximum(sums.peak, jnp.abs(values))
        return Sums(sums.total + sums.weight * values, sums.weight * step[1], peak), None

    zeros = jnp.zeros_like(signals[0])
    sums, _ = jax.lax.scan(add, Sums(zeros, zeros + 1, zeros), (signals, factors))
    return sums._replace(peak=sums.peak.max(axis=0))
