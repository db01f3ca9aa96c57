"""Lets the trainer stand in for `F.batch_norm` inside a model's layers, whose classes and state stay the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

# Gets the layer's name, the layer, the function that it calls, and that call's arguments by name.
Handler = Callable[[str, nn.Module, Callable[..., Tensor], dict[str, Any]], Tensor]

# Each function, and its argument that asks for the input's own statistics.
_SWITCHES = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}
_SIGNATURES = {function: signature(function) for function in _SWITCHES}
# A global, since autograd's own threads recompute layers.
_handler: Handler | None = None


def takes_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def watch(model: nn.Module, is_chosen: Callable[[nn.Module], bool] | None = None) -> None:
    """By default the BatchNorm layers. That has to come before blocks are compiled or recomputed."""
    for name, module in model.named_modules():
        is_new = not isinstance(module.forward, _Watched)
        if is_new and (is_chosen(module) if is_chosen else isinstance(module, _BatchNorm)):
            module.forward = _Watched(name or type(module).__name__, module)


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    """Inside, the calls of watched layers that take their input's statistics go to `handler`."""
    global _handler
    before, _handler = _handler, handler
    try:
        yield
    finally:
        _handler = before


def moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, in fp32 or wider."""
    mean, variance = _Moments.apply(values)
    return mean, variance


def normalize(call: dict[str, Any], mean: Tensor, variance: Tensor) -> Tensor:
    """`F.batch_norm` with these statistics, which get their gradient, also a second one.

    The kernel of eval mode takes statistics as constants. So they reach it once more through its weight and bias,
    in terms whose value is 1 and 0.
    """
    eps, (weight, bias) = call["eps"], (call[name] for name in ("weight", "bias"))
    scale = (variance + eps).rsqrt()
    weight = torch.ones_like(scale) if weight is None else weight.to(scale.dtype)
    shift = (mean.detach() - mean) * scale * weight
    weight, bias = weight * scale / scale.detach(), shift if bias is None else shift + bias
    return functional.batch_norm(
        call["input"], mean.detach(), variance.detach(), weight, bias, False, 0.0, eps
    )


class _Moments(torch.autograd.Function):
    """torch's own kernel for them has no backward pass, and `var_mean` would keep an fp32 copy of a half input."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(values.dtype, torch.float32)
        mean, variance = values.new_zeros(2, values.shape[1], dtype=wide)
        if values.numel():
            # The running statistics only choose the type of the result.
            mean, variance = torch.batch_norm_update_stats(values, mean, variance, 0.0)
        ctx.save_for_backward(values, mean := mean.clone())
        return mean, variance.clone()

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, by_variance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        count, shape = max(1, values.numel() // len(mean)), (-1, *[1] * (values.dim() - 2))
        slope = by_variance * (2 / count)
        gradient = torch.addcmul((by_mean / count - slope * mean).view(shape), values, slope.view(shape))
        return gradient.to(values.dtype)


class _Watched:
    """A layer's forward method."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._module, self._forward = name, module, module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _handler is None or not (self._module.training or takes_batch_statistics(self._module)):
            return self._forward(*args, **kwargs)
        return self._handled(_handler, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _handled(self, handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        with handled_by(None), _Redirect(lambda function, call: handler(self._name, module, function, call)):
            if (
                type(module).forward is nn.SyncBatchNorm.forward
            ):  # It would know nothing of groups, or of CPUs.
                return _BatchNorm.forward(module, *args, **kwargs)  # type: ignore[arg-type]
            return self._forward(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, target: Callable[[Callable[..., Tensor], dict[str, Any]], Tensor]) -> None:
        self._target = target

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SWITCHES:
            call = _SIGNATURES[function].bind(*args, **kwargs or {})
            call.apply_defaults()
            if call.arguments[_SWITCHES[function]]:
                return self._target(function, call.arguments)
        return function(*args, **kwargs or {})
