"""Whatever an optimizer's own `state_dict` returns, stored by parameter name where it belongs to a parameter.

| In the state dict | In `values.pt` | Its tensors |
|---|---|---|
| a parameter's tensor | | `optimizer/NAME/KEY`, in the full shape |
| a parameter's other values | `plain` | `optimizer_nested/NAME/NUMBER` |
| all the rest | `extra`, for each rank if they differ | `optimizer_extra/RANK/NUMBER` |
"""

import zlib
from collections import defaultdict, deque
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hydraspeed.engine.checkpoint.parts import Holders, Part
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.trees import extract_tensors, merge, put_together
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.parameters import Entry, Master
from hydraspeed.errors import ConfigError

# How an optimizer computes is this run's business, not the saved one's.
_NOT_RESTORED = ("params", "param_names", "fused", "foreach", "capturable")


def capture_optimizer(engine: Engine, tensors: dict[str, Part]) -> dict[str, Any] | None:
    """Adds to `tensors`, and returns the values."""
    optimizer = engine.sharded_optimizer
    if optimizer is None:
        return None
    extra = dict(optimizer.state_dict())
    extra.pop("param_groups", None)
    state = dict(extra.pop("state", {}))
    plain: dict[str, dict[Any, Any]] = {}
    for number, entry, master in optimizer.numbered_masters():
        if isinstance(state.get(number), dict):
            plain[entry.name] = _capture_slots(state.pop(number), entry, master, tensors)
    return {
        "class": type(optimizer.inner).__name__,
        "groups": _capture_groups(engine, optimizer),
        "plain": {
            name: slots
            for own in engine.world.all_gather_object(plain)
            for name, slots in own.items()
            if slots
        },
        **_capture_extra(engine, optimizer, extra | ({"state": state} if state else {}), tensors),
    }


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> None:
    optimizer, saved = engine.sharded_optimizer, checkpoint.values["optimizer"]
    if optimizer is None or saved is None:
        return
    name, groups = type(optimizer.inner).__name__, optimizer.inner.param_groups
    if (saved["class"], len(saved["groups"])) != (name, len(groups)):
        raise ConfigError(
            f"The checkpoint {checkpoint.folder} holds {saved['class']} with {len(saved['groups'])} parameter "
            f"groups, not {name} with {len(groups)}."
        )
    own, restored = optimizer.state_dict(), _read_extra(engine, optimizer, checkpoint)
    slots = _read_slots(engine, optimizer, checkpoint)
    if "state" in own:
        restored["state"] = restored.get("state", {}) | slots
    if "param_groups" in own:
        restored["param_groups"] = [
            group | kept for group, kept in zip(own["param_groups"], saved["groups"], strict=True)
        ]
    optimizer.load_state_dict(restored)
    _undo_casts(optimizer, slots, checkpoint)


def _capture_slots(
    slots: dict[Any, Any], entry: Entry, master: Master, tensors: dict[str, Part]
) -> dict[Any, Any]:
    plain, nested = {}, list[Tensor]()
    holders: Holders = "everyone" if entry.shards is None else "replicas"
    for key, value in slots.items():
        if (
            not (isinstance(value, Tensor) and value.layout == torch.strided and isinstance(key, str))
            or "/" in key
        ):
            plain[key] = extract_tensors(value, nested)
        elif master.start is not None and value.shape == master.tensor.shape and key != "step":
            part = tensors.setdefault(f"optimizer/{entry.name}/{key}", Part(entry.parameter.shape))
            part.add_range(master.start, value)
        else:
            tensors[f"optimizer/{entry.name}/{key}"] = Part.whole(value, holders)
    for number, tensor in enumerate(nested):
        tensors[f"optimizer_nested/{entry.name}/{number}"] = Part.whole(tensor, holders)
    return plain


def _read_slots(
    engine: Engine, optimizer: ShardedOptimizer, checkpoint: Checkpoint
) -> dict[int, dict[Any, Any]]:
    """Built from the checkpoint's own list, so a parameter that has had no gradient yet still has no state."""
    stored: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, metadata in checkpoint.tensors_under("optimizer/").items():
        name, _, key = path.rpartition("/")
        stored[name][key] = metadata
    numbered, plain = optimizer.numbered_masters(), checkpoint.values["optimizer"]["plain"]
    nested = checkpoint.read_lists("optimizer_nested/", {entry.name for _, entry, _ in numbered})
    state: dict[int, dict[Any, Any]] = {}
    parts: dict[str, Part] = {}
    copies: list[tuple[Tensor, Tensor]] = []
    for number, entry, (master, start) in numbered:
        slots = put_together(plain.get(entry.name, {}), nested[entry.name], master.device)
        for key, metadata in stored[entry.name].items():
            path, dtype = f"optimizer/{entry.name}/{key}", metadata.properties.dtype
            if metadata.size != entry.parameter.shape or key == "step":
                # Each shard of a parameter counts its steps in a tensor of its own.
                slots[key] = torch.empty(metadata.size, dtype=dtype, device="cpu")
                [first] = parts.setdefault(path, Part.whole(slots[key])).views.values()
                copies.append((slots[key], first))
                continue
            slots[key] = torch.empty_like(master, dtype=dtype, requires_grad=False)
            if start is None:
                parts[path] = Part.whole(slots[key])
            else:
                parts.setdefault(path, Part(entry.parameter.shape)).add_range(start, slots[key])
        if slots:
            state[number] = slots
    checkpoint.fill(parts)
    for target, source in copies:
        target.copy_(source)
    return state


