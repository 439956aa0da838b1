"""A finite Markov decision process: what an environment hands to a planner."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from espjax.errors import InputError


@flax.struct.dataclass
class FiniteMDP:
    """Each action lists its few outcomes, so memory is linear in the number of states.

    Outcomes may share a successor. Pad a short list with outcomes of probability zero.
    """

    successors: jax.Array  # [states, actions, outcomes], state indices
    probabilities: jax.Array  # [states, actions, outcomes]
    rewards: jax.Array  # [states, actions, outcomes]
    terminated: jax.Array  # [states, actions, outcomes], true where nothing follows
    initial: jax.Array  # [states], the probability that an episode starts there

    @property
    def num_states(self) -> int:
        return self.successors.shape[-3]

    @property
    def num_actions(self) -> int:
        return self.successors.shape[-2]

    @classmethod
    def build(
        cls,
        successors: ArrayLike,
        probabilities: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike = False,
        initial: ArrayLike | None = None,
    ) -> "FiniteMDP":
        """Check the arrays, and make an MDP of them. Call it outside `jit`.

        Args:
            successors: [states, actions, outcomes], integers.
            probabilities: a scalar, or an array with all three axes, of which any may have length
                one. `rewards` and `terminated` take the same forms.
            initial: [states], probabilities. By default, episodes start in state 0.
        """
        successors = np.asarray(successors)
        shape = successors.shape
        if len(shape) != 3 or not successors.size or successors.dtype.kind not in "iu":
            raise InputError(
                f"successors is {successors.dtype}{list(shape)}; "
                "give integers of shape [states, actions, outcomes]."
            )
        states = shape[0]
        initial = np.asarray(np.arange(states) == 0 if initial is None else initial, np.float32)
        if initial.shape != (states,):
            raise InputError(f"initial has shape {initial.shape}; give one value per state.")
        probabilities = _broadcast("probabilities", probabilities, shape).astype(np.float32)
        rewards = _broadcast("rewards", rewards, shape).astype(np.float32)
        terminated = _broadcast("terminated", terminated, shape).astype(bool)

        known = (successors >= 0) & (successors < states)
        _require("successors", successors, known, f"states run from 0 to {states - 1}")
        _require("rewards", rewards, np.isfinite(rewards), "give a finite number")
        for name, values in [("probabilities", probabilities), ("initial", initial)]:
            _require(name, values, values >= 0, "give a probability")
            total = values.sum(-1)
            _require(f"The sum of {name}", total, abs(total - 1) < 1e-5, "make it 1")
        return cls(*map(jnp.asarray, (successors, probabilities, rewards, terminated, initial)))


def _broadcast(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    given = np.shape(values)
    # Broadcasting would line [states, actions] up with [actions, outcomes], so ask for all axes.
    fits = len(given) == 3 and all(n in (1, full) for n, full in zip(given, shape, strict=True))
    if given and not fits:
        raise InputError(f"{name} has shape {given}; give a scalar, or {shape} like successors.")
    return np.broadcast_to(np.asarray(values), shape)


def _require(name: str, values: np.ndarray, valid: np.ndarray, fix: str) -> None:
    if not valid.all():
        index = np.argwhere(~valid)[0].tolist()
        raise InputError(f"{name}{index or ''} is {values[tuple(index)]:g}; {fix}.")
