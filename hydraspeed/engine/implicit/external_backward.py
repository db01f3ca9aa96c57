"""Backward passes that reach an engine's parameters without having been started by it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd import Variable

from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.optim.loss_scale import LossScale


class ForeignPasses:
    """A bare `loss.backward()`, or another engine's pass, must count as one of this engine's own does."""

    # Of the engine whose backward pass is under way.
    _running: ClassVar["ForeignPasses | None"] = None

    def __init__(self, loss_scale: LossScale) -> None:
        self.loss_scale = loss_scale
        self._hooks = Hooks()
        self._graph_task = -1
        # What the engine's caller divides its own losses by.
        self.divisor = 1
        # Called before a foreign pass adds to a gradient, and when that pass has ended.
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []

    def watch(self, parameter: Tensor) -> None:
        if parameter.is_floating_point() and not parameter.is_inference():
            self._hooks.before_accumulation(parameter, self._rescale)

    def follow_conversions(self) -> list[Tensor]:
        return self._hooks.follow_conversions()

    def close(self) -> None:
        self._hooks.remove()

    @contextmanager
    def own_pass(self) -> Iterator[None]:
        outer, ForeignPasses._running = ForeignPasses._running, self
        try:
            yield
        finally:
            ForeignPasses._running = outer

    def _rescale(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        running = ForeignPasses._running
        if running is self or gradients[0] is None:
            return None
        for listener in self.before:
            listener()
        if (graph_task := torch._C._current_graph_task_id()) != self._graph_task:
            self._graph_task = graph_task
            for listener in self.after:
                Variable._execution_engine.queue_callback(listener)
        factor = self.loss_scale.value / (self.divisor if running is None else running.loss_scale.value)
        return None if factor == 1 else (gradients[0] * factor,)
