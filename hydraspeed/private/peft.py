"""What hydraspeed knows of the inside of peft's layers. Importing this does not import the library."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class AdaptedWeight(NamedTuple):
    # In the model without adapters.
    name: str
    layer: Any
    # Whether some tokens' rows are trained, and no low-rank factors.
    is_token_table: bool

    def merged(self, base: Tensor) -> Tensor:
        """`base` with the adapter added to it, in place. The layer stays as it was."""
        holder, leaf = self.layer.get_base_layer(), self.name.rpartition(".")[2]
        before = getattr(holder, leaf)
        setattr(holder, leaf, nn.Parameter(base, requires_grad=False))
        with torch.no_grad():
            self.layer.merge()
        merged: Tensor = getattr(holder, leaf).data
        setattr(holder, leaf, before)
        self.layer.merged_adapters.clear()
        return merged


def adapted_weights(model: nn.Module) -> Iterator[AdaptedWeight]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, BaseTunerLayer):
            leaf = getattr(layer, "parameter_name", "weight")
            yield AdaptedWeight(f"{plain_name(path)}.{leaf}", layer, path.endswith("token_adapter"))


def plain_name(name: str) -> str:
    """What a weight or a layer was called before peft wrapped it."""
    return name.replace(".token_adapter", "").replace(".base_layer", "")


def saved_name(name: str) -> str:
    """An adapter's weight, as its file has it."""
    return f"base_model.model.{name.replace('.default', '')}"


def lora_factors(model: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Each linear layer of an adapter, and whether it is the first of its two: A, and not B."""
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            yield module, name.endswith("lora_A.default")


def start_token_rows(table: Any, rows: Tensor) -> None:
    """peft copies the trained tokens' rows from the table, which has no values on the meta device."""
    if (layer := table.token_adapter).weight.is_meta:
        layer.trainable_tokens_original["default"] = rows
        layer.trainable_tokens_delta["default"] = nn.Parameter(rows.clone())
