# @package _global_
defaults:
  - override /task: dates

batch:
  size: 16
optim:
  lr: 1.0e-3
trainer:
  epochs: 4
  eval_first: true
  eval_every: 14
  monitor: val/exact_match
  monitor_mode: max
