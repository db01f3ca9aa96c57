task:
  _target_: hydraspeed.tasks.lm.LanguageModel
  path: text.txt
  vocab_size: null
  context: 8
  layers: 1
  heads: 1
  width: 4
  dropout: 0.0
  bias: false
  val_fraction: 0.1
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
  final_ratio: 1.0
batch:
  size: 6
  mbs: auto
  gas: null
backward:
  retain_graph: false
  recompute: false
  combine: sum
  clip_norm: 1.0
  loss_weights: {}
comm:
  dtype: fp16
  bucket_mb: 8.0
  algorithm: auto
  prescale: false
  predivide_factor: 1.0
zero:
  stage: 1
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
  eval_every: 100
  eval_samples: 4
  profile: false
checkpoint:
  every: 100
  keep: 2
wandb:
  mode: auto
  project: hydraspeed
  entity: null
seed: 0
output_dir: /runs/run
