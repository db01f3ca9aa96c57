"""The model as its run began, for a task's `reference_outputs`. Every rank makes each call.

Only trained weights differ from it, so under LoRA it is no second model, and a rank keeps only what it updates.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hydraspeed import ownership
from hydraspeed.data.batches import Batches, MicroBatch
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.average import MovingAverage
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.checkpoint.weight_files import WeightFiles
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import ConfigError
from hydraspeed.stored import REFERENCE, REFERENCE_MARK
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tasks.protocol import Referenced, Task
from hydraspeed.tasks.tensor_files import LazyTensor, read_safetensors, write_safetensors
from hydraspeed.train.rebuilt import fingerprint


class Reference:
    def __init__(self, task: Task, engine: Engine) -> None:
        self._task, self._engine = task, engine
        # An average that is never updated.
        self._weights = MovingAverage(1.0)
        # By data set: a row for each sample, of NaN until it is known.
        self.known: dict[Batches, Tensor] = {}

    def take_weights(self) -> None:
        """Those that the model has now."""
        self._engine.settle_weights()
        self._weights.track(self._trained())

    def checksum(self) -> int:
        """Of the model's trained weights now, whatever their shards."""
        with self._engine.gathered() as weights:
            return zlib.crc32(repr(fingerprint(weights[each.parameter] for each in self._trained())).encode())

    def save(self, run: Path) -> None:
        """The model's trained weights now, one at a time."""
        engine, entries = self._engine, self._trained()
        with engine.gathered() as weights:
            wholes = (weights[each.parameter].cpu() for each in entries)
            lazy = {
                each.name: LazyTensor(each.parameter.shape, engine.exchange.dtype, partial(next, wholes))
                for each in entries
            }

            def write() -> None:
                try:
                    if engine.world.rank == 0:
                        ownership.require_ours(run, REFERENCE)
                        (run / REFERENCE).parent.mkdir(exist_ok=True)
                        write_safetensors(run / REFERENCE, lazy, REFERENCE_MARK)
                except OSError as error:
                    raise ConfigError(f"Cannot write {run / REFERENCE}: {error.strerror}.") from None
                finally:
                    for _ in wholes:  # Each is a collective.
                        pass

            engine.world.raise_on_all(write)

    def load(self, run: Path) -> None:
        """Into the model."""
        self._engine.world.raise_on_all(partial(_require_whole, run / REFERENCE))
        Checkpointer(self._engine).load_weights(WeightFiles([run / REFERENCE]), strict=False)

    def added_to(self, micro_batches: Sequence[MicroBatch], source: Batches | None) -> list[MicroBatch]:
        """With a `source`, what is fixed is computed once for each of its samples."""
        if source is None or source.has_streams or not self._task.reference_is_fixed:
            outputs = self._outputs([each.batch for each in micro_batches])
        else:
            self._complete(micro_batches, source)
            outputs = [self.known[source][each.numbers] for each in micro_batches]
        pairs = zip(micro_batches, outputs, strict=True)
        return [each._replace(batch=Referenced(each.batch, output)) for each, output in pairs]

    def _complete(self, micro_batches: Sequence[MicroBatch], source: Batches) -> None:
        world, known = self._engine.world, self.known.get(source)
        missing = {
            number: sample
            for each in micro_batches
            for number, sample in zip(each.numbers or (), each.read, strict=True)
            if known is None or known[number].isnan().any()
        }
        size, numbers = max(len(each.read) for each in micro_batches), list(missing)
        parts = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        [passes] = map(int, world.max([len(parts)]))
        if not passes:
            return
        lists = [[missing[number] for number in part] for part in parts]
        # Stage 3 needs the same passes on all ranks.
        lists += [[micro_batches[0].read[0]]] * (passes - len(parts) if self._engine.assignment.fsdp else 0)
        outputs = zip(parts, self._outputs(list(map(self._task.collate, lists))), strict=False)
        for own in world.all_gather_object([(part, rows.detach().cpu()) for part, rows in outputs]):
            for part, rows in own:
                if len(rows) != len(part):
                    raise ConfigError(
                        f"task: reference_outputs() returned {len(rows)} rows for {len(part)} samples. With "
                        "reference_is_fixed, it must return one for each."
                    )
                if source not in self.known:
                    self.known[source] = rows.new_full((source.length, *rows.shape[1:]), torch.nan)
                self.known[source][part] = rows

    def _outputs(self, batches: list[Any]) -> list[Tensor]:
        engine = self._engine
        if new := set(self._trained()).difference(self._weights.entries):
            raise ConfigError(
                f"task: {min(each.name for each in new)} was unfrozen during the run, and reference_outputs() "
                "needs the weights that it began with. Train it from the start."
            )
        with engine.swapped(self._weights), evaluating(engine.model):
            return [
                engine.forward(
                    partial(self._task.reference_outputs, engine.model, to_device(each, engine.device))
                )
                for each in batches
            ]

    def _trained(self) -> list[Entry]:
        return [each for each in self._engine.table if each.parameter.requires_grad and not each.is_outside]


def _require_whole(path: Path) -> None:
    try:
        read_safetensors(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{path} holds the weights that this run began with, its reference, and cannot be read: {error}. "
            "Restore it."
        ) from None
