"""brax, navix, jumanji and pgx, each against its own interface."""

import functools
import json
import subprocess
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs_for_tests import play

import espjax
from espjax.envs import Env, probes, suites
from espjax.envs.adapter.stepping import only_where_done
from espjax.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Brax System", "ignore::DeprecationWarning")


class Seen(NamedTuple):
    """What a suite itself says after a reset or a step."""

    state: Any
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    mask: Any = None


def own_brax(name, limit, **options):
    import brax.envs

    def seen(state):
        cut = state.info["truncation"] > 0
        return Seen(state, state.obs, state.reward, (state.done > 0) & ~cut, cut)

    env = brax.envs.create(name, episode_length=limit, auto_reset=False, **options)
    return (
        lambda key: seen(env.reset(jax.random.key_data(key))),
        lambda _, state, action: seen(env.step(state, action)),
    )


def own_navix(name, limit, observation="symbolic"):
    import navix

    def seen(step):
        return Seen(
            step, step.observation, step.reward, step.is_termination(), step.is_truncation()
        )

    def advance(key, step, action):
        return seen(env.step(step.replace(state=step.state.replace(key=key)), action))

    env = navix.make(name, limit, observation_fn=getattr(navix.observations, observation))
    return lambda key: seen(env.reset(key)), advance


def own_jumanji(name, limit, **options):
    import jumanji

    def seen(state, step):
        ends = step.last() & (step.discount == 0), step.last() & (step.discount > 0)
        if hides_clock:
            ends = step.last(), ~step.last() & (state.step_count == limit)
        return Seen(state, step.observation, step.reward, *ends, step.observation.action_mask)

    def advance(key, state, action):
        parts = jnp.argwhere(jnp.ones(shape), size=np.prod(shape))[action]  # in the mask's order
        return seen(*env.step(state.replace(key=key), parts.squeeze()))

    hides_clock = name == "Tetris-v0"  # whose observed `step_count` is always 0
    env = jumanji.make(name, time_limit=limit + hides_clock, **options)
    shape = env.observation_spec.action_mask.shape
    return lambda key: seen(*env.reset(key)), advance


def own_pgx(name, limit):
    import pgx

    def seen(state):
        cut = (state._step_count >= limit) & ~state.terminated  # pgx leaves the limit to its user
        ends = state.terminated, cut
        return Seen(state, state.observation, state.rewards[0], *ends, state.legal_action_mask)

    env = pgx.make(name)
    return (
        lambda key: seen(env.init(key)),
        lambda key, state, action: seen(env.step(state, action, key)),
    )


OWN = {"brax": own_brax, "navix": own_navix, "jumanji": own_jumanji, "pgx": own_pgx}
BOTH, ENDED = {"terminated", "truncated"}, {"terminated"}


def assert_observes(observation, own):
    flat = np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(own)])
    np.testing.assert_allclose(np.ravel(observation).astype(float), flat, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "limit", "options", "endings"),
    [
        ("brax/inverted_pendulum", 6, {}, BOTH),
        ("navix/Navix-Dynamic-Obstacles-5x5-v0", 6, {"observation": "symbolic_first_person"}, BOTH),
        ("jumanji/Snake-v1", 20, {"num_rows": 3, "num_cols": 4}, ENDED),
        ("jumanji/Tetris-v0", 4, {"num_rows": 6, "num_cols": 5}, BOTH),
        ("pgx/2048", 110, {}, BOTH),
        ("pgx/minatar-breakout", 10, {}, BOTH),
    ],
)
def test_the_adapter_agrees_with_the_suite(name, limit, options, endings):
    env = Env.create(name).set({"max_steps_in_episode": limit, **options})
    assert env.set({"features": "default"}).feature_set == "generic"
    suite, _, own_name = name.partition("/")
    reset, step = map(jax.jit, OWN[suite](own_name, limit, **options))
    mask_of = jax.jit(lambda envs: env.spec.legal(envs.observation, envs.mask))
    random, met, key = np.random.default_rng(0), set(), jax.random.key(0)
    envs, own = env.reset(key, 1), reset(jax.random.split(key, 1)[0])

    for time in range(max(8 * limit, 120)):
        assert_observes(envs.observation, own.observation)
        if own.mask is not None:
            legal = np.flatnonzero(np.ravel(own.mask) | ~np.any(own.mask))
            if (mask := mask_of(envs)) is None:
                assert np.all(own.mask)
            else:
                np.testing.assert_array_equal(np.flatnonzero(mask), legal)
            action = random.choice(legal)
        else:
            action = random.integers(3) if env.spec.discrete else random.uniform(-1, 1, 1)
        key = jax.random.key(time + 1)
        step_key, reset_key = jax.random.split(jax.random.split(key, 1)[0])
        envs, transition = env.step(key, envs, jnp.asarray(action)[None])
        own = step(step_key, own.state, jnp.asarray(action))

        assert_observes(transition.next_observation, own.observation)
        assert transition.reward[0] == pytest.approx(float(own.reward))
        assert (transition.terminated[0], transition.truncated[0]) == own[3:5]
        if own.terminated or own.truncated:
            met.add("terminated" if own.terminated else "truncated")
            own = reset(reset_key)
    assert met == endings


