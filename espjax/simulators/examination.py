"""Finding out how a simulator behaves, from a few hundred random steps, before it is relied on."""

import contextlib
import copy
import dataclasses
import inspect
import numbers
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from espjax.errors import InputError
from espjax.simulators import spaces
from espjax.simulators.simulator import (
    FLAGS,
    GENERATORS,
    Blueprint,
    Simulator,
    layers,
    native_actions,
    time_limit,
)

_STEPS, _FEW_STEPS = 200, 40
_LARGEST_INFO = 256  # numbers in one entry of `info`; a larger one is left out
_DEPTH = 3  # of the attributes among which generators are looked for
_NORMALIZERS = gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward
_DECLARED = ("action_names", "observation_names", "feature_sets", "finite_horizon")


class Findings(NamedTuple):
    """What is known of a kind of simulator."""

    blueprint: Blueprint
    kind: type  # the class inside any wrappers
    description: str  # its class, its arguments and its wrappers, the same in every process
    observation_space: Any
    action_space: Any
    limit: int | None  # of its TimeLimit
    declared: dict[str, Any]  # the optional attributes that it has
    can_render: bool
    outcomes: np.ndarray  # of `probe`
    seconds: float  # that a step takes
    unrepeatable: str  # why it does not repeat from its seed; empty if it does


def examine(make: Callable[[], Any]) -> Findings:
    """Raises `InputError` if the simulator cannot be trained on."""
    with contextlib.ExitStack() as stack:
        env, twin = (stack.enter_context(_checked(make())) for _ in range(2))
        if env.unwrapped is twin.unwrapped:
            raise InputError(
                "The function returns the same environment at every call, but several are "
                "stepped side by side; let it make a new one each time."
            )
        description, limiter = _description(env), time_limit(env)
        limit = limiter and limiter._max_episode_steps
        blueprint, shared = _blueprint(make, env), _shared_states()
        outcomes, unrepeatable = probe(first := Simulator(blueprint, env)), ""
        draws_shared = shared != _shared_states()
        if not _same(outcomes, probe(second := Simulator(blueprint, twin))):
            unrepeatable = _cause(draws_shared)
        elif _copies_go_on_alike(second):
            blueprint = dataclasses.replace(blueprint, can_copy=True)
        core = env.unwrapped
        return Findings(
            blueprint,
            type(core),
            description,
            env.observation_space,
            env.action_space,
            limit,
            {name: env.get_wrapper_attr(name) for name in _DECLARED if env.has_wrapper_attr(name)},
            "rgb_array" in core.metadata.get("render_modes", ()),
            outcomes,
            _seconds(first),
            unrepeatable,
        )


def probe(simulator: Simulator) -> np.ndarray:
    """The rewards, flags and observations of fixed random steps, over several episodes."""
    return np.array([*_play(simulator, 0, _STEPS)])[
        :, : FLAGS + simulator.blueprint.observation_size
    ]


def _play(simulator: Simulator, seed: int, steps: int, resets: bool = True) -> Iterator[np.ndarray]:
    """The outcome of each reset and step. Without `resets`, it goes on to the episode's end."""
    generator, space = np.random.default_rng(seed), simulator.env.action_space
    low, high = np.nan_to_num(spaces.bounds(space), posinf=1, neginf=-1)
    is_whole = spaces.is_whole(space)
    drawn = generator.uniform(low, np.maximum(low, high) + is_whole, (steps, len(low)))
    ended = resets
    for action in native_actions(space, np.where(is_whole, np.floor(drawn), drawn)):
        outcome, noise = np.zeros(simulator.blueprint.size, "f"), int(generator.integers(2**32))
        if not ended:
            simulator.step(noise, action, outcome)
        elif resets:
            simulator.reset(noise, outcome)
        else:
            return
        ended = bool(outcome[1:FLAGS].any())
        yield outcome


def _seconds(simulator: Simulator) -> float:
    """The median time of a step, which other work on the machine hardly changes."""
    times, step = [], simulator.step

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        step(*arguments)
        times.append(time.perf_counter() - began)

    simulator.step = timed  # type: ignore[assignment]
    [*_play(simulator, 4, _FEW_STEPS)]
    return float(np.median(times))


def _checked(env: Any) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"The function returns {env!r:.60}, which is no Gymnasium environment.")
    for layer in (layer for layer in layers(env) if isinstance(layer, _NORMALIZERS)):
        env.close()
        raise InputError(
            f"{type(layer).__name__} keeps running statistics, which a stored policy would lack. "
            "Leave it out: agents standardize observations and rewards themselves."
        )
    return env


