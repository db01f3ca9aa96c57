# @package _global_
# The model, batch and text of experiment=shakespeare, with Muon in 600 steps. Give the text as task.path.
defaults:
  - shakespeare
  - override /optim: muon
  - override /schedule: wsd
  - _self_

optim:
  lr: 6.0e-3
schedule:
  warmup_steps: ${hydraspeed.default:50}
  decay_steps: 300
  final_ratio: 0.0
trainer:
  steps: 600
  eval_every: 200
checkpoint:
  every: 200
