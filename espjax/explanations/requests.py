"""Checks on what a user asks to have explained. They run on the host, before anything compiles."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from espjax.envs import Env
from espjax.envs.adapter import actions
from espjax.envs.adapter.observations import numbers
from espjax.envs.probes import observation_bounds
from espjax.errors import InputError, unknown
from espjax.explanations.rollouts import without_keys
from espjax.simulators import spaces
from espjax.types import PyTree, Spec

DEFAULT = -1  # in place of an action: let the agent's values choose
_SLACK = 1e-5  # rounding may take an observation past a bound by this share of it


def read_observations(env: Env, observation: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """The observations as rows [count, *observation_shape], and the batch's shape."""
    array, shape = env.layout.joined(observation), env.layout.shape
    leading = array.shape[: array.ndim - len(shape)]
    # The extremes show any NaN or overflow, without a copy of the batch.
    limit = float(np.finfo(np.float32).max)
    if not -limit <= float(array.min(initial=0)) <= float(array.max(initial=0)) <= limit:
        place = np.argwhere(~(np.abs(array, dtype=float) <= limit))[0].tolist()
        raise InputError(
            f"The observation holds {array[tuple(place)]} at index {place}; "
            "give finite float32 numbers, without NaN or infinity."
        )
    return env.layout.typed(array).reshape(-1, *shape), leading


def check_bounds(env: Env, rows: np.ndarray, seen: Callable[[], np.ndarray]) -> None:
    """Refuse observations that the environment cannot give.

    Some environments leave their own declared bounds, which then do not count. `seen` gives
    observations [samples, entries] from real play.
    """
    bounds = observation_bounds(env)
    slack = _SLACK * np.abs(bounds)
    low, high = bounds[0] - slack[0], bounds[1] + slack[1]
    flat = rows.reshape(-1, len(low))
    outside = (flat < low) | (flat > high)
    if outside.any():
        played = seen()
        outside &= ((played >= low) & (played <= high)).all(axis=0)
    for row, entry in np.argwhere(outside)[:1]:
        names = env.traits.observation_names
        name = f'"{names[entry]}"' if len(names) == len(low) else f"Entry {entry}"
        raise InputError(
            f"{name} is {flat[row, entry]:g}{f' in observation {row}' * (len(flat) > 1)}, but "
            f"{env.name} observes it from {bounds[0, entry]:g} to {bounds[1, entry]:g}; give an "
            "observation within those bounds."
        )


def read_tree(role: str, tree: PyTree, like: PyTree, leading: tuple[int, ...]) -> PyTree:
    """A state or carry for each observation, as rows. `like` is a batch of the right kind."""
    tree = without_keys(tree)
    given, wanted = map(jax.tree.structure, (tree, like))
    if str(given) != str(wanted):
        raise InputError(f"{role} is {given}, but this run's is {wanted}; give one like that.")

    def rows(path: Any, leaf: Any, model: Any) -> np.ndarray:
        if np.shape(leaf) != (shape := leading + model.shape[1:]):
            raise InputError(
                f"{role}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, not {shape}; "
                f"give one {role} for each observation."
            )
        return np.asarray(leaf).astype(model.dtype).reshape(-1, *model.shape[1:])

    return jax.tree.map_with_path(rows, tree, like)


def read_pairs(env: Env, preferred: Any, other: Any, leading: tuple[int, ...]) -> np.ndarray:
    """The two actions that were asked about for each observation: [count, 2, ...]."""
    one, two = (
        read_actions(env, "preferred", preferred, leading),
        read_actions(env, "other", other, leading),
    )
    same = (one == two) & (two != DEFAULT) if env.spec.discrete else (one == two).all(axis=1)
    if same.any():
        raise InputError(
            f"preferred and other are the same action, {_described(env, one[same][0])}; "
            "give two different ones."
        )
    return np.stack([one, two], axis=1)


def read_actions(env: Env, role: str, action: Any, leading: tuple[int, ...]) -> np.ndarray:
    """Actions given by number or by name, one for each observation: [count].

    Continuous ones are [count, dimensions], with NaN in place of `DEFAULT`.
    """
    if not env.spec.discrete:
        return _read_continuous(env, role, action, leading)
    if action is None:
        return np.full(leading, DEFAULT, np.int32).ravel()
    array, count, first = _as_given(env, action, leading), env.spec.num_actions, env.first_action
    if array.dtype.kind == "U":
        names, places = np.unique(array, return_inverse=True)
        array = np.array([_action_named(env, str(name)) for name in names])[places]
    if array.dtype.kind not in "iu":
        raise InputError(f"{role}={action!r} is not an action; give its number or its name.")
    if (outside := array[(array < first) | (array >= first + count)]).size:
        raise InputError(
            f"{role}={outside[0]} is not a legal action: {env.name} has actions {first} to "
            f"{first + count - 1}."
        )
    array = array - first
    return _spread(role, array.astype(np.int32), leading).ravel()


