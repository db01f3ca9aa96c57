"""The task protocol and the built-in tasks."""
