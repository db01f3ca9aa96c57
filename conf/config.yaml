# Every key with its default. The options of the groups below change a few of them.
defaults:
  - _self_
  - task: lm
  - optim: adamw
  - schedule: cosine
  - comm: auto
  - backward: default
  - launch: local
  - autotune: null
  - search: null
  - experiment: null
  - override hydra/launcher: hydraspeed
  - override hydra/job_logging: none
  - override hydra/hydra_logging: hydraspeed

batch:
  size: null  # the global batch: samples in one step over all ranks; null: mbs × gas × ranks if both are set, else 32
  mbs: null  # the micro-batch size: most samples in one forward pass on one rank; auto: tune first; null: from size and gas
  gas: null  # gradient accumulation steps; null: from size and mbs, else 1
  group_size: null  # samples interact, as in BatchNorm or mixup, within groups of this many, each one forward pass; null: the whole step
  balance: true  # balance a step's samples over ranks and micro-batches by length, where the data set has sample_cost

comm:
  dtype: auto  # the wire type: that of the gradients between ranks; set by the group
  bucket_mb: null  # size of the buckets in which gradients leave, counted in fp32; null: from the model and device
  algorithm: auto  # scaled: block-scaled and summed in fp32; allreduce: a plain cast and the backend's sum
  prescale: false  # allreduce only: divide by the rank count before sending
  predivide_factor: 1.0  # allreduce only: divide by this before sending, and by the rest afterwards

backward:
  retain_graph: false  # one backward pass for each loss, over a single forward graph
  recompute: false  # gradient checkpointing: keep only each block's input, and recompute its activations
  recompute_fraction: 1.0  # with recompute, the share of the blocks that are computed again, from the first
  combine: sum  # or pcgrad: project conflicting gradients apart before adding them
  clip_norm: 1.0  # largest global norm of a step's gradient; null: no clipping
  skip_spikes: null  # skip a step whose gradient norm is above this many times the median of the last 50
  loss_weights: {}  # weight by loss name, 1 where none is given

zero:
  stage: 0  # what is sharded over the ranks. 0: nothing, as in DDP; 1: optimizer state; 2: gradients too; 3: weights too, as in FSDP
  shard_size: null  # hybrid sharding: shard within groups of this many ranks, or node, and replicate across them; null: all ranks
  offload: null  # cpu: keep the shards in host memory, and update them there
  overlap: true  # at stages 1 and 2, gather the new weights under the next forward pass, with the same result
  delta_gather: false  # with half weights at stages 1 and 2, send only how the weights changed, without loss

precision: fp32  # or bf16 or fp16, for mixed precision; auto: bf16 with half weights on a GPU that has bf16, else fp32
half_weights: ${hydraspeed.default:false}  # keep and send the weights in that type too, with fp32 master weights for those that are trained
compile: false  # torch.compile each of the model's repeated blocks

autotune:
  search: null  # set by the group. grid: try every size; fast: climb, then narrow down
  sizes: balanced  # balanced: one size for each gas, same global batch; capped: DeepSpeed's rule
  sweep: []  # further dimensions, written as overrides with several values
  prune: false  # try a memory-saving variant only at sizes that did not fit without it
  count: null  # capped only: about how many sizes to try
  min_mbs: 1  # smallest size to try
  max_mbs: null  # largest size to try; null: a rank's whole share
  max_trials: 12  # fast only: most sizes to try for each variant
  plateau: 0.03  # fast only: a gain below this fraction ends the climb
  memory_limit_mb: null  # a rank's highest allowed peak; null: the device's memory less headroom
  trial_timeout_s: 300  # a trial that takes longer is ended and recorded
  max_gradient_error: 0.02  # a wire type with a larger relative error cannot win
  then_train: false  # train with the winner, in output_dir/train

search:
  method: null  # set by the group; null: a multirun trains every job to its end
  factor: 3  # at each rung, one in this many settings continues; the steps double, or grow by this less one
  trials: null  # how many settings to draw, where a swept key is an interval

launch:
  kind: local  # set by the group
  ranks_per_node: null  # null: locally every GPU, else 2 CPU ranks; on SLURM launch.gpus_per_node, else 1
  timeout_s: 600  # ranks count as hung after this long without progress; outside a step, any work of a rank's own is progress
  max_restarts: 3  # how often ranks that were killed or hung are started again
  max_jobs: 64  # most jobs of a multirun that run at once on SLURM; locally they run in turn
  env: {}  # environment variables for the ranks

data:
  workers: 0  # DataLoader workers for each rank; 0: the rank loads its own batches
  weights: {}  # the share of each named training set, in samples; by default in proportion to their lengths

trainer:
  steps: 100  # optimizer updates
  epochs: null  # the run's length in passes over the training set, in place of trainer.steps; rounded up to a whole step
  tokens: null  # the run's length in tokens, by the mean sample_cost, in place of trainer.steps; rounded up to a whole step
  log_every: 10  # steps between lines of metrics.jsonl; the first and the last step are always logged
  eval_every: 100  # steps between validations; the last step is always validated; null: only the last
  eval_first: false  # validate before the first step too, as step 0; that cannot be the best step
  eval_samples: null  # most validation samples to use; null: all; 0: no validation
  monitor: val/loss  # the metric that picks a run's best step and a multirun's winner
  monitor_mode: min  # or max: whether a lower or a higher value is better
  patience: null  # early stopping: end the run, as done, after this many validations in a row without a new best
  profile: false  # write a torch.profiler trace of three steps to logs/trace-rank-N.json

checkpoint:
  every: 100  # steps between checkpoints; the last step is always saved; null: only the last
  keep: 2  # how many of the newest checkpoints stay; null: all
  best: false  # also keep the best step's checkpoint

init:
  path: null  # start a new run from the weights in this run folder, checkpoint or safetensors
  load: weights  # or all: also take the optimizer's state, the step and the place in the data

ema:
  decay: null  # keep a moving average of the weights with this decay, which validation, eval and export then use

wandb:
  mode: auto  # online, offline or disabled; auto: WANDB_MODE if set, else online when logged in, else offline
  project: hydraspeed  # the W&B project
  entity: null  # the W&B user or team; null: your default
  name: null  # the run's name; null: WANDB_NAME, else a multirun's swept keys, else the output folder
  group: null  # null: WANDB_RUN_GROUP, else one for each multirun or sweep
  tags: null  # a list such as [baseline,small]; null: WANDB_TAGS
  notes: null  # a description; null: WANDB_NOTES

seed: 0  # decides the first weights, the order of the samples and all other randomness
output_dir: null  # where the results go, and what a run resumes from; null: a new folder under outputs/

# Hydra itself writes nothing, so that a refused command leaves a folder untouched.
hydra:
  run:
    dir: .
  sweep:
    dir: ${hydraspeed.sweep_folder:${output_dir},${hydra.sweeper._target_}}
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    name: hydraspeed
    chdir: false
