"""Runs a task's code with torch's random numbers held constant, so that two batches can be compared exactly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Arguments = dict[str, Any]
# Below most chances, so that what happens only now and then does happen.
_UNIFORM = 0.12
# A loop that draws until it likes the number would never end.
_MOST_DRAWS = 5000
_MEAN = 1  # Of torch's values for `reduction`.


def _between(low: Any, high: Any, share: float) -> Any:
    return low + (high - low) * share


# What replaces the numbers that an operator has drawn, from its result and its arguments.
_CONSTANTS: dict[str, Callable[[Tensor, Arguments], Any]] = {
    "bernoulli": lambda drawn, given: given["p" if "p" in given else "self"] > 0,
    "rand": lambda drawn, given: _UNIFORM,
    "uniform": lambda drawn, given: _between(given.get("from", 0), given.get("to", 1), _UNIFORM),
    "randn": lambda drawn, given: 0.5,
    "normal": lambda drawn, given: given.get("mean", 0) + 0.5 * given.get("std", 1),
    "randint": lambda drawn, given: (given.get("low", 0) + given["high"] - 1) // 2,
    "random": lambda drawn, given: given.get("from", 0),
    "randperm": lambda drawn, given: torch.arange(len(drawn) - 1, -1, -1),
    "multinomial": lambda drawn, given: (
        given["self"].argmax(-1, keepdim=True)
        if given.get("replacement")
        else given["self"].argsort(dim=-1, descending=True, stable=True)[..., : drawn.shape[-1]]
    ),
    "sample_dirichlet": lambda drawn, given: given["self"] / given["self"].sum(-1, keepdim=True),
    **dict.fromkeys(["standard_gamma", "poisson"], lambda drawn, given: given["self"]),
    **dict.fromkeys(["exponential", "log_normal", "cauchy", "geometric"], lambda drawn, given: 1),
}
# The arguments that turn a fused operator's randomness off.
_WITHOUT_DROPOUT = {"dropout_p": 0.0, "dropout": 0.0, "train": False, "training": False}


class Steady(TorchDispatchMode):
    """Dropout drops nothing, noise is a constant, and a permutation is a reversal.

    It also notes how the results came about: the coarsest type on their way, and which of them are means.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.eps, self._draws = 0.0, 0
        # By address. Holding the tensor keeps that its own.
        self._means: dict[int, tuple[Tensor, Any]] = {}

    @contextmanager
    def with_numpy(self) -> Iterator[None]:
        """Its permutations too, of which half would leave two samples where they are."""

        def reversal(values: Any) -> Any:
            self._count_a_draw()
            return np.flip(np.arange(values) if np.ndim(values) == 0 else values, 0).copy()

        with self, replaced(np.random, "permutation", reversal):
            yield

    def _count_a_draw(self) -> None:
        self._draws += 1
        if self._draws > _MOST_DRAWS:
            raise RuntimeError("The task keeps drawing random numbers that are held constant.")

    def divisor(self, result: Tensor) -> float | None:
        """If the last thing done to it was to take a mean or to divide: by how much."""
        found = self._means.get(result.data_ptr()) if type(result) is Tensor else None
        return found and float(found[1])

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(function, torch._ops.OpOverload) or function.namespace != "aten":
            return function(*args, **kwargs or {})
        name = function.overloadpacket.__name__.strip("_").removesuffix("_like")
        if torch.Tag.nondeterministic_seeded in function.tags:
            self._count_a_draw()
            return _without_chance(function, name, args, kwargs or {})
        result = function(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        if type(first) is Tensor and first.is_floating_point() and first.layout == torch.strided:
            self.eps = max(self.eps, torch.finfo(first.dtype).eps)
            if first.dim() == 0 and not function.is_view:
                self._means.pop(first.data_ptr(), None)
                if (divisor := _divisor(name, _named(function, args, kwargs or {}))) is not None:
                    self._means[first.data_ptr()] = (first, divisor)
        return result


def _named(function: Any, args: Any, kwargs: Arguments) -> Arguments:
    declared = function._schema.arguments
    defaults = {each.name: each.default_value for each in declared if each.default_value is not None}
    return defaults | {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs


def _without_chance(function: Any, name: str, args: Any, kwargs: Arguments) -> Any:
    if name not in _CONSTANTS:
        names = [each.name for each in function._schema.arguments]
        args = [_WITHOUT_DROPOUT.get(key, value) for key, value in zip(names, args, strict=False)]
        return function(*args, **{key: _WITHOUT_DROPOUT.get(key, value) for key, value in kwargs.items()})
    drawn = function(*args, **kwargs)
    constant = _CONSTANTS[name](drawn, _named(function, args, kwargs))
    return drawn.copy_(constant) if isinstance(constant, Tensor) else drawn.fill_(constant)


def _divisor(name: str, given: Arguments) -> Any:
    if name == "div":
        # A float is a temperature or a weight.
        return None if isinstance(given["other"], float) else given["other"]
    if name == "mean" or given.get("reduction") == _MEAN:
        averaged = given["target" if "target" in given else "self"]
        return averaged.numel() if averaged.dim() else None
    return None


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
