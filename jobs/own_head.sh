#!/usr/bin/env bash
# Runs a job with a draft head fitted to its own first rows. With batchspec's environment active:
#   jobs/own_head.sh my_job.yaml out [key=value ...]
# The job file names the model, the input and the prompt. The rows arrive in out/all/data.
# Whatever is finished is skipped, so after exit status 75 the same command continues. With
# launcher=slurm that is also how it goes on, once the first rows' tasks have ended.
set -euo pipefail
if (($# < 2)); then
  echo "usage: [FIRST_ROWS=10000] [MINUTES=10] $0 JOB_FILE FOLDER [key=value ...]" >&2
  exit 2
fi
job=$1 folder=$2
shift 2
generating=() drafting=()
for argument; do
  if [[ $argument == drafter.* ]]; then drafting+=("$argument"); else generating+=("$argument"); fi
done

batchspec() { "${PYTHON:-python}" -m batchspec "$@"; }
# Quoted for Hydra, which would read a comma or an equals sign in the path as its own.
path() { echo "'${folder//\'/\\\'}/$1'"; }

settings=$(batchspec job="$job" "${generating[@]}" --help)
limit=$(sed -n 's/^  limit: //p' <<<"$settings")
device=$(sed -n 's/^  device: //p' <<<"$settings")
first_rows=${FIRST_ROWS:-10000}
if [[ $limit != null ]] && ((limit <= first_rows)); then # nothing would be left for a head
  batchspec job="$job" "${generating[@]}" output.dir="$(path all)"
  exit
fi

batchspec job="$job" "${generating[@]}" input.limit="$first_rows" output.dir="$(path first)"
batchspec job=status output.dir="$(path first)"

if [[ ! -f $folder/head/config.json ]]; then
  batchspec job=train_drafter drafter=eagle train.minutes="${MINUTES:-10}" \
    engine.device="$device" input.path="$(path first)" output.dir="$(path head)"
fi

# A drafter never changes the text, so the first rows are kept as they are.
batchspec job="$job" "${generating[@]}" drafter=eagle drafter.name="$(path head)" "${drafting[@]}" \
  output.keep_from="$(path first)" 'output.redo=[]' output.dir="$(path all)"
