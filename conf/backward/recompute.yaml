# Gradient checkpointing: the activations of repeated blocks are computed twice.
recompute: true
