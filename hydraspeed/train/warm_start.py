"""Gives a new run the weights, or the whole state, that `init.path` names. Every rank calls this."""

import inspect
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hydraspeed.config.schema import InitSettings
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.state import WeightSource
from hydraspeed.engine.checkpoint.weight_files import WeightFiles
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.state import live_state
from hydraspeed.errors import ConfigError
from hydraspeed.launch.rank import Rank
from hydraspeed.train.saved import open_newest
from hydraspeed.train.start import find_start
from hydraspeed.train.state import TrainerState
from hydraspeed.train.workload import Workload

_MOST_NAMES = 20


def warm_start(init: InitSettings, workload: Workload, engine: Engine, rank: Rank) -> TrainerState | None:
    """With `init.load=all`, returns the state that the trainer had saved."""
    rank.heartbeat.begin("loading init.path")
    world = rank.world
    # Rank 0's, since that run may be saving just now.
    start = world.broadcast_object(world.raise_on_all(lambda: find_start(init)))
    source: WeightSource = (
        WeightFiles(start.safetensors)
        if start.safetensors
        else open_newest(start.checkpoints, rank.events.warn, world)
    )
    where = str(source.folder)
    if isinstance(source, Checkpoint) and source.values["left_out"]:
        workload.require_same_base(state := TrainerState.of(source))
        _require_same_adapter(state.provenance, workload.provenance)
    if init.load == "weights":
        _load_what_fits(source, engine, rank, workload.omits_frozen_weights)
        rank.events.note(f"Starting from the weights in {where}")
        return None
    assert isinstance(source, Checkpoint)
    try:
        _load_all(source, engine)
    except ConfigError as error:
        raise ConfigError(
            f"init.load=all: {error} init.load=weights takes just the weights that fit."
        ) from None
    rank.events.note(f"Continuing after step {engine.steps} of {where}")
    return TrainerState.of(source)


def _require_same_adapter(then: dict[str, Any], now: dict[str, Any]) -> None:
    """Of two provenances. Earlier releases noted neither key, and did not quantize."""
    if not (then.get("base") and now.get("adapter")):
        return
    for name, key in (("alpha", "task.lora.alpha"), ("quantize", "task.quantize")):
        there, here = then.get("adapter", now["adapter"] | {"quantize": "null"})[name], now["adapter"][name]
        if there != here:
            raise ConfigError(
                f"init.path: {key} is {there} there and {here} here, so this run would not start from that model. "
                "Give the same, or export that one with --merge and name it as task.model."
            )


def _load_what_fits(source: WeightSource, engine: Engine, rank: Rank, omits_frozen: bool) -> None:
    own = {name: each for name, each in live_state(engine).items() if isinstance(each, Tensor)}
    own |= {entry.name: entry.parameter for entry in engine.table.outside()}
    theirs = source.shapes_under("model/") | source.shapes_under("outside/")
    theirs |= {name: theirs[first] for name, first in source.values["aliases"].items()}
    misshapen = [name for name in own if name in theirs and own[name].shape != theirs[name]]
    # By tensor, since one name is enough for tied weights.
    loaded = {own[name] for name in own.keys() & theirs.keys() - set(misshapen)}
    missing = [
        name
        for name in own
        if own[name] not in loaded
        and name not in (*misshapen, *source.values["extra"], *source.values["left_out"])
    ]
    extra = [name for name in theirs if name not in own]
    shapes = (
        f"{name} is {tuple(theirs[name])} there and {tuple(own[name].shape)} here" for name in misshapen
    )
    findings = {
        "Missing there, so they start anew": _listed(missing),
        "Of another shape, so they start anew": _listed(shapes),
        "Not in the model, so they are left out": _listed(extra),
    }
    details = "".join(f"\n  {label}: {names}" for label, names in findings.items() if names)
    if not any(map(engine.table.get, loaded)):
        raise ConfigError(f"init.path: no weight in {source.folder} fits the model.{details}")
    unused = Counter(tuple(theirs[name]) for name in extra)
    renamed = unused & Counter(tuple(own[name].shape) for name in missing)
    if sum(map(math.prod, renamed.elements())) > sum(each.numel() for each in loaded):
        raise ConfigError(
            f"init.path: most weights in {source.folder} have the model's shapes under other names, and would "
            f"start anew. Rename them, or load them in build_model().{details}"
        )
    if omits_frozen and any(engine.table.get(each) and not each.requires_grad for each in loaded):
        raise ConfigError(
            f"init.path: {source.folder} holds weights of the frozen base, which a LoRA run's checkpoints would not "
            "keep. Export that model, and name it as task.model."
        )
    if source.values["left_out"] and (lost := [name for name in (*extra, *misshapen) if _is_adapter(name)]):
        raise ConfigError(
            f"init.path: this run has no place for {lost[0]}, so it would not start from the model in {source.folder}. "
            "Export that one with --merge, and name it as task.model."
        )
    if details:
        rank.events.warn(f"init.path: {source.folder} and the model differ.{details}")
    Checkpointer(engine).load_weights(source, strict=False, skipped=misshapen)


def _is_adapter(name: str) -> bool:
    """LoRA's weights, or the mark of the tokens whose rows were trained with them."""
    return ".lora_" in name or name.startswith("trained_tokens_")


def _load_all(checkpoint: Checkpoint, engine: Engine) -> None:
    optimizer, checkpointer = engine.optimizer, Checkpointer(engine)
    assert optimizer is not None
    if checkpoint.values["optimizer"] is None:
        raise ConfigError(f"{checkpoint.folder} holds no optimizer.")
    # The new config's settings win. What else an optimizer keeps in its groups is state.
    arguments = {"lr", *inspect.signature(type(optimizer)).parameters} - {"params"}
    settings = [{key: group[key] for key in arguments & group.keys()} for group in optimizer.param_groups]
    checkpointer.load_weights(checkpoint)
    checkpointer.load_training_state(checkpoint)
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)


def _listed(items: Iterable[str]) -> str:
    names = list(items)
    rest = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest
