"""The one compiled program that plays a trained agent, for recordings and for measurements.

`advance` takes a few steps in many environments. Between calls they are NumPy arrays, so the
caller can drop those that have ended, report progress and be interrupted.
"""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import repeatable, rollout
from espjax._jax.bit_width import in_32_bits
from espjax._jax.keys import Stream, is_key, stream_key
from espjax.envs import Env, EnvBatch
from espjax.settings import LARGEST_INT
from espjax.types import PyTree, Spec

STEPS = 25  # that one call of `advance` usually takes
ROLLOUTS = 1024
_THREADS = 8  # a block is too small for XLA to share among cores, so blocks run side by side
_SHORT_EPISODE = 1000
_SLOW_STEPS = 1e-3, 1e-2  # seconds; beyond each, a step in Python gets a quarter of the rollouts


class Player(NamedTuple):
    """An agent, what it has learned, and the environment that it plays in."""

    agent: Any
    state: Any
    env: Env

    def without_time_limit(self) -> "Player":
        """GVFs bootstrap through a time limit, unless the limit is a rule of the task."""
        env = self.env
        if not _limit_can_be_lifted(env):
            return self
        # The sum keeps the limit's type, so the same compiled program serves.
        limit = 0 * env.params.max_steps_in_episode + LARGEST_INT
        params = dataclasses.replace(env.params, max_steps_in_episode=limit)
        return self._replace(env=env.replace(params=params))

    def steps_left(self, envs: EnvBatch) -> np.ndarray:
        """How long these episodes have until the time limit that `without_time_limit` lifts."""
        time = getattr(self.env.inner_state(envs.state), "time", None)
        if time is None or not _limit_can_be_lifted(self.env):
            return np.full(len(envs.observation), LARGEST_INT)
        return np.maximum(int(self.env.time_limit) - np.asarray(time), 1)


