# @package _global_
# nanoGPT's published recipe for a CPU, on the characters of Tiny Shakespeare. Give the text as task.path.
defaults:
  - override /task: lm
  - override /optim: adamw
  - override /schedule: cosine

task:
  path: tinyshakespeare.txt
  context: 64
  layers: 4
  heads: 4
  width: 128
  dropout: 0.0
  bias: false
  val_fraction: 0.1
precision: auto
batch:
  size: 12
optim:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup_steps: ${hydraspeed.default:100}
  final_ratio: 0.1
backward:
  clip_norm: 1.0
trainer:
  steps: 2000
  eval_every: 500
checkpoint:
  every: 500
