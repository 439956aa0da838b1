"""Wrappers and environments as people write them, against what their rules say must happen."""

import functools
from typing import NamedTuple

import flax.struct
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import KEY, Clock, OldClock, Params, play
from gymnax import wrappers
from gymnax.environments import environment, spaces
from gymnax.environments.misc import snake
from gymnax.wrappers.purerl import GymnaxWrapper

import espjax
from espjax import rollout
from espjax._jax.batches import unpack
from espjax.envs import Env, features
from espjax.errors import InputError
from espjax.store.trees import from_arrays
from espjax.training import tracing


class Halved(GymnaxWrapper):
    """It halves the observations, and leaves `info` alone."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation / 2, state

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params=None):
        observation, *rest = self._env.step(key, state, action, params=params)
        return observation / 2, *rest


class OldHalved(Halved):
    """With five values, and an `info` of its own."""

    def step(self, key, state, action, params=None):
        observation, state, reward, done, _ = self._env.step(key, state, action, params)
        return observation / 2, state, reward, done, {}


class Indexing(Halved):
    def step(self, key, state, action, params=None):
        values = self._env.step(key, state, action, params)
        return values[0] / 2, values[1], values[2], values[3], values[4]


class FromState(Halved):
    def step(self, key, state, action, params=None):
        _, state, *rest = self._env.step(key, state, action, params)
        return self.get_obs(state) / 2, state, *rest


class Holding:
    """No base class, another name for what it holds, and a state of its own."""

    def __init__(self, env):
        self.env, self.action_space, self.default_params = env, env.action_space, Params()

    def reset(self, key, params=None):
        observation, state = self.env.reset(key, params)
        return observation / 2, (state, 0)

    def step(self, key, state, action, params=None):
        observation, inner, *rest = self.env.step(key, state[0], action, params)
        return observation / 2, (inner, state[1] + 0.5), *rest


class Subclass(Clock):
    def reset(self, key, params=None):
        observation, state = super().reset(key, params)
        return observation / 2, state

    def step(self, key, state, action, params=None):
        observation, state, reward, done, info = super().step(key, state, action, params)
        return observation / 2, state, reward, done, info


class OwnReset(OldClock):
    """A `step` as gymnax 0.0.9 had it."""

    def step(self, key, state, action, params=None):
        *moved, reward, done, info = self.step_env(key, state, action, params)
        choose = functools.partial(jax.lax.select, done)
        return *jax.tree.map(choose, self.reset_env(key, params), tuple(moved)), reward, done, info


class Around(Clock):
    """An environment that holds another, and so works by `step_env`."""

    def __init__(self, env):
        self._env = env

    def step_env(self, key, state, action, params):
        observation, *rest = self._env.step_env(key, state, action, params)
        return observation / 2, *rest


@flax.struct.dataclass
class Counted:
    env_state: object
    kept: jax.Array


class Cut(GymnaxWrapper):
    """A time limit of its own: three steps."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, Counted(state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        unlimited = params.replace(max_steps_in_episode=99)
        seen, inner, reward, ended, _, info = self._env.step(
            key, state.env_state, action, unlimited
        )
        cut = state.kept == 2
        moved = seen, Counted(inner, state.kept + 1)
        seen, state = jax.tree.map(
            functools.partial(jnp.where, cut), self.reset(key, params), moved
        )
        return seen, state, reward, ended, cut, info


