# The learning rate stays at optim.lr.
shape: constant  # how the learning rate falls after the warm-up
warmup_steps: 0  # steps over which it rises to optim.lr
final_ratio: 1.0  # where it ends, as a fraction of optim.lr
decay_steps: null  # wsd only: the last steps, over which it falls in a line; null: a fifth of the run
