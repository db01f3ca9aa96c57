"""The command `convert`: a DeepSpeed config as an `experiment` overlay."""

import sys
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from hydraspeed.config.engine import CommSettings, LossScaleSettings
from hydraspeed.dropin.config import DeepSpeedConfig, read_config
from hydraspeed.dropin.config.scheduler import (
    TorchSchedule,
    Warmup,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
)
from hydraspeed.errors import ConfigError

_OPTIM_OPTIONS = ("adamw", "adam", "sgd", "adagrad")


@dataclass
class _Overlay:
    groups: dict[str, str | None] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    # Where the trainer will not do what DeepSpeed would.
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def set(self, group: str, **values: Any) -> None:
        if values:
            self.values.setdefault(group, {}).update(values)


def convert(path: Path) -> None:
    config, overlay = read_config(path), _Overlay()
    _engine(config, overlay)
    _optimizer(config, overlay)
    _schedule(config, overlay)
    if config.auto:
        overlay.notes.append(f'Left to the trainer, as they were "auto": {", ".join(config.auto)}.')
    if config.without_effect:
        overlay.notes.append(f"No effect on results, so left out: {', '.join(config.without_effect)}.")
    if config.foreign:
        overlay.differences.append(f"Not DeepSpeed's keys, so left out: {', '.join(config.foreign)}.")
    if config.deterministic:
        overlay.differences.append(
            "For deterministic_mode, call torch.use_deterministic_algorithms in the task."
        )
    if "autotuning" in config.without_effect:
        overlay.notes.append("To tune the micro-batch size, add --multirun autotune=fast.")
    if "activation_checkpointing" in config.without_effect:
        overlay.notes.append("For activation checkpointing, add backward=recompute.")
    # Not through the terminal's printer, which would wrap the lines.
    sys.stdout.write(_render(overlay))


def _engine(config: DeepSpeedConfig, overlay: _Overlay) -> None:
    engine, size, mbs, gas = config.engine, config.size, config.mbs, config.gas
    if size and size % ((mbs or 1) * (gas or 1)):
        raise ConfigError(
            f"train_batch_size: {size} is no multiple of train_micro_batch_size_per_gpu × "
            f"gradient_accumulation_steps, which is {mbs or 1} × {gas or 1}."
        )
    if size and mbs and gas:
        # The trainer then keeps the global batch at any rank count.
        overlay.notes.append(f"batch.gas follows from the rank count: {gas} on {size // (mbs * gas)} ranks.")
        gas = None
    elif mbs and not size and not {"train_batch_size", "gradient_accumulation_steps"} <= set(config.auto):
        gas = gas or 1
    overlay.set("batch", **{key: n for key, n in (("size", size), ("mbs", mbs), ("gas", gas)) if n})
    overlay.set("zero", stage=engine.stage, **({"offload": "cpu"} if engine.offload else {}))
    overlay.set("zero", **({"shard_size": engine.shard_size} if engine.shard_size else {}))
    overlay.values["precision"] = engine.precision
    engine = replace(engine, half_weights=bool(config.half_weights), delta_gather=config.delta_gather)
    if engine.half_weights:
        overlay.values["half_weights"] = True
    overlay.set("zero", **({"delta_gather": True} if engine.delta_gather else {}))
    overlay.set("backward", clip_norm=engine.clip_norm)
    if engine.comm.dtype != "auto":
        overlay.groups["comm"] = engine.comm.dtype
    usual = CommSettings(dtype=engine.comm.dtype)
    overlay.set("comm", **{key: value for key, value in engine.comm if value != getattr(usual, key)})
    if engine.precision == "fp16" and engine.loss_scale != LossScaleSettings():
        overlay.differences.append(
            "fp16's loss scale keys have no equivalent. The trainer's scale is dynamic, from 2^16, with a "
            "window of 1000 steps."
        )
    if config.drop_last:
        overlay.differences.append(
            "dataloader_drop_last: the trainer fills a last batch from the next epoch."
        )


def _optimizer(config: DeepSpeedConfig, overlay: _Overlay) -> None:
    recipe = config.optimizer
    if recipe is None:
        overlay.notes.append("The file names no optimizer, so the trainer's is used.")
        return
    if recipe.name == "Muon":
        arguments = dict(recipe.arguments)
        if (rate := arguments.pop("muon_lr")) != arguments.pop("adam_lr"):
            raise ConfigError(
                "optimizer.params: the trainer's Muon has one lr for both of its parts. Set only that."
            )
        recipe = replace(recipe, arguments={"lr": rate, **arguments, "match_adamw": False})
        overlay.differences.append(
            "Muon takes the matrices in the model's blocks, where DeepSpeed picks by name."
        )
    if recipe.name.lower() in (*_OPTIM_OPTIONS, "muon"):
        overlay.groups["optim"] = recipe.name.lower()
    else:
        overlay.groups["optim"] = None
        overlay.set("optim", _target_=f"torch.optim.{recipe.name}")
    for key, value in recipe.arguments.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        if not key.isidentifier() or key[0] == "_" or not all(isinstance(n, int | float) for n in items):
            raise ConfigError(f"optimizer.params.{key:.80}: must be an argument with a number or a flag.")
        if f"optimizer.params.{key}" not in config.auto:
            overlay.set("optim", **{key: items if isinstance(value, list | tuple) else value})


