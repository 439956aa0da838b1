"""A user's policy as a function that JAX can compile around, whatever it is written in."""

import contextlib
import gc
import inspect
import os
import pickle
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax import host
from espjax._jax.keys import is_key
from espjax.envs import Env
from espjax.envs.adapter import actions
from espjax.errors import InputError
from espjax.simulators import spaces

_GENERATORS = np.random.BitGenerator, np.random.RandomState, random.Random
_TRIED = 16  # observations on which a policy in Python is tried and timed
# From keys [rows, 2] and the agents' observations [rows, ...] to the actions' numbers [rows, size].
OnRows = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Chooser(NamedTuple):
    """The fields of a `FixedPolicy`."""

    choose: Callable[[Any, jax.Array], jax.Array]
    is_random: bool
    seconds: float = 0.0


def of(policy: Any, env: Env, normalize: Any) -> Chooser:
    """See `espjax.from_policy`."""
    if hasattr(policy, "predict"):
        return _in_python(_of_model(policy, env, normalize), env, is_random=False)
    if normalize is not None:
        raise InputError("normalize is for a model with `predict`; let the function normalize.")
    is_random = _takes_key(policy)
    keyed = policy if is_random else lambda _, observation: policy(observation)

    def choose(key: Any, observation: jax.Array) -> jax.Array:
        return _chosen(env, _numbers(env, keyed(key, env.layout.decode(observation)), jnp))

    try:
        is_pure = _traces_purely(choose, env)
    except InputError:
        raise
    except Exception:  # If the fault is not that JAX is tracing it, a plain call will show it too.
        is_pure = None
    if is_pure is None:
        return _in_python(_row_by_row(keyed, env), env, is_random)
    if not is_pure:
        raise _impure()
    return Chooser(choose, is_random)


def _takes_key(policy: Callable) -> bool:
    if callable(forward := getattr(policy, "forward", None)):  # as a torch module has
        policy = forward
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


def _numbers(env: Env, result: Any, xp: Any) -> Any:
    """All the numbers of the one action that a policy returned."""
    space, size = env.action_space, len(env.spec.action_low) or 1
    if spaces.is_nest(space) or (env.spec.discrete and not spaces.is_single(space)):
        size = spaces.size(space)
    # A tuple is an action and some extras, unless it is just the parts of one action.
    if isinstance(result, tuple) and result and _size(result) != size:
        result = result[0]
    if _size(result) is None:
        raise InputError(f"The policy returns {result!r:.60}, which is not an action.")
    leaves = [xp.asarray(leaf) for leaf in jax.tree.leaves(result)]
    numbers = xp.concatenate([leaf.ravel() for leaf in leaves])
    if len(numbers) != size or (spaces.is_single(space) and numbers.dtype.kind not in "biu"):
        wanted = "the number of one action, as an integer"
        shape = leaves[0].shape if len(leaves) == 1 else numbers.shape
        raise InputError(
            f"The policy gives {numbers.dtype} of shape {shape} for one observation; "
            f"return {wanted if spaces.is_single(space) else f'an array of size {size}'}."
        )
    return numbers


def _size(tree: Any) -> int | None:
    """How many numbers it holds, or None if it holds anything else."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None)
    if leaves and all(isinstance(x, int | float) or hasattr(x, "__array__") for x in leaves):
        return sum(int(np.prod(np.shape(leaf))) for leaf in leaves)
    return None


def _chosen(env: Env, numbers: jax.Array) -> jax.Array:
    """The agent's form of an action. One that does not exist is reported where it is played."""
    if spaces.is_single(env.action_space):
        return numbers[0].astype(jnp.int32) - env.first_action
    return actions.chosen(env.action_space, numbers.astype("f"))


def _traces_purely(choose: Callable, env: Env) -> bool:
    """Whether it neither draws its own random numbers nor keeps a state, which JAX would freeze."""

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
        return not draws and traced() == first
    except jax.errors.UnexpectedTracerError:  # it keeps a key between calls
        return False


def _row_by_row(policy: Callable[[Any, Any], Any], env: Env) -> OnRows:
    space = env.action_space
    is_single = spaces.is_single(space)

    def one(key: np.ndarray, observation: np.ndarray) -> Any:
        result = policy(key, _as_observed(env, observation))
        is_number = is_single and isinstance(result, int | np.integer)  # which needs no checks
        return (result,) if is_number else _numbers(env, result, np)

    return lambda keys, observations: np.array([*map(one, keys.copy(), observations.copy())], "f")


