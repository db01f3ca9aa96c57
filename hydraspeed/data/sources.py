"""A task's data sets, with its streams made readable, and each step's samples from those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from torch.utils.data import IterableDataset

from hydraspeed.comm.world import World
from hydraspeed.data.batches import Request
from hydraspeed.data.checksum import Checksum
from hydraspeed.data.order import Sample, derive_seed
from hydraspeed.data.randomness import OwnGenerators
from hydraspeed.data.stream import Item, Spool, Stream, spooled
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.protocol import Task
from hydraspeed.tasks.returned import Dataset

# Of a stream that is scored, unless trainer.eval_samples says how many.
_MOST_HELD_OUT = 100_000


def sets_of(task: Task, split: str, seed: int, limit: int | None) -> dict[str, Dataset]:
    """By name. `limit` is trainer.eval_samples."""
    sets = task.training_sets() if split == "train" else task.held_out_sets(split)
    for name, each in sets.items():
        if isinstance(each, IterableDataset):
            own_seed = derive_seed(seed, "stream", split, name)
            origin = f"the {'training' if split == 'train' else split} stream" + f" '{name}'" * bool(name)
            sets[name] = (
                Stream(each, partial(_rebuilt, task, name, seed), own_seed, origin)
                if split == "train"
                else spooled(each, limit, _MOST_HELD_OUT, own_seed, origin)
            )
    return {name: each for name, each in sets.items() if len(each)}


def as_held_out(training: Dataset, limit: int | None) -> Dataset:
    return training.spooled(limit, _MOST_HELD_OUT) if isinstance(training, Stream) else training


def _rebuilt(task: Task, name: str, seed: int) -> Any:
    """By a new task, since this one may hand out the stream that it has."""
    with OwnGenerators(seed).in_use():
        return task.anew().training_sets()[name]


def require_same_streams(world: World, checksums: Mapping[str, Checksum]) -> None:
    """By the streams' origins. Every rank calls this."""
    first, *others = world.all_gather_object(dict(checksums))
    for rank, own in enumerate(others, 1):
        for origin, checksum in first.items():
            if not checksum.matches(own.get(origin, Checksum())):
                raise ConfigError(
                    f"task: {origin} differs between ranks 0 and {rank}, within its first {checksum.samples:,} "
                    "samples. Each rank reads all of it and keeps its share, so do not split it by rank, and "
                    "shuffle it with a fixed seed or with the generators of torch, numpy or random."
                )


def checksums_of(sets: Mapping[str, Dataset]) -> dict[str, Checksum]:
    return {each.origin: each.checksum for each in sets.values() if isinstance(each, Spool)}


@dataclass
class _Step:
    """How far each stream is after it."""

    checksums: dict[str, Checksum] = field(default_factory=dict)
    epochs: list[int] = field(default_factory=list)


class Streams:
    """A run's order numbers a stream's samples as if its first few came again and again. This puts in the real ones."""

    def __init__(self, sets: Mapping[str, Dataset], read_after: Callable[[int], Mapping[str, int]]) -> None:
        """`read_after` takes a step, and gives the number of samples from each set up to there."""
        self.by_name = {name: each for name, each in sets.items() if isinstance(each, Stream)}
        self._firsts = dict(zip(sets, accumulate(map(len, sets.values()), initial=0), strict=False))
        self._read_after = read_after
        # The loader is some steps ahead.
        self._steps: dict[int, _Step] = {}

    def filled(self, step: int, requests: list[Request]) -> list[Request]:
        if not self.by_name:
            return requests
        given, self._steps[step], read = dict[Sample, bytes](), _Step(), self._read_after(step)
        for name, stream in self.by_name.items():
            if items := stream.take(read[name] - stream.position):
                self._steps[step].checksums[stream.origin] = items[-1].checksum
                self._steps[step].epochs.append(items[0].epoch)
                given |= {self._sample(name, each): each.sample for each in items}
        return [
            each._replace(given={sample: given[sample] for sample in each.samples if sample in given})
            for each in requests
        ]

    def enter(self, step: int, world: World) -> int:
        """Before the step's passes, on every rank. Returns how often the stream had ended by its first sample."""
        own = self._steps.pop(step)
        if world.size > 1:
            values = [value for each in own.checksums.values() for value in each[1:]]
            highest = world.max([*values, *(-each for each in values)])
            if highest[: len(values)] != [-each for each in highest[len(values) :]]:
                require_same_streams(world, own.checksums)
        self.state(step - 1)
        return min(own.epochs, default=0)

    def state(self, step: int) -> dict[str, Any]:
        read = self._read_after(step) if self.by_name else {}
        return {name: each.state(read[name]) for name, each in self.by_name.items()}

    def seek(self, step: int, states: Mapping[str, Any], say: Callable[[str], None]) -> None:
        for name in self.by_name.keys() & states.keys():
            self.by_name[name].seek(self._read_after(step)[name], states[name], say)

    def _sample(self, name: str, item: Item) -> Sample:
        turn, number = divmod(item.checksum.samples - 1, len(self.by_name[name]))
        return Sample(turn, self._firsts[name] + number)