class Stacked(GymnaxWrapper):
    """The last two observations. A new episode fills both places with its first."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return jnp.tile(observation, 2), Counted(state, observation)

    def step(self, key, state, action, params=None):
        seen, inner, reward, ended, cut, info = self._env.step(key, state.env_state, action, params)
        both = jnp.append(jnp.where(ended | cut, seen, state.kept), seen)
        return both, Counted(inner, seen), reward, ended, cut, info


class Twice(GymnaxWrapper):
    """It repeats each action in a `scan`."""

    def step(self, key, state, action, params=None):
        def once(state, key):
            values = self._env.step(key, state, action, params)
            return values[1], values

        return jax.tree.map(lambda x: x[-1], jax.lax.scan(once, state, jax.random.split(key))[1])


class Bonus(GymnaxWrapper):
    """It overrides only `step`, and pays 10 more at the last."""

    def step(self, key, state, action, params=None):
        observation, state, reward, done, info = self._env.step(key, state, action, params)
        return observation, state, reward + 10 * done, done, info


TIMES = [features.delta("time", lambda state: state.time)]
SCALED = {
    "info left alone": (Halved(Clock()), 2),
    "five values": (OldHalved(OldClock()), 2),
    "five values by index": (Indexing(Clock()), 2),
    "observed from the state": (FromState(Clock()), 2),
    "held by another name": (Holding(Clock()), 2),
    "subclass": (Subclass(), 2),
    "by step_env": (Around(Clock()), 2),
    "own reset": (OwnReset(), 1),
    "gymnax's five values": (wrappers.LegacyStepAPIWrapper(Clock()), 1),
    "own time limit": (Halved(Cut(Halved(Clock()))), 4),
    "stack": (OldHalved(wrappers.LogWrapper(Halved(wrappers.StickyActionWrapper(Subclass())))), 8),
}


@pytest.mark.parametrize("case", SCALED)
@pytest.mark.parametrize("fatal", [False, True])
def test_the_last_step_is_seen_through_any_wrapper(case, fatal):
    env, scale = SCALED[case]
    params = Params(max_steps_in_episode=3, fatal_time=3 if fatal else 99)
    steps = play(Env.create(env, params).set({"features": TIMES}), 5)
    ends = [False, False, True, False, False]
    assert (scale * steps.observation).ravel().tolist() == [0, 1, 2, 0, 1]
    assert (scale * steps.next_observation).ravel().tolist() == [1, 2, 3, 1, 2]
    assert (steps.terminated if fatal else steps.truncated).tolist() == ends
    assert not (steps.truncated if fatal else steps.terminated).any()
    assert (steps.features == 1).all()


def test_stacked_frames_and_a_last_reward_belong_to_the_episode_that_ended():
    steps = play(Env.create(Bonus(Stacked(Clock())), Params(max_steps_in_episode=3)), 4)
    assert steps.observation.tolist() == [[0, 0], [0, 1], [1, 2], [0, 0]]
    assert steps.next_observation.tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]
    assert steps.reward.tolist() == [1, 1, 11, 1]
    assert steps.truncated.tolist() == [False, False, True, False]


def test_a_repeated_action_ends_where_its_last_step_did():
    steps = play(Env.create(Halved(Twice(Clock())), Params(max_steps_in_episode=4)), 3)
    assert steps.next_observation.ravel().tolist() == [1, 2, 1]
    assert steps.truncated.tolist() == [False, True, False]


class Totalled(GymnaxWrapper):
    """It adds the number of all steps so far, of any episode, to observations and rewards."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, Counted(state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        seen, inner, reward, *rest = self._env.step(key, state.env_state, action, params)
        total = state.kept + 1
        return seen + total, Counted(inner, total), reward + total, *rest


@pytest.mark.parametrize("inner", [Stacked(Clock()), Cut(Clock())])
def test_a_restart_keeps_statistics_and_nothing_else(inner):
    params = Params(max_steps_in_episode=3)
    assert not Env.create(inner, params).keeps_statistics
    env = Env.create(Totalled(inner), params)
    position = env.step(KEY, env.reset(KEY, 2), np.zeros(2, int))[0]
    restarted = env.restart(KEY, position, 3)
    assert len(restarted.observation) == 3 and (restarted.observation == 2).all()
    steps = rollout.unroll(env, lambda *_: np.zeros(3, int), KEY, restarted, 3)[1]
    assert steps.reward[:, 0].tolist() == [4, 5, 6]
    assert steps.done[:, 0].tolist() == [False, False, True]


