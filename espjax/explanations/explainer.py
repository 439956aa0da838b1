"""A trained run, together with the features in which it is explained."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np

from espjax import repeatable
from espjax._jax.bit_width import in_32_bits
from espjax.agents import Explainable
from espjax.envs import Env, EnvBatch
from espjax.envs.features import Feature
from espjax.envs.probes import is_deterministic
from espjax.envs.shaping import ShapedReward
from espjax.envs.wrapping import layers
from espjax.errors import InputError
from espjax.experiment import Experiment
from espjax.explanations.rollouts import Behaviour, Budget, Player, batch_shapes, is_random
from espjax.types import PyTree

Features = str | Sequence[Feature] | None  # a set's name, a list, or None for the run's own
T = TypeVar("T")
# Any batch is cut into blocks of one of two sizes, which bounds both memory and compilations.
_SMALL_BLOCK, _LARGE_BLOCK = 16, 4096
_NUMBERS_IN_A_BLOCK = 2**19


@runtime_checkable
class Trained(Protocol):
    """The parts of an `espjax.Run` that explanations read."""

    @property
    def experiment(self) -> Experiment: ...
    @property
    def state(self) -> Any: ...
    @property
    def seed(self) -> int: ...


class LaterPolicy(NamedTuple):
    """The policy that rollouts follow after their first action."""

    behaviour: Behaviour
    phrase: str  # completes "Later actions are ..."; empty if they are simply the greedy ones


@dataclasses.dataclass(frozen=True, eq=False)
class Explainer:
    """What all questions about one run share, if they are asked in the same features."""

    agent: Any
    state: Any
    env: Env  # with those features
    seed: int
    post_hoc: bool  # the agent has no GVFs of those features, so they have to be measured

    @classmethod
    def of(cls, run: Trained, features: Features = None) -> "Explainer":
        """It is kept on the run, so that later questions reuse what earlier ones found out."""
        check_is_run(run)
        agent, env = run.experiment.agent, run.experiment.env
        if features is not None or not env.features:
            env = env.set({"features": "default" if features is None else features})
        if not env.features:
            raise InputError("An explanation needs at least one feature; try features='generic'.")
        own = env.features == run.experiment.env.features
        believes = own and isinstance(agent, Explainable) and run.experiment.agent.explains
        explainer = cls(agent, run.state, env, run.seed, post_hoc=not believes)
        return vars(run).setdefault("_explainers", {}).setdefault(env.features, explainer)

    @functools.cached_property
    def player(self) -> Player:
        """It is copied to the device once, and not at every call."""
        return jax.device_put(Player(self.agent, self.state, self.env))

    @functools.cached_property
    def budget(self) -> Budget:
        self.env.require_replay("Measuring what an action leads to")
        return Budget.of(self.player)

    @functools.cached_property
    def shapes(self) -> EnvBatch:
        """The shapes and types of a batch of this task's states."""
        return batch_shapes(self.player, self.budget.width)

    @functools.cached_property
    def later(self) -> LaterPolicy:
        """An ESP agent is checked against the policy that its GVFs describe."""
        if is_random(self.agent):
            return LaterPolicy(Behaviour(), "drawn at random by the policy itself")
        if self.post_hoc:
            return LaterPolicy(Behaviour(), "")
        if hasattr(self.agent, "gvf_policy"):
            phrase = "drawn from the softmax policy that the GVFs describe"
            return LaterPolicy(Behaviour(soft=True), phrase)
        epsilon = _as_written(self.agent.gvf_epsilon)
        phrase = f"random {100 * epsilon:.3g}% of the time" if epsilon else ""
        return LaterPolicy(Behaviour(epsilon), phrase)

    @functools.cached_property
    def unshaped(self) -> "Explainer":
        """The same with the rewards from before any shaping, by which a policy is scored."""
        if not any(isinstance(layer, ShapedReward) for layer in layers(self.env.gymnax)):
            return self
        return dataclasses.replace(self, env=self.env.replace(unshaped=True))

    @functools.cached_property
    def reward_discount(self) -> float:
        return _as_written(self.agent.discount)

    @functools.cached_property
    def discounts(self) -> tuple[float, ...]:
        """The discount of each feature."""
        if self.post_hoc:
            own = [feature.discount for feature in self.env.features]
            return tuple(self.reward_discount if each is None else each for each in own)
        return tuple(map(_as_written, np.asarray(_gvf_discounts(self.agent, self.env))))

    @functools.cached_property
    def exact(self) -> bool:
        """Whether chance plays no part, so that one rollout measures an action exactly."""
        # Finding out takes a trace, so the answer is kept on the environment, which seeds share.
        if "_deterministic" not in vars(self.env):
            vars(self.env)["_deterministic"] = is_deterministic(self.env)
        return not self.later.phrase and vars(self.env)["_deterministic"]


def once(fn: Callable[[Explainer], T]) -> Callable[[Explainer], T]:
    """Compute something costly only once for each explainer."""

    @functools.wraps(fn)
    def remembered(explainer: Explainer) -> T:
        if fn.__name__ not in vars(explainer):
            vars(explainer)[fn.__name__] = fn(explainer)
        return vars(explainer)[fn.__name__]

    return remembered


def in_blocks(fn: Callable[..., PyTree], explainer: Explainer, *rows: Any) -> PyTree:
    """Compile `fn(player, *rows)`, apply it to any number of rows, and gather the results."""
    spec, count = explainer.env.spec, len(rows[0])
    width = math.prod(spec.observation_shape) + spec.num_actions + len(spec.features)
    large = min(_LARGE_BLOCK, max(_SMALL_BLOCK, _NUMBERS_IN_A_BLOCK // width))
    # A few rows take far longer to compile for than to compute.
    size, effort = (large, 1) if count > large // 4 else (_SMALL_BLOCK, 0)

    def block(start: int) -> PyTree:
        def cut(array: np.ndarray) -> np.ndarray:
            if not count:
                return np.zeros((size, *array.shape[1:]), array.dtype)
            return array[np.minimum(np.arange(start, start + size), count - 1)]

        return _compiled(fn, effort)(explainer.player, *jax.tree.map(cut, rows))

    running = block(0)
    results = jax.tree.map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), running)
    for start in range(0, count, size):
        # The next block is computed while this one is copied.
        done, running = running, block(start + size) if start + size < count else None
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(done), strict=True):
            whole[start : start + size] = np.asarray(part)[: count - start]
    return results


@functools.cache
def _compiled(fn: Callable, effort: int) -> Callable:
    """It computes as `Run.act` does: in float32, with full precision on any device."""
    return repeatable.jit(jax.default_matmul_precision("highest")(in_32_bits(fn)), effort)


def check_is_run(run: Any) -> None:
    if not isinstance(run, Trained):
        raise InputError(
            f"{run!r:.60} is not one run; pick one, such as runs[0]. For an agent from your own "
            "loop, make one with espjax.from_agent(agent, state, env)."
        )


def _as_written(value: Any) -> float:
    """0.99, and not the 0.9900000095 that float32 makes of it."""
    return float(str(np.float32(value)))


@jax.jit
def _gvf_discounts(agent: Explainable, env: Env) -> jax.Array:
    return agent.gvf_discounts(env.spec)
