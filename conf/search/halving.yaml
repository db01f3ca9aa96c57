# @package _global_
# Successive halving: all swept settings train a little, and only the best go on.
defaults:
  - override /hydra/sweeper: halving

hydra:
  mode: MULTIRUN

search:
  method: halving
