"""Reads a run's files, and writes the page and the W&B workspace. Imports no torch."""
