"""Submitting shards as a Slurm array, through submitit."""

import dataclasses
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from espjax.errors import EspjaxError, InputError
from espjax.settings import Rule
from espjax.store import files
from espjax.training.machine import Machine
from espjax.training.signals import Stopped, deferred_stop

# The warning before the time limit must leave time for a chunk, the checkpoints and the requeue.
_WARNING_SECONDS, _WARNING_SECONDS_PER_GPU = 120, 180
_GPU_TASK_GB = 32  # of host memory, which is twice the largest checkpoint of a wave
_LARGEST_CARD = 288 * 2**30  # bytes. Before it is queued, a task's GPU is not known
_ONE_TASK = {"nodes": "1", "ntasks": "1", "ntasks_per_node": "1"}


@dataclasses.dataclass(frozen=True)
class Resources:
    """What each shard asks Slurm for."""

    minutes: int = 60
    cpus: int = 4
    gpus: int | None = None  # with None, a Slurm task gets none and local tasks share all
    memory_gb: int | None = None  # 0 leaves it to Slurm
    partition: str | None = None
    requeues: int = 20  # after reaching the time limit
    sbatch: Mapping[str, str | bool] = dataclasses.field(default_factory=dict)  # these override


@dataclasses.dataclass(frozen=True)
class _Node(Machine):
    """A stand-in for a compute node: this machine's CPU, with the memory that a task asks for."""

    host_memory: int = 0
    memory: int | None = None
    host = "a task, unless --memory gives it more,"


def task_machine(resources: Resources, local: bool) -> Machine:
    """The machine that a task's runs must fit. If it asks for no memory, we assume this one's."""
    here = Machine.local()
    if local:
        return here
    parameters = _parameters(resources, 1)
    given = parameters | parameters["additional_parameters"]
    counts = {"mem_per_cpu": given["cpus_per_task"], "mem_per_gpu": resources.gpus or 1, "mem": 1}
    memory = psutil.virtual_memory().total
    for name, count in counts.items():
        if found := re.fullmatch(r"(\d{1,9})([KMGT]?)B?", str(given.get(name)).upper()):
            each = int(found[1]) * 1024 ** " KMGT".index(found[2] or "M")
            memory = each * Rule(int, low=1).read("cpus-per-task", count) or sys.maxsize  # 0 is all
    on_gpu = resources.gpus or any(name.startswith(("gpus", "gres")) for name in resources.sbatch)
    return _Node(here.devices, here.threads, memory, _LARGEST_CARD if on_gpu else memory)


@dataclasses.dataclass(frozen=True)
class _Task:
    """The work of one shard. Calling it again resumes it, so a requeue needs no other state."""

    pickled: bytes  # loaded only after the environment is set, as loading may start JAX
    local: bool

    def __call__(self, shard: str, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        try:
            pickle.loads(self.pickled)(shard)
        except EspjaxError as error:
            sys.exit(f"Error: {error}")
        except Stopped:  # training has saved after a SIGTERM, which submitit ignores
            # Before 24.05, Slurm requeues a pre-empted job only if it lives until it is killed.
            while not self.local:
                signal.pause()
            sys.exit(128 + signal.SIGTERM)

    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def submit(
    train: Callable[[str], object], shards: int, logs: Path, resources: Resources, local: bool
) -> list[Any]:
    """Submit a task for each shard, which calls `train("I/N")`. Returns submitit's jobs.

    `train` must resume when it is called again. It is pickled with its arguments, so no setting
    enters a shell script, and later edits to a sweep file do not reach the queued tasks.

    Slurm warns a task before its time limit, by at most a quarter of that limit. The `sbatch`
    option `signal=USR2@SECONDS` sets another warning. With `requeues=0`, a pre-empted task is not
    requeued either. With `local`, the tasks are processes on this machine; see `wait`.
    """
    try:
        import cloudpickle
        import submitit
    except ImportError as error:
        raise InputError("Submitting to Slurm needs submitit; pip install it.") from error
    if not (local or shutil.which("srun")):
        raise InputError("Slurm's commands are not on PATH. Use a login node, or add --local.")
    if re.search(r"[%\\\n\r]", str(logs.absolute())):
        raise InputError(f"Slurm cannot log to {logs}; choose a path without % or \\ in it.")
    parameters, task = _parameters(resources, shards), _Task(cloudpickle.dumps(train), local)
    environments = local_gpus(shards, resources.gpus) if local else [{}] * shards
    with files.writing(logs):
        kind: Any = submitit.LocalExecutor if local else submitit.SlurmExecutor
        executor = kind(logs, max_num_timeout=resources.requeues)
        executor.update_parameters(**_local_parameters(parameters) if local else parameters)
        # Local jobs inherit this, and would otherwise be killed by Ctrl-C before they have saved.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if local else None
        try:
            return executor.map_array(task, [f"{i}/{shards}" for i in range(shards)], environments)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the job: {str(error).strip()}") from error
        finally:
            if handler is not None:
                signal.signal(signal.SIGINT, handler)


def wait(jobs: Sequence[Any]) -> None:
    """Wait for local jobs. A signal to stop lets them save first."""
    with deferred_stop() as stop:
        while running := [job for job in jobs if not job.done()]:
            # The signal is repeated, because a task that is still importing ignores it.
            for job in running if stop.is_set() else ():
                os.kill(int(job.job_id), signal.SIGTERM)  # the id is that of its process
            time.sleep(0.2)


def local_gpus(shards: int, each: int | None) -> list[dict[str, str]]:
    """For each local task, the environment variables that give it a share of the visible GPUs."""
    visible = _visible_gpus()
    if each is not None and each * shards > len(visible):
        raise InputError(
            f"{shards} local tasks with --gpus {each} need {each * shards} GPUs, and "
            f"{len(visible)} are visible here. Leave --gpus out to share those."
        )
    if each is None and 0 < len(visible) < shards:
        # By default, each task would reserve three quarters of its GPU's memory.
        share = 0.75 / -(-shards // len(visible))
        fraction = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share:.3f}"}
        is_chosen = {"XLA_CLIENT_MEM_FRACTION", *fraction} & os.environ.keys()
        own = (visible[shard % len(visible)] for shard in range(shards))
        return [{"CUDA_VISIBLE_DEVICES": gpu, **({} if is_chosen else fraction)} for gpu in own]
    used = visible if each is None else visible[: each * shards]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(used[shard::shards])} for shard in range(shards)]


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [
            gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu not in ("", "-1")
        ]
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return re.findall(r"^GPU (\d+):", listed.stdout, re.MULTILINE)


