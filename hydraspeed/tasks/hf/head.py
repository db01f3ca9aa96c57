"""A linear head and its cross-entropy, in chunks, so that the logits of all tokens never exist at once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.private.torch import mark_dynamic

# Logits in one chunk. A GPU needs large ones to stay busy, and a CPU pays for each fresh page.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
# A chunk's loss; and if it trains, the gradient by its logits, still to be divided by the column after it.
_Result = tuple[Tensor, Tensor, Tensor]


def cross_entropy_sum(
    hidden: Tensor, head: nn.Linear, targets: Tensor, device_type: str, compiled: bool = False
) -> Tensor:
    """`hidden` has one row for each target. The chunks have the size that suits `device_type`."""
    step = max(256, _CHUNK_LOGITS.get(device_type, 1 << 24) // len(head.weight))
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    with torch.autocast(kind, enabled=False):
        total: Tensor = _Chunked.apply(
            hidden, head.weight, head.bias, targets, dtype, torch.is_grad_enabled(), step, compiled
        )
    return total


def _in_place(logits: Tensor, bias: Tensor | None, targets: Tensor, trains: bool) -> _Result:
    """The logits become their exponentials, and then the gradient."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        wide += bias
    chosen = wide.sub_(wide.amax(dim=1, keepdim=True)).gather(1, targets)
    sums = wide.exp_().sum(dim=1, keepdim=True)
    loss = (sums.log() - chosen).sum()
    if not trains:
        return loss, logits, sums
    errors = wide.scatter_add_(1, targets, -sums)
    # Dividing the small factors spares a pass over the logits, but fp16 cannot hold a large sum.
    if wide is logits:
        return loss, errors, sums
    return loss, torch.div(errors, sums, out=logits), torch.ones_like(sums)


def _for_the_compiler(logits: Tensor, bias: Tensor | None, targets: Tensor, trains: bool) -> _Result:
    """It fuses this into one kernel, which keeps no logits in fp32."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    wide = wide if bias is None else wide + bias
    log_sums = wide.logsumexp(dim=1, keepdim=True)
    loss = (log_sums - wide.gather(1, targets)).sum()
    is_target = torch.arange(wide.shape[1], device=wide.device) == targets
    errors = ((wide - log_sums).exp() - is_target.to(wide.dtype)).to(logits.dtype) if trains else logits
    return loss, errors, torch.ones_like(log_sums)


@cache
def _compiled() -> Callable[..., _Result]:
    return torch.compile(_for_the_compiler)


def _fused(logits: Tensor, bias: Tensor | None, targets: Tensor, trains: bool) -> _Result:
    # Not views, or the compiler would also go by where they lie in their bases.
    logits, targets = logits.detach(), targets.clone()
    for each in (logits, targets):
        mark_dynamic(each, 0)
    return _compiled()(logits, bias, targets, trains)


class _Chunked(torch.autograd.Function):
    """The loss is one number, so its gradients can be had with it, up to a factor. No logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        trains: bool,
        step: int,
        compiled: bool,
    ) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        for_hidden, for_weight, for_bias = (
            torch.zeros_like(each, dtype=wide) if trains and needed and each is not None else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        total, matrix = hidden.new_zeros((), dtype=wide), weight.to(dtype)
        # One buffer for all chunks, since fresh memory costs as much as a pass over it.
        buffer = hidden.new_empty(min(step, len(targets)), len(weight), dtype=dtype)
        for start in range(0, len(targets), step):
            rows, own = hidden[start : start + step].to(dtype), targets[start : start + step, None]
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)])
            # A single row would be compiled anew.
            softmax = _fused if compiled and len(rows) > 1 else _in_place
            loss, errors, divisors = softmax(logits, bias, own, trains)
            total += loss
            if not trains:
                continue
            if for_hidden is not None:
                for_hidden[start : start + step] = errors @ matrix / divisors
            if for_weight is not None and dtype == wide:
                for_weight.addmm_(errors.T, rows / divisors)
            elif for_weight is not None:
                for_weight += errors.T @ rows
            if for_bias is not None:
                for_bias += (divisors.reciprocal().to(dtype).T @ errors)[0]
        ctx.save_for_backward(for_hidden, for_weight, for_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(each if each is None else each * factor for each in ctx.saved_tensors), *[None] * 5
