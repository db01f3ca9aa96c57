# @package _global_
# The winner of a sweep: add --config-dir DIR experiment=best to its command.
batch:
  size: 6
  mbs: 3
