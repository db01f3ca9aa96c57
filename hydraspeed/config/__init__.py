"""Typed settings, the batch arithmetic and the DeepSpeed JSON reader. Imports no torch."""
