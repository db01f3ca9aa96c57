"""What a run's checkpoint keeps beside the engine's state."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydraspeed.data.signature import Described
    from hydraspeed.engine.checkpoint.reader import Checkpoint


@dataclass
class TrainerState:
    """The defaults are for a checkpoint that a script has saved. None is what is not known."""

    # Each training set's length and signature, and its share of the samples.
    sources: "Described | None" = None
    shares: dict[str, int] = field(default_factory=lambda: {"": 1})
    held_out: "Described | None" = None
    reading: dict[str, Any] = field(default_factory=dict)
    # By name: see data/stream.py.
    streams: dict[str, Any] = field(default_factory=dict)
    samples_read: int | None = None
    tokens: float | None = None
    tokens_origin: str = "0"
    provenance: dict[str, Any] = field(default_factory=dict)
    # The frozen weights that an own task's checkpoint leaves out: see rebuilt.py.
    rebuilt: dict[str, Any] = field(default_factory=dict)
    # The checksum of the weights that the run began with, and what they gave for each sample: see preparation.py.
    reference: dict[str, Any] = field(default_factory=dict)
    # Of the task's `run`.
    run_state: bytes | None = None
    steps_and_epoch: tuple[int, int] = (0, 0)
    # Above 0 if the run took over another's step.
    began_after: int = 0
    stopped_by_task: bool = False
    monitor: dict[str, Any] | None = None
    best_checkpoint: int | None = None
    switches: dict[str, dict[str, bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "TrainerState":
        return cls(**checkpoint.values["progress"]["trainer"] or {})
