"""Stage 3: PyTorch's FSDP2, with our collectives and with guards for what it cannot do."""
