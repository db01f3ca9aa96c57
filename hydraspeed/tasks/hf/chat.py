"""A conversation's tokens, and which of them the assistant has written."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.conversations import Conversation
from hydraspeed.tasks.hf.template import Span, Template
from hydraspeed.tasks.hf.transcripts import Transcripts

# In tokens. Cutting a text changes only its last few.
_MARGIN = 1024


class Encoded(NamedTuple):
    # Each up to its last target within the context. A token that is no target is stored as its complement, ~token.
    samples: list[NDArray[np.int32]]
    # Whether a target lay beyond the context.
    was_cut: bool
    lacks_context: bool = False
    lacks_words: bool = False


class ChatFormat:
    def __init__(self, tokenizer: Any, template: str | None, model: str, is_earlier: bool = False) -> None:
        self._tokenizer, self._model, self._is_earlier = tokenizer, model, is_earlier
        self._template = Template(tokenizer, template, model)

    def encode(self, conversation: Conversation, context: int) -> Encoded:
        if not self._tokenizer.is_fast:
            raise ConfigError(
                f"task.model: the tokenizer of {self._model} gives no offsets, which conversations need."
            )
        if not conversation.messages:
            return Encoded([], False)
        if conversation.is_completion and not self._template.exists:
            return self._joined(conversation, context)
        transcripts = Transcripts(self._template, conversation, self._is_earlier)
        samples, was_cut = [], False
        for text, spans in transcripts:
            own = _within(self._masked(text, spans, context), context)
            samples += own.samples
            was_cut |= own.was_cut
        return Encoded(samples, was_cut, transcripts.lacks_context, transcripts.lacks_words)

    def _joined(self, conversation: Conversation, context: int) -> Encoded:
        prompt, completion = conversation.messages
        if completion.get("weight") == 0:
            return Encoded([], False)
        text = prompt["content"] + completion["content"]
        tokens = self._masked(text, [(len(prompt["content"]), len(text))], context).tolist()
        first, last = start_and_end_tokens(self._tokenizer)
        if not self._is_earlier:
            first, last = lacking(list(map(token_ids, tokens)), first, last)
        return _within(np.array([*(~each for each in first), *tokens, *last], np.int32), context)

    def _masked(self, text: str, spans: Iterable[Span], context: int) -> NDArray[np.int32]:
        encoded, length = start_of(
            self._tokenizer, text, context, add_special_tokens=False, return_offsets_mapping=True
        )
        tokens = np.array(encoded["input_ids"], np.int32)
        begins, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        # Such a token may swallow the spaces beside it, which belong to another's text.
        for place in np.flatnonzero(np.isin(tokens, self._greedy_tokens)):
            own = text[begins[place] : ends[place]]
            begins[place] += len(own) - len(own.lstrip())
            ends[place] = begins[place] + len(own.strip())
        is_target = np.zeros(len(tokens), bool)
        for start, end in spans:
            # A token of spaces may have an empty span, at their end.
            is_target |= (ends > start) & ((begins < end) | (ends <= end))
            # The last token stands for the rest of the text.
            is_target[-1:] |= end > length
            if is_target[context:].any():
                break
        return np.where(is_target, tokens, ~tokens)

    @property
    def end_token(self) -> int | None:
        """The special token that ends an answer, if one does."""
        if not self._template.exists:
            return None
        last = self._tokenizer(self._template.last_ending, add_special_tokens=False)["input_ids"][-1:]
        return int(last[0]) if last and last[0] in self._tokenizer.added_tokens_decoder else None

    @cached_property
    def _greedy_tokens(self) -> list[int]:
        added = self._tokenizer.added_tokens_decoder.items()
        return [token for token, each in added if (each.lstrip or each.rstrip) and each.content.strip()]


def start_of(tokenizer: Any, text: str, context: int, **options: Any) -> tuple[Any, int]:
    """Enough of a text for a context, encoded, and how long that is. A tokenizer needs a hundred times its memory."""
    length = 16 * context + _MARGIN
    while True:
        encoded = tokenizer(text[:length], verbose=False, **options)
        if length >= len(text) or len(encoded["input_ids"]) > context + _MARGIN:
            return encoded, length
        length *= 4


def _within(tokens: NDArray[np.int32], context: int) -> Encoded:
    # The first token is never a target.
    targets = np.flatnonzero(tokens[1:] >= 0) + 1
    kept = targets[targets < context]
    return Encoded([tokens[: kept[-1] + 1]] if len(kept) else [], len(kept) < len(targets))


def lacking(tokens: list[int], first: list[int], last: list[int]) -> tuple[list[int], list[int]]:
    """Of the start and end tokens, those that a text does not spell out itself."""
    return first * (tokens[:1] != first), last * (tokens[-1:] != last)


def start_and_end_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """A document begins as the tokenizer begins one, and has an end token, so that models learn to stop."""
    first = tokenizer("a")["input_ids"][:1]
    adds_start = (
        first == [tokenizer.bos_token_id]
        and first != tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    )
    return first if adds_start else [], [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def token_ids(sample: Any) -> Any:
    """Of a stored sample, which may be an array or a tensor: the complements undone."""
    return sample ^ (sample >> 31)
