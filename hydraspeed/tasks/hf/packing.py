"""`task.pack`: samples fitted into rows of one length. A row is a list of stretches of the token cache."""

from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.token_store import Block, Facts, Store, made_once

# Its start and its end.
Stretch = tuple[int, int]
# How many samples a row may choose from.
_POOL = 4096
# A little above the 98% that is promised.
_FILL = 0.985
_AT_ONCE = 1 << 14


def pack(stretches: Iterable[Stretch], length: int, may_split: bool) -> Iterator[list[Stretch]]:
    """Samples stay whole unless the rows so far would be too empty. The two parts of one overlap by a token."""
    pool, incoming, spare = _Pool(), iter(stretches), 0.0
    while True:
        for stretch in islice(incoming, max(0, _POOL - pool.size)):
            pool.put(stretch)
        if not pool.size:
            return
        row, room = list[Stretch](), length
        # One that fits exactly, else the longest that leaves room for another, else the longest.
        while stretch_length := (
            room if pool.has(room) else (row and pool.longest(room - pool.shortest)) or pool.longest(room)
        ):
            row.append(pool.take(stretch_length))
            room -= stretch_length
        spare += (1 - _FILL) * length
        if may_split and room > max(spare, 1) and pool.size:
            start, end = pool.take(pool.longest(length))
            row.append((start, start + room))
            pool.put((start + room - 1, end))
            room = 0
        spare -= room
        yield row


class _Pool:
    def __init__(self) -> None:
        self._by_length: defaultdict[int, deque[Stretch]] = defaultdict(deque)
        self._lengths: list[int] = []
        self.size = 0

    @property
    def shortest(self) -> int:
        return self._lengths[0] if self._lengths else 0

    def has(self, length: int) -> bool:
        return length in self._by_length

    def longest(self, at_most: int) -> int:
        """0 if there is none."""
        place = bisect_right(self._lengths, at_most)
        return self._lengths[place - 1] if place else 0

    def put(self, stretch: Stretch) -> None:
        if not self.has(length := stretch[1] - stretch[0]):
            insort(self._lengths, length)
        self._by_length[length].append(stretch)
        self.size += 1

    def take(self, length: int) -> Stretch:
        stretch = self._by_length[length].popleft()
        if not self._by_length[length]:
            del self._by_length[length], self._lengths[bisect_right(self._lengths, length) - 1]
        self.size -= 1
        return stretch


@dataclass(frozen=True)
class Rows:
    """As a data set, each of whose samples is a list of documents."""

    samples: Samples
    stretches: Store
    length: int

    def __len__(self) -> int:
        return len(self.stretches)

    def __getitem__(self, index: int) -> list[Tensor]:
        pairs = self.stretches[range(len(self))[index]].reshape(-1, 2).tolist()
        return [torch.from_numpy(self.samples.store.values(*pair).astype(np.int64)) for pair in pairs]

    def sample_cost(self, index: int) -> int:
        bounds = self.stretches[index].tolist()
        return int(sum(bounds[1::2]) - sum(bounds[::2]))

    def total_cost(self) -> int:
        return int(self.stretches.facts["tokens"])

    def content_digest(self) -> int:
        return self.samples.content_digest() ^ int(self.stretches.facts["checksums"][0])


def packed(samples: Samples) -> Rows:
    store, numbers = samples.store, samples.numbers
    has_chats = bool(store.facts["conversations"])
    length = store.facts["chat_context" if has_chats else "text_context"]

    def stretches() -> Iterator[Stretch]:
        for start in numbers[::_AT_ONCE]:
            if start:
                notices().progress("packing", 100 * start // len(numbers), f"of {len(numbers):,} samples")
            ends = store.ends(start, stop := min(start + _AT_ONCE, numbers.stop))
            is_kept = ~np.isin(
                np.arange(start, stop), samples.dropped[slice(*samples.dropped.searchsorted([start, stop]))]
            )
            yield from zip(ends[:-1][is_kept].tolist(), ends[1:][is_kept].tolist(), strict=True)

    def blocks(facts: Facts) -> Iterator[Block]:
        # An answer is worth little without its question, so a conversation is never split.
        rows = islice(pack(stretches(), length, may_split=not has_chats), facts.get("arrays", 0), None)
        tokens = facts.get("tokens", 0)
        while group := list(islice(rows, 1024)):
            notices().beat()
            flat = np.array([bound for row in group for stretch in row for bound in stretch], np.int64)
            tokens += int((flat[1::2] - flat[::2]).sum())
            yield flat, np.array([2 * len(row) for row in group]), {"tokens": tokens}

    folder = store.home.with_name(f"{store.home.name}-rows-{numbers.stop}-{samples.content_digest():08x}")
    try:
        return Rows(samples, made_once(folder, blocks), length)
    except OSError as error:
        raise ConfigError(f"task.pack: the rows cannot be written to {folder}: {error.strerror}.") from None