def minutes(text: str) -> int:
    """A time limit in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    found = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,2}){0,2})", text.strip())
    parts = [int(part) for part in found[2].split(":")] if found else []
    units = (3600, 60, 1) if found and (found[1] or len(parts) == 3) else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    seconds += 86_400 * int(found[1] or 0) if found else 0
    if seconds < 60:
        raise InputError(f"--time {text} is not a minute or more, such as 90, 4:00:00 or 2-12.")
    return -(-seconds // 60)


def _local_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    shared = {name: parameters[name] for name in ("signal_delay_s", "stderr_to_stdout")}
    return {"timeout_min": parameters["additional_parameters"]["time"], **shared}


def _parameters(resources: Resources, shards: int) -> dict[str, Any]:
    for name, value in [*resources.sbatch.items(), ("partition", resources.partition or "")]:
        # Quoting does not help here: a line break would end the #SBATCH comment.
        if not (re.fullmatch(r"[a-z][a-z-]*", name) and str(value).isprintable()):
            raise InputError(f"{name!r} with the value {value!r} is not an option of sbatch.")
    # The user's options override submitit's only if both are spelled the same.
    given = {
        name if name == "open-mode" else name.replace("-", "_"): value
        for name, value in resources.sbatch.items()
    }
    if any(given.get(name, one) != one for name, one in _ONE_TASK.items()):
        raise InputError("A shard is one task on one node. For more of them, raise --shards.")
    limit = minutes(str(given["time"])) if "time" in given else resources.minutes
    cpus, gpus = given.get("cpus_per_task", resources.cpus), resources.gpus or 0
    memory = _GPU_TASK_GB if resources.memory_gb is None and gpus else resources.memory_gb
    has_memory = bool(memory) and not given.keys() & {"mem_per_cpu", "mem_per_gpu"}
    requeue = {"requeue" if resources.requeues else "no_requeue": True}
    warning = min(_WARNING_SECONDS + _WARNING_SECONDS_PER_GPU * gpus, limit * 15)
    if own := re.search(r"@(\d+)", str(given.get("signal"))):
        warning = int(own[1])
    return {
        "job_name": "espjax",
        # submitit takes a signal that comes long before this time for a pre-emption, which it
        # requeues without limit. So it is told when the warning is due, and Slurm the real limit.
        "time": max(1, limit - math.ceil(warning / 60)),
        "cpus_per_task": resources.cpus,
        "gpus_per_node": gpus or None,
        "mem": f"{memory}GB" if has_memory else None,
        "partition": resources.partition,
        "wckey": None,  # clusters that enforce these keys refuse submitit's default
        "stderr_to_stdout": True,
        "array_parallelism": shards,
        "signal_delay_s": warning,
        # In Slurm 22.05, srun does not inherit the CPUs. Without --ntasks, it would fill the node.
        "srun_args": ["--ntasks=1", f"--cpus-per-task={cpus}"],
        "additional_parameters": {"ntasks": 1, **requeue, **given, "time": limit},
    }
