"""Checkpoints on torch.distributed.checkpoint, in one format for every stage and rank count."""