@pytest.mark.parametrize("algorithm", ["dqn", "reinforce"])
def test_evaluations_go_on_from_the_statistics_of_training(tiny, algorithm):
    experiment = tiny(algorithm, Totalled(Clock()), params=Params(max_steps_in_episode=1))
    runs = espjax.train(experiment.set({"loop.evaluations": 1}), progress=False)
    # Each of 4 environments took 100 steps. A restart takes one, and so did each of 10 rollouts.
    restarts = 1 + 10 * (algorithm == "reinforce")
    assert runs.final["eval_return"][0] == 1 + (100 + restarts + 1)
    with pytest.raises(InputError, match=r"Totalled\(Clock\) keeps running statistics"):
        espjax.evaluate(runs)


@pytest.mark.parametrize("scanned", [False, True])
def test_the_frames_of_a_repeated_action_stay_apart_at_the_end(scanned):
    class Both(GymnaxWrapper):
        def reset(self, key, params=None):
            observation, state = self._env.reset(key, params)
            return jnp.tile(observation, 2), state

        def step(self, key, state, action, params=None):
            first, state, *_ = self._env.step(key, state, action, params)
            second, *rest = self._env.step(key, state, action, params)
            return jnp.append(first, second), *rest

    class Scanned(Both):
        def step(self, key, state, action, params=None):
            def once(state, _):
                values = self._env.step(key, state, action, params)
                return values[1], values

            frames, *rest = jax.lax.scan(once, state, length=2)[1]
            return frames.ravel(), *jax.tree.map(lambda x: x[-1], rest)

    env = Env.create((Scanned if scanned else Both)(Clock()), Params(max_steps_in_episode=4))
    assert play(env, 3).next_observation.tolist() == [[1, 2], [3, 4], [1, 2]]


def test_wrappers_that_keep_info_step_their_environment_once():
    class Marked(Clock):
        def get_obs(self, state):
            return jnp.sinh(super().get_obs(state))

        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(0)

    env = Env.create(Bonus(Halved(wrappers.LogWrapper(Marked()))))
    assert (
        str(jax.make_jaxpr(env.step)(KEY, env.reset(KEY, 1), np.zeros(1, int))).count("= sinh") == 1
    )


@flax.struct.dataclass
class Turns:
    turn: int


@flax.struct.dataclass
class Horizon:
    horizon: int = 3


@flax.struct.dataclass
class InheritedHorizon(environment.EnvParams):
    horizon: int = 3


class OwnHorizon(Clock):
    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return self.get_obs(state), state, 1.0, state.time >= params.horizon, {}


class OldOwnHorizon(OwnHorizon):
    def is_terminal(self, state, params):
        return state.time >= params.horizon


class OwnCounter(Clock):
    def reset_env(self, key, params):
        return jnp.zeros(1), Turns(0)

    def is_terminal(self, state, params):
        return state.turn >= params.max_steps_in_episode

    def step_env(self, key, state, action, params):
        state = Turns(state.turn + 1)
        return jnp.zeros(1), state, 1.0, self.is_terminal(state, params), {}


class LimitInFlag(Clock):
    """The flag includes the limit. The task also ends by itself, after `end` steps."""

    def __init__(self, end):
        self.end = end

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        done = (state.time >= params.max_steps_in_episode) | (state.time >= self.end)
        return self.get_obs(state), state, 1.0, done, {}


class CounterInFlag(Clock):
    def reset_env(self, key, params):
        return jnp.zeros(1), Turns(0)

    def step_env(self, key, state, action, params):
        done = state.turn + 2 >= params.max_steps_in_episode + 1
        return jnp.zeros(1), Turns(state.turn + 1), 1.0, done, {}


@flax.struct.dataclass
class StaticLimit:
    max_steps_in_episode: int = flax.struct.field(pytree_node=False, default=3)


class TupleLimit(NamedTuple):
    max_steps_in_episode: int = 3


class Diary(Clock):
    """The limit sizes an array of the state."""

    def reset_env(self, key, params):
        return jnp.zeros(1), Motion(0, 0.0, jnp.zeros(params.max_steps_in_episode))

    def step_env(self, key, state, action, params):
        place = state.place + jnp.ones(params.max_steps_in_episode)
        return jnp.zeros(1), Motion(state.time + 1, 0.0, place), 1.0, False, {}


