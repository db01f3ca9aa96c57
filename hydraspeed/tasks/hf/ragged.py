"""Causal attention over samples of any lengths, as one operation, which the compiler need not look into.

A start that neighbouring samples share is in the row only once. It is repeated for the kernel, and not kept so.
"""

import itertools
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hydraspeed.private.attention import Efficient, Flash, Kernel, Samples
from hydraspeed.tasks.notices import notices

# The kernels want a head's size to be a multiple of this.
_ALIGNMENT = 8


class NoKernelError(NotImplementedError):
    pass


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    scale: float,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Of (tokens, heads, size). `layout` is on the host: each sample's length, and then how much of each is shared.

    A sample shares its start with the nearest one before it that shares nothing.
    """
    kind, size = query.device.type, value.shape[-1]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    padded = -(-max(size, query.shape[-1]) // _ALIGNMENT) * _ALIGNMENT
    inputs = [
        each.to(dtype)
        if each.shape[-1] == padded
        else functional.pad(each.to(dtype), (0, padded - each.shape[-1]))
        for each in (query, key, value)
    ]
    output: Tensor = (
        _with_dropout(inputs, layout, scale, window, dropout)
        if dropout
        else _forward(*inputs, layout, scale, window)[0]
    )
    return output if size == padded else output[..., :size]


class _Row(NamedTuple):
    samples: Samples
    # With a shared start: the row's token for each of the samples', and the first of those for each of the row's.
    spread: Tensor | None = None
    first: Tensor | None = None
    # The row's tokens that are shared; for each, a list of its copies; and which entries of those are real.
    sharing: tuple[Tensor, Tensor, Tensor] | None = None


def _row_of(layout: Tensor, device: torch.device) -> _Row:
    return _row_for(tuple(layout.tolist()), device)


# All of a pass's layers ask for the same, forwards and backwards.
@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _row_for(layout: tuple[int, ...], device: torch.device) -> _Row:
    lengths, shared = list(layout[: len(layout) // 2]), torch.tensor(layout[len(layout) // 2 :], device="cpu")
    starts = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    owners = torch.repeat_interleave(starts.diff())
    tokens = torch.arange(len(owners), device="cpu")
    positions = tokens - starts[owners]

    def moved(each: Tensor) -> Tensor:
        return each.to(device, non_blocking=True)

    samples = Samples(lengths, moved(starts.int()), moved(owners), moved(positions))
    if not shared.any():
        return _Row(samples)
    is_own, leaders = positions >= shared[owners], torch.where(shared == 0, starts[:-1], 0).cummax(0).values
    spread = (is_own.cumsum(0) - 1)[torch.where(is_own, tokens, leaders[owners] + positions)]
    counts, order = spread.bincount(), spread.argsort(stable=True)
    several, columns = (counts > 1).nonzero()[:, 0], torch.arange(int(counts.max()), device="cpu")
    is_real = columns < counts[several, None]
    copies = order[torch.where(is_real, (counts.cumsum(0) - counts)[several, None] + columns, 0)]
    return _Row(
        samples, moved(spread), moved(tokens[is_own]), (moved(several), moved(copies), moved(is_real))
    )


def _taken(tokens: Tensor, which: Tensor | None, dim: int = 0) -> Tensor:
    return tokens.contiguous() if which is None else tokens.index_select(dim, which)


@torch.library.custom_op("hydraspeed::attend", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, layout: Tensor, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    row = _row_of(layout, query.device)
    kernel = _kernel_for(query, key, window)(row.samples, scale, window)
    output, log_sums = kernel.forward(*(_taken(each, row.spread) for each in (query, key, value)))
    return _taken(output, row.first), _taken(log_sums, row.first, 1)


@torch.library.custom_op("hydraspeed::attend_backward", mutates_args=())
def _backward(
    gradient: Tensor, saved: Sequence[Tensor], layout: Tensor, scale: float, window: int | None
) -> list[Tensor]:
    row, (*rows, log_sums) = _row_of(layout, gradient.device), saved
    kernel = _kernel_for(rows[0], rows[1], window)(row.samples, scale, window)
    spread = [*(_taken(each, row.spread) for each in rows), _taken(log_sums, row.spread, 1)]
    if row.sharing is None or row.first is None:
        return [each.contiguous() for each in kernel.backward(gradient.contiguous(), *spread)]
    gradient = torch.zeros_like(spread[3]).index_copy_(0, row.first, gradient)
    (several, copies, is_real), results = row.sharing, []
    for each in kernel.backward(gradient, *spread):
        results.append(own := each.index_select(0, row.first))
        # Not index_add, whose order of terms varies on a GPU.
        terms = each.index_select(0, copies.flatten()).unflatten(0, copies.shape)
        own.index_copy_(0, several, (terms * is_real[..., None, None]).sum(1))
    return results


@_forward.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=wide)


@_backward.register_fake
def _backward_shapes(gradient: Tensor, saved: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, layout, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output, layout)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, layout = ctx.saved_tensors
    return *_backward(gradient, saved, layout, ctx.scale, ctx.window), None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_dropout(
    inputs: list[Tensor], layout: Tensor, scale: float, window: int | None, rate: float
) -> Tensor:
    row = _row_of(layout, inputs[0].device)
    query, key, value = (_taken(each, row.spread) for each in inputs)
    kernel = _kernel_for(query, key, window)(row.samples, scale, window)
    return _taken(kernel.with_dropout(query, key, value, rate), row.first)


def _kernel_for(query: Tensor, key: Tensor, window: int | None) -> type[Kernel]:
    if query.device.type == "cpu":
        return Kernel
    heads = min(2, query.shape[1] // key.shape[1])
    return _checked_kernel(query.device, query.dtype, query.shape[2], heads, window and 40)


@cache
def _checked_kernel(
    device: torch.device, dtype: torch.dtype, size: int, heads: int, window: int | None
) -> type[Kernel]:
    """The first that this GPU has for such heads, and that gives the outputs and gradients of the CPU's."""
    layout, draws = (3, 150, 1, 70, 0, 0, 0, 0), torch.Generator().manual_seed(0)
    query, key, value, gradient = (
        torch.randn(sum(layout), count, size, generator=draws, device="cpu").to(dtype)
        for count in (2 * heads, 2, 2, 2 * heads)
    )

    def results(kind: type[Kernel], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        kernel = kind(_row_for(layout, device).samples, size**-0.5, window)
        inputs = [each.to(device, dtype) for each in (query, key, value)]
        outputs = [each.contiguous() for each in kernel.forward(*inputs)]
        gradients = kernel.backward(gradient.to(device, dtype), *inputs, *outputs)
        return [each.cpu().float() for each in (*outputs, *gradients)]

    expected, faults = results(Kernel, torch.device("cpu"), torch.float32), []
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    for kind in (Flash, Efficient):
        try:
            pairs = zip(results(kind, device, dtype), expected, strict=True)
            if all((own - right).norm() <= tolerance * right.norm() for own, right in pairs):
                return kind
            faults.append(f"{kind.__name__} gives other results than the CPU")
            notices().note(f"The attention kernel {faults[-1]} does, and is not used.")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            faults.append(f"{kind.__name__} says: {error}")
    raise NoKernelError(
        f"This GPU has no ragged attention for heads of {size} in {dtype}. {'. '.join(faults)}"
    )
