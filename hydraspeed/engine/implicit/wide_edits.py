"""Edits that are too small for a half weight reach its master, or are refused where there is none.

In bf16, `weight.mul_(0.999)` changes no bit, so comparing values cannot find it. Between passes a half weight
therefore has a class that sees each operation.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hydraspeed.engine.implicit.watched import WatchedParameter, owners, plain, targets_of
from hydraspeed.engine.model.half_weights import HALF_TYPES, take_edits
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.errors import TrainingError

# Only so many training passes are watched, unless they turn out to edit. The checks at the start take some.
_FIRST_PASSES = 16
# One such edit, as when an adapter is merged, costs no more than the weight's own rounding. A series adds up.
_MOST_LOST_EDITS = 7


class WideEdits:
    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._weights: dict[Tensor, Entry] = {}
        self._is_on = self._passes_edit = False
        # Whether one rank edits for all, so that the others' masters are out of its reach.
        self._is_alone = False
        self._edits = self._passes = 0

    def watch(self, weights: Mapping[Tensor, Entry]) -> None:
        self._weights = {each: entry for each, entry in weights.items() if each.dtype in HALF_TYPES}
        owners.update(dict.fromkeys(map(id, self._weights), self))
        self._switch(True)

    def stop(self) -> None:
        self._switch(False)
        for weight in self._weights:
            owners.pop(id(weight), None)
        self._weights = {}

    def class_of(self, parameter: Tensor) -> type[nn.Parameter]:
        return WatchedParameter if self._is_on and parameter in self._weights else nn.Parameter

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._is_on
        self._switch(False)
        try:
            yield
        finally:
            self._switch(was_on)

    def in_pass(self) -> AbstractContextManager[None]:
        return self._in_pass() if self._weights and not torch.compiler.is_compiling() else nullcontext()

    @contextmanager
    def _in_pass(self) -> Iterator[None]:
        """Few models edit their weights as they run, and the others should not pay for it."""
        self._passes += self._table.model.training
        if self._passes_edit or (self._passes <= _FIRST_PASSES and not self._is_compiled()):
            before = self._edits
            yield
            self._passes_edit |= self._edits > before
        else:
            with self.paused():
                yield

    @contextmanager
    def by_one_rank(self) -> Iterator[None]:
        outer, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = outer

    def are_ahead(self) -> bool:
        """Whether any of this rank's shards has an edit that its weight may not show."""
        return any(shard.shown is not None for shard in self._table.shards())  # type: ignore[union-attr]

    def widen(self, weight: Tensor) -> Tensor:
        """Unrounded where this rank has the master."""
        entry, half = self._weights[weight], weight.detach()
        wide = torch.empty_strided(half.shape, half.stride(), dtype=torch.float32, device=half.device)
        if not self._reaches_masters(entry):
            return wide.copy_(half)
        if entry.shards is None:
            take_edits([entry.masters[0].tensor.data], [half])
            return wide.copy_(entry.masters[0].tensor.data)
        take_shard_edits(entry)
        flat = half.flatten().float()
        for shard in entry.shards:
            flat[shard.start : shard.start + len(shard.weight)] = shard.weight
        return wide.copy_(flat.view(half.shape))

    def commit(self, weight: Tensor, before: Tensor, wide: Tensor, is_incremental: bool) -> None:
        entry, half = self._weights[weight], weight.data
        self._edits += 1
        if not self._reaches_masters(entry):
            if is_incremental:
                _count_if_lost(entry, before, wide, half)
            return
        # Where they part by more than rounding, the edit has gone by something that was not repeated.
        slack = 4 * torch.finfo(half.dtype).eps * (before.abs() + wide.abs()) + torch.finfo(half.dtype).tiny
        wide = torch.where((wide - half).abs() <= slack, wide, half)
        if entry.shards is None:
            half.copy_(entry.masters[0].tensor.data.copy_(wide))
        # Other ranks cannot know how a shard rounds, so the weight follows it only with the next update.
        for shard in entry.shards or ():
            own = slice(shard.start, shard.start + len(shard.weight))
            shard.weight.copy_(wide.reshape(-1)[own])
            shard.shown = half.reshape(-1)[own].clone()

    def _reaches_masters(self, entry: Entry) -> bool:
        if self._is_alone or not entry.has_half_weight:
            return False
        return entry.shards is not None or entry.parameter.shape == entry.masters[0].tensor.shape

    def _switch(self, on: bool) -> None:
        if on or self._is_on:
            self._is_on = on
            for weight in self._weights:
                if type(weight) in (nn.Parameter, WatchedParameter):
                    weight.__class__ = WatchedParameter if on else nn.Parameter

    def _is_compiled(self) -> bool:
        """It would be compiled once for each class."""
        return any(
            vars(each).get("_compiled_call_impl")
            or "_orig_mod" in each._modules
            or hasattr(vars(each).get("forward"), "_torchdynamo_orig_callable")
            for each in self._table.model.modules()
        )


@torch.no_grad()
def take_shard_edits(entry: Entry) -> None:
    """As `take_edits`, for shards that may be ahead of their weight."""
    for shard in entry.shards or ():
        half = plain(entry.parameter).reshape(-1)[shard.start : shard.start + len(shard.weight)]
        if shard.shown is not None:
            half = torch.where(half == shard.shown, shard.weight.to(half), half)
        take_edits([shard.weight], [half])


def edit_copies(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any], copies: Mapping[Tensor, Entry]
) -> Any:
    """Arithmetic in place, on plain tensors. `copies` are those of half weights that have no master."""
    with torch.no_grad():
        twins = tree_map_only(
            Tensor,
            lambda each: each.to(torch.float32, copy=True) if each.is_floating_point() else each,
            (args, kwargs),
        )
        before = [each.clone() for each in targets_of(*twins)]
        func(*twins[0], **twins[1])
    result = func(*args, **kwargs)
    for half, old, wide in zip(targets_of(args, kwargs), before, targets_of(*twins), strict=True):
        for copy, entry in copies.items():
            if half.untyped_storage() is copy.untyped_storage():
                _count_if_lost(entry, old, wide, half)
    return result


def _count_if_lost(entry: Entry, before: Tensor, wide: Tensor, half: Tensor) -> None:
    entry.lost_edits += bool((wide - half).norm() > (wide - before).norm() / 2)
    if entry.lost_edits > _MOST_LOST_EDITS:
        raise TrainingError(
            f"{entry.name} is edited again and again by less than its half type can hold, so the edits are lost. "
            "They reach an fp32 master only if the weight was not frozen at the start, and if all ranks make them, "
            "at ZeRO stage 3 between passes. See to that, or turn half_weights off."
        )