class Budget(NamedTuple):
    """How much simulation a task can afford. Every such choice is made here."""

    width: int  # environments in a block, which is what one call of the program steps
    episode_width: int  # the same while a single episode is recorded
    decisions: int  # a large batch of decisions shares the rollouts that this many would get
    steps: int  # that one measurement of a policy's mean return may take
    samples: int  # steps that are kept as a sample of many episodes
    share: float = 1.0  # of the usual number of states and rollouts

    @classmethod
    def of(cls, player: Player) -> "Budget":
        if seconds := _seconds_in_python(player):
            # The choice is coarse, so that two timings seldom lead to different results.
            slowness = sum(seconds > limit for limit in _SLOW_STEPS)
            share, width = 1 / 16 / 4**slowness, 32 // 2**slowness
            return cls(width, width, 2, int(2**18 * share), 2**11, share)
        width = 256 if jax.default_backend() == "cpu" else 4096
        # Padding a short episode to a whole block is quicker than compiling a second program.
        episode_width = width if int(player.env.time_limit) <= _SHORT_EPISODE else 1
        # The size of the state stands in for the cost of a step.
        leaves = jax.tree.leaves(batch_shapes(player, width))
        size = sum(math.prod(leaf.shape[1:]) for leaf in leaves) + player.env.spec.num_actions
        decisions = min(max(512 // size, 2), 32)
        samples = min(max(2**22 // size, 2**10), 2**15)
        return cls(width, episode_width, decisions, 16 * width * decisions, samples)

    def scaled(self, usual: int, least: int = 8) -> int:
        """The number of states or rollouts to take, where JAX alone would take the `usual` one."""
        return max(int(usual * self.share), least)

    @property
    def rollouts(self) -> int:
        """The most for each action of one decision, unless the user says otherwise."""
        return min(4 * self.scaled(ROLLOUTS, 4), ROLLOUTS)

    def stride(self, steps: int) -> int:
        """At every how many steps of an episode the actions can be ranked by rollouts."""
        return 1 if self.share == 1 else math.ceil(steps / self.scaled(ROLLOUTS))

    def episodes(self, length: float) -> int:
        """How many episodes of this mean length measure a policy's return."""
        return self.width * min(max(int(self.steps / max(length, STEPS)) // self.width, 1), 16)

    def rough_repeats(self, rollouts: int) -> int:
        """How often to repeat this many rollouts, if the aim is only to rank actions or states."""
        return min(max(self.scaled(512) * self.decisions // max(rollouts, 1), 2), 256)


class Behaviour(NamedTuple):
    """How actions are chosen, if not by the agent alone. Fields are one value, or one per env."""

    epsilon: Any = 0.0  # the chance of a random legal action
    soft: Any = False  # whether actions are drawn from the agent's `gvf_policy`
    action: Any = 0  # for the next two fields
    first: Any = False  # whether the next step takes `action`
    always: Any = False  # whether every step takes it, where it is legal
    # Two actions to exchange. For continuous ones two dimensions, or the same twice to reverse it.
    swap: Any = (-1, -1)

    def spread(self, spec: Spec, count: int) -> "Behaviour":
        """The same with every field as an array [count, ...]."""
        dtype, shape = (np.int32, ()) if spec.discrete else (np.float32, (len(spec.action_low),))
        return Behaviour(
            np.full(count, self.epsilon, np.float32),
            np.full(count, self.soft, bool),
            np.full((count, *shape), self.action, dtype),
            np.full(count, self.first, bool),
            np.full(count, self.always, bool),
            np.full((count, 2), self.swap, np.int32),
        )


class Rollouts(NamedTuple):
    """Environments that are played side by side. Every array starts with [envs]."""

    envs: EnvBatch
    seeds: Any  # [envs, 3], uint32; environments with equal seeds meet equal random numbers
    behaviour: Behaviour
    steps_left: Any  # at the start, until a time limit that the environment itself ignores

    @classmethod
    def of(
        cls, spec: Spec, envs: EnvBatch, seeds: Any, behaviour: Behaviour, left: Any = LARGEST_INT
    ) -> "Rollouts":
        """`left` and each of the three `seeds` are one number, or an array [envs]."""
        count = len(envs.observation)
        seeds = np.stack([np.full(count, seed, np.uint32) for seed in seeds], axis=1)
        return cls(envs, seeds, behaviour.spread(spec, count), np.full(count, left, np.int32))


class Steps(NamedTuple):
    """What happened. Every array starts with [steps, envs], and goes on past an episode's end."""

    envs: EnvBatch  # before the action
    action: Any
    proposed: Any  # what the agent would have done
    allowed: Any  # false if a mask forbids that
    signals: Any  # [..., features + 1], the features and then the reward
    discounts: Any  # [..., features + 1], of what follows the step; 0 where the episode ends
    done: Any
    terminated: Any


class Sums(NamedTuple):
    """The sums of one call, up to the end of each episode. Arrays are [envs, columns]."""

    total: Any
    discount: Any  # of whatever follows the call; 0 once the episode has ended
    peak: Any  # the largest magnitude in one step


class Columns(NamedTuple):
    """What is summed over a rollout. Arrays hold these side by side along their last axis."""

    features: Any  # [..., features], discounted
    reward: Any  # [...], discounted
    episode_reward: Any  # [...], the same, but only until the time limit
    undiscounted: Any  # [..., features]

    @classmethod
    def of(cls, array: np.ndarray) -> "Columns":
        count = array.shape[-1] // 2 - 1
        middle = array[..., count], array[..., count + 1]
        return cls(array[..., :count], *middle, array[..., count + 2 :])


class KeyData(flax.struct.PyTreeNode):
    """A random key in an environment's state, in a form that NumPy can hold."""

    data: Any
    impl: Any = flax.struct.field(pytree_node=False)


def start(player: Player, seeds: tuple[int, int, int], count: int) -> EnvBatch:
    """New episodes. The same seeds give the same ones."""
    return jax.device_get(_start(player, np.array(seeds, np.uint32), count))


def batch_shapes(player: Player, count: int) -> EnvBatch:
    """The shapes and types of a batch of this task's states."""
    return _traced_start.eval_shape(player, np.zeros(3, np.uint32), count)


def advance(
    player: Player,
    rollouts: Rollouts,
    time: int,
    discounts: np.ndarray,
    width: int,
    keep: Collection[str] = Steps._fields,
    length: int = STEPS,
) -> tuple[Rollouts, Steps, Sums]:
    """Take a few steps in any number of environments. Every rollout goes through here.

    Args:
        time: the steps that these rollouts have taken so far.
        discounts: [features + 1], of each feature and of the reward.
        width: how many environments the compiled program steps at once.
        keep: the fields of `Steps` that are needed. The others are None.
        length: how many steps to take. Each length compiles a program of its own.
    """

    def play(rows: np.ndarray) -> tuple:
        envs, steps, sums = _advance(player, take(rollouts, rows), time, discounts, length)
        steps = steps._replace(**{name: None for name in Steps._fields if name not in keep})
        return jax.tree.map(np.asarray, ((envs, sums), steps))

    count = len(rollouts.seeds)
    # The last row fills up its block, so that all have one shape.
    blocks = np.minimum(np.arange(math.ceil(count / width) * width), count - 1).reshape(-1, width)
    alone = 1 if time == 0 or len(blocks) == 1 else 0  # the very first call may have to compile
    with concurrent.futures.ThreadPoolExecutor(
        2 if _seconds_in_python(player) else _THREADS
    ) as pool:
        results = [*map(play, blocks[:alone]), *pool.map(play, blocks[alone:])]
    envs, sums = take(joined([result[0] for result in results]), slice(count))
    steps = take(joined([result[1] for result in results], axis=1), np.s_[:, :count])
    # A first action is forgotten once taken, so that rollouts which meet again are equal.
    behaviour = rollouts.behaviour._replace(first=np.zeros(count, bool))
    if not behaviour.always.any():
        behaviour = behaviour._replace(action=np.zeros_like(behaviour.action))
    return rollouts._replace(envs=envs, behaviour=behaviour), steps, sums


def propose(player: Player, keys: jax.Array, envs: EnvBatch) -> tuple[PyTree, jax.Array]:
    """The agent's next memory and its own actions. Only a random policy reads its key."""
    policy = rollout.greedy(player.agent, player.state)
    if not is_random(player.agent):
        return policy.step(keys[0], envs.carry, *envs.seen)
    return jax.vmap(functools.partial(_alone, policy.step))(keys, envs.carry, *envs.seen)


def is_random(agent: Any) -> bool:
    """Whether it has no greedy action, like a function that takes a random key."""
    return getattr(agent, "is_random", False)


def action_range(spec: Spec) -> np.ndarray:
    """The bounds [2, dimensions] of continuous actions. An open range is given a width of 2."""
    low, high = (
        np.where(np.abs(end) < 1e30, end, np.nan) for end in (spec.action_low, spec.action_high)
    )
    low = np.where(np.isnan(low), np.fmin(high - 2, -1), low)
    return np.array([low, np.where(np.isnan(high), np.fmax(low + 2, 1), high)], np.float32)


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def put(tree: PyTree, index: Any, values: PyTree) -> None:
    for array, part in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        array[index] = part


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


def with_keys(tree: PyTree) -> PyTree:
    """The inverse of `without_keys`."""
    return map_keys(lambda key: jax.random.wrap_key_data(key.data, impl=key.impl), tree)


def map_keys(fn: Callable[[KeyData], Any], tree: PyTree) -> PyTree:
    def wanted(node: Any) -> bool:
        return isinstance(node, KeyData)

    return jax.tree.map(lambda node: fn(node) if wanted(node) else node, tree, is_leaf=wanted)


@jax.jit
def masks(env: Env, observations: jax.Array, states: PyTree) -> jax.Array | None:
    """The legal actions [envs, actions] of an environment that gives masks."""
    inner = env.inner_state(with_keys(states))
    return jax.vmap(env.mask_of)(jax.vmap(env.layout.decode)(observations), inner)


@functools.partial(jax.jit, static_argnames="count")
@jax.default_matmul_precision("highest")
def _traced_start(player: Player, seeds: jax.Array, count: int) -> EnvBatch:
    key = jax.random.fold_in(_key(seeds), LARGEST_INT)  # no step has this number
    policy = rollout.greedy(player.agent, player.state)
    return without_keys(rollout.start(player.env, policy, key, count))


_start = repeatable.jit(_traced_start, effort=1, static_argnames="count")


@functools.partial(repeatable.jit, effort=1, static_argnames="length")
@jax.default_matmul_precision("highest")
def _advance(
    player: Player, block: Rollouts, time: jax.Array, discounts: jax.Array, length: int = STEPS
) -> tuple[EnvBatch, Steps, Sums]:
    env, root_keys = player.env, jax.vmap(_key)(block.seeds)

    def step(envs: EnvBatch, offset: jax.Array) -> tuple[EnvBatch, Steps]:
        keys = jax.vmap(jax.random.fold_in, (0, None))(root_keys, time + offset)
        split = jax.vmap(functools.partial(jax.random.split, num=3), out_axes=1)
        behaviour_keys, env_keys, agent_keys = split(keys)
        carry, proposed = propose(player, agent_keys, envs)
        behaviour = block.behaviour._replace(first=block.behaviour.first & (offset == 0))
        legal = env.spec.legal(envs.observation, envs.mask)
        action = _actions(player, behaviour_keys, envs, legal, proposed, behaviour)
        moved, result = jax.vmap(functools.partial(_alone, env.step))(env_keys, envs, action)
        reward, done = result.reward[:, None], result.done
        signals = reward if result.features is None else jnp.hstack([result.features, reward])
        onward = discounts * ~done[:, None]
        if result.feature_discounts is not None:
            onward *= jnp.hstack([result.feature_discounts, jnp.ones_like(reward)])
        allowed = jnp.ones_like(done)
        if legal is not None:
            allowed = legal[jnp.arange(len(legal)), proposed] | ~legal.any(axis=1)
        chosen = without_keys(envs), action, proposed, allowed
        seen = Steps(*chosen, signals, onward, done, result.terminated)
        return moved._replace(carry=carry), seen

    envs, steps = jax.lax.scan(step, with_keys(block.envs), jnp.arange(length))
    in_episode = time + jnp.arange(length)[:, None] < block.steps_left
    return without_keys(envs), steps, _sums(steps, in_episode)


def _alone(fn: Callable, key: jax.Array, *arrays: PyTree) -> PyTree:
    """Call `fn` on a batch of one, as an entry's random numbers depend on its place in a batch."""
    result = fn(key, *jax.tree.map(lambda array: array[None], arrays))
    return jax.tree.map(lambda array: array[0], result)


def _seconds_in_python(player: Player) -> float:
    """What a step spends in a simulator and in a policy that are not written in JAX."""
    simulator = player.env.simulator
    return getattr(player.agent, "seconds", 0) + (simulator.seconds if simulator else 0)


def _limit_can_be_lifted(env: Env) -> bool:
    return not env.traits.finite_horizon and "max_steps_in_episode" in env.settings


def _key(seeds: jax.Array) -> jax.Array:
    key = stream_key(seeds[0], Stream.INSPECT)
    for seed in seeds[1:]:
        key = jax.random.fold_in(key, seed)
    return key


def _actions(
    player: Player,
    keys: jax.Array,
    envs: EnvBatch,
    legal: jax.Array | None,
    proposed: jax.Array,
    behaviour: Behaviour,
) -> jax.Array:
    """The actions that are really played."""
    agent, state, spec = player.agent, player.state, player.env.spec
    if not spec.discrete:
        return jax.vmap(functools.partial(_continuous_action, spec))(keys, proposed, behaviour)
    soft = None
    if hasattr(agent, "gvf_policy"):
        soft = in_32_bits(agent.gvf_policy)(state, envs.observation, legal)
    choose = functools.partial(_discrete_action, spec.num_actions)
    return jax.vmap(choose)(keys, proposed.astype(jnp.int32), behaviour, legal, soft)


def _discrete_action(
    count: int,
    key: jax.Array,
    proposed: jax.Array,
    behaviour: Behaviour,
    legal: jax.Array | None,
    soft: jax.Array | None,
) -> jax.Array:
    # One uniform number picks from any distribution, so similar ones give the same action.
    chance, place = jax.random.uniform(key, (2,))

    def drawn(weights: jax.Array) -> jax.Array:
        cumulative = jnp.cumsum(weights)
        return jnp.argmax(cumulative > place * cumulative[-1]).astype(jnp.int32)

    action = jnp.where(behaviour.always, behaviour.action, _exchanged(proposed, behaviour.swap))
    if legal is None:
        random = jnp.minimum(place * count, count - 1).astype(jnp.int32)
    else:
        random = drawn(legal)
        action = jnp.where(legal[action] | (action == proposed), action, random)
    if soft is not None:
        action = jnp.where(behaviour.soft, drawn(soft), action)
    action = jnp.where(chance < behaviour.epsilon, random, action)
    return jnp.where(behaviour.first, behaviour.action, action)


def _continuous_action(
    spec: Spec, key: jax.Array, proposed: jax.Array, behaviour: Behaviour
) -> jax.Array:
    (low, high), dimensions = action_range(spec), jnp.arange(len(proposed))
    uniform = jax.random.uniform(key, (len(proposed) + 1,), jnp.float32)
    action = proposed[_exchanged(dimensions, behaviour.swap)]
    is_reversed = (dimensions[:, None] == behaviour.swap).all(axis=1)
    action = jnp.where(is_reversed, low + high - action, action)
    action = jnp.where(uniform[0] < behaviour.epsilon, low + uniform[1:] * (high - low), action)
    return jnp.where(behaviour.first | behaviour.always, behaviour.action, spec.clip(action))


def _exchanged(index: jax.Array, swap: jax.Array) -> jax.Array:
    return jnp.where(index == swap[0], swap[1], jnp.where(index == swap[1], swap[0], index))


def _sums(steps: Steps, in_episode: jax.Array) -> Sums:
    def add(sums: Sums, step: tuple[jax.Array, jax.Array]) -> tuple[Sums, None]:
        signals, discounts = step
        signals = jnp.where(sums.discount != 0, signals, 0)
        peak = jnp.maximum(sums.peak, jnp.abs(signals))
        return Sums(sums.total + sums.discount * signals, sums.discount * discounts, peak), None

    # In the order of `Columns`.
    features, reward = steps.signals[..., :-1], steps.signals[..., -1]
    signals = jnp.dstack([steps.signals, jnp.where(in_episode, reward, 0), features])
    undiscounted = jnp.broadcast_to(~steps.done[..., None], features.shape)
    discounts = jnp.dstack([steps.discounts, steps.discounts[..., -1], undiscounted])
    zeros = jnp.zeros_like(signals[0])
    return jax.lax.scan(add, Sums(zeros, zeros + 1, zeros), (signals, discounts))[0]
