"""Stages 1 and 2, where a parameter may not be the view of the flat weights that it normally is.

One whose memory someone else relies on keeps that memory, and is mirrored: copied in before each update and out
after it. That is so if the script holds a view of it, or has given it new memory, as cuDNN's RNNs do.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.implicit.master_edits import lagging, sync_master_weights, sync_shards
from hydraspeed.engine.parallel.sharded import Sharded
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import TrainingError
from hydraspeed.private.torch import view_count


class MirroredShards(Sharded):
    def __init__(self, entries: Sequence[Entry], exchange: Exchange, settings: EngineSettings) -> None:
        super().__init__(entries, exchange, settings)
        self._before: dict[Tensor, Any] = {}
        self._mirrored: list[Tensor] = []

    def adopt(self, parameter: Tensor) -> None:
        if parameter in self._unadopted and parameter.dtype == self._weights.dtype:
            storage = weakref.ref(parameter.untyped_storage())
            self._before[parameter] = storage, parameter.storage_offset(), parameter.stride()
        super().adopt(parameter)

    def attach(self) -> None:
        super().attach()
        while self._before:
            parameter, (storage, offset, strides) = self._before.popitem()
            if (still_held := storage()) is not None:
                parameter.data = self._weights.new_empty(0).set_(still_held, offset, parameter.shape, strides)
        self._own_views = view_count(self._weights)

    def finish_sending(self) -> Any:
        unfit = self._copy_in()
        return super().finish_sending(), next(
            (n for n, each in enumerate(self.parameters) if each is unfit), -1
        )

    def assign_grads(self, agreed: Any) -> None:
        flags, unfit = agreed
        if unfit >= 0:
            raise TrainingError(
                f"The parameter {self.entries[unfit].name} has been tied to another, resized or converted since "
                "initialize(), which ZeRO stages 1 and 2 cannot follow. Do that before initialize()."
            )
        super().assign_grads(flags)

    def sync_master_weights(self) -> None:
        self._copy_in()
        accelerator = self._exchange.accelerator
        if any(shard in self._means for shard in lagging):
            for entry in self.entries:
                sync_shards(entry, accelerator)
        elif self._settings.half_weights:
            sync_master_weights(self._unrounded, self._own, accelerator)

    def refresh_weights(self) -> dict[Entry, Wait]:
        # Nothing can make the holder of a view wait.
        is_shared = self._mirrored or view_count(self._weights) > self._own_views
        pending = super().refresh_weights()
        for shard in self._means.keys() & lagging:
            del lagging[shard]
        if not is_shared:
            return pending
        for wait in pending.values():
            wait()
        for parameter in self._mirrored:
            parameter.data.copy_(self._views[parameter])
        return {}

    @torch.no_grad()
    def _copy_in(self) -> Tensor | None:
        """Returns a parameter that has come to share memory with another, or has a new shape or type, if any."""
        self._mirrored = [
            parameter
            for parameter, view in self._views.items()
            if parameter.data_ptr() != view.data_ptr()
            or parameter.stride() != view.stride()
            or parameter.shape != view.shape
        ]
        if not self._mirrored:
            return None
        tied = overlapping(self._views)
        for parameter in self._mirrored:
            view = self._views[parameter]
            if parameter in tied or (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                return parameter
            if (
                parameter.untyped_storage() is self._weights.untyped_storage()
            ):  # It has taken another's place.
                parameter.data = parameter.detach().clone()
        for parameter in self._mirrored:
            self._views[parameter].copy_(parameter)
        return None
