"""`task=word2vec`: skip-gram word vectors with negative sampling (Mikolov et al., 2013)."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.text import TextSource, part, require_fraction, require_positive
from hydraspeed.tasks.tokens import digest

# Centre words in one sample.
_PASSAGE = 32
Batch = tuple[Tensor, Tensor, Tensor]


class SkipGram(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.centres = nn.Embedding(vocabulary, width, sparse=True)
        self.contexts = nn.Embedding(vocabulary, width, sparse=True)
        for embedding in (self.centres, self.contexts):
            nn.init.normal_(embedding.weight, std=0.5 / width**0.5)

    def forward(self, centres: Tensor, *others: Tensor) -> list[Tensor]:
        """For each tensor of other words, how well each of them goes with its centre word."""
        vectors = self.centres(centres).unsqueeze(-2)
        return [(self.contexts(words) * vectors).sum(-1) for words in others]


class Passages:
    """Each sample holds centre words, the neighbours of each, and noise words to tell them from."""

    def __init__(self, words: Tensor, cumulative_noise: Tensor, window: int, negatives: int) -> None:
        self._words = words
        self._cumulative_noise = cumulative_noise
        self._window = window
        self._negatives = negatives
        self._offsets = torch.tensor([offset for offset in range(-window, window + 1) if offset])

    def __len__(self) -> int:
        return max(0, len(self._words) - 2 * self._window) // _PASSAGE

    def content_digest(self) -> int:
        return digest(self._words.numpy())

    def __getitem__(self, index: int) -> Batch:
        centres = torch.arange(_PASSAGE) + index * _PASSAGE + self._window
        draws = torch.rand(_PASSAGE, self._negatives, dtype=torch.float64) * self._cumulative_noise[-1]
        noise = torch.searchsorted(self._cumulative_noise, draws)
        return self._words[centres], self._words[centres[:, None] + self._offsets], noise


class Word2Vec:
    _explicit_up_to_stage = 3

    def __init__(
        self,
        path: str | None = None,
        width: int = 64,
        window: int = 2,
        negatives: int = 5,
        val_fraction: float = 0.1,
    ) -> None:
        require_positive(width=width, window=window, negatives=negatives)
        require_fraction(val_fraction=val_fraction)
        self._source = TextSource(path)
        self._width = width
        self._window = window
        self._negatives = negatives
        self._val_fraction = val_fraction

    @cached_property
    def _frequencies(self) -> dict[str, int]:
        return dict(Counter(_words(self._source)).most_common())

    @cached_property
    def _text(self) -> Tensor:
        numbers = {word: number for number, word in enumerate(self._frequencies)}
        return torch.tensor([numbers[word] for word in _words(self._source)], dtype=torch.long)

    def build_model(self) -> nn.Module:
        return SkipGram(len(self._frequencies), self._width)

    def build_dataset(self, split: str) -> Passages:
        noise = torch.tensor(list(self._frequencies.values()), dtype=torch.float64).pow(0.75).cumsum(0)
        words = part(self._text, split, self._val_fraction)
        passages = Passages(words, noise, self._window, self._negatives)
        if split == "train" and not len(passages):
            raise ConfigError(
                f"task.path: {self._source} is too short: it has {len(words)} words to train on, and one "
                f"sample needs {_PASSAGE + 2 * self._window}. Words are parted by spaces or punctuation."
            )
        return passages

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        neighbours, noise = model(*batch)
        return {
            "positive": -functional.logsigmoid(neighbours.float()).sum(),
            "negative": -functional.logsigmoid(-noise.float()).sum(),
        }

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"positive": batch[1].numel(), "negative": batch[2].numel()}

    def sample(self, model: SkipGram) -> str:
        words = list(self._frequencies)
        vectors = functional.normalize(model.centres.weight[:500].float(), dim=1)
        lines = []
        for number in range(min(20, len(vectors) - 1), min(70, len(vectors)), 10):
            ranked = (vectors @ vectors[number]).argsort(descending=True).tolist()
            lines.append(f"{words[number]}: {', '.join(words[other] for other in ranked[1:6])}")
        return "\n".join(lines)


def _words(source: TextSource) -> Iterator[str]:
    """Runs of letters, digits and combining marks, in lower case."""
    unfinished = ""
    for chunk in source.chunks():
        breaks = {ord(char): " " for char in set(chunk) if unicodedata.category(char)[0] not in "LMN"}
        *words, unfinished = (unfinished + chunk.translate(breaks).lower()).split(" ")
        yield from filter(None, words)
    if unfinished:
        yield unfinished
