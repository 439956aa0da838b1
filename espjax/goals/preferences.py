"""A learned reward in place of the environment's, from a person's answers or from an oracle.

As in Christiano et al. (2017), an ensemble of networks r(s, a) is fitted to comparisons of two
segments. It uses the Bradley-Terry model, and assumes that one answer in ten is random. Unlike in
the paper, the reward is not normalised: a segment stops where its episode ends, so the answers also
say whether ending is good. Rewards are replaced as each batch is used, so none is out of date.

The oracle is asked in evenly spaced rounds, separately for each seed. A round draws pairs from the
last 8,000 or so training steps, and asks about the tenth on which the ensemble disagrees most.
Before the first round, the reward is 0.
"""

import dataclasses
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from espjax.envs import Env
from espjax.errors import InputError
from espjax.goals.data_file import DataFile, file_setting
from espjax.networks.reward import RewardEnsemble, Segments
from espjax.ops.preferences import oracle_preferences
from espjax.settings import Holder, setting
from espjax.types import PyTree, Transition

CANDIDATES = 10  # pairs drawn for each that is asked about, as in the paper
RECENT_STEPS = 8192  # the oracle's segments come from this many of the latest


@dataclasses.dataclass(frozen=True)
class Answers(DataFile):
    """A person's answers: the fields of `Segments` [pairs, 2, length, ...] and `label` [pairs]."""

    reader = "espjax.store.answers.read"

    def check(self, env: Env) -> None:
        if self.arrays is None:
            return
        spec, action = env.spec, self.arrays["action"]
        shapes = self.arrays["observation"].shape[3:], action.shape[3:]
        fits = shapes == (spec.observation_shape, () if spec.discrete else (len(spec.action_low),))
        if not fits or (spec.discrete and action.max() >= spec.num_actions):
            raise InputError(f"The pairs in {self.name} are not of {env.name}; ask about its own.")

    def teach(self, ensemble: RewardEnsemble, key: jax.Array, updates: int) -> RewardEnsemble:
        arrays = {field: jnp.asarray(array) for field, array in self.needed().items()}
        labels = arrays.pop("label")
        return ensemble.fit(key, Segments(**arrays), labels, updates)


