"""The keys and values of answers that are being written, each in a slot of its own, and the passes that use them."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hydraspeed.tasks.hf.ragged import attend
from hydraspeed.tasks.hf.varlen_attention import Attend, attending

# Attention runs over whole multiples of so many keys, and of so many queries for a key's head. The kernels then
# add a row's terms in the same order, whatever the other rows' lengths are.
_KEYS, _QUERIES = 64, 4


class KeyValueCache:
    def __init__(self, model: Any, slots: int, length: int) -> None:
        self._model, self.slots, self._length = model, slots, length + -length % _KEYS
        self._device = model.device
        # For each call of attention in a pass: (slots, heads, length, size), twice.
        self._layers: list[list[Tensor]] = []
        # The last prompt that was read, and its keys and values.
        self._prompt: list[int] = []
        self._of_prompt: list[list[Tensor]] = []

    def halve(self) -> None:
        self.slots, self._layers, self._prompt = self.slots // 2, [], []

    def begin(self, slot: int, prompt: list[int]) -> None:
        if prompt and prompt != self._prompt:
            self._read(prompt)
        for number, pair in enumerate(self._of_prompt if prompt else []):
            for kept, own in zip(self._layer(number, pair), pair, strict=True):
                kept[slot, :, : len(prompt)] = own.transpose(0, 1)

    def step(
        self, slots: Sequence[int], tokens: Sequence[int], positions: Sequence[int], rows: int
    ) -> Tensor:
        """From these slots' last tokens, and their places: the logits for the next, and spare ones up to `rows`."""
        used, calls, device = len(slots), count(), self._device
        spare = [0] * (rows - used)
        inputs, places, own = torch.tensor(
            [[*each, *spare] for each in (tokens, positions, slots)], device=device
        )
        own, at = own[:used], places[:used]
        top, end = max(slots) + 1, max(positions) // _KEYS * _KEYS + _KEYS
        behind = at.new_zeros(top).index_copy_(0, own, at)[:, None] - torch.arange(end, device=device)
        masks: dict[int | None, Tensor] = {}

        def with_cache(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._layer(next(calls), [key, value])
            keys[own, :, at], values[own, :, at] = key[:used].to(keys.dtype), value[:used].to(keys.dtype)
            if window not in masks:
                is_hidden = ((behind < 0) | (behind >= (window or end)))[:, None, None]
                masks[window] = keys.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
            # The queries that share a key's head stand where the tokens of a longer pass would.
            heads, sharing = key.shape[1], query.shape[1] // key.shape[1]
            queries = keys.new_zeros(top, heads, sharing + -sharing % _QUERIES, query.shape[2])
            queries[own, :, :sharing] = query[:used].to(keys.dtype).unflatten(1, (heads, sharing))
            output = functional.scaled_dot_product_attention(
                queries, keys[:top, :, :end], values[:top, :, :end], masks[window], scale=scale
            )
            return functional.pad(output[own, :, :sharing].flatten(1, 2), (0, 0, 0, 0, 0, len(spare)))

        logits: Tensor = self._run(self._model, with_cache, inputs, places).logits[0]
        return logits

    def _read(self, prompt: list[int]) -> None:
        self._prompt, self._of_prompt = prompt, []
        layout = torch.tensor([len(prompt), 0], device="cpu")

        def noting(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            self._of_prompt.append([key, value])
            return attend(query, key, value, layout, scale, window)

        inputs = torch.tensor(prompt, device=self._device)
        self._run(self._model.base_model, noting, inputs, torch.arange(len(prompt), device=self._device))

    def _layer(self, number: int, like: list[Tensor]) -> list[Tensor]:
        if number == len(self._layers):
            kind = self._device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like[1].dtype
            shapes = [(self.slots, each.shape[1], self._length, each.shape[2]) for each in like]
            self._layers.append([torch.zeros(each, dtype=dtype, device=self._device) for each in shapes])
        return self._layers[number]

    def _run(self, part: Any, attention: Attend, tokens: Tensor, positions: Tensor) -> Any:
        with attending(self._model, attention):
            return part(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(tokens[None]),
                use_cache=False,
            )
