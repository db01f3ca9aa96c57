"""What an engine attaches to the user's objects, kept together so that all of it can be taken off."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hydraspeed.private.torch import without_subclasses

F = TypeVar("F", bound=Callable[..., Any])
_Register = Callable[[Any], Any]


class Hooks:
    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._restorations: list[Callable[[], object]] = []
        self._registrations: dict[Tensor, list[_Register]] = defaultdict(list)
        # Autograd drops a parameter's accumulator, and its hooks, unless someone holds it.
        self._accumulators: dict[Tensor, Any] = {}
        self._storages: dict[Tensor, Callable[[], object]] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._registrations

    def before_accumulation(self, parameter: Tensor, hook: Callable[..., Any]) -> None:
        """Unlike `Tensor.register_hook`, this does not fire for `torch.autograd.grad`."""
        self._register(parameter, lambda accumulator: accumulator.register_prehook(hook))

    def after_accumulation(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
        """On the accumulator, so that it runs after the user's own hooks, whenever those were registered."""
        self._register(parameter, lambda accumulator: accumulator.register_hook(lambda *_: hook(parameter)))

    def follow_conversions(self) -> list[Tensor]:
        """After `model.cpu()` and `model.cuda()`, say, a parameter has a new accumulator. Returns those that do."""
        converted = []
        with without_subclasses():  # Asking for its memory would wait for a weight's update.
            moved = [
                each for each, storage in self._storages.items() if storage() is not each.untyped_storage()
            ]
        for parameter in moved:
            if self._find_accumulator(parameter):
                self._handles += [
                    register(self._accumulators[parameter]) for register in self._registrations[parameter]
                ]
                converted.append(parameter)
        return converted

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Shadow a method, or another attribute, on one object."""
        own = vars(owner)
        self._restorations.append(
            partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name, None)
        )
        own[name] = value

    def keep(self, handle: Any) -> None:
        self._handles.append(handle)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        while self._restorations:
            self._restorations.pop()()
        for held in (self._handles, self._registrations, self._accumulators, self._storages):
            held.clear()

    def _register(self, parameter: Tensor, register: _Register) -> None:
        self._find_accumulator(parameter)
        self._registrations[parameter].append(register)
        self._handles.append(register(self._accumulators[parameter]))

    def _find_accumulator(self, parameter: Tensor) -> bool:
        """Whether it is a new one."""
        before = self._accumulators.get(parameter)
        with _unfrozen(parameter):
            self._accumulators[parameter] = get_gradient_edge(parameter).node
        self._storages[parameter] = weakref.ref(parameter.untyped_storage())
        return self._accumulators[parameter] is not before


class ModelBoundHook:
    """A hook that does nothing in a copy of the model."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self._hook is not None:
            self._hook(*arguments)

    def __reduce__(self) -> Any:
        return ModelBoundHook, ()


def eager(function: F) -> F:
    """Keeps torch.compile out of our own code, when a script compiles the whole engine."""
    return cast(F, torch.compiler.disable(function))


def eager_around_the_model(function: F) -> F:
    """What the function calls is still compiled."""
    return cast(F, torch.compiler.disable(function, recursive=False))


@contextmanager
def _unfrozen(parameter: Tensor) -> Iterator[None]:
    """A frozen parameter takes no hooks, but keeps those it has for when it is trained."""
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(requires_grad)
