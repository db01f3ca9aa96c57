# A cluster's profile. Change the names to your cluster's, and add launch=cluster to any command.
defaults:
  - slurm  # every key of launch=slurm, with its default

nodes: 2
gpus_per_node: 8  # and so 8 ranks on each node
cpus_per_rank: 6  # one for the rank, and the rest for its loader's workers
mem_gb: 400  # on each node

partition: gpu
account: my-project
qos: null
constraint: null  # such as h100, or "a100|h100"

# A run that needs longer saves 5 minutes before the limit, is requeued, and goes on.
time_min: 240
signal_delay_s: 300

# Shell lines for the start of the job. One that fails ends it.
setup:
  - module load cuda

env:
  NCCL_DEBUG: WARN

# Any other option of sbatch, by its long name.
sbatch:
  job-name: spirals
  exclusive: true
  mail-type: FAIL
