"""Observations in any form, masks from the state, and unusual action spaces."""

import collections

import flax.struct
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import Clock, Params, play
from gymnax import wrappers
from gymnax.environments import spaces

import espjax
from espjax import rollout
from espjax.envs import Env, features
from espjax.errors import InputError
from espjax.loops import Demonstrations
from espjax.training import programs, tracing

LARGE = 2**24 + 1  # the first integer that float32 lacks


@flax.struct.dataclass
class Record:
    when: jax.Array
    also: jax.Array


class Formed(Clock):
    def __init__(self, form):
        self.form = form

    def get_obs(self, state):
        return self.form(jnp.int32(state.time))


def untrained(algorithm, env, **changes):
    experiment = espjax.preset(algorithm, env).set({"agent.hidden": [4], **changes})
    state = jax.jit(experiment.agent.init, static_argnums=1)(jax.random.key(0), experiment.env.spec)
    return espjax.Run(0, 0, 0, experiment, state)


FORMS = {
    "dict": (lambda t: {"z": t[None] / 2, "a": t}, [2, 1]),
    "ordered": (lambda t: collections.OrderedDict(z=t[None] / 2, a=t), [1, 2]),
    "tuple": (lambda t: (t, t / 2), [2, 1]),
    "list": (lambda t: [jnp.stack([t, t]), t > 0], [2, 2, 1]),
    "dataclass": (lambda t: Record(t / 2, jnp.uint8(t)), [1, 2]),
    "nested": (lambda t: {"b": (t > 0, {"c": jnp.full((2, 1), t / 2)}), "a": t}, [2, 1, 1, 1]),
    "half": (lambda t: (jnp.float16(t), t + 2047), [2, 2049]),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_observation_reads_as_training_saw_it(form):
    make, flat = FORMS[form]
    env, given = Env.create(Formed(make)), make(jnp.int32(2))
    trained_on = play(env, 3).observation
    assert trained_on[2].tolist() == flat
    as_lists = jax.tree.map(lambda part: part.tolist(), given)
    for each in (given, as_lists, flat, tuple(flat), np.array(flat, np.uint16)):
        read = env.read(each)[0]
        assert (read.tolist(), read.dtype) == (flat, trained_on.dtype)
    batch = jax.vmap(make)(jnp.arange(3))
    listed = [make(jnp.int32(time)) for time in range(3)]
    for read in (env.read(batch)[0], jax.jit(env.read)(batch)[0], env.read(listed)[0]):
        np.testing.assert_array_equal(read, trained_on)
    assert jax.tree.all(jax.tree.map(np.array_equal, env.layout.decode(trained_on[2]), given))


def test_a_list_of_observations_is_not_mistaken_for_their_parts():
    def pair(kind):
        return lambda t: kind([jnp.full(2, t), jnp.full(2, 10 * t)])

    listed = [pair(tuple)(1), pair(tuple)(2)]
    assert Env.create(Formed(pair(tuple))).read(listed)[0].tolist() == [
        [1, 1, 10, 10],
        [2, 2, 20, 20],
    ]
    with pytest.raises(InputError, match="a list of observations, or one whose parts are batches"):
        Env.create(Formed(pair(list))).read([pair(list)(1), pair(list)(2)])


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (lambda t: {"floor": t}, "int32"),
        (lambda t: (jnp.uint8(t), jnp.uint8(t)), "uint8"),
        (lambda t: [jnp.full((3, 3, 1), t, jnp.uint8), t / 2], "float32"),
    ],
)
def test_a_nest_is_one_vector_of_its_common_type(form, dtype):
    env = Env.create(Formed(form))
    assert (env.layout.dtype, len(env.spec.observation_shape), env.spec.num_states) == (dtype, 1, 0)
    assert play(env, 3).observation[2, 0] == 2


def test_a_dictionary_with_numbers_for_keys_is_exported():
    run = untrained("dqn", Formed(lambda t: {1: t / 2, 0: t / 4}))
    exported = jax.export.deserialize(espjax.export(run))
    first, second = np.float32([[-9, 9, 0], [9, -9, 0]])
    assert (exported.call({"0": first, "1": second}) == run.act({0: first, 1: second})).all()


