"""What a researcher who builds, extends or calls an agent by hand can rely on."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from agent_calls import KEY, SPEC, flat, init, q_values, random_batch, update

import espjax
from espjax import FeatureSpec, Spec
from espjax._jax.keys import Stream, stream_key
from espjax.agents import DQN, ESPDQN, PPO, PQN, TRPO, QLearning
from espjax.errors import InputError

FEATURED = Spec((3,), 2, features=(FeatureSpec("a"), FeatureSpec("b")))
SGD = {"hidden": (8,), "optimizer": "sgd", "max_grad_norm": None}


def batch_for(agent):
    batch = random_batch(32) if "steps" in agent.batches else random_batch(16, 2)
    return batch.replace(features=batch.observation[..., :2])


def test_an_agent_built_by_hand_is_spelled_and_checked_as_by_set():
    assert PPO(objective="Clip") == PPO(objective="clip")
    assert ESPDQN(combiner="ReLU", double_q="false", hidden=[64, 64]) == ESPDQN()
    assert DQN().replace(activation="TANH").activation == "tanh"
    assert QLearning(initial_table=np.ones((1, 2))).initial_table == (1.0, 1.0)
    with pytest.raises(InputError, match="did you mean 'clip'"):
        PPO(objective="clipp")
    with pytest.raises(InputError, match=r"agent\.discount=1\.5"):
        DQN(discount=1.5).init(KEY, SPEC)
    with pytest.raises(InputError, match=r"shape \(4,\).*reads \(3,\)"):
        DQN(hidden=(8,)).q_values(init(DQN(hidden=(8,))), np.zeros(4))


def test_jit_cannot_take_a_subclass_for_its_parent():
    class Mine(DQN):
        pass

    assert jax.tree.structure(Mine()) != jax.tree.structure(DQN())
    assert jax.tree.structure(Mine().replace(discount=0.5)) == jax.tree.structure(Mine())


def step_size(agent, state):
    return np.linalg.norm(
        flat(update(agent, state, batch_for(agent))[0].params) - flat(state.params)
    )


def test_with_no_plan_the_step_size_never_runs_out_and_exploration_ends_at_its_floor():
    agent = DQN(**SGD, final_rate_fraction=0.0, epsilon_end=0.2)
    state = init(agent)
    late = state.replace(updates=jnp.int32(1_000_000))
    assert step_size(agent, late) == pytest.approx(step_size(agent, state), rel=1e-3)
    seen = np.zeros((4000, 3))
    random = jax.jit(lambda s: agent.act(s, KEY, seen) != agent.greedy(s, seen))
    assert [random(s).mean() for s in (state, late)] == pytest.approx([0.5, 0.1], abs=0.03)


def test_an_optax_optimiser_or_schedule_is_taken_as_it_is():
    plain = DQN(**SGD, learning_rate=0.5)
    unit = step_size(plain, init(plain)) / 0.5
    ready = plain.replace(optimizer=optax.sgd(0.2), final_rate_fraction=0.0)
    halfway = ready.plan(init(ready), 10).replace(updates=jnp.int32(5))
    assert step_size(ready, halfway) == pytest.approx(0.2 * unit, rel=1e-3)

    scheduled = plain.replace(learning_rate=optax.piecewise_constant_schedule(0.3, {1: 0.1}))
    state = init(scheduled)
    second = update(scheduled, state, batch_for(scheduled))[0].replace(params=state.params)
    sizes = [step_size(scheduled, each) / unit for each in (state, second)]
    assert sizes == pytest.approx([0.3, 0.03], rel=1e-3)


def test_optax_objects_are_settings_of_a_sweep(tiny):
    rates = [optax.constant_schedule(0.0), optax.constant_schedule(0.1)]
    runs = espjax.sweep(tiny("dqn"), {"agent.learning_rate": rates}, progress=False)
    still, moved = (run.state for run in runs)
    start = runs[0].experiment.loop.init(runs[0].experiment.agent, runs[0].experiment.env, 0).agent
    np.testing.assert_allclose(
        flat(still.params["predictor"]), flat(start.params["predictor"]), atol=1e-6
    )
    assert not np.allclose(flat(moved.params["predictor"]), flat(start.params["predictor"]))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, observations):
        return nn.BatchNorm(use_running_average=False, momentum=0.75)(observations)


class Dropped(nn.Module):
    @nn.compact
    def __call__(self, observations, train):
        return nn.Dropout(0.5, deterministic=not train)(observations)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, observations):
        spread = self.param("spread", nn.initializers.constant(50.0), ())
        noise = self.has_rng("noise") and jax.random.poisson(self.make_rng("noise"), 9, (3,)) - 9
        return observations + spread * noise


@pytest.mark.parametrize("kind", [DQN, ESPDQN, PPO, TRPO])
def test_batch_norm_keeps_running_moments_and_acts_by_them(kind):
    agent = kind(network=Normalised())
    batch = batch_for(agent)
    state, _ = update(agent, init(agent, FEATURED), batch)
    seen = batch.observation.reshape(32, 3)
    name = "actor" if isinstance(agent, espjax.agents.PolicyBased) else "predictor"
    kept = state.params["statistics"].collections[name]["batch_stats"]["torso"]["BatchNorm_0"]
    np.testing.assert_allclose(kept["mean"], 0.25 * seen.mean(axis=0), atol=1e-6)

    predict = jax.jit(agent.value if name == "actor" else agent.q_values)
    np.testing.assert_allclose(predict(state, seen[0]), predict(state, seen)[0], atol=1e-5)


def test_dropout_draws_afresh_in_every_update_and_never_in_acting():
    agent, batch = DQN(network=Dropped(), learning_rate=0.0), random_batch(32)
    state = init(agent)
    after, first = update(agent, state, batch)
    second = update(agent, after, batch)[1]
    layer = state.params["predictor"]["mlp"]["layer_0"]
    plain = batch.observation @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(q_values(agent, state, batch.observation), plain, atol=1e-5)
    assert not np.allclose(first["q"], second["q"])
    assert not np.allclose(first["q"], plain[np.arange(32), batch.action])


def test_a_noisy_layer_explores_and_learns_its_spread_but_is_still_when_greedy():
    agent = DQN(network=Noisy(), epsilon_start=0.0, epsilon_end=0.0)
    state, seen = init(agent), np.zeros(3)
    actions = jax.jit(jax.vmap(lambda key: agent.act(state, key, seen)))(jax.random.split(KEY, 40))
    assert set(actions.tolist()) == {0, 1}
    bias = state.params["predictor"]["mlp"]["layer_0"]["bias"]
    np.testing.assert_allclose(q_values(agent, state, seen), bias, atol=1e-6)
    assert update(agent, state, random_batch(32))[0].params["predictor"]["torso"]["spread"] != 50


def test_a_loss_of_the_users_own_gets_a_new_standard_key_each_time():
    class Counting(DQN):
        def loss(self, params, state, batch):
            loss, info = super().loss(params, state, batch)
            return loss, info | {"drawn": jax.random.poisson(state.key, 1e6)}

    agent = Counting(hidden=(8,))
    state = jax.jit(agent.init, static_argnums=1)(stream_key(0, Stream.INIT), SPEC)
    state, first = update(agent, state, random_batch(32))
    assert first["drawn"] != update(agent, state, random_batch(32))[1]["drawn"]


@pytest.mark.parametrize(
    ("parent", "settings"),
    [
        (DQN, {"bound_values": True}),
        (ESPDQN, {"bound_values": True}),
        (PQN, {"bound_values": True, "cut_traces": True, "minibatches": 2}),
        (PPO, {"bound_values": True}),
    ],
)
def test_an_override_changes_only_what_it_overrides(parent, settings):
    class Same(parent):
        def init(self, key, spec):
            return super().init(key, spec)

        def act(self, state, key, observation, mask=None):
            return super().act(state, key, observation, mask)

        def loss(self, params, state, batch):
            loss, _ = super().loss(params, state, batch)
            return loss, {"loss": loss}

    @jax.jit
    def outcome(agent):
        batch, key = batch_for(agent), stream_key(0, Stream.TRAIN)
        state = agent.init(key, FEATURED)
        state = jax.lax.fori_loop(0, 3, lambda _, state: agent.update(state, batch)[0], state)
        actions = agent.step(state, key, None, batch.observation)[1]
        return state.params, state.bounds.high, actions

    baseline, variant = (flat(outcome(kind(hidden=(8,), **settings))) for kind in (parent, Same))
    np.testing.assert_allclose(variant, baseline, rtol=1e-5, atol=1e-7)


def test_a_copy_of_dqn_outside_the_package_can_be_edited():
    source = Path(espjax.agents.dqn.__file__).read_text()
    scope = {"__name__": __name__}
    exec(source.replace("ops.td_target(batch.reward,", "ops.td_target(batch.reward + 1,"), scope)
    batch = batch_for(DQN())
    mine, ours = scope["DQN"](hidden=(8,)), DQN(hidden=(8,))
    expected = update(ours, init(ours), batch.replace(reward=batch.reward + 1))[0]
    np.testing.assert_allclose(
        flat(update(mine, init(mine), batch)[0].params), flat(expected.params), atol=1e-6
    )