@pytest.mark.parametrize("chance", [0.0, 0.2, 1.0])
def test_a_costly_reset_reaches_every_ended_episode_and_no_other(chance):
    def restart(done, row, scale):
        return only_where_done(lambda x, y: {"x": x * y}, done, (row, scale), {"x": -row})["x"]

    done, rows = np.random.default_rng(0).random((2, 10)) < chance, np.arange(1, 21).reshape(2, 10)
    scales = np.array([2, 3])  # the parameters of two runs
    result = jax.vmap(jax.vmap(restart, (0, 0, None)))(done, rows, scales)
    np.testing.assert_array_equal(result, np.where(done, rows * scales[:, None], -rows))


def test_a_hidden_clock_truncates_though_the_suite_calls_it_an_end():
    pac_man = Env.create("jumanji/PacMan-v1")
    assert not pac_man.traits.finite_horizon
    assert pac_man.settings["max_steps_in_episode"] == 1000

    def ends(envs, key):
        envs, step = freeway.step(key, envs, jnp.zeros(1, int))
        return envs, (step.terminated[0], step.truncated[0])

    freeway, key = Env.create("pgx/minatar-freeway"), jax.random.key(0)
    _, (terminated, truncated) = jax.lax.scan(
        ends, freeway.reset(key, 1), jax.random.split(key, 2600)
    )
    assert not terminated.any()
    assert np.flatnonzero(truncated).tolist() == [2500]  # pgx's timer runs from 2,500 to -1


@pytest.mark.parametrize(("limit", "expected"), [(100, 1 - 0.9 * 5 / 100), (5, 1 - 0.9)])
def test_navix_charges_for_the_time_taken(monkeypatch, limit, expected):
    import navix

    room = functools.partial(navix.registry()["Navix-Empty-5x5-v0"], penality_coeff=0.9)
    monkeypatch.setitem(navix.registry(), "Hurry-v0", room)
    env, key = Env.create("navix/Hurry-v0").set({"max_steps_in_episode": limit}), jax.random.key(0)
    position = env.reset(key, 1)
    for name in ("forward", "forward", "rotate cw", "forward", "forward"):
        position, step = env.step(key, position, np.array([env.traits.action_names.index(name)]))
    assert step.terminated[0] and step.reward[0] == pytest.approx(expected)


def test_the_reward_of_a_registered_jumanji_game_reads_the_true_limit(monkeypatch):
    from jumanji import environments, registration

    class Hurried(environments.Maze):
        def step(self, state, action):
            state, step = super().step(state, action)
            return state, step.replace(reward=state.step_count / self.time_limit)

    monkeypatch.setitem(globals(), "Hurried", Hurried)
    entry = registration.EnvSpec("Hurried-v0", f"{__name__}:Hurried")
    monkeypatch.setitem(registration._REGISTRY, "Hurried-v0", entry)
    steps = play(Env.create("jumanji/Hurried-v0").set({"max_steps_in_episode": 2}), 3)
    assert steps.reward.tolist() == [0.5, 1, 0.5]


