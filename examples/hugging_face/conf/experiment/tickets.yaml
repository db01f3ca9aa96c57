# @package _global_
defaults:
  - override /task: tickets

batch:
  size: 8
optim:
  lr: 1.0e-4
trainer:
  epochs: 4
  eval_first: true
  eval_every: 9
  monitor: val/f1
  monitor_mode: max
