"""Device memory and pinned host memory: who has touched which bytes, and how many there are."""

import weakref
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.accelerator import streams
from tests.accelerator.streams import Violation, current_stream, host


class Block:
    """What a storage is known as. Plain host memory has none."""

    def __init__(self, storage, on_device):
        self.on_device = on_device
        # torch's own code asks for "the CPU" where it means "beside that tensor", so this block suits both.
        self.is_guessed = False
        self.size = self.segment = 0
        # By timeline, and then by (start, stop, writes): the last such access's tick and name.
        self.accesses = defaultdict(dict)
        self.recorded = set()
        storage.block = self
        weakref.finalize(storage, allocator.free, self).atexit = False
        allocator.allocate(self, storage.nbytes())

    def touch(self, timeline, start, stop, writes, name):
        for other, accesses in list(self.accesses.items()):
            if other is timeline or timeline.follows(other, other.clock.get(other, 0)):
                continue
            for (low, high, wrote), (tick, earlier) in list(accesses.items()):
                if (writes or wrote) and low < stop and start < high and not timeline.follows(other, tick):
                    raise Violation(
                        f"A race: {name} on {timeline.name} {'writes' if writes else 'reads'} what {earlier} on "
                        f"{other.name} {'writes' if wrote else 'reads'}, and no wait lies between them."
                    )
        self.accesses[timeline][start, stop, writes] = timeline.clock[timeline], name


class Allocator:
    """As torch's: what is freed stays cached, and its stream may have it again at once."""

    def __init__(self):
        self.capacity = 80 << 30
        self.allocated = self.peak = self.reserved = self.peak_reserved = self.pinned = self.launches = 0
        self._cache = defaultdict(list)
        # By stream: other streams' accesses to what has gone back to it.
        self._lingering = defaultdict(list)

    def __reduce__(self):
        return "allocator"  # A test that is sent to a rank means that rank's.

    def allocate(self, block, size):
        if not size:
            return
        if not block.on_device:
            block.size = 1 << (size - 1).bit_length()
            self.pinned += block.size
            return
        block.stream = stream = current_stream()
        stream.follow(host.clock)
        for other, tick, name in self._lingering.pop(stream, ()):
            if not stream.follows(other, tick):
                raise Violation(
                    f"A race: {stream.name} allocates, and may get freed memory that {name} on {other.name} still "
                    "uses. Neither a wait nor record_stream() lies between them."
                )
        size = -(-size // 512) * 512
        block.segment, block.size = self._segment(stream, size), size
        self.allocated += size
        self.reset_peaks(max)

    def free(self, block):
        if not block.on_device:
            self.pinned -= block.size
        elif block.size:
            self.allocated -= block.size
            self._cache[block.stream].append(block.segment)
            for other in block.accesses.keys() - {block.stream, *block.recorded}:
                self._lingering[block.stream].append((other, *max(block.accesses[other].values())))
        block.size = 0
        block.accesses.clear()

    def empty_cache(self):
        self.reserved -= sum(map(sum, self._cache.values()))
        self._cache.clear()

    def reset_peaks(self, choose=min):
        self.peak, self.peak_reserved = (
            choose(self.peak, self.allocated),
            choose(self.peak_reserved, self.reserved),
        )

    def _segment(self, stream, size):
        if fitting := [each for each in self._cache[stream] if size <= each <= 2 * size]:
            self._cache[stream].remove(min(fitting))
            return min(fitting)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.reserved += size
        return size


allocator = Allocator()


def storages_of(tensor):
    """With torch functions off. That of its values comes first."""
    parts = [tensor := getattr(tensor, "_local_tensor", tensor)]
    if tensor.is_sparse:
        with torch._C._DisableTorchDispatch():
            parts = [tensor._values(), tensor._indices()]
    return [each.untyped_storage() for each in parts if torch._C._has_storage(each) and not each.is_meta]


def block_of(tensor):
    with torch._C.DisableTorchFunction():
        return next((getattr(each, "block", None) for each in storages_of(tensor)), None)


def is_on_device(tensor):
    return (block := block_of(tensor)) is not None and block.on_device


def touch(tensor, timeline, writes, name):
    if (block := block_of(tensor)) is None or not tensor.numel():
        return
    if timeline is not host:
        streams.busy.add(timeline)
    start, last = 0, float("inf")
    if not tensor.is_sparse:
        start = tensor.storage_offset()
        last = start + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
    origin, size = getattr(storages_of(tensor)[0], "offset", 0), tensor.element_size()
    block.touch(timeline, origin + start * size, origin + (last + 1) * size, writes, name)


@contextmanager
def counting():
    """Afterwards it has `syncs` (where the host has waited), `launches`, and the `peak` of live bytes."""
    counts, launches = SimpleNamespace(), allocator.launches
    host.syncs.clear()
    allocator.reset_peaks()
    yield counts
    counts.syncs, counts.launches, counts.peak = (
        list(host.syncs),
        allocator.launches - launches,
        allocator.peak,
    )
