# @package _global_
# Fine-tunes a Hugging Face model, at a rate that does not undo its training. Add task.model and task.path.
defaults:
  - override /task: hf_lm

task:
  path: ${hydraspeed.required:}
precision: auto
batch:
  size: 8
optim:
  lr: 5.0e-5
  weight_decay: 0.01
trainer:
  eval_first: true
