"""Autograd's saved tensors at stage 3, where a saved weight has no memory between the two passes.

FSDP gathers a block again when the gradient reaches a tensor that the block returned. A loss can get at the
weights by other ways: through a hook, an attribute, an object that FSDP cannot look into, or a second
derivative. So a saved weight also sees to its own gathering, at the moment that it is needed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.engine.model.hooks import eager
from hydraspeed.engine.parallel.fsdp.unit import Unit
from hydraspeed.private.torch import is_in_func_transform, saved_tensors_hooks

Unpack = Callable[[], Tensor]


class SavedWeights:
    def __init__(self, units: Sequence[Unit]) -> None:
        # By identity, which a storage keeps while it is freed and allocated again.
        self._units = {id(each.memory.untyped_storage()): unit for unit in units for each in unit.parameters}

    @eager
    def hooks(self) -> AbstractContextManager[None]:
        if not torch.is_grad_enabled() or is_in_func_transform():
            return nullcontext()
        # Hooks do not nest by themselves, and those of checkpointing or offloading must go on working.
        outer = saved_tensors_hooks()
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: self._pack(tensor, outer), lambda unpack: unpack()
        )

    def _pack(self, tensor: Tensor, outer: Any) -> Unpack:
        unit = self._unit_of(tensor)
        if outer is not None:
            packed = outer[0](tensor)
            return _after_gathering(unit, lambda: outer[1](packed))
        if unit is not None:
            return _after_gathering(unit, tensor.detach().detach)
        # Autocast's half copies would add up to the whole model on every rank, so they are made again too.
        weight = _cast_from(tensor if tensor._base is None else tensor._base)
        if weight is not None and (unit := self._unit_of(weight)) is not None:
            dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return _after_gathering(unit, lambda: weight.detach().to(dtype).as_strided(*view))
        return _kept(tensor)

    def _unit_of(self, tensor: Tensor) -> Unit | None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        return self._units.get(id(tensor.untyped_storage())) if is_plain else None


def _after_gathering(unit: Unit | None, unpack: Unpack) -> Unpack:
    if unit is None:
        return unpack

    def gather_and_unpack() -> Tensor:
        unit.gather()
        # Under create_graph, the new graph saves it in turn, where no hook of ours sees that.
        return unpack().clone() if torch.is_grad_enabled() else unpack()

    return gather_and_unpack


def _cast_from(tensor: Tensor) -> Tensor | None:
    node: Any = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not tensor.is_contiguous():
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def _kept(tensor: Tensor) -> Unpack:
    """Hooks switch off autograd's own check for changes in place, so this makes it."""
    kept, version = tensor.detach(), tensor._version

    def unpack() -> Tensor:
        if kept._version != version:
            raise RuntimeError(
                "A tensor that the backward pass needs has been modified by an inplace operation."
            )
        return kept

    return unpack
