"""The promises of `train`, and the faults that users meet in other libraries."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from envs_for_tests import Params, Treadmill

import espjax
from espjax.errors import InputError, StoreError
from espjax.training import programs, tracing

TREADMILL = Treadmill()
OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 4))


def train(*arguments, **options):
    return espjax.train(*arguments, progress=False, **options)


def flat(run):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(run.state.params)])


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_values_bootstrap_through_a_time_limit(tiny, algorithm):
    changes = {"agent.discount": 0.9, "agent.learning_rate": 0.02, "agent.final_rate_fraction": 0}
    changes |= {"agent.target_period": 10} if algorithm == "dqn" else {}
    run = train(tiny(algorithm, TREADMILL).set(changes), steps=12_000)[0]
    value = (
        run.q_values(np.ones(1))
        if algorithm == "dqn"
        else run.experiment.agent.value(run.state, np.ones(1))
    )
    np.testing.assert_allclose(value, 1 / (1 - 0.9), atol=0.1)


def test_environment_overrides_reach_training_and_evaluation(tiny):
    experiment = tiny("dqn", TREADMILL, params=Params(pay=2.0)).set({"env.max_steps_in_episode": 7})
    np.testing.assert_allclose(train(experiment).final[["eval_return", "train_return"]], 14, 1e-6)


@pytest.mark.parametrize(("algorithm", "iteration"), [("dqn", 4), ("ppo", 40)])
def test_the_budget_is_never_exceeded(tiny, algorithm, iteration):
    experiment = tiny(algorithm, TREADMILL).set({"env.max_steps_in_episode": 10**4})
    assert 1003 - iteration < train(experiment, steps=1003).curves["step"].max() <= 1003
    # The environments' own clocks say how many steps were really taken.
    inputs, loop = (
        programs.Inputs(experiment.agent, experiment.env, 0),
        experiment.loop.replace(steps=1003),
    )
    whole = jax.jit(lambda i, n: tracing.advance(tracing.start(i, loop), i, loop, 0, n).position)
    assert 1003 - iteration < whole(inputs, loop.iterations).state.time.sum() <= 1003


@pytest.mark.parametrize("steps_per_update", [0.5, 2.5, 7])
def test_updates_keep_any_ratio_to_the_environments(tiny, steps_per_update):
    changes = {"loop.steps_per_update": steps_per_update, "loop.warmup_steps": 40}
    loop = tiny().set(changes).loop
    due = np.asarray(jax.jit(loop.updates_before)(np.arange(101)))
    assert due.tolist() == [max(0, 4 * i - 40) // steps_per_update for i in range(101)]


def test_the_target_is_copied_at_a_period_that_the_environments_do_not_divide(tiny):
    experiment = tiny("dqn", TREADMILL).set({"agent.target_period": 7, "loop.warmup_steps": 0})
    for steps, copied in [(4 * 7 * 5, True), (4 * 7 * 5 + 4, False)]:
        state = train(experiment, steps=steps)[0].state
        assert state.updates == steps // 4
        same = jax.tree.map(np.array_equal, state.params, state.target_params)
        assert jax.tree.all(same) == copied


@pytest.mark.parametrize("algorithm", ["dqn", "esp_dqn", "ppo"])
def test_a_seed_among_others_matches_the_same_seed_alone(tiny, algorithm):
    together, alone = train(tiny(algorithm), seeds=[0, 5, 2, 9]), train(tiny(algorithm), seeds=[5])
    np.testing.assert_allclose(flat(together[1]), flat(alone[0]), atol=1e-4)
    assert np.abs(flat(together[0]) - flat(alone[0])).max() > 0.01
    assert together.curves.groupby("seed").size().to_dict() == {0: 4, 2: 4, 5: 4, 9: 4}


@pytest.mark.parametrize(
    ("count", "early"), [(1, []), (2, [0, 1000]), (5, [0, 48, 100, 200, 400]), (20, [0, 48, 100])]
)
def test_curves_start_at_step_0_with_a_few_early_points(tiny, count, early):
    curves = train(tiny().set({"loop.evaluations": count}), steps=4000).curves
    assert curves["step"].tolist() == early + [4000 * k // count for k in range(1, count + 1)]
    start = curves[curves["step"] == 0]
    assert start[["train_return", "loss"]].isna().all(axis=None) and start["eval_return"].all()


def test_evaluation_does_not_change_training(tiny):
    rarely, often = (train(tiny().set({"loop.evaluations": count}))[0] for count in (1, 7))
    assert (flat(rarely) == flat(often)).all()


def test_the_training_step_compiles_once(tiny, caplog):
    experiment = tiny().set({"loop.batch_size": 3, "loop.evaluations": 5})
    with jax.log_compiles():
        train(experiment)
        train(experiment.set({"agent.learning_rate": 0.1, "env.gravity": 3}), seeds=[7], steps=800)
    assert caplog.text.count("Compiling jit(advance)") == 1


@pytest.mark.parametrize("algorithm", ["dqn", "esp_dqn", "ppo"])
def test_the_training_step_lowers_for_cuda_and_tpu(tiny, algorithm):
    experiment = tiny(algorithm)
    inputs, loop = programs.stack([experiment] * 2, [0, 1]), experiment.loop
    carry = jax.eval_shape(programs.over_runs(tracing.start, 1, 2), inputs, loop)
    leaves, structure = jax.tree.flatten((carry, inputs, loop, 0, 1))

    def step(*leaves):
        advance = programs.over_runs(tracing.advance, 2, 2)
        return jax.tree.leaves(advance(*jax.tree.unflatten(structure, leaves)))

    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(*leaves)
    assert exported.platforms == ("cuda", "tpu")
    assert "f64" not in exported.mlir_module()


def test_a_loaded_run_has_the_same_settings_actions_and_statistics(tiny, tmp_path):
    experiment = tiny("ppo").set({"agent.normalize_observations": True, "env.gravity": 5})
    trained = train(experiment, out=tmp_path)
    loaded = espjax.load(tmp_path)
    assert loaded[0].experiment.settings == experiment.settings

    def moments(runs):
        return runs[0].state.params["statistics"].observations

    assert moments(loaded).count == 400
    assert (moments(loaded).variance == moments(trained).variance).all()
    assert (loaded[0].act(OBSERVATIONS) == train(experiment)[0].act(OBSERVATIONS)).all()
    pd.testing.assert_frame_equal(loaded.curves, pd.read_csv(tmp_path / "curves.csv"))
    assert loaded.plan.versions["jax"] == jax.__version__

    with pytest.raises(StoreError, match=r"agent\.hidden: stored \[16\], asked \[32\]"):
        espjax.load(tmp_path, experiment=experiment.set({"agent.hidden": [32]}))
    with pytest.raises(StoreError, match="not ppo on Acrobot-v1"):
        espjax.load(tmp_path, experiment=tiny("ppo", "Acrobot-v1"))


class Torso(nn.Module):
    width: int

    @nn.compact
    def __call__(self, observation):
        return nn.relu(nn.LayerNorm()(nn.Dense(self.width)(observation)))


def test_your_own_network_and_optimiser_come_back_only_from_you(tiny, tmp_path):
    experiment = tiny().set({"agent.network": Torso(5), "agent.optimizer": optax.lion})
    trained = train(experiment, out=tmp_path)[0]
    with pytest.raises(InputError, match=r"your own .*Torso"):
        espjax.load(tmp_path)[0]
    loaded = espjax.load(tmp_path, experiment=experiment)[0]
    assert (loaded.q_values(OBSERVATIONS) == trained.q_values(OBSERVATIONS)).all()


def test_an_agent_swapped_into_a_preset_does_not_pass_for_it(tiny):
    class Mine(espjax.agents.DQN):
        pass

    assert (tiny().name, tiny().replace(agent=Mine()).name) == ("dqn", "Mine")


def test_importing_and_asking_for_help_do_not_load_jax():
    code = "import sys; from espjax.cli.commands import app; app(['--help'], standalone_mode=False)"
    check = "; assert 'jax' not in sys.modules and 'pandas' not in sys.modules"
    shown = subprocess.run([sys.executable, "-c", code + check], capture_output=True, text=True)
    assert (shown.returncode, "train" in shown.stdout) == (0, True), shown.stderr


def test_gymnax_loads_its_plotting_libraries_only_when_it_draws():
    code = """if True:
        import sys, jax, espjax.training.tracing
        env, params = espjax.envs.make("Pong-misc")
        espjax.training.tracing.begin_job()
        assert not {"seaborn", "matplotlib.pyplot"} & set(sys.modules)
        env.render(env.reset(jax.random.key(0), params)[1], params)
        assert sys.modules["matplotlib.pyplot"].get_fignums() == [1]
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
