"""The data pipeline: which samples a step has, which rank gets them, and loading them."""
