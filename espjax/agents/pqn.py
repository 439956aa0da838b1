"""PQN (Gallici et al., 2024): Q(λ) on the rollouts of many environments.

Layer norm takes the place of replay and of a target network.
"""

from typing import ClassVar

import chex
import jax

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.neural import check_minibatches, flatten
from espjax.agents.neural_q import NeuralQ, QState
from espjax.networks import QNetwork
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class PQN(NeuralQ):
    """PQN. A variant overrides `target`, which gives the one-step targets that a λ-return mixes.

    That is called once on a whole rollout, with the online network as `state.target_params`. Then
    `loss` gets the λ-returns as `batch.returns`.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("rollouts",)
    outputs_per_action: ClassVar[int] = 1  # Q is their mean.

    layer_norm: bool = setting(True, "Apply layer norm in each hidden layer.")
    trace_decay: Scalar = setting(
        0.65, "λ of the λ-returns; 0 gives one-step targets.", low=0, high=1
    )
    cut_traces: bool = setting(
        False, "Cut a λ-return where exploration left the policy (Retrace), unlike Peng's Q(λ)."
    )
    epochs: int = setting(2, "Passes of training over each rollout.", static=True, low=1)
    minibatches: int = setting(16, "Minibatches into which a rollout is split.", static=True, low=1)

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> QState:
        self.validate(spec)
        return self.start(QState, key, spec, self.q_network(spec).init(key), target_params=None)

    def update(self, state: QState, batch: Transition) -> tuple[QState, Info]:
        """All epochs on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        self.check_batch(batch.reward.size)
        steps = flatten(self.with_returns(state.replace(target_params=state.params), batch))

        def learn(state: QState, batch: Transition) -> tuple[QState, Info]:
            state, info = self.descend(self.track(state, batch), self.loss, batch)
            return self.watch(state, batch, info), info

        state, info = self.passes(state, learn, steps, self.epochs, self.minibatches)
        return state.replace(updates=state.updates + 1), info

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        """½ (R - Q(s, a))², where R is the λ-return."""
        assert batch.returns is not None
        q = self.q_network(state.spec)(params, batch.observation, batch.action)
        loss = ops.td_loss(batch.returns - q, batch.weight, self.huber)
        return loss, {"loss": loss, "q_value": q.mean(), "q": q}

    def with_returns(self, state: QState, batch: Transition) -> Transition:
        """The rollout with its λ-returns."""
        targets = self.target(state, flatten(batch)).reshape(batch.reward.shape)
        if self.cut_traces:
            values = self.q_values(state, batch.observation, batch.mask)
            greedy, played = ops.epsilon_chances(values, 0.0), self.chances(state, values)
            traces = ops.retrace_traces(greedy, played, batch.action, self.trace_decay)
            q = ops.select(values, batch.action)
            returns = ops.retrace_returns(q, self.discount, targets, traces, batch.done)
        else:
            decay = self.trace_decay
            returns = ops.lambda_returns(batch.reward, self.discount, targets, decay, batch.done)
        return batch.replace(returns=returns)

    def target(self, state: QState, batch: Transition) -> jax.Array:
        """r + γ Q(s', a'): [batch]."""
        action = self.next_action(state, batch)
        value = self.q_network(state.spec)(state.target_params, batch.next_observation, action)
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def next_action(self, state: QState, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·)."""
        return ops.best(self.q_values(state, batch.next_observation, batch.next_mask))

    def q_network(self, spec: Spec) -> QNetwork:
        """The network. Call it as `network(params, observation, action)` for Q."""
        return self.build_q(spec, self.outputs_per_action, self.standardize)

    def check_batch(self, size: int) -> None:
        check_minibatches(self.minibatches, size)
