"""Lets a block change its inputs in place, as `nn.ReLU(inplace=True)` or `x += y` does.

FSDP passes a block views of its inputs, to learn when their gradients are done, and autograd forbids writing to
that kind of view.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hydraspeed.private.torch import is_in_func_transform, keeping_version


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def call_with_writable_inputs(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not torch.is_grad_enabled() or is_in_func_transform():
        return forward(*args, **kwargs)
    aliases: list[tuple[Tensor, Tensor, int]] = []

    def writable(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value._base is not None and value.requires_grad):
            return value
        aliases.append((value, alias := _Writable.apply(value), alias._version))
        return alias

    result = forward(*map(writable, args), **{name: writable(value) for name, value in kwargs.items()})
    for view, alias, version in aliases:
        if alias._version != version and view._base is not None:
            # The caller's tensor has the new values already. This gives it their history too.
            with keeping_version(alias):
                view._base.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(alias)
    return result
