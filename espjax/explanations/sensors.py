"""How observations follow from states: whether a given pair fits, and what observations hide."""

import contextlib
import math
from typing import NamedTuple

import jax
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.envs.adapter import hosting
from espjax.envs.wrapping import innermost
from espjax.errors import InputError
from espjax.explanations.episode import Purpose, entries, entry_names, survey
from espjax.explanations.evidence import beyond_noise
from espjax.explanations.explainer import Explainer, in_blocks, once
from espjax.explanations.requests import place
from espjax.explanations.rollouts import Columns, KeyData, Player, take, with_keys
from espjax.explanations.trials import Trials
from espjax.types import PyTree

_SAMPLES = 1000  # steps on which a relation between a state and its observation must hold
_FEWEST_CHANGES = 20  # of an entry, or else it could follow something by coincidence
_MOST_RELATIONS = 4_000_000
_TYPED = 0.02  # a given observation may be off by this many standard deviations
_ALIKE = 0.1  # observations within this many standard deviations look the same
_UNLIKE = 0.3  # and a state variable differs if it does so by this many
_SHOWN = 0.95  # a variable shows in an entry if they correlate this much
_MOST_NAMED = 32  # among more entries, a constant one is no surprise
_MOST_SEARCHED, _MOST_TWINS, _TWIN_REPEATS = 512, 128, 64


class _Relations(NamedTuple):
    """Entries of the observation that are always `slope * reading + offset`: [relations]."""

    entry: np.ndarray
    reading: np.ndarray  # the column of `_readings`
    slope: np.ndarray
    offset: np.ndarray
    tolerance: np.ndarray
    seen: np.ndarray  # [2, relations], the lowest and highest reading at which it was seen to hold


class Twins(NamedTuple):
    """States whose hidden variables were changed while their observations stayed the same."""

    states: np.ndarray  # [twins], which of the given states
    effects: np.ndarray  # [twins], how much more the agent's choice loses in one of the two
    shifts: np.ndarray  # [twins], by how much a gap between two actions surely differs in them
    share: float  # of the given states, that these stand for
    variable: str  # the one with the largest effects


_NO_TWINS = Twins(np.zeros(0, int), np.zeros(0), np.zeros(0), 0.0, "")


def check_observations(explainer: Explainer, envs: EnvBatch, leading: tuple[int, ...]) -> None:
    """Refuse an observation that its state does not give. A noisy entry cannot be checked."""
    found, given = _relations(explainer), entries(envs.observation)
    if not (len(found.entry) and len(given)):
        return
    readings = _readings(explainer, envs)[:, found.reading]
    expected = found.slope * readings + found.offset
    # Beyond the readings that were seen, a sensor may be clipped.
    off = np.abs(given[:, found.entry] - expected) > found.tolerance
    off &= (readings >= found.seen[0]) & (readings <= found.seen[1])
    for entry in np.unique(found.entry[off.any(axis=0)]):
        if (faults := off[:, found.entry == entry].all(axis=1)).any():
            row, name = faults.argmax(), entry_names(explainer.env)[entry]
            true = round(expected[row, found.entry == entry][0], 5) + 0
            raise InputError(
                f'"{name}" is {given[row, entry]:g} in {place(faults, leading)}, but its state '
                f"gives {true:g}; give each observation with the state that it came from."
            )


