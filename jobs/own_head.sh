#!/usr/bin/env bash
# Runs a job with a draft head fitted to its own first rows. With batchspec's environment active:
#   jobs/own_head.sh my_job.yaml out [key=value ...]
# The job file names the model, the input and the prompt. The rows arrive in out/all/data.
# Whatever is finished is skipped, so after an interruption the same command continues.
set -euo pipefail
if (($# < 2)); then
  echo "usage: [FIRST_ROWS=10000] [MINUTES=10] $0 JOB_FILE FOLDER [key=value ...]" >&2
  exit 2
fi
job=$1 folder=$2
shift 2

batchspec() { "${PYTHON:-python}" -m batchspec "$@"; }
# Quoted for Hydra, which would read a comma or an equals sign in the path as its own.
first="'$folder/first'" head="'$folder/head'" all="'$folder/all'"

batchspec job="$job" "$@" input.limit="${FIRST_ROWS:-10000}" output.dir="$first"

batchspec job=train_drafter drafter=eagle train.minutes="${MINUTES:-10}" \
  input.path="$first" output.dir="$head"

# A drafter never changes the text, so the first rows are kept as they are.
batchspec job="$job" "$@" drafter=eagle drafter.name="$head" \
  output.keep_from="$first" 'output.redo=[]' output.dir="$all"
