# The ranks run in a SLURM job, with one task on each node.
kind: slurm
nodes: 1  # how many nodes
gpus_per_node: null  # a number, or a type and a number as in h100:8; null: launch.ranks_per_node, else 1; 0: train on CPUs
cpus_per_rank: null  # cores for each rank; null: data.workers + 1, or + 4 with a GPU if the nodes have that many
mem_gb: null  # memory on each node; null: the cluster's default
partition: null  # null: the cluster's default
account: null  # the account that is charged
qos: null  # the quality of service
constraint: null  # features that the nodes must have
time_min: 60  # the job's time limit; a run that needs longer saves and is requeued
signal_delay_s: null  # how long before the limit the run starts to save; null: as long as its measured steps and saves need
setup: []  # shell lines that run before the ranks start, such as "module load cuda"
sbatch: {}  # any other sbatch option by its long name, such as {exclusive: true, mail-type: FAIL}
wait: true  # follow the job to its end; false: return once it is queued
