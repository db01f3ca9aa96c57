"""What a script can tell from a parameter alone: its engine, and the attributes that DeepSpeed's stage 3 sets."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.implicit.fsdp import WatchedFSDP
from hydraspeed.engine.parameters import Entry

# Each with a number that is the same on all ranks.
engines: WeakKeyDictionary[ImplicitEngine, int] = WeakKeyDictionary()
_numbers, _engine_numbers = itertools.count(), itertools.count()


class ZeroParamStatus(Enum):
    AVAILABLE = auto()
    NOT_AVAILABLE = auto()
    INFLIGHT = auto()


def mark(parameter: Tensor) -> None:
    """Scripts gather only what has these. `ds_id` rises in the same order on all ranks."""
    vars(parameter).update(
        ds_id=next(_numbers),
        ds_status=ZeroParamStatus.NOT_AVAILABLE,
        ds_numel=parameter.numel(),
        ds_shape=parameter.shape,
    )


def is_zero_param(parameter: object) -> bool:
    return isinstance(parameter, Tensor) and hasattr(parameter, "ds_id")


def register(engine: ImplicitEngine) -> None:
    engines[engine] = next(_engine_numbers)
    if engine.settings.stage == 3:
        for entry in engine.table:
            mark(entry.parameter)
            own = entry.shards[0].weight if entry.shards else entry.parameter.new_empty(0)
            vars(entry.parameter)["ds_tensor"] = entry.parameter.detach() if entry.shards is None else own


def owner_of(parameter: Tensor) -> tuple[ImplicitEngine, Entry] | None:
    found = ((engine, engine.table.get(parameter)) for engine in engines if engine.close.alive)
    return next(((engine, entry) for engine, entry in found if entry), None)


def whole_model(model: nn.Module) -> AbstractContextManager[None]:
    """Inside, each rank may run it by itself, without gradients. Every rank calls this."""
    owners = (owner[0] for owner in map(owner_of, model.parameters()) if owner)
    fsdp = next((each.assignment.fsdp for each in owners), None)
    return fsdp.whole_model() if isinstance(fsdp, WatchedFSDP) else nullcontext()
