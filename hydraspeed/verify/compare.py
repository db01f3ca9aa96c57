"""Whether two gradients, or two updates, differ by more than the configured rounding explains."""

import math
from typing import NamedTuple

from torch import Tensor

from hydraspeed.config.schema import Settings
from hydraspeed.verify.reference import Tensors

# Relative errors, a few times each type's rounding. fp32's allows for long sums in another order.
_ROUNDING = {"fp32": 3e-4, "fp16": 4e-3, "bf16": 2e-2, "int8": 4e-2}
_UPDATE, _WEIGHT = 1e-2, 1e-6


class Difference(NamedTuple):
    name: str
    # Both relative to the size of what was expected.
    error: float
    allowed: float

    @property
    def is_mismatch(self) -> bool:
        return not self.error <= self.allowed


def tolerance_of(settings: Settings, ranks: int, uses_tf32: bool) -> float:
    # TF32 has fp16's digits.
    passes = _ROUNDING["fp16" if uses_tf32 and settings.precision == "fp32" else settings.precision]
    return passes + (_ROUNDING[settings.for_engine().wire_type] if ranks > 1 else 0)


def compare_gradients(
    found: Tensors, expected: Tensors, tolerance: float, rounded: Tensors | None = None
) -> Difference:
    """The first parameter that differs, or else the one that comes nearest to it.

    `rounded` is plain PyTorch's gradient in the configured precision, which shows what that does to this model.
    """
    values = sum(each.numel() for each in expected.values())
    typical = math.sqrt(sum(_norm(each) ** 2 for each in expected.values()) / max(1, values))
    differences = []
    for name in {**expected, **found}:
        own = found[name].to_dense() if name in found else expected[name] * 0
        wanted = expected.get(name, own * 0)
        # A gradient that is all but 0 still gets the rounding of the terms that cancel in it, and of its block.
        size = _norm(wanted) + 0.5 * typical * math.sqrt(wanted.numel()) + 1e-30
        noise = (
            4 * _norm((rounded[name] - wanted).nan_to_num(0, 0, 0)) if rounded and name in rounded else 0.0
        )
        differences.append(Difference(name, _norm(own - wanted) / size, tolerance + noise / size))
    return _first_or_worst(differences)


def compare_updates(found: Tensors, expected: Tensors, before: Tensors) -> Difference:
    differences = []
    for name, wanted in expected.items():
        size = _norm(wanted - before[name]) + 1e-30
        differences.append(
            Difference(name, _norm(found[name] - wanted) / size, _UPDATE + _WEIGHT * _norm(wanted) / size)
        )
    return _first_or_worst(differences)


def _first_or_worst(differences: list[Difference]) -> Difference:
    worst = max(
        differences, key=lambda each: each.error / each.allowed, default=Difference("nothing", 0.0, 1.0)
    )
    return next((each for each in differences if each.is_mismatch), worst)


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())
