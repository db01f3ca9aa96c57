"""What a task does with the model before a step's passes: its rollout, and its reference's outputs."""

from collections.abc import Sequence
from pathlib import Path

from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import Batches, MicroBatch
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.protocol import Task
from hydraspeed.train.reference import Reference
from hydraspeed.train.rollouts import rolled_out
from hydraspeed.train.state import TrainerState
from hydraspeed.train.workload import Workload


class Preparation:
    """Every rank makes each call. For most tasks, none does anything."""

    def __init__(
        self, workload: Workload, engine: Engine, is_rehearsal: bool = False, task: Task | None = None
    ) -> None:
        """A rehearsal is for time and memory alone, and begins at once."""
        self._workload, self._engine, self._is_rehearsal = workload, engine, is_rehearsal
        self.task = task or workload.task
        self._reference = Reference(self.task, engine) if self.task.has("reference_outputs") else None
        self._checksum: int | None = None
        if is_rehearsal:
            self.begin()

    def __call__(self, micro_batches: Sequence[MicroBatch], source: Batches) -> list[MicroBatch]:
        return self.with_reference(self.rolled_out(micro_batches), source)

    def rolled_out(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        if all(each.is_collated for each in micro_batches):
            return list(micro_batches)
        with self._workload.notices.listening():
            return rolled_out(self.task, self._engine, micro_batches, self._is_rehearsal)

    def with_reference(self, micro_batches: list[MicroBatch], source: Batches) -> list[MicroBatch]:
        if self._reference is None or not micro_batches:
            return micro_batches
        return self._reference.added_to(micro_batches, None if self._is_rehearsal else source)

    def begin(self) -> None:
        """The model is now as the run begins."""
        if self._reference:
            self._reference.take_weights()
            self._checksum = None if self._is_rehearsal else self._reference.checksum()

    def store(self, settings: Settings) -> None:
        """Before the first step of a new run."""
        if self._reference and self._is_stored(settings):
            self._reference.save(Path(settings.output_dir))

    def begin_again(self, settings: Settings) -> None:
        """Before a checkpoint of that run is loaded into the model."""
        if self._reference and self._is_stored(settings):
            self._reference.load(Path(settings.output_dir))
        self.begin()

    def resume(self, state: TrainerState) -> None:
        if self._reference is None:
            return
        if state.reference.get("checksum") != self._checksum:
            raise ConfigError(
                "task: the model that this run began with, which is its reference, has changed since. Restore it, "
                "or start a new run."
            )
        if state.reference["outputs"] is not None:
            self._reference.known[self._workload.training] = state.reference["outputs"]

    def state(self) -> dict[str, object]:
        if self._reference is None:
            return {}
        return {"checksum": self._checksum, "outputs": self._reference.known.get(self._workload.training)}

    def _is_stored(self, settings: Settings) -> bool:
        """A pretrained base can be read again. What init.path names may be gone, or trained on, by then."""
        return settings.init.path is not None or not self.task.starts_pretrained
