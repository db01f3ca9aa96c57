"""A model's state by name, as a checkpoint or a script reads it. Every rank makes each call.

Buffers such as running statistics differ between ranks. As under DistributedDataParallel, rank 0's count.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hydraspeed.engine.engine import Engine


def broadcast_buffers(engine: Engine) -> None:
    _from_first_rank(engine, dict(engine.model.named_buffers()))


def live_state(engine: Engine) -> dict[str, Any]:
    """The model's own tensors, to be read or written."""
    engine.settle_weights()
    return engine.model.state_dict(keep_vars=True)


def common_state(engine: Engine) -> dict[str, Any]:
    """The same, with rank 0's names and buffers."""
    state = live_state(engine)
    names = engine.world.broadcast_object(list(state))
    buffers = {
        name: each for name, each in state.items() if isinstance(each, Tensor) and not engine.table.get(each)
    }
    state |= _from_first_rank(engine, buffers)
    return {name: state.get(name) for name in names}


def full_state_dict(engine: Engine) -> dict[str, Any]:
    """At stage 3 on the CPU, since the whole model may not fit on the device."""
    state = common_state(engine)
    with engine.gathered() as weights:
        for name, value in state.items():
            if isinstance(value, Tensor):
                whole = weights[value] if engine.table.get(value) else value.detach().clone()
                state[name] = whole.cpu() if engine.assignment.fsdp else whole
    return state


def _from_first_rank(engine: Engine, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rank 0's tensors. They overwrite this rank's, unless that has another form, as a cache that grows may."""
    forms = {name: (each.shape, each.dtype, each.layout, each.is_cpu) for name, each in own.items()}
    first: dict[str, Tensor] = {}
    for name, form in engine.world.broadcast_object(forms).items():
        shape, dtype, layout, on_host = form
        device = "cpu" if on_host else engine.device
        if layout != torch.strided:
            first[name] = engine.world.broadcast_object(own[name].cpu() if name in own else None).to(device)  # type: ignore[union-attr]
        else:
            first[name] = (
                own[name] if forms.get(name) == form else torch.empty(shape, dtype=dtype, device=device)
            )
            engine.world.broadcast([first[name]])
    return first
