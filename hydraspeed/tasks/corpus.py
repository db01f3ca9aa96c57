"""What `lm` learns from: a text as character numbers, or the tokens of a token file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.text import TextSource
from hydraspeed.tasks.token_store import Block, Facts, Store, entry_for, file_version, made_once
from hydraspeed.tasks.tokens import StoredTokens, TokenArray, Tokens, scanned

# A text up to this size is tokenised in a moment, and is not worth a file.
IN_MEMORY_BYTES = 16 << 20
_SCANNED_AT_ONCE = 1 << 20
_CODE_POINTS = 0x110000


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    vocabulary: int
    # A token file does not say what its numbers stand for.
    alphabet: str | None

    def decode(self, tokens: Sequence[int]) -> str:
        if self.alphabet is None:
            return " ".join(map(str, tokens))
        return "".join(self.alphabet[token] for token in tokens)


def from_tokens(tokens: Tokens, vocabulary: int | None) -> Corpus:
    blocks = (scanned(tokens, start, _SCANNED_AT_ONCE) for start in range(0, len(tokens), _SCANNED_AT_ONCE))
    return Corpus(tokens, vocabulary or max(int(block.max()) for block in blocks) + 1, None)


def from_text(source: TextSource) -> Corpus:
    if source.path is None or source.path.stat().st_size <= IN_MEMORY_BYTES:
        alphabet = _alphabet_of(source)
        return Corpus(np.concatenate(list(_encode(source, alphabet))), len(alphabet), alphabet)
    store = _cached(source, source.path)
    alphabet = store.facts["alphabet"]
    return Corpus(StoredTokens(store, range(store.facts["values"])), len(alphabet), alphabet)


def _cached(source: TextSource, path: Path) -> Store:
    def blocks(facts: Facts) -> Iterator[Block]:
        alphabet = facts.get("alphabet") or _alphabet_of(source)
        for tokens in islice(_encode(source, alphabet), facts.get("arrays", 0), None):
            yield tokens, np.array([len(tokens)]), {"alphabet": alphabet}
        if file_version(path) != version:
            raise ConfigError(f"task.path: {path} changed while it was being read.")

    folder = entry_for("characters", version := file_version(path))
    try:
        store = made_once(folder, blocks)
    except OSError as error:
        raise ConfigError(
            f"task.path: the tokens of {path} cannot be written to {folder}: {error.strerror}. Make room, or "
            "move the cache with XDG_CACHE_HOME."
        ) from None
    if store.folder != folder:
        notices().note(f"{folder} cannot be written to, so each rank tokenises {path}. Set XDG_CACHE_HOME.")
    return store


def _alphabet_of(source: TextSource) -> str:
    seen = np.zeros(_CODE_POINTS, dtype=bool)
    for chunk in source.chunks():
        seen[_code_points(chunk)] = True
    return "".join(map(chr, np.flatnonzero(seen)))


def _encode(source: TextSource, alphabet: str) -> Iterator[TokenArray]:
    numbers = np.zeros(_CODE_POINTS, dtype=np.min_scalar_type(len(alphabet)))
    numbers[_code_points(alphabet)] = np.arange(len(alphabet))
    return (numbers[_code_points(chunk)] for chunk in source.chunks())


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
