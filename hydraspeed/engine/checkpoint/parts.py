"""The part of a tensor that one rank holds, in the terms of torch.distributed.checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

Index = tuple[int, ...]
Holders = Literal["everyone", "replicas", "this rank"]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The corners and sizes of the few boxes that cover a range of a flattened tensor, in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    first_whole, after_whole = -(-start // row), stop // row

    def within(index: int, low: int, high: int) -> Iterator[tuple[Index, Index]]:
        for corner, size in boxes(shape[1:], low - index * row, high - index * row):
            yield (index, *corner), (1, *size)

    if first_whole > after_whole:
        yield from within(after_whole, start, stop)
        return
    yield from within(first_whole - 1, start, first_whole * row)
    if first_whole < after_whole:
        yield (first_whole, *[0] * len(shape[1:])), (after_whole - first_whole, *shape[1:])
    yield from within(after_whole, after_whole * row, stop)


@dataclass
class Part:
    """Views of live tensors, by their corner in the whole."""

    shape: torch.Size
    views: dict[Index, Tensor] = field(default_factory=dict)
    # Which ranks hold just this, so that any one of them can write it.
    holders: Holders = "replicas"

    @classmethod
    def whole(cls, tensor: Tensor, holders: Holders = "everyone") -> "Part":
        return cls(tensor.shape, {(0,) * tensor.dim(): tensor.detach()}, holders)

    def add_range(self, start: int, values: Tensor) -> "Part":
        flat = values.detach().view(-1)
        for corner, size in boxes(self.shape, start, start + len(flat)):
            self.views[corner], flat = flat[: math.prod(size)].view(size), flat[math.prod(size) :]
        return self

    def chunks(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(corner), view.shape) for corner, view in self.views.items()]

    def view_at(self, index: MetadataIndex) -> Tensor:
        return self.views[tuple(index.offset or ())]


class PartSavePlanner(DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=view.dtype), part.shape),
            )
            for name, part in self.state_dict.items()
            for chunk, view in zip(part.chunks(), part.views.values(), strict=True)
        ]
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return Part.view_at(self.state_dict[index.fqn], index)


class PartLoadPlanner(DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        # The default would replace whatever is not a tensor with None.
        super().set_up_planner({}, metadata, is_coordinator)
        self.state_dict = state_dict

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        reads = (
            create_read_items_for_chunk_list(name, entries[name], part.chunks())
            for name, part in self.state_dict.items()
        )
        return LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return Part.view_at(self.state_dict[index.fqn], index)
