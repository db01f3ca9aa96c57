"""Between an engine's live state and a checkpoint's names.

Tensors are `model/NAME`, `outside/NAME`, `average/NAME`, `optimizer/NAME/KEY` and `random/RANK/GENERATOR`,
in full shape.
"""

import zlib
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hydraspeed.comm.world import unexpanded
from hydraspeed.engine.checkpoint.optimizer_state import capture_optimizer
from hydraspeed.engine.checkpoint.parts import Part
from hydraspeed.engine.checkpoint.randomness import capture_randomness
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.saver import State
from hydraspeed.engine.checkpoint.values import dump_values
from hydraspeed.engine.checkpoint.weight_files import WeightFiles
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.state import common_state, live_state
from hydraspeed.errors import ConfigError

WeightSource = Checkpoint | WeightFiles
# All frozen weights, none, or those of these names.
Skipped = bool | Container[str]


def capture(engine: Engine, progress: dict[str, Any], client: dict[str, Any], skip_frozen: Skipped) -> State:
    tensors: dict[str, Part] = {}
    values: dict[str, Any] = {
        "progress": progress,
        "client": client,
        "aliases": {},
        "extra": {},
        "left_out": [],
    }
    first_names: dict[Tensor, str] = {}
    skips = (lambda name: skip_frozen) if isinstance(skip_frozen, bool) else skip_frozen.__contains__
    for name, value in common_state(engine).items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            values["extra"][name] = value
        elif isinstance(value, torch.nn.Parameter) and not value.requires_grad and skips(name):
            values["left_out"].append(name)
        elif first_names.setdefault(value, name) != name:
            values["aliases"][name] = first_names[value]
        else:
            tensors[f"model/{name}"] = weight_part(engine, value)
    named = engine.model.named_parameters(remove_duplicate=False)
    values["frozen"] = [name for name, parameter in named if not parameter.requires_grad]
    tensors |= {f"outside/{entry.name}": Part.whole(entry.parameter) for entry in engine.table.outside()}
    tensors |= _average_parts(engine)
    values["optimizer"] = capture_optimizer(engine, tensors)
    own = engine.world.raise_on_all(lambda: dump_values(client))
    if len(set(engine.world.all_gather_object(zlib.crc32(own)))) > 1:
        clients = engine.world.all_gather_object(own)
        values["client_by_rank"] = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in clients]
    return State(tensors | capture_randomness(engine), engine.world.raise_on_all(lambda: dump_values(values)))


def restore_weights(
    engine: Engine, checkpoint: WeightSource, strict: bool, skipped: Container[str] = ()
) -> None:
    saved, values = checkpoint.shapes_under("model/"), checkpoint.values
    own = live_state(engine)
    stored = {*saved, *values["aliases"], *values["extra"], *values["left_out"]}
    if strict and stored != own.keys():
        raise ConfigError(
            f"The checkpoint {checkpoint.folder} is of another model. It lacks {sorted(own.keys() - stored)[:5]}, "
            f"and the model lacks {sorted(stored - own.keys())[:5]}."
        )
    sources = {name: source for name in own if (source := values["aliases"].get(name, name)) in saved}
    sources = {name: source for name, source in sources.items() if name not in skipped}
    for name, source in sources.items():
        if own[name].shape != saved[source]:
            raise ConfigError(
                f"The checkpoint {checkpoint.folder} is of another model: {name} has the shape "
                f"{tuple(saved[source])} there, and {tuple(own[name].shape)} here."
            )
    checkpoint.fill({f"model/{name}": _writable_part(engine, own[name]) for name in sources if name in saved})
    for name, source in sources.items():
        if name != source and own[name] is not own.get(source):  # Tied then, and not now.
            checkpoint.fill({f"model/{source}": _writable_part(engine, own[name])})
    if engine.settings.half_weights:
        engine.refresh_weights()
    # A module's state_dict hook may have handed out copies, which only load_state_dict can put back.
    live = {*engine.model.parameters(), *engine.model.buffers()}
    copies = {name: own[name] for name in sources if own[name] not in live} | values["extra"]
    if copies:
        engine.model.load_state_dict(copies, strict=False)
    outside = {entry.name: entry.parameter for entry in engine.table.outside()}
    kept = [name for name in checkpoint.shapes_under("outside/") if name not in skipped]
    checkpoint.fill(
        {f"outside/{name}": Part.whole(tensor) for name, tensor in outside.items() if name in kept}
    )


def restore_average(engine: Engine, checkpoint: Checkpoint) -> None:
    """After the weights, from which the average goes on where the checkpoint has none."""
    if engine.average is not None:
        saved = checkpoint.tensors_under("average/")
        engine.average.track(entry for entry in engine.table if entry.name in saved)
        checkpoint.fill(_average_parts(engine))


def _average_parts(engine: Engine) -> dict[str, Part]:
    if engine.average is None:
        return {}
    parts = {}
    for entry in engine.average.entries:
        part = Part(entry.parameter.shape)
        for values, start in engine.average.of(entry):
            part = Part.whole(values) if start is None else part.add_range(start, values)
        parts[f"average/{entry.name}"] = part
    return parts


def weight_part(engine: Engine, tensor: Tensor) -> Part:
    entry = engine.table.get(tensor)
    if entry is None or not (entry.is_dtensor or entry.has_half_weight):
        return Part.whole(tensor)
    if entry.shards is None:
        return Part.whole(entry.masters[0].tensor)
    part = Part(tensor.shape)
    for shard in entry.shards or ():
        part.add_range(shard.start, shard.weight)
    return part


def _writable_part(engine: Engine, tensor: Tensor) -> Part:
    part = weight_part(engine, tensor)
    return replace(part, views={corner: view[unexpanded(view)] for corner, view in part.views.items()})
