"""Tokenised samples as a data set. A token that is no target is negative: see chat.py."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydraspeed.tasks.token_store import Store


@dataclass(frozen=True, eq=False)
class Samples:
    store: Store
    numbers: range
    # Of those numbers, in order, the ones that are left out.
    dropped: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.numbers) - len(self.dropped)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self.store[self.number(index)].astype(np.int64))

    def number(self, index: int) -> int:
        number = self.numbers[range(len(self))[index]]
        return number + int(self._shifted.searchsorted(number, "right")) if len(self.dropped) else number

    @cached_property
    def _shifted(self) -> NDArray[np.int64]:
        """Where each dropped sample would stand among those that are kept."""
        return self.dropped - np.arange(len(self.dropped))

    def sample_cost(self, index: int) -> int:
        return self._length(number := self.number(index), number + 1)

    def total_cost(self) -> int:
        return self._length(self.numbers.start, self.numbers.stop) - self._dropped_cost

    @cached_property
    def _dropped_cost(self) -> int:
        return sum(self._length(each, each + 1) for each in self.dropped.tolist())

    def _length(self, start: int, stop: int) -> int:
        if stop == start + 1:
            first, end = self.store.ends(start, stop).tolist()
        else:
            first, end = (self.store.ends(each, each)[0] for each in (start, stop))
        return int(end - first)

    def content_digest(self) -> int:
        first, second = self.store.facts["checksums"]
        return int(first ^ second ^ self.numbers.start ^ zlib.crc32(self.dropped.tobytes()))
