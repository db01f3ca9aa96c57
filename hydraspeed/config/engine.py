"""The engine's settings, whether they came from Hydra or from a DeepSpeed config."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import model_validator

from hydraspeed.config.base import Amount, Positive, Section, WireType
from hydraspeed.config.support import UnsupportedError, require_supported

# The ranks in a shard group. None: all of them.
ShardSize = Positive | Literal["node"] | None


class CommSettings(Section):
    dtype: WireType = "auto"
    bucket_mb: Amount | None = None
    algorithm: Literal["auto", "scaled", "allreduce"] = "auto"
    prescale: bool = False
    predivide_factor: Amount = 1.0

    @model_validator(mode="after")
    def _refuse_options_without_effect(self) -> Self:
        predivides = self.predivide_factor != 1
        if (self.prescale or predivides) and self.algorithm != "allreduce":
            key = "comm.prescale" if self.prescale else "comm.predivide_factor"
            raise ValueError(f"{key} needs comm.algorithm=allreduce. The scaled exchange cannot overflow.")
        if self.prescale and predivides:
            raise ValueError(
                "comm.prescale divides by the rank count, which leaves no use for comm.predivide_factor."
            )
        return self


@dataclass(frozen=True)
class LossScaleSettings:
    """For fp16. The defaults are DeepSpeed's."""

    initial: float = 2.0**16
    dynamic: bool = True
    # Good steps in a row after which the scale doubles.
    window: int = 1000
    # Overflows that it takes to halve the scale for the first time since it last grew.
    hysteresis: int = 2
    # Whether every good step restores that patience.
    consecutive_hysteresis: bool = False
    minimum: float = 1.0


@dataclass(frozen=True)
class EngineSettings:
    clip_norm: float | None = 1.0
    comm: CommSettings = field(default_factory=CommSettings)
    stage: int = 0
    shard_size: ShardSize = None
    offload: bool = False
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    half_weights: bool = False
    # Whether the update may be finished under the next forward pass.
    overlap: bool = False
    delta_gather: bool = False
    loss_scale: LossScaleSettings = LossScaleSettings()
    ema_decay: float | None = None
    skip_spikes: float | None = None

    def __post_init__(self) -> None:
        zero = {"zero.stage": self.stage, "zero.offload": "cpu" if self.offload else None}
        comm = {"comm.dtype": self.wire_type, "comm.algorithm": self.comm.algorithm}
        require_supported({"precision": self.precision, "half_weights": self.half_weights, **zero, **comm})
        if self.shard_size is not None and not self.stage:
            raise UnsupportedError(
                "zero.stage=0 shards nothing, so zero.shard_size needs zero.stage 1, 2 or 3."
            )
        if self.delta_gather and not (self.half_weights and self.stage in (1, 2)):
            raise UnsupportedError(
                "zero.delta_gather needs half weights that every rank holds whole: half_weights=true, in bf16 or "
                "fp16, at zero.stage 1 or 2."
            )

    def ranks_in_a_shard_group(self, ranks: int, ranks_per_node: int) -> int:
        size = ranks_per_node if self.shard_size == "node" else self.shard_size or ranks
        if ranks % size:
            raise UnsupportedError(
                f"zero.shard_size={self.shard_size} does not divide the {ranks} ranks into groups."
            )
        return size

    def stage_on(self, ranks_in_a_shard_group: int) -> int:
        """A group of one rank has nothing to shard, but may still offload."""
        return self.stage if ranks_in_a_shard_group > 1 or self.offload else 0

    @property
    def wire_type(self) -> str:
        return self.precision if self.comm.dtype == "auto" else self.comm.dtype
