"""Runs a task's code with torch's random numbers held constant, so that two batches can be compared exactly."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hydraspeed.private.torch import OpOverload, TorchDispatchMode, schema_of

Arguments = dict[str, Any]
# Below most chances and above most, so that what happens only now and then does happen with one of them.
LOW, HIGH = 0.12, 0.88
# A loop that draws until it likes the number would never end.
_MOST_DRAWS = 5000
_MEAN = 1  # Of torch's values for `reduction`.


def _between(low: Any, high: Any, share: float) -> Any:
    return low + (high - low) * share


# What replaces the numbers that an operator has drawn, from its result and its arguments.
_CONSTANTS: dict[str, Callable[[Tensor, Arguments], Any]] = {
    "bernoulli": lambda drawn, given: given["p" if "p" in given else "self"] > 0,
    "rand": lambda drawn, given: given["uniform"],
    "uniform": lambda drawn, given: _between(given.get("from", 0), given.get("to", 1), given["uniform"]),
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


class Mean(NamedTuple):
    """Of a number that came of a mean or a division, and since then was at most scaled."""

    divisor: float
    # The last thing that was done to it: "mean", "div", or "scaled".
    how: str


class FixedRandomness(TorchDispatchMode):
    """Dropout drops nothing, noise is a constant, and a permutation is a reversal.

    It also notes how the results came about: the coarsest type on their way, and which of them are means.
    """

    supports_higher_order_operators = True

    def __init__(self, uniform: float = LOW) -> None:
        super().__init__()
        self._uniform, self.eps, self._draws = uniform, 0.0, 0
        # Whether one number was drawn, as for the choice to mix a batch.
        self.has_tossed = False
        # What was done that makes sense only with several samples.
        self.in_vain: str | None = None
        # By address. Holding the tensor keeps that its own.
        self._means: dict[int, tuple[Tensor, Mean]] = {}

    @contextmanager
    def with_numpy(self) -> Iterator[None]:
        """Its permutations too, of which half would leave two samples where they are."""

        def reversal(values: Any) -> Any:
            values = np.arange(values) if np.ndim(values) == 0 else values
            self._count_a_draw(len(values) == 1)
            return np.flip(values, 0).copy()

        with self, replaced(np.random, "permutation", reversal):
            yield

    def _count_a_draw(self, permutes_one: bool) -> None:
        if permutes_one:
            self.in_vain = "permutes a batch, as mixup does"
        self._draws += 1
        if self._draws > _MOST_DRAWS:
            raise RuntimeError("The task keeps drawing random numbers that are held constant.")

    def mean_in(self, result: Any) -> Mean | None:
        found = self._means.get(result.data_ptr()) if type(result) is Tensor and not result.dim() else None
        return found and found[1]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(function, OpOverload) or function.namespace != "aten":
            return function(*args, **kwargs or {})
        name = function.overloadpacket.__name__.strip("_").removesuffix("_like")
        # cuDNN insists on a rate above 0 for the state, which a recurrent layer in eval mode then leaves unused.
        if torch.Tag.nondeterministic_seeded in function.tags and name != "cudnn_init_dropout_state":
            return self._without_chance(function, name, args, kwargs or {})
        result = function(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        if type(first) is Tensor and first.is_floating_point() and first.layout == torch.strided:
            self.eps = max(self.eps, torch.finfo(first.dtype).eps)
            if name == "log_softmax" and first.shape == (1, 1):
                self.in_vain = "takes a softmax over the batch, as in-batch negatives do"
            if first.dim() == 0 and not function.is_view:
                mean = self._mean_of(name, _named(function, args, kwargs or {}))
                self._means.pop(first.data_ptr(), None)
                if mean and 0 < mean.divisor < math.inf:
                    self._means[first.data_ptr()] = (first, mean)
        return result

    def _mean_of(self, name: str, given: Arguments) -> Mean | None:
        earlier, other = self.mean_in(given.get("self")), given.get("other")
        if earlier and name == "to_copy":
            return earlier
        if earlier and name in ("mul", "div") and isinstance(other, int | float) and other:
            return Mean(earlier.divisor * abs(other) ** (1 if name == "div" else -1), "scaled")
        if name == "div":
            # A float is a temperature or a weight.
            return None if isinstance(other, float) else Mean(float(given["other"]), "div")
        if name == "mean" or given.get("reduction") == _MEAN:
            averaged = given["target" if "target" in given else "self"]
            return Mean(averaged.numel(), "mean") if averaged.dim() else None
        return None

    def _without_chance(self, function: Any, name: str, args: Any, kwargs: Arguments) -> Any:
        self._count_a_draw(name == "randperm" and args[0] == 1)
        if name not in _CONSTANTS:
            names = [each.name for each in schema_of(function).arguments]
            args = [_WITHOUT_DROPOUT.get(key, value) for key, value in zip(names, args, strict=False)]
            return function(*args, **{key: _WITHOUT_DROPOUT.get(key, value) for key, value in kwargs.items()})
        drawn = function(*args, **kwargs)
        self.has_tossed |= name in ("rand", "uniform") and drawn.numel() == 1
        constant = _CONSTANTS[name](drawn, _named(function, args, kwargs) | {"uniform": self._uniform})
        return drawn.copy_(constant) if isinstance(constant, Tensor) else drawn.fill_(constant)


def _named(function: Any, args: Any, kwargs: Arguments) -> Arguments:
    declared = schema_of(function).arguments
    defaults = {each.name: each.default_value for each in declared if each.default_value is not None}
    return defaults | {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
