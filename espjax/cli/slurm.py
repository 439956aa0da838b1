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
    from espjax.sweeps.api import SweepFile
    from espjax.tuning.api import TuningFile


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
        typer.Option(min=0, metavar="GB", help="Per task; 32 with --gpus. 0 is Slurm's default."),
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

    jax.config.update("jax_platforms", "cpu")  # or it would hold its tasks' GPU memory
    from espjax import api
    from espjax.store.folder import LOGS, Folder
    from espjax.store.tuning import TuningFolder
    from espjax.sweeps.api import SweepFile, read_table
    from espjax.sweeps.slurm import Resources, minutes, submit, task_machine, wait
    from espjax.tuning.api import TuningFile

    pairs = (option.removeprefix("--").partition("=") for option in sbatch or ())
    others = {name: value if equals else True for name, equals, value in pairs}
    resources = Resources(minutes(time), cpus, gpus, memory, partition, requeue, others)
    api.import_modules(imports or ())
    folder = Folder(out).path.absolute()
    parsed = TuningFile.read(file) if "tune" in read_table(file) else SweepFile.read(file)
    # Refuse now what would fail in the queue. The plan is left to the tasks, on their devices.
    parsed.check(folder, task_machine(resources, local))
    if isinstance(parsed, SweepFile):
        common.note_untuned([each.example for each in parsed.subjects()], parsed.variant)
    training = common.Training(folder, checkpoint_seconds, keep_buffer, tensorboard, wandb)
    training.trackers()  # this refuses a missing library or login
    train = functools.partial(_train_shard, parsed, folder, imports or (), bool(gpus), training)
    jobs = submit(train, shards, folder / LOGS, resources, local)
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


def _train_shard(
    parsed: "SweepFile | TuningFile",
    out: Path,
    imports: Sequence[str],
    on_gpu: bool,
    training: common.Training,
    shard: str,
) -> None:
    from espjax import api
    from espjax.training.machine import Machine

    Machine.local().check_allocation(gpus_asked=on_gpu)
    cache.use_compilation_cache()
    api.import_modules(imports)
    with training.options() as options:
        parsed.run(out, shard=shard, **options)
