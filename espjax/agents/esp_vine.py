"""The ESP model, trained on branches: several actions that were played out from one state.

A reason is a difference between two actions, which is tiny beside the noise in either one's sum.
Branches measure it directly. So each error is split into its level, the mean over a state's
branches, and its gaps, the differences from that mean. Each part counts in its own units.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import optax

from espjax import ops
from espjax.agents.base import BatchKind, over_batch
from espjax.agents.esp import ESP, ESPState
from espjax.errors import InputError
from espjax.networks import ESPNetwork
from espjax.networks.statistics import with_statistics
from espjax.settings import setting
from espjax.types import Branches, Info, PyTree, Scalar, Spec, Transition

_REMEMBERED = 20_000  # The units of the gaps follow about this many of the latest samples.
_CLOSE = 0.06  # A call is close if the gaps in Q are below this share of their usual size.


class ESPVine(ESP):
    """ESP on vines. It acts greedily, and its GVFs describe a softmax of its Q-values.

    The combiner's network learns whatever the weighted features leave out of the differences in
    return. The baseline network is the state value of that rest, from which returns bootstrap.
    """

    batches: ClassVar[tuple[BatchKind, ...]] = ("branches",)

    softness: Scalar = setting(
        0.25,
        "The temperature of the GVFs' policy, as a share of the best action's usual lead in Q.",
        low=0,
    )
    gap_weight: Scalar = setting(
        3.0, "The weight of the differences between actions in the loss, beside the level.", low=0
    )
    polyak: Scalar = setting(
        0.05, "τ: how far the target network moves to the online one; 1 copies.", above=0, high=1
    )
    baseline_hidden: tuple[int, ...] = setting(
        (32, 32), "Hidden layers of the state value of what the features leave out.", low=1
    )

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> ESPState:
        self.validate(spec)
        gaps, lead = ops.Moments.empty((len(spec.features) + 1,)), ops.Moments.empty(())
        params = with_statistics(self.q_network(spec).init(key), gaps=gaps, lead=lead)
        return self.start(ESPState, key, spec, params, target_params=ops.copy(params))

    def update(self, state: ESPState, batch: Transition) -> tuple[ESPState, Info]:
        """One gradient step on transitions [batch] and their branches."""
        chex.assert_rank([batch.action, batch.reward, batch.terminated], 1)
        state = self.track(state, batch)
        gvf_returns, returns = self.targets(state, batch)
        batch = batch.replace(gvf_returns=gvf_returns, returns=returns)
        state, info = self.descend(self.track_gaps(state, batch), self.loss, batch)
        state = self.watch(state, batch, info)
        target = optax.incremental_update(state.params, state.target_params, self.polyak)
        return state.replace(target_params=target, updates=state.updates + 1), info

    def loss(self, params: PyTree, state: ESPState, batch: Transition) -> tuple[jax.Array, Info]:
        """The GVFs move towards the branches' features, and the combiner towards their returns."""
        assert batch.returns is not None and batch.gvf_returns is not None
        network, legal = self.q_network(state.spec), _branches_of(batch).legal
        q_unit, gap_units = self.value_scale(params).unit, network.gap_units(params)

        def error(errors: jax.Array, weight: jax.Array | None = None) -> jax.Array:
            return ops.td_loss(errors.reshape(len(errors), -1), weight, self.huber)

        gvfs = self.branch_gvfs(params, state.spec, batch)
        level, gaps = _split(batch.gvf_returns - gvfs, legal)
        gvf_loss = self.gvf_loss(params, state.spec, level, None)
        in_q = jnp.sum(network.units(params).weights * gaps, axis=-1)  # as `gvf_loss` counts it too
        gvf_loss += self.gap_weight * (error(gaps / gap_units[:-1]) + error(in_q / gap_units[-1]))

        # The GVFs must mean what their names say, so the Q loss may not bend them. Nor need the
        # combiner make up for their errors.
        gvfs = jax.lax.stop_gradient(gvfs)
        q = network.combine(params, gvfs)
        excused = network.weighted_sum(params, batch.gvf_returns - gvfs)
        level, gaps = _split(batch.returns - q - excused, legal)
        # Close calls decide the policy, but a few wide gaps would take up all of the combiner.
        fixed = jax.lax.stop_gradient(q)
        width = jnp.mean(_split(fixed, legal)[1] ** 2, axis=1) / gap_units[-1] ** 2
        closeness = 1 / (_CLOSE**2 + width)
        q_loss = self.gap_weight * error(gaps / gap_units[-1], closeness / closeness.mean())
        q_loss += self.level_weight * error(level / q_unit)

        chances = self.softmax(params, jnp.where(legal, fixed, -jnp.inf))
        value = network.value(params, batch.observation, _mean(batch.gvf_returns, chances))
        value_loss = error((_mean(batch.returns, chances) - value) / q_unit)

        info = {"loss": q_loss, "gvf_loss": gvf_loss, "q_value": q[:, 0].mean()}
        return gvf_loss + q_loss + value_loss, info | {"q": q[:, 0], "gvfs": gvfs[:, 0]}

    def targets(self, state: ESPState, batch: Transition) -> tuple[jax.Array, jax.Array]:
        """Each branch's sums, with the target networks' values of its last state.

        Returns:
            The targets of the GVFs [batch, branches, features], and of Q [batch, branches].
        """
        params, network = state.target_params, self.q_network(state.spec)
        branches = _branches_of(batch)

        def values(last: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            chances = self.softmax(params, self.values(params, state.spec, last, mask))
            if state.spec.afterstate is None:
                gvfs = _mean(network.gvfs(params, last), chances)
            else:  # Each action would cost a pass of the network, so one is drawn.
                keys = jax.random.split(ops.fast_key(state.key), len(last))
                gvfs = network.gvfs(params, last, jax.vmap(ops.draw)(keys, chances))
            return gvfs, network.value(params, last, gvfs)

        gvfs, value = over_batch(values, state.spec, branches.observation, branches.mask)
        return (
            branches.features + branches.feature_discounts * gvfs,
            branches.reward + branches.discount * value,
        )

    def gvf_policy(
        self, state: Any, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        """The chance of each action in the policy that the GVFs describe: [..., actions].

        Under a greedy policy, the true differences between actions jump from state to state.
        """
        return self.softmax(state.params, self.q_values(state, observation, mask))

    def softmax(self, params: PyTree, q: jax.Array) -> jax.Array:
        """That policy, for Q-values [..., actions]. At a temperature of 0 it is greedy."""
        temperature = self.softness * params["statistics"].lead.mean
        behind = q.max(axis=-1, keepdims=True) - q
        return jax.nn.softmax(jnp.where(behind > 0, -behind / temperature, 0.0))

    def track_gaps(self, state: ESPState, batch: Transition) -> ESPState:
        """Follow the usual size of the targets' gaps, and the best action's lead over the next."""
        params, legal = state.params, _branches_of(batch).legal
        targets = jnp.dstack([batch.gvf_returns, batch.returns])  # type: ignore[list-item]
        squares = jnp.mean(_split(targets, legal)[1] ** 2, axis=1)
        q = self.q_network(state.spec).combine(params, self.branch_gvfs(params, state.spec, batch))
        q = jnp.where(legal, q, -jnp.inf)
        others = jnp.where(jnp.arange(q.shape[1]) == ops.best(q)[:, None], -jnp.inf, q)
        lead = jnp.where(legal[:, 1], q.max(axis=1) - others.max(axis=1), 0)

        def followed(moments: ops.Moments, samples: jax.Array) -> ops.Moments:
            return moments.replace(count=jnp.minimum(moments.count, _REMEMBERED)).add(samples)

        old = params["statistics"]
        new = {"gaps": followed(old.gaps, squares), "lead": followed(old.lead, lead)}
        return state.replace(params=with_statistics(params, **new))

    def branch_gvfs(self, params: PyTree, spec: Spec, batch: Transition) -> jax.Array:
        """The GVFs of each branch's first action: [batch, branches, features]."""
        gvfs = functools.partial(self.q_network(spec).gvfs, params, batch.observation)
        return jax.vmap(gvfs, 1, 1)(_branches_of(batch).action)

    def q_network(self, spec: Spec) -> ESPNetwork:
        """It has a baseline on every task, afterstates or not."""
        return dataclasses.replace(super().q_network(spec), baseline_hidden=self.baseline_hidden)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.gvf_epsilon or self.target_epsilon is not None:
            raise InputError(
                "The GVFs of ESPVine describe a softmax policy; set agent.softness, and leave "
                "agent.gvf_epsilon and agent.target_epsilon as they were."
            )
        if not self.baseline_hidden:
            raise InputError("ESPVine needs at least one layer in agent.baseline_hidden.")


def _branches_of(batch: Transition) -> Branches:
    if batch.branches is None:
        raise InputError("ESPVine learns from Transition.branches, which this batch lacks.")
    return batch.branches


def _split(values: jax.Array, legal: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The level [batch, ...] and the gaps of values [batch, branches, ...]."""
    level = _mean(values, legal / legal.sum(axis=1, keepdims=True))
    return level, jnp.expand_dims(legal, range(2, values.ndim)) * (values - level[:, None])


def _mean(values: jax.Array, chances: jax.Array) -> jax.Array:
    """The mean of values [batch, actions, ...] under chances [batch, actions]."""
    return jnp.sum(jnp.expand_dims(chances, range(2, values.ndim)) * values, axis=1)