def test_features_get_binary_observations_in_their_own_type():
    class Lamps(Formed):
        binary_observations = True

    both = features.Feature("lit", lambda step: step.observation[0] + step.next_observation[1])
    env = Env.create(Lamps(lambda _: jnp.ones(2))).set({"features": [both]})
    assert env.layout.dtype == bool and play(env, 1).features == 2


def test_a_wrong_observation_is_named():
    env = Env.create(Formed(FORMS["ordered"][0]))
    assert env.read({"a": 2, "z": [1]})[0].tolist() == [1, 2]
    for given, message in [
        ({"a": 2}, "lacks the parts"),
        ({"a": 2, "z": [1, 1]}, r"observation\['z'\] has shape \(2,\)"),
        ({"a": [2, 2], "z": [1]}, "batches of shapes"),
        (np.zeros(3), r"has shape \(3,\), but this agent reads \(2,\)"),
    ]:
        with pytest.raises(InputError, match=message):
            env.read(given)


def test_bytes_mean_the_same_in_any_type():
    run = untrained("esp_dqn", Formed(lambda t: jnp.full(2, t, jnp.uint8)))
    bytes_ = np.ones(2, np.uint8)
    expected = np.asarray(run.experiment.agent.q_values(run.state, bytes_))
    for given in (bytes_, [1, 1], np.ones(2)):
        np.testing.assert_allclose(run.q_values(given), expected, atol=1e-6)
        assert espjax.explain(run, given).preferred_q == pytest.approx(expected.max(), abs=1e-6)
    for given in ([1 / 255, 0], [256, 0]):
        with pytest.raises(InputError, match="this environment's are uint8"):
            run.act(given)


class Parity(Formed):
    """The legal action is the parity of a number that float32 cannot hold."""

    def __init__(self):
        super().__init__(lambda t: {"noise": jnp.ones(1), "count": LARGE + 2 * t})

    def legal_actions(self, observation):
        return jnp.arange(2) == observation["count"] % 2


def test_the_environments_functions_get_its_own_observations():
    seen = features.Feature("noise", lambda step: step.next_observation["noise"][0])
    run = untrained("dqn", Parity(), **{"env.features": [seen]})
    steps = play(run.experiment.env, 2)
    assert steps.mask.tolist() == steps.next_mask.tolist() == [[False, True]] * 2
    assert steps.features.tolist() == [[1], [1]]
    assert run.act({"noise": [[1.0]] * 2, "count": [LARGE, LARGE + 1]}).tolist() == [1, 0]

    class Shifts(Formed):
        def legal_actions(self, observation):
            return observation["free"]

        def afterstate(self, observation, action):
            return observation | {"at": observation["at"] + action}

    spec = Env.create(Shifts(lambda t: {"free": jnp.arange(2) > t, "at": t / 2})).spec
    assert spec.legal_actions(jnp.array([3.0, 0, 1])).tolist() == [False, True]
    assert spec.afterstate(jnp.array([3.0, 0, 1]), 1).tolist() == [4, 0, 1]


def as_tuple(t):
    return t / 1, jnp.array([10, 20]) * t, -t


def as_dict(t):
    return dict(zip("abc", as_tuple(t), strict=True))


@pytest.mark.parametrize(
    ("form", "read", "expected"),
    [
        (as_tuple, lambda seen: seen[2], -1),
        (as_tuple, lambda seen: seen[1].sum(), 30),
        (as_dict, lambda seen: seen["c"], -1),
    ],
)
def test_a_feature_reads_the_parts(form, read, expected):
    feature = features.Feature("mine", lambda step: read(step.next_observation))
    assert play(Env.create(Formed(form)).set({"features": [feature]}), 1).features == expected


