# Warm-up, then half a cosine.
shape: cosine  # how the learning rate falls after the warm-up
warmup_steps: ${hydraspeed.default:20}  # steps over which it rises to optim.lr; unless given, at most a fifth of the run
final_ratio: 0.1  # where it ends, as a fraction of optim.lr
decay_steps: null  # wsd only: the last steps, over which it falls in a line; null: a fifth of the run
