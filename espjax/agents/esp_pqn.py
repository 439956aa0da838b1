"""The ESP model, trained as PQN is: on whole rollouts, with λ-returns for its GVFs too."""

from typing import ClassVar

import chex
import jax

from espjax import ops
from espjax.agents.base import BatchKind
from espjax.agents.esp import ESP, ESPState, features_of
from espjax.agents.neural import check_minibatches, flatten
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class ESPPQN(ESP):
    """ESP-PQN.

    Keep `cut_traces` on. Uncut returns count what exploration did next, while the GVFs should
    describe the policy of `gvf_epsilon`. Returns are cut less often when `epsilon_end` equals that.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("rollouts",)

    layer_norm: bool = setting(True, "Apply layer norm in each hidden layer.")
    trace_decay: Scalar = setting(
        0.65, "λ of the λ-returns; 0 gives one-step targets.", low=0, high=1
    )
    cut_traces: bool = setting(
        True, "Cut a λ-return where exploration left the policy (Retrace), unlike Peng's Q(λ)."
    )
    epochs: int = setting(2, "Passes of training over each rollout.", static=True, low=1)
    minibatches: int = setting(16, "Minibatches into which a rollout is split.", static=True, low=1)

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> ESPState:
        self.validate(spec)
        return self.start(ESPState, key, spec, self.q_network(spec).init(key), target_params=None)

    def update(self, state: ESPState, batch: Transition) -> tuple[ESPState, Info]:
        """All epochs on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        self.check_batch(batch.reward.size)
        steps = flatten(self.with_returns(state.replace(target_params=state.params), batch))

        def learn(state: ESPState, batch: Transition) -> tuple[ESPState, Info]:
            moved, info = self.descend(self.track(state, batch), self.loss, batch)
            return self.settle(state, self.watch(moved, batch, info)), info

        state, info = self.passes(state, learn, steps, self.epochs, self.minibatches)
        return state.replace(updates=state.updates + 1), info

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        """The GVFs move towards their λ-returns, and the combiner alone moves towards Q's."""
        assert batch.returns is not None and batch.gvf_returns is not None
        network = self.q_network(state.spec)
        gvfs = network.gvfs(params, batch.observation, batch.action)
        errors = batch.gvf_returns - gvfs
        gvf_loss = ops.td_loss(errors / network.units(params).spread, batch.weight, self.huber)

        # The GVFs must mean what their names say, so the Q loss may not bend them.
        fixed = params | {"predictor": jax.lax.stop_gradient(params["predictor"])}
        q, level_loss = self.prediction(fixed, state.spec, batch)
        excused = jax.lax.stop_gradient(network.weighted_sum(params, errors))
        q_loss = ops.td_loss(batch.returns - q - excused, batch.weight, self.huber)
        info = {"loss": q_loss, "gvf_loss": gvf_loss, "q_value": q.mean(), "q": q, "gvfs": gvfs}
        return gvf_loss + (q_loss + level_loss), info

    def with_returns(self, state: ESPState, batch: Transition) -> Transition:
        """The rollout with the λ-returns of its rewards and of its features."""
        steps, features = flatten(batch), features_of(batch)
        values = self.q_values(state, batch.observation, batch.mask)

        def returns(
            signal: jax.Array, discounts: Scalar, targets: jax.Array, now: jax.Array, chance: Scalar
        ) -> jax.Array:
            """`now` is the network's prediction, for a policy with this `chance` of exploring."""
            targets, now = targets.reshape(signal.shape), now.reshape(signal.shape)
            if not self.cut_traces:
                return ops.lambda_returns(signal, discounts, targets, self.trace_decay, batch.done)
            wanted, played = ops.epsilon_chances(values, chance), self.chances(state, values)
            traces = ops.retrace_traces(wanted, played, batch.action, self.trace_decay)
            return ops.retrace_returns(now, discounts, targets, traces, batch.done)

        q = self.prediction(state.params, state.spec, steps)[0]
        gvfs = self.gvfs(state, steps.observation, steps.action)
        discounts = self.gvf_discounts(state.spec, batch)
        q_targets, gvf_targets = self.target(state, steps), self.gvf_target(state, steps)
        return batch.replace(
            returns=returns(batch.reward, self.discount, q_targets, q, self.q_epsilon),
            gvf_returns=returns(features, discounts, gvf_targets, gvfs, self.gvf_epsilon),
        )

    def gvf_target(self, state: ESPState, batch: Transition) -> jax.Array:
        """F + γ Q_F(s', a'): [batch, features]."""
        gvfs = self.next_gvfs(state, batch, self.next_action(state, batch))
        features, discounts = features_of(batch), self.gvf_discounts(state.spec, batch)
        return ops.gvf_target(features, discounts, batch.terminated, gvfs, state.gvf_bounds)

    def target(self, state: ESPState, batch: Transition) -> jax.Array:
        """r + β C(Q_F(s', a')): [batch]."""
        value = self.next_value(state, batch, self.next_action(state, batch))
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def next_action(self, state: ESPState, batch: Transition) -> jax.Array:
        """a' = argmax Q(s', ·)."""
        return ops.best(self.q_values(state, batch.next_observation, batch.next_mask))

    def check_batch(self, size: int) -> None:
        check_minibatches(self.minibatches, size)
