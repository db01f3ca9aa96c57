"""The memory estimates that scripts print before they train, by the formulas of docs/reference/engine.md."""

from functools import partial

from torch import nn

from hydraspeed.engine.model.blocks import find_blocks

_GB = 1 << 30


def _from_count(
    stage: int,
    total_params: float,
    largest_layer_params: float = 0,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    ranks = num_gpus_per_node * num_nodes
    # On a GPU without and with offloading, and on its host, for each parameter.
    plain, offloaded, on_host = (
        (4 + 12 / ranks, 4.0, 16 / ranks) if stage == 2 else (16 / ranks, 0.0, 16 / ranks)
    )
    # A gathered layer and its gradient.
    layer = 8 * largest_layer_params
    host = on_host * total_params * num_gpus_per_node * additional_buffer_factor
    alone, with_host = ((each * total_params + layer) / _GB for each in (plain, offloaded))
    print(
        f"{total_params / 1e6:,.0f}M parameters with Adam, at ZeRO stage {stage} on {ranks} GPUs, before activations:\n"
        f"  no offloading: {alone:.2f} GB on each GPU\n"
        f"  offloading:    {with_host:.2f} GB on each GPU, {host / _GB:.2f} GB on each host"
    )


def _from_model(
    stage: int,
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    def count(module: nn.Module) -> int:
        return sum(each.numel() for each in module.parameters())

    blocks = [count(block) for block in find_blocks(model)]
    # What lies outside the blocks stays gathered for the whole pass.
    gathered = max(blocks, default=0) + max(0, count(model) - sum(blocks)) if stage == 3 else 0
    _from_count(stage, count(model), gathered, num_gpus_per_node, num_nodes, additional_buffer_factor)


estimate_zero2_model_states_mem_needs_all_live = partial(_from_model, 2)
estimate_zero3_model_states_mem_needs_all_live = partial(_from_model, 3)
