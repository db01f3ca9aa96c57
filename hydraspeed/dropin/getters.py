"""What DeepSpeed scripts ask an engine about itself."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.dropin.config import DeepSpeedConfig
from hydraspeed.dropin.config.answers import SETTINGS, answer, written
from hydraspeed.engine.implicit.engine import ImplicitEngine


class Getters:
    _engine: ImplicitEngine
    _mbs: int
    _gas: int
    _described: DeepSpeedConfig
    _applied: bool
    # Every rank is data-parallel.
    mp_world_size = 1
    mpu = None

    @property
    def device(self) -> torch.device:
        return self._engine.device

    @property
    def local_rank(self) -> int:
        return self._engine.world.local_rank

    @property
    def global_rank(self) -> int:
        return self._engine.world.rank

    @property
    def world_size(self) -> int:
        return self._engine.world.size

    dp_world_size = world_size

    @property
    def data_parallel_group(self) -> Any:
        return dist.group.WORLD

    @property
    def global_steps(self) -> int:
        return self._engine.steps

    @global_steps.setter
    def global_steps(self, steps: int) -> None:
        self._engine.steps = steps

    @property
    def skipped_steps(self) -> int:
        return self._engine.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, steps: int) -> None:
        self._engine.skipped_steps = steps

    @property
    def global_samples(self) -> int:
        return self.global_steps * self.train_batch_size()

    def train_batch_size(self) -> int:
        return self._mbs * self._gas * self.world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._mbs

    def gradient_accumulation_steps(self) -> int:
        return self._gas

    def zero_optimization_stage(self) -> int:
        return self._engine.settings.stage

    def fp16_enabled(self) -> bool:
        return self._engine.settings.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._engine.settings.precision == "bf16"

    def get_lr(self) -> list[float]:
        optimizer = self._engine.optimizer
        return [group["lr"] for group in optimizer.param_groups] if optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """The last step's gradient norm, before clipping."""
        return self._engine.grad_norm

    def was_step_applied(self) -> bool:
        """Whether the last call of `step` changed the weights."""
        return self._applied

    def get_type(self) -> list[Any]:
        optimizer = self._engine.optimizer
        return [group.get("type", 0.0) for group in optimizer.param_groups] if optimizer else []

    def get_mom(self) -> list[Any]:
        optimizer = self._engine.optimizer
        return (
            [group.get("betas", group.get("momentum", 0.0)) for group in optimizer.param_groups]
            if optimizer
            else []
        )

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Those in which passes compute, and gradients accumulate."""
        return WIRE_DTYPES[self._engine.settings.precision], self._engine.exchange.dtype

    def gradient_clipping(self) -> float:
        return self._engine.settings.clip_norm or 0.0

    def loss_scale(self) -> float:
        """The config's, where 0 means dynamic. The present one is `optimizer.cur_scale`."""
        return 0 if self.dynamic_loss_scale() else self._engine.settings.loss_scale.initial

    def dynamic_loss_scale(self) -> bool:
        return self._engine.settings.loss_scale.dynamic

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    is_first_weights_partition_group = zero_optimization_partition_weights

    def zero_cpu_offload(self) -> bool:
        return self._engine.settings.offload

    def optimizer_name(self) -> str | None:
        """In lower case for the optimizers that DeepSpeed builds itself, as there."""
        name: str | None = written(self._described.values, "optimizer.type")
        return name.lower() if name and name.lower() in ("adam", "adamw", "adagrad", "muon") else name

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._mbs, self._gas

    @property
    def communication_data_type(self) -> torch.dtype:
        return {**WIRE_DTYPES, "int8": torch.int8}[self._engine.settings.wire_type]


def _getter(name: str) -> Callable[[Getters], Any]:
    return lambda engine: answer(name, engine._described.values)


for _name in SETTINGS:
    setattr(Getters, _name, _getter(_name))
