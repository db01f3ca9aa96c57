"""Reads a DeepSpeed config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from hydraspeed.config.base import Amount, Positive, Section, WireType, validate
from hydraspeed.config.engine import CommSettings, EngineSettings
from hydraspeed.errors import ConfigError
from hydraspeed.files import read_text


class _Zero(Section):
    stage: int = 0


class DeepSpeedConfig(Section):
    train_batch_size: Positive | None = None
    train_micro_batch_size_per_gpu: Positive | None = None
    gradient_accumulation_steps: Positive | None = None
    gradient_clipping: float = 1.0
    communication_data_type: WireType = "auto"
    communication_algorithm: str = "auto"
    prescale_gradients: bool = False
    gradient_predivide_factor: Amount = 1.0
    reduce_bucket_mb: Amount = 8.0
    zero_optimization: _Zero = _Zero()

    def for_engine(self, ranks: int) -> EngineSettings:
        size, mbs, gas = (
            self.train_batch_size,
            self.train_micro_batch_size_per_gpu,
            self.gradient_accumulation_steps,
        )
        gas = gas or (max(1, size // (mbs * ranks)) if size and mbs else 1)
        mbs = mbs or (max(1, size // (gas * ranks)) if size else 1)
        if size not in (None, mbs * gas * ranks):
            raise ConfigError(f"train_batch_size: {size} is not {mbs} × {gas} × {ranks} ranks.")
        if self.zero_optimization.stage:
            raise ConfigError("zero_optimization.stage: only stage 0 is supported.")
        plain = self.prescale_gradients or self.gradient_predivide_factor != 1
        comm = {
            "dtype": self.communication_data_type,
            "bucket_mb": self.reduce_bucket_mb,
            "algorithm": "allreduce" if plain else self.communication_algorithm,
            "prescale": self.prescale_gradients,
            "predivide_factor": self.gradient_predivide_factor,
        }
        return EngineSettings(mbs, gas, self.gradient_clipping or None, validate(CommSettings, comm))


def read_config(source: Mapping[str, Any] | str | os.PathLike[str]) -> DeepSpeedConfig:
    values = source if isinstance(source, Mapping) else hjson.loads(read_text(Path(source), "config"))
    return validate(DeepSpeedConfig, values)