def read_mask(spec: Spec, mask: Any, leading: tuple[int, ...]) -> np.ndarray | None:
    """Which actions are legal for each observation: [count, actions]."""
    if mask is None:
        return None
    array = numbers("mask", mask)
    binary = array.dtype == bool or np.isin(array, (0, 1)).all()
    if array.shape[-1:] != (spec.num_actions,) or not binary:
        raise InputError(
            f"mask holds {array.dtype} in shape {array.shape}; "
            f"give true or false for each of the {spec.num_actions} actions."
        )
    shape = (*leading, spec.num_actions)
    return _spread("mask", array.astype(bool, copy=False), shape).reshape(-1, spec.num_actions)


def check_pairs(
    env: Env, asked: np.ndarray, actions: np.ndarray, allowed: np.ndarray, leading: tuple[int, ...]
) -> None:
    """Refuse an illegal action, or a state without a choice. The arrays are [count, 2]."""
    for role, wanted, fine in zip(("preferred", "other"), asked.T, allowed.T, strict=True):
        if (faults := ~fine & (wanted != DEFAULT)).any():
            raise InputError(
                f"{role}={_described(env, wanted[faults][0])} is illegal in "
                f"{place(faults, leading)}; choose a legal one, or leave it out to take the best."
            )
    if (faults := ~allowed.all(axis=-1) | (actions[:, 0] == actions[:, 1])).any():
        raise InputError(
            f"Fewer than two actions are legal in {place(faults, leading)}, so there is no choice "
            "to explain; leave it out."
        )


def place(faults: np.ndarray, leading: tuple[int, ...]) -> str:
    """Name the first observation that has a fault."""
    index = np.unravel_index(faults.argmax(), leading)
    return f"observation {', '.join(map(str, index))}" if leading else "this observation"


def _as_given(env: Env, action: Any, leading: tuple[int, ...]) -> np.ndarray:
    """An action of several parts becomes the agent's number or vector. Any other stays as it is."""
    space = env.action_space
    if spaces.is_single(space) or spaces.is_box(space) or isinstance(action, str):
        return np.asarray(action)
    with contextlib.suppress(LookupError, TypeError):  # It is the agent's number or vector already.
        parts = list(
            zip(map(np.asarray, spaces.split(space, action)), spaces.parts(space), strict=True)
        )
        for axes in (), leading:
            if all(array.shape == axes + part.shape for array, part in parts):
                flat = np.concatenate([array.reshape(*axes, -1) for array, _ in parts], axis=-1)
                found = np.asarray(actions.chosen(space, flat))
                if env.spec.discrete and (found < 0).any():
                    raise InputError(f"{action} is not among the actions of {env.name}.")
                return found
    return np.asarray(action)


def _read_continuous(env: Env, role: str, action: Any, leading: tuple[int, ...]) -> np.ndarray:
    low, high = env.spec.action_low, env.spec.action_high
    shape = (*leading, len(low))
    if action is None:
        return np.full(shape, np.nan, np.float32).reshape(-1, len(low))
    if isinstance(action, str):
        with contextlib.suppress(ValueError):  # `numbers` says what is wrong
            action = [float(part) for part in action.strip("[] ").split(",")]
    array = numbers(role, _as_given(env, action, leading)).astype(np.float32)
    if array.size in (len(low), math.prod(shape)):  # also one number for one dimension, or a matrix
        array = array.reshape(shape if array.size > len(low) else -1)
    if array.shape[-1:] != (len(low),):
        raise InputError(
            f"{role} has shape {array.shape}, but {env.name} takes actions of {(len(low),)}."
        )
    rows = _spread(role, array, shape).reshape(-1, len(low))
    for row, dimension in np.argwhere(~(np.isfinite(rows) & (rows >= low) & (rows <= high)))[:1]:
        raise InputError(
            f"{role} holds {rows[row, dimension]:g}, but {env.name} takes actions from "
            f"{low[dimension]:g} to {high[dimension]:g} there."
        )
    return rows


def _described(env: Env, action: Any) -> str:
    if not env.spec.discrete:
        return f"[{', '.join(f'{value:g}' for value in action)}]"
    number = action + env.first_action
    return f"{number} ({env.action_name(action)})" if env.traits.action_names else str(number)


def _spread(role: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(
            f"{role} has shape {array.shape}, which does not fit {shape}; "
            "give one for all observations, or one for each."
        ) from None


def _action_named(env: Env, name: str) -> int:
    names = [env.action_name(action) for action in range(env.spec.num_actions)]
    if name in names:
        return names.index(name) + env.first_action
    if name.removeprefix("-").isdecimal():
        return int(name)
    if len(names) > 20:  # too many to list
        raise InputError(f"Unknown action {name!r}; give a number, or a name like {names[1]!r}.")
    raise unknown("action", name, names)
