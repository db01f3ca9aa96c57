# @package _global_
# Pretrains SmolLM2's smallest architecture from new weights, on packed rows. Give the shards as task.path.
defaults:
  - override /task: hf_lm
  - override /optim: muon
  - override /schedule: wsd

task:
  path: ${hydraspeed.required:}
  model: HuggingFaceTB/SmolLM2-135M
  from_scratch: true
  pack: true
  context: 1024
  val_fraction: 0.01
precision: auto
batch:
  size: 256
optim:
  lr: 3.0e-3
schedule:
  warmup_steps: ${hydraspeed.default:100}
backward:
  skip_spikes: 10.0
zero:
  stage: 1
trainer:
  tokens: 2.7e+9  # 20 for each parameter
  eval_every: 500
  eval_samples: 2000
checkpoint:
  every: 500
