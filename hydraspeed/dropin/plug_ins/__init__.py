"""Amends the DeepSpeed plug-ins of Accelerate, transformers and TRL, so that a script computes what it would alone.

Their private names are used here, and nowhere else. `versions.py` bounds the releases that are touched.
"""
