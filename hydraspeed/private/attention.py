"""torch's fused kernels for causal attention, on samples that lie end to end.

They are called by name: `varlen_attn` has no fp32, no grouped queries before torch 2.13, and may choose cuDNN, which
makes a plan for each new shape. Queries, keys and values are (tokens, heads, size), and the log-sums (heads, tokens).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_CAUSAL = 1


class Samples(NamedTuple):
    lengths: list[int]
    # On the device. Where each begins, and the end, in int32.
    starts: Tensor
    # For each token, its sample and its place in that.
    owners: Tensor
    positions: Tensor


@dataclass(frozen=True)
class Kernel:
    """This one is for CPUs, which have no ragged call and need none."""

    samples: Samples
    scale: float
    # How many tokens one sees, with itself. None: all before it.
    window: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        attend = aten._scaled_dot_product_flash_attention_for_cpu.default
        results = [
            attend(*each, 0.0, True, attn_mask=_window_mask(each[0], self.window), scale=self.scale)
            for each in self._split(query, key, value)
        ]
        output, log_sums = self._joined(results)
        return output, log_sums.T

    def backward(self, gradient: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        """`saved` is what `forward` took, and what it returned."""
        attend = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return self._joined(
            [
                attend(*each, 0.0, True, attn_mask=_window_mask(each[0], self.window), scale=self.scale)
                for each in self._split(gradient, *saved[:-1], saved[-1].T)
            ]
        )

    def with_dropout(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        """Autograd follows this by itself. Each sample has its own call."""
        outputs = []
        for own, keys, values in self._split(query, _with_heads_of(query, key), _with_heads_of(query, value)):
            mask = _window_mask(own, self.window)
            attend = functional.scaled_dot_product_attention
            outputs.append([attend(own, keys, values, mask, rate, mask is None, scale=self.scale)])
        return self._joined(outputs)[0]

    def _split(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        parts = (each.transpose(0, 1)[None].split(self.samples.lengths, dim=2) for each in tensors)
        return list(zip(*parts, strict=True))

    def _joined(self, results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [torch.cat([each[0].transpose(0, 1) for each in own]) for own in zip(*results, strict=True)]

    @property
    def _bounds(self) -> tuple[Tensor, Tensor, int, int]:
        longest = max(self.samples.lengths)
        return self.samples.starts, self.samples.starts, longest, longest


class Flash(Kernel):
    """FlashAttention 2: half types, from Ampere on."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Sequence[Tensor]:
        results = aten._flash_attention_forward(
            query, key, value, *self._bounds, dropout, True, False, **self._options
        )
        return results[0], results[1]

    def with_dropout(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        """Only this kernel draws a mask that it can draw again for many samples."""
        return self.forward(query, key, value, rate)[0]

    def backward(self, gradient: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        no_draws = gradient.new_empty(2, dtype=torch.uint64), gradient.new_empty(0)
        results: Sequence[Tensor] = aten._flash_attention_backward(
            gradient, *saved, *self._bounds, 0.0, True, *no_draws, **self._options
        )
        return results

    @property
    def _options(self) -> dict[str, float]:
        left = -1 if self.window is None else self.window - 1
        return {"scale": self.scale, "window_size_left": left, "window_size_right": 0}


class Efficient(Kernel):
    """The memory-efficient one of xFormers: fp32 too, and older GPUs. Its log-sums are padded for each sample."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        inputs, options = (
            self._with_all_heads(query, key, value),
            {"scale": self.scale, "window_size": self.window},
        )
        output, log_sums, *_ = aten._efficient_attention_forward(
            *inputs, None, *self._bounds, 0.0, _CAUSAL, True, **options
        )
        return output[0], log_sums[self.samples.owners, :, self.samples.positions].T

    def backward(self, gradient: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        (query, key, value, output, log_sums), lengths = saved, self.samples.lengths
        padded = log_sums.new_full((len(lengths), len(log_sums), math.ceil(max(lengths) / 32) * 32), math.inf)
        padded[self.samples.owners, :, self.samples.positions] = log_sums.T
        no_draws = (torch.zeros((), dtype=torch.long, device="cpu"),) * 2
        for_query, *for_others, _ = aten._efficient_attention_backward(
            *(gradient[None], *self._with_all_heads(query, key, value), None, output[None], *self._bounds),
            *(padded, 0.0, *no_draws, _CAUSAL, False),
            scale=self.scale,
            window_size=self.window,
        )
        return for_query[0], *(each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in for_others)

    def _with_all_heads(self, query: Tensor, *others: Tensor) -> list[Tensor]:
        return [query[None], *(_with_heads_of(query, each)[None] for each in others)]


def _with_heads_of(query: Tensor, grouped: Tensor) -> Tensor:
    """Keys or values, repeated for each query head that shares them."""
    return grouped[:, :, None].expand(-1, -1, query.shape[1] // grouped.shape[1], -1).flatten(1, 2)


def _window_mask(query: Tensor, window: int | None) -> Tensor | None:
    """To add to the scores of one sample, whose tokens are the last dimension but one. None if it is short enough."""
    if window is None or (length := query.shape[-2]) <= window:
        return None
    hidden = query.new_full((length, length), -math.inf)
    return hidden.triu(1) + hidden.tril(-window)