def _blueprint(make: Callable[[], Any], env: gymnasium.Env) -> Blueprint:
    """See what its steps report, where it keeps generators, and what its time limit counts."""
    size, limiter = spaces.size(env.observation_space), time_limit(env)
    simulator = Simulator(Blueprint(make, size, {}, (), lifts_limit=False), env)
    shapes: dict[str, set] = {}
    steps, counts_steps = 0, limiter is not None
    for outcome in _play(simulator, 1, _STEPS):
        for name, value in simulator.info.items():
            if isinstance(name, str) and value is not None:
                shapes.setdefault(name, set()).add(_shape(value))
        # A wrapper around the limit may take several steps for each of ours.
        counts_steps = counts_steps and limiter._elapsed_steps == steps
        steps = 0 if outcome[1:FLAGS].any() else steps + 1
    info = {
        name: one for name, (one, *more) in sorted(shapes.items()) if one is not None and not more
    }
    owners = (("env." * depth, layer) for depth, layer in enumerate(layers(env)))
    seen = {id(env.unwrapped.np_random), *map(id, layers(env))}
    paths = [path for prefix, layer in owners for path in _generators(layer, prefix, seen, _DEPTH)]
    return Blueprint(make, size, info, tuple(paths), counts_steps)


def _shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a number or of a small array of numbers, and None for anything else."""
    if isinstance(value, list | tuple) and all(isinstance(x, numbers.Real) for x in value):
        value = np.array(value)
    if not isinstance(value, numbers.Real | np.ndarray | np.generic):
        return None
    array = np.asarray(value)
    return array.shape if array.dtype.kind in "biuf" and 0 < array.size <= _LARGEST_INFO else None


def _generators(owner: Any, prefix: str, seen: set[int], depth: int) -> Iterator[str]:
    """The paths of the random generators among an object's attributes, and among theirs."""
    for name, value in vars(owner).items():
        if id(value) in seen or callable(value) or inspect.ismodule(value):
            continue
        seen.add(id(value))
        if isinstance(value, GENERATORS):
            yield prefix + name
        elif depth > 1 and hasattr(value, "__dict__"):
            yield from _generators(value, f"{prefix}{name}.", seen, depth - 1)


def _copies_go_on_alike(simulator: Simulator) -> bool:
    """Box2D's and MuJoCo's environments let themselves be copied, but lose their state."""

    def begin() -> None:
        if [*_play(simulator, 2, 2)][-1][1:FLAGS].any():
            [*_play(simulator, 2, 1)]  # The first step ended the episode, so only reset.

    def go_on(each: Simulator) -> np.ndarray:
        return np.array([*_play(each, 3, _FEW_STEPS, resets=False)])

    begin()
    expected = go_on(simulator)
    begin()
    try:
        with (copied := copy.deepcopy(simulator)).env:
            return _same(go_on(copied), expected) and _same(go_on(simulator), expected)
    except Exception:  # It holds something that cannot be copied, so it is replayed instead.
        return False


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)


def _shared_states() -> tuple:
    return random.getstate(), repr(np.random.get_state(legacy=False))


def _cause(draws_shared: bool) -> str:
    if draws_shared:
        return "it draws from `random` or `np.random`; draw from self.np_random instead"
    return (
        "the same seed and actions give other steps; call super().reset(seed=seed), draw only "
        "from self.np_random, and keep nothing from one episode to the next"
    )


def _description(env: gymnasium.Env) -> str:
    """The numbers that each layer was made with. Strings are left out, as they may be paths."""

    def described(layer: Any) -> str:
        named = inspect.signature(type(layer).__init__).parameters
        given = {name: vars(layer)[name] for name in named if name in vars(layer)}
        given |= getattr(layer, "_saved_kwargs", None) or {}
        if layer is env.unwrapped and layer.spec:
            given |= layer.spec.kwargs
        plain = {
            name: np.array(value).tolist()
            for name, value in given.items()
            if _shape(value) is not None
        }
        return f"{type(layer).__name__}{sorted(plain.items())}"

    spec, idle = env.unwrapped.spec, "OrderEnforcing|PassiveEnvChecker"
    own = (layer for layer in layers(env) if not re.fullmatch(idle, type(layer).__name__))
    return " ".join([spec.id if spec else "", *map(described, own)])
