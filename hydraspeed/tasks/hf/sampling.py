"""Samples answers so that each depends on its own key and on the weights, and not on what is sampled beside it.

Its draws come from a generator of its own, on the host. And since the rounding of a matrix product depends on its
shape, each prompt is read alone, and every later pass has the same number of rows, whether or not all are in use.
A row takes the next answer as soon as it has finished one.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hydraspeed.tasks.hf import long_rope, router
from hydraspeed.tasks.hf.kv_cache import KeyValueCache

# A CPU is busy with this many. A GPU's pass costs the same up to far more, but their keys and values take room.
_ROWS = {"cpu": 32, "cuda": 128}
_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    answers: int
    max_new_tokens: int
    temperature: float
    ends: Collection[int]
    # With a prompt's tokens and an answer's number, this decides its draws.
    key: tuple[int, ...]


@dataclass(eq=False)
class _Answer:
    prompt: list[int]
    draws: np.random.Generator
    tokens: list[int] = field(default_factory=list)


def _begun(prompt: list[int], sampling: Sampling) -> list[_Answer]:
    seeds = (
        hashlib.blake2b(repr((sampling.key, prompt, number)).encode(), digest_size=16)
        for number in range(sampling.answers)
    )
    return [
        _Answer(prompt, np.random.Generator(np.random.PCG64(int.from_bytes(each.digest())))) for each in seeds
    ]


def draw(logits: Tensor, temperature: float, generators: Sequence[np.random.Generator | None]) -> Tensor:
    """A token for each row, by the Gumbel-max trick, under which a change in the last digits rarely changes it.

    First a block of tokens is drawn, and then one in that, which takes far fewer numbers than there are tokens.
    """
    scores = functional.pad(logits.float() / temperature, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
    scores = scores.view(len(logits), -1, _BLOCK)
    noise = np.zeros((len(logits), scores.shape[1] + _BLOCK), np.float32)
    for row, generator in enumerate(generators):
        if generator is not None:
            noise[row] = generator.gumbel(size=noise.shape[1])
    for_blocks, within = torch.from_numpy(noise).to(logits.device).split([scores.shape[1], _BLOCK], dim=1)
    blocks, rows = (
        (scores.logsumexp(2) + for_blocks).argmax(1),
        torch.arange(len(logits), device=logits.device),
    )
    return torch.add((scores[rows, blocks] + within).argmax(1), blocks, alpha=_BLOCK)


def sample(
    model: Any, prompts: Sequence[list[int]], sampling: Sampling, joins: bool
) -> list[list[list[int]]]:
    """Each prompt's answers, with their end tokens. `joins` says that the model's tokens meet only in attention."""
    # LongRoPE goes by the longest row of a pass.
    if not joins or long_rope.limit_of(model):
        return [_by_generate(model, each, sampling) for each in prompts]
    # An expert's product has as many rows as have chosen it, so there no other prompt may be in the pass.
    batches = [[each] for each in prompts] if router.has_experts(model) else [prompts]
    return [answers for each in batches for answers in _in_slots(model, each, sampling)]


def rehearse(model: Any, prompts: Sequence[list[int]], sampling: Sampling, kind: str) -> None:
    """Take the memory that sampling would on that kind of device."""
    cache = _cache_for(model, prompts, sampling, kind)
    cache.begin(0, prompts[0])
    draw(cache.step([0] * cache.slots, [len(prompts[0])] * cache.slots), 1.0, [])


def _cache_for(model: Any, prompts: Sequence[list[int]], sampling: Sampling, kind: str) -> KeyValueCache:
    rows = _ROWS.get(kind, _ROWS["cuda"])
    slots = min(rows, len(prompts) * sampling.answers)
    return KeyValueCache(model, rows, slots, max(map(len, prompts)) + sampling.max_new_tokens)


def _in_slots(model: Any, prompts: Sequence[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    cache = _cache_for(model, prompts, sampling, model.device.type)
    while cache.slots > 1:
        with suppress(torch.OutOfMemoryError):
            return _sample(cache, prompts, sampling)
        cache.halve()  # Fewer at a time are the same answers.
    return _sample(cache, prompts, sampling)


def _sample(cache: KeyValueCache, prompts: Sequence[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    groups = [_begun(each, sampling) for each in prompts]
    waiting: Iterator[_Answer] = chain.from_iterable(groups)
    slots: list[_Answer | None] = [None] * cache.slots
    while True:
        for slot in (slot for slot, each in enumerate(slots) if each is None):
            if answer := next(waiting, None):
                slots[slot] = answer
                cache.begin(slot, answer.prompt[:-1])
        if not any(slots):
            return [[each.tokens for each in group] for group in groups]
        logits = cache.step(
            [(each.tokens or each.prompt)[-1] if each else 0 for each in slots],
            [len(each.prompt) + len(each.tokens) - 1 if each else 0 for each in slots],
        )
        tokens = draw(logits, sampling.temperature, [each.draws if each else None for each in slots]).tolist()
        for slot, answer in enumerate(slots):
            if answer:
                answer.tokens.append(tokens[slot])
                if tokens[slot] in sampling.ends or len(answer.tokens) == sampling.max_new_tokens:
                    slots[slot] = None


def _by_generate(model: Any, prompt: list[int], sampling: Sampling) -> list[list[int]]:
    """With transformers' own cache. Only the draws are ours."""
    from transformers import GenerationConfig, LogitsProcessorList

    generators, ends = [each.draws for each in _begun(prompt, sampling)], sorted(sampling.ends)

    def choose(inputs: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(
            1, draw(logits, sampling.temperature, generators)[:, None], 1
        )

    inputs = torch.tensor([prompt] * sampling.answers, device=model.device)
    # In the place of the model's own, which would fill in a repetition penalty and the like.
    own, model.generation_config = (
        model.generation_config,
        GenerationConfig(
            max_new_tokens=sampling.max_new_tokens, eos_token_id=ends or None, pad_token_id=0, use_cache=True
        ),
    )
    try:
        rows = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            logits_processor=LogitsProcessorList([choose]),
        )[:, len(prompt) :].tolist()
    finally:
        model.generation_config = own
    return [row[: next((at + 1 for at, each in enumerate(row) if each in ends), None)] for row in rows]
