#!/usr/bin/env bash
# One shard for each array task. With batchspec's environment active:
#   sbatch --array=0-99 jobs/array.sbatch job=my_job.yaml
# Options given to sbatch replace those below.
#SBATCH --job-name=batchspec
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=batchspec-%A_%a.log

# Slurm warns this shell before the time limit. It passes the warning on, lets the shard commit,
# and requeues the task, which Slurm would not do after a timeout. SIGTERM is not followed by a
# requeue: it comes from scancel, or from preemption, after which Slurm requeues by itself.
warned=
trap 'warned=1; kill -USR1 "$shard"' USR1
trap 'kill -TERM "$shard"' TERM

"${PYTHON:-python}" -m batchspec "$@" &
shard=$!
# A trapped signal ends `wait` early; once the shard is gone, a last `wait` gives its status.
while kill -0 "$shard" 2>/dev/null; do wait "$shard"; done
wait "$shard"
status=$?
((status > 128)) && status=75 # killed by a signal

if [[ $warned && $status == 75 ]] && ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-50})); then
  if [[ $SLURM_ARRAY_JOB_ID ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
  else
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
