"""Most of a deep model's blocks repeat the one before. Those only take its memory, without running its operations.

The first and the last few of a row run in full. A step's peak lies in one of those, since from one end to the other
memory only rises or only falls.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from hydraspeed.plan.fakes import fake
from hydraspeed.plan.live_bytes import LiveBytes
from hydraspeed.plan.shapes import key_of
from hydraspeed.private.torch import backward_pass

_AT_EACH_END = 2
# Between smaller blocks, no bucket may leave during those that run, and its working space would miss their peak.
_FEWEST_VALUES = 1 << 23


def skip_repeats(blocks: Sequence[nn.Module], live: LiveBytes) -> None:
    for _, alike in groupby(blocks, _form_of):
        row = list(alike)
        if len(row) > 2 * _AT_EACH_END and sum(map(Tensor.numel, row[0].parameters())) >= _FEWEST_VALUES:
            example = _Example(row[_AT_EACH_END - 1], live)
            for block in row[_AT_EACH_END:-_AT_EACH_END]:
                block.forward = partial(example.repeat, block, block.forward)


def _form_of(block: nn.Module) -> object:
    weights = [(each.shape, each.dtype, each.requires_grad) for each in block.parameters()]
    # A block that is recomputed has another kind of method.
    return repr(block), weights, type(block.forward)


class _Example:
    def __init__(self, block: nn.Module, live: LiveBytes) -> None:
        self._forward, block.forward, self._live = block.forward, self._run, live
        # Of its last call, if that can be repeated; and the memory that the call has left behind.
        self._arguments: object = None
        self._left: list[weakref.ref[UntypedStorage]] = []

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        before = self._live.storages()
        output = self._forward(*args, **kwargs)
        self._left = [
            storage for key, storage in self._live.storages().items() if before.get(key) is not storage
        ]
        hands_on = isinstance(output, Tensor) and key_of([output]) == key_of(args[:1])
        self._arguments = (key_of(args), key_of(kwargs.items())) if hands_on else None
        return output

    def repeat(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._arguments != (key_of(args), key_of(kwargs.items())):
            return forward(*args, **kwargs)
        twins = []
        for storage in (each for reference in self._left if (each := reference()) is not None):
            twins.append(twin := fake([storage.nbytes()], torch.uint8))
            self._live.add(twin.untyped_storage())
            weakref.finalize(storage, self._free_with, weakref.ref(twin.untyped_storage()))
        return _Repeat.apply(twins, args[0], *(each for each in block.parameters() if each.requires_grad))

    def _free_with(self, twin: weakref.ref[UntypedStorage]) -> None:
        """What is not kept for the backward pass, such as autocast's cache, goes when the example's does."""
        if backward_pass() is None and (storage := twin()) is not None:
            self._live.leave_out(storage)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.forms = [(each.shape, each.dtype) for each in weights]
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradients[0], *(torch.empty(shape, dtype=dtype) for shape, dtype in ctx.forms)