class Nested(GymnaxWrapper):
    """Its parameters hold those of the environment inside it."""

    def reset(self, key, params):
        return self._env.reset(key, params["inner"])

    def step(self, key, state, action, params):
        return self._env.step(key, state, action, params["inner"])


class OneStep(Clock):
    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state.replace(time=state.time + 1), 1.0, False, {}


@pytest.mark.parametrize(
    ("env", "params", "length", "ending"),
    [
        (OwnHorizon(), Horizon(), 3, "terminated"),
        (OwnHorizon(), InheritedHorizon(), 3, "terminated"),
        (OldOwnHorizon(), Horizon(), 3, "terminated"),
        (OldOwnHorizon(), InheritedHorizon(), 3, "terminated"),
        (OwnHorizon(), InheritedHorizon(max_steps_in_episode=2), 2, "truncated"),
        (OwnCounter(), Params(max_steps_in_episode=3), 3, "truncated"),
        (LimitInFlag(end=9), Params(max_steps_in_episode=3), 3, "truncated"),
        (LimitInFlag(end=3), Params(max_steps_in_episode=3), 3, "terminated"),
        (CounterInFlag(), Params(max_steps_in_episode=3), 3, "truncated"),
        (LimitInFlag(end=9), StaticLimit(), 3, "truncated"),
        (LimitInFlag(end=3), StaticLimit(), 3, "terminated"),
        (LimitInFlag(end=9), TupleLimit(), 3, "truncated"),
        (Diary(), StaticLimit(), 3, "truncated"),
        (Nested(LimitInFlag(end=9)), {"inner": Params(max_steps_in_episode=3)}, 3, "truncated"),
        (OneStep(), environment.EnvParams(), 1, "truncated"),
    ],
)
def test_a_horizon_may_have_any_name(env, params, length, ending):
    steps = play(Env.create(env, params), 6)
    ends = [time % length == 0 for time in range(1, 7)]
    assert steps.done.tolist() == getattr(steps, ending).tolist() == ends
    assert steps.terminated.any() == (ending == "terminated")


@flax.struct.dataclass
class Motion(environment.EnvState):
    speed: float
    place: float


class Falling(Clock):
    """Integers at the start. The speed turns into a float, and a step later so does the place."""

    def reset_env(self, key, params):
        return jnp.array([0]), Motion(0, 0, 0)

    def step_env(self, key, state, action, params):
        state = Motion(state.time + 1, state.speed + 0.5, state.place + state.speed)
        return state.place[None], state, 0, False, {}


class Rounding(Clock):
    """Floats at the start, and integers afterwards."""

    def reset_env(self, key, params):
        return jnp.array([0.5]), Motion(0, 0.5, 0.5)

    def step_env(self, key, state, action, params):
        return jnp.array([2]), Motion(state.time + 1, 2, 2), state.place, False, {}


def test_no_number_is_lost_where_reset_and_step_differ_in_type():
    params = Params(max_steps_in_episode=4)
    falling = play(Env.create(wrappers.LogWrapper(Falling()), params), 8)
    assert falling.observation.ravel().tolist() == [0, 0, 0.5, 1.5] * 2
    rounding = play(Env.create(Rounding(), params), 8)
    assert rounding.observation.ravel().tolist() == rounding.reward.tolist() == [0.5, 2, 2, 2] * 2


class OnlyObserves(GymnaxWrapper):
    def get_obs(self, state):
        return jnp.zeros(1)


class HalvedAndCut(Cut):
    def step(self, key, state, action, params=None):
        observation, *rest = super().step(key, state, action, params)
        return observation / 2, *rest


class Choosy(Clock):
    def legal_actions(self, observation):
        return jnp.arange(2) == observation[0] % 2


class Growing(Clock):
    def reset_env(self, key, params):
        return jnp.zeros(1), Motion(0, 0.0, 0.0)

    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state.replace(place=jnp.zeros(2)), 0.0, False, {}


class BadMask(Clock):
    def action_mask(self, state, params):
        return jnp.ones(3, bool)


class OtherMask(Clock):
    def action_mask(self, state):
        return jnp.ones(2, bool)


