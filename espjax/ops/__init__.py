"""Array-in, array-out mathematics. Everything here works under `jit` and `vmap`."""

from espjax._jax.batches import map_where
from espjax._jax.bit_width import in_32_bits
from espjax._jax.keys import fast_key
from espjax.ops.attribution import integrated_gradients
from espjax.ops.distributions import Categorical, Distribution, Gaussian, Squashed
from espjax.ops.episodes import episode_ages, episode_returns, episode_starts, next_actions
from espjax.ops.exploration import (
    best,
    boltzmann,
    draw,
    epsilon_chances,
    epsilon_greedy,
    linear_schedule,
    select,
    soft_value,
)
from espjax.ops.importance import effective_sample_size, importance_estimate
from espjax.ops.losses import (
    Bounds,
    adapt_penalty,
    clipped_objective,
    copy,
    discounted_sums,
    generalized_advantages,
    gvf_target,
    lambda_returns,
    n_step_return,
    penalized_objective,
    retrace_returns,
    retrace_traces,
    standardized,
    td_loss,
    td_target,
    update_target,
)
from espjax.ops.moments import Moments
from espjax.ops.piecewise import relu_integrated_gradients
from espjax.ops.planning import (
    action_values,
    gvf_fixed_point,
    gvf_operator,
    policy_evaluation,
    policy_iteration,
    value_iteration,
)
from espjax.ops.preferences import (
    oracle_preferences,
    preference_disagreement,
    preference_logits,
    preference_loss,
)
from espjax.ops.regression import Regression
from espjax.ops.sufficiency import msx, msx_minus
from espjax.ops.tables import monte_carlo_estimate, table_step, td_estimate
from espjax.ops.trust_region import line_search, natural_step

__all__ = [
    "Bounds",
    "Categorical",
    "Distribution",
    "Gaussian",
    "Moments",
    "Regression",
    "Squashed",
    "action_values",
    "adapt_penalty",
    "best",
    "boltzmann",
    "clipped_objective",
    "copy",
    "discounted_sums",
    "draw",
    "effective_sample_size",
    "episode_ages",
    "episode_returns",
    "episode_starts",
    "epsilon_chances",
    "epsilon_greedy",
    "fast_key",
    "generalized_advantages",
    "gvf_fixed_point",
    "gvf_operator",
    "gvf_target",
    "importance_estimate",
    "in_32_bits",
    "integrated_gradients",
    "lambda_returns",
    "line_search",
    "linear_schedule",
    "map_where",
    "monte_carlo_estimate",
    "msx",
    "msx_minus",
    "n_step_return",
    "natural_step",
    "next_actions",
    "oracle_preferences",
    "penalized_objective",
    "policy_evaluation",
    "policy_iteration",
    "preference_disagreement",
    "preference_logits",
    "preference_loss",
    "relu_integrated_gradients",
    "retrace_returns",
    "retrace_traces",
    "select",
    "soft_value",
    "standardized",
    "table_step",
    "td_estimate",
    "td_loss",
    "td_target",
    "update_target",
    "value_iteration",
]
