"""Any function, or an agent from your own loop, as a run that can be explained and audited."""

import contextlib
import dataclasses
import gc
import inspect
import os
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax import presets
from espjax._jax.keys import is_key, standard_key
from espjax.agents import Agent, AgentState
from espjax.agents.base import over_batch
from espjax.envs import Env
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.explanations.explainer import Features
from espjax.runs import Run
from espjax.settings import Rule

_GENERATORS = np.random.BitGenerator, np.random.RandomState, random.Random


class FixedPolicy(Agent):
    """An agent that only acts."""

    # From a key and one observation to an action. Only if it `is_random` does it read the key.
    choose: Callable[[Any, jax.Array], jax.Array] = flax.struct.field(
        pytree_node=False, default=None
    )
    is_random: bool = flax.struct.field(pytree_node=False, default=False)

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
    policy: Callable[..., Any],
    env: Any,
    params: Any = None,
    features: Features = None,
    *,
    discount: float = 0.99,
) -> Run:
    """A run whose actions are `policy`'s. Its explanations are post hoc.

    Args:
        policy: `f(observation)`, or `f(key, observation)` if it is random. It takes one observation
            as the environment gives it, and returns an action or a tuple that starts with one.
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
    experiment, is_random = _experiment(env, params, features), _takes_key(policy)
    discount = Rule(float, low=0, high=1).read("discount", discount)
    choose = _checked(policy if is_random else lambda _, seen: policy(seen), experiment.env)
    agent = FixedPolicy(discount=discount, choose=choose, is_random=is_random)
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


def _takes_key(policy: Callable) -> bool:
    try:
        parameters = inspect.signature(policy).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return False
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [p.name for p in parameters if p.kind in positional and p.default is p.empty]
    if len(needed) > 2 or (len(needed) == 2 and needed[1] in ("key", "rng")):
        raise InputError(
            f"The policy takes ({', '.join(needed)}); it must take (observation) or "
            "(key, observation)."
        )
    return len(needed) == 2


def _checked(policy: Callable[[Any, Any], Any], env: Env) -> Callable[[Any, jax.Array], jax.Array]:
    """The policy on the flat observations that agents read, once it is seen to be pure."""
    spec = env.spec
    size, kinds = (1, "biu") if spec.discrete else (len(spec.action_low), "biuf")

    def choose(key: Any, observation: jax.Array) -> jax.Array:
        result = policy(key, env.layout.decode(observation))
        # A tuple is an action and some extras, unless it is just the parts of a continuous action.
        if (
            isinstance(result, tuple)
            and result
            and (len(result) != size or np.size(result[0]) != 1)
        ):
            result = result[0]
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | list | tuple):
            raise InputError(f"The policy returns {result!r:.60}, which is not an action.")
        action = jnp.asarray(result)
        if action.size != size or action.dtype.kind not in kinds:
            wanted = (
                "the number of one action, as an integer"
                if spec.discrete
                else f"an array of size {size}"
            )
            raise InputError(
                f"The policy gives {action.dtype} of shape {action.shape} for one observation; "
                f"return {wanted}."
            )
        return action.astype(jnp.int32).reshape(()) if spec.discrete else action.astype("f").ravel()

    def traced() -> tuple:
        # A new function each time, or JAX would reuse its trace.
        like = jax.ShapeDtypeStruct(env.layout.shape, env.layout.dtype)
        program = jax.make_jaxpr(lambda *inputs: choose(*inputs))(
            jax.eval_shape(jax.random.key, 0), like
        )
        if any(isinstance(x, jax.core.Tracer) for x in program.consts):  # kept from the last call
            return ()
        arrays = [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in program.consts]
        return re.sub("0x[0-9a-f]+", "", str(program)), [array.tobytes() for array in arrays]

    try:
        with _random_draws() as draws:
            first = traced()
        is_pure = not draws and traced() == first
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "JAX cannot trace this policy. Write it with jax.numpy, and with jnp.where in place of "
            f"if: {str(error).splitlines()[0]}"
        ) from error
    except jax.errors.UnexpectedTracerError:  # it keeps a key between calls
        is_pure = False
    if not is_pure:
        raise InputError(
            "This policy draws its own random numbers or keeps a state, which JAX would freeze at "
            "their first values. Write it as f(key, observation), and draw with jax.random."
        )
    return choose


@contextlib.contextmanager
def _random_draws() -> Iterator[list[Any]]:
    """Gives a list, which afterwards holds what Python's and NumPy's generators were asked for.

    Calling a function twice would not show them, as a rare random action seldom changes its result.
    """
    draws: list[Any] = []

    def watch(_: Any, event: str, function: Any) -> None:
        if event == "c_call" and function is os.urandom:  # a new generator asks for a seed
            draws.append(function)

    shared = [np.random.get_bit_generator(), random.random.__self__]  # type: ignore[attr-defined]
    generators = shared + [each for each in gc.get_objects() if issubclass(type(each), _GENERATORS)]
    generators = [each for each in generators if not isinstance(each, random.SystemRandom)]
    before, profiler = list(map(pickle.dumps, generators)), sys.getprofile()
    if profiler is None:  # a user's profiler is left alone
        sys.setprofile(watch)
    try:
        yield draws
    finally:
        if profiler is None:
            sys.setprofile(None)
    draws += [
        each for each, state in zip(generators, before, strict=True) if pickle.dumps(each) != state
    ]
