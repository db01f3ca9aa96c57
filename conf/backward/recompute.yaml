# Less memory for more time: the activations of repeated blocks are computed twice.
recompute: true
