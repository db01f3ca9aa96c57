"""All in which a step on a GPU differs from one on a CPU. The engine asks here, so a plan can answer instead."""

import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Wait = Callable[[], object]
# Starts work after all that the caller has started, and returns what makes the caller wait for it.
Queue = Callable[[Callable[[], object]], Wait]
Form = tuple[Sequence[int], torch.dtype]
HOST = torch.device("cpu")
_HUGE_PAGE, _SLAB_ALIGNMENT = 1 << 21, 512


class Accelerator:
    """A CPU. Its work is done when the call returns, and it is quickest on what stays in its cache."""

    is_gpu = False
    # How many values are taken at a time, where several operations pass over them.
    chunk_length = 1 << 18

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def of(self, tensor: Tensor) -> "Accelerator":
        """What is offloaded has the host's."""
        return self if tensor.device == self.device else accelerator_of(tensor.device)

    def chunks(self, length: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_length) for start in range(0, length, self.chunk_length))

    def empty(self, length: int, dtype: torch.dtype) -> Tensor:
        pages = _huge_pages(length, dtype)
        return torch.empty(length, dtype=dtype, device=self.device) if pages is None else pages

    def zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        pages = _huge_pages(length, dtype)
        return torch.zeros(length, dtype=dtype, device=self.device) if pages is None else pages

    def on_host(self, forms: Sequence[Form]) -> list[Tensor]:
        """Empty tensors in host memory, to and from which the device can copy while the host goes on."""
        return [torch.empty(shape, dtype=dtype, device=HOST) for shape, dtype in forms]

    def queue(self, most_at_once: int) -> Queue:
        threads = ThreadPoolExecutor(most_at_once, "hydraspeed-exchange", initializer=set_sched_batch)

        def start(work: Callable[[], object]) -> Wait:
            # The pool would keep the work, and so its bucket, for a while after it has reported the end.
            handed_over = [work]
            return threads.submit(lambda: handed_over.pop()()).result

        return start

    def stream(self) -> Hashable:
        """Where the caller's work runs in order: its stream, or its thread."""
        return threading.get_ident()

    def order(self, first: Any, then: Any) -> None:
        """Make the second stream wait for what the first has been given."""

    def synchronize(self) -> None:
        """Make the host wait for the caller's stream."""

    def mark(self, stream: Any) -> Any:
        """The moment at which the stream gets here."""
        return time.perf_counter()

    def seconds(self, marks: Sequence[Any]) -> Sequence[float]:
        return marks

    def square_sum(self, tensors: Sequence[Tensor]) -> float:
        # The error of an fp32 sum grows with its length, so Python adds up the chunks'.
        flats = (tensor.reshape(-1) for tensor in tensors)
        chunks = (flat[span] for flat in flats for span in self.chunks(len(flat)))
        return sum(torch.dot(chunk, chunk).item() for chunk in chunks)

    def seed(self, seed: int) -> None:
        """This and the next two concern the device's own generator, of which a CPU has none."""

    def rng_state(self) -> Tensor | None:
        return None

    def set_rng_state(self, state: Tensor | None) -> None:
        pass

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([])

    def settle_tf32(self) -> bool:
        """Whether fp32 products may round their inputs to 10 bits. From here on, the answer holds for all kinds."""
        return False

    def has_bf16(self) -> bool:
        """Whether `precision=auto` takes it. On a CPU, it is as often slower as quicker."""
        return False

    def has_values(self, tensor: Tensor) -> bool:
        return not tensor.is_meta

    def computing(self) -> AbstractContextManager[object]:
        """Inside, new tensors have values, even where a step is only planned."""
        return nullcontext()


class Cuda(Accelerator):
    """Its work runs later, on streams. A launch costs more than a pass over memory, and a read costs most."""

    is_gpu = True
    chunk_length = 1 << 62

    def empty(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(length, dtype=dtype, device=self.device)

    def zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(length, dtype=dtype, device=self.device)

    def on_host(self, forms: Sequence[Form]) -> list[Tensor]:
        sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in forms]
        slab_sizes, places = pack_in_slabs(sizes)
        slabs = [torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=True) for size in slab_sizes]
        # Each with a storage of its own, or whatever saves one would copy it first.
        storages = (
            slabs[slab].untyped_storage()[start : start + size]
            for (slab, start), size in zip(places, sizes, strict=True)
        )
        return [
            torch.empty(0, dtype=dtype, device=HOST).set_(storage).view(tuple(shape))
            for storage, (shape, dtype) in zip(storages, forms, strict=True)
        ]

    def queue(self, most_at_once: int) -> Queue:
        side = torch.cuda.Stream(self.device, priority=-1)

        def start(work: Callable[[], object]) -> Wait:
            side.wait_stream(self.stream())
            with torch.cuda.stream(side):
                work()
            done = side.record_event()
            return lambda: self.stream().wait_event(done)

        return start

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def order(self, first: Any, then: Any) -> None:
        if first != then:
            then.wait_stream(first)

    def synchronize(self) -> None:
        self.stream().synchronize()

    def mark(self, stream: Any) -> Any:
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, marks: Sequence[Any]) -> Sequence[float]:
        marks[-1].synchronize()
        return [marks[0].elapsed_time(mark) / 1e3 for mark in marks]

    def square_sum(self, tensors: Sequence[Tensor]) -> float:
        return torch.stack(torch._foreach_norm(list(tensors))).double().square().sum().item()

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def rng_state(self) -> Tensor | None:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor | None) -> None:
        if state is not None:
            torch.cuda.set_rng_state(state, self.device)

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device])

    def has_bf16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def settle_tf32(self) -> bool:
        # By default only cuDNN may, so the switch for matrix products is the one that says what the user wants.
        if not (is_wanted := bool(torch.backends.cuda.matmul.fp32_precision == "tf32")):
            torch.backends.cudnn.allow_tf32 = False
        return is_wanted


@cache
def accelerator_of(device: torch.device) -> Accelerator:
    return Cuda(device) if device.type == "cuda" else Accelerator(device)


def pack_in_slabs(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The slabs' sizes, and for each of these its slab and start.

    torch rounds each block of pinned memory up to a power of two, so the slabs are such powers, and are filled.
    """
    padded = [-(-size // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT or _SLAB_ALIGNMENT for size in sizes]

    def power_for(slab: list[int]) -> int:
        return 1 << (sum(padded[each] for each in slab) - 1).bit_length()

    def pack(all_in_one: list[int]) -> list[list[int]]:
        """Or, if that takes less, what fits in a slab of half the size, and then the rest."""
        room, fitting, rest = power_for(all_in_one) // 2, list[int](), list[int]()
        for each in all_in_one:
            (fitting if (fits := padded[each] <= room) else rest).append(each)
            room -= padded[each] * fits
        split = [fitting, *pack(rest)] if fitting else [all_in_one]
        return min([all_in_one], split, key=lambda slabs: sum(map(power_for, slabs)))

    slabs = pack(sorted(range(len(sizes)), key=padded.__getitem__, reverse=True)) if sizes else []
    places = {
        each: (number, start)
        for number, slab in enumerate(slabs)
        for each, start in zip(slab, accumulate((padded[each] for each in slab), initial=0), strict=False)
    }
    return list(map(power_for, slabs)), [places[each] for each in range(len(sizes))]


def set_sched_batch() -> None:
    """From here on, this thread does not preempt others when it wakes."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _huge_pages(length: int, dtype: torch.dtype) -> Tensor | None:
    """Zeros that are quicker to fill and to pass over, on Linux."""
    size = length * dtype.itemsize
    if size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)