def test_a_brax_argument_with_a_whole_default_takes_any_number(monkeypatch):
    import brax.envs

    class Weighted(brax.envs._envs["fast"]):
        def __init__(self, weight=1, links=2, delay: int = 1):
            super().__init__()
            self.given = weight, list(range(links)), delay

    monkeypatch.setitem(brax.envs._envs, "weighted", Weighted)
    for weight in (0, 0.5, -2):
        env = Env.create("brax/weighted").set({"weight": weight, "links": 3, "delay": 0})
        assert env.gymnax.native(env.params).given == (weight, [0, 1, 2], 0)
    with pytest.raises(InputError, match=r"env\.delay=0\.5 is not a whole number"):
        env.set({"delay": 0.5})


def test_copies_of_a_state_meet_different_luck():
    env = Env.create("jumanji/Game2048-v1")
    one = env.reset(jax.random.key(0), 1)
    copies = jax.tree.map(lambda array: jnp.repeat(array, 16, axis=0), one)
    _, step = env.step(jax.random.key(1), copies, jnp.argmax(copies.observation[:, -4:], axis=1))
    assert len(np.unique(step.next_observation, axis=0)) > 4
    assert not probes.is_deterministic(env)
    assert probes.is_deterministic(Env.create("navix/Navix-Empty-Random-5x5-v0"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("pgx/chess", {}, "pgx/chess is a game for several players.*espjax list pgx"),
        ("jumanji/Cleaner-v0", {}, "Cleaner-v0 takes an action for each of several agents"),
        ("jumanji/Snake", {}, "did you mean 'jumanji/Snake-v1'"),
        ("brx/ant", {}, "Unknown suite 'brx'; did you mean 'brax'"),
        ("Navix-Empty-5x5-v0", {}, "named like navix/Navix-Empty-5x5-v0"),
        ("brax/swimmer", {}, "brax/swimmer fails in brax itself"),
        ("brax/inverted_pendulum", {"backend": "sprung"}, "did you mean 'spring'"),
        ("jumanji/Snake-v1", {"num_rows": 0}, "env.num_rows=0 is not a whole number, at least 1"),
        ("pgx/minatar-breakout", {"sticky_action_prob": 2}, "at most 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, changes, message):
    with pytest.raises(InputError, match=message):
        Env.create(name).set(changes)


def test_an_option_that_the_suite_refuses_is_named():
    ant, params = espjax.envs.make("brax/ant")
    with pytest.raises(InputError, match=r"ant cannot be built with env\.use_contact_forces=True"):
        ant.native(params.replace(use_contact_forces=True))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "navix", None)
    with pytest.raises(InputError, match=r"pip install 'espjax\[navix\]'"):
        espjax.preset("ppo", "navix/Navix-Empty-5x5-v0")


def test_listing_names_the_suites_without_importing_them(cli):
    program = (
        "import sys; from espjax.cli.listing import show; show();"
        f"assert not sys.modules.keys() & {set(suites.EXAMPLES) - {'gymnasium'}}"  # gymnax needs it
    )
    listed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert listed.returncode == 0, listed.stderr
    assert all(example in listed.stdout for example in suites.EXAMPLES.values())
    games = cli("list", "pgx").text.split()
    assert "pgx/2048" in games
    assert "pgx/chess" not in games


def test_a_run_is_stored_lengthened_and_explained_by_name(cli, tmp_path):
    changes = ["env.board_size=3", "agent.hidden=8", "loop.num_envs=4", "loop.rollout_length=8"]
    changes += ["loop.evaluations=1", "loop.eval_episodes=2"]
    options = [word for change in changes for word in ("--set", change)]
    train = ["train", "ppo", "Jumanji/game2048_v1", "--seeds", 1, "--out", tmp_path / "run"]
    for steps in (64, 128):
        trained = cli(*train, *options, "--steps", steps, "--keep-buffer")
        assert not trained.code, trained.text

    run = espjax.load(tmp_path / "run")[0]
    assert run.experiment.env.name == "jumanji/Game2048-v1"
    assert run.experiment.env.spec.observation_shape == (3 * 3 + 4,)
    explained = cli("explain", tmp_path / "run", "--out", tmp_path / "why.json")
    assert not explained.code, explained.text
    assert "measured_delta" in json.dumps(json.loads((tmp_path / "why.json").read_text()))
