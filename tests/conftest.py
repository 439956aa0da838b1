"""Settings for JAX, which the commands that tests start inherit, and shared fixtures.

Tests run on the CPU, or on a GPU with `JAX_PLATFORMS=cuda pytest`.
"""

import gc
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

PLATFORMS = (os.environ.get("JAX_PLATFORMS") or "cpu").split(",")
os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*PLATFORMS, "cpu"]))  # callbacks need a CPU
ON_CPU = PLATFORMS[0] == "cpu"
if ON_CPU:  # the programs are tiny, so compiling is nearly all of their time
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
else:
    # The tolerances are float32's. A GPU's products otherwise keep only 11 of its 24 bits.
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    # Workers and commands share the card, and each would otherwise take three quarters of it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
gc.set_threshold(100_000, 20, 100)  # JAX's caches hold millions of objects, which are slow to visit


def pytest_configure(config):
    """One fresh compilation cache for the workers and the commands that they start."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="espjax-xla-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and not ON_CPU:
        pytest.skip("about training on a CPU")


@pytest.fixture(scope="session")
def cli():
    """Call the command line in this process. Gives its exit code and all that it printed."""
    import contextlib
    import io
    import types
    from unittest import mock

    from espjax.cli.commands import run

    def call(*arguments):
        printed = io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["espjax", *map(str, arguments)]),
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            pytest.raises(SystemExit) as stopped,
        ):
            run()
        code = stopped.value.code
        message = code if isinstance(code, str) else ""
        return types.SimpleNamespace(code=1 if message else code, text=printed.getvalue() + message)

    return call


@pytest.fixture(scope="session")
def spawn():
    """Start the command line as a process of its own, for tests of signals and start-up."""

    def start(*arguments, **options):
        command = [sys.executable, "-m", "espjax", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, **pipes | options)

    return start


@pytest.fixture(scope="session")
def tiny():
    """`tiny(algorithm)` is a CartPole experiment of 400 steps. Reusing it compiles nothing new."""
    import espjax

    def experiment(algorithm="dqn", env="CartPole-v1", **options):
        base = espjax.preset(algorithm, env, **options)
        changes = {path: value for path, value in TINY.items() if path in base.settings}
        return base.set(changes)

    return experiment


TINY = {
    "agent.hidden": (16,),
    "agent.combiner_hidden": (8,),
    "agent.epochs": 2,
    "agent.minibatches": 2,
    "loop.steps": 400,
    "loop.num_envs": 4,
    "loop.evaluations": 2,
    "loop.eval_episodes": 2,
    "loop.batch_size": 16,
    "loop.buffer_size": 256,
    "loop.steps_per_update": 4,
    "loop.rollout_length": 10,
    "loop.branches": 6,
    "loop.branch_length": 5,
}
