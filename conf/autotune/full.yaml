# @package _global_
# The size, recomputation and the ZeRO stage together.
defaults:
  - override /hydra/sweeper: autotune

hydra:
  mode: MULTIRUN

autotune:
  search: fastn  prune: truen  sweep:n    - backward.recompute=false,true
