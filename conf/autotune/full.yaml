# @package _global_
# The size, recomputation, the ZeRO stage and, on several nodes, hybrid sharding together.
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
    - zero.shard_size=null,node
