"""Runs a job on N ranks and reports how it ended."""
