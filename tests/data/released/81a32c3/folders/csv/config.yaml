task:
  _target_: hydraspeed.tasks.hf_lm.FineTuning
  model: model
  path: notes.csv
  field: text
  context: 64
  val_fraction: 0.1
optim:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.99
  eps: 0.0001
  weight_decay: 0.1
schedule:
  shape: constant
  warmup_steps: 0
  final_ratio: 1.0
batch:
  size: 6
  mbs: null
  gas: null
backward:
  retain_graph: false
  recompute: false
  combine: sum
  clip_norm: 1.0
  loss_weights: {}
comm:
  dtype: auto
  bucket_mb: 8.0
  algorithm: auto
  prescale: false
  predivide_factor: 1.0
zero:
  stage: 0
  offload: null
precision: fp32
compile: false
autotune:
  search: null
  sizes: balanced
  sweep: []
  prune: false
  count: null
  min_mbs: 1
  max_mbs: null
  max_trials: 12
  plateau: 0.03
  memory_limit_mb: null
  trial_timeout_s: 300.0
  max_gradient_error: 0.02
  then_train: false
launch:
  kind: local
  ranks_per_node: null
  timeout_s: 600.0
  max_restarts: 3
  env: {}
data:
  workers: 0
trainer:
  steps: 2
  log_every: 1
  eval_every: 1
  eval_samples: null
  profile: false
checkpoint:
  every: 100
  keep: 1
wandb:
  mode: auto
  project: hydraspeed
  entity: null
seed: 0
output_dir: /runs/81a32c3/csv
