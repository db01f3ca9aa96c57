"""What the engine asks of a reducer. Each method does nothing unless a reducer has work to do there."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.world import Flags
from hydraspeed.engine.model.half_weights import take_edits
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parameters import Entry

T = TypeVar("T")

UNEVEN_ZERO_GRAD = (
    "Only some ranks called zero_grad() after their gradients had been averaged, so the step has no right "
    "result. Call it on all ranks at the same point."
)


class Reducer:
    """Owns some parameters, and turns their local gradients into the mean over the ranks."""

    # Whether each backward pass exchanges its own gradient, so that a rank never holds all of it for long.
    reduces_every_pass = False
    # Whether a rank can leave out passes that the others make, and still end the step with them.
    survives_a_failed_pass = True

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

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def meet(self, where: str) -> None:
        """Inside a pass, before a collective of the caller's own."""

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        """Run a backward pass, in which gradients may leave already."""
        loss.backward(retain_graph=retain_graph)

    def finish_sending(self) -> Flags:
        """Send what is left. The flags travel in the one message by which the ranks agree on the step."""
        return {}

    def assign_grads(self, agreed: Flags) -> None:
        """Set each entry's `used`, and the `.grad` of its parameter or shards. A flag is the ranks' maximum."""

    def gather_grads(self) -> None:
        """After `assign_grads`: begin anew, with the whole mean in each `.grad` as if it had accumulated there."""

    def take_edits(self) -> None:
        """With half weights: bring to the masters what the script has done to the weights."""
        take_edits(*self._whole_masters())

    def begin_update(self) -> None:
        """Before the optimizer's step."""
        self.take_edits()

    def refresh_weights(self) -> dict[Entry, Wait]:
        """After it, bring the new values to where the next pass reads them. Returns those still on their way."""
        masters, weights = self._whole_masters()
        if weights:
            torch._foreach_copy_(weights, masters)
        return {}

    def _whole_masters(self) -> tuple[list[Tensor], list[Tensor]]:
        half = [
            entry
            for entry in self.entries
            if entry.shards is None
            and entry.has_half_weight
            and entry.parameter.shape == entry.masters[0].tensor.shape
        ]
        return [entry.masters[0].tensor.data for entry in half], [entry.parameter.data for entry in half]

    def zero_grad(self) -> None:
        """Drop what has accumulated, in mid-step."""
        self.clear_grads()

    def reset(self) -> None:
        """Begin a new step. Every rank does so at the same point."""
        self.clear_grads()

    def reshard(self) -> None:
        """Free the whole weights that a forward pass has left behind."""

    def in_passes(self) -> dict[Tensor, Entry]:
        """The tensors that passes use, where those are not the parameters themselves."""
        return {}

    def whole_copy(self, entry: Entry) -> Tensor:
        """Of one of its parameters, unrounded. Every rank calls this."""
        return (entry.masters[0].tensor if entry.has_half_weight else entry.parameter).detach().clone()

    def clear_grads(self) -> None:
        for entry in self.entries:
            entry.parameter.grad = None
            for shard in entry.shards or ():
                shard.grad = None
