"""A linear head and its cross-entropy, in chunks, so that the logits of all tokens never exist at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.private.torch import mark_dynamic

# Logits in one chunk. A GPU needs large ones to stay busy, and a CPU pays for each fresh page.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
# Each token's loss; and if it trains, the gradient by its logits, still to be divided by the column after it.
_Result = tuple[Tensor, Tensor, Tensor]


def cross_entropy_sum(
    hidden: Tensor, head: nn.Linear, targets: Tensor, device_type: str, compiled: bool = False
) -> Tensor:
    """`hidden` has one row for each target. The chunks have the size that suits `device_type`."""
    return _apply(_Sum, hidden, head, targets, device_type, compiled, 1.0)


def log_probs(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    device_type: str,
    compiled: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """Of each target."""
    return -_apply(_EachToken, hidden, head, targets, device_type, compiled, temperature)


def _apply(
    function: Any,
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    device_type: str,
    compiled: bool,
    temperature: float,
) -> Tensor:
    step = max(256, _CHUNK_LOGITS.get(device_type, 1 << 24) // len(head.weight))
    kind = hidden.device.type
    bias: Tensor | None = head.bias
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    if temperature != 1:
        hidden, bias = hidden / temperature, None if bias is None else bias / temperature
    with torch.autocast(kind, enabled=False):
        chunks = _Chunks(dtype, step, compiled, torch.is_grad_enabled())
        result: Tensor = function.apply(hidden, head.weight, bias, targets, chunks)
    return result


def _in_place(logits: Tensor, bias: Tensor | None, targets: Tensor, trains: bool) -> _Result:
    """The logits become their exponentials, and then the gradient."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        wide += bias
    chosen = wide.sub_(wide.amax(dim=1, keepdim=True)).gather(1, targets)
    sums = wide.exp_().sum(dim=1, keepdim=True)
    loss = (sums.log() - chosen)[:, 0]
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
    loss = (log_sums - wide.gather(1, targets))[:, 0]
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


@dataclass(frozen=True)
class _Chunks:
    dtype: torch.dtype
    step: int
    compiled: bool
    trains: bool

    def run(
        self, inputs: Sequence[Any], wanted: Sequence[bool], factors: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each token's loss; and the gradients of their sum, by the wanted ones of hidden, weight and bias.

        With `factors`, of the sum that they weight.
        """
        (hidden, weight, bias, targets), dtype, step = inputs, self.dtype, self.step
        wide = torch.promote_types(dtype, torch.float32)
        for_hidden, for_weight, for_bias = gradients = [
            torch.zeros_like(each, dtype=wide) if self.trains and needed else None
            for each, needed in zip((hidden, weight, bias), wanted, strict=False)
        ]
        trains = any(each is not None for each in gradients)
        losses, matrix = hidden.new_empty(len(targets), dtype=wide), weight.to(dtype)
        # One buffer for all chunks, since fresh memory costs as much as a pass over it.
        buffer = hidden.new_empty(min(step, len(targets)), len(weight), dtype=dtype)
        for part in (slice(start, start + step) for start in range(0, len(targets), step)):
            rows = hidden[part].to(dtype)
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)])
            # A single row would be compiled anew.
            softmax = _fused if self.compiled and len(rows) > 1 else _in_place
            losses[part], errors, divisors = softmax(logits, bias, targets[part, None], trains)
            if not trains:
                continue
            scales = divisors.reciprocal() if factors is None else factors[part, None] / divisors
            if for_hidden is not None:
                for_hidden[part] = errors @ matrix * scales
            if for_weight is not None and dtype == wide:
                for_weight.addmm_(errors.T, rows * scales)
            elif for_weight is not None:
                for_weight += errors.T @ (rows * scales).to(dtype)
            if for_bias is not None:
                for_bias += (scales.to(dtype).T @ errors)[0]
        return losses, gradients


class _Sum(torch.autograd.Function):
    """The loss is one number, so its gradients can be had with it, up to a factor. No logit is computed twice."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, chunks = arguments
        losses, gradients = chunks.run(inputs, ctx.needs_input_grad)
        ctx.save_for_backward(*gradients)
        total: Tensor = losses.sum()
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(each if each is None else each * factor for each in ctx.saved_tensors), None, None


class _EachToken(torch.autograd.Function):
    """Under a frozen head, each token's gradient can be had with its loss. A trained one's logits are made again."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        (*inputs, chunks), is_frozen = arguments, not any(ctx.needs_input_grad[1:])
        wanted = [is_frozen and each for each in ctx.needs_input_grad]
        losses, gradients = _Chunks.run(chunks, inputs, wanted)
        ctx.chunks = None if is_frozen else chunks
        ctx.save_for_backward(*gradients[:1] if is_frozen else inputs)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.chunks is None:
            return ctx.saved_tensors[0] * factors[:, None], None, None, None, None
        return *ctx.chunks.run(ctx.saved_tensors, ctx.needs_input_grad, factors)[1], None, None
