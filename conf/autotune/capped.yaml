# @package _global_
# DeepSpeed's rule. batch.size is a cap, and the global batch may shrink under it.
defaults:
  - override /hydra/sweeper: autotune

hydra:
  mode: MULTIRUN

autotune:
  search: grid
  sizes: capped
  count: 3
