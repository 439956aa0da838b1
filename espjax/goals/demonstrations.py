"""Demonstrated steps: making, checking and sampling them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from espjax import rollout
from espjax._jax.keys import Stream, stream_key
from espjax.envs import Env
from espjax.errors import InputError, unknown
from espjax.goals.data_file import DataFile
from espjax.settings import Rule
from espjax.types import LaterStep, Spec, Transition

FLAGS = ("terminated", "truncated")
# Our names for the masks of `Transition`. In many data sets, a plain "mask" means something else.
_MASKS = {"mask": "action_mask", "next_mask": "next_action_mask"}
MASKS = tuple(_MASKS.values())
CLONED: tuple[str, ...] = ("observation", "action")
_REPLAYED = (*CLONED, "reward", "next_observation", "terminated")
FIELDS = (*_REPLAYED, "truncated", "features", "feature_discounts", *MASKS)


@dataclasses.dataclass(frozen=True)
class Demonstrations(DataFile):
    """Fields of `Transition`, each [steps, numbers]. The order of the steps does not matter.

    They are compiled into the program, once for all seeds. Replay never overwrites them, and draws
    them uniformly even where the agent's own steps are prioritised.
    """

    reader = "espjax.store.demonstrations.read"

    lines: Sequence[int] = dataclasses.field(default=(), compare=False, repr=False)  # in a file

    @classmethod
    def of(
        cls, fields: Mapping[str, Any], name: str = "demonstrations", lines: Sequence[int] = ()
    ) -> "Demonstrations":
        """Make demonstrations from arrays, and check what can be checked without an environment.

        Args:
            fields: arrays [steps, ...] by name. Cloning needs `observation` and `action`. Replay
                also needs `reward`, `next_observation` and `terminated`, and `features` and
                `next_action_mask` where the environment has features or masks from its state.
            name: what messages and run folders call them.
            lines: the line of each step in its file, for messages.
        """
        for field in fields.keys() - set(FIELDS):
            raise unknown(f"field of {name}:", field, FIELDS)
        for field in (field for field in CLONED if field not in fields):
            raise InputError(f"{name} has no {field}; every step needs observation and action.")
        arrays = {field: _rows(name, field, value) for field, value in fields.items()}
        made, steps = cls.named(name, arrays, lines=lines), len(arrays["action"])
        for field, rows in arrays.items():
            if len(rows) != steps:
                raise InputError(f"{name}: {field} has {len(rows)} steps, but action has {steps}.")
            made._require(field, np.isfinite(rows), "a finite 32-bit number")
            if field in (*FLAGS, *MASKS):
                made._require(field, np.isin(rows, (0, 1)), "true or false, or 1 or 0")
        return made

    @classmethod
    def record(
        cls, env: Env, policy: rollout.AnyPolicy, steps: int, seed: int = 0
    ) -> "Demonstrations":
        """Record a policy for this many steps, with all the fields that replay needs.

        Args:
            env: an experiment's `env`.
            policy: from a key and observations [1, ...] to actions, or a `rollout.Policy`.
        """
        steps = Rule(int, low=1).read("steps", steps)

        @jax.jit
        def play(env: Env, seed: jax.Array) -> Transition:
            reset_key, play_key = jax.random.split(stream_key(seed, Stream.INSPECT))
            first = rollout.start(env, policy, reset_key, 1)
            return rollout.unroll(env, policy, play_key, first, steps)[1]

        played = vars(jax.device_get(play(env, Rule(int, low=0).read("seed", seed))))
        named = {_MASKS.get(field, field): array for field, array in played.items()}
        return cls.of({field: named[field] for field in FIELDS if named[field] is not None})

    def check(self, env: Env, replayed: bool) -> None:
        """Raise `InputError` unless these steps could have come from this environment.

        Args:
            replayed: also require the fields that replay needs, and not only those for cloning.
        """
        if self.arrays is None:
            return
        spec, wanted = env.spec, _REPLAYED if replayed else CLONED
        if replayed and env.features:
            decays = any(feature.decay for feature in env.features)
            wanted += ("features", "feature_discounts") if decays else ("features",)
        if replayed and env.gives_masks:
            wanted += ("next_action_mask",)
        if missing := [field for field in wanted if field not in self.arrays]:
            fix = "or only clone, with loop.demonstration_ratio=0 and loop.cloning_updates=1000"
            fix = "as Demonstrations.record does" if env.features or env.gives_masks else fix
            lacks = ", ".join(missing)
            raise InputError(f"{self.name} has no {lacks}, which replay needs; add that, {fix}.")
        for field in (*wanted, *self.arrays.keys() & {"truncated", *MASKS}):
            if (found := self.arrays[field].shape[1]) != (size := math.prod(_shape(spec, field))):
                raise InputError(
                    f"{self.name}: {field} has {found} numbers a step, but {env.name} has {size}."
                )
            self._check_range(env, field)
        if "action_mask" in self.arrays and spec.discrete:
            taken = self.arrays["action"].astype(int)
            legal = np.take_along_axis(self.arrays["action_mask"], taken, axis=1) > 0
            self._require("action", legal, "allowed by its action_mask")

    def _check_range(self, env: Env, field: str) -> None:
        """Check the values that index a table. JAX would clamp a bad index without an error."""
        spec, rows = env.spec, self.needed()[field]
        known = range(spec.num_actions if field == "action" else 0)
        if field.endswith("observation") and spec.num_states:
            space = env.gymnax.observation_space(env.params)
            known = range(0) if spec.observation_shape else spec.states
            if hasattr(space, "low"):
                low, high = np.min(space.low), np.max(space.high)
                self._require(field, (low <= rows) & (rows <= high), f"from {low:g} to {high:g}")
        if known:
            self._require(
                field, np.isin(rows, known), f"a whole number from {known[0]} to {known[-1]}"
            )

    def sample(self, key: jax.Array, count: int, like: Transition) -> Transition:
        """Draw steps with replacement, with the fields, shapes and types of the batch `like`."""
        arrays = self.needed()
        chosen = jax.random.randint(key, (count,), 0, len(arrays["action"]))

        def column(field: str, model: jax.Array) -> jax.Array:
            field, shape = _MASKS.get(field, field), (count, *model.shape[1:])
            if field not in arrays:
                return jnp.full(shape, field in ("weight", *MASKS), model.dtype)
            return jnp.asarray(arrays[field])[chosen].reshape(shape).astype(model.dtype)

        step = like.replace(ahead=None)
        shown = step.replace(**{k: column(k, v) for k, v in vars(step).items() if v is not None})
        alone = LaterStep(jnp.zeros(count, bool), shown.replace(weight=None))  # rows have no order
        return shown.replace(ahead=like.ahead and (alone,) * len(like.ahead))

    def _require(self, field: str, valid: np.ndarray, wanted: str) -> None:
        if not valid.all():
            step, column = divmod(int(valid.argmin()), valid.shape[1])
            place = f"line {self.lines[step]}: {field}" if self.lines else f"{field}[{step}]"
            value = self.needed()[field][step, column]
            raise InputError(f"{self.name}, {place} has {value:g}, which is not {wanted}.")


def _rows(name: str, field: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name}: the steps of {field} differ in shape.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name}: {field} holds {array.dtype.name}; give real numbers.")
    if not (array.ndim and array.size):
        raise InputError(f"{name}: {field} has shape {array.shape}; give a row for every step.")
    images = array.ndim > 2 and array.itemsize == 1  # as floats they would be four times the size
    with np.errstate(over="ignore"):
        return array.reshape(len(array), -1).astype(array.dtype if images else np.float32)


def _shape(spec: Spec, field: str) -> tuple[int, ...]:
    if field.endswith("observation"):
        return spec.observation_shape
    if field in MASKS:
        return (spec.num_actions,)
    if field.startswith("feature"):
        return (len(spec.features),)
    return (len(spec.action_low),) if field == "action" and not spec.discrete else ()
