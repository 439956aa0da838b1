import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import espjax
from espjax import repeatable
from espjax.training import programs, tracing

TUNING_OFF = {"xla_gpu_autotune_level": 0}
ORDERED = TUNING_OFF | {"xla_gpu_exclude_nondeterministic_ops": True}
TABLE, ROWS = jnp.ones((4, 3)), np.array([0, 2, 2, 1])


def add_rows(table):
    return table.at[ROWS].add(1)


def gradient(fn):
    return jax.grad(lambda table: fn(table).sum())


def convolve(table):
    return jax.lax.conv(table[None, None], table[None, None, :2, :2], (1, 1), "SAME")


def on(platform):
    return lambda table: jax.lax.platform_dependent(table, default=abs, **{platform: add_rows})


CASES = {
    "a product": (lambda table: table @ table.T, TUNING_OFF),
    "a sum at repeated rows": (add_rows, ORDERED),
    "the same in a loop": (lambda t: jax.lax.fori_loop(0, 2, lambda _, t: add_rows(t), t), ORDERED),
    "the same of integers": (lambda table: add_rows(table.astype(int)), TUNING_OFF),
    "the same on a CPU only": (on("cpu"), TUNING_OFF),
    "the same on a GPU only": (on("cuda"), ORDERED),
    "a sum at one row": (lambda table: table.at[jnp.int32(1)].add(1), TUNING_OFF),
    "a sum at distinct rows": (lambda t: t.at[ROWS[:2]].add(1, unique_indices=True), TUNING_OFF),
    "an embedding's gradient": (gradient(lambda table: table[ROWS]), ORDERED),
    "the gradient of Q(s, a)": (
        gradient(lambda q: jnp.take_along_axis(q, ROWS[:, None], axis=1)),
        TUNING_OFF,
    ),
    "a convolution's gradient": (gradient(convolve), ORDERED),
    "a pooling's gradient": (gradient(lambda t: nn.max_pool(t[..., None], (2, 2))), ORDERED),
}


@pytest.mark.parametrize(("fn", "expected"), CASES.values(), ids=list(CASES))
def test_only_a_program_that_sums_in_any_order_pays_for_an_order(fn, expected):
    for jaxpr in jax.make_jaxpr(fn)(TABLE), jax.make_jaxpr(jax.vmap(fn))(np.stack([TABLE] * 5)):
        assert repeatable.options(jaxpr, "gpu") == expected
        assert repeatable.options(jaxpr, "cpu") == {}


@pytest.mark.parametrize(
    ("algorithm", "env", "expected"),
    [
        ("esp_dqn", "CartPole-v1", TUNING_OFF),
        ("ppo", "CartPole-v1", TUNING_OFF),
        ("q_learning", "GridWorld-v0", ORDERED),
    ],
)
def test_tables_need_an_order_and_dense_networks_do_not(tiny, algorithm, env, expected):
    experiment = tiny(algorithm, env)
    inputs, loop = programs.stack([experiment] * 2, [0, 1]), experiment.loop
    carry = jax.eval_shape(programs.over_runs(tracing.start, 1, 2), inputs, loop)
    jaxpr = jax.make_jaxpr(programs.over_runs(tracing.advance, 2, 2))(carry, inputs, loop, 0, 1)
    assert repeatable.options(jaxpr, "gpu") == expected


def test_the_options_reach_the_compiler_and_allow_an_outer_jit(monkeypatch):
    jit, given = jax.jit, []

    def noting(fn, **options):
        given.extend([options["compiler_options"]] if "compiler_options" in options else [])
        return jit(fn, **options)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # every backend knows the options
    monkeypatch.setattr(jax, "jit", noting)
    added, expected = repeatable.jit(add_rows), TABLE + np.array([[1], [1], [2], [0]])

    for result in added(TABLE), added(TABLE), jit(added)(TABLE), jit(lambda: added(TABLE))():
        np.testing.assert_array_equal(result, expected)
    assert given == [ORDERED]


@pytest.mark.parametrize("method", ["act", "q_values", "gvfs"])
def test_a_run_answers_at_the_precision_of_its_explanations(tiny, method):
    experiment = tiny("esp_dqn")
    state = jax.eval_shape(lambda: experiment.agent.init(jax.random.key(0), experiment.env.spec))

    def answer(state):
        return getattr(espjax.Run(0, 0, 0, experiment, state), method)(np.ones((2, 4), np.float32))

    products = re.findall("dot_general.*", jax.jit(answer).lower(state).as_text())
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)


def test_a_damaged_entry_of_the_cache_is_dropped_alone(tmp_path):
    script = """if True:
        import sys, jax, numpy
        from espjax.cli.cache import use_compilation_cache
        use_compilation_cache()
        for size in map(int, sys.argv[1:]):
            jax.jit(jax.numpy.sin)(numpy.ones(size))
    """
    settings = {"COMPILATION_CACHE_DIR": tmp_path, "PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    environment = os.environ | {f"JAX_{name}": str(value) for name, value in settings.items()}

    def compile_for(*sizes):
        subprocess.run([sys.executable, "-c", script, *sizes], env=environment, check=True)
        return {path: path.read_bytes() for path in tmp_path.glob("jit_sin-*-cache")}

    (damaged, _), (other, sound) = compile_for("1", "2").items()
    damaged.write_bytes(b"cut")
    written = other.stat().st_mtime_ns

    after = compile_for("1", "2")
    assert after[damaged] != b"cut" and (after[other], other.stat().st_mtime_ns) == (sound, written)
