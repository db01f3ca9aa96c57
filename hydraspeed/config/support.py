"""Which settings go together. The config check, the docs' table and the test matrix all read this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from hydraspeed.errors import ConfigError

AXES: dict[str, tuple[Any, ...]] = {
    "zero.stage": (0, 1, 2, 3),
    "zero.offload": (None, "cpu"),
    "zero.overlap": (False, True),
    "precision": ("fp32", "bf16", "fp16"),
    "half_weights": (False, True),
    "comm.dtype": ("fp32", "fp16", "bf16", "int8"),
    "comm.algorithm": ("scaled", "allreduce"),
    "backward.retain_graph": (False, True),
}


@dataclass(frozen=True)
class Refusal:
    when: dict[str, Any]
    reason: str

    def applies(self, combination: Mapping[str, Any]) -> bool:
        return self.when.items() <= combination.items()

    @property
    def settings(self) -> str:
        return " ".join(f"{key}={str(value).lower()}" for key, value in self.when.items())


# Every combination that is not listed here works.
REFUSALS = (
    Refusal(
        {"zero.stage": 0, "zero.offload": "cpu"}, "Only shards can be offloaded. Use zero.stage 1, 2 or 3."
    ),
    Refusal({"comm.dtype": "int8", "comm.algorithm": "allreduce"}, "A backend cannot sum quantised blocks."),
    Refusal(
        {"precision": "fp32", "half_weights": True},
        "Weights take the type that passes compute in. Choose bf16 or fp16.",
    ),
)


class UnsupportedError(ConfigError):
    pass


def require_supported(combination: Mapping[str, Any]) -> None:
    for refusal in REFUSALS:
        if refusal.applies(combination):
            raise UnsupportedError(f"{refusal.settings}: {refusal.reason}")


def combinations() -> Iterator[dict[str, Any]]:
    return (dict(zip(AXES, values, strict=True)) for values in product(*AXES.values()))