def _schedule(config: DeepSpeedConfig, overlay: _Overlay) -> None:
    plan = config.scheduler
    if plan is None:
        if config.optimizer is None:
            overlay.notes.append("The file names no scheduler, so the trainer's is used.")
        else:
            overlay.groups["schedule"] = "constant"
        return
    if not isinstance(plan, Warmup):
        raise ConfigError(
            f"scheduler.type: the trainer has nothing like "
            f"{plan.name if isinstance(plan, TorchSchedule) else type(plan).__name__}. Use WarmupLR, "
            "WarmupDecayLR or WarmupCosineLR, or keep your script and call hydraspeed.initialize()."
        )
    if "scheduler.params.warmup_num_steps" not in config.auto:
        overlay.set("schedule", warmup_steps=plan.warmup_num_steps)
    if isinstance(plan, WarmupCosineLR):
        overlay.groups["schedule"], start = "cosine", plan.warmup_min_ratio
        overlay.set("schedule", final_ratio=_fraction(plan.cos_min_ratio, "cos_min_ratio"))
    else:
        assert isinstance(plan, WarmupLR)
        start = _rates(plan, overlay)
    if isinstance(plan, WarmupDecayLR | WarmupCosineLR) and plan.total_num_steps:
        overlay.set("trainer", steps=plan.total_num_steps)
    if plan.warmup_type == "log":
        overlay.differences.append("The warm-up is linear, where DeepSpeed's (warmup_type) is logarithmic.")
    if start:
        overlay.differences.append(f"The warm-up starts from 0, not from {start:g}.")
    if plan.last_batch_iteration != -1:
        overlay.differences.append("last_batch_iteration: the schedule starts at its beginning.")
    overlay.differences.append(
        "The schedule runs up to two steps ahead of DeepSpeed's, which idles at first."
    )


def _rates(plan: WarmupLR, overlay: _Overlay) -> float:
    """Sets the peak and the end, and returns the rate that DeepSpeed starts from."""
    low, peak = plan.warmup_min_lr, plan.warmup_max_lr
    if isinstance(low, list) or isinstance(peak, list):
        raise ConfigError(
            "scheduler.params: the trainer takes one warmup_min_lr and one warmup_max_lr, no lists."
        )
    if peak is not None:
        if overlay.values.get("optim", {}).get("lr", peak) != peak:
            overlay.notes.append("optim.lr is warmup_max_lr, as that overrides the optimizer's lr.")
        overlay.set("optim", lr=peak)
    peak = overlay.values.get("optim", {}).get("lr")
    overlay.groups["schedule"] = "linear" if isinstance(plan, WarmupDecayLR) else "constant"
    if isinstance(plan, WarmupDecayLR) and low:
        if peak:
            overlay.set("schedule", final_ratio=_fraction(low / peak, "warmup_min_lr"))
        else:
            overlay.differences.append(f"The learning rate decays to 0, not to {low:g}.")
    return low


def _fraction(ratio: float, key: str) -> float:
    if ratio > 1:
        raise ConfigError(f"scheduler.params.{key}: the trainer's rate cannot end above its peak.")
    return ratio


def _render(overlay: _Overlay) -> str:
    comments = [
        "From DeepSpeed. Save as DIR/experiment/NAME.yaml, and add: --config-dir DIR experiment=NAME",
        *(f"DIFFERS: {text}" for text in overlay.differences),
        *overlay.notes,
    ]
    lines = ["# @package _global_"]
    for comment in comments:
        # Keys may hold anything, and YAML forbids control characters even in comments.
        printable = "".join(letter if letter.isprintable() else "?" for letter in comment)
        lines += textwrap.wrap(printable, 110, initial_indent="# ", subsequent_indent="#   ")
    defaults = [{f"override /{group}": option} for group, option in overlay.groups.items()]
    body = ({"defaults": defaults} if defaults else {}) | overlay.values
    return "\n".join(lines) + "\n" + yaml.safe_dump(body, sort_keys=False)
