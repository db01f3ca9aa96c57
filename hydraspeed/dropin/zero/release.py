"""Takes a model back from its stage 3 engine, for the next one. TRL scores with the policy before it trains it."""

from torch import Tensor, nn
from torch.optim import Optimizer

from hydraspeed.dropin.zero import construction
from hydraspeed.dropin.zero.marks import owner_of
from hydraspeed.engine.implicit.sharded_weights import GuardedShard
from hydraspeed.engine.parallel.fsdp.strategy import FullySharded
from hydraspeed.private.torch import undo_fully_shard


def release(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Its parameters become the user's own objects again, sharded as by `zero.Init`. Every rank calls this."""
    sharded = {each._origin.access: each for each in model.parameters() if isinstance(each, GuardedShard)}
    restored: dict[Tensor, Tensor] = {}
    for access, parameter in sharded.items():
        access.require_none_held()
        access.fsdp.reshard()
        if owner := owner_of(parameter):
            owner[0].close()
        restored |= _restore(access.fsdp)
    if optimizer is not None and restored:
        for group in optimizer.param_groups:
            group["params"][:] = [restored.get(each, each) for each in group["params"]]
        for old in [each for each in optimizer.state if each in restored]:
            optimizer.state[restored[old]] = optimizer.state.pop(old)


def _restore(fsdp: FullySharded) -> dict[Tensor, Tensor]:
    for unit in fsdp.units:
        undo_fully_shard(unit.module)
    for entry, parameter in fsdp.sharded.items():
        original, whole = parameter.original, fsdp.read(entry).clone()
        original.__class__ = nn.Parameter
        del vars(original)["_origin"]
        original.data, original.grad_dtype = whole, None
        del whole
        for module, name in parameter.slots:
            module._parameters[name] = original  # type: ignore[assignment]
        construction.shard_parameter(original)
    return {each.sharded: each.original for each in fsdp.sharded.values()}
