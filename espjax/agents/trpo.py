"""Trust region policy optimisation (Schulman et al., 2015)."""

import functools
import operator

import chex
import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from espjax import ops
from espjax.agents.neural import flatten
from espjax.agents.policy_based import PolicyBased, PolicyState
from espjax.errors import InputError
from espjax.settings import setting
from espjax.types import Info, PyTree, Scalar, Spec, Transition


class _Targets(flax.struct.PyTreeNode):
    observation: jax.Array
    value: jax.Array


class TRPO(PolicyBased):
    """TRPO: one step of the actor per rollout, within a KL bound. The optimiser is the critic's.

    The bound falls with `final_rate_fraction`. It does not cover `normalize_observations`, which
    moves the policy's inputs after each update.
    """

    entropy_weight: Scalar = setting(0.0, "Weight of the entropy bonus.", low=0)
    max_kl: Scalar = setting(
        0.01, "The bound on the mean KL divergence of one policy step.", above=0
    )
    damping: Scalar = setting(0.1, "Damping, added to the diagonal of the Fisher matrix.", above=0)
    cg_iterations: int = setting(
        10, "Conjugate gradient iterations for each step.", static=True, low=1
    )
    fisher_stride: int = setting(
        3, "The Fisher matrix is estimated from one sample in this many.", static=True, low=1
    )
    epochs: int = setting(4, "The critic's passes over each rollout.", static=True, low=1)
    minibatches: int = setting(4, "Minibatches of a rollout, for the critic.", static=True, low=1)

    @ops.in_32_bits
    def init(self, key: jax.Array, spec: Spec) -> PolicyState:
        state = super().init(key, spec)
        optimizer = self.transformation(self.optimizer, self.learning_rate)
        return state.replace(optimizer_state=optimizer.init({"critic": state.params["critic"]}))

    @ops.in_32_bits
    def update(self, state: PolicyState, batch: Transition) -> tuple[PolicyState, Info]:
        """One step of the actor, and the critic's epochs, on transitions [time, environments]."""
        chex.assert_rank([batch.reward, batch.terminated, batch.truncated], 2)
        self.check_batch(batch.reward.size)
        steps, (advantages, targets) = flatten((batch, self.advantages(state, batch)))
        standard = ops.standardized(advantages)
        actor, info = self._improve_actor(state, steps, standard)
        alone, samples = (
            state.replace(params=_split(state.params)[1]),
            _Targets(steps.observation, targets),
        )
        learn = functools.partial(self.descend, loss=self._critic_loss)
        fitted, losses = self.passes(alone, learn, samples, self.epochs, self.minibatches)
        state = fitted.replace(params=fitted.params | actor)
        return self.finish(state, steps, targets - advantages), info | losses

    def check_batch(self, size: int) -> None:
        if size < self.minibatches:
            raise InputError(
                f"agent.minibatches={self.minibatches} exceeds the {size} steps of a rollout; "
                "lower it, or raise loop.rollout_length."
            )

    def _improve_actor(
        self, state: PolicyState, steps: Transition, advantages: jax.Array
    ) -> tuple[PyTree, Info]:
        start, unravel = ravel_pytree(_split(state.params)[0])

        def policy(vector: jax.Array, steps: Transition) -> ops.Distribution:
            params = state.params | unravel(vector)
            return self.distribution(params, state, steps.observation, steps.mask)

        old = policy(start, steps)
        few, old_few = jax.tree.map(lambda array: array[:: self.fisher_stride], (steps, old))

        def measure(vector: jax.Array) -> Info:
            new = policy(vector, steps)
            log_ratios = new.log_prob(steps.action) - old.log_prob(steps.action)
            bonus = self.entropy_weight * (new.entropy() - old.entropy())
            return {
                "gain": jnp.mean(jnp.expm1(log_ratios) * advantages + bonus),
                "kl": old.kl(new).mean(),  # type: ignore[arg-type]
                "entropy": new.entropy().mean(),
                "effective_samples": ops.effective_sample_size(log_ratios),
            }

        bound = self.max_kl * self.rate_fraction(state)  # it is the actor's step size
        step = ops.natural_step(
            lambda vector: measure(vector)["gain"],
            lambda vector: old_few.kl(policy(vector, few)).mean(),
            start,
            bound,
            self.damping,
            self.cg_iterations,
        )
        judge = operator.itemgetter("gain", "kl")
        moved, fraction = ops.line_search(lambda v: judge(measure(v)), start, step, bound)
        return unravel(moved), measure(moved) | {"step_fraction": fraction}

    def _critic_loss(
        self, params: PyTree, state: PolicyState, targets: _Targets
    ) -> tuple[jax.Array, Info]:
        values = self.scaled_value(params, state, targets.observation)
        loss = self.value_weight * optax.l2_loss(values, targets.value).mean()
        return loss, {"value_loss": loss}


def _split(params: PyTree) -> tuple[PyTree, PyTree]:
    """The policy's parameters, and the rest."""
    policy = {name: params[name] for name in ("actor", "log_std") if name in params}
    return policy, {name: part for name, part in params.items() if name not in policy}
