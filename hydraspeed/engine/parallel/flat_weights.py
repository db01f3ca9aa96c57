"""The weights of stages 1 and 2, in a flat buffer whose buckets can be all-gathered in place."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.model.half_weights import narrow, take_edits, warn_of_view
from hydraspeed.engine.parallel.layout import Layout, cut, overlap


class FlatWeights:
    """A parameter is normally a view of the buffer.

    One whose memory someone else relies on keeps that memory, and is mirrored: copied in before each update and
    out after it. That is so if the script holds a view of it, or has given it new memory, as cuDNN's RNNs do.
    """

    def __init__(self, parameters: Sequence[Tensor], exchange: Exchange, settings: EngineSettings) -> None:
        """Empty. Each parameter is then taken in with `adopt`, and after the last comes `settle`."""
        self.layout = layout = Layout.of(parameters, exchange, exchange.shards.size)
        self._world = exchange.shards
        dtype = WIRE_DTYPES[settings.precision] if settings.half_weights else exchange.dtype
        self.flat = exchange.accelerator.zeros(layout.length, dtype)
        # With half weights: this rank's slices in fp32, one after another.
        self._masters: list[Tensor] | None = None
        if settings.half_weights:
            self._masters = exchange.buffers(layout.slice_lengths(), on_host=settings.offload)
        self._unadopted = {parameter: index for index, parameter in enumerate(parameters)}
        spans = zip(parameters, layout.spans, strict=True)
        self._views = {parameter: cut(self.flat, span).view(parameter.shape) for parameter, span in spans}
        self._before: dict[Tensor, Any] = {}
        self.mirrored: list[Tensor] = []

    def adopt(self, parameter: Tensor) -> None:
        if (index := self._unadopted.pop(parameter, None)) is None:
            return
        view, span = self._views[parameter].copy_(parameter.detach()), self.layout.spans[index]
        storage = weakref.ref(parameter.untyped_storage())
        self._before[parameter] = storage, parameter.dtype, parameter.storage_offset(), parameter.stride()
        for bucket in self.layout.buckets_of[index] if self._masters is not None else ():
            own = self.layout.slice_of(bucket, self._world.rank)
            if shared := overlap(own, span):
                values = cut(parameter.detach().reshape(-1), shared, span.start)
                cut(self.updated_slice(bucket), shared, own.start).copy_(values)
        if parameter.dtype == view.dtype:
            parameter.data = view
        else:
            narrow(parameter, view)

    def settle(self) -> None:
        for parameter in list(self._unadopted):
            self.adopt(parameter)
        while self._before:
            parameter, (storage, dtype, offset, strides) = self._before.popitem()
            if (still_held := storage()) is not None and dtype != parameter.dtype:
                warn_of_view()
            elif still_held is not None:
                parameter.data = self.flat.new_empty(0).set_(still_held, offset, parameter.shape, strides)

    def updated_slice(self, bucket: int) -> Tensor:
        """The values of this rank's slice that the optimizer gets."""
        if self._masters is None:
            return self._own_slice(bucket)
        return self._masters[bucket]

    def take_edits(self, buckets: Sequence[int]) -> None:
        for bucket in buckets if self._masters is not None else ():
            take_edits([self.updated_slice(bucket)], [self._own_slice(bucket)])

    def refreshed(self, bucket: int) -> Tensor:
        """The bucket, with this rank's new values in its slice."""
        if self._masters is not None:
            self._own_slice(bucket).copy_(self.updated_slice(bucket))
        return cut(self.flat, self.layout.buckets[bucket])

    @torch.no_grad()
    def copy_in(self) -> Tensor | None:
        """Returns a parameter that has come to share memory with another, or has a new shape or type, if any."""
        self.mirrored = [
            parameter
            for parameter, view in self._views.items()
            if parameter.data_ptr() != view.data_ptr()
            or parameter.stride() != view.stride()
            or parameter.shape != view.shape
        ]
        if not self.mirrored:
            return None
        tied = overlapping(self._views)
        for parameter in self.mirrored:
            view = self._views[parameter]
            if parameter in tied or (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                return parameter
            if parameter.untyped_storage() is self.flat.untyped_storage():  # It has taken another's place.
                parameter.data = parameter.detach().clone()
        for parameter in self.mirrored:
            self._views[parameter].copy_(parameter)
        return None

    def copy_out(self) -> None:
        for parameter in self.mirrored:
            parameter.data.copy_(self._views[parameter])

    def _own_slice(self, bucket: int) -> Tensor:
        return cut(self.flat, self.layout.slice_of(bucket, self._world.rank))
