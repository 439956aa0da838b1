"""`espjax slurm`."""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espjax.cli import cache, common, output, tune
from espjax.errors import StoreError

if TYPE_CHECKING:
    from espjax.sweeps.file import SweepFile
    from espjax.training.machine import Machine
    from espjax.tuning.file import TuningFile


def slurm(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="A sweep or tuning file.")],
    out: common.Out,
    shards: Annotated[int, typer.Option(min=1, max=1000, help="Tasks in the array.")] = 1,
    partition: Annotated[str | None, typer.Option(help="Slurm's default, if not given.")] = None,
    time: Annotated[str, typer.Option(help="Per task: minutes, H:M:S or D-H.")] = "60",
    gpus: Annotated[
        int | None, typer.Option(min=0, help="Per task. Local tasks share all, if not given.")
    ] = None,
    cpus: Annotated[int, typer.Option(min=1, help="Per task.")] = 4,
    memory: Annotated[
        int | None,
        typer.Option(min=0, metavar="GB", help="Per task: 32 with --gpus, else 0, for Slurm's."),
    ] = None,
    requeue: Annotated[
        int, typer.Option(min=0, help="Times that a task may go on after its time limit.")
    ] = 20,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Another option of sbatch, such as account=lab."),
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Run the tasks on this machine, and wait for them.")
    ] = False,
    imports: common.Imports = None,
    checkpoint_seconds: common.CheckpointSeconds = 60.0,
    keep_buffer: common.KeepBuffer = False,
    tensorboard: common.TensorBoard = False,
    wandb: common.WandB = None,
) -> None:
    """Submit a sweep or a tuning as a Slurm array that survives time limits and pre-emption."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # this process would hold memory that its tasks need
    from espjax import api
    from espjax.store.folder import LOGS, Folder
    from espjax.store.tuning import TuningFolder
    from espjax.sweeps.slurm import Resources, minutes, submit, task_machine, wait

    pairs = (option.removeprefix("--").partition("=") for option in sbatch or ())
    others = {name: value if equals else True for name, equals, value in pairs}
    resources = Resources(minutes(time), cpus, gpus, memory, partition, requeue, others)
    api.import_modules(imports or ())
    folder = Folder(Folder(out).path.absolute())
    parsed = _checked(file, folder.path, task_machine(resources, local))
    how = common.Training(folder.path, checkpoint_seconds, keep_buffer, tensorboard, wandb)
    how.trackers()  # a missing library or login is refused before the queue
    train = functools.partial(_train_shard, parsed, folder.path, imports or (), bool(gpus), how)
    jobs = submit(train, shards, folder.path / LOGS, resources, local)
    if not local:
        print(
            f"Submitted job {jobs[0].job_id.partition('_')[0]} with "
            f"{output.counted(shards, 'task')}, which log to {out / LOGS}. "
            f"Next: espjax status {shlex.quote(str(out))}"
        )
        return
    wait(jobs)
    if failed := [job for job in jobs if not job.paths.result_pickle.exists() or job.exception()]:
        raise StoreError(f"{len(failed)} of {shards} tasks failed; see {failed[0].paths.stdout}.")
    if (tuning := TuningFolder(out)).exists():
        tune.print_trials(tuning)
        tune.print_winner(tuning, imports or ())
    else:
        output.print_summary(api.load(out), out, imports or ())


def _checked(file: Path, out: Path, machine: "Machine") -> "SweepFile | TuningFile":
    """Refuse now what would fail in the queue.

    The plan is left to the first task to start, as it depends on the devices.
    """
    from espjax.store.folder import Folder, Shard
    from espjax.store.tuning import TuningFolder
    from espjax.sweeps.file import SweepFile, read_table
    from espjax.training.limits import checked_schedule
    from espjax.tuning.file import TuningFile

    if "tune" in read_table(file):
        tuning = TuningFile.read(file)
        (study := tuning.study()).continued(TuningFolder(out).record())
        checked_schedule(study.largest_request(), None, machine, Shard())
        return tuning
    sweep = SweepFile.read(file)
    checked_schedule(request := sweep.request(), Folder(out), machine, Shard())
    common.note_untuned(request.experiments, sweep.variant)
    return sweep


def _train_shard(
    parsed: "SweepFile | TuningFile",
    out: Path,
    imports: Sequence[str],
    on_gpu: bool,
    how: common.Training,
    shard: str,
) -> None:
    from espjax import api
    from espjax.training.machine import Machine
    from espjax.tuning.api import run_study
    from espjax.tuning.file import TuningFile

    Machine.local().check_allocation(gpus_asked=on_gpu)
    cache.use_compilation_cache()
    api.import_modules(imports)
    with how.options() as options:
        if isinstance(parsed, TuningFile):
            run_study(parsed.study(), out, shard=shard, **options)
        else:
            api.run_request(parsed.request(), out, shard=shard, **options)
