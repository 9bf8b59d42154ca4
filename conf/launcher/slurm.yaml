kind: slurm
partition: null  # The partition; Slurm's default if unset
account: null  # The account; Slurm's default if unset
minutes: 240  # Each task's time limit
gpus: 1  # Gives each task its `engine.gpus`; 0 runs on CPUs
cpus: 4  # Each task's CPUs
memory: null  # Each task's memory as in `--mem`, such as `64G`; Slurm's default if unset
parallel: null  # Most tasks of an array at a time; all if unset. Over 1,000 shards go in several arrays.
warning_seconds: 120  # This long before the limit, a task commits and requeues itself
max_requeues: 50  # After so many restarts, it no longer does
options: {}  # Further sbatch options, such as `{constraint:h100,qos:low}`
