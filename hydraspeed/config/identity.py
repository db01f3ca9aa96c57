"""Which keys decide what a run computes, and which only how."""

from collections.abc import Mapping
from typing import Any

# These, and the keys under them, may change on resuming. So a new key that nobody has thought about may not.
HOW_KEYS = (
    *(
        "batch.mbs",
        "batch.gas",
        "batch.balance",
        "backward.retain_graph",
        "backward.recompute",
        "backward.recompute_fraction",
        "comm",
        "zero",
    ),
    *("precision", "half_weights", "compile", "autotune", "launch", "data.workers", "wandb", "output_dir"),
    *("trainer", "checkpoint", "search"),
)


def decides_only_how(key: str) -> bool:
    return any(f"{key}.".startswith(f"{how}.") for how in HOW_KEYS)


def what_is_computed(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings, less their keys for how."""
    return {
        key: what_is_computed(value, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not decides_only_how(f"{prefix}{key}")
    }
