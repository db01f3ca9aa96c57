"""Attention for samples that are joined into one row: the kernel gets each alone, or a few under a mask.

transformers' own way, a mask over the whole row, costs the row's length squared. A start that all samples share,
such as a system prompt, is in the row only once, since a causal model computes the same for it each time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hydraspeed.private.transformers import attention_of, set_attention, window_of_mask

NAME = "hydraspeed_joined"
_GROUPED_TOKENS = {"cpu": 128, "cuda": 2048}


@dataclass(frozen=True)
class Row:
    """It reaches each layer as its attention mask, and so is at hand when a block is recomputed."""

    lengths: Sequence[int]
    shared: int
    # The kind of device that the kernel's calls are sized for.
    device_type: str
    # How far back a token may look, in a layer with a sliding window.
    window: int | None = None

    _groups: list[tuple[int, Tensor | None]] = field(default_factory=list, init=False)

    def join(self, flat: Tensor) -> Tensor:
        """From all samples end to end."""
        if not self.shared:
            return flat[None]
        return torch.cat(
            [flat[: self.shared], *(each[self.shared :] for each in flat.split(list(self.lengths)))]
        )[None]

    def groups(self, device: torch.device) -> list[tuple[int, Tensor | None]]:
        """The length and mask of each call of the kernel. Short samples share one, since each call has its price."""
        if not self._groups:
            groups: list[list[int]] = []
            for length in self.lengths:
                if (
                    groups
                    and not self.shared
                    and sum(groups[-1]) + length <= _GROUPED_TOKENS.get(self.device_type, 0)
                ):
                    groups[-1].append(length)
                else:
                    groups.append([length])
            self._groups.extend((sum(each), self._mask(each, device)) for each in groups)
        return self._groups

    def _mask(self, lengths: list[int], device: torch.device) -> Tensor | None:
        if len(lengths) == 1 and lengths[0] <= (self.window or lengths[0]):
            return None
        owner = torch.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device, non_blocking=True)
        return (owner[:, None] == owner).tril().triu(1 - (self.window or len(owner)))[None, None]


_row: ContextVar[Row | None] = ContextVar("row", default=None)


@contextmanager
def joining(model: Any, row: Row) -> Iterator[None]:
    """Outside, the model's attention goes on to be transformers' sdpa."""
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
    return replace(row, window=window_of_mask(kwargs))


# Each row has other lengths.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    from transformers import AttentionInterface

    sdpa = AttentionInterface()["sdpa"]
    if not isinstance(row := attention_mask, Row):
        return sdpa(module, query, key, value, attention_mask, **options)
    groups = row.groups(query.device)
    sizes = [row.shared, *(length - row.shared for length, _ in groups)]
    start, *samples = zip(*(each.split(sizes, dim=2) for each in (query, key, value)), strict=True)
    outputs: list[Tensor] = []
    for own, (_, mask) in zip(samples, groups, strict=True):
        queries, keys, values = (
            (torch.cat(pair, dim=2) for pair in zip(start, own, strict=True)) if row.shared else own
        )
        output, _ = sdpa(module, queries, keys, values, mask, **options)
        outputs.append(output[:, row.shared :] if outputs and row.shared else output)
    return torch.cat(outputs, dim=1), None
