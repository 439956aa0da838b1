"""Store every step in a replay buffer, and learn from samples of it."""

import fractions
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from espjax import ops, rollout
from espjax._jax.hoisting import hoisting_scan
from espjax.agents import Agent
from espjax.envs import Env
from espjax.envs.wrapping import is_gymnaxs
from espjax.errors import InputError
from espjax.goals import Goals, ReplayedImitation
from espjax.loops.base import Carry, Loop, Pace, Span, with_leading
from espjax.replay import Buffer, Priorities
from espjax.replay.priorities import importance_weights
from espjax.settings import LARGEST_INT, group, setting
from espjax.types import LaterStep, PyTree, Scalar, Spec, Transition

_BLOCK = 32  # iterations. The host waits once for each block, and a span's end wastes part of one.
_LEAST_ERROR = 1e-5  # so that every transition keeps some chance


class Memory(NamedTuple):
    buffer: Buffer
    priorities: Priorities | None


class OffPolicy(Loop):
    """An iteration is one step of every environment, then the updates that have fallen due."""

    batches = "steps"

    batch_size: int = setting(128, "Transitions in each update.", static=True, low=1)
    buffer_size: int = setting(50_000, "Transitions kept for replay.", static=True, low=1)
    steps_per_update: float = setting(
        4.0, "Environment steps for each update, at any ratio to `num_envs`.", static=True, low=1e-3
    )
    warmup_fraction: Scalar = setting(
        0.02, "The share of `steps` taken before the first update.", low=0, high=1
    )
    warmup_steps: int | None = setting(
        None, "Steps before the first update, in place of `warmup_fraction`.", kind=int, low=0
    )
    lookahead: int = setting(
        1,
        "The n of n-step returns: steps that a DQN target sums before it bootstraps.",
        static=True,
        low=1,
        high=16,
    )
    replay: str = setting(
        "uniform",
        "How transitions are drawn from the replay buffer.",
        choices=("uniform", "prioritized"),
    )
    priority_exponent: Scalar = setting(
        0.6, "α of prioritised replay: a priority is |TD error|^α.", low=0
    )
    priority_correction: Scalar = setting(
        0.4, "First β of prioritised replay's importance weights; it rises to 1.", low=0, high=1
    )
    goals: Goals = group(Goals(imitation=ReplayedImitation()))

    @property
    def iteration_length(self) -> int:
        return 1

    @property
    def warmup(self) -> Scalar:
        """In environment steps."""
        return self.warmup_fraction * self.steps if self.warmup_steps is None else self.warmup_steps

    def updates_before(self, iteration: int | jax.Array) -> jax.Array:
        """How many updates the iterations before this one make."""
        rate = self._updates_per_iteration
        learning = jnp.maximum(iteration - self._first_to_learn, 0)
        cycles, rest = jnp.divmod(learning, rate.denominator)  # apart, to stay within 32 bits
        return cycles * rate.numerator + rest * rate.numerator // rate.denominator

    def planned_updates(self) -> jax.Array:
        return self.updates_before(self.iterations)

    def init_memory(self, env: Env, like: Transition) -> Memory:
        images = len(env.spec.observation_shape) > 1
        # These integers fit in float32 exactly: actions, and the coordinates that gymnax observes.
        small = ("action", *("observation", "next_observation") * is_gymnaxs(env.gymnax))
        buffer = Buffer.empty(like, self.buffer_size, env.truncation_gap if images else None, small)
        prioritized = self.replay == "prioritized"
        priorities = Priorities.empty(len(buffer.rows)) if prioritized else None
        return Memory(buffer, priorities)

    def batch_like(self, spec: Spec, like: Transition) -> Transition:
        batch = with_leading(like, (self.batch_size,))
        later = (LaterStep(batch.terminated, batch),) * (self.lookahead - 1)
        return batch.replace(ahead=later or None)

    def check(self, agent: Agent, env: Env) -> None:
        super().check(agent, env)
        if self.lookahead > 1 and not agent.n_step:
            raise InputError(
                f"loop.lookahead={self.lookahead} is for the DQN family, and "
                f"{type(agent).__name__} learns from single steps; set it to 1."
            )
        if self.batch_size > self.buffer_size:
            raise InputError(
                f"loop.batch_size={self.batch_size} exceeds loop.buffer_size={self.buffer_size}; "
                "lower the first or raise the second."
            )
        updates = (
            self.iterations - int(self.warmup // self.num_envs)
        ) * self._updates_per_iteration
        if updates < 1:
            name = "warmup_fraction" if self.warmup_steps is None else "warmup_steps"
            raise InputError(
                f"loop.steps={self.steps} leaves no update after a warm-up of {self.warmup:.0f} "
                f"steps; raise it, or lower loop.{name} or loop.steps_per_update."
            )
        if updates > LARGEST_INT:
            raise InputError(
                f"loop.steps / loop.steps_per_update is over the limit of {LARGEST_INT:,} updates."
            )

    def pace(self, agents: Sequence[Agent], cpu: bool) -> Pace:
        return Pace() if cpu else Pace(in_blocks=True, length=_BLOCK)

    def block(
        self, agent: Agent, env: Env, key: jax.Array, pace: Pace, carry: Carry, span: Span
    ) -> tuple[Carry, jax.Array]:
        iterate, first = functools.partial(self.iterate, agent, env, key, pace), span[0]
        if not pace.in_blocks:
            return iterate(carry, first), first + 1
        stop = jnp.minimum(span[1], first + pace.length)

        def turn(carry: Carry, iteration: jax.Array) -> tuple[Carry, None]:
            return iterate(carry, jnp.minimum(iteration, stop), iteration < stop), None

        iterations = first + jnp.arange(pace.length, dtype=jnp.int32)
        return hoisting_scan(turn, carry, iterations)[0], stop

    def iterate(
        self,
        agent: Agent,
        env: Env,
        train_key: jax.Array,
        pace: Pace,
        carry: Carry,
        iteration: jax.Array,
        real: jax.Array | bool = True,
    ) -> Carry:
        """One step, and the updates that follow it.

        A turn that is not `real` fills up a block. It writes only the buffer's oldest rows, and the
        next real one overwrites those before anything is sampled.
        """
        step_key, sample_key = jax.random.split(jax.random.fold_in(train_key, iteration))
        policy, act_key = rollout.acting(agent, carry.agent), self.held_key(train_key, iteration)
        envs, step = rollout.step(env, policy, step_key, carry.position, act_key)
        envs, tally = _select(real, (envs, carry.tally.add(step)), (carry.position, carry.tally))
        goals = self.goals.watch(
            carry.goals, iteration, jax.tree.map(lambda x: x[None], step), real
        )
        memory = self._remember(carry.memory, iteration, step)
        carry = carry.replace(position=envs, memory=memory, tally=tally, goals=goals)

        rate = self._updates_per_iteration
        count = real * (self.updates_before(iteration + 1) - self.updates_before(iteration))
        # In a block, a whole number of updates always runs, and those that are not due are thrown
        # away. At any other rate, that would waste more time than the host's wait costs.
        fixed = pace.in_blocks and rate.denominator == 1
        due = count > 0 if fixed else True
        # The indices are drawn outside the loop, or XLA would draw them again for every column.
        # They have two rows or more, or XLA would gather the batch even when no update is due.
        shape = max(2, math.ceil(rate)), self.batch_size
        uniform = memory.buffer.uniform(sample_key, iteration + 1, shape)

        def update(number: jax.Array, old: Carry) -> Carry:
            key = jax.random.fold_in(sample_key, number)
            if memory.priorities is None:
                batch = memory.buffer.get(uniform[number], iteration + 1, self.lookahead)
                new = self.learn(agent, key, old, batch)[0]
            else:
                new = self._learn_by_priority(agent, key, old, iteration, due)
            state, totals = _select(due, (new.agent, new.totals), (old.agent, old.totals))
            return new.replace(agent=state, totals=totals)

        return jax.lax.fori_loop(0, int(rate) if fixed else count, update, carry)

    def _remember(self, memory: Memory, iteration: jax.Array, step: Transition) -> Memory:
        buffer, priorities = memory
        if priorities is not None:
            indices = buffer.first_index(iteration) + jnp.arange(self.num_envs)
            priorities = priorities.set(indices, jnp.full(self.num_envs, priorities.highest))
        return Memory(buffer.add(iteration, step), priorities)

    def _learn_by_priority(
        self, agent: Agent, key: jax.Array, old: Carry, iteration: jax.Array, due: jax.Array | bool
    ) -> Carry:
        """One update on a prioritised sample, whose priorities it then renews."""
        buffer, priorities = old.memory
        indices, chosen = priorities.sample(key, self.batch_size)
        correction = ops.linear_schedule(self.priority_correction, 1.0, iteration / self.iterations)
        batch = buffer.get(indices, iteration + 1, self.lookahead)
        batch = batch.replace(weight=importance_weights(chosen, correction))
        new, info = self.learn(agent, key, old, batch)
        if (errors := info.get("td_error")) is None:
            errors = agent.td_errors(old.agent, self.goals.batch(old.goals, key, batch))
        fresh = (jnp.abs(errors[: self.batch_size]) + _LEAST_ERROR) ** self.priority_exponent
        priorities = priorities.set(indices, _select(due, fresh, chosen))
        return new.replace(memory=Memory(buffer, priorities))

    @property
    def _first_to_learn(self) -> jax.Array:
        """The iteration that ends the warm-up."""
        return jnp.int32(self.warmup // self.num_envs)

    @property
    def _updates_per_iteration(self) -> fractions.Fraction:
        return self.num_envs / fractions.Fraction(self.steps_per_update).limit_denominator(1000)


def _select(keep: jax.Array | bool, new: PyTree, old: PyTree) -> PyTree:
    if keep is True:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jax.lax.select(keep, a, b), new, old)