class Backwards(Clock):
    def action_space(self, params=None):
        return spaces.Box(1.0, 0.0, (1,))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OnlyObserves(Clock()), "OnlyObserves overrides get_obs, which gymnax never calls"),
        (lambda: HalvedAndCut(Clock()), "HalvedAndCut.step truncates.*final_observation"),
        (lambda: Halved(Choosy()), "Halved changes the observations that legal_actions"),
        (Growing, r"state.place has shape \(\) after a reset, but \(2,\)"),
        (BadMask, r"action_mask\(state, params\) has shape \(3,\)"),
        (OtherMask, r"calls OtherMask.action_mask\(state, params\), and cannot"),
        (Backwards, "low bounds"),
        (lambda: Clock, r"did you mean Clock\(\)"),
        (lambda: gymnasium.make("CartPole-v1"), "is one Gymnasium env.*Give a function"),
        (lambda: gymnasium.make_vec("CartPole-v1"), "is one Gymnasium env"),
    ],
)
def test_what_cannot_be_trained_rightly_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        espjax.preset("ppo", make())


def test_a_state_that_a_step_hides_is_not_given_to_features():
    class Bypassing(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            return Clock().step(key, state, action, params)

    env = Env.create(Bypassing(Clock()), Params(max_steps_in_episode=2))
    assert play(env, 3).next_observation.ravel().tolist() == [1, 2, 1]
    with pytest.raises(InputError, match="There is no next_state"):
        play(env.set({"features": TIMES}), 1)


def test_a_wrapper_that_keeps_the_observations_keeps_their_mask():
    spec = Env.create(Bonus(wrappers.LogWrapper(Choosy()))).spec
    assert spec.legal(np.array([[0.0], [1.0]]), None).tolist() == [[True, False], [False, True]]


def test_a_scaled_state_number_is_no_longer_read_as_one():
    lake = gymnax.make("FrozenLake-misc")[0]
    assert [Env.create(kind(lake)).spec.num_states for kind in (Bonus, Halved)] == [16, 0]


class Lamp(Clock):
    binary_observations = True

    def get_obs(self, state):
        return jnp.ones((2, 2, 1))


def test_only_observations_of_zeros_and_ones_become_bits():
    class Dim(snake.Snake):
        def get_obs(self, state, params=None, key=None):
            return super().get_obs(state) / 2

    assert Env.create(Bonus(Lamp())).layout.dtype == bool
    assert (play(Env.create(Halved(Lamp())), 1).observation == 0.5).all()
    assert Env.create(Dim()).reset(KEY, 1).observation.max() == 0.5


@pytest.mark.parametrize("name", ["Pong-misc", "Snake-misc"])
def test_pong_and_snake_lose_nothing_as_bits(name):
    env, params = gymnax.make(name)

    def step(state, key):
        action = env.action_space(params).sample(key)
        _, state, *_, info = env.step(key, state, action, params)
        return state, info["final_observation"]

    first, state = env.reset(jax.random.key(0), params)
    _, seen = jax.lax.scan(step, state, jax.random.split(jax.random.key(1), 300))
    assert set(np.unique(seen)) == set(np.unique(first)) == {0, 1}
    assert Env.create(name).layout.dtype == bool


def test_a_checkpoints_float_images_become_bits():
    images = np.random.default_rng(0).integers(2, size=(1, 2, 3, 10, 10, 3)).astype(np.float32)
    experiment = espjax.preset("dqn", "Snake-misc")
    like = tracing.of(experiment).carry.memory.buffer.images
    words = jax.ShapeDtypeStruct((1, 2, 3, *like.frames.shape[2:]), like.frames.dtype)
    old = {"memory.buffer.images.frames": images.reshape(1, 2, 3, -1), "seen": images}
    wanted = {"memory": {"buffer": {"images": {"frames": words}}}, "seen": images > 0}
    new = from_arrays(old, wanted)
    rows = new["memory"]["buffer"]["images"]["frames"][0, 1]
    np.testing.assert_array_equal(unpack(rows, like.image), images[0, 1])
    assert new["seen"].dtype == bool
