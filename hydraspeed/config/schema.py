"""The types of the keys in conf/, where their defaults and meanings stand."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PrivateAttr, model_validator

from hydraspeed.config.base import Amount, Count, Number, Positive, Section, type_name
from hydraspeed.config.batch import BatchPlan, plan_batch
from hydraspeed.config.engine import CommSettings, EngineSettings, ShardSize
from hydraspeed.config.given_task import GivenTask
from hydraspeed.config.launch import LaunchSettings, launch_of_kind
from hydraspeed.config.support import UnsupportedError

Fraction = Annotated[float, Field(ge=0, le=1), Number]


def _names_a_class(node: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(node.get("_target_"), str):
        raise ValueError("needs a _target_ key that names a class, such as my_module.MyClass.")
    return node


def _size_or_auto(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"must be a whole number above 0, or auto, not {value!r}.")
    return value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


def _with_its_own_keys(launch: LaunchSettings) -> dict[str, Any]:
    return launch.model_dump()


Target = Annotated[dict[str, Any], AfterValidator(_names_a_class)]


class BatchSettings(Section):
    size: Annotated[Positive, Field(le=1 << 26)] | None
    mbs: Annotated[int | Literal["auto"] | None, BeforeValidator(_size_or_auto)]
    gas: Annotated[Positive, Field(le=1 << 20)] | None
    group_size: Positive | None
    balance: bool

    @model_validator(mode="after")
    def _tuning_chooses_gas(self) -> Self:
        if self.mbs == "auto" and self.gas is not None:
            raise ValueError("batch.mbs=auto chooses batch.gas too. Leave one of the two out.")
        return self

    @property
    def undo_gas(self) -> list[str]:
        """For a command that sets another mbs: a gas from a config file would no longer add up."""
        return [] if self.gas is None else ["batch.gas=null"]

    def plan(self, ranks: int) -> BatchPlan:
        mbs = None if self.mbs == "auto" else self.mbs
        return plan_batch(self.size, mbs, self.gas, ranks, self.group_size)


class BackwardSettings(Section):
    retain_graph: bool
    recompute: bool
    recompute_fraction: Fraction
    combine: Literal["sum", "pcgrad"]
    clip_norm: Amount | None
    skip_spikes: Annotated[Amount, Field(gt=1)] | None
    loss_weights: dict[str, Annotated[float, Field(allow_inf_nan=False), Number]]

    @model_validator(mode="after")
    def _pcgrad_needs_each_gradient(self) -> Self:
        if self.combine == "pcgrad" and not self.retain_graph:
            raise ValueError(
                "backward.combine=pcgrad needs backward.retain_graph=true. backward=pcgrad sets both."
            )
        return self

    @property
    def recomputed_share(self) -> float:
        return self.recompute_fraction if self.recompute else 0.0


class ScheduleSettings(Section):
    shape: Literal["cosine", "linear", "constant", "wsd"]
    warmup_steps: Count
    decay_steps: Count | None = None
    final_ratio: Fraction

    @model_validator(mode="after")
    def _constant_does_not_decay(self) -> Self:
        if self.shape == "constant" and self.final_ratio != 1:
            raise ValueError("schedule.final_ratio has no effect with schedule=constant.")
        if self.shape != "wsd" and self.decay_steps is not None:
            raise ValueError("schedule.decay_steps has no effect without schedule=wsd.")
        return self


class AutotuneSettings(Section):
    search: Literal["grid", "fast"] | None
    sizes: Literal["balanced", "capped"]
    sweep: list[str]
    prune: bool
    count: Positive | None
    min_mbs: Positive
    max_mbs: Positive | None
    max_trials: Annotated[Positive, Field(ge=2)]
    plateau: Fraction
    memory_limit_mb: Amount | None
    trial_timeout_s: Amount
    max_gradient_error: Annotated[float, Field(ge=0), Number]
    then_train: bool

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_mbs is not None and self.min_mbs > self.max_mbs:
            raise ValueError(f"autotune.min_mbs={self.min_mbs} is above autotune.max_mbs={self.max_mbs}.")
        if (self.sizes == "capped") != (self.count is not None):
            raise ValueError("autotune.count belongs to autotune=capped, which needs it.")
        return self


class SearchSettings(Section):
    method: Literal["halving"] | None
    factor: Annotated[Positive, Field(ge=2, le=1000)]
    trials: Annotated[Positive, Field(ge=2, le=1000)] | None


class ZeroSettings(Section):
    stage: Annotated[Count, Field(le=3)]
    shard_size: ShardSize
    offload: Annotated[
        Literal["cpu"] | None, BeforeValidator(lambda value: None if value in ("none", False) else value)
    ]
    overlap: bool
    delta_gather: bool


class DataSettings(Section):
    workers: Count
    weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False), Number]]


class TrainerSettings(Section):
    steps: Positive
    epochs: Amount | None
    tokens: Amount | None
    log_every: Positive
    eval_every: Count | None
    eval_first: bool
    eval_samples: Count | None
    monitor: Annotated[str, Field(min_length=1)]
    monitor_mode: Literal["min", "max"]
    patience: Positive | None
    profile: bool


class CheckpointSettings(Section):
    every: Count | None
    keep: Positive | None
    best: bool


class InitSettings(Section):
    # Absolute, so that the same command from another folder is not taken for the same run.
    path: (
        Annotated[
            str, Field(min_length=1), AfterValidator(lambda text: str(Path(text).expanduser().absolute()))
        ]
        | None
    )
    load: Literal["weights", "all"]

    @model_validator(mode="after")
    def _load_needs_a_path(self) -> Self:
        if self.path is None and self.load != "weights":
            raise ValueError(f"init.load={self.load} has no effect without init.path.")
        return self


class EmaSettings(Section):
    decay: Annotated[Fraction, Field(lt=1)] | None


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    entity: str | None
    name: str | None
    group: str | None
    # W&B's own limit.
    tags: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=64)]] | None, BeforeValidator(_as_list)
    ]
    notes: str | None


class Revision(NamedTuple):
    """What `task.revision` was, and the commit that it stood for."""

    model: str
    asked: str | None
    commit: str


class Settings(Section):
    task: Target
    optim: Target
    schedule: ScheduleSettings
    batch: BatchSettings
    backward: BackwardSettings
    comm: CommSettings
    zero: ZeroSettings
    precision: Annotated[Literal["fp32", "bf16", "fp16", "auto"], BeforeValidator(type_name)]
    half_weights: bool
    compile: bool
    autotune: AutotuneSettings
    search: SearchSettings
    launch: Annotated[LaunchSettings, BeforeValidator(launch_of_kind), PlainSerializer(_with_its_own_keys)]
    data: DataSettings
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    init: InitSettings
    ema: EmaSettings
    wandb: WandbSettings
    seed: Annotated[Count, Field(lt=1 << 63)]
    output_dir: str
    _given_task: GivenTask | None = None
    _left_out: dict[str, Any] = PrivateAttr(default_factory=dict)
    _revision: Revision | None = None

    @property
    def revision(self) -> Revision | None:
        return self._revision

    def with_revision(self, revision: Revision) -> Self:
        copy = self.model_copy(update={"task": self.task | {"revision": revision.commit}})
        copy._revision = revision
        return copy

    @property
    def left_out(self) -> dict[str, Any]:
        """Keys that the user has not given, and that a run may settle otherwise: with the values they got."""
        return self._left_out

    def with_left_out(self, values: dict[str, Any]) -> Self:
        copy = self.model_copy()
        copy._left_out = values
        return copy

    @property
    def given_task(self) -> GivenTask | None:
        """In place of building what `task` names."""
        return self._given_task

    def with_given_task(self, task: GivenTask | None) -> Self:
        copy = self.model_copy()
        copy._given_task = task
        return copy

    def on_devices(self, have_bf16: bool) -> Self:
        """With the outcome of `precision=auto`."""
        if self.precision != "auto":
            return self
        if have_bf16:
            is_half = self.half_weights or "half_weights" in self.left_out
            return self.with_values({"precision": "bf16", "half_weights": is_half})
        if self.zero.delta_gather:
            raise UnsupportedError(
                "zero.delta_gather needs half weights, and here precision=auto means fp32."
            )
        return self.with_values({"precision": "fp32", "half_weights": False})

    def for_engine(self) -> EngineSettings:
        """Refuses settings that do not go together. Until the devices are known, they may have bf16."""
        if self.precision == "auto":
            return self.on_devices(have_bf16=True).for_engine()
        if self.backward.recompute_fraction != 1 and not self.backward.recompute:
            raise UnsupportedError("backward.recompute_fraction needs backward.recompute=true.")
        return EngineSettings(
            clip_norm=self.backward.clip_norm,
            skip_spikes=self.backward.skip_spikes,
            comm=self.comm,
            stage=self.zero.stage,
            shard_size=self.zero.shard_size,
            offload=self.zero.offload is not None,
            precision=self.precision,
            half_weights=self.half_weights,
            overlap=self.zero.overlap,
            delta_gather=self.zero.delta_gather,
            ema_decay=self.ema.decay,
        )

    def without_idle_keys(self) -> Self:
        """For a variant of the user's settings, in which some of the keys no longer apply."""
        zero, fraction = self.zero, self.backward.recompute_fraction if self.backward.recompute else 1.0
        is_half = self.on_devices(have_bf16=True).half_weights
        return self.with_keys("backward", recompute_fraction=fraction).with_keys(
            "zero",
            shard_size=zero.shard_size if zero.stage else None,
            delta_gather=zero.delta_gather and is_half and zero.stage in (1, 2),
        )

    def with_keys(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_values(self, values: dict[str, Any]) -> Self:
        """By keys such as optim.lr."""
        settings = self
        for key, value in values.items():
            section, _, name = key.partition(".")
            if not name:
                settings = settings.model_copy(update={key: value})
            elif section == "optim":
                settings = settings.model_copy(update={section: settings.optim | {name: value}})
            else:
                settings = settings.with_keys(section, **{name: value})
        return settings

    def with_batch(self, size: int, mbs: int) -> Self:
        return self.with_keys("batch", size=size, mbs=mbs, gas=None)
