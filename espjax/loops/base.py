"""What every loop has in common: a budget, a carry, and evaluation."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp

from espjax import rollout
from espjax._jax.bit_width import in_32_bits, narrowed
from espjax._jax.keys import Stream, as_threefry, stream_key
from espjax.agents import Agent
from espjax.envs import Env, EnvBatch
from espjax.envs.adapter.time_limits import BRIEF_EPISODE
from espjax.errors import InputError
from espjax.goals import Goals, GoalState, SelfPlay
from espjax.ops.precise import Sum
from espjax.settings import LARGEST_INT, Holder, group, setting
from espjax.types import Info, PyTree, Spec, Transition

Span = tuple[jax.Array, jax.Array]  # the first iteration, and the one after the last
_LOOPS = {
    "steps": "OffPolicy",
    "branches": "Branching",
    "rollouts": "OnPolicy",
    "episodes": "Episodic",
}


class Carry(flax.struct.PyTreeNode):
    """Everything that a run needs in order to go on, apart from its iteration number."""

    agent: Any  # the agent's state
    position: EnvBatch  # where its environments stand
    memory: PyTree  # the loop's own, such as a replay buffer
    tally: rollout.EpisodeStats  # of the training episodes
    totals: dict[str, Sum]  # of what updates reported since the last evaluation, and their `count`
    goals: GoalState  # a learned reward or a league, if any


class Pace(NamedTuple):
    """How iterations are laid out for a device. It changes no random number.

    A CPU takes one at a time, and skips the work that is not due. On an accelerator the host would
    wait at each such choice, so there a block of iterations is one loop of a fixed length.
    """

    in_blocks: bool = False  # as an accelerator takes them
    length: int = 1  # iterations in a block


class Loop(Holder):
    """Runs that train together share one loop and one iteration counter; neither is vmapped."""

    batches: ClassVar[str]  # what it gives to `agent.update`; see `Agent.batches`

    steps: int = setting(100_000, "Environment steps per seed. Never exceeded.", low=1)
    num_envs: int = setting(4, "Environments that step together.", static=True, low=1)
    evaluations: int = setting(
        20,
        "Evenly spaced evaluations, the last at the end. With more than one, the curves also "
        "have step 0 and a few early points.",
        low=1,
    )
    eval_episodes: int = setting(16, "Greedy episodes in each evaluation.", static=True, low=1)
    eval_steps: int | None = setting(
        None,
        "An evaluation cuts episodes short after this many steps. If none, it allows 10,000, or "
        "the environment's time limit where that is longer but at most 100,000.",
        kind=int,
        low=1,
    )
    exploration_hold: int = setting(
        1,
        "In the first fifth of training, exploration's noise lasts for up to this many steps.",
        static=True,
        low=1,
    )
    snapshots: int = setting(0, "Earlier policies to keep beside the last, evenly spaced.", low=0)
    goals: Goals = group(Goals())

    @property
    def iteration_length(self) -> int:
        """Steps of each environment in an iteration."""
        raise NotImplementedError

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.iteration_length

    @property
    def iterations(self) -> int:
        return self.steps // self.iteration_steps

    def planned_updates(self) -> int | jax.Array:
        return self.iterations

    def init_memory(self, env: Env, like: Transition) -> PyTree:
        """The loop's own state, given the shapes of one step of all environments."""
        return None

    def batch_like(self, spec: Spec, like: Transition) -> Transition:
        """The shapes of what `agent.update` will be given."""
        raise NotImplementedError

    def pace(self, agents: Sequence[Agent], cpu: bool) -> Pace:
        """What suits these agents, which train together, on a CPU or on an accelerator."""
        return Pace(in_blocks=not cpu)

    def block(
        self, agent: Agent, env: Env, key: jax.Array, pace: Pace, carry: Carry, span: Span
    ) -> tuple[Carry, jax.Array]:
        """Run at least the first iteration of a span. Gives the next one too."""
        raise NotImplementedError

    def check(self, agent: Agent, env: Env) -> None:
        """Raise `InputError` unless the settings suit each other."""
        if self.batches not in agent.batches:
            raise InputError(
                f"{type(agent).__name__} learns from {' or '.join(agent.batches)}, but "
                f"{type(self).__name__} gives {self.batches}; use loops.{_LOOPS[agent.batches[0]]}."
            )
        if self.steps < self.iteration_steps:
            raise InputError(
                f"loop.steps={self.steps} is less than one iteration of {self.iteration_steps} "
                "steps; raise it, or lower loop.num_envs."
            )
        self.goals.check(agent, env, self.iterations)

    def held_key(self, train_key: jax.Array, time: jax.Array) -> jax.Array | None:
        """The key with which to act at a step, or None if every step has its own.

        The same key gives the same noise, so a random action is repeated, which reaches goals that
        dithering never does (Dabney et al., 2021). Each stretch of `exploration_hold` steps draws
        how long its keys last. That shrinks to one step between 10% and 20% of the training.
        """
        if self.exploration_hold == 1:
            return None
        key, since = jax.random.fold_in(train_key, LARGEST_INT), time % self.exploration_hold
        start_key = jax.random.fold_in(key, time - since)
        progress = (time - since) / (self.iterations * self.iteration_length)
        strength = jnp.clip(2 - 10 * progress, 0, 1)
        hold = jnp.round(self.exploration_hold ** (strength * jax.random.uniform(start_key)))
        return jax.random.fold_in(start_key, since // jnp.int32(hold))

    def held_keys(self, train_key: jax.Array, iteration: jax.Array) -> jax.Array | None:
        """`held_key` for each step of an iteration."""
        steps = jnp.arange(self.iteration_length, dtype=jnp.int32)
        return jax.vmap(self.held_key, (None, 0))(train_key, iteration * len(steps) + steps)

    def with_self_play(self) -> Self:
        """This loop, training against a pool of the agent's earlier selves."""
        if self.goals.self_play:
            raise InputError("This experiment plays against itself already.")
        return self.replace(goals=self.goals.replace(self_play=SelfPlay()))

    def init(self, agent: Agent, env: Env, seed: jax.Array) -> Carry:
        keys = jax.random.split(stream_key(seed, Stream.INIT), 3)
        state = self._first_state(agent, env.spec, keys[0], seed)
        policy = rollout.acting(agent, state)
        envs = rollout.start(env, policy, keys[1], self.num_envs)
        like = jax.eval_shape(lambda: rollout.step(env, policy, keys[2], envs)[1])
        return self._first_carry(agent, env, keys[2], state, like).replace(position=envs)

    @in_32_bits
    def _first_state(self, agent: Agent, spec: Spec, key: jax.Array, seed: jax.Array) -> Any:
        state = init_agent(agent, as_threefry(key), spec)
        return agent.plan(self.goals.start.state(agent, state, seed), self.planned_updates())

    @in_32_bits
    def _first_carry(
        self, agent: Agent, env: Env, key: jax.Array, state: Any, like: Transition
    ) -> Carry:
        """All but its environments."""
        info = update_agent.eval_shape(agent, state, self.batch_like(env.spec, like))[1]
        totals = {name: Sum.of(jnp.zeros(())) for name in _counted(info)}
        state, goals = self.goals.init(agent, env, key, state, like, self.iteration_length)
        tally = rollout.EpisodeStats.empty(self.num_envs)
        return Carry(state, None, self.init_memory(env, like), tally, totals, goals)  # type: ignore[arg-type]

    def advance(
        self,
        agent: Agent,
        env: Env,
        seed: jax.Array,
        carry: Carry,
        start: jax.Array,
        stop: jax.Array,
        pace: Pace | None = None,
    ) -> Carry:
        """Run the iterations from `start` up to `stop`, by default at the platform's pace."""
        if pace is None:
            at = functools.partial(self.advance, agent, env, seed, carry, start, stop)
            return jax.lax.platform_dependent(
                cpu=lambda: at(Pace()), default=lambda: at(self.pace([agent], cpu=False))
            )
        self, agent = narrowed((self, agent))
        key = stream_key(seed, Stream.TRAIN)

        def run(env: Env, carry: Carry, start: jax.Array, stop: jax.Array) -> Carry:
            def block(at: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
                return self.block(agent, env, key, pace, at[0], (at[1], stop))

            return jax.lax.while_loop(lambda at: at[1] < stop, block, (carry, jnp.int32(start)))[0]

        # Again, as the steps of a finished run may have been raised.
        carry = carry.replace(agent=agent.plan(carry.agent, self.planned_updates()))
        sizes = self.iterations, self.iteration_length
        return self.goals.train(run, env, key, carry, start, stop, *sizes)

    def learn(
        self, agent: Agent, key: jax.Array, carry: Carry, batch: Transition
    ) -> tuple[Carry, Info]:
        """Update the agent, and add what it reports to the totals."""
        state, totals, info = self._learned(agent, key, carry.replace(position=None), batch)
        return carry.replace(agent=state, totals=totals), info

    @in_32_bits
    def _learned(self, agent: Agent, key: jax.Array, carry: Carry, batch: Transition) -> tuple:
        state, info = update_agent(agent, carry.agent, self.goals.batch(carry.goals, key, batch))
        totals = {name: carry.totals[name].plus(value) for name, value in _counted(info).items()}
        return state, totals, info

    def may_cut(self, env: Env) -> bool:
        """Whether an evaluation's episodes may outlast it. If not, the curves lack `eval_cut`."""
        brief = env.form.limited and env.time_limit <= BRIEF_EPISODE
        return self.eval_steps is not None or not brief

    def evaluate(
        self, agent: Agent, env: Env, seed: jax.Array, carry: Carry, iteration: jax.Array
    ) -> tuple[Carry, Info]:
        """Play greedy episodes, and report on the training since the last evaluation."""
        key = jax.random.fold_in(stream_key(seed, Stream.EVALUATE), iteration)
        policy, broken = rollout.greedy(agent, carry.agent), agent.diverged(carry.agent)

        def play(env: Env) -> rollout.Evaluation:
            sizes = self.eval_episodes, self.eval_steps
            return rollout.assess(env.replace(unshaped=True), policy, key, *sizes, carry.position)

        def means(played: rollout.Evaluation) -> jax.Array:
            sound = ~broken & jnp.isfinite(played.scores).all()
            return jnp.where(sound, played.scores.mean(axis=0), jnp.nan)

        played, (tally, training) = play(env), carry.tally.report()
        scores = means(played)
        early = iteration < jnp.maximum(1, self.iterations // self.evaluations)
        goals, more = self.goals.evaluate(
            carry.goals, agent, env, carry.agent, lambda env: means(play(env))[0], early
        )
        sums = {name: total.value for name, total in carry.totals.items()}
        report = {
            "eval_return": scores[0],
            "eval_length": scores[1],
            "train_return": training[0],
            "episode_length": training[1],
            **{name: total / sums["count"] for name, total in sums.items() if name != "count"},
            **more,
            **played.info,
            "eval_cut": played.cut.mean(dtype=jnp.float32),
            "diverged": jnp.isnan(scores[0]),
        }
        totals = jax.tree.map(jnp.zeros_like, carry.totals)
        return carry.replace(tally=tally, totals=totals, goals=goals), report


# These two are jitted so that the loop, the shapes of its state and the probe share one trace.
@functools.partial(jax.jit, static_argnums=2)
@in_32_bits
def init_agent(agent: Agent, key: jax.Array, spec: Spec) -> Any:
    return agent.init(key, spec)


@jax.jit
def update_agent(agent: Agent, state: Any, batch: Transition) -> tuple[Any, Info]:
    return agent.update(state, batch)


def _counted(info: Info) -> dict[str, Any]:
    return {"count": 1.0, **{name: value for name, value in info.items() if value.ndim == 0}}


def with_leading(like: Transition, shape: tuple[int, ...]) -> Transition:
    """The shapes of a step of all environments, with other leading axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape + x.shape[1:], x.dtype), like)