def twins(
    explainer: Explainer,
    envs: EnvBatch,
    actions: np.ndarray,
    pool: EnvBatch,
    random: np.random.Generator,
) -> Twins:
    """Find what the observation hides, and measure how much that matters.

    For each state, look in `pool` for one that looks the same but has other values in some state
    variables. Copy those values over, and play `actions` [states, k] out in both versions.
    """
    env, searched = explainer.env, min(len(actions), _MOST_SEARCHED)
    envs = take(envs, slice(searched))
    partners = _look_alikes(envs, pool, random)
    names, ours = _variables(env, envs.state)
    theirs = _variables(env, pool.state)[1]
    differs = np.abs(ours - theirs[partners]) > _UNLIKE * theirs.std(axis=0)
    found = np.flatnonzero((partners >= 0) & differs.any(axis=1))
    if not len(states := found[:_MOST_TWINS]):
        return _NO_TWINS

    originals = take(envs, states)
    changed = _copied(env, originals.state, take(pool.state, partners[states]), differs[states])
    versions, seeds = (
        (originals, originals._replace(state=changed)),
        random.integers(2**31) + states,
    )

    def gains(version: EnvBatch, repeats: int) -> np.ndarray:
        trials = Trials(explainer, version, actions[states], seeds, Purpose.AUDIT)
        returns = Columns.of(trials.samples(repeats, whole=False).sums).reward
        return returns[..., 1:] - returns[..., :1]

    if np.allclose(gains(versions[0], 2), gains(versions[1], 2)):  # the variables have no effect
        return _NO_TWINS
    both = np.array([gains(version, _TWIN_REPEATS) for version in versions])
    effects, change = _changes_in_regret(both), both[0] - both[1]
    error = change.std(axis=1) / change.shape[1] ** 0.5
    shifts = beyond_noise(change.mean(axis=1), error, change.shape[2]).max(axis=1)
    variable = names[np.argmax((effects + shifts) @ differs[states])]
    return Twins(states, effects, shifts, len(found) / searched, variable)


def _changes_in_regret(gains: np.ndarray) -> np.ndarray:
    """From what other actions gain over the agent's [2 versions, twins, repeats, k - 1].

    A variable scores only if it at least doubles what the agent's choice loses against some action.
    Half of the repeats pick that action and the others measure it, so that noise scores 0.
    """
    half = gains.shape[2] // 2
    deciding, measuring = gains[:, :, : max(half, 1)].mean(axis=2), gains[:, :, half:].mean(axis=2)
    losses = np.maximum(deciding, 0)
    is_worse = losses > 2 * losses[::-1]  # in this version than in the other
    expected, found = (
        np.sum(is_worse * (each - each[::-1]), axis=0)
        for each in (losses, measuring * (losses > 0))
    )
    return found[np.arange(len(found)), expected.argmax(axis=1)]


def stuck_entries(explainer: Explainer) -> dict[str, float]:
    """The named entries that never change, if some state variable shows in no entry either."""
    env, envs = explainer.env, survey(explainer).envs
    seen, names = entries(envs.observation), env.traits.observation_names
    is_stuck = np.ptp(seen, axis=0) == 0
    if len(names) != seen.shape[1] or len(names) > _MOST_NAMED or not is_stuck.any():
        return {}
    values = _variables(env, envs.state)[1]
    values = values[:, (np.ptp(values, axis=0) > 0) & (values % 1 != 0).any(axis=0)]
    shown = np.abs(_correlations(seen[:, ~is_stuck], values)).max(axis=0, initial=0)
    return {
        names[i]: seen[0, i] for i in np.flatnonzero(is_stuck).tolist() if (shown < _SHOWN).any()
    }


