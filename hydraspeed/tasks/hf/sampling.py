"""Samples answers so that each depends on its own key and on the weights, and not on what is sampled beside it.

Its draws come from a generator of its own, on the host. And since the rounding of a matrix product depends on its
shape, each prompt is read alone, and every later pass has the same number of rows, whether or not all are in use.
A row takes the next answer as soon as it has finished one.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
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
_FEWEST_ROWS, _BLOCK = 8, 256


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


def draw(logits: Tensor, temperature: float, generators: Sequence[np.random.Generator]) -> Tensor:
    """A token for each row, by the Gumbel-max trick, under which a change in the last digits rarely changes it.

    First a block of tokens is drawn, and then one in that, which takes far fewer numbers than there are tokens.
    """
    scores = functional.pad(logits.float() / temperature, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
    scores = scores.view(len(logits), -1, _BLOCK)
    noise = np.zeros((len(logits), scores.shape[1] + _BLOCK), np.float32)
    for row, generator in enumerate(generators):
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
        run = _by_generate if _generate_is_right(model) else _without_cache
        return [_alone(model, each, sampling, run) for each in prompts]
    # An expert's product has as many rows as have chosen it, so there no other prompt may be in the pass.
    batches = [[each] for each in prompts] if router.has_experts(model) else [prompts]
    return [answers for each in batches for answers in _in_slots(model, each, sampling)]


def rehearse(model: Any, prompts: Sequence[list[int]], sampling: Sampling, kind: str) -> None:
    """Take the memory that sampling would on that kind of device."""
    kept = _cache_for(model, prompts, sampling, kind)
    kept.begin(0, prompts[0])
    draw(kept.step([kept.slots - 1], [0], [len(prompts[0])], _ROWS[kind]), 1.0, [])


def _cache_for(model: Any, prompts: Sequence[list[int]], sampling: Sampling, kind: str) -> KeyValueCache:
    slots = min(_ROWS[kind], len(prompts) * sampling.answers)
    return KeyValueCache(model, slots, max(map(len, prompts)) + sampling.max_new_tokens)


def _rows_for(model: Any) -> Callable[[int], int]:
    """The rows of a pass with so many answers. A CPU saves time with fewer, where they give the very same logits."""
    most = _ROWS[model.device.type]

    @cache
    def logits(rows: int) -> Tensor:
        return KeyValueCache(model, rows, 1).step(range(rows), range(rows), [0] * rows, rows)

    @cache
    def is_alike(rows: int) -> bool:
        return torch.equal(logits(rows), logits(most)[:rows])

    def rows_for(answers: int) -> int:
        fewer = range(answers + -answers % _FEWEST_ROWS, most, _FEWEST_ROWS)
        return next(filter(is_alike, fewer), most)

    return rows_for if model.device.type == "cpu" and not router.has_experts(model) else lambda answers: most


def _in_slots(model: Any, prompts: Sequence[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    kept, rows_for = _cache_for(model, prompts, sampling, model.device.type), _rows_for(model)
    while kept.slots > 1:
        with suppress(torch.OutOfMemoryError):
            return _sample(kept, prompts, sampling, rows_for)
        kept.halve()  # Fewer at a time are the same answers.
    return _sample(kept, prompts, sampling, rows_for)


def _sample(
    kept: KeyValueCache, prompts: Sequence[list[int]], sampling: Sampling, rows_for: Callable[[int], int]
) -> list[list[list[int]]]:
    groups = [_begun(each, sampling) for each in prompts]
    waiting, by_slot = chain.from_iterable(groups), dict[int, _Answer]()
    while True:
        free = [slot for slot in range(kept.slots) if slot not in by_slot]
        for slot, answer in zip(free, waiting, strict=False):
            by_slot[slot] = answer
            kept.begin(slot, answer.prompt[:-1])
        if not (answers := list(by_slot.values())):
            return [[each.tokens for each in group] for group in groups]
        logits = kept.step(
            list(by_slot),
            [(each.tokens or each.prompt)[-1] for each in answers],
            [len(each.prompt) + len(each.tokens) - 1 for each in answers],
            rows_for(len(answers)),
        )
        tokens = draw(logits, sampling.temperature, [each.draws for each in answers]).tolist()
        for (slot, answer), token in zip(list(by_slot.items()), tokens, strict=False):
            answer.tokens.append(token)
            if token in sampling.ends or len(answer.tokens) == sampling.max_new_tokens:
                del by_slot[slot]


# From the logits of each row's next token, that token.
_Choose = Callable[[Tensor], Tensor]


def _alone(model: Any, prompt: list[int], sampling: Sampling, run: Callable[..., Tensor]) -> list[list[int]]:
    generators, ends = [each.draws for each in _begun(prompt, sampling)], sorted(sampling.ends)
    inputs = torch.tensor([prompt] * sampling.answers, device=model.device)
    choose = partial(draw, temperature=sampling.temperature, generators=generators)
    rows = run(model, inputs, choose, sampling.max_new_tokens, ends)[:, len(prompt) :].tolist()
    return [row[: next((at + 1 for at, each in enumerate(row) if each in ends), None)] for row in rows]


def _by_generate(model: Any, inputs: Tensor, choose: _Choose, count: int, ends: list[int]) -> Tensor:
    from transformers import GenerationConfig, LogitsProcessorList

    def only_the_chosen(_: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, choose(logits)[:, None], 1)

    # In the place of the model's own, which would fill in a repetition penalty and the like.
    own = model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=count, eos_token_id=ends or None, pad_token_id=0, use_cache=True
    )
    try:
        tokens: Tensor = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            logits_processor=LogitsProcessorList([only_the_chosen]),
        )
    finally:
        model.generation_config = own
    return tokens


def _without_cache(model: Any, inputs: Tensor, choose: _Choose, count: int, ends: list[int]) -> Tensor:
    start, end_tokens = inputs.shape[1], inputs.new_tensor(ends)
    for _ in range(count):
        inputs = torch.cat(
            [inputs, choose(model(input_ids=inputs, use_cache=False).logits[:, -1])[:, None]], 1
        )
        if torch.isin(inputs[:, start:], end_tokens).any(1).all():
            break
    return inputs


def _generate_is_right(model: Any) -> bool:
    """Whether it has the logits that training has. For RoBERTa, say, it counts the positions in another way."""
    inputs, seen = torch.arange(3, 11, device=model.device).view(2, 4), list[Tensor]()

    def noting(logits: Tensor) -> Tensor:
        seen.append(logits.float())
        return inputs[:, len(seen) % 4]

    _without_cache(model, inputs, noting, 4, [])
    try:
        _by_generate(model, inputs, noting, 4, [])
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    plain, cached = torch.stack(seen).chunk(2)
    is_half = torch.is_autocast_enabled(model.device.type)
    return bool(
        (plain - cached).norm() <= (0.05 if is_half else 2e-3) * (plain - plain.mean(2, keepdim=True)).norm()
    )