def _as_observed(env: Env, observation: np.ndarray) -> Any:
    """An observation as the environment gives it. A lone number can be a dictionary's key."""
    if env.layout.is_array:
        return observation
    return jax.tree.map(lambda part: part[()], env.layout.decode(observation))


def _of_model(model: Any, env: Env, normalize: Any) -> OnRows:
    """A model with Stable-Baselines3's `predict`, which takes a whole batch."""
    if "action_masks" in inspect.signature(model.predict).parameters:
        raise InputError(
            "This model needs action masks. Give a function that works them out from the "
            "observation, and passes them to `predict`."
        )
    if normalize is None and hasattr(model, "get_vec_normalize_env"):
        normalize = model.get_vec_normalize_env()
        # Only an on-policy model keeps these apart just when it is trained in a VecNormalize.
        if (
            normalize is None
            and hasattr(model, "rollout_buffer")
            and model._last_original_obs is not None
        ):
            raise InputError(
                "This model was trained in a VecNormalize, whose statistics it does not hold. Give "
                "normalize=VecNormalize.load(PATH, venv), or normalize=False if it had "
                "norm_obs=False."
            )
    if normalize and not hasattr(normalize, "normalize_obs"):
        raise InputError(f"normalize={normalize!r:.60} is not a VecNormalize; load it first.")

    def predict(_: np.ndarray, observations: np.ndarray) -> np.ndarray:
        batch: Any = observations.copy()
        if not env.layout.is_array:
            batch = jax.tree.map(lambda *parts: np.stack(parts), *map(env.layout.decode, batch))
        chosen, memory = model.predict(
            normalize.normalize_obs(batch) if normalize else batch, deterministic=True
        )
        if memory is not None:
            raise InputError("This model remembers its episode, which from_policy cannot follow.")
        chosen = np.asarray(chosen).reshape(len(observations), -1)
        _numbers(env, chosen[0], np)
        return chosen.astype("f")

    return predict


def _in_python(on_rows: OnRows, env: Env, is_random: bool) -> Chooser:
    """It is called on the host, for every action, once it is seen to be pure."""
    with host.original_errors():
        observations = np.asarray(env.reset(jax.random.key(0), _TRIED).observation)
    keys = np.arange(2 * _TRIED, dtype=np.uint32).reshape(-1, 2)
    on_rows(keys, observations)  # A first call may build or compile something.
    with _random_draws() as draws:
        first = on_rows(keys, observations)
    began, again = time.perf_counter(), on_rows(keys[::-1], observations[::-1])[::-1]
    seconds = (time.perf_counter() - began) / _TRIED
    if draws or not np.allclose(first, again, 1e-3, 1e-5, equal_nan=True):
        raise _impure()
    like = [jax.ShapeDtypeStruct(first.shape[1:], jnp.float32)]

    def choose(key: Any, observation: jax.Array) -> jax.Array:
        words = jax.random.bits(key, (2,), jnp.uint32) if is_random else jnp.zeros(2, jnp.uint32)
        return _chosen(env, host.call(lambda *rows: [on_rows(*rows)], like, words, observation)[0])

    return Chooser(choose, is_random, seconds)


def _impure() -> InputError:
    return InputError(
        "This policy draws its own random numbers or keeps a state, so its actions cannot be "
        "played again. Write it as f(key, observation), and draw with jax.random, or from "
        "np.random.default_rng(key)."
    )


@contextlib.contextmanager
def _random_draws() -> Iterator[list[Any]]:
    """Gives a list, which afterwards holds the Python, NumPy and torch generators that drew.

    Calling a function twice would not show them, as a rare random action seldom changes its result.
    """
    draws: list[Any] = []

    def watch(_: Any, event: str, function: Any) -> None:
        if event == "c_call" and function is os.urandom:  # a new generator asks for a seed
            draws.append(function)

    def states() -> list[bytes]:
        torch = sys.modules.get("torch")
        of_torch = torch.get_rng_state().numpy().tobytes() if torch else b""
        return [*map(pickle.dumps, generators), of_torch]

    shared = [np.random.get_bit_generator(), random.random.__self__]  # type: ignore[attr-defined]
    generators = shared + [each for each in gc.get_objects() if issubclass(type(each), _GENERATORS)]
    generators = [each for each in generators if not isinstance(each, random.SystemRandom)]
    before, profiler = states(), sys.getprofile()
    if profiler is None:  # a user's profiler is left alone
        sys.setprofile(watch)
    try:
        yield draws
    finally:
        if profiler is None:
            sys.setprofile(None)
    draws += [now for now, then in zip(states(), before, strict=True) if now != then]
