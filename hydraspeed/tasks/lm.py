"""`task=lm`: a GPT that predicts the next character of a text, or the next token of a token file."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.corpus import Corpus, from_text, from_tokens
from hydraspeed.tasks.gpt import GPT
from hydraspeed.tasks.text import TextSource, part, require_fraction, require_positive
from hydraspeed.tasks.tokens import (
    MappedTokens,
    TokenFiles,
    Tokens,
    digest,
    open_tokens,
    require_in_vocabulary,
)
from hydraspeed.weight_kinds import Kind, kinds_in

PADDING = -100


class Windows:
    """Runs of `context` tokens, with the token after each as its target.

    Training windows start at a random point of their stretch, so that epochs differ. Validation windows
    tile the text, and the last one is padded, so that each target counts once.
    """

    is_uniform = True

    def __init__(
        self, tokens: Tokens, context: int, shifted: bool, vocabulary: int | None, alphabet: str = ""
    ) -> None:
        """With `vocabulary`, each window is checked against it: a token file may be too large to scan."""
        self._vocabulary = vocabulary
        self._tokens, self._alphabet = tokens, alphabet
        self._context = context
        self._shifted = shifted

    def __len__(self) -> int:
        whole, rest = divmod(max(0, len(self._tokens) - 1), self._context)
        return whole + (rest > 0 and not (self._shifted and whole))

    def sample_cost(self, index: int) -> int:
        return self._context

    def total_cost(self) -> int:
        return self._context * len(self)

    def content_digest(self) -> int:
        return zlib.crc32(self._alphabet.encode(), digest(self._tokens))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * self._context
        room = len(self._tokens) - self._context - start
        if self._shifted and room > 0:
            start += int(torch.randint(min(self._context, room), ()))
        tokens = np.array(self._tokens[start : start + self._context + 1], np.int64)
        if self._vocabulary is not None:
            require_in_vocabulary(tokens, self._vocabulary)
        window = torch.from_numpy(tokens)
        inputs, targets = window[:-1], window[1:]
        if missing := self._context - len(inputs):
            return functional.pad(inputs, (0, missing)), functional.pad(targets, (0, missing), value=PADDING)
        return inputs, targets


class LanguageModel:
    _explicit_up_to_stage = 3

    def __init__(
        self,
        path: str | None = None,
        context: int = 64,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
        bias: bool = False,
        val_fraction: float = 0.1,
        vocab_size: int | None = None,
    ) -> None:
        require_positive(context=context, layers=layers, heads=heads, width=width)
        require_fraction(dropout=dropout, val_fraction=val_fraction)
        if width % heads:
            raise ConfigError(f"task.width={width} must be a multiple of task.heads={heads}.")
        if not isinstance(bias, bool):
            raise ConfigError(f"task.bias: must be true or false, not {bias!r}.")
        self._source = _open(path, vocab_size)
        self._vocab_size = vocab_size
        self._context = context
        self._shape = (context, layers, heads, width, dropout, bias)
        self._val_fraction = val_fraction

    @cached_property
    def _corpus(self) -> Corpus:
        if not isinstance(self._source, TextSource):
            return from_tokens(self._source, self._vocab_size)
        return from_text(self._source)

    def build_model(self) -> nn.Module:
        return GPT(self._corpus.vocabulary, *self._shape)

    def build_dataset(self, split: str) -> Windows:
        tokens = part(self._corpus.tokens, split, self._val_fraction)
        if split == "train" and len(tokens) <= self._context:
            raise ConfigError(
                f"task.path: {self._source.path or self._source} is too short: it has {len(tokens)} tokens "
                f"to train on, and task.context={self._context} needs at least {self._context + 1}."
            )
        vocabulary = None if isinstance(self._source, TextSource) else self._corpus.vocabulary
        return Windows(tokens, self._context, split == "train", vocabulary, self._corpus.alphabet or "")

    def losses(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, targets = batch
        logits = model(inputs).flatten(0, 1)
        return {
            "lm": functional.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum")
        }

    def counts(self, batch: tuple[Tensor, Tensor]) -> dict[str, int]:
        return {"lm": int((batch[1] != PADDING).sum())}

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        return decay_matrices_only(model)

    def sample(self, model: nn.Module) -> str:
        device = next(model.parameters()).device
        tokens = np.asarray(self._corpus.tokens[:16]).tolist()
        for _ in range(240):
            logits = model(torch.tensor([tokens[-self._context :]], device=device))[0, -1]
            tokens.append(draw(logits))
        return self._corpus.decode(tokens)


def _open(path: str | None, vocab_size: int | None) -> TextSource | MappedTokens | TokenFiles:
    if (tokens := open_tokens(path)) is None:
        if vocab_size is not None:
            raise ConfigError("task.vocab_size has no effect unless task.path is a .npy or .bin token file.")
        return TextSource(path)
    if vocab_size is not None:
        require_positive(vocab_size=vocab_size)
        # The start is cheap to read, and shows most mistakes before a job is queued.
        require_in_vocabulary(tokens[: 1 << 20], vocab_size)
    return tokens


def draw(logits: Tensor) -> int:
    """The next token of a sample text."""
    return int(torch.multinomial((logits.float() / 0.7).nan_to_num().softmax(-1), 1))


def decay_matrices_only(model: nn.Module, by_shape: bool = False) -> list[dict[str, Any]]:
    """Embeddings decay too, and biases and gains do not. `by_shape` is how earlier releases told them apart."""
    decays = {
        each: each.dim() > 1 if by_shape else kind is not Kind.VECTOR
        for each, kind in kinds_in(model).items()
    }
    return [
        {"params": [each for each in model.parameters() if decays[each]]},
        {"params": [each for each in model.parameters() if not decays[each]], "weight_decay": 0.0},
    ]
