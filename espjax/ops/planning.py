"""Dynamic programming on a finite MDP: values, optimal policies and GVFs.

Planners sweep until no value moves by more than float32 rounding, which leaves a relative error of
about 10⁻⁷ / (1 - γ). A value below 10⁻³⁸ becomes 0, so at γ = 0.9 a reward is invisible from more
than about 830 steps away. At γ = 1, an endless episode must cost something on each step, or the
greedy policy may wander. Policy iteration can take ten times the sweeps of value iteration. The
planners that iterate have no reverse-mode gradient.

Args:
    policy: an action for each state [states], or probabilities [states, actions].
    max_sweeps: the limit on sweeps, each of which backs up every state once.
    features: [states, actions, features] or [states, actions, outcomes, features].
    discounts: one number, [features] or [states, actions, outcomes, features].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from espjax.errors import InputError
from espjax.mdp import FiniteMDP
from espjax.types import Scalar

MAX_SWEEPS = 100_000
_ROUNDING = float(jnp.finfo(jnp.float32).eps)
_UNDERFLOW = float(jnp.finfo(jnp.float32).tiny)


class Solution(NamedTuple):
    """What a planner found."""

    values: jax.Array  # [states]
    q_values: jax.Array  # [states, actions]
    greedy: jax.Array  # [states], an action with the highest Q-value
    sweeps: jax.Array  # [], Bellman backups of all states
    converged: jax.Array  # [], false if the values diverged or `max_sweeps` came first


class GVFSolution(NamedTuple):
    """The fixed point of the Bellman GVF operator."""

    gvfs: jax.Array  # [states, actions, features]
    converged: jax.Array  # [features]


def action_values(mdp: FiniteMDP, values: jax.Array, discount: Scalar) -> jax.Array:
    """One step of lookahead from V [states] to E[r + γ V(s')]: [states, actions]."""
    return _lookahead(mdp, discount)(values)


@jax.jit
def policy_evaluation(
    mdp: FiniteMDP, policy: jax.Array, discount: Scalar, max_sweeps: int = MAX_SWEEPS
) -> Solution:
    """V and Q of `policy`. Its `greedy` is one step of policy improvement."""
    average = functools.partial(_average, _probabilities(mdp, policy))
    return _solve(mdp, discount, average, jnp.zeros(mdp.num_states), max_sweeps)


@jax.jit
def value_iteration(mdp: FiniteMDP, discount: Scalar, max_sweeps: int = MAX_SWEEPS) -> Solution:
    """Optimal values and an optimal policy, by repeating the Bellman optimality backup."""
    best = functools.partial(jnp.max, axis=1)
    return _solve(mdp, discount, best, jnp.zeros(mdp.num_states), max_sweeps)


@jax.jit
def policy_iteration(mdp: FiniteMDP, discount: Scalar, max_sweeps: int = MAX_SWEEPS) -> Solution:
    """Optimal values and an optimal policy, by evaluating and improving until no action gains."""

    def improve(carry: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        last, _ = carry
        chosen = functools.partial(_average, _probabilities(mdp, last.greedy))
        new = _solve(mdp, discount, chosen, last.values, max_sweeps - last.sweeps)
        # Tied actions differ by rounding, so without a margin the policy could switch for ever.
        best = new.q_values.max(1)
        gains = best - chosen(new.q_values) > 4 * _ROUNDING * jnp.abs(best)
        greedy = jnp.where(gains, new.greedy, last.greedy)
        return new._replace(greedy=greedy, sweeps=last.sweeps + new.sweeps), ~gains.any()

    def unfinished(carry: tuple[Solution, jax.Array]) -> jax.Array:
        solution, stable = carry
        return ~stable & (solution.sweeps < max_sweeps)

    # Start from the uniform policy. It ends its episodes if any does, which γ = 1 requires.
    uniform = jnp.full((mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)
    first = policy_evaluation(mdp, uniform, discount, max_sweeps // 2)
    solution, stable = jax.lax.while_loop(unfinished, improve, (first, jnp.array(False)))
    return solution._replace(converged=solution.converged & stable)


def gvf_operator(
    mdp: FiniteMDP, policy: jax.Array, features: jax.Array, discounts: Scalar, gvfs: jax.Array
) -> jax.Array:
    """The Bellman GVF operator, F(s, a) + γ E[Q_F(s', π(s'))], with a γ for each feature.

    Args:
        gvfs: [states, actions, features], as is the result.
    """
    probabilities = _probabilities(mdp, policy)

    def backup(feature: jax.Array, discount: jax.Array, gvf: jax.Array) -> jax.Array:
        as_reward = dataclasses.replace(mdp, rewards=feature)
        return action_values(as_reward, _average(probabilities, gvf), discount)

    return jax.vmap(backup, -1, -1)(*_by_outcome(mdp, features, discounts), gvfs)


@jax.jit
def gvf_fixed_point(
    mdp: FiniteMDP,
    policy: jax.Array,
    features: jax.Array,
    discounts: Scalar,
    max_sweeps: int = MAX_SWEEPS,
) -> GVFSolution:
    """The GVFs that `gvf_operator` leaves unchanged: Q of `policy` with each feature as reward."""

    def solve(feature: jax.Array, discount: jax.Array) -> GVFSolution:
        as_reward = dataclasses.replace(mdp, rewards=feature)
        solution = policy_evaluation(as_reward, policy, discount, max_sweeps)
        return GVFSolution(solution.q_values, solution.converged)

    return jax.vmap(solve, -1, -1)(*_by_outcome(mdp, features, discounts))


def _lookahead(mdp: FiniteMDP, discount: Scalar) -> Callable[[jax.Array], jax.Array]:
    """`action_values` as a function of V alone, with the rest computed in advance."""
    rewards = jnp.sum(mdp.probabilities * mdp.rewards, -1)
    weights = jnp.where(mdp.terminated, 0.0, discount * mdp.probabilities)
    return lambda values: rewards + jnp.sum(weights * jnp.asarray(values)[mdp.successors], -1)


def _solve(
    mdp: FiniteMDP,
    discount: Scalar,
    choose: Callable[[jax.Array], jax.Array],  # Q [states, actions] -> V [states]
    start: jax.Array,
    max_sweeps: int | jax.Array,
) -> Solution:
    """Repeat a backup until the values stop changing in float32."""
    lookahead = _lookahead(mdp, discount)
    contraction = jnp.max(jnp.abs(discount)).astype(jnp.float32)
    Carry = tuple[jax.Array, jax.Array, jax.Array]

    def sweep(carry: Carry) -> Carry:
        values, sweeps, _ = carry
        new = choose(lookahead(values))
        # The tolerance is relative. Far from any reward the values are tiny, and an absolute one
        # would stop before the policy there was known.
        moving = jnp.any(jnp.abs(new - values) > _ROUNDING * jnp.abs(new))
        # Rounding can make values cycle. Once γ^sweeps underflows, any change is only that.
        return new, sweeps + 1, moving & (contraction**sweeps > _UNDERFLOW)

    values, sweeps, moving = jax.lax.while_loop(
        lambda carry: carry[2] & (carry[1] < max_sweeps),
        sweep,
        (start, jnp.array(0), jnp.array(True)),
    )
    q_values = lookahead(values)
    converged = ~moving & jnp.isfinite(values).all()
    return Solution(values, q_values, q_values.argmax(1), sweeps, converged)


def _average(probabilities: jax.Array, q_values: jax.Array) -> jax.Array:
    return jnp.sum(probabilities * q_values, 1)


def _probabilities(mdp: FiniteMDP, policy: jax.Array) -> jax.Array:
    policy = jnp.asarray(policy)
    table = (mdp.num_states, mdp.num_actions)
    if policy.shape == table:
        return policy
    if policy.shape == table[:1] and jnp.issubdtype(policy.dtype, jnp.integer):
        # An action that does not exist gives NaN, and so a solution that has not converged.
        return jnp.take(jnp.eye(mdp.num_actions), policy, axis=0, mode="fill")
    raise InputError(
        f"policy is {policy.dtype}{list(policy.shape)}; give integer actions "
        f"{list(table[:1])} or probabilities {list(table)}."
    )


def _by_outcome(
    mdp: FiniteMDP, features: jax.Array, discounts: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Features with an outcome axis, and discounts with a feature axis."""
    features, shape = jnp.asarray(features), mdp.successors.shape
    if features.shape[:-1] not in (shape, shape[:2]):
        raise InputError(
            f"features has shape {features.shape}; give {shape[:2]} or {shape}, "
            "followed by the number of features."
        )
    count, discounts = features.shape[-1], jnp.asarray(discounts)
    if discounts.shape not in ((), (count,), (*shape, count)):
        raise InputError(
            f"discounts has shape {discounts.shape}; give (), {(count,)} or {(*shape, count)}."
        )
    features = features.reshape(*shape[:2], -1, count)
    return features, jnp.broadcast_to(discounts, discounts.shape or (count,))
