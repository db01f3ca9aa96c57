"""The ways in which a script gets an engine's weights, apart from a checkpoint."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.dropin.getters import Getters
from hydraspeed.engine.state import common_state, full_state_dict
from hydraspeed.errors import CheckpointError
from hydraspeed.files import replacing
from hydraspeed.private.torch import tree_map_only


class Weights(Getters):
    module: nn.Module

    def module_state_dict(self, exclude_frozen_parameters: bool = False, **options: Any) -> dict[str, Any]:
        return self._without_frozen(self.module.state_dict(**options), exclude_frozen_parameters)

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes the weights, in the type that passes compute in. At stage 3 every rank calls this."""
        world, is_sharded = self._engine.world, self.zero_optimization_partition_weights()

        def write(state: dict[str, Any]) -> None:
            path = Path(save_dir, save_filename)
            try:
                with replacing(path) as file:
                    torch.save(state, file)
            except OSError as error:
                raise CheckpointError(f"Cannot write {path}: {error.strerror}.") from None

        if is_sharded:
            state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
            world.raise_on_all(lambda: write(state or {}) if world.rank == 0 else None)
        elif world.rank == 0:
            write(self._rounded(self.module_state_dict(exclude_frozen_parameters, keep_vars=True)))
        return True

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Private in DeepSpeed, and yet what scripts hand to `save_pretrained`. As there, it is rank 0's.

        The others get an adapter's weights, since peft would set out to gather them if it were given None.
        """
        engine, state = self._engine, common_state(self._engine)
        is_adapted = hasattr(self.module, "peft_config")
        trained = self._without_frozen(dict(state), excludes=True)
        if is_adapted:
            # peft saves them if they have been resized. Their new rows exist nowhere else.
            tables = _embeddings_of(self.module)
            trained |= {name: each for name, each in state.items() if id(each) in tables}
        state = trained if exclude_frozen_parameters else state
        kept = state if engine.world.rank == 0 else trained if is_adapted else {}
        wanted, wholes = set(map(id, kept.values())), dict[int, Tensor | None]()
        with engine.gathered() as weights:
            for each in state.values():
                if isinstance(each, Tensor) and id(each) not in wholes:
                    whole = weights[each] if engine.table.get(each) else each
                    wholes[id(each)] = self._copy_of(each, whole) if id(each) in wanted else None
        return {name: wholes.get(id(each), each) for name, each in kept.items()} or None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's state as plain tensors. Every rank calls this, and gets it."""
        return full_state_dict(self._engine)

    def _without_frozen(self, state: dict[str, Any], excludes: bool) -> dict[str, Any]:
        named = self.module.named_parameters(remove_duplicate=False)
        for name in (name for name, parameter in named if excludes and not parameter.requires_grad):
            state.pop(name, None)
        return state

    def _rounded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Tied weights stay one tensor."""
        copies = {id(each): self._copy_of(each, each) for each in state.values() if isinstance(each, Tensor)}
        return {name: copies.get(id(each), each) for name, each in state.items()}

    def _copy_of(self, tensor: Tensor, values: Tensor) -> Tensor:
        """On the host. Buffers keep their type."""
        precision = self._engine.settings.precision
        rounds = self._engine.table.get(tensor) and tensor.is_floating_point() and precision != "fp32"
        return values.detach().to("cpu", WIRE_DTYPES[precision] if rounds else values.dtype, copy=True)


def _embeddings_of(model: Any) -> set[int]:
    modules = []
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            modules.append(getattr(model, name)())
    return {id(each) for module in modules if module is not None for each in module.parameters()}


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Weights are views of one buffer, all of which would be saved with each. Tied ones stay one tensor."""
    copies: dict[object, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        key = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.detach().to(device, copy=True)
        return copies[key]

    return tree_map_only(Tensor, copy, item)
