"""Brings edits of a half weight to its master, and refuses those that are lost where there is none.

Most are found by comparing values. But in bf16, `weight.mul_(0.999)` changes no bit. So between passes a half weight
also has a class that sees each operation.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hydraspeed.accelerator import Accelerator
from hydraspeed.engine.implicit.watched import WatchedParameter, owners, plain, targets_of
from hydraspeed.engine.model.half_weights import HALF_TYPES
from hydraspeed.engine.model.hooks import Hooks, ModelBoundHook
from hydraspeed.engine.parameters import Entry, ParameterTable, Shard
from hydraspeed.errors import TrainingError
from hydraspeed.private.torch import is_compiled, tree_map_only

# Only so many training passes are watched, unless they turn out to edit. The checks at the start take some.
_FIRST_PASSES = 16
# One such edit, as when an adapter is merged, costs no more than the weight's own rounding. A series adds up.
_MOST_LOST_EDITS = 7
_LEAST_CHUNK, _MOST_CHUNKS = 1 << 18, 32
_lost_edits: WeakKeyDictionary[Entry, int] = WeakKeyDictionary()
# What a shard's half weight has there, while that lags behind an edit of both.
lagging: WeakKeyDictionary[Shard, Tensor] = WeakKeyDictionary()


class MasterEdits:
    def __init__(self, table: ParameterTable, accelerator: Accelerator) -> None:
        self._table, self._accelerator, self._hooks = table, accelerator, Hooks()
        self._weights: dict[Tensor, Entry] = {}
        self._is_on = self._passes_edit = False
        # Whether one rank edits for all, so that the others' masters are out of its reach.
        self._is_alone = False
        self._edits = self._passes = 0

    def watch(self, weights: Mapping[Tensor, Entry]) -> None:
        self._weights = {each: entry for each, entry in weights.items() if each.dtype in HALF_TYPES}
        owners.update(dict.fromkeys(map(id, self._weights), self))
        self._switch(True)
        load = ModelBoundHook(partial(_load_masters, self._table))
        for module in self._table.model.modules():
            if not isinstance(module, torch.jit.ScriptModule) and list(module.parameters(recurse=False)):
                self._hooks.keep(module.register_load_state_dict_pre_hook(load))

    def stop(self) -> None:
        self._hooks.remove()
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
        return any(shard in lagging for shard in self._table.shards())

    def widen(self, weight: Tensor) -> Tensor:
        """Unrounded where this rank has the master."""
        entry, half = self._weights[weight], weight.detach()
        wide = torch.empty_strided(half.shape, half.stride(), dtype=torch.float32, device=half.device)
        if not self._reaches_masters(entry):
            return wide.copy_(half)
        if entry.shards is None:
            sync_master_weights([entry.masters[0].tensor.data], [half], self._accelerator)
            return wide.copy_(entry.masters[0].tensor.data)
        sync_shards(entry, self._accelerator)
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
            lagging[shard] = half.reshape(-1)[own].clone()

    def _reaches_masters(self, entry: Entry) -> bool:
        return (
            not self._is_alone
            and entry.has_half_weight
            and (entry.shards is not None or entry.has_whole_master)
        )

    def _switch(self, on: bool) -> None:
        if on or self._is_on:
            self._is_on = on
            for weight in self._weights:
                if type(weight) in (nn.Parameter, WatchedParameter):
                    weight.__class__ = WatchedParameter if on else nn.Parameter

    def _is_compiled(self) -> bool:
        """It would be compiled once for each class."""
        return any(map(is_compiled, self._table.model.modules()))


@torch.no_grad()
def sync_master_weights(
    masters: Sequence[Tensor], weights: Sequence[Tensor], accelerator: Accelerator
) -> None:
    """Wherever a weight is not its master's rounding, it was edited. Through `.data` that leaves no other trace."""
    if masters and accelerator.of(masters[0]).is_gpu:
        _sync_unseen(masters, weights)
        return
    for master, weight in zip(masters, weights, strict=True):
        pairs = [(master, weight := weight.cpu())]
        if master.is_contiguous() and weight.is_contiguous():
            chunks = accelerator.of(master).chunks(master.numel())
            pairs = [(master.view(-1)[chunk], weight.view(-1)[chunk]) for chunk in chunks]
        for full, half in pairs:
            if not _same_bits(rounded := full.to(half.dtype), half):
                full.copy_(torch.where(rounded == half, full, half))


def _sync_unseen(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Without asking the device for an answer. Small tensors go together and large ones in parts, to bound memory."""
    length = max(_LEAST_CHUNK, sum(map(Tensor.numel, masters)) // _MOST_CHUNKS)
    batches, filled = list[list[tuple[Tensor, Tensor]]]([[]]), 0
    for master, weight in zip(masters, weights, strict=True):
        master, weight = torch.atleast_1d(master, weight)
        rows = max(1, length * len(master) // max(1, master.numel()))
        for pair in zip(master.split(rows), weight.split(rows), strict=True):
            if (filled := filled + pair[0].numel()) > length and batches[-1]:
                batches, filled = [*batches, []], pair[0].numel()
            batches[-1].append(pair)
    for batch in batches:
        parts = [part for part, _ in batch]
        full, half = (torch.cat([each.reshape(-1) for each in side]) for side in zip(*batch, strict=True))
        taken = torch.where(full.to(half.dtype) == half, full, half).split([each.numel() for each in parts])
        torch._foreach_copy_(parts, [each.view(part.shape) for each, part in zip(taken, parts, strict=True)])


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """Far quicker than comparing half values one by one."""
    if first.dim() == 1 and second.is_contiguous() and not (len(first) % 4 or second.storage_offset() % 4):
        return torch.equal(first.view(torch.int64), second.view(torch.int64))
    return torch.equal(first, second)


@torch.no_grad()
def sync_shards(entry: Entry, accelerator: Accelerator) -> None:
    """The same, for shards that may be ahead of their weight."""
    for shard in entry.shards or ():
        half = plain(entry.parameter).reshape(-1)[shard.start : shard.start + len(shard.weight)]
        if shard in lagging:
            half = torch.where(half == lagging[shard], shard.weight.to(half), half)
        sync_master_weights([shard.weight], [half], accelerator)


@torch.no_grad()
def _load_masters(
    table: ParameterTable, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """What `load_state_dict` is about to round reaches the masters whole."""
    for name, parameter in module.named_parameters(recurse=False):
        entry, values = table.get(parameter), state.get(prefix + name)
        if entry and entry.has_half_weight and isinstance(values, Tensor) and values.shape == parameter.shape:
            parameter.data_ptr()  # Waits for an update that is still under way.
            entry.set_unrounded(values)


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
    _lost_edits[entry] = _lost_edits.get(entry, 0) + bool((wide - half).norm() > (wide - before).norm() / 2)
    if _lost_edits[entry] > _MOST_LOST_EDITS:
        raise TrainingError(
            f"{entry.name} is edited again and again by less than its half type can hold, so the edits are lost. "
            "They reach an fp32 master only if the weight was not frozen at the start, and if all ranks make them, "
            "at ZeRO stage 3 between passes. See to that, or turn half_weights off."
        )
