"""Play several actions out from the same state, with the same random numbers.

This is vine sampling (Schulman et al., 2015). Luck is shared between the branches of a state, so it
mostly cancels from the differences between them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from espjax import ops, rollout
from espjax._jax.bit_width import in_32_bits, narrowed
from espjax._jax.hoisting import hoisting_scan
from espjax.agents import Agent
from espjax.agents.neural import flatten
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.loops.base import Carry, Loop, Pace, Span, with_leading
from espjax.replay import Buffer
from espjax.settings import setting
from espjax.types import Branches, Spec, Transition


class Branching(Loop):
    """An iteration is a rollout, branches from a few of its states, and updates on replayed ones.

    A branch takes its own first action, and then follows the agent's `gvf_policy`, or its greedy
    policy if it has none. Every step of a branch counts in `steps`.
    """

    batches = "branches"

    rollout_length: int = setting(
        16, "Steps of each environment's own episode in an iteration.", static=True, low=1
    )
    branches: int = setting(
        60, "Branches in an iteration, which its states share.", static=True, low=2
    )
    branch_length: int = setting(16, "Steps in a branch.", static=True, low=1)
    branch_actions: int = setting(
        6,
        "The most actions to play out in one state: the greedy one, and others at random.",
        static=True,
        low=2,
    )
    paired: bool = setting(
        True, "The branches of a state meet the same random numbers; turn it off for an ablation."
    )
    updates: int = setting(4, "Updates in an iteration.", static=True, low=1)
    batch_size: int = setting(64, "States in each update, with their branches.", static=True, low=1)
    buffer_size: int = setting(30_000, "States kept for replay.", static=True, low=1)

    @property
    def iteration_length(self) -> int:
        return self.rollout_length

    @property
    def iteration_steps(self) -> int:
        return super().iteration_steps + self.branches * self.branch_length

    def planned_updates(self) -> int:
        return self.iterations * self.updates

    def init_memory(self, env: Env, like: Transition) -> Buffer:
        states = with_leading(self.batch_like(env.spec, like), (self._states(env.spec),))
        return Buffer.empty(states, self.buffer_size, small=("action",))

    def batch_like(self, spec: Spec, like: Transition) -> Transition:
        each = with_leading(like, (self.batch_size, self._actions(spec)))
        ends = each.reward, each.next_observation, each.next_mask
        branches = Branches(each.action, each.terminated, each.reward, *ends, *[each.features] * 2)
        return with_leading(like, (self.batch_size,)).replace(branches=branches)

    def check(self, agent: Agent, env: Env) -> None:
        super().check(agent, env)
        env.require_replay("Branching")
        if not env.spec.discrete:
            raise InputError("Branches compare discrete actions, but these are continuous.")
        if not self._states(env.spec):
            raise InputError(
                f"loop.branches={self.branches} is too few for the {self._actions(env.spec)} "
                "actions of one state; raise it, or lower loop.branch_actions."
            )
        if self.goals.feedback.preferences or self.goals.feedback.answers:
            raise InputError(
                "A branch sums the task's own rewards, so it cannot learn from preferences; use "
                "another algorithm."
            )

    def block(
        self, agent: Agent, env: Env, key: jax.Array, pace: Pace, carry: Carry, span: Span
    ) -> tuple[Carry, jax.Array]:
        iteration, policy = span[0], rollout.acting(agent, carry.agent)
        act_keys = self.held_keys(key, iteration)
        keys = jax.random.split(jax.random.fold_in(key, iteration), 4)
        play_key, choice_key, branch_key, sample_key = keys

        def play(envs: EnvBatch, keys: tuple) -> tuple[EnvBatch, tuple]:
            moved, step = rollout.step(env, policy, keys[0], envs, keys[1])
            return moved, (envs, step)

        step_keys = jax.random.split(play_key, self.rollout_length), act_keys
        envs, visited = _scan(pace)(play, carry.position, step_keys)
        carry = carry.replace(position=envs, tally=carry.tally.add(visited[1]))

        size = self.rollout_length * self.num_envs
        chosen = jax.random.randint(choice_key, (self._states(env.spec),), 0, size, jnp.int32)
        starts, steps = jax.tree.map(lambda array: array[chosen], flatten(visited))
        branches = self._branches(agent, env, carry.agent, pace, branch_key, starts)
        buffer = carry.memory.add(iteration, steps.replace(branches=branches))
        indices = buffer.uniform(sample_key, iteration + 1, (self.updates, self.batch_size))

        def update(number: jax.Array, carry: Carry) -> Carry:
            batch = buffer.get(indices[number], iteration + 1)
            return self.learn(agent, jax.random.fold_in(sample_key, number), carry, batch)[0]

        carry = jax.lax.fori_loop(0, self.updates, update, carry.replace(memory=None))
        return carry.replace(memory=buffer), iteration + 1

    def _branches(
        self, agent: Agent, env: Env, state: Any, pace: Pace, key: jax.Array, starts: EnvBatch
    ) -> Branches:
        """Play out some actions in each of these states: [states, branches, ...]."""
        choice_key, play_key = jax.random.split(key)
        actions, legal = self._first_actions(agent, env, state, choice_key, starts)
        (states, count), spec = actions.shape, env.spec
        envs = jax.tree.map(lambda array: jnp.repeat(array, count, axis=0), starts)

        def shared(key: jax.Array) -> jax.Array:
            """A key for each branch, which is the same within a state."""
            if self.paired:
                return jnp.repeat(jax.random.split(key, states), count, axis=0)
            return jax.random.split(key, states * count)

        def advance(carry: tuple, now: tuple) -> tuple[tuple, None]:
            (envs, running, sums), (is_first, key) = carry, now
            act_key, env_key = jax.random.split(key)
            later = _later_actions(agent, state, shared(act_key), envs)
            action = jnp.where(is_first, sums.action, later)
            envs, step = env.step_each(shared(env_key), envs, action)
            sums = jax.tree.map(
                functools.partial(jax.vmap(jnp.where), running),
                _extended(agent, spec, sums, step),
                sums,
            )
            return (envs, running & ~step.done, sums), None

        ones, shape = jnp.ones(states * count, "f"), (states * count, len(spec.features))
        sums = Branches(
            action=actions.ravel(),
            legal=legal.ravel(),
            reward=0 * ones,
            discount=ones,
            observation=envs.observation,
            mask=envs.mask,
            features=jnp.zeros(shape, "f") if spec.features else None,
            feature_discounts=jnp.ones(shape, "f") if spec.features else None,
        )
        times = jnp.arange(self.branch_length) == 0, jax.random.split(play_key, self.branch_length)
        sums = _scan(pace)(advance, (envs, ones > 0, sums), times)[0][2]
        return jax.tree.map(lambda array: array.reshape(states, count, *array.shape[1:]), sums)

    @in_32_bits
    def _first_actions(
        self, agent: Agent, env: Env, state: Any, key: jax.Array, envs: EnvBatch
    ) -> tuple[jax.Array, jax.Array]:
        """The greedy action and other ones [states, branches], and whether each is legal."""
        spec, greedy = env.spec, agent.greedy(state, *envs.seen)[:, None]
        ranks = jax.random.uniform(key, (len(greedy), spec.num_actions))
        if (mask := spec.legal(envs.observation, envs.mask)) is not None:
            ranks = jnp.where(mask, ranks, -1)
        ranks = jnp.where(jnp.arange(spec.num_actions) == greedy, 1, ranks)
        ranks, actions = jax.lax.top_k(ranks, self._actions(env.spec))
        return jnp.where(ranks >= 0, actions, greedy), ranks >= 0

    def _actions(self, spec: Spec) -> int:
        return min(self.branch_actions, spec.num_actions)

    def _states(self, spec: Spec) -> int:
        return self.branches // self._actions(spec)


def _scan(pace: Pace) -> Any:
    """An accelerator draws the random numbers of all steps at once."""
    return hoisting_scan if pace.in_blocks else jax.lax.scan


@in_32_bits
def _later_actions(agent: Any, state: Any, keys: jax.Array, envs: EnvBatch) -> jax.Array:
    """What the branches do after their first step."""
    if not hasattr(agent, "gvf_policy"):
        return agent.greedy(state, *envs.seen)
    return jax.vmap(ops.draw)(keys, agent.gvf_policy(state, envs.observation, envs.mask))


@in_32_bits
def _extended(agent: Any, spec: Spec, sums: Branches, step: Transition) -> Branches:
    """The branches after one more step. After a time limit, values still bootstrap."""
    step, goes_on = narrowed(step), ~step.terminated
    sums = sums._replace(
        reward=sums.reward + sums.discount * step.reward,
        discount=sums.discount * agent.discount * goes_on,
        observation=step.next_observation,
        mask=step.next_mask,
    )
    if sums.features is None or sums.feature_discounts is None:
        return sums
    discounts = spec.gvf_discounts(getattr(agent, "gvf_discount", agent.discount), step)
    return sums._replace(
        features=sums.features + sums.feature_discounts * step.features,
        feature_discounts=sums.feature_discounts * discounts * goes_on[:, None],
    )