def _correlations(one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """Between each column of one and each of the other. A constant column gives NaN."""
    with np.errstate(all="ignore"):
        x, y = ((part - part.mean(axis=0)) / part.std(axis=0) for part in (one, two))
        return x.T @ y / len(x)


@once
def _relations(explainer: Explainer) -> _Relations:
    steps = survey(explainer)
    envs = take(steps.envs, np.random.default_rng(0).integers(len(steps.done), size=_SAMPLES))
    seen, readings = entries(envs.observation), _readings(explainer, envs)
    changes = (seen != np.median(seen, axis=0)).sum(axis=0)
    varied = np.flatnonzero(changes >= _FEWEST_CHANGES)[
        : _MOST_RELATIONS // (1 + readings.shape[1])
    ]
    correlations = _correlations(seen[:, varied], readings)
    entry, reading = np.nonzero(np.abs(correlations) > 1 - 1e-7)
    sign, entry = np.sign(correlations[entry, reading]), varied[entry]
    x, y = readings[:, reading], seen[:, entry]
    slope = sign * y.std(axis=0) / x.std(axis=0)
    offset, ends = y.mean(axis=0) - slope * x.mean(axis=0), np.array([x.min(axis=0), x.max(axis=0)])
    # What the environment itself observes holds for any state.
    ends[:, reading >= _variables(explainer.env, envs.state)[1].shape[1]] = [[-np.inf], [np.inf]]
    return _Relations(entry, reading, slope, offset, _TYPED * y.std(axis=0), ends)


def _readings(explainer: Explainer, envs: EnvBatch) -> np.ndarray:
    """What an observation might follow: the state's variables, and the task's own `observe`."""
    parts = [_variables(explainer.env, envs.state)[1]]
    # An environment need not have `observe`, nor a `get_obs` with the arguments that it passes.
    with contextlib.suppress(NotImplementedError, AttributeError, TypeError):
        parts += map(entries, in_blocks(_observe, explainer, envs.observation, envs.state))
    return np.hstack(parts)


def _observe(player: Player, _: jax.Array, states: PyTree) -> list[jax.Array]:
    env, key = player.env, jax.random.key(0)
    observe = jax.vmap(lambda state: innermost(env.gymnax).observe(key, state, None, env.params))
    return jax.tree.leaves(observe(env.inner_state(with_keys(states))))


def _numbers(env: Env, states: PyTree) -> list[tuple[str, np.ndarray]]:
    """The arrays of the task's own state by name, without keys or a clock that is no rule."""
    own = hosting.visible(env.inner_state(states))
    leaves = jax.tree.leaves_with_path(own, lambda x: isinstance(x, KeyData))
    named = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]
    skipped = () if env.traits.finite_horizon else ("time",)
    return [(name, x) for name, x in named if name not in skipped and not isinstance(x, KeyData)]


def _variables(env: Env, states: PyTree) -> tuple[list[str], np.ndarray]:
    """Each number in a batch of states: the name of its array, and its values [states, numbers]."""
    arrays, count = _numbers(env, states), len(jax.tree.leaves(states)[0])
    names = [name for name, array in arrays for _ in range(math.prod(array.shape[1:]))]
    return names, np.hstack([np.zeros((count, 0)), *(entries(array) for _, array in arrays)])


def _copied(env: Env, states: PyTree, donors: PyTree, where: np.ndarray) -> PyTree:
    """The states, with the donors' values in the `_variables` that a mask marks."""
    states, start = jax.tree.map(np.array, states), 0
    for (_, array), (_, donor) in zip(_numbers(env, states), _numbers(env, donors), strict=True):
        size = math.prod(array.shape[1:])
        np.copyto(array, donor, where=where[:, start : start + size].reshape(array.shape))
        start += size
    return states


def _look_alikes(envs: EnvBatch, pool: EnvBatch, random: np.random.Generator) -> np.ndarray:
    """For each state, a random one in the pool that the agent sees as nearly the same, or -1."""

    def seen(batch: EnvBatch) -> np.ndarray:
        return np.hstack(
            list(map(entries, jax.tree.leaves((batch.observation, batch.carry, batch.mask))))
        )

    ours, theirs = seen(envs), seen(pool)
    centre, scale = theirs.mean(axis=0), np.where(std := theirs.std(axis=0), std, 1)
    ours, theirs = (ours - centre) / scale, (theirs - centre) / scale
    partners, squares = np.full(len(ours), -1), np.sum(theirs**2, axis=1)
    for row, state in enumerate(ours):
        near = np.flatnonzero(squares - theirs @ (2 * state) < _ALIKE**2 - state @ state)
        if len(near):
            partners[row] = random.choice(near)
    return partners
