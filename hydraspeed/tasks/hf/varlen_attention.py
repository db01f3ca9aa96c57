"""Gives a transformers model ragged attention, for samples that are joined into one row.

transformers' own way, a mask over the whole row, costs the row's length squared. A start that samples share,
such as the prompt of several answers, is in the row only once, since a causal model computes the same for it each time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydraspeed.private.transformers import attention_of, set_attention, window_of_mask
from hydraspeed.tasks.hf.ragged import attend

NAME = "hydraspeed_joined"
# From queries, keys and values of (tokens, heads, size), a scale and a window.
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]


@dataclass(frozen=True)
class Row:
    lengths: Sequence[int]
    # For each sample: how many of its first tokens are those of the last sample before it that has a 0 here.
    shared: Sequence[int]

    def join(self, flat: Tensor) -> Tensor:
        """From all samples end to end."""
        if not any(self.shared):
            return flat[None]
        samples = zip(flat.split(list(self.lengths)), self.shared, strict=True)
        return torch.cat([each[shared:] for each, shared in samples])[None]

    def copies(self) -> Tensor:
        """On the host: how many of the samples' tokens each of the row's stands for."""
        counts: list[Tensor] = []
        for length, shared in zip(self.lengths, self.shared, strict=True):
            counts.append(torch.ones(length - shared, device="cpu"))
            if not shared:
                leader = counts[-1]
            leader[:shared] += 1
        return torch.cat(counts)


@dataclass(frozen=True)
class _Mask:
    """It reaches each layer in the place of a mask, and so is at hand when a block is recomputed."""

    # A tensor, so that a compiled block is not tied to its values.
    layout: Tensor | Attend
    # How far back a token may look, in a layer with a sliding window.
    window: int | None


_row: ContextVar[Row | Attend | None] = ContextVar("row", default=None)


@contextmanager
def attending(model: Any, row: Row | Attend) -> Iterator[None]:
    """Within a row's samples, or by that function. Outside, the model's attention goes on to be transformers' sdpa."""
    if attention_of(model) != NAME:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(NAME, _attention)
        AttentionMaskInterface.register(NAME, _mask)
        set_attention(model, NAME)
    token = _row.set(row)
    try:
        yield
    finally:
        _row.reset(token)


def _mask(*args: Any, **kwargs: Any) -> Any:
    from transformers import AttentionMaskInterface

    if (row := _row.get()) is None:
        return AttentionMaskInterface()["sdpa"](*args, **kwargs)
    layout = torch.tensor([*row.lengths, *row.shared], device="cpu") if isinstance(row, Row) else row
    return _Mask(layout, window_of_mask(kwargs))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    if not isinstance(mask := attention_mask, _Mask):
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    is_causal = (
        getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    )
    if not is_causal or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        raise NotImplementedError("the model's attention is more than plain and causal")
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    if not isinstance(mask.layout, Tensor):
        return mask.layout(query, key, value, scale, mask.window)[None], None
    return attend(query, key, value, mask.layout, scale, mask.window, options.get("dropout", 0))[None], None
