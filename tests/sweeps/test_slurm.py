import os
import re
import signal
import subprocess
import time
from pathlib import Path

import cloudpickle
import pytest
import submitit  # noqa: F401  Its import resets logging, which inside `cli` closes pytest's stderr.
from submitit.core.job_environment import SignalHandler
from submitit.helpers import DelayedSubmission
from sweeping import assert_same_bits, write_sweep

import espjax
from espjax.errors import InputError
from espjax.sweeps import slurm
from espjax.training.signals import Stopped

SCRIPT = Path(__file__).parents[2] / "scripts/examples/sweep.sbatch"
GRID = "[grid]\nloop.warmup_fraction = [0.1, 0.2]"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Stand-ins for Slurm's commands, which note their arguments in `calls`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("sbatch", "srun", "scontrol", "sacct", "scancel", "sleep", "nvidia-smi"):
        ending = {
            "sbatch": 'echo "${REFUSAL:-Submitted batch job 7}"; [ -z "$REFUSAL" ]',
            "srun": 'exit "$ENDING"',
            "nvidia-smi": "echo 'GPU 0: A (UUID: x)'; echo 'GPU 1: A (UUID: y)'",
        }.get(name, "")
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{folder}/calls"\n{ending}\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder / "calls"


@pytest.mark.cpu_only
def test_local_tasks_give_the_unsharded_sweep(cli, tmp_path):
    file = write_sweep(tmp_path / "s.toml", tables=GRID)
    cli("sweep", file, "--out", tmp_path / "whole")

    result = cli("slurm", file, "--out", tmp_path / "array", "--shards", 2, "--local")

    assert result.code == 0 and "median return" in result.text
    assert_same_bits(tmp_path / "array", tmp_path / "whole")


@pytest.mark.cpu_only
def test_a_warned_task_saves_and_is_requeued(tiny, tmp_path):
    def train(shard):
        def note(rows):
            with (tmp_path / "log").open("a") as log:
                print(os.getpid(), rows["step"][0], file=log)
            if rows["step"][0] == 200:  # what Slurm sends when it pre-empts a job
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGUSR2)

        experiment = espjax.preset("dqn", "CartPole-v1", changes=changes)
        espjax.train(experiment, 8, out=tmp_path / "out", shard=shard, callback=note)

    changes = tiny().settings
    espjax.train(tiny(), 8, out=tmp_path / "whole")

    (job,) = slurm.submit(train, 1, tmp_path / "out/slurm", slurm.Resources(), local=True)
    while not job.done():
        time.sleep(0.1)

    *_, (first, early), (second, late) = map(str.split, (tmp_path / "log").read_text().splitlines())
    assert first != second and (early, late) == ("200", "400")
    assert_same_bits(tmp_path / "out", tmp_path / "whole")


def test_the_array_asks_for_its_resources_and_holds_no_setting(cli, commands, tmp_path):
    file, out = write_sweep(tmp_path / "s.toml", tables=GRID), tmp_path / "a b; $(c)"
    options = "--shards 3 --partition gpu --time 2:30:00 --gpus 2 --memory 8 --sbatch account=lab"

    result = cli("slurm", file, "--out", out, *options.split())

    assert result.code == 0 and "Submitted job 7 with 3 tasks" in result.text
    script = next(out.glob("slurm/*.sh")).read_text()
    wanted = "array=0-2%3 partition=gpu time=150 gpus-per-node=2 mem=8GB account=lab requeue"
    for option in [*wanted.split(), "ntasks=1", "signal=USR2@480"]:
        assert f"#SBATCH --{option}\n" in script
    assert " --ntasks=1 --cpus-per-task=4 " in script and "wckey" not in script
    assert "warmup" not in script and script.count("$(c)") == script.count(f"'{out}/slurm") > 0
    assert not (out / "plan.json").exists()  # the compute node's devices decide it


def test_an_option_of_sbatch_takes_the_place_of_ours(cli, commands, tmp_path):
    given = ["job-name=mine", "cpus-per-task=6", "gpus-per-node=a100:1", "time=8", "open-mode=x"]
    options = [word for option in given for word in ("--sbatch", option)]
    file = write_sweep(tmp_path / "s.toml")

    cli("slurm", file, "--out", tmp_path / "out", "--shards", 300, "--gpus", 1, *options)

    script = next(tmp_path.glob("out/slurm/*.sh")).read_text()
    lines = re.findall("#SBATCH --(.*)", script)
    assert {*given, "signal=USR2@120", "mem=32GB", "array=0-299%300"} <= set(lines)
    assert len(lines) == len({line.partition("=")[0] for line in lines})
    assert " --cpus-per-task=6 " in script


