"""In JAX's 64-bit mode the environment has 64 bits, and agents keep to 32."""

import flax.struct
import jax
import jax.numpy as jnp
import pytest
from envs_for_tests import Treadmill
from gymnax.environments import environment

import espjax
from espjax import agents
from espjax.errors import InputError
from espjax.training import tracing

TINY = 2.0**-40  # lost in a float32 sum with 1


@pytest.fixture(autouse=True)
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@flax.struct.dataclass
class State(environment.EnvState):
    level: jax.Array


class Fine(Treadmill):
    """Action 1 pays 1, but only if the state has 64 bits."""

    def reset_env(self, key, params):
        return jnp.ones(1), State(0, 1.0)

    def step_env(self, key, state, action, params):
        moved = State(state.time + 1, state.level + TINY)
        return jnp.ones(1), moved, action * (moved.level - state.level) / TINY, False, {}


def test_a_run_trains_resumes_and_is_explained(tiny, tmp_path):
    changes = {"agent.learning_rate": 0.02, "agent.discount": 0.5, "loop.warmup_steps": 40}
    changes |= {"agent.combiner_hidden": []}
    experiment = tiny("esp_dqn", Fine()).set(changes | {"loop.replay": "prioritized"})
    espjax.train(experiment, out=tmp_path, keep_buffer=True, progress=False)
    runs = espjax.train(experiment, steps=2000, out=tmp_path, keep_buffer=True, progress=False)
    run = runs[0]
    assert runs.final["eval_return"][0] == 5
    assert run.act(jnp.ones(1)) == 1 and run.q_values([1.0]).dtype == jnp.float32
    why = espjax.explain(run)
    assert (why.preferred, why.measured_delta[0]) == (1, pytest.approx(1, rel=1e-5))
    assert espjax.audit(run, states=8).regret == 0


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("ppo", "Pendulum-v1", {"loop.preferences": 20}),
        ("reinforce", "FrozenLake-misc", {}),
        ("q_learning", "GridWorld-v0", {}),
    ],
)
def test_other_loops_keep_their_types(algorithm, env, changes):
    experiment = espjax.preset(algorithm, env).set(changes)
    inputs, loop = tracing.of(experiment).inputs, tracing.of(experiment).loop
    carry, zero = tracing.of(experiment).carry, jnp.int32(0)
    after = jax.eval_shape(tracing.advance, carry, inputs, loop, zero, zero)
    assert tracing.size_in_bytes(after) == tracing.size_in_bytes(carry)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(after.agent.params)} == {"float32"}


def test_an_environment_that_mixes_the_widths_itself_is_refused():
    with pytest.raises(InputError, match="GaussianBandit mixes 32 and 64 bits"):
        espjax.preset("dqn", "GaussianBandit-misc")


@pytest.mark.parametrize(
    ("agent", "shape"), [(agents.DQN(standardize=True), (4,)), (agents.TRPO(), (2, 2))]
)
def test_an_own_loop_keeps_its_types(agent, shape):
    state = jax.eval_shape(lambda: agent.init(jax.random.key(0), espjax.Spec((2,), 2)))
    seen, flags = jnp.ones((*shape, 2)), jnp.zeros(shape, bool)
    batch = espjax.Transition(seen, jnp.zeros(shape, int), jnp.ones(shape), seen, flags, flags)
    after = jax.eval_shape(agent.update, state, batch)[0]
    assert tracing.size_in_bytes(after) == tracing.size_in_bytes(state)
