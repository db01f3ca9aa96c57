"""From sample numbers to micro-batches on the device."""

import pickle
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, DataLoader

from hydraspeed.accelerator import accelerator_of
from hydraspeed.config.batch import BatchPlan
from hydraspeed.data.balancing import balance_by_length
from hydraspeed.data.costs import Costs
from hydraspeed.data.mixture import Mixture
from hydraspeed.data.order import Order, Sample
from hydraspeed.data.randomness import SeededReader
from hydraspeed.data.stream import Stream
from hydraspeed.data.transfer import pinned
from hydraspeed.launch.signals import STOP_SIGNALS
from hydraspeed.tasks.protocol import Task
from hydraspeed.tasks.returned import Dataset


class MicroBatch(NamedTuple):
    batch: Any
    # 0 for a dummy, which keeps a rank's passes in step with the others' and has no weight.
    samples: int
    counts: dict[str, float]
    # Of its samples within the step, if length balancing has reordered them.
    positions: list[int] | None = None
    cost: float = 0
    # With batch.group_size: where in the data's order the group begins, which seeds its pass on whichever rank.
    group: int | None = None
    # For a task with a rollout or a reference: the samples themselves, and their numbers in the data set.
    read: Sequence[Any] = ()
    numbers: list[int] | None = None
    # False until the task's rollout has had them. So long, the batch is their list.
    is_collated: bool = True


class Request(NamedTuple):
    samples: list[Sample]
    dummy: bool
    positions: list[int] | None = None
    group: int | None = None
    # Those of its samples that come from a stream, pickled, which only the rank itself reads.
    given: Mapping[Sample, bytes] = {}


def training_requests(
    order: Order | Mixture,
    plan: BatchPlan,
    rank: int,
    step: int,
    passes: Iterable[int] | None = None,
    cost: Callable[[int], float] | None = None,
) -> list[Request]:
    """With `cost`, which takes a sample's number, the samples are balanced by it."""
    start, parts = (step - 1) * plan.size, plan.micro_batches(rank, passes)
    if cost is None or plan.group:
        return _requests(order.__getitem__, start, plan, parts)
    samples = [order[start + offset] for offset in range(plan.size)]
    balanced = balance_by_length([cost(sample.number) for sample in samples], plan.ranks)
    positions = [balanced[part.start : part.stop] for part in parts]
    return [Request([samples[each] for each in own or positions[0][-1:]], not own, own) for own in positions]


def validation_requests(count: int, plan: BatchPlan, rank: int, chunk: int) -> Iterator[list[Request]]:
    """Each `chunk` samples in turn, split as a step's are: rank after rank, they are in the data set's order."""
    for start in range(0, count, chunk):
        own = plan.for_size(min(chunk, count - start))
        yield _requests(lambda position: Sample(0, position), start, own, own.micro_batches(rank))


def _requests(
    sample_at: Callable[[int], Sample], start: int, plan: BatchPlan, parts: list[range]
) -> list[Request]:
    # A dummy repeats samples of its own step, so it reaches no parameter that the step would not.
    dummy = plan.micro_batches(0, [0])[0] if plan.group else parts[0][:1] or range(1)
    return [
        Request(
            [sample_at(start + offset) for offset in part or dummy],
            not part,
            group=start + (part or dummy)[0] if plan.group else None,
        )
        for part in parts
    ]


class Batches(torch.utils.data.Dataset[list[MicroBatch]]):
    """Indexed by a list of requests, so that a DataLoader's workers can prepare whole steps."""

    def __init__(
        self,
        task: Task,
        sets: Mapping[str, Dataset],
        seed: int,
        split: str,
        *,
        collates: bool = True,
        keeps_samples: bool = False,
    ) -> None:
        """The samples of several sets are numbered through."""
        self._collates, self._keeps_samples = collates, keeps_samples
        listed: list[Any] = list(sets.values())
        dataset: Dataset = listed[0] if len(listed) == 1 else ConcatDataset(listed)
        self.costs = Costs(sets)
        self._task = task
        self.dataset = dataset
        self._reader = SeededReader(seed, split)
        self.length = len(dataset)
        self.has_streams = any(isinstance(each, Stream) for each in listed)
        # In this process.
        self.was_read = False
        # Whether they are this rank's own, and in its memory.
        self.is_rolled_out = False

    def __getitem__(self, requests: Sequence[Request]) -> list[MicroBatch]:
        self.was_read = True
        return self._reader.read(lambda seed: [self._micro_batch(request, seed) for request in requests])

    def balancing_cost(self, balance: bool) -> Costs | None:
        # Where a sample's neighbours change its loss, even their order may change what is learnt.
        is_free = self._task.represents or not self._task.couples_samples
        return self.costs if balance and is_free and self.costs.vary else None

    def _micro_batch(self, request: Request, seed: Callable[[Sample], None]) -> MicroBatch:
        samples = []
        for sample in request.samples:
            seed(sample)
            is_given = sample in request.given
            samples.append(pickle.loads(request.given[sample]) if is_given else self.dataset[sample.number])
        batch = self._task.collate(samples) if self._collates else samples
        made = MicroBatch(batch, 0, {}, request.positions, group=request.group, is_collated=self._collates)
        if self._keeps_samples:
            made = made._replace(read=samples, numbers=[each.number for each in request.samples])
        if request.dummy:
            return made
        cost = sum(self.costs(each.number) for each in request.samples) if self.costs.are_known else 0
        counts = self._task.counts(batch) if self._collates else {}
        return made._replace(samples=len(samples), counts=counts, cost=cost)

    def look_at(self, requests: Iterable[Request], workers: int) -> Iterator[MicroBatch]:
        """For a check. With workers, the rank itself reads nothing: they would share a file that it had opened."""
        return (
            each
            for [each] in self.load(([request] for request in requests), min(1, workers), torch.device("cpu"))
        )

    def load(
        self, lists: Iterable[list[Request]], workers: int, device: torch.device
    ) -> Iterator[list[MicroBatch]]:
        pins = accelerator_of(device).is_gpu
        if not workers and not pins:
            return map(self.__getitem__, lists)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=lists,
            collate_fn=_ToBePinned if pins else _unchanged,
            num_workers=workers,
            pin_memory=pins,
            worker_init_fn=_ignore_stop_signals,
            # Otherwise the loader would draw a seed from the model's generator.
            generator=torch.Generator(),
        )
        return iter(loader)


class Prefetcher:
    """Holds one step ready. An error in loading it waits until that step is due."""

    def __init__(self, steps: Iterator[list[MicroBatch]]) -> None:
        self._steps = steps
        self._ready: list[MicroBatch] | Exception | None = None

    def fetch(self) -> None:
        if self._ready is None:
            try:
                self._ready = next(self._steps)
            except Exception as error:
                self._ready = error

    def take(self) -> list[MicroBatch]:
        self.fetch()
        ready, self._ready = self._ready, None
        if isinstance(ready, Exception):
            raise ready
        assert ready is not None
        return ready


class _ToBePinned:
    """A DataLoader calls this method, and with workers on a thread of its own."""

    def __init__(self, micro_batches: Any) -> None:
        self._micro_batches = micro_batches

    def pin_memory(self) -> list[MicroBatch]:
        return [each._replace(batch=pinned(each.batch)) for each in self._micro_batches]


def _unchanged(micro_batches: Any) -> Any:
    return micro_batches


def _ignore_stop_signals(worker: int) -> None:
    # SLURM signals every process of a job, and the rank needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
