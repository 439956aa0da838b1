"""What only shows in play: undeclared observations, and wrappers that keep statistics.

Both are looked for in a few random steps, and only where the user's own code is involved.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax._jax.keys import Stream, is_key, stream_key
from espjax.envs import wrapping
from espjax.envs.adapter import hosting
from espjax.envs.adapter.time_limits import modernized
from espjax.envs.features import Feature
from espjax.errors import InputError
from espjax.types import PyTree, Transition

if TYPE_CHECKING:
    from espjax.envs.adapter.env import Env, EnvBatch

# A trial runs once and briefly, so optimizing it would only take time.
_quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def relies_on_declaration(env: "Env") -> bool:
    """Whether agents would misread an observation that is not as the environment declares."""
    as_bits = env.layout.dtype == bool and any(part.dtype != bool for part in env.layout.parts)
    is_users = not wrapping.is_all_built_in(env.gymnax) or hosting.is_hosted(env.gymnax)
    return bool(env.spec.num_states or as_bits) and is_users


def breaks_declaration(env: "Env", observation: PyTree) -> jax.Array:
    """Whether an observation has no row in a table of states, or would not survive as bits."""
    broken = jnp.bool_(False)
    if env.spec.num_states:
        index = _state_number(env, env.layout.encode(observation))
        broken |= (index < 0) | (index >= env.spec.num_states) | (index % 1 != 0)
    if env.layout.dtype == bool:
        for part in jax.tree.leaves(observation):
            broken |= jnp.any((part != 0) & (part != 1))
    return broken.reshape(())


def check_observations(env: "Env") -> None:
    """Raise `InputError` if random play meets an observation that breaks a declaration."""
    if not relies_on_declaration(env):
        return
    # A terminal observation is never read, so it may be anything.
    watch = (
        Feature("before", lambda step: breaks_declaration(env, step.observation)),
        Feature("after", lambda s: ~s.terminated & breaks_declaration(env, s.next_observation)),
    )

    def play(env: "Env") -> Transition:
        key = stream_key(0, Stream.INSPECT)
        return _play(env, key, env.reset(key, 32), 32)[1]

    steps = _quick_jit(play)(env.replace(features=watch))
    broken = np.asarray(steps.features, bool)
    if not broken.any():
        return
    if not env.spec.num_states:
        raise InputError(
            f"{env.name} declares binary_observations, but gives values other than 0 and 1; set "
            "binary_observations = False."
        )
    seen = np.stack([steps.observation, steps.next_observation], axis=2)[broken][0]
    if env.simulator:
        raise InputError(
            f"{env.name} gives the observation {seen}, which is not in its observation_space, "
            f"{env.simulator.observation_space}; make that cover it."
        )
    raise InputError(
        f"{env.name} gives the state number {_state_number(env, jnp.asarray(seen))}, but declares "
        f"the states 0 to {env.spec.num_states - 1}; number them from 0, and make its Discrete "
        "space or num_states cover them all."
    )


def keeps_statistics(env: "Env") -> bool:
    """Whether a wrapper lets earlier episodes change what later ones observe or earn.

    The same episode is played twice, with others in between. Both times it follows the same
    episode, so a short memory, such as that of a frame stack, makes no difference.
    """
    if env.form.episode_leaves is None:
        return False

    def episode(env: "Env", position: "EnvBatch", seed: jax.Array) -> tuple["EnvBatch", tuple]:
        key = stream_key(seed, Stream.INSPECT)
        position, steps = _play(env, key, env.restart(key, position, 4), 8)
        return position, (steps.observation, steps.reward)

    def episodes(env: "Env") -> tuple:
        first, seeds = env.reset(stream_key(0, Stream.INSPECT), 4), jnp.array([1, 2, 3, 1, 2])
        return jax.lax.scan(functools.partial(episode, env), first, seeds)[1]

    changes = {"keeps_statistics": True, "unshaped": True, "features": ()}
    played = _quick_jit(episodes)(env.replace(gymnax=_around_noise(env.gymnax), **changes))
    return not all(np.array_equal(part[1], part[4], equal_nan=True) for part in played)


def _around_noise(env: Any) -> Any:
    """The same wrappers, around noise with the shapes of their environment's steps.

    Real dynamics, such as a robot's, could take most of a minute to compile.
    """
    if name := wrapping.inner_name(env):
        return wrapping.rebuilt(env, **{name: _around_noise(vars(env)[name])})
    shapes: dict[str, PyTree] = {}

    def noise(method: str, key: jax.Array, *arguments: Any, **named: Any) -> PyTree:
        if method not in shapes:
            real = getattr(modernized(env), method)
            shapes[method] = jax.eval_shape(lambda: real(key, *arguments, **named))
        phase = 100 * jax.random.uniform(key)

        def fill(like: jax.ShapeDtypeStruct) -> jax.Array:
            if is_key(like):
                return jnp.zeros_like(like)
            wave = jnp.sin(phase * jnp.arange(1, like.size + 1)).reshape(like.shape)
            return (1 + wave).astype(like.dtype)

        return jax.tree.map(fill, shapes[method])

    def step_env(*arguments: Any, **named: Any) -> tuple:
        observation, state, reward, _, info = noise("step_env", *arguments, **named)
        return observation, state, reward, False, info

    reset_env = functools.partial(noise, "reset_env")
    return wrapping.rebuilt(env, step_env=step_env, reset_env=reset_env, costly_reset=False)


def _state_number(env: "Env", array: jax.Array) -> jax.Array:
    index: Any = env.spec.state_index
    return array if index is jnp.int32 else jnp.asarray(index(array))  # a cast would hide fractions


def _play(
    env: "Env", key: jax.Array, position: "EnvBatch", length: int
) -> tuple["EnvBatch", Transition]:
    """Take random legal actions. The transitions are [length, envs]."""
    spec, count = env.spec, len(position.observation)

    def step(position: "EnvBatch", key: jax.Array) -> tuple["EnvBatch", Transition]:
        action_key, step_key = jax.random.split(key)
        if spec.discrete:
            scores = jax.random.uniform(action_key, (count, spec.num_actions))
            legal = spec.legal(position.observation, position.mask)
            action = jnp.argmax(scores if legal is None else scores + legal, axis=-1)
        else:
            action = jax.random.normal(action_key, (count, len(spec.action_low)))
        return env.step(step_key, position, action)

    return jax.lax.scan(step, position, jax.random.split(key, length))
