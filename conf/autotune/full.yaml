# @package _global_
# The size, recomputation and the ZeRO stage together.
defaults:
  - override /hydra/sweeper: autotune

hydra:
  mode: MULTIRUN

autotune:
  search: fast
  prune: true
  sweep:
    - backward.recompute=false,true
    - zero.stage=0,1,2,3