@pytest.mark.parametrize("form", [as_tuple, as_dict])
def test_a_function_written_for_the_flat_vector_is_told_what_it_gets(form):
    class Flat(Formed):
        def legal_actions(self, observation):
            return observation[2:] > 0

    with pytest.raises(InputError, match=r"Flat\.legal_actions.* not as one flat vector"):
        Env.create(Flat(form))
    feature = features.Feature("mine", lambda step: step.observation[3])
    with pytest.raises(InputError, match=r"'mine' raised .* not as one flat vector"):
        play(Env.create(Formed(form)).set({"features": [feature]}), 1)


def test_masks_and_tables_read_the_parts():
    class Tabled(Formed):
        def action_mask(self, state):
            """A helper, such as one that fills in the observation."""

        def legal_actions(self, observation):
            return observation["b"] > 15

        def num_states(self, params):
            return 99

        def state_index(self, params):
            return lambda observation: observation["a"].astype(int)

    env, seen = Env.create(Tabled(as_dict)), jnp.array([1.0, 10, 20, -1])
    assert env.spec.legal_actions(seen).tolist() == [False, True]
    assert env.spec.state_index(seen) == 1
    env.require_mask(None)


def test_a_mask_is_carried_only_if_it_reads_what_may_be_rounded():
    class Shown(Formed):
        def legal_actions(self, observation):
            return observation["free"]

    def form(kind):
        return lambda t: {"free": jnp.ones(2, kind), "count": t, "speed": t / 2}

    assert [Env.create(Shown(form(kind))).gives_masks for kind in (bool, int)] == [False, True]


def test_too_few_values_for_their_names_are_refused():
    pair = features.each(["one", "two"], lambda step: step.observation)
    with pytest.raises(InputError, match=r"'one' has shape \(1,\); give it \(2,\)"):
        play(Env.create(Clock()).set({"features": pair}), 1)


class Locks(Clock):
    """Action a pays a + 1, and an illegal one 100. The state alone says which is locked."""

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def get_obs(self, state):
        return jnp.ones(1)

    def action_mask(self, state, params):
        return (jnp.arange(3) != 2 - state.time % 2) & (state.time != params.fatal_time)

    def step_env(self, key, state, action, params):
        observation, moved, _, terminated, info = super().step_env(key, state, action, params)
        reward = jnp.where(self.action_mask(state, params)[action], action + 1.0, 100.0)
        return observation, moved, reward, terminated, info


EVEN, ODD = [True, True, False], [True, False, True]
LOCKS = Locks()


@pytest.mark.parametrize("fatal", [False, True])
def test_a_mask_from_the_state_is_that_of_the_last_state_too(fatal):
    params = Params(max_steps_in_episode=3, fatal_time=3 if fatal else 99)
    env = Env.create(wrappers.LogWrapper(LOCKS), params)
    steps = play(env, 4)
    assert steps.mask.tolist() == [EVEN, ODD, EVEN, EVEN]
    assert steps.next_mask.tolist() == [ODD, EVEN, [True] * 3 if fatal else ODD, ODD]


@pytest.mark.parametrize(
    "algorithm", ["esp_dqn", "esp_pqn", "ppo_rnn", "trpo", "reinforce", "actor_critic"]
)
def test_every_kind_of_agent_takes_a_mask_from_the_state(algorithm):
    experiment = espjax.preset(algorithm, LOCKS)
    inputs = programs.Inputs(experiment.agent, experiment.env, 0)
    carry = tracing.of(experiment).carry
    after = jax.eval_shape(tracing.advance, carry, inputs, experiment.loop, 0, 1)
    assert after.position.mask.shape == (experiment.loop.num_envs, 3)


def test_a_policy_gradient_agent_never_takes_a_locked_action(tiny):
    assert espjax.train(tiny("ppo", LOCKS), progress=False).curves["train_return"].max() <= 12


