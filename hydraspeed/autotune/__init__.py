"""Finds the fastest way to execute a step."""

from hydraspeed.autotune.candidates import capped_micro_batch_sizes

__all__ = ["capped_micro_batch_sizes"]