def draw_pairs(
    key: jax.Array, done: jax.Array, count: int, length: int, written: int | jax.Array
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Draw pairs of segments from a ring buffer [time, envs] that has had `written` steps.

    Returns their index into the buffer, and which of their steps are valid: [count, 2, length].
    """
    time_key, env_key = jax.random.split(key)
    oldest = jnp.maximum(written - len(done), 0)
    time = jax.random.randint(time_key, (count, 2, 1), oldest, written - length + 1)
    time += jnp.arange(length)
    index = time % len(done), jax.random.randint(env_key, (count, 2, 1), 0, done.shape[1])
    ends = done[index]
    return index, (jnp.cumsum(ends, axis=-1) == ends) & (time < written)


class _Steps(NamedTuple):
    observation: jax.Array
    action: jax.Array
    reward: jax.Array
    done: jax.Array


class Oracle(flax.struct.PyTreeNode):
    """Compares segments by their true rewards. They come from training, so they cost no steps."""

    recent: _Steps  # a ring buffer [time, envs]
    pairs: Segments  # [budget, 2, length, ...]
    labels: jax.Array  # [budget]

    @classmethod
    def empty(cls, like: Transition, period: int, budget: int, length: int) -> "Oracle":
        """`like` is an example step of all environments, and `watch` gets `period` at a time."""
        step = _Steps(like.observation, like.action, like.reward, like.terminated)
        envs = like.reward.shape[0]
        slots = -(-max(RECENT_STEPS // envs, 2 * length) // period) * period
        pairs = Segments(step.observation, step.action, step.done)
        return cls(_zeros(step, slots, envs), _zeros(pairs, budget, 2, length), jnp.zeros(budget))

    def watch(self, iteration: jax.Array, steps: Transition, real: jax.Array | bool) -> "Oracle":
        """Remember an iteration's steps [time, envs], if they are `real`."""
        first = iteration * len(steps.reward) % len(self.recent.reward)
        new = _Steps(steps.observation, steps.action, steps.reward, steps.done)
        old = jax.tree.map(lambda ring: ring[first + jnp.arange(len(new.reward))], self.recent)
        new = jax.tree.map(lambda a, b: jnp.where(real, a, b), new, old)
        return self.replace(recent=_insert(self.recent, new, first))

    def ask(
        self,
        ensemble: RewardEnsemble,
        key: jax.Array,
        written: jax.Array,
        first: jax.Array,
        count: int,
    ) -> "Oracle":
        """Label `count` recent pairs on which the ensemble disagrees, and put them at `first`."""
        recent, length = self.recent, self.pairs.valid.shape[-1]
        index, valid = draw_pairs(key, recent.done, CANDIDATES * count, length, written)
        drawn = Segments(recent.observation[index], recent.action[index], valid)
        chosen = ensemble.most_disputed(drawn, count)
        pairs, rewards = jax.tree.map(lambda array: array[chosen], (drawn, recent.reward[index]))
        new = pairs, oracle_preferences(rewards, pairs.valid)
        return Oracle(recent, *_insert((self.pairs, self.labels), new, first))


class RewardLearner(flax.struct.PyTreeNode):
    """The state of the learned reward during a run."""

    ensemble: RewardEnsemble
    labelled: jax.Array  # [], the pairs that it has been fitted to
    oracle: Oracle | None = None

    def relabel(self, batch: Transition) -> Transition:
        """The batch, with the learned reward in place of the environment's."""
        reward = self.ensemble.reward(batch.observation, batch.action)
        ahead = batch.ahead and tuple(a._replace(step=self.relabel(a.step)) for a in batch.ahead)
        return batch.replace(reward=jnp.where(self.labelled > 0, reward, 0), ahead=ahead)

    def round(
        self, key: jax.Array, written: jax.Array, count: int, updates: int
    ) -> "RewardLearner":
        """Ask the oracle about `count` more pairs, and go on fitting."""
        assert self.oracle is not None
        ask_key, fit_key = jax.random.split(key)
        # If a finished run is lengthened, each further round overwrites the newest pairs.
        first = jnp.minimum(self.labelled, len(self.oracle.labels) - count)
        oracle = self.oracle.ask(self.ensemble, ask_key, written, first, count)
        ensemble = self.ensemble.fit(fit_key, oracle.pairs, oracle.labels, updates, first + count)
        return RewardLearner(ensemble, self.labelled + count, oracle)


class Preferences(Holder):
    """The settings of learning from preferences."""

    answers: Answers | None = file_setting(
        Answers, "A folder that `espjax ask` made. The agent sees only a reward learned from it."
    )
    preferences: int = setting(
        0,
        "Comparisons to ask of an oracle. The agent sees only a reward learned from them.",
        static=True,
        low=0,
    )
    preference_rounds: int = setting(
        20, "Rounds in which the oracle of preferences is asked.", static=True, low=1
    )
    segment_length: int = setting(
        20, "Steps in each segment that the oracle compares.", static=True, low=1
    )
    reward_hidden: tuple[int, ...] = setting(
        (32, 32), "Hidden layers of each network that learns the reward.", low=1
    )
    reward_members: int = setting(
        3, "Networks in the ensemble that learns the reward.", static=True, low=1
    )
    reward_updates: int = setting(
        2000, "Updates of the reward networks, over all rounds.", static=True, low=1
    )

    @property
    def rounds(self) -> int:
        return min(self.preference_rounds, self.preferences)

    def check(self, env: Env, iterations: int) -> None:
        if self.answers and self.preferences:
            raise InputError("loop.answers and loop.preferences both give a reward; keep one.")
        if self.answers:
            self.answers.check(env)
        if self.preferences and iterations <= self.rounds:
            raise InputError(
                f"loop.steps gives {iterations} iterations, too few for "
                f"{self.rounds} rounds of asking; raise it, or lower loop.preference_rounds."
            )

    def ensemble(self, env: Env, key: jax.Array) -> RewardEnsemble:
        return RewardEnsemble.create(key, env.spec, self.reward_hidden, self.reward_members)

    def learner(
        self, env: Env, key: jax.Array, like: Transition, period: int
    ) -> RewardLearner | None:
        if not (self.answers or self.preferences):
            return None
        start_key, fit_key = jax.random.split(key)
        ensemble = self.ensemble(env, start_key)
        if self.answers:
            count = jnp.int32(len(self.answers.needed()["label"]))
            return RewardLearner(self.answers.teach(ensemble, fit_key, self.reward_updates), count)
        oracle = Oracle.empty(like, period, self.preferences, self.segment_length)
        return RewardLearner(ensemble, jnp.int32(0), oracle)

    def ask(self, key: jax.Array, written: jax.Array, learner: RewardLearner) -> RewardLearner:
        """One round of asking and fitting, once each environment has taken `written` steps."""
        count, updates = self.preferences // self.rounds, -(-self.reward_updates // self.rounds)
        return learner.round(key, written, count, updates)


def _zeros(step: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(leading + x.shape[1:], x.dtype), step)


def _insert(whole: PyTree, part: PyTree, first: jax.Array) -> PyTree:
    def one(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), first, 0)

    return jax.tree.map(one, whole, part)
