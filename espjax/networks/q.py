"""A network that scores actions. It owns dueling, action inputs, afterstates and scaling."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from espjax import ops
from espjax.networks import torso
from espjax.networks.layers import Network, apply
from espjax.networks.statistics import Statistics, standardizing
from espjax.types import PyTree, Scalar, Spec

# Afterstates are scored in groups of neighbouring actions, as finding each legal one is slower.
_GROUP, _GROUPS_AT_ONCE = 16, 24


@dataclasses.dataclass(frozen=True)
class QNetwork:
    """`size` outputs for each action, whose mean is Q. Its parameters are `params["predictor"]`.

    By default one pass gives the outputs of all actions. With `action_input` it reads the action,
    one-hot. Where the task has an afterstate, it reads that.
    """

    spec: Spec  # the task
    build: Callable[[int], Network]  # layers with this many outputs
    discount: Scalar  # with `standardize`, it sizes the outputs
    size: int = 1  # outputs for each action
    action_input: bool = False  # the action is an input
    dueling: bool = False  # a part for the state, plus a zero-mean part for each action
    standardize: bool = False  # scale inputs and outputs by running moments

    def init(self, key: jax.Array) -> PyTree:
        """New parameters."""
        observation = jnp.zeros((1, *self.spec.observation_shape))
        inputs = self._inputs(observation, jnp.zeros(1, jnp.int32))
        reads_action = self.action_input or self.spec.afterstate
        groups = 1 if reads_action else self.spec.num_actions + self.dueling
        params = torso.added({}, "predictor", self.build(groups * self.size), key, *inputs)
        return standardizing(params, self.spec) if self.standardize else params

    def __call__(
        self, params: PyTree, observation: jax.Array, action: jax.Array | None = None
    ) -> jax.Array:
        """Q of every action [batch, actions], or of the given ones [batch]."""
        return self.outputs(params, observation, action).mean(axis=-1)

    def outputs(
        self,
        params: PyTree,
        observation: jax.Array,
        action: jax.Array | None = None,
        gaps: Scalar = 1.0,
    ) -> jax.Array:
        """[batch, actions, size], or [batch, size] for the given actions, in the task's units.

        Args:
            gaps: [size], a factor on the actions' own parts of a dueling network.
        """
        actions = jnp.arange(self.spec.num_actions)
        if self.action_input or self.spec.afterstate:
            if action is None:
                each = jnp.broadcast_to(actions, (len(observation), len(actions)))
                return jax.vmap(self.outputs, (None, None, 1), 1)(params, observation, each)
            inputs = self._inputs(observation, action)
            outputs = apply(self.build(self.size), params, "predictor", *inputs)
        else:
            layers = self.build((len(actions) + self.dueling) * self.size)
            outputs = apply(layers, params, "predictor", observation)
            outputs = outputs.reshape(len(observation), -1, self.size)
            if self.dueling:
                state, differences = outputs[:, :1], gaps * outputs[:, 1:]
                outputs = state + differences - differences.mean(axis=1, keepdims=True)
            if action is not None:
                outputs = ops.select(outputs.swapaxes(1, 2), action[:, None])
        if self.standardize:
            outputs = Statistics.of(params).value_scale(self.discount)(outputs)
        return outputs

    def _inputs(self, observation: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        if self.spec.afterstate is not None:
            return (jax.vmap(self.spec.afterstate)(observation, action),)
        if self.action_input:
            return observation, jax.nn.one_hot(action, self.spec.num_actions)
        return (observation,)


def legal_values(
    network: Callable[..., jax.Array],  # as `QNetwork` is called
    params: PyTree,
    spec: Spec,
    observation: jax.Array,  # [batch, ...]
    mask: jax.Array,  # [batch, actions]
) -> jax.Array:
    """Q of every action, -inf where it is illegal. Only legal afterstates are scored."""
    if spec.afterstate is None:
        return jnp.where(mask, network(params, observation), -jnp.inf)
    batch, actions = mask.shape

    def candidates(row: jax.Array, group: jax.Array) -> jax.Array:
        action = jnp.minimum(group[:, None] * _GROUP + jnp.arange(_GROUP), actions - 1)
        values = network(params, observation[row].repeat(_GROUP, 0), action.ravel())
        return values.reshape(action.shape)

    grouped = jnp.pad(mask, ((0, 0), (0, -actions % _GROUP))).reshape(batch, -1, _GROUP)
    wanted, blank = grouped.any(axis=-1), jnp.zeros(grouped.shape)
    values = ops.map_where(candidates, wanted, blank, _GROUPS_AT_ONCE)
    return jnp.where(mask, values.reshape(batch, -1)[:, :actions], -jnp.inf)
