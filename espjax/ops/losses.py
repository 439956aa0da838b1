"""Targets and losses. They see only arrays: no network, no batch of transitions, no agent.

Args:
    discount: γ, which broadcasts to the rewards.
    discounts: γ, which broadcasts to the rewards or features.
    trace_decay: λ.
    done: [time, envs], true where an episode ended, for either reason.
    ratio: [...], ρ = π(a|s) / π_old(a|s).
    advantage: [...], A.
"""

import functools

import chex
import flax.struct
import jax
import jax.numpy as jnp
import optax

from espjax.ops.exploration import select
from espjax.types import PyTree, Scalar

_UNSET, _ENDLESS = 3e38, 1e30  # Both are finite, so that a sound state holds no infinity.


class Bounds(flax.struct.PyTreeNode):
    """The range that a discounted sum cannot leave, given the terms seen so far.

    Agents with networks keep one to notice values that blow up while they stay finite. If it is
    `enforced`, targets also clip their next values to it.
    """

    low: jax.Array  # [] for a return, [features] for GVFs
    high: jax.Array  # the same shape
    excess: jax.Array  # how far outside the latest predictions lay, on average
    enforced: bool = flax.struct.field(pytree_node=False, default=True)  # or only watched

    @classmethod
    def unset(cls, shape: tuple[int, ...] = (), enforced: bool = True) -> "Bounds":
        return cls(
            jnp.full(shape, -_UNSET, "f"), jnp.full(shape, _UNSET, "f"), jnp.zeros(shape), enforced
        )

    def after(self, terms: jax.Array, discounts: jax.Array, predictions: jax.Array) -> "Bounds":
        """Widened to r / (1 - γ) of every step: then r + γV is within them whenever V is.

        Args:
            terms: [batch, ...], rewards or features.
            discounts: the same shape, zero at a termination.
            predictions: the same shape, of their sums.
        """
        chex.assert_equal_shape([terms, discounts, predictions])
        reach = jnp.clip(terms / jnp.maximum(1 - discounts, 1 / _ENDLESS), -_ENDLESS, _ENDLESS)
        extremes = jnp.stack([-reach, reach, jnp.abs(predictions)], dtype=self.low.dtype)
        deepest, highest, largest = extremes.max(axis=1)
        # They start around the first predictions, so optimistic initial values keep their pull.
        first = self.high > _ENDLESS
        low = jnp.minimum(jnp.where(first, -2 * largest, self.low), -deepest)
        high = jnp.maximum(jnp.where(first, 2 * largest, self.high), highest)
        excess = jnp.abs(predictions - jnp.clip(predictions, low, high)).mean(axis=0)
        return self.replace(low=low, high=high, excess=excess.astype(low.dtype))

    @property
    def broken(self) -> jax.Array:
        """Whether predictions lie so far outside that they must have blown up.

        A range that is only watched leaves room for a bonus that the agent adds to its rewards.
        """
        width = self.high - self.low
        return jnp.any(self.excess > (1 + width if self.enforced else 1000 + 100 * width))


def td_target(
    reward: jax.Array,
    discount: Scalar,
    terminated: jax.Array,
    next_value: jax.Array,
    bounds: Bounds | None = None,
) -> jax.Array:
    """r + γ V(s'), or r alone where the task ended. No gradient flows through it.

    Args:
        reward: [...], or the features [..., features].
        terminated: [...]. A time limit is not a termination.
        next_value: shaped as `reward`. GVFs are of one next policy, not a max per feature.
        bounds: if given, `next_value` is clipped to them.
    """
    chex.assert_equal_shape([reward, next_value])
    chex.assert_shape(reward, (*jnp.shape(terminated), ...))
    if bounds is not None and bounds.enforced:
        next_value = jnp.clip(next_value, bounds.low, bounds.high)
    ended = jnp.expand_dims(terminated, range(jnp.ndim(terminated), jnp.ndim(reward)))
    return jax.lax.stop_gradient(reward + jnp.where(ended, 0.0, discount * next_value))


gvf_target = td_target
"""F + γ Q_F(s', a'), by `td_target`: a feature is to its GVF as the reward is to Q."""


def n_step_return(
    rewards: jax.Array, discounts: Scalar, goes_on: jax.Array, last_target: jax.Array
) -> jax.Array:
    """r₀ + γ r₁ + … + γⁿ⁻¹ `last_target`, as far as the steps go on.

    Args:
        rewards: [steps, batch, ...], of every step but the last.
        goes_on: [steps, batch], whether another step followed each.
        last_target: [batch, ...], the one-step target of the last step that there was.
    """
    chex.assert_shape(rewards, (None, *last_target.shape))
    chex.assert_equal_shape_prefix([rewards, goes_on], 2)
    discounts, total = jnp.broadcast_to(discounts, rewards.shape), last_target
    for step in reversed(range(len(rewards))):
        total = jnp.where(goes_on[step], (rewards[step] + discounts[step] * total).T, total.T).T
    return total


def update_target(params: PyTree, target: PyTree, polyak: Scalar, due: jax.Array) -> PyTree:
    """Target parameters, moved by the share `polyak` of the way to `params` if that is `due`."""
    move = functools.partial(optax.incremental_update, params, target, polyak)
    return jax.lax.cond(due, move, lambda: target)


def copy(params: PyTree) -> PyTree:
    """The same arrays in buffers of their own, so that both copies can be donated."""
    return jax.tree.map(jnp.copy, params)


