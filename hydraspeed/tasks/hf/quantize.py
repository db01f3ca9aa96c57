"""`task.quantize=nf4`: a frozen base in 4 bits (QLoRA; Dettmers et al., 2023), on bitsandbytes' kernels.

Not its own layer, whose weight is a tensor subclass with state on the side, and repacks itself when it is evaluated.
Here a layer is one plain frozen parameter of bytes, which the engine places and leaves out like any other.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.private.transformers import layers_to_quantize
from hydraspeed.tasks.hf.layout import Weights
from hydraspeed.tasks.hf.lora_targets import stacked_experts
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.tensor_files import READ_VALUES, LazyTensor
from hydraspeed.weight_kinds import PACKED_VALUES

# So many values share a scale, which is an fp32 number. That makes 0.5625 bytes for each.
_BLOCK = 64


def wants_nf4(value: object, has_lora: bool) -> bool:
    if value is None:
        return False
    if value != "nf4":
        raise ConfigError(f"task.quantize: must be nf4 or null, not {value!r}.")
    if not has_lora:
        raise ConfigError("task.quantize freezes the base, so it needs adapters. Add task.lora.rank=16.")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ConfigError("task.quantize needs bitsandbytes. Install it with: pip install 'hydraspeed[hf]'")
    return True


class Linear4bit(nn.Module):
    def __init__(self, layer: Any) -> None:
        """On the meta device, in the place of a linear layer or a Conv1D."""
        super().__init__()
        self._is_transposed = not isinstance(layer, nn.Linear)
        self.out_features, self.in_features = layer.weight.shape[:: -1 if self._is_transposed else 1]
        values = layer.weight.numel()
        # The codes, and then the scales, at an address that suits their type.
        self._codes, self._scales_from = -(-values // 2), -(-values // 32) * 16
        size = self._scales_from + 4 * -(-values // _BLOCK)
        self.packed = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
        setattr(self.packed, PACKED_VALUES, values)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        import bitsandbytes

        if torch.is_autocast_enabled(kind := inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(kind))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        output: Tensor = bitsandbytes.matmul_4bit(inputs, *self._parts(self.packed, inputs.dtype), bias=bias)
        return output

    @property
    def weight(self) -> Tensor:
        """For a model that reads it, or its type, directly."""
        return self.unpack(self.packed)

    def pack(self, read: Callable[[], Tensor]) -> Tensor:
        """On the device that the layer has been given."""
        from bitsandbytes.functional import quantize_4bit

        weight = read().to("cpu" if self.packed.is_meta else self.packed.device)
        weight = (weight.T if self._is_transposed else weight).float().contiguous()
        codes, state = quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        gap = codes.new_zeros(self._scales_from - self._codes)
        return torch.cat([codes.flatten(), gap, state.absmax.view(torch.uint8)])

    def unpack(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(*self._parts(packed, torch.float32))
        return weight.T if self._is_transposed else weight

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _parts(self, packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import QuantState

        scales = packed[self._scales_from :].view(torch.float32)
        shape = torch.Size((self.out_features, self.in_features))
        return packed[: self._codes, None], QuantState(scales, shape, None, _BLOCK, "nf4", dtype)


def quantize(model: Any, layers: list[Any]) -> None:
    """Of a model whose weights are still in their files. Each is read and quantized when the engine places it."""
    new = {layer: Linear4bit(layer) for layer in layers}
    for layer, its_twin in new.items():
        if read := getattr(layer.weight, READ_VALUES, None):
            setattr(its_twin.packed, READ_VALUES, partial(its_twin.pack, read))
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in new:
            model.set_submodule(name, new[module])
    values, size = sum(each.weight.numel() for each in layers), sum(len(each.packed) for each in new.values())
    fact = f"{values:,} parameters in {len(layers):,} linear layers take {size / 1e6:,.1f} MB on each rank"
    if experts := sum(model.get_parameter(each).numel() for each in stacked_experts(model)):
        fact += f"\nthe experts' {experts:,} are not quantized, since bitsandbytes has no layer for them"
    notices().facts["NF4"] = fact


def as_quantized(skeleton: Any, weights: Weights) -> dict[str, LazyTensor]:
    """A base's weights, with the values that training has seen."""

    def rounded(layer: Linear4bit, weight: LazyTensor) -> Tensor:
        return layer.unpack(layer.pack(weight.read))

    changed = dict(weights)
    for name, layer in layers_to_quantize(skeleton).items():
        weight = weights[key := f"{name}.weight"]
        changed[key] = LazyTensor(weight.shape, torch.float32, partial(rounded, Linear4bit(layer), weight))
    return changed
