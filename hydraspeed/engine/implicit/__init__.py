"""Lets a script or a task use weights and gradients as in plain PyTorch, by making the core's calls for it."""
