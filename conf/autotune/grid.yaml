# @package _global_
# Every distinct gas that fits, with the global batch as configured.
defaults:
  - override /hydra/sweeper: autotune

hydra:
  mode: MULTIRUN

autotune:
  search: grid
