"""Deep Q-learning with a target network (Mnih et al., 2015).

`NeuralQ.update` takes one gradient step on this loss, and moves the target network when it is due.
"""

import functools
from typing import ClassVar

import jax

from espjax import ops
from espjax.agents.neural import DeepQ, NeuralQ, QState
from espjax.networks import QNetwork
from espjax.types import Info, PyTree, Spec, Transition


class PlainQ(NeuralQ):
    """A network from observations straight to Q."""

    outputs_per_action: ClassVar[int] = 1  # Q is their mean; they may be quantiles, say

    def loss(self, params: PyTree, state: QState, batch: Transition) -> tuple[jax.Array, Info]:
        """½ (y - Q(s, a))², where y sums the rewards of any steps ahead and then bootstraps."""
        q = self.q_network(state.spec)(params, batch.observation, batch.action)
        if (target := batch.returns) is None:
            target = self.target(state, batch.ahead[-1].step if batch.ahead else batch)
        if batch.ahead:
            steps, goes_on = batch.path()
            target = ops.n_step_return(steps.reward, self.discount, goes_on, target)
        loss = ops.td_loss(target - q, batch.weight, self.huber)
        return loss, {"loss": loss, "q_value": q.mean(), "q": q, "td_error": target - q}

    def target(self, state: QState, batch: Transition) -> jax.Array:
        """r + γ Q'(s', a'): [batch]."""
        action = self.next_action(state, batch)
        value = self.q_network(state.spec)(state.target_params, batch.next_observation, action)
        return ops.td_target(batch.reward, self.discount, batch.terminated, value, state.bounds)

    def q_network(self, spec: Spec) -> QNetwork:
        """The network. Call it as `network(params, observation, action)` for Q."""
        layers = functools.partial(self.build, spec)
        shape = self.outputs_per_action, self.action_input, self.dueling
        return QNetwork(spec, layers, self.discount, *shape, self.standardize)


class DQN(DeepQ, PlainQ):
    """DQN. A variant overrides any of `loss`, `target`, `next_action` and `values`.

    - Prioritised replay ranks by the `td_error` [batch] that `loss` reports, or else by Q's own.
    - With `loop.lookahead` above 1, `target` is called on the last of the summed steps. A `loss`
      that ignores `batch.ahead` learns from single steps.
    """
