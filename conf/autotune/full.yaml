# @package _global_
# The size, recomputation and the ZeRO stage together. The last three are tried only where they change something.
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
    - zero.delta_gather=false,true
    - backward.recompute_fraction=1.0,0.25,0.5,0.75
