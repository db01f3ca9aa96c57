"""The types of the honoured keys, and what they mean for the engine."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hydraspeed.config.base import Amount, Count, Number, Positive, Section, WireType, type_name, validate
from hydraspeed.config.engine import CommSettings, EngineSettings, LossScaleSettings
from hydraspeed.dropin.config.keys import classify_keys
from hydraspeed.dropin.config.optimizer import OptimizerRecipe, Rate, read_optimizer
from hydraspeed.dropin.config.scheduler import Schedule, TorchSchedule, read_scheduler
from hydraspeed.errors import ConfigError

Precision = Literal["fp32", "bf16", "fp16"]


class _Offload(Section):
    device: Literal["none", "cpu"] = "none"


class _Zero(Section):
    stage: Annotated[Count, Field(le=3)] = 0
    offload_optimizer: _Offload = _Offload()
    offload_param: _Offload = _Offload()
    cpu_offload: bool = False
    cpu_offload_param: bool = False
    overlap_gather: bool | None = None
    delta_gather: bool = False
    # Their defaults turn them off, and so does 0.
    zero_hpz_partition_size: Count = 1
    mics_shard_size: Annotated[int, Number, Field(ge=-1)] = -1


class _Switch(Section):
    enabled: bool = False


class _Fp16(_Switch):
    # 0: dynamic.
    loss_scale: Rate = 0.0
    initial_scale_power: Annotated[Count, Field(le=127)] = 16
    loss_scale_window: Positive = 1000
    hysteresis: Count = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Rate = 1.0


class _Autocast(_Switch):
    dtype: Annotated[Literal["bf16", "fp16"] | None, BeforeValidator(lambda kind: type_name(str(kind)))] = (
        None
    )


class _Named(Section):
    type: str | None = None
    params: dict[str, Any] = Field(default_factory=dict)


class _Keys(Section):
    train_batch_size: Positive | None = None
    train_micro_batch_size_per_gpu: Positive | None = None
    gradient_accumulation_steps: Positive | None = None
    gradient_clipping: Rate | None = 1.0
    # As text, because a dict may hold torch.float16 itself.
    communication_data_type: Annotated[WireType, BeforeValidator(str)] = "auto"
    communication_algorithm: Literal["auto", "scaled", "allreduce"] = "auto"
    reduce_bucket_mb: Amount | None = None
    prescale_gradients: bool = False
    gradient_predivide_factor: Amount = 1.0
    fp32_allreduce: bool = False
    allreduce_always_fp32: bool = False
    allreduce_always_fp16: bool = False
    dataloader_drop_last: bool = False
    half_weights: bool | None = None
    deterministic_mode: bool = False
    zero_optimization: _Zero = _Zero()
    fp16: _Fp16 = _Fp16()
    bf16: _Switch = _Switch()
    torch_autocast: _Autocast = _Autocast()
    # None of its keys is honoured.
    data_types: Section = Section()
    optimizer: _Named = _Named()
    scheduler: _Named = _Named()


@dataclass(frozen=True)
class DeepSpeedConfig:
    size: int | None
    mbs: int | None
    gas: int | None
    engine: EngineSettings
    # Apart, since the model may yet decide the precision.
    half_weights: bool | None
    # Whether DeepSpeed would convert the model.
    is_half: bool
    overlap: bool | None
    delta_gather: bool
    optimizer: OptimizerRecipe | None
    scheduler: Schedule | TorchSchedule | None
    drop_last: bool
    deterministic: bool
    # Full names of keys.
    without_effect: tuple[str, ...]
    auto: tuple[str, ...]
    foreign: tuple[str, ...]
    # All that was written.
    values: dict[str, Any]

    def has_half_weights(self, by_default: bool) -> bool:
        return by_default and self.is_half if self.half_weights is None else self.half_weights

    def shard_size(self, ranks: int) -> int | None:
        """A config for whole nodes is often tried on a few ranks first, which are then one group."""
        size = self.engine.shard_size
        if isinstance(size, int) and size % ranks and ranks % size:
            raise ConfigError(
                f"zero_optimization: a zero_hpz_partition_size or mics_shard_size of {size} does not divide the "
                f"{ranks} ranks into groups."
            )
        return min(size, ranks) if isinstance(size, int) else None

    def mbs_and_gas(self, ranks: int) -> tuple[int, int]:
        size, mbs, gas = self.size, self.mbs, self.gas
        gas = gas or (max(1, size // (mbs * ranks)) if size and mbs else 1)
        mbs = mbs or (max(1, size // (gas * ranks)) if size else 1)
        if size not in (None, mbs * gas * ranks):
            raise ConfigError(
                f"train_batch_size: {size} is not train_micro_batch_size_per_gpu × "
                f"gradient_accumulation_steps × ranks ({mbs} × {gas} × {ranks} = {mbs * gas * ranks})."
            )
        return mbs, gas


def interpret(values: dict[str, Any]) -> DeepSpeedConfig:
    sifted = classify_keys(values)
    keys, idle = validate(_Keys, sifted.honoured), list(sifted.without_effect)
    engine = EngineSettings(
        clip_norm=keys.gradient_clipping or None,
        comm=_comm(keys, idle),
        stage=keys.zero_optimization.stage,
        shard_size=_shard_size(keys.zero_optimization, idle),
        offload=_offload(keys.zero_optimization, idle),
        precision=_precision(keys),
        overlap=bool(keys.zero_optimization.overlap_gather),
        loss_scale=_loss_scale(keys.fp16),
    )
    for name, block in (("optimizer", keys.optimizer), ("scheduler", keys.scheduler)):
        if block.params and block.type is None:
            raise ConfigError(f"{name}.type: a value is required.")
    optimizer, scheduler = None, None
    if keys.optimizer.type is not None:
        optimizer = read_optimizer(keys.optimizer.type, keys.optimizer.params)
    if keys.scheduler.type is not None:
        auto_peak = "scheduler.params.warmup_max_lr" in sifted.auto
        scheduler = read_scheduler(keys.scheduler.type, keys.scheduler.params, auto_peak)
    return DeepSpeedConfig(
        size=keys.train_batch_size,
        mbs=keys.train_micro_batch_size_per_gpu,
        gas=keys.gradient_accumulation_steps,
        engine=engine,
        half_weights=keys.half_weights,
        is_half=keys.fp16.enabled or keys.bf16.enabled,
        overlap=keys.zero_optimization.overlap_gather,
        delta_gather=keys.zero_optimization.delta_gather,
        optimizer=optimizer,
        scheduler=scheduler,
        drop_last=keys.dataloader_drop_last,
        deterministic=keys.deterministic_mode,
        without_effect=tuple(idle),
        auto=tuple(sifted.auto),
        foreign=tuple(sifted.foreign),
        values=values,
    )


def _comm(keys: _Keys, idle: list[str]) -> CommSettings:
    asked = {"communication_data_type": keys.communication_data_type}
    for name in ("fp32_allreduce", "allreduce_always_fp32", "allreduce_always_fp16"):
        if getattr(keys, name):
            asked[name] = "fp32" if "32" in name else "fp16"
    asked = {name: kind for name, kind in asked.items() if kind != "auto"}
    if len(set(asked.values())) > 1:
        raise ConfigError(f"{' and '.join(asked)} ask for different types. Keep communication_data_type.")
    factor = keys.gradient_predivide_factor
    if keys.prescale_gradients and factor != 1:
        idle.append("gradient_predivide_factor")
        factor = 1.0
    divides_first = keys.prescale_gradients or factor != 1
    if divides_first and keys.communication_algorithm == "scaled":
        key = "prescale_gradients" if keys.prescale_gradients else "gradient_predivide_factor"
        raise ConfigError(
            f"{key}: belongs to the allreduce algorithm, and communication_algorithm is scaled."
        )
    comm = {
        "dtype": next(iter(asked.values()), "auto"),
        "bucket_mb": keys.reduce_bucket_mb,
        "algorithm": "allreduce" if divides_first else keys.communication_algorithm,
        "prescale": keys.prescale_gradients,
        "predivide_factor": factor,
    }
    return validate(CommSettings, comm)


def _shard_size(zero: _Zero, idle: list[str]) -> int | None:
    least = {"zero_hpz_partition_size": 2, "mics_shard_size": 1}
    asked = {
        f"zero_optimization.{key}": getattr(zero, key) for key in least if getattr(zero, key) >= least[key]
    }
    if len(set(asked.values())) > 1:
        raise ConfigError(f"{' and '.join(asked)} ask for shard groups of different sizes. Keep one.")
    if not zero.stage:
        idle += asked
    return next(iter(asked.values()), None) if zero.stage else None


def _offload(zero: _Zero, idle: list[str]) -> bool:
    """DeepSpeed ignores the offload of what the stage does not shard."""
    offload = False
    for name, asked, first_stage in (
        ("offload_optimizer", zero.cpu_offload or zero.offload_optimizer.device == "cpu", 1),
        ("offload_param", zero.cpu_offload_param or zero.offload_param.device == "cpu", 3),
    ):
        if asked and zero.stage < first_stage:
            idle.append(f"zero_optimization.{name}")
        offload |= asked and zero.stage >= first_stage
    return offload


def _precision(keys: _Keys) -> Precision:
    asked: dict[str, Precision] = {}
    if keys.fp16.enabled:
        asked["fp16"] = "fp16"
    if keys.bf16.enabled:
        asked["bf16"] = "bf16"
    if keys.torch_autocast.enabled:
        if keys.torch_autocast.dtype is None:
            raise ConfigError("torch_autocast.dtype: a value is required. Choices: bfloat16, float16.")
        asked["torch_autocast"] = keys.torch_autocast.dtype
    if len(set(asked.values())) > 1:
        raise ConfigError(f"{' and '.join(asked)} are enabled together, with different types. Keep one.")
    return next(iter(asked.values()), "fp32")


def _loss_scale(fp16: _Fp16) -> LossScaleSettings:
    return LossScaleSettings(
        initial=fp16.loss_scale or 2.0**fp16.initial_scale_power,
        dynamic=not fp16.loss_scale,
        window=fp16.loss_scale_window,
        hysteresis=max(1, fp16.hysteresis),
        consecutive_hysteresis=fp16.consecutive_hysteresis,
        minimum=fp16.min_loss_scale,
    )
