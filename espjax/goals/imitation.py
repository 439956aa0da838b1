"""The two uses of demonstrations: cloning the behaviour before training, and replay during it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents import Agent, HasPolicy, HasQValues, NeuralAgent, NeuralQ
from espjax.envs import Env
from espjax.errors import InputError
from espjax.goals.data_file import file_setting
from espjax.goals.demonstrations import CLONED, Demonstrations
from espjax.networks.statistics import Statistics, with_statistics
from espjax.settings import Holder, setting
from espjax.types import PyTree, Transition

_CLONING_BATCH = 128
_CLONING_HELP = "Updates that clone the demonstrations before training."


class Imitation(Holder):
    """Behaviour cloning, which every loop offers."""

    demonstrations: Demonstrations | None = file_setting(
        Demonstrations, "A .npz or CSV file of steps, to clone or to replay."
    )
    cloning_updates: int = setting(1000, _CLONING_HELP, static=True, low=0)
    cloning_rate: float = setting(
        1e-3, "Adam's step size in cloning demonstrations.", static=True, above=0
    )

    def check(self, agent: Agent, env: Env) -> None:
        if not self.demonstrations:
            return
        self.demonstrations.check(env, replayed=False)
        if self.cloning_updates and agent.uses_features:
            raise InputError(
                "Cloning would bend this agent's GVFs away from what they predict; set "
                "loop.cloning_updates=0, which leaves the demonstrations in replay."
            )

    def cloned(self, agent: Agent, state: Any, key: jax.Array, like: Transition) -> Any:
        """The agent's state after maximising the likelihood of the demonstrated actions."""
        if self.demonstrations and like.carry is not None:
            raise InputError(
                f"{type(agent).__name__} remembers its episode, and loop.demonstrations are "
                "single steps without an order; use an agent that has no recurrent carry."
            )
        if not (self.demonstrations and self.cloning_updates):
            return state
        sample, optimizer = self.demonstrations.sample, optax.flatten(optax.adam(self.cloning_rate))
        like = like.replace(
            **{field: None for field in vars(like) if field not in (*CLONED, "mask")}
        )
        # Fit the normaliser first, or the first update would rescale the inputs of the clone.
        state = agent.observe(state, sample(key, 32 * _CLONING_BATCH, like).observation)
        if isinstance(agent, NeuralQ) and (signals := Statistics.of(state.params).signals):
            # Q has no units until a reward is seen, and would be 0. Any will do for a start.
            signals = signals.replace(variance=signals.variance + 1, count=signals.count + 1e-6)
            state = state.replace(params=with_statistics(state.params, signals=signals))

        def loss(params: PyTree, batch: Transition) -> jax.Array:
            if isinstance(agent, NeuralAgent) and "statistics" in params:
                # The statistics are not learned.
                params = params | {"statistics": state.params["statistics"]}
            policy = _policy(agent, state.replace(params=params), batch)
            return -policy.log_prob(batch.action).mean()

        def update(number: jax.Array, carry: tuple) -> tuple:
            params, moments = carry
            batch = sample(jax.random.fold_in(key, number), _CLONING_BATCH, like)
            steps, moments = optimizer.update(jax.grad(loss)(params, batch), moments)
            return optax.apply_updates(params, steps), moments

        first = state.params, optimizer.init(state.params)
        params, _ = jax.lax.fori_loop(0, self.cloning_updates, update, first)
        return agent.with_params(state, params)

    def mixed(self, key: jax.Array, batch: Transition) -> Transition:
        return batch


class ReplayedImitation(Imitation):
    """For loops with a replay buffer, which add demonstrated steps to every batch."""

    cloning_updates: int = setting(0, _CLONING_HELP, static=True, low=0)
    demonstration_ratio: float = setting(
        0.25, "Demonstrated steps added to a batch, for each of its own.", static=True, low=0
    )

    def check(self, agent: Agent, env: Env) -> None:
        super().check(agent, env)
        if self.demonstrations and self.demonstration_ratio:
            self.demonstrations.check(env, replayed=True)

    def mixed(self, key: jax.Array, batch: Transition) -> Transition:
        """The batch, followed by demonstrated steps."""
        if not (self.demonstrations and self.demonstration_ratio):
            return batch
        count = math.ceil(self.demonstration_ratio * len(batch.reward))
        shown = self.demonstrations.sample(jax.random.fold_in(key, 0), count, batch)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), batch, shown)


def _policy(agent: Agent, state: Any, batch: Transition) -> Any:
    """The agent's policy, or for a value-based agent the softmax of its Q-values."""
    seen = (batch.observation,) if batch.mask is None else (batch.observation, batch.mask)
    if isinstance(agent, HasPolicy):
        return agent.policy(state, *seen)
    if isinstance(agent, HasQValues):
        values = agent.q_values(state, *seen)
        return ops.Categorical.masked(values, values > -jnp.inf)
    raise InputError(
        f"{type(agent).__name__} has neither a policy nor Q-values to clone into; set "
        "loop.cloning_updates=0."
    )
