"""Running a policy in a batch of environments, for training, evaluation and audits.

Args:
    env: where to play.
    policy: a `Policy`, or a function from a key and observations [envs, ...] to actions. Only a
        `Policy` is given masks that come from the state.
    key: for all random numbers.
    envs: where the environments stand, from `start` or an earlier step.
    agent: any agent.
    state: the agent's.
    episodes: how many to play, side by side.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from espjax._jax.bit_width import in_32_bits, narrowed
from espjax._jax.hoisting import hoisting_scan
from espjax._jax.keys import as_threefry, key_for
from espjax.envs import Env, EnvBatch
from espjax.envs.adapter.hosting import without_restarts
from espjax.envs.adapter.time_limits import BRIEF_EPISODE
from espjax.ops.precise import Sum
from espjax.settings import LARGEST_INT
from espjax.types import Info, PyTree, Scalar, Transition

_LONGEST_LIMIT = 100_000
_STEPS_BETWEEN_CHECKS = 8  # for the end of all episodes; on a GPU the host waits for each check


class Policy(NamedTuple):
    """A way to choose actions that may remember the episode so far."""

    step: Callable[..., tuple[PyTree, jax.Array]]  # key, carry, *EnvBatch.seen -> carry, actions
    initial_carry: PyTree = None  # of one environment, at the start of an episode


AnyPolicy = Policy | Callable[[jax.Array, jax.Array], jax.Array]  # or key, observations -> actions


def acting(agent: Any, state: PyTree) -> Policy:
    """The agent as it acts while learning, exploration included."""
    return Policy(
        lambda key, *seen: _choose(agent, state, as_threefry(key), *seen),
        narrowed(agent.initial_carry(state)),
    )


def greedy(agent: Any, state: PyTree) -> Policy:
    """The agent without exploration. A policy that is random by nature keeps its keys."""
    if getattr(agent, "is_random", False):
        return acting(agent, state)
    return acting(agent, state)._replace(step=lambda _, *seen: _choose(agent, state, None, *seen))


def overruled(
    policy: AnyPolicy, choose: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
) -> Policy:
    """`policy` watches and proposes, but `choose(key, observations, proposed)` acts."""
    propose, initial_carry = _as_policy(policy)

    def choice(key: jax.Array, carry: PyTree, observations: jax.Array, *mask: Any) -> tuple:
        carry, proposed = propose(jax.random.fold_in(key, 2**31 - 1), carry, observations, *mask)
        return carry, choose(key_for(choose, key), observations, proposed)

    return Policy(choice, initial_carry)


def start(
    env: Env, policy: AnyPolicy, key: jax.Array, count: int, after: EnvBatch | None = None
) -> EnvBatch:
    """New episodes, each with the policy's first carry.

    Args:
        count: how many.
        after: earlier environments, whose wrappers' running statistics go on in these episodes.
    """
    initial = _as_policy(policy).initial_carry
    carry = jax.tree.map(lambda x: jnp.full((count, *jnp.shape(x)), x, jnp.result_type(x)), initial)
    envs = env.reset(key, count) if after is None else env.restart(key, after, count)
    return envs._replace(carry=carry)


def step(
    env: Env, policy: AnyPolicy, key: jax.Array, envs: EnvBatch, act_key: jax.Array | None = None
) -> tuple[EnvBatch, Transition]:
    """One step of every environment. Where an episode ends, the carry starts afresh too.

    Args:
        act_key: the policy's own key, in place of one from `key`.
    """
    choose, initial = _as_policy(policy)
    own_key, env_key = jax.random.split(key)
    carry, actions = narrowed(
        choose(own_key if act_key is None else act_key, envs.carry, *envs.seen)
    )
    moved, transition = env.step(env_key, envs, actions)
    restart = functools.partial(jax.vmap(jnp.where, (0, None, 0)), transition.done)
    carry = jax.tree.map(restart, initial, carry)
    return moved._replace(carry=carry), transition.replace(carry=envs.carry)


def unroll(
    env: Env,
    policy: AnyPolicy,
    key: jax.Array,
    envs: EnvBatch,
    length: int,
    hoist: bool = False,
    act_keys: jax.Array | None = None,
) -> tuple[EnvBatch, Transition]:
    """Many steps, across resets.

    Args:
        length: how many.
        hoist: draw the random numbers and resets of all steps at once, as suits a GPU.
        act_keys: [length], the policy's own keys.

    Returns:
        Where the environments then stand, and the transitions [length, envs].
    """

    def one(envs: EnvBatch, keys: tuple) -> tuple[EnvBatch, Transition]:
        return step(env, policy, keys[0], envs, keys[1])

    scan: Callable = functools.partial(hoisting_scan, unroll=True) if hoist else jax.lax.scan
    return scan(one, envs, (jax.random.split(key, length), act_keys))


def accumulate(
    env: Env,
    policy: AnyPolicy,
    key: jax.Array,
    envs: EnvBatch,
    signal: Callable[[Transition], tuple[jax.Array, Scalar]],
    horizon: int | jax.Array = LARGEST_INT,
) -> jax.Array:
    """Discounted sums to the end of each environment's episode, or for `horizon` steps.

    `signal` gives a step's values [envs, size] and the discount of what follows them.
    """

    def one(_: jax.Array, carry: tuple) -> tuple:
        time, envs, running, weight, total = carry
        envs, transition = step(env, policy, jax.random.fold_in(key, time), envs)
        values, discount = narrowed(signal(transition))
        total += jnp.where(running[:, None] & (time < horizon), weight * values, 0)
        return time + 1, envs, running & ~transition.done, weight * discount, total

    def unfinished(carry: tuple) -> jax.Array:
        time, _, running, *_ = carry
        return (time < horizon) & running.any()

    shape = jax.eval_shape(lambda: signal(step(env, policy, key, envs)[1])[0]).shape
    envs = without_restarts(envs)
    first = 0, envs, jnp.ones(shape[0], bool), jnp.ones(shape, "f"), jnp.zeros(shape, "f")
    several = functools.partial(jax.lax.fori_loop, 0, _STEPS_BETWEEN_CHECKS, one)
    return jax.lax.while_loop(unfinished, several, first)[-1]


class Evaluation(NamedTuple):
    """What came of some episodes."""

    scores: jax.Array  # [episodes, 2], the undiscounted return and the length
    cut: jax.Array  # [episodes], true where it had not ended when play stopped
    # Two means of each scalar in the environment's `info`. `info_NAME` is over the last steps of
    # the episodes that ended, and `info_NAME_per_step` is over all steps.
    info: Info


def assess(
    env: Env,
    policy: AnyPolicy,
    key: jax.Array,
    episodes: int,
    most_steps: int | jax.Array | None = None,
    after: EnvBatch | None = None,
) -> Evaluation:
    """Play new episodes side by side, each to its end or until it is cut short.

    Args:
        most_steps: after which an episode is cut short. By default 10,000, or the environment's
            time limit if that is longer but at most 100,000. A limit beyond that stands for none.
        after: as for `start`.

    Returns:
        Their scores, and what the environment reported.
    """
    names: list[str] = []

    def signal(transition: Transition) -> tuple[jax.Array, float]:
        info, done = transition.info or {}, transition.done[:, None]
        names[:] = info
        scalars = [value[:, None] for value in info.values()]
        at_end = [jnp.where(done, value, 0) for value in scalars]
        return jnp.hstack([_scores(transition), done, *at_end, *scalars]), 1.0

    if most_steps is None:
        meant = (env.time_limit > BRIEF_EPISODE) & (env.time_limit <= _LONGEST_LIMIT)
        most_steps = jnp.where(meant, env.time_limit, BRIEF_EPISODE)
    reset_key, play_key = jax.random.split(key)
    envs = start(env, policy, reset_key, episodes, after)
    sums = accumulate(env.replace(reporting=True), policy, play_key, envs, signal, most_steps)
    _, steps, ended, *totals = sums.sum(axis=0)
    info: Info = {}
    for name, last, every in zip(names, totals, totals[len(names) :], strict=False):
        info |= {f"info_{name}": last / ended, f"info_{name}_per_step": every / steps}
    return Evaluation(sums[:, :2], sums[:, 2] == 0, info)


def evaluate(env: Env, policy: AnyPolicy, key: jax.Array, episodes: int) -> jax.Array:
    """The undiscounted return and the length of new episodes, from `assess`: [episodes, 2]."""
    return assess(env, policy, key, episodes).scores


class EpisodeStats(flax.struct.PyTreeNode):
    """Returns and lengths of the episodes played while training."""

    running: jax.Array  # [envs, 2], return and length so far
    finished: Sum  # [envs, 3], summed return, summed length, and their count

    @classmethod
    def empty(cls, count: int) -> "EpisodeStats":
        return cls(jnp.zeros((count, 2)), Sum.of(jnp.zeros((count, 3))))

    def add(self, steps: Transition) -> "EpisodeStats":
        """Count one step [envs], or consecutive ones [time, envs]."""
        done = jnp.atleast_2d(steps.done)
        scores = _scores(steps).reshape(*done.shape, 2).at[0].add(self.running)
        time = jnp.arange(len(done))[:, None]
        ended = (time <= jnp.where(done, time, -1).max(axis=0))[..., None]
        finished = jnp.concatenate([jnp.where(ended, scores, 0), done[..., None]], axis=-1)
        running = jnp.where(ended, 0, scores).sum(axis=0)
        return EpisodeStats(running, self.finished.plus(finished.sum(axis=0)))

    def report(self) -> tuple["EpisodeStats", jax.Array]:
        """The mean return and length since the last report, NaN if no episode ended."""
        totals = self.finished.value.sum(axis=0)
        return self.replace(finished=self.finished.where(jnp.array(False))), totals[:2] / totals[2]


@in_32_bits
def _choose(agent: Any, state: PyTree, key: jax.Array | None, *seen: PyTree) -> tuple:
    return agent.step(state, key, *seen)


def _as_policy(policy: AnyPolicy) -> Policy:
    if isinstance(policy, Policy):
        return policy
    return Policy(lambda key, _, seen, *__: (None, policy(key_for(policy, key), seen)))


def _scores(transition: Transition) -> jax.Array:
    return jnp.stack([transition.reward, jnp.ones_like(transition.reward)], axis=-1)
