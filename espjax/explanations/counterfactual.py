"""The smallest change of an observation that makes an agent choose another action."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.envs.probes import observation_bounds
from espjax.errors import InputError, unknown
from espjax.explanations import ranking, requests
from espjax.explanations.episode import entries, entry_names, survey
from espjax.explanations.explainer import Explainer, Trained
from espjax.explanations.rollouts import is_random, take
from espjax.explanations.text import action_names, listed, name_actions, paragraph
from espjax.types import PyTree

_MOST_VARIED = 2048
_TRIES = 8192  # observations in each round of the search
_REACH = 1000  # standard deviations that an unbounded entry may move
_ROUNDS = 6
_GRID = 64  # points on a line, among which the first that works is found
_MOST_LISTED = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Counterfactual:
    """An observation near a given one, at which the agent was seen to choose the wanted action."""

    observation: np.ndarray  # [*observation_shape]
    action: Any  # what the agent chooses there; a continuous action may go beyond the wanted one
    changes: dict[str, tuple[float, float]]  # by entry, the given value and the new one
    distance: float  # the sum of the changes, each in standard deviations of its entry
    sentence: str  # the same in words

    def __repr__(self) -> str:
        return paragraph(self.sentence)


def counterfactual(
    run: Trained,
    observation: Any,
    action: Any,
    vary: Sequence[str | int] | str | int | None = None,
    *,
    mask: Any = None,
    carry: PyTree = None,
) -> Counterfactual | None:
    """Find the smallest change of an observation that makes the agent choose `action`.

    A change is measured as the sum over the entries, each in standard deviations of that entry in
    play. Entries stay within the observation space, and those that are always whole stay whole.
    The search only asks the agent to act, so it works for any policy, but may miss a small region.

    Args:
        observation: one observation.
        action: a number or a name. A continuous action counts as chosen once the agent reaches or
            passes it in each dimension that has to move, and stays near it in the others.
        vary: the entries that may change, by name or flat index. By default, all.
        mask: [actions], true where legal, if the observation does not tell.
        carry: a recurrent agent's memory.

    Returns:
        The change, or None if nothing was found within the space. Such a state may never occur.
    """
    explainer = Explainer.of(run)
    env = explainer.env
    rows, leading = requests.read_observations(env, observation)
    if leading or action is None:
        raise InputError("A counterfactual needs one observation, and the action that is wanted.")
    wanted = requests.read_actions(env, "action", action, ())[0]
    mask = requests.read_mask(env.spec, env.read(observation, mask)[1], ())
    env.require_mask(mask)
    carry = requests.read_tree("carry", carry, explainer.shapes.carry, ())
    return find(explainer, EnvBatch(rows, None, carry, mask), wanted, vary)  # type: ignore[arg-type]


def find(explainer: Explainer, given: EnvBatch, wanted: Any, vary: Any) -> Counterfactual | None:
    """`counterfactual` for checked arguments. `given` is a batch of one."""
    env, seen = explainer.env, entries(survey(explainer).envs.observation)
    requests.check_bounds(env, np.asarray(given.observation), lambda: seen)
    space = _Space.around(env, entries(given.observation)[0], seen, _varied(env, vary))

    def act(points: np.ndarray) -> np.ndarray:
        batch = take(given._replace(state=None), np.zeros(len(points), int))
        observations = points.astype(env.layout.dtype).reshape(batch.observation.shape)
        return ranking.choices(explainer, batch._replace(observation=observations))

    before = act(space.origin[None])[0]

    def works(points: np.ndarray) -> np.ndarray:
        return _reaches(env, act(points), before, wanted)

    found = space.origin if works(space.origin[None])[0] else _search(space, works, seen)
    if found is None:
        return None
    names, moved = entry_names(env), np.abs(found - space.origin) / space.scale
    order = [i for i in np.argsort(-moved, kind="stable") if moved[i]]
    changes = {names[i]: (_short(space.origin[i]), _short(found[i])) for i in order}
    after = act(found[None])[0]
    point = found.astype(env.layout.dtype).reshape(env.spec.observation_shape)
    sentence = _sentence(explainer, changes, before, after)
    return Counterfactual(point, after.tolist(), changes, float(moved.sum()), sentence)


@dataclasses.dataclass(frozen=True)
class _Space:
    """The observations that may be tried. Arrays are [entries]."""

    origin: np.ndarray
    scale: np.ndarray
    low: np.ndarray  # equal to `high` for an entry that may not change
    high: np.ndarray
    whole: np.ndarray  # true for an entry that takes only whole numbers

    @classmethod
    def around(cls, env: Env, origin: np.ndarray, seen: np.ndarray, varied: np.ndarray) -> "_Space":
        low, high = observation_bounds(env)
        if env.layout.dtype.kind in "biu":
            limits = (
                (0, 1)
                if env.layout.dtype == bool
                else (np.iinfo(env.layout.dtype).min, np.iinfo(env.layout.dtype).max)
            )
            low, high = np.clip([low, high], *limits)
        spread, width = seen.std(axis=0), high - low
        scale = np.where(
            np.ptp(seen, axis=0) > 0, spread, np.where((width > 0) & (width < 1e30), width / 4, 1)
        )
        low = np.minimum(np.maximum(low, origin - _REACH * scale), origin)
        high = np.maximum(np.minimum(high, origin + _REACH * scale), origin)
        whole = (seen % 1 == 0).all(axis=0) & (origin % 1 == 0) & (np.ptp(seen, axis=0) > 0)
        whole |= env.layout.dtype.kind in "biu"
        low, high = np.where(varied, [low, high], origin)
        return cls(origin, scale, low, high, whole)

    @property
    def free(self) -> np.ndarray:
        return np.flatnonzero(self.low < self.high)

    def valid(self, points: np.ndarray) -> np.ndarray:
        """The nearest points within the space that float32 can hold."""
        low, high = np.where(
            self.whole, [np.ceil(self.low), np.floor(self.high)], [self.low, self.high]
        )
        points = np.clip(np.where(self.whole, np.round(points), points), low, high)
        return np.where(points == self.origin, points, points.astype(np.float32))

    def distances(self, points: np.ndarray) -> np.ndarray:
        return np.sum(np.abs(points - self.origin) / self.scale, axis=-1)


Works = Callable[[np.ndarray], np.ndarray]  # whether the agent chooses as wanted at some points


def _search(space: _Space, works: Works, seen: np.ndarray) -> np.ndarray | None:
    """Try far and wide, and then close in around the best point so far."""
    random, free, origin = np.random.default_rng(0), space.free, space.origin
    if not len(free):
        return None
    tries = max(min(_TRIES, 2**22 // len(origin)), 2 * len(free))

    def nearest(points: np.ndarray) -> np.ndarray | None:
        points = space.valid(points)
        good = points[works(points)]
        return good[space.distances(good).argmin()] if len(good) else None

    def around(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Random points that each differ from the centre in a few entries, or in many."""
        shares = len(free) ** -random.random((tries, 1))
        moves = random.normal(size=(tries, len(origin))) * (
            random.random((tries, len(origin))) < shares
        )
        return centre + moves * radii[:, None] * space.scale

    # Each entry alone, from small steps to its bounds; then several at once; then real states.
    fractions = np.geomspace(1, 1e-5, tries // (2 * len(free)))
    alone = np.tile(origin, (2, len(fractions), len(free), 1))
    ends = np.array([space.low, space.high])[:, None, free]
    alone[..., np.arange(len(free)), free] += fractions[:, None] * (ends - origin[free])
    wide = around(origin, np.geomspace(0.03, 30, tries))
    anywhere = random.uniform(space.low, space.high, (tries // 4, len(origin)))
    pools = alone.reshape(-1, len(origin)), wide, seen[:tries], anywhere
    starts = [_tightened(space, works, point) for point in map(nearest, pools) if point is not None]
    if not starts:
        return None
    best = min(starts, key=space.distances)
    for _ in range(_ROUNDS):
        reach = space.distances(best)
        points = space.valid(around(best, reach * np.geomspace(0.003, 1, tries)))
        closer = points[space.distances(points) < 0.999 * reach]
        if not len(closer) or (better := nearest(closer)) is None:
            break
        best = _tightened(space, works, better)
    return _rounded(space, works, best)


def _tightened(space: _Space, works: Works, point: np.ndarray) -> np.ndarray:
    """Move a point that works towards the origin: as a whole, and then entry by entry."""

    def first_on_line(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        for _ in range(4):
            line = space.valid(np.linspace(start, end, _GRID))
            first = int(np.append(works(line[:-1]), True).argmax())
            if not first:
                return line[0]
            start, end = line[first - 1], line[first]
        return end

    point = first_on_line(space.origin, point)
    moved = np.abs(point - space.origin) / space.scale
    for entry in np.argsort(moved)[np.count_nonzero(moved == 0) :][:64]:
        undone = np.where(np.arange(len(point)) == entry, space.origin, point)
        point = first_on_line(undone, point)
    return point


def _rounded(space: _Space, works: Works, point: np.ndarray) -> np.ndarray:
    """A point just past the boundary with few digits, so that it still works once it is printed."""
    change = point - space.origin
    for finer in 1e-3, 1e-4, 1e-5:
        with np.errstate(divide="ignore"):
            unit = 10 ** np.floor(np.log10(finer * np.minimum(space.scale, 10 * np.abs(change))))
        unit = np.where(change == 0, 1, unit)
        nearest = np.round(point / unit) * unit
        tried = np.where(change == 0, point, [nearest, nearest + np.sign(change) * unit])
        tried = space.valid(np.where(space.whole, point, tried))
        if (good := works(tried)).any():
            return tried[good.argmax()]
    return point


def _reaches(env: Env, actions: np.ndarray, before: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if env.spec.discrete:
        return actions == wanted
    little = ranking.a_little(env)
    must_move = np.abs(wanted - before) > little / 10
    # A squashed action only ever comes close to its bound.
    at_bound = (wanted <= env.spec.action_low) | (wanted >= env.spec.action_high)
    passed = (actions - wanted) * np.sign(wanted - before) >= -little / 10 * at_bound
    return np.where(must_move, passed, np.abs(actions - wanted) <= little).all(axis=-1)


def _varied(env: Env, vary: Any) -> np.ndarray:
    """A mask [entries] of those that may change."""
    names = entry_names(env)
    varied = np.full(len(names), vary is None)
    for entry in [] if vary is None else np.array(vary, object).ravel():
        if entry in names:
            varied[names.index(entry)] = True
        elif str(entry).isdecimal() and int(entry) < len(names):
            varied[int(entry)] = True
        else:
            raise unknown("entry of the observation", entry, names[:64])
    if varied.sum() > _MOST_VARIED:
        raise InputError(
            f"{varied.sum():,} entries are too many; name at most {_MOST_VARIED:,} in vary."
        )
    return varied


def _short(value: float) -> float:
    """The shortest decimal that gives the same float32."""
    return float(str(np.float32(value)))


def _sentence(
    explainer: Explainer, changes: dict[str, tuple[float, float]], before: Any, after: Any
) -> str:
    old, new = name_actions(action_names(explainer.env), [before, after])
    usually = " typically" if is_random(explainer.agent) else ""
    if not changes:
        return f'The agent already{usually} chooses "{new}".'
    parts = [f'"{name}" were {to:.8g} and not {was:.4g}' for name, (was, to) in changes.items()]
    if len(parts) > _MOST_LISTED:
        parts[_MOST_LISTED - 1 :] = [f"{len(parts) - _MOST_LISTED + 1} more entries changed"]
    return (
        f'The agent would{usually} choose "{new}" in place of "{old}" if {listed(parts)}. That is '
        "the smallest change that was found, and it was checked by acting. Such a state may never "
        "occur."
    )
