"""Any function as a run, so that it can be explained and audited."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from espjax import presets
from espjax.agents import Agent, AgentState
from espjax.agents.base import over_batch
from espjax.envs import Env
from espjax.errors import InputError
from espjax.explanations.explainer import Features
from espjax.runs import Run
from espjax.settings import Rule


class FixedPolicy(Agent):
    """An agent that only acts."""

    choose: Callable[[jax.Array], jax.Array] = flax.struct.field(pytree_node=False, default=None)

    def greedy(
        self, state: AgentState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return over_batch(lambda batch, _: jax.vmap(self.choose)(batch), state.spec, observation)

    def act(
        self, state: Any, key: jax.Array, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return self.greedy(state, observation)


def from_policy(
    policy: Callable[[Any], Any],
    env: Any,
    params: Any = None,
    features: Features = None,
    *,
    discount: float = 0.99,
) -> Run:
    """A run whose actions are `policy`'s. Its explanations are post hoc.

    Args:
        policy: From one observation, as the environment gives it, to the number of an action.
            JAX must be able to trace it.
        env: As for `espjax.preset`, or an experiment's `env`.
        params: The environment's parameters, if not its defaults.
        features: A set's name or a list. By default the environment's first set.
        discount: The discount of the reward, and of features without their own.

    Returns:
        A run to explain, audit, evaluate or export. It has no weights, and cannot train.
    """
    if not callable(policy):
        raise InputError(f"policy={policy!r} is not a function from an observation to an action.")
    # A run has a loop, though this one never trains.
    experiment = presets.blank("dqn", env.gymnax if isinstance(env, Env) else env, params)
    task = env if isinstance(env, Env) and params is None else experiment.env
    if not task.spec.discrete:
        raise InputError(f"{task.name} has continuous actions; from_policy needs discrete ones.")
    if features is not None or not task.features:
        task = task.set({"features": "default" if features is None else features})
    discount = Rule(float, low=0, high=1).read("discount", discount)
    agent = FixedPolicy(discount=discount, choose=_on_flat_observations(policy, task))
    experiment = dataclasses.replace(
        experiment, agent=agent, env=task, algorithm="policy", made_of=()
    )
    return Run(0, 0, 0, experiment, AgentState.start(task.spec, None, None))


def _on_flat_observations(policy: Callable[[Any], Any], env: Env) -> Callable[[jax.Array], Any]:
    """Agents read one array, but `policy` was written for the environment's own observations."""
    like = env.layout.like
    try:
        action = jax.eval_shape(lambda observation: jnp.asarray(policy(observation)), like)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "JAX cannot trace this policy. Write it with jax.numpy, and with jnp.where in place of "
            f"if: {str(error).splitlines()[0]}"
        ) from error
    if action.size != 1 or action.dtype.kind not in "biu":
        raise InputError(
            f"The policy gives {action.dtype} of shape {action.shape} for one observation; "
            "return the number of one action, as an integer."
        )

    def choose(observation: jax.Array) -> jax.Array:
        action = policy(env.layout.decode(observation))
        return jnp.asarray(action).astype(jnp.int32).reshape(())

    return choose
