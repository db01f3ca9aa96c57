"""Reads an IterableDataset in its own order, again when it ends, and from where a checkpoint has left it."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch

from hydraspeed.data.checksum import Checksum
from hydraspeed.data.randomness import OwnGenerators
from hydraspeed.engine.checkpoint.values import dump_values, load_values
from hydraspeed.errors import ConfigError
from hydraspeed.private.datasets import has_a_shuffle_buffer

# The reader is this many samples ahead. The first of them stand for the stream in checks and in the tuner.
AHEAD = 64
# A state_dict is trusted once it has given the same samples again: an eighth of all so far, within these bounds.
_FEWEST_CHECKED, _MOST_CHECKED = AHEAD, 4096
_END = object()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would store all of the tensor that a sample is a row of, and slowly."""
        if type(value) is torch.Tensor and not value.requires_grad:
            with suppress(TypeError):  # Of a type or a layout that NumPy lacks.
                return torch.from_numpy, (value.numpy().copy(),)
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(sample: Any, origin: str) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO()).dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"task: a sample of {origin} cannot be pickled: {error}.") from None
    return buffer.getvalue()


class Spool:
    """Samples from a stream as a data set, in a temporary file."""

    def __init__(self, samples: Iterable[Any], origin: str) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115 (it lives with this)
        weakref.finalize(self, self._file.close)
        self.origin = origin
        # Of all that were read, and of the first few, by which a later attempt knows the stream.
        self.checksum = self.first = Checksum()
        for sample in samples:
            self.checksum = self.checksum.plus(sample)
            self.first = self.checksum if self.checksum.samples <= AHEAD else self.first
            self._ends.append(self._ends[-1] + self._file.write(_pickled(sample, origin)))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        # Not by seeking, as the loader's workers share the file.
        start, end = self._ends[index], self._ends[index + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def keep_first(self, count: int) -> None:
        del self._ends[count + 1 :]


class Item(NamedTuple):
    # Pickled at once, since the stream may go on to change it, and collate() may.
    sample: bytes
    # Of the stream up to and with it.
    checksum: Checksum
    # How often the stream had ended before it.
    epoch: int


class _Snapshot(NamedTuple):
    checksum: Checksum
    epoch: int
    # The stream's state_dict, and that of the generators.
    state: bytes


class Stream(Spool):
    """As a data set, it is its first samples. `take` gives them all in turn."""

    def __init__(self, source: Any, rebuild: Callable[[], Any], seed: int, origin: str) -> None:
        self._rebuild, self._seed, self.origin = rebuild, seed, origin
        self.beat: Callable[[], None] = lambda: None
        self._begin(source)
        self._read_to(AHEAD)
        super().__init__((pickle.loads(each.sample) for each in self._ahead), origin)

    @property
    def position(self) -> int:
        """How many samples were taken."""
        return self._read.samples - len(self._ahead)

    def take(self, count: int) -> list[Item]:
        self._read_to(self.position + count + AHEAD)
        return [self._ahead.popleft() for _ in range(count)]

    def spooled(self, limit: int | None, most: int) -> Spool:
        """From its start, whatever has been taken."""
        return spooled(self._rebuild(), limit, most, self._seed, self.origin)

    def state(self, position: int) -> dict[str, Any]:
        """With which `seek` gets back there. No earlier position will be asked for."""
        latest = min(position, self._read.samples - self._checked)
        while len(self._snapshots) > 1 and self._snapshots[1].checksum.samples <= latest:
            self._snapshots.popleft()
        first = next((each for each in self._snapshots if each.checksum.samples <= latest), None)
        return {"read": tuple(self._read), "snapshot": first and (tuple(first.checksum), *first[1:])}

    def seek(self, position: int, state: dict[str, Any], say: Callable[[str], None]) -> None:
        read = Checksum(*state["read"])
        if snapshot := state["snapshot"]:
            # A state may also fail to load, and then the stream is no less to be had by skipping.
            with suppress(Exception):
                self._load(_Snapshot(Checksum(*snapshot[0]), *snapshot[1:]))
                if self._skip_to(position, read):
                    return
            say(f"The state_dict() of {self.origin} does not give the same samples again.")
        if snapshot or self.position > position:
            self._begin(self._rebuild())
        say(f"Skipping {position:,} samples of {self.origin}.")
        if not self._skip_to(position, read):
            raise ConfigError(
                f"task: {self.origin} no longer gives the samples that this run has read. Its data has changed, or "
                "it is shuffled without a seed. Restore it, or choose a new output_dir."
            )

    @property
    def _checked(self) -> int:
        return min(_MOST_CHECKED, max(_FEWEST_CHECKED, self._read.samples // 8))

    def _begin(self, source: Any) -> None:
        self._source, self._generators = source, OwnGenerators(self._seed)
        self._samples: Iterator[Any] | None = None
        self._read, self._epoch, self._was_loaded = Checksum(), 0, False
        self._ahead, self._snapshots = deque[Item](), deque[_Snapshot]()
        self._has_state = all(
            callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict")
        ) and not has_a_shuffle_buffer(source)

    def _load(self, snapshot: _Snapshot) -> None:
        self._begin(self._rebuild())
        values = load_values(snapshot.state)
        self._source.load_state_dict(values["stream"])
        self._generators.states = values["generators"]
        self._read, self._epoch, self._was_loaded = snapshot.checksum, snapshot.epoch, True
        self._snapshots.append(snapshot)

    def _skip_to(self, position: int, read: Checksum) -> bool:
        """Returns whether the stream comes to that checksum, which is at least as far."""
        while self.position < position:
            self._read_to(min(position, self._read.samples + AHEAD))
            for _ in range(min(len(self._ahead), position - self.position)):
                self._ahead.popleft()
            self.state(self.position)
        self._read_to(read.samples)
        return any(each.checksum.matches(read) for each in self._ahead) or self._read.matches(read)

    def _read_to(self, position: int) -> None:
        while self._read.samples < position:
            due = (self._snapshots[-1].checksum.samples if self._snapshots else 0) + self._checked // 4
            until = min(position, due) if self._has_state and due > self._read.samples else position
            with self._generators.in_use():
                while self._read.samples < until and (sample := self._next()) is not _END:
                    self._read = self._read.plus(sample)
                    self._ahead.append(Item(_pickled(sample, self.origin), self._read, self._epoch))
                    self.beat()
            if self._read.samples < until:
                self._read_again()
            elif self._has_state and self._read.samples >= due:
                self._take_snapshot()

    def _next(self) -> Any:
        if self._samples is not None and (sample := next(self._samples, _END)) is not _END:
            return sample
        if self._samples is not None and self._was_loaded:
            return _END
        self._epoch += self._samples is not None
        for is_fresh in (False, True):
            # One that wraps a generator has only one pass.
            self._source = self._rebuild() if is_fresh else self._source
            self._samples = iter(self._source)
            if (sample := next(self._samples, _END)) is not _END or self._was_loaded:
                return sample
        raise ConfigError(f"task: {self.origin} gives no samples.")

    def _read_again(self) -> None:
        """At the end of a stream that was given a state: many would start again at that, and not at their start."""
        position, read = self.position, self._read
        self._begin(self._rebuild())
        if not self._skip_to(position, read):
            raise ConfigError(
                f"task: {self.origin} has given other samples after load_state_dict() than it gives from its start, "
                "so this run is no longer the one that it began as. Mend or remove its state_dict()."
            )

    def _take_snapshot(self) -> None:
        try:
            state = dump_values({"stream": self._source.state_dict(), "generators": self._generators.states})
        except (ConfigError, NotImplementedError, pickle.PicklingError, AttributeError, TypeError):
            self._has_state = False  # Skipping needs none.
        else:
            self._snapshots.append(_Snapshot(self._read, self._epoch, state))


def spooled(source: Any, limit: int | None, most: int, seed: int, origin: str) -> Spool:
    """The first `limit` samples of a stream that is scored. It reads enough to know the stream by, in any case."""
    with OwnGenerators(seed).in_use():
        spool = Spool(islice(source, most + 1 if limit is None else max(limit, AHEAD)), origin)
    if limit is None and len(spool) > most:
        raise ConfigError(
            f"task: {origin} has more than {most:,} samples, and may have no end. Set trainer.eval_samples to the "
            "number to score."
        )
    spool.keep_first(limit or len(spool))
    return spool
