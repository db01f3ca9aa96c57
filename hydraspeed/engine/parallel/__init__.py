"""The ways to spread a step over ranks. Each strategy averages the gradients of its own parameters."""
