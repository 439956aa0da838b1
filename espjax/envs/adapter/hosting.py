"""What the state of a Python simulator holds, and how a rollout spares it needless steps."""

from typing import Any, NamedTuple

import jax

from espjax.envs import wrapping
from espjax.types import PyTree


class Recording(NamedTuple):
    """All that it takes to play an episode again. Nothing but the host reads it."""

    name: jax.Array  # [2], under which the host keeps a simulator that stands here; 0 if idle
    seed: jax.Array  # []
    log: jax.Array  # [steps, 1 + action's size]: each step's noise, and its action's bits
    restarts: jax.Array  # [], whether another episode follows this one


class HostedState(NamedTuple):
    """The state that features read as `step.state`. The simulator's own is out of their reach."""

    observation: PyTree
    time: jax.Array  # [], steps since the episode began
    truncated: jax.Array  # [], whether the simulator has cut the episode short itself
    recording: Recording


def is_hosted(env: Any) -> bool:
    """Whether this gymnax environment, inside any wrappers, steps a Python simulator."""
    return getattr(wrapping.innermost(env), "is_hosted", False)


def without_restarts(tree: PyTree) -> PyTree:
    """These states, after whose episodes a simulator stands idle. What it then gives is void."""

    def last(node: Any) -> Any:
        return node._replace(restarts=node.restarts & False) if _is_recording(node) else node

    return jax.tree.map(last, tree, is_leaf=_is_recording)


def visible(state: PyTree) -> PyTree:
    """The part of an environment's own state that says something about the task."""
    hidden: dict[str, Any] = {"recording": None, "truncated": None}
    return state._replace(**hidden) if isinstance(state, HostedState) else state


def _is_recording(node: Any) -> bool:
    return isinstance(node, Recording)
