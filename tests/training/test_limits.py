"""What cannot fit is refused before anything is written, and Ctrl-C always stops a job."""

import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import submitit  # noqa: F401  Its import resets logging, which inside `cli` closes pytest's stderr.
from sweeping import assert_same_bits, write_sweep

import espjax
from espjax.errors import InputError
from espjax.sweeps.slurm import Resources, task_machine
from espjax.training import memory, tracing
from espjax.training.machine import Machine
from espjax.training.wave import LiveWave

pytestmark = pytest.mark.cpu_only
GIB, BILLION = 2**30, 10**9
TRAIN = "train q_learning GridWorld-v0 --steps 20 --out r"


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("dqn", {"eval_episodes": BILLION}),
        ("dqn", {"evaluations": BILLION, "steps": 2 * BILLION}),
        ("dqn", {"snapshots": BILLION, "steps": 2 * BILLION}),
        ("dqn", {"buffer_size": 2 * BILLION}),
        ("dqn", {"batch_size": 10**7, "buffer_size": 10**7, "steps": 10**8}),
        ("ppo", {"rollout_length": 10**8, "steps": BILLION}),
    ],
)
def test_every_command_refuses_what_cannot_fit(cli, tmp_path, monkeypatch, algorithm, changes):
    monkeypatch.setattr(Machine, "host_memory", GIB)
    file, out = write_sweep(tmp_path / "s.toml", algorithm, **changes), tmp_path / "out"
    for command in (["sweep"], ["sweep", "--dry-run"], ["slurm", "--memory", 1]):
        result = cli(*command, file, "--out", out)
        assert result.code == 1 and "has 1.0 GiB" in result.text
        assert f"loop.{next(iter(changes))}" in result.text and not out.exists()


def test_a_tuning_is_refused_before_its_folder_is_made(tiny, tmp_path):
    experiment = tiny().set({"loop.evaluations": BILLION, "loop.steps": 2 * BILLION})
    with pytest.raises(InputError, match=r"lower loop\.evaluations"):
        espjax.tune(experiment, {"agent.discount": [0.9, 0.99]}, 100, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_that_fits_is_not_refused_on_a_generous_estimate(tiny, monkeypatch):
    monkeypatch.setattr(Machine, "host_memory", GIB)
    monkeypatch.setattr(memory, "_working_bytes", lambda *_: [0, 2 * GIB, 0])
    assert memory.capacity(tiny(), Machine.local()) == 1


def test_ulimit_bounds_the_memory(monkeypatch):
    limit = psutil.Process().memory_info().vms + GIB
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: (limit, limit))
    assert Machine.local().host_memory == pytest.approx(GIB, rel=0.2)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (Resources(gpus=1), 32),
        (Resources(memory_gb=3), 3),
        (Resources(memory_gb=3, sbatch={"mem": "2048"}), 2),
        (Resources(cpus=6, sbatch={"mem-per-cpu": "2g"}), 12),
    ],
)
def test_a_task_has_the_memory_that_it_asks_slurm_for(resources, expected):
    assert task_machine(resources, local=False).host_memory == expected * GIB


def test_a_dry_run_of_many_programs_traces_the_ends_of_each_range(cli, tmp_path, monkeypatch):
    def noting(traces, pace):
        traced.append(traces.loop.eval_episodes)
        return jaxprs(traces, pace)

    traced, jaxprs = [], tracing.Traces.jaxprs
    monkeypatch.setattr(tracing.Traces, "jaxprs", noting)
    monkeypatch.setattr(Machine, "host_memory", GIB)
    file = write_sweep(tmp_path / "s.toml")
    fixed = file.read_text().replace("loop.eval_episodes = 2\n", "")
    file.write_text(f"{fixed}[grid]\nloop.eval_episodes = {list(range(2, 42))}")
    assert "in 40 groups with 40 compilations" in cli("sweep", file, "--dry-run").text

    file.write_text(f"{fixed}[grid]\nloop.eval_episodes = {[*range(2, 42), BILLION]}")
    for command in ["--dry-run"], ["--out", tmp_path / "out"]:
        assert "lower loop.eval_episodes" in cli("sweep", file, *command).text
    assert 41 in traced and set(traced) <= {2, 41, BILLION}


def test_programs_that_differ_in_a_static_value_hash_apart(tiny):
    """Or telling thousands of them apart takes quadratic time."""
    each = [tiny().set({"agent.hidden": [width]}) for width in range(1, 9)]
    assert len({hash(tracing.signature(experiment)) for experiment in each}) == 8


def test_a_slow_page_says_how_far_it_is(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("espjax.cli.output._SECONDS_BETWEEN_COUNTS", 0)
    folder = Path(__file__).parents[1] / "fixtures" / "format-3"
    assert "steps drawn" in cli("explain", folder, "--out", tmp_path / "why.html").text


def test_a_limit_on_the_size_of_files_gives_one_message(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = f'ulimit -f 4; "$0" -m espjax {TRAIN} --set env.map=rooms --seeds 8'
    ended = subprocess.run(
        ["bash", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    *before, last = ended.stderr.splitlines()
    assert ended.returncode == 1 and len(before) <= 3
    assert last.startswith("Error: Cannot write") and "File too large" in last


def test_ctrl_c_cannot_be_swallowed_by_an_import(spawn, tmp_path):
    swallow = "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept BaseException: pass\n"
    (tmp_path / "swallow.py").write_text(swallow)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with spawn(*TRAIN.split(), "--import", "swallow", cwd=tmp_path) as process:
        signal.signal(signal.SIGINT, before)
        printed = process.stdout.read()
    assert (process.returncode, printed) == (-signal.SIGINT, "")


@pytest.mark.parametrize(
    ("work", "step"), [("compiling", 0), ("start", 0), ("evaluate", 200), ("evaluate", 400)]
)
def test_a_stop_does_not_wait_for_endless_work(tiny, tmp_path, monkeypatch, work, step):
    def endless(wave):
        if wave.step < step:
            return real(wave)
        signal.raise_signal(signal.SIGINT)
        return [Future()]

    def train(name, **options):
        return espjax.train(tiny(), 8, out=tmp_path / name, keep_buffer=True, **options)

    real = getattr(LiveWave, work)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LiveWave, work, endless)
        train("stopped")
    assert not step or espjax.load(tmp_path / "stopped")[0].step == step

    for steps in (400, 1000):
        for name in ("stopped", "whole"):
            train(name, steps=steps)
        assert_same_bits(tmp_path / "stopped", tmp_path / "whole")
