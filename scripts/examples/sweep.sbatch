#!/bin/bash
# A sweep as a Slurm array, without submitit. With espjax on PATH:
#
#     sbatch scripts/examples/sweep.sbatch scripts/examples/sweep.toml runs/sweep
#
# Options before the script's name outrank these, as in `sbatch --array=0-7 --gpus=1 ...`.
# The array must count from 0, without gaps.
#SBATCH --job-name=espjax
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300

trap : TERM  # or the job would end while espjax is saving

# The warning goes to job steps, not to this shell; hence srun.
srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    espjax sweep "${1:?Give a sweep file.}" --out "${2:?Give a run folder.}" \
    --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "${@:3}"
status=$?

# After the warning espjax saves its state, and then ends by that same signal.
if ((status == 128 + $(kill -l USR1) && ${SLURM_RESTART_COUNT:-0} < 20)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
# Before 24.05, Slurm requeues a pre-empted job only if it lives until it is killed.
if ((status == 128 + $(kill -l TERM))); then
    sleep infinity
fi
exit "$status"
