"""PPO with a memory: the hidden layers feed a GRU, whose state the actor and the critic read."""

import functools
from typing import Any, ClassVar, NoReturn

import chex
import flax.struct
import jax
import jax.numpy as jnp

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.neural import flatten
from espjax.agents.policy_based import PolicyState
from espjax.agents.ppo import PPO, Samples
from espjax.errors import InputError
from espjax.networks import GRU, Network, apply, torso
from espjax.settings import setting
from espjax.types import Info, PyTree, Spec, Transition


class Sequences(flax.struct.PyTreeNode):
    """Each environment's whole rollout. Every field starts with [environments]."""

    observation: jax.Array  # [environments, time, ...]
    done: jax.Array  # [environments, time]
    memory: jax.Array  # [environments, size], before the first step
    samples: Samples  # [environments, time], with no observation


class RecurrentPPO(PPO):
    """PPO with a GRU after the hidden layers, which the actor and the critic share.

    A minibatch holds whole rollouts, so `minibatches` must divide `loop.num_envs`. Gradients flow
    back to the start of the episode or of the rollout, whichever is nearer.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("rollouts",)

    memory_size: int = setting(64, "The size of the GRU's memory.", static=True, low=1)
    head_hidden: tuple[int, ...] = setting(
        (64,), "Hidden layers of the actor and of the critic, after the GRU.", low=1
    )

    def init_networks(self, spec: Spec, actor_key: jax.Array, critic_key: jax.Array) -> PyTree:
        keys = jax.random.split(actor_key, 3)
        observation, memory = (
            jnp.zeros((1, *spec.observation_shape)),
            jnp.zeros((1, self.memory_size)),
        )
        params = {"gru": GRU(self.memory_size).init(keys[0])}
        params = torso.added(params, "encoder", self.encoder(spec), keys[1], observation)
        actor, critic = self.networks(spec)
        params = torso.added(params, "actor", actor, keys[2], memory)
        return torso.added(params, "critic", critic, critic_key, memory)

    def encoder(self, spec: Spec) -> Network:
        """From observations to the GRU's weighted inputs."""
        return self.build(spec, 3 * self.memory_size, output_gain=1.0)

    def networks(self, spec: Spec) -> tuple[Network, Network]:
        heads: dict[str, Any] = {"hidden": self.head_hidden, "torso": None}
        actor, critic = super().networks(spec)
        return actor.clone(**heads), critic.clone(**heads)

    def initial_carry(self, state: PolicyState) -> jax.Array:
        return jnp.zeros(self.memory_size)

    def step(
        self,
        state: PolicyState,
        key: jax.Array | None,
        carry: jax.Array,
        observation: jax.Array,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        memory = self.remember(state, carry, observation)
        mask = state.spec.legal(observation, mask)
        policy = self.distribution(_for_heads(state.params), state, memory, mask)
        return memory, state.spec.clip(policy.mode()) if key is None else policy.sample(
            ops.fast_key(key)
        )

    def remember(self, state: PolicyState, memory: jax.Array, observation: jax.Array) -> jax.Array:
        """The memory after one more observation.

        Args:
            memory: [batch, memory_size].
            observation: [batch, *observation_shape].
        """
        inputs = apply(self.encoder(state.spec), state.params, "encoder", observation)
        return GRU(self.memory_size)(state.params["gru"], memory, inputs)

    def update(self, state: PolicyState, batch: Transition) -> tuple[PolicyState, Info]:
        """All epochs on transitions [time, environments], in minibatches of whole sequences."""
        sequences, values = self.sequences(state, batch)
        learn = functools.partial(self.descend, loss=self.loss)
        state, info = self.passes(state, learn, sequences, self.epochs, self.minibatches)
        if self.objective == "kl":
            state, info = self.adapt(
                state, info, self.loss(state.params, state, sequences)[1]["kl"]
            )
        return self.finish(state, flatten(batch), values.ravel()), info

    def sequences(self, state: PolicyState, batch: Transition) -> tuple[Sequences, jax.Array]:
        """What the loss needs of a rollout, and the critic's values [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        self.check_envs(batch.reward.shape[1])
        if batch.carry is None:
            raise InputError(
                f"{type(self).__name__} needs Transition.carry, which this batch lacks."
            )
        steps, heads = flatten(batch), state.replace(params=_for_heads(state.params))
        memory = self.remember(state, steps.carry, steps.observation)
        # The next step's own memory will not do: it is empty after a time limit, which bootstraps.
        following = self.remember(state, memory, steps.next_observation)
        mask = state.spec.legal(steps.observation, steps.mask)
        old = self.distribution(heads.params, heads, memory, mask)
        memory, following, mask, old = jax.tree.map(
            lambda x: x.reshape(batch.reward.shape + x.shape[1:]), (memory, following, mask, old)
        )
        recalled = batch.replace(observation=memory, next_observation=following)
        advantages, targets = self.advantages(heads, recalled)
        standard = ops.standardized(advantages)
        samples = Samples(None, mask, batch.action, old, standard, targets)  # type: ignore[arg-type]
        observation, done, samples = _swapped((batch.observation, batch.done, samples))
        return Sequences(observation, done, batch.carry[0], samples), targets - advantages

    def loss(self, params: PyTree, state: PolicyState, samples: Any) -> tuple[jax.Array, Info]:
        """PPO's loss on `Sequences`, with their memories formed anew under `params`."""
        observation, done, steps = _swapped((samples.observation, samples.done, samples.samples))
        inputs = apply(self.encoder(state.spec), params, "encoder", flatten(observation))
        inputs = inputs.reshape(*done.shape, -1)
        memory = GRU(self.memory_size).unroll(params["gru"], samples.memory, inputs, done)
        return super().loss(_for_heads(params), state, flatten(steps.replace(observation=memory)))

    def check_batch(self, size: int) -> None:
        """Any size will do that `check_envs` allows."""

    def check_envs(self, count: int) -> None:
        if count % self.minibatches:
            raise InputError(
                f"agent.minibatches={self.minibatches} does not divide loop.num_envs={count}, and "
                "a minibatch holds whole sequences; change one of the two."
            )

    def policy(self, *_: Any, **__: Any) -> NoReturn:
        """Refused, as are `act`, `greedy` and `value`: each would answer without the memory."""
        raise InputError(
            f"{type(self).__name__} remembers its episode, so one observation is not enough; use "
            "`carry, action = agent.step(state, key, carry, observation)`, from `initial_carry`."
        )

    value = policy


def _for_heads(params: PyTree) -> PyTree:
    """The heads read memories, which the observations' normaliser must leave alone."""
    return params | {"statistics": None}


def _swapped(tree: PyTree) -> PyTree:
    """Every array [time, environments, ...] as [environments, time, ...], or back."""
    return jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), tree)