def test_values_explanations_and_audits_keep_to_a_mask_from_the_state():
    class Seen(Locks):
        def get_obs(self, state):
            return jax.nn.one_hot(state.time % 2, 2)

    env = Seen()
    shown = Demonstrations.record(Env.create(env), lambda *_: jnp.zeros(1, int), 4)
    assert shown.arrays["next_action_mask"].tolist() == [ODD, EVEN] * 2
    changes = {"agent.hidden": [16], "agent.discount": 0.5, "agent.learning_rate": 0.01}
    changes |= {"agent.target_period": 10, "loop.evaluations": 1, "loop.batch_size": 32}
    experiment = espjax.preset("dqn", env).set(changes | {"loop.demonstrations": shown})
    runs = espjax.train(experiment, steps=3000, progress=False)
    run, best = runs[0], [14 / 3, 16 / 3]  # V(even) = 2 + V(odd) / 2, V(odd) = 3 + V(even) / 2
    assert runs.final["eval_return"][0] == 2 + 3 + 2 + 3 + 2
    assert runs.curves["train_return"].max() <= 12
    assert run.q_values(np.eye(2), [EVEN, ODD]).max(axis=1) == pytest.approx(best, abs=0.1)
    assert run.act(np.eye(2), [EVEN, ODD]).tolist() == [1, 2]
    with pytest.raises(InputError, match="depend on its state"):
        run.act([1, 0])

    observation, state = env.reset(jax.random.key(0))
    why = espjax.explain(run, observation, state=state)
    assert (why.preferred, why.other, why.measured_gap) == (1, 0, pytest.approx(1))
    with pytest.raises(InputError, match="other=2 is illegal"):
        espjax.explain(run, observation, other=2, state=state)
    audit = espjax.audit(run, states=20)
    assert (audit.pairs, audit.regret) == (20, 0)


class Dial(Clock):
    def __init__(self, space):
        self.space = space

    def action_space(self, params=None):
        return self.space

    def step_env(self, key, state, action, params):
        assert action.dtype == self.space.dtype
        observation, state, _, terminated, info = super().step_env(key, state, 0, params)
        return observation, state, action.sum(), terminated, info


@pytest.mark.parametrize("shape", [(), (2, 1), (2, 2)])
def test_actions_have_the_shape_of_their_box(shape):
    high = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    shaped = features.Feature("shaped", lambda step: step.action.shape == shape)
    run = untrained("ppo", Dial(spaces.Box(high, high, shape)), **{"env.features": [shaped]})
    np.testing.assert_array_equal(run.act([0.0]), high)
    actions, env, key = run.act(np.zeros((3, 1))), run.experiment.env, jax.random.key(0)
    assert actions.shape == run.act_and_remember(np.zeros((3, 1)))[0].shape == (3, *shape)
    assert jax.export.deserialize(espjax.export(run)).out_avals[0].shape[1:] == shape
    _, steps = env.step(key, env.reset(key, 3), actions)
    assert (steps.reward == high.sum()).all() and steps.features.all()
    assert steps.action.shape == (3, high.size)


def test_a_box_of_integers_gets_the_nearest_ones():
    run = untrained("ppo", Dial(spaces.Box(-2, 3, (1,), jnp.int32)))
    env, actions = run.experiment.env, jnp.array([[0.7], [-0.7], [2.6], [9.0]])
    _, steps = env.step(jax.random.key(0), env.reset(jax.random.key(0), 4), actions)
    assert steps.reward.tolist() == [1, -1, 3, 3]
    assert run.act([0.0]).dtype == jnp.int32


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_dimension_whose_bounds_meet_is_held_there(algorithm):
    run = untrained(algorithm, Dial(spaces.Box(np.array([-1, 2]), np.array([1, 2]), (2,))))
    agent, env, key = run.experiment.agent, run.experiment.env, jax.random.key(0)

    @jax.jit
    def updated(state):
        _, steps = rollout.unroll(env, rollout.acting(agent, state), key, env.reset(key, 4), 4)
        return agent.update(
            state, steps if algorithm == "ppo" else jax.tree.map(lambda x: x[0], steps)
        )

    state, info = updated(run.state)
    assert not agent.diverged(state) and np.isfinite(info["entropy"])
    assert run.act([0.0])[1] == 2
    if algorithm == "sac":  # one free dimension in [-1, 1] has at most this entropy
        policy = agent.policy(state, np.zeros((999, 1)))
        unit, log_prob = policy.draw(key)
        assert 0 < -log_prob.mean() < np.log(2) + 0.05 and not unit[:, 1].any()
