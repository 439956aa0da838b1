"""An accelerator runs blocks of a fixed length. They give what single iterations give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import espjax
from espjax import repeatable
from espjax._jax.batches import across_runs
from espjax._jax.hoisting import hoisting_scan
from espjax.loops import Pace

# Stops that fall before, at and after the end of the warm-up, of a block, and of the buffer.
STOPS = [1, 4, 5, 6, 23, 24, 61, 100]
CASES = {
    "target network": (
        "dqn",
        {"loop.steps_per_update": 2, "agent.polyak": 0.5, "loop.lookahead": 3}
        | {"agent.learning_rate": 1e-4},
    ),
    "images": (
        "dqn",
        {"env": "Catch-bsuite", "env.max_steps_in_episode": 7, "loop.exploration_hold": 3},
    ),
    "priorities": ("dqn", {"loop.replay": "prioritized", "agent.target_period": 3}),
    "oracle": (
        "q_learning",
        {"env": "GridWorld-v0", "loop.steps_per_update": 6, "env.step_reward": -1}
        | {"loop.preferences": 4, "loop.preference_rounds": 2, "loop.reward_updates": 4},
    ),
    "rollouts": ("ppo", {"loop.steps": 4000, "agent.learning_rate": 1e-5}),
}


def build(tiny, algorithm, changes):
    changes = dict(changes)
    experiment = tiny(algorithm, changes.pop("env", "CartPole-v1"))
    usual = {"loop.warmup_steps": 20, "agent.target_period": 10, "agent.channels": ()}
    return experiment.set({k: v for k, v in usual.items() if k in experiment.settings} | changes)


def trained(experiment, agents, pace, stops):
    """The state of one run of each agent, as plain arrays."""
    loop, env, seeds = experiment.loop, experiment.env, np.arange(len(agents))
    agents = jax.tree.map(lambda *values: np.array(values), *agents)
    carry = started(loop, agents, env, seeds)
    for start, stop in zip([0, *stops], stops, strict=False):
        carry = advanced(loop, agents, env, seeds, carry, start, stop, pace)
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x), carry)


@jax.jit
def started(loop, agents, env, seeds):
    return jax.lax.map(lambda run: loop.init(run[0], env, run[1]), (agents, seeds))


@functools.partial(jax.jit, static_argnames="pace")
def advanced(loop, agents, env, seeds, carry, start, stop, pace):
    advance = lambda agent, seed, carry: loop.advance(agent, env, seed, carry, start, stop, pace)  # noqa: E731
    return jax.vmap(advance)(agents, seeds, carry)


@pytest.mark.parametrize("case", CASES)
def test_blocks_train_as_single_iterations_do_wherever_they_are_cut(tiny, case):
    experiment = build(tiny, *CASES[case])
    agents = [experiment.agent] * 2
    if case == "target network":
        agents[1] = agents[1].replace(target_period=30)
    pace = experiment.loop.pace(agents, cpu=False)

    # Memory differs in the rows that the next step overwrites. What is learned from it must not.
    singly, whole, cut = (
        trained(experiment, agents, *how).replace(memory=None)
        for how in [(Pace(), STOPS[-1:]), (pace, STOPS[-1:]), (pace, STOPS)]
    )
    assert singly.agent.updates.min() > 60
    jax.tree.map(np.testing.assert_array_equal, cut, whole)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), cut, singly)


def waits(jaxpr, depth=0):
    """The depth, in loops, of each place where a GPU's host would have to read a result."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "while" or (name == "cond" and not equation.params.get("branches_platforms")):
            yield name, depth
        for body in repeatable.bodies(equation, "gpu"):
            yield from waits(body, depth + (name in ("while", "scan")))


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("esp_dqn", "CartPole-v1"),
        ("dqn", "Breakout-MinAtar"),
        ("dqn", "LunarLander-v3"),
        ("ppo", "Acrobot-v1"),
        *((name, "MountainCar-v0") for name in ("esp_dqn", "pqn", "esp_pqn", "esp_vine")),
        *((name, "MountainCarContinuous-v0") for name in ("ppo", "sac")),
    ],
)
def test_on_a_gpu_only_the_loop_over_blocks_waits_for_the_host(algorithm, env):
    experiment = espjax.preset(algorithm, env)
    agent, loop, env = experiment.agent, experiment.loop, experiment.env
    pace = loop.pace([agent], cpu=False)

    def advance(agent, seed, carry, start, stop):
        return loop.advance(agent, env, seed, carry, start, stop, pace)

    run = agent, 0, jax.eval_shape(loop.init, agent, env, 0)
    runs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *np.shape(x)), jnp.result_type(x)), run)
    traced = jax.jit(jax.vmap(advance, (0, 0, 0, None, None))).trace(*runs, 0, 1)
    assert list(waits(traced.jaxpr)) == [("while", 0)]


def test_a_hoisting_scan_draws_before_its_loop_and_gives_what_a_plain_loop_gives():
    @jax.jit
    def step(total, key, scale):
        noise = jax.random.normal(key, (3,)) * scale
        return total / 2 + noise, {"noise": noise, "constant": 7}

    def run(scale):
        return hoisting_scan(lambda total, key: step(total, key, scale), jnp.zeros(3), keys)

    keys, total = jax.random.split(jax.random.key(0), 5), np.zeros(3)
    for key in keys:
        noise = 2 * np.asarray(jax.random.normal(key, (3,)))
        total = total / 2 + noise
    found, outputs = jax.jit(run)(2.0)
    np.testing.assert_allclose([found, outputs["noise"][-1]], [total, noise], rtol=1e-5)
    assert outputs["constant"].tolist() == [7] * 5
    (scan,) = (e for e in jax.make_jaxpr(run)(2.0).eqns if e.primitive.name == "scan")
    assert [e.primitive.name for e in scan.params["jaxpr"].eqns] == ["div", "add"]


def test_a_reduction_across_runs_reaches_through_every_vmap():
    least = jax.vmap(
        jax.vmap(functools.partial(across_runs, jnp.min), out_axes=None), out_axes=None
    )
    assert least(np.array([[[5, 4], [6, 9]], [[8, 7], [3, 4]]])) == 3