def td_loss(
    errors: jax.Array, weight: jax.Array | None = None, huber: Scalar | None = None
) -> jax.Array:
    """The mean of half the squared errors.

    Args:
        errors: [batch], or [batch, features].
        weight: [batch], a factor on each transition's loss.
        huber: beyond this size, an error counts linearly.
    """
    chex.assert_rank(errors, {1, 2})
    losses = optax.l2_loss(errors) if huber is None else optax.huber_loss(errors, delta=huber)
    return jnp.mean(losses if weight is None else losses.T * weight)


def discounted_sums(signal: jax.Array, discount: Scalar, done: jax.Array) -> jax.Array:
    """Σ_k γ^k signal[t + k], up to the end of each episode or of the sequence.

    Args:
        signal: [time, ...], as is the result.
        done: [time, ...], true where an episode ended, for either reason.
    """
    chex.assert_equal_shape([signal, done])

    def earlier(later: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        total = step[0] + step[1] * later
        return total, total

    steps = jnp.asarray(signal, float), jnp.where(done, 0.0, discount)
    last = jnp.zeros(signal.shape[1:])
    scan = functools.partial(jax.lax.scan, earlier, last, steps, reverse=True)
    # On an accelerator each turn of a loop costs kernels, and a chain of 32 steps fits in one.
    return jax.lax.platform_dependent(cpu=scan, default=functools.partial(scan, unroll=32))[1]


def lambda_returns(
    rewards: jax.Array, discounts: Scalar, targets: jax.Array, trace_decay: Scalar, done: jax.Array
) -> jax.Array:
    """Peng's Q(λ): G = (1 - λ) y + λ (r + γ G'), or y where an episode or the rollout ends.

    Args:
        rewards: [time, envs], or the features [time, envs, features].
        targets: the same shape, the one-step targets y = r + γ V(s').
    """
    chex.assert_equal_shape([rewards, targets])
    last = _per_step(jnp.asarray(done).at[-1].set(True), targets)
    signal = jnp.where(last, targets, targets + trace_decay * (rewards - targets))
    return discounted_sums(signal, discounts * trace_decay, last)


def retrace_returns(
    predictions: jax.Array,
    discounts: Scalar,
    targets: jax.Array,
    traces: jax.Array,
    done: jax.Array,
) -> jax.Array:
    """Retrace (Munos et al., 2016): G = y + γ c' (G' - Q'). Its fixed point is π's, for any μ.

    Args:
        predictions: [time, envs] or [time, envs, features], of the actions taken.
        targets: the same shape, the one-step targets y.
        traces: [time, envs], c = λ min(1, π / μ) of the actions taken.
    """
    chex.assert_equal_shape([predictions, targets])
    following = _per_step(jnp.concatenate([traces[1:], jnp.zeros_like(traces[:1])]), targets)
    errors = targets - predictions
    return predictions + discounted_sums(errors, discounts * following, _per_step(done, targets))


def retrace_traces(
    wanted: jax.Array, played: jax.Array, action: jax.Array, trace_decay: Scalar
) -> jax.Array:
    """c = λ min(1, π / μ) of the actions taken: [...].

    Args:
        wanted: [..., actions], the probabilities of π, the policy whose values are learned.
        played: [..., actions], those of μ, the policy that acted.
    """
    ratio = select(wanted, action) / jnp.maximum(select(played, action), 1e-30)
    return trace_decay * jnp.minimum(1, ratio)


def _per_step(values: jax.Array, like: jax.Array) -> jax.Array:
    """[time, envs], repeated for any features."""
    return jnp.broadcast_to(jnp.expand_dims(values, range(2, like.ndim)), like.shape)


def generalized_advantages(
    td_errors: jax.Array, discount: Scalar, trace_decay: Scalar, done: jax.Array
) -> jax.Array:
    """GAE (Schulman et al., 2016): TD errors summed with decay γλ.

    Args:
        td_errors: [time, envs], as is the result.
    """
    return discounted_sums(td_errors, discount * trace_decay, done)


def standardized(advantages: jax.Array) -> jax.Array:
    """Advantages with a mean of 0 and a standard deviation of 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def clipped_objective(ratio: jax.Array, advantage: jax.Array, clip: Scalar) -> jax.Array:
    """PPO's min(ρA, clip(ρ, 1 - ε, 1 + ε) A) of each sample.

    Args:
        clip: ε.
    """
    chex.assert_equal_shape([ratio, advantage])
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def penalized_objective(
    ratio: jax.Array, advantage: jax.Array, kl: jax.Array, penalty: Scalar
) -> jax.Array:
    """ρA - β KL of each sample.

    Args:
        kl: [...], KL(π_old ‖ π).
        penalty: β.
    """
    chex.assert_equal_shape([ratio, advantage, kl])
    return ratio * advantage - penalty * kl


def adapt_penalty(penalty: jax.Array, kl: jax.Array, target_kl: Scalar) -> jax.Array:
    """Double β if the KL passed 1.5 times its target; halve it if it fell as far below.

    Args:
        penalty: β.
        kl: the mean KL of the last update.
        target_kl: the KL to aim at.
    """
    factor = jnp.select([kl > 1.5 * target_kl, kl < target_kl / 1.5], [2.0, 0.5], 1.0)
    # Bounded, or a long quiet spell would take β to zero, from which doubling never recovers.
    return jnp.clip(penalty * factor, 1e-4, 1e4)