@pytest.mark.parametrize(
    "options", ["--gpus 4", "--gpus 8 --time 120", "--sbatch signal=USR2@1800"]
)
def test_submitit_counts_the_warning_as_a_timeout(cli, commands, tmp_path, options):
    cli("slurm", write_sweep(tmp_path / "s.toml"), "--out", tmp_path / "out", *options.split())
    script = next(tmp_path.glob("out/slurm/*.sh")).read_text()
    limit, warning = (int(re.search(rf"{name}(\d+)", script)[1]) for name in ("--time=", "USR2@"))
    task = DelayedSubmission.load(next(tmp_path.glob("out/slurm/*_submitted.pkl")))

    def timed_out(seconds):
        handler = SignalHandler(None, None, task)
        handler._start_time -= seconds
        return handler.has_timed_out()

    assert timed_out(60 * limit - warning - 120)  # Slurm may signal early, and Python start late
    assert not timed_out(60)  # a pre-emption


def test_a_preempted_task_waits_to_be_killed(monkeypatch):
    def stopped(_):
        raise Stopped

    def killed():
        raise TimeoutError

    monkeypatch.setattr(signal, "pause", killed)
    with pytest.raises(TimeoutError):
        slurm._Task(cloudpickle.dumps(stopped), local=False)("0/1", {})


def test_a_task_with_a_gpu_that_jax_cannot_see_fails(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    file, out = write_sweep(tmp_path / "s.toml"), tmp_path / "out"

    result = cli("slurm", file, "--out", out, "--local", "--gpus", 1)

    assert result.code == 1 and not (out / "plan.json").exists()
    assert "Unset JAX_PLATFORMS=cpu" in next(out.glob("slurm/*.out")).read_text()


@pytest.mark.parametrize(
    ("visible", "shards", "each", "expected"),
    [
        ("4,5,6,7", 2, None, ["4,6", "5,7"]),
        ("4,5,6,7", 2, 1, ["4", "5"]),
        ("4,5", 2, 0, ["", ""]),
        ("", 2, None, ["", ""]),
        (None, 2, None, ["0", "1"]),
        ("4,5", 3, None, ["4 0.375", "5 0.375", "4 0.375"]),
    ],
)
def test_local_tasks_share_the_visible_gpus(commands, monkeypatch, visible, shards, each, expected):
    for name in "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION":
        monkeypatch.delenv(name, raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [" ".join(own.values()) for own in slurm.local_gpus(shards, each)] == expected
    with pytest.raises(InputError, match="need 6 GPUs"):
        slurm.local_gpus(2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--time", "soon"], "--time soon"),
        (["--partition", "a\nb"], "not an option of sbatch"),
        (["--sbatch", "a b=c"], "not an option of sbatch"),
        (["--sbatch", "ntasks=2"], "one task on one node"),
        (["--out", "100%j"], "without %"),
    ],
)
def test_a_bad_option_is_refused_before_submitting(
    cli, commands, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    result = cli("slurm", write_sweep(tmp_path / "s.toml"), "--out", "out", *options)
    assert result.code == 1 and message in result.text and not commands.exists()


def test_slurms_refusal_is_a_message(cli, commands, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL", "invalid partition")
    result = cli("slurm", write_sweep(tmp_path / "s.toml"), "--out", tmp_path / "out")
    assert result.code == 1 and "Slurm refused the job" in result.text


@pytest.mark.parametrize(
    ("ending", "then"),
    [
        (0, []),
        (1, []),
        (128 + signal.SIGUSR1, ["scontrol requeue 7_1"]),
        (128 + signal.SIGTERM, ["sleep infinity"]),
    ],
)
def test_the_plain_script_requeues_when_warned_and_waits_when_preempted(commands, ending, then):
    names = "ARRAY_JOB_ID", "ARRAY_TASK_ID", "ARRAY_TASK_COUNT", "CPUS_PER_TASK"
    task = {f"SLURM_{name}": value for name, value in zip(names, "7142", strict=True)}
    environment = os.environ | task | {"ENDING": str(ending)}

    result = subprocess.run(["bash", SCRIPT, "s.toml", "out"], env=environment)

    started, *others = commands.read_text().splitlines()
    assert result.returncode == ending
    assert started.endswith("espjax sweep s.toml --out out --shard 1/4")
    assert started.startswith("srun --ntasks=1 ") and others == then


def test_time_limits_are_read_as_slurm_reads_them():
    forms = {"90": 90, "1:30": 2, "4:00:00": 240, "2-12": 3600, "1-0:30": 1470, "0-1:1:1": 62}
    assert {text: slurm.minutes(text) for text in forms} == forms
    with pytest.raises(InputError, match="a minute or more"):
        slurm.minutes("0")