def _undo_casts(
    optimizer: ShardedOptimizer, state: dict[int, dict[Any, Any]], checkpoint: Checkpoint
) -> None:
    """torch's `load_state_dict` casts every tensor to the parameter's type, masks and counts too, and mangles text."""
    weights = checkpoint.tensors_under("model/")
    for number, entry, (master, _) in optimizer.numbered_masters():
        weight_type = weights[entry.name].properties.dtype if entry.name in weights else master.dtype
        live = optimizer.inner.state.get(master, {})
        for key, value in state.get(number, {}).items():
            if key in live and key != "step":
                live[key] = _uncast(live[key], value, weight_type)


def _uncast(live: Any, saved: Any, weight_type: torch.dtype) -> Any:
    """What has another form than it was saved in is the work of the optimizer's own loading, and stays."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        was_cast = live.shape == saved.shape and live.dtype in (torch.float32, torch.float64)
        return saved.to(live.device) if was_cast and saved.dtype != weight_type else live
    if isinstance(saved, dict) and isinstance(live, dict):
        return {
            key: _uncast(value, saved[key], weight_type) if key in saved else value
            for key, value in live.items()
        }
    if type(saved) is type(live) and isinstance(saved, list | tuple | deque) and len(saved) == len(live):
        values = [_uncast(*pair, weight_type) for pair in zip(live, saved, strict=True)]
        return deque(values, saved.maxlen) if isinstance(saved, deque) else type(saved)(values)
    return saved if isinstance(saved, str) and isinstance(live, str) else live


def _capture_groups(engine: Engine, optimizer: ShardedOptimizer) -> list[dict[str, Any]]:
    """A count that the optimizer keeps in a group may move only on the ranks that have a master in that group."""
    groups = [
        {key: value for key, value in group.items() if key not in _NOT_RESTORED}
        for group in optimizer.inner.param_groups
    ]
    numbers = [
        {key: value for key, value in kept.items() if isinstance(value, int | float)}
        if any(engine.table[parameter].masters for parameter in group["params"])
        else {}
        for kept, group in zip(groups, optimizer.inner.param_groups, strict=True)
    ]
    by_group = zip(*engine.world.all_gather_object(numbers), strict=True)
    return [group | next(filter(None, by_rank), {}) for group, by_rank in zip(groups, by_group, strict=True)]


def _capture_extra(
    engine: Engine, optimizer: ShardedOptimizer, extra: dict[str, Any], tensors: dict[str, Part]
) -> dict[str, Any]:
    world, own = engine.world, list[Tensor]()
    skeletons = world.all_gather_object(extract_tensors(extra, own))
    if not any(skeletons):
        return {}
    is_common = not optimizer.is_sharded or (
        len(set(map(repr, skeletons))) == 1 and len(set(world.all_gather_object(_checksum(own)))) == 1
    )
    if world.rank == 0 or not is_common:
        for number, tensor in enumerate(own):
            tensors[f"optimizer_extra/{world.rank}/{number}"] = Part.whole(tensor, "this rank")
    if is_common:
        return {"extra": skeletons[:1]}
    return {"extra": skeletons, "layouts": world.all_gather_object(optimizer.layout())}


def _read_extra(engine: Engine, optimizer: ShardedOptimizer, checkpoint: Checkpoint) -> dict[str, Any]:
    saved, world = checkpoint.values["optimizer"], engine.world
    skeletons = saved.get("extra", [{}])
    same_layout = saved.get("layouts") == world.all_gather_object(optimizer.layout())
    ranks = [world.rank] if same_layout else range(len(skeletons))
    tensors = checkpoint.read_lists("optimizer_extra/", set(map(str, ranks)))
    try:
        return dict(
            reduce(
                merge, (put_together(skeletons[rank], tensors[str(rank)], engine.device) for rank in ranks)
            )
        )
    except ValueError:
        raise ConfigError(
            f"In the checkpoint {checkpoint.folder}, {saved['class']} has state under {sorted(skeletons[0])} that "
            f"differs between ranks and belongs to no parameter. Resume on {len(skeletons)} ranks at the stage that "
            "saved it, or pass load_optimizer_states=False."
        ) from None


def _checksum(tensors: list[Tensor]) -> tuple[int, ...]:
    raw = (tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for tensor in tensors)
    return tuple(zlib.crc32(each.numpy().data) for each in raw)
