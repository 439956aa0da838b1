"""PQN (Gallici et al., 2024): Q(λ) on the rollouts of many environments.

Layer norm takes the place of replay and of a target network. The losses are DQN's and ESP-DQN's.
"""

from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp

from espjax import ops
from espjax.agents.base import Layout
from espjax.agents.dqn import PlainQ
from espjax.agents.esp import ESP, NO_FEATURES
from espjax.agents.neural import NeuralQ, check_minibatches, flatten
from espjax.errors import InputError
from espjax.settings import setting
from espjax.types import Info, Scalar, Transition

_CUT_TRACES = "Cut a λ-return where exploration left the policy (Retrace), unlike Peng's Q(λ)."


class QLambda(NeuralQ):
    """Training on each rollout once, towards λ-returns of the network that played it."""

    batches: ClassVar[tuple[Layout, ...]] = ("rollouts",)

    layer_norm: bool = setting(True, "Apply layer norm in each hidden layer.")
    trace_decay: Scalar = setting(
        0.65, "λ of the λ-returns; 0 gives one-step targets.", low=0, high=1
    )
    cut_traces: bool = setting(False, _CUT_TRACES)
    epochs: int = setting(2, "Passes of training over each rollout.", static=True, low=1)
    minibatches: int = setting(16, "Minibatches into which a rollout is split.", static=True, low=1)

    def update(self, state: Any, batch: Transition) -> tuple[Any, Info]:
        """All epochs on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        self.check_batch(batch.reward.size)
        steps = flatten(self.with_returns(state.replace(target_params=state.params), batch))
        gradient_step = super().update

        def learn(state: Any, batch: Transition) -> tuple[Any, Info]:
            moved, info = gradient_step(state, batch)
            scalars = {name: value for name, value in info.items() if value.ndim == 0}
            return moved.replace(updates=state.updates), scalars  # schedules count rollouts

        state, info = self.passes(state, learn, steps, self.epochs, self.minibatches)
        return state.replace(updates=state.updates + 1), info

    def with_returns(self, state: Any, batch: Transition, epsilon: Scalar = 0.0) -> Transition:
        """The rollout with its λ-returns.

        Args:
            epsilon: of the policy whose values `target` gives.
        """
        targets = self.target(state, flatten(batch))
        returns = self.returns(state, batch, "q", batch.reward, self.discount, targets, epsilon)
        return batch.replace(returns=returns)

    def returns(
        self,
        state: Any,
        batch: Transition,
        name: str,  # under which the loss reports what the network predicts of them
        signal: jax.Array,  # [time, environments, ...], rewards or features
        discounts: Scalar,  # broadcasts to that
        targets: jax.Array,  # [steps, ...], from one step
        epsilon: Scalar,
    ) -> jax.Array:
        targets = targets.reshape(signal.shape)
        if not self.cut_traces:
            return ops.lambda_returns(signal, discounts, targets, self.trace_decay, batch.done)
        predictions = self.loss(state.params, state, flatten(batch))[1][name].reshape(signal.shape)
        values = self.q_values(state, batch.observation, batch.mask)
        wanted = ops.select(ops.epsilon_chances(values, epsilon), batch.action)
        played = ops.select(self.chances(state, values), batch.action)
        traces = self.trace_decay * jnp.minimum(1, wanted / jnp.maximum(played, 1e-30))
        return ops.retrace_returns(predictions, discounts, targets, traces, batch.done)

    def next_action(self, state: Any, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·)."""
        return ops.best(self.q_values(state, batch.next_observation, batch.next_mask))

    def check_batch(self, size: int) -> None:
        check_minibatches(self.minibatches, size)


class PQN(QLambda, PlainQ):
    """PQN. A variant overrides `target`, which gives the one-step targets that a λ-return mixes.

    That is called once on a whole rollout, with the online network as `state.target_params`. Then
    `loss` gets the λ-returns as `batch.returns`.
    """


class ESPPQN(QLambda, ESP):
    """The ESP model, trained as PQN is, with λ-returns for its GVFs too.

    Keep `cut_traces` on: uncut returns count what exploration did next, where GVFs describe the
    policy of `gvf_epsilon`. They are cut less often when `epsilon_end` equals that.
    """

    cut_traces: bool = setting(True, _CUT_TRACES)

    def with_returns(self, state: Any, batch: Transition, epsilon: Scalar = 0.0) -> Transition:
        if batch.features is None:
            raise InputError(NO_FEATURES)
        signal = batch.features, self.gvf_discounts(state.spec, batch)
        targets = self.gvf_target(state, flatten(batch))
        gvf_returns = self.returns(state, batch, "gvfs", *signal, targets, self.gvf_epsilon)
        epsilon = self.gvf_epsilon if self.target_epsilon is None else self.target_epsilon
        return super().with_returns(state, batch, epsilon).replace(gvf_returns=gvf_returns)
