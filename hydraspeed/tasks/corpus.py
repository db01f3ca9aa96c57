"""A text as an array of character numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hydraspeed.tasks.text import TextSource

Tokens = NDArray[np.integer[Any]]
_CODE_POINTS = 0x110000


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    vocabulary: int
    alphabet: str

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


def from_text(source: TextSource) -> Corpus:
    seen = np.zeros(_CODE_POINTS, dtype=bool)
    for chunk in source.chunks():
        seen[_code_points(chunk)] = True
    alphabet = "".join(map(chr, np.flatnonzero(seen)))
    numbers = (np.cumsum(seen) - 1).astype(np.min_scalar_type(len(alphabet)))
    tokens = np.concatenate([numbers[_code_points(chunk)] for chunk in source.chunks()])
    return Corpus(tokens, len(alphabet), alphabet)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
