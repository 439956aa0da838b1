"""Deep Q-learning with replay and a target network (Mnih et al., 2015)."""

from typing import Any, ClassVar

import chex
import jax

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.neural_q import NeuralQ, QState
from espjax.networks import QNetwork
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class DQN(NeuralQ):
    """DQN. A variant overrides any of `loss`, `target`, `next_action` and `values`.

    Prioritised replay ranks by the `td_error` [batch] that `loss` reports, or else by Q's own.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("steps",)
    n_step: ClassVar[bool] = True
    outputs_per_action: ClassVar[int] = 1  # Q is their mean. They may be quantiles, for example.

    target_period: int = setting(100, "Updates between changes of the target network.", low=1)
    polyak: Scalar = setting(
        1.0, "τ: how far the target network moves to the online one; 1 copies.", above=0, high=1
    )
    double_q: bool = setting(False, "Double DQN: the online network chooses the next action.")

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> QState:
        self.validate(spec)
        params = self.q_network(spec).init(key)
        return self.start(QState, key, spec, params, target_params=ops.copy(params))

    def update(self, state: QState, batch: Transition) -> tuple[QState, Info]:
        """One gradient step on transitions [batch]."""
        chex.assert_rank([batch.action, batch.reward, batch.terminated], 1)
        state = self.track(state, batch)
        state, info = self.descend(state, self.loss, batch)
        state = self.watch(state, batch, info)
        return self.follow(state.replace(updates=state.updates + 1)), info

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        """½ (y - Q(s, a))². With `loop.lookahead`, y sums several rewards before `target`."""
        steps, goes_on = batch.path()
        last_target = self.target(state, batch.last)
        target = ops.n_step_return(steps.reward, self.discount, goes_on, last_target)
        q = self.q_network(state.spec)(params, batch.observation, batch.action)
        loss = ops.td_loss(target - q, batch.weight, self.huber)
        return loss, {"loss": loss, "q_value": q.mean(), "q": q, "td_error": target - q}

    def target(self, state: QState, batch: Transition) -> jax.Array:
        """r + γ Q'(s', a'), where Q' is the target network: [batch]."""
        action = self.next_action(state, batch)
        value = self.q_network(state.spec)(state.target_params, batch.next_observation, action)
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def next_action(self, state: QState, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·), under the target network or, with `double_q`, the online one."""
        params = state.params if self.double_q else state.target_params
        return ops.best(self.values(params, state.spec, batch.next_observation, batch.next_mask))

    def follow(self, state: Any) -> Any:
        """Move the target network towards the online one, every `target_period` updates."""
        due = state.updates % self.target_period == 0
        target = ops.update_target(state.params, state.target_params, self.polyak, due)
        return state.replace(target_params=target)

    def q_network(self, spec: Spec) -> QNetwork:
        """The network. Call it as `network(params, observation, action)` for Q."""
        return self.build_q(spec, self.outputs_per_action, self.standardize)
