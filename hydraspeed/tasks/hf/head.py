"""A linear head and its cross-entropy, in chunks, so that the logits of all tokens never exist at once."""

from typing import Any

import torch
from torch import Tensor, nn

# Logits in one chunk. A GPU needs large ones to stay busy, and a CPU pays for each fresh page.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


def cross_entropy_sum(hidden: Tensor, head: nn.Linear, targets: Tensor, device_type: str) -> Tensor:
    """`hidden` has one row for each target. The chunks have the size that suits `device_type`."""
    step = max(256, _CHUNK_LOGITS.get(device_type, 1 << 24) // len(head.weight))
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    with torch.autocast(kind, enabled=False):
        total: Tensor = _Chunked.apply(
            hidden, head.weight, head.bias, targets, dtype, torch.is_grad_enabled(), step
        )
    return total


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
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)]).to(wide)
            if bias is not None:
                logits += bias
            # In place from here on: logits, then their exponentials, then the gradient by the logits.
            chosen = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, own)
            sums = logits.exp_().sum(dim=1, keepdim=True)
            total += (sums.log() - chosen).sum()
            if not trains:
                continue
            errors, divisors = logits.scatter_add_(1, own, -sums), sums
            # Dividing the small factors spares a pass over the logits, but fp16 cannot hold a large sum.
            if dtype != wide:
                errors, divisors = torch.div(errors, sums, out=buffer[: len(rows)]), torch.ones_like(sums)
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
        return (
            *(each if each is None else each * factor for each in ctx.saved_tensors),
            None,
            None,
            None,
            None,
        )
