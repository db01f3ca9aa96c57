"""Documents as a pretrained tokenizer's tokens, cut into samples that fit the model."""

import copy
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hydraspeed.private.transformers import encodes_by_its_backend_alone
from hydraspeed.tasks.hf.chat import start_and_end_tokens


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.start, self.end = start_and_end_tokens(tokenizer)
        # Past transformers, which takes longer to wrap the tokens than its backend to find them.
        self._backend = (
            copy.deepcopy(tokenizer.backend_tokenizer) if encodes_by_its_backend_alone(tokenizer) else None
        )
        if self._backend is not None:
            self._backend.encode_special_tokens = tokenizer.split_special_tokens

    @property
    def is_thread_safe(self) -> bool:
        return self._backend is not None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """On all cores."""
        if self._backend is not None:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return (
            list(self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
            if texts
            else []
        )


class Cutter:
    """A sample's first token is no target, so the samples of one document overlap by one token."""

    def __init__(self, context: int, held: list[int]) -> None:
        self._context = context
        # The end of a document that is not finished.
        self.held = held
        self._tokens, self._lengths = array("i"), array("q")

    def add(self, tokens: list[int], ends_document: bool) -> None:
        tokens, start = self.held + tokens, 0
        while len(tokens) - start >= self._context:
            self.add_whole(tokens[start : start + self._context])
            start += self._context - 1
        self.held = tokens[start:]
        if ends_document:
            self.add_whole(self.held)
            self.held = []

    def add_whole(self, sample: list[int]) -> None:
        if len(sample) > 1:
            self._tokens.fromlist(sample)
            self._lengths.append(len(sample))

    def take(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The samples since the last call, end to end, and their lengths."""
        taken = np.array(self._tokens, np.int32), np.array(self._lengths, np.int64)
        del self._tokens[:], self._lengths[:]
        return taken


def between_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut before a space, which is where tokenizers cut too."""
    held = ""
    for chunk in chunks:
        if held:
            end = len(held[: max(0, held.rfind(" "))].rstrip()) or len(held)
            yield held[:end]
            held = held[end:]
        held += chunk
    yield held
