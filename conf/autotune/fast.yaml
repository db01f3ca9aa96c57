# @package _global_
# The sizes of grid, with few trials: it predicts memory, and stops on a plateau.
defaults:
  - override /hydra/sweeper: autotune

hydra:
  mode: MULTIRUN

autotune:
  search: fast
