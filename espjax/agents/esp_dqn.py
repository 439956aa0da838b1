"""ESP-DQN (Lin, Lam and Fern, 2021): Q(s, a) = C(Q_F(s, a)).

Q_F predicts the discounted sums of named features, the GVFs. The combiner C turns them into Q.
This file is the paper's Algorithm 1. The methods of `ESP` that it calls hold the extensions.
"""

from typing import Any, ClassVar

import chex
import jax

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.esp import ESP, ESPState, features_of
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class ESPDQN(ESP):
    """ESP-DQN. By default it is Algorithm 1 of the paper; `ESP` explains the other settings."""

    batches: ClassVar[tuple[BatchKind, ...]] = ("steps",)
    n_step: ClassVar[bool] = True

    target_period: int = setting(100, "Updates between changes of the target network.", low=1)
    polyak: Scalar = setting(
        1.0, "τ: how far the target network moves to the online one; 1 copies.", above=0, high=1
    )
    double_q: bool = setting(False, "Double DQN: the online network chooses the next action.")

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> ESPState:
        self.validate(spec)
        params = self.q_network(spec).init(key)
        return self.start(ESPState, key, spec, params, target_params=ops.copy(params))

    def update(self, state: ESPState, batch: Transition) -> tuple[ESPState, Info]:
        """One gradient step of the GVFs and of the combiner, on transitions [batch]."""
        chex.assert_rank([batch.action, batch.reward, batch.terminated], 1)
        moved, info = self.descend(self.track(state, batch), self.loss, batch)
        moved = self.watch(moved, batch, info)
        return self.settle(state, self.follow(moved.replace(updates=state.updates + 1))), info

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        """The GVFs move towards their target, and the combiner alone moves towards Q's."""
        network, (steps, goes_on) = self.q_network(state.spec), batch.path()
        discounts, last = self.gvf_discounts(state.spec, steps), self.gvf_target(state, batch.last)
        target = ops.n_step_return(features_of(steps), discounts, goes_on, last)
        gvfs = network.gvfs(params, batch.observation, batch.action)
        errors = (target - gvfs) / network.units(params).spread
        gvf_loss = ops.td_loss(errors, batch.weight, self.huber)

        # The GVFs must mean what their names say, so the Q loss may not bend them.
        fixed = params | {"predictor": jax.lax.stop_gradient(params["predictor"])}
        q_loss, info = self.q_loss(fixed, state, batch, network.weighted_sum(params, target - gvfs))
        return gvf_loss + q_loss, info | {"gvf_loss": gvf_loss, "gvfs": gvfs}

    def q_loss(
        self, params: PyTree, state: ESPState, batch: Transition, excused: Scalar = 0.0
    ) -> tuple[jax.Array, Info]:
        """DQN's loss, ½ (y - Q(s, a))².

        Args:
            excused: [batch], the part of the TD error that comes from errors in the GVFs. The GVF
                loss corrects that part, so the combiner need not.
        """
        steps, goes_on = batch.path()
        last_target = self.target(state, batch.last)
        target = ops.n_step_return(steps.reward, self.discount, goes_on, last_target)
        q, level_loss = self.prediction(params, state.spec, batch)
        loss = ops.td_loss(target - q - jax.lax.stop_gradient(excused), batch.weight, self.huber)
        info = {"loss": loss, "q_value": q.mean(), "q": q, "td_error": target - q}
        return loss + level_loss, info

    def gvf_target(self, state: ESPState, batch: Transition) -> jax.Array:
        """F + γ Q'_F(s', a'), with the same a' for every feature: [batch, features]."""
        gvfs = self.next_gvfs(state, batch, self.next_action(state, batch))
        features, discounts = features_of(batch), self.gvf_discounts(state.spec, batch)
        return ops.gvf_target(features, discounts, batch.terminated, gvfs, state.gvf_bounds)

    def target(self, state: ESPState, batch: Transition) -> jax.Array:
        """r + β C'(Q'_F(s', a')), where the primes mark the target networks: [batch]."""
        value = self.next_value(state, batch, self.next_action(state, batch))
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def next_action(self, state: ESPState, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·), under the target networks or, with `double_q`, the online ones."""
        params = state.params if self.double_q else state.target_params
        return ops.best(self.values(params, state.spec, batch.next_observation, batch.next_mask))

    def follow(self, state: Any) -> Any:
        """Move the target networks towards the online ones, every `target_period` updates."""
        due = state.updates % self.target_period == 0
        target = ops.update_target(state.params, state.target_params, self.polyak, due)
        return state.replace(target_params=target)


class DQNFull(ESPDQN):
    """The paper's baseline: the ESP network, trained end to end on the Q loss alone."""

    explains: ClassVar[bool] = False

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        return self.q_loss(params, state, batch)
