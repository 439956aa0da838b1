"""Any function, or an agent from your own loop, as a run that can be explained and audited."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import numpy as np

from espjax import presets
from espjax._jax.keys import standard_key
from espjax.agents import Agent, AgentState
from espjax.agents.base import over_batch
from espjax.envs import Env
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.explanations.explainer import Features
from espjax.policies import choosers
from espjax.runs import Run
from espjax.settings import Rule


class FixedPolicy(Agent):
    """An agent that only acts."""

    # From a key and one observation to an action. Only if it `is_random` does it read the key.
    choose: Callable[[Any, jax.Array], jax.Array] = flax.struct.field(
        pytree_node=False, default=None
    )
    is_random: bool = flax.struct.field(pytree_node=False, default=False)
    seconds: float = flax.struct.field(pytree_node=False, default=0.0)  # of an action, in Python

    def greedy(
        self, state: AgentState, observation: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        if self.is_random:
            raise InputError(
                "This policy takes a random key, so it has no single action to give or export; "
                "call the function itself."
            )
        return self.act(state, None, observation)

    def act(self, state: Any, key: Any, observation: jax.Array, mask: Any = None) -> jax.Array:
        def choose(batch: jax.Array, _: Any) -> jax.Array:
            keys = jax.random.split(standard_key(key), len(batch)) if self.is_random else None
            return jax.vmap(self.choose)(keys, batch)

        return over_batch(choose, state.spec, observation)


def from_policy(
    policy: Any,
    env: Any,
    params: Any = None,
    features: Features = None,
    *,
    discount: float = 0.99,
    normalize: Any = None,
) -> Run:
    """A run whose actions are `policy`'s. Its explanations are post hoc.

    Args:
        policy: `f(observation)`, or `f(key, observation)` if it is random. It takes one observation
            as the environment gives it, and returns an action or a tuple that starts with one.
            It may be written in JAX or in plain Python. Or it is a model with Stable-Baselines3's
            `predict`, whose deterministic actions are taken.
        env: As for `espjax.preset`, or an experiment's `env`.
        params: The environment's parameters, if not its defaults.
        features: A set's name or a list. By default the environment's first set.
        discount: The discount of the reward, and of features without their own.
        normalize: The `VecNormalize` that a model was trained in, or False if it saw observations
            as they are. By default, the one that the model holds.

    Returns:
        A run to explain, audit or evaluate. It has no weights, and cannot train.
    """
    if not (callable(policy) or hasattr(policy, "predict")):
        raise InputError(f"policy={policy!r} is not a function from an observation to an action.")
    discount = Rule(float, low=0, high=1).read("discount", discount)
    experiment = _experiment(env, params, features)
    agent = FixedPolicy(
        discount=discount, **choosers.of(policy, experiment.env, normalize)._asdict()
    )
    experiment = dataclasses.replace(experiment, agent=agent, algorithm="policy")
    return Run(0, 0, 0, experiment, AgentState.start(experiment.env.spec, None, None))


def from_agent(
    agent: Agent, state: Any, env: Any, params: Any = None, features: Features = None
) -> Run:
    """A run of an agent that you trained in your own loop. It needs no folder.

    Args:
        state: What `agent.update` last returned, for one seed.
        env: As for `espjax.preset`, or an `espjax.envs.Env`.
        params: The environment's parameters, if not its defaults.
        features: A set's name or a list. An ESP agent needs those that it was trained on.

    Returns:
        A run to explain, audit, evaluate or export.
    """
    if not isinstance(agent, Agent) or not isinstance(state, AgentState):
        raise InputError("from_agent takes an agent, then the state from its `init` or `update`.")
    if np.ndim(state.updates):
        raise InputError(
            f"This state holds {np.size(state.updates)} seeds; pick one with "
            "jax.tree.map(lambda array: array[0], state)."
        )
    experiment = _experiment(env, params, features)
    known, given = state.spec, experiment.env.spec
    fields = ["observation_shape", "num_actions", "action_low", "action_high"]
    for field in fields + ["feature_names"] * agent.uses_features:
        if not np.array_equal(getattr(known, field), getattr(given, field)):
            raise InputError(
                f"The agent was made for {field}={getattr(known, field)}, but this task has "
                f"{getattr(given, field)}; give the environment and features that it trained on."
            )
    return Run(0, 0, 0, dataclasses.replace(experiment, agent=agent, algorithm=""), state)


def _experiment(env: Any, params: Any, features: Features) -> Experiment:
    """An experiment on this task. A run needs its loop, though it never trains."""
    experiment = presets.blank("dqn", env.gymnax if isinstance(env, Env) else env, params)
    task = env if isinstance(env, Env) and params is None else experiment.env
    if features is not None or not task.features:
        task = task.set({"features": "default" if features is None else features})
    return dataclasses.replace(experiment, env=task, made_of=())
