kind: slurm
partition: null  # The partition; Slurm's default if unset
account: null  # The account; Slurm's default if unset
minutes: 240  # Each task's time limit
gpus: 1  # Gives each task its `engine.gpus`; 0 runs on CPUs
cpus: 4  # Each task's CPUs
memory: null  # Each task's memory as in `--mem`, such as `64G`; Slurm's default if unset
parallel: null  # The most tasks of an array that run at a time; all if unset. Over 1,000 shards go in several arrays.
warning_seconds: 120  # This long before the limit, a task commits and requeues itself
max_requeues: 50  # The most times that a task requeues itself
options: {}  # Further sbatch options, such as `{constraint:h100,qos:low}`
