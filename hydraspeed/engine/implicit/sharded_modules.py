"""Refuses what a script cannot do to a module whose parameters FSDP2 holds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.engine.model.hooks import Hooks, eager
from hydraspeed.engine.parallel.fsdp.lockstep import Lockstep
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter


def guard_modules(
    model: nn.Module, parameters: Sequence[ShardedParameter], lockstep: Lockstep, hooks: Hooks
) -> None:
    owned: dict[nn.Module, dict[str, ShardedParameter]] = defaultdict(dict)
    for parameter in parameters:
        for module, name in parameter.slots:
            owned[module][name] = parameter
    for module in model.modules():
        if first := next((owned[each] for each in module.modules() if each in owned), None):
            refuse = partial(_refuse_copy, next(iter(first.values())), lockstep)
            hooks.replace(module, "__deepcopy__", refuse)
            hooks.replace(module, "__reduce_ex__", refuse)
    for module, own in owned.items():
        hooks.replace(module, "_apply", partial(_convert_the_rest, module, own, lockstep))
        hooks.keep(module.register_load_state_dict_pre_hook(partial(_refuse_assigning, own, lockstep)))


@eager
def require_in_place(parameters: Sequence[ShardedParameter], lockstep: Lockstep) -> None:
    """FSDP would put its own parameter back, without a word."""
    for parameter in parameters:
        for module, name in parameter.slots:
            if (
                found := module._parameters.get(name)
            ) is not parameter.sharded and found is not parameter.gathered:
                lockstep.refuse(_replaced(parameter))


def _replaced(parameter: ShardedParameter) -> str:
    return (
        f"At ZeRO stage 3, the parameter {parameter.entry.name} cannot be replaced, removed or reparametrised. Do "
        "that before initialize(), or copy new values into it. torch.func.functional_call needs stage 2."
    )


def _refuse_copy(parameter: ShardedParameter, lockstep: Lockstep, *_: object) -> None:
    lockstep.refuse(
        f"At ZeRO stage 3 a module cannot be copied or pickled, since {parameter.entry.name} lies in shards. Copy it "
        "before initialize(), or load engine.full_state_dict() into a new one."
    )


def _refuse_assigning(own: dict[str, ShardedParameter], lockstep: Lockstep, *arguments: Any) -> None:
    _, _, _, metadata, *_ = arguments
    if metadata.get("assign_to_params_buffers"):
        lockstep.refuse(_replaced(next(iter(own.values()))))


def _convert_the_rest(
    module: nn.Module,
    own: dict[str, ShardedParameter],
    lockstep: Lockstep,
    fn: Callable[[Tensor], Tensor],
    recurse: bool = True,
) -> nn.Module:
    """`model.to(device)` after initialize() is a common habit, and harmless if the model is there already."""
    parameter = next(iter(own.values()))
    before = torch.empty(0, dtype=parameter.gathered.dtype, device=parameter.gathered.device)
    if (after := fn(before)).dtype != before.dtype or after.device != before.device:
        lockstep.refuse(
            f"At ZeRO stage 3, {parameter.entry.name} cannot become {after.dtype} on {after.device}. Convert a new "
            "model that has loaded engine.full_state_dict()."
        )
    kept = {name: module._parameters[name] for name in own}
    module._parameters.update(dict.fromkeys(own))
    try:
        nn.Module._apply(module, fn, recurse)
    finally:
        module._parameters.update(kept)
    return module
