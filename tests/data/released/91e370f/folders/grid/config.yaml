task:
  _target_: own_task.Regression
  batch_norm: false
  named: false
optim:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.1
schedule:
  shape: constant
  warmup_steps: 0
  decay_steps: null
  final_ratio: 1.0
batch:
  size: 6
  mbs: null
  gas: null
  balance: true
backward:
  retain_graph: false
  recompute: false
  combine: sum
  clip_norm: 1.0
  skip_spikes: null
  loss_weights: {}
comm:
  dtype: auto
  bucket_mb: null
  algorithm: auto
  prescale: false
  predivide_factor: 1.0
zero:
  stage: 0
  offload: null
  overlap: true
precision: fp32
half_weights: false
compile: false
autotune:
  search: grid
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
  max_jobs: 64
  env: {}
data:
  workers: 0
  weights: {}
trainer:
  steps: 100
  epochs: null
  tokens: null
  log_every: 1
  eval_every: 1
  eval_samples: null
  monitor: val/loss
  monitor_mode: min
  patience: null
  profile: false
checkpoint:
  every: 100
  keep: 1
  best: false
init:
  path: null
  load: weights
ema:
  decay: null
wandb:
  mode: auto
  project: hydraspeed
  entity: null
  name: null
  group: null
  tags: null
  notes: null
seed: 0
output_dir: /runs/91e370f/grid
