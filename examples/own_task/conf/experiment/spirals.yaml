# @package _global_
# A whole recipe. The command line can still change any of it.
defaults:
  - override /task: spirals
  - override /comm: fp16

batch:
  size: 128
optim:
  lr: 1.0e-2
trainer:
  steps: 300
