"""Hands a model to FSDP2, block by block, so that the device never holds more than one of them whole."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from hydraspeed.accelerator import HOST
from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.model.blocks import find_blocks
from hydraspeed.engine.model.placement import Placer, bottom_up
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter, Slot, Unit, padded_length
from hydraspeed.engine.parameters import ParameterTable
from hydraspeed.heap import HeapTrimmer

T = TypeVar("T")


class Root(nn.Module):
    """FSDP gathers weights around a module's forward. With this one that covers any use of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def shard_model(
    table: ParameterTable,
    blocks: Sequence[nn.Module] | None,
    replicated: set[Tensor],
    placer: Placer,
    exchange: Exchange,
    settings: EngineSettings,
) -> list[Unit]:
    """A unit for each block, and last the root, which has all that lies outside the blocks."""
    model, half = table.model, WIRE_DTYPES[settings.precision] if settings.half_weights else None
    # Autocast casts the inputs, and gradients are summed in fp32 by our own collective.
    precision = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
    mesh = DeviceMesh.from_group(exchange.mesh.shards.group, exchange.device.type)
    is_offloaded = settings.offload and exchange.device != HOST
    policy = CPUOffloadPolicy(pin_memory=is_offloaded) if settings.offload else OffloadPolicy()
    names = {module: name for name, module in model.named_modules()}
    attributes = (
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    )
    replicated = replicated | overlapping([*model.parameters(), *model.buffers(), *attributes])
    ignored = {
        each
        for each in model.parameters()
        if each in replicated
        or not each.dim()
        or not each.numel()
        or each.dtype not in (exchange.dtype, half)
    }
    modules = [*_self_contained(find_blocks(model) if blocks is None else blocks, model), Root(model)]
    units: list[Unit] = []
    trim_heap = HeapTrimmer()
    for module in modules:
        own = list(bottom_up(module, skip=[unit.module for unit in units]))
        trim_heap()
        placer.place(own)
        # In FSDP's order, which is also that of the gradients in its reduce-scatter.
        slots: dict[Tensor, list[Slot]] = defaultdict(list)
        for owner in own:
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                if parameter not in ignored:
                    parameter.data = parameter.data.contiguous()
                    slots[parameter].append((owner, name))
        # The root and the last block are needed again as soon as the backward pass starts.
        reshard = module not in modules[-2:]
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshard,
            mp_policy=precision,
            offload_policy=policy,
            ignored_params=ignored,
        )
        parameters = []
        for original, its_slots in slots.items():
            entry, sharded = table[original], getattr(*its_slots[0])
            start = exchange.shards.rank * padded_length(sharded.shape, exchange.shards.size)
            table.replace(entry, sharded)
            parameters.append(ShardedParameter(entry, its_slots, original, sharded, start))
            # The optimizer still holds it, so it has to give its memory up.
            original.grad, original.data = None, original.new_empty(()).expand(original.shape)
        name = names.get(module) or "the model"
        units.append(Unit(name, module, parameters, stays_gathered=not reshard, is_offloaded=is_offloaded))
    return units


def _self_contained(blocks: Sequence[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Tied weights must share one unit, so a block that shares any is left to the root."""

    def owners(root: nn.Module) -> Counter[Tensor]:
        return Counter(each for module in root.modules() for each in module.parameters(recurse=False))

    in_model = owners(model)
    nested = Counter(module for block in blocks for module in block.modules())
    return [
        block
        for block in dict.fromkeys(blocks)
        if all(in_model[each] == count for each, count in owners(block).items())
        and all(nested[module] == nested[block] for module in block.modules() if list(module.parameters()))
    ]
