"""What the engine asks of a way to spread a step over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parallel.buckets import Buckets
from hydraspeed.engine.parameters import Entry


class Strategy:
    """Owns some parameters, and turns their gradients into the mean over the ranks.

    As it stands here, it is that of a single rank, whose gradient is the mean already.
    """

    # Whether gradients can leave during a backward pass, and whether they do so in each.
    overlaps = reduces_every_pass = False

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = list(entries)
        self.parameters = [entry.parameter for entry in entries]
        self.hooks = Hooks()

    @property
    def has_sent(self) -> bool:
        """Whether `.grad` has ceased to be just what this rank has accumulated."""
        return False

    @property
    def grads_are_the_mean(self) -> bool:
        """Whether `.grad` is, as far as this rank knows, the mean of all that has accumulated."""
        return False

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def finish_sending(self) -> Any:
        """Send what is left. Returns flags, for the one message by which the ranks agree on the step."""

    def assign_grads(self, agreed: Any) -> None:
        """Set each entry's `used`, and the `.grad` of its parameter or shards. Each flag is the ranks' maximum."""
        for entry in self.entries:
            gradient = entry.parameter.grad
            entry.used = gradient is not None
            if gradient is not None and gradient.is_sparse:
                entry.parameter.grad = gradient.coalesce()

    def gather_grads(self) -> None:
        """After `assign_grads`: begin anew, with the whole mean in each `.grad` as if it had accumulated there."""

    def restore_grads(self) -> None:
        """After `assign_grads`: go on with the step, with the mean where it lies."""

    def refresh_weights(self) -> dict[Entry, Wait]:
        """Bring the masters' values to where the next pass reads them. Returns the weights still on their way."""
        if rounded := [entry for entry in self.entries if entry.has_whole_master]:
            masters = [entry.masters[0].tensor.data for entry in rounded]
            torch._foreach_copy_([entry.parameter.data for entry in rounded], masters)
        return {}

    def zero_grad(self) -> None:
        """Drop what has accumulated, in mid-step."""
        self._clear_grads()

    def reset(self) -> None:
        """Begin a new step. Every rank does so at the same point."""
        self._clear_grads()

    def _clear_grads(self) -> None:
        for entry in self.entries:
            entry.parameter.grad = None
            for shard in entry.shards or ():
                shard.grad = None


class Bucketed(Strategy):
    """What stages 0 to 2 have in common."""

    overlaps = True
    _buckets: Buckets

    @property
    def has_sent(self) -> bool:
        return self._buckets.has_sent

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        with self._buckets.backward_pass(last):
            loss.backward(retain_graph=retain_graph)

    def restore_grads(self) -> None:
        self._buckets.restore_grads()

    def zero_grad(self) -> None:
        self._buckets.drop()
        super().zero_grad()

    def reset(self) -> None:
        super().reset()
        self._buckets.reset()
