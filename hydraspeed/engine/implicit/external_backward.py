"""Backward passes that reach an engine's parameters without having been started by it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from torch import Tensor

from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.optim.scaling import LossScale
from hydraspeed.private.torch import after_this_backward_pass, backward_pass


class ExternalBackwardHooks:
    """A bare `loss.backward()`, or another engine's pass, must count as one of this engine's own does."""

    # Of the engine whose backward pass is under way.
    _running: ClassVar["ExternalBackwardHooks | None"] = None

    def __init__(self, loss_scale: LossScale) -> None:
        self.loss_scale = loss_scale
        self.hooks = Hooks()
        self._graph_task: int | None = None
        # What the engine's caller divides its own losses by.
        self.divisor = 1
        # Called before such a pass adds to a gradient, and when that pass has ended.
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []

    def watch(self, parameter: Tensor) -> None:
        if parameter not in self.hooks and parameter.is_floating_point() and not parameter.is_inference():
            self.hooks.before_accumulation(parameter, self._rescale)

    @contextmanager
    def own_pass(self) -> Iterator[None]:
        outer, ExternalBackwardHooks._running = ExternalBackwardHooks._running, self
        try:
            yield
        finally:
            ExternalBackwardHooks._running = outer

    def _rescale(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        running = ExternalBackwardHooks._running
        if running is self or gradients[0] is None:
            return None
        for listener in self.before:
            listener()
        if (graph_task := backward_pass()) != self._graph_task:
            self._graph_task = graph_task
            for listener in self.after:
                after_this_backward_pass(listener)
        factor = self.loss_scale.value / (self.divisor if running is None else running.loss_scale.value)
        return None if factor == 1 else (gradients[0] * factor,)
