"""From files to samples, once: the cache is found again unless a file, the tokenizer or a setting has changed."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import lacking, token_ids
from hydraspeed.tasks.hf.conversations import BadRecord
from hydraspeed.tasks.hf.documents import Cutter, Encoder, between_words
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.reader import Reader
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.hf.sources import DataFile
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.token_store import Block, Facts, entry_for, file_version, made_once

# Raised when the same files come to give other samples, which outdates the caches.
_EDITION = 5
_TEXT_CONTEXT, _CHAT_CONTEXT = 128, 2048
# For each core, a batch has this many records or characters, whichever comes first.
_RECORDS, _CHARACTERS = 256, 1 << 17
# A longer record is tokenised in passages, as a plain text is.
_LONG_RECORD = 1 << 20
_COUNTED = (
    *("conversations", "cut", "without_targets", "harmed", "lacking", "without_words", "split"),
    *("documents", "empty", "characters", "with_field", "highest"),
)
_NAMED_FIELDS = 20
_QUIET_BYTES = 1 << 20
# From here on, the cache's whole size can be foreseen.
_TELLING_BYTES = 1 << 26


class _Piece(NamedTuple):
    """A record, or a passage of a plain text, with its number in its file."""

    file: int
    number: int
    content: Any
    place: str = ""
    has_field: bool = False
    unread: Mapping[str, int] = {}
    begins: bool = True
    ends: bool = True


class Corpus:
    def __init__(
        self,
        files: Sequence[DataFile],
        pretrained: Pretrained,
        reader: Reader,
        context: int | None,
        template: str | None,
    ) -> None:
        self._files, self._pretrained, self._reader, self._template = files, pretrained, reader, template
        self._key = files[0].key
        limit = pretrained.max_positions
        if context and context > limit:
            raise ConfigError(
                f"task.context={context} is more than the {limit} tokens that {pretrained.name} takes."
            )
        usual = (_TEXT_CONTEXT, _CHAT_CONTEXT + getattr(reader, "answer_tokens", 0))
        self._text_context, self._chat_context = (context or min(each, limit) for each in usual)
        self._encoder = Encoder(pretrained.tokenizer)
        self._chat = reader.format(pretrained, template)
        self._bytes_read = 0
        # The files of one archive follow each other, and it counts once.
        sizes = (
            each.size * (later is None or later.path != each.path)
            for each, later in pairwise([*files, None])
            if each
        )
        self._sizes = list(accumulate(sizes, initial=0))
        self._shown_percent = -1

    def samples(self) -> Samples:
        versions = self._versions()
        tokenizer = self._pretrained.tokenizer
        rules = (
            tokenizer.backend_tokenizer.to_str()
            if tokenizer.is_fast
            else sorted(tokenizer.get_vocab().items())
        )
        settings = (
            self._reader,
            self._text_context,
            self._chat_context,
            self._template or tokenizer.chat_template,
        )
        special = (
            type(tokenizer).__name__,
            tokenizer.special_tokens_map,
            self._encoder.start,
            self._encoder.end,
            tokenizer.split_special_tokens,
        )
        self._folder = entry_for(_EDITION, versions, rules, special, settings)
        try:
            tokens = made_once(self._folder, lambda facts: self._blocks(facts, versions), self._wait)
        except OSError as error:
            raise ConfigError(
                f"{self._key}: its tokens cannot be written to {self._folder}: {error.strerror or error}. What is "
                "done is kept. Make room, or move the cache with XDG_CACHE_HOME."
            ) from None
        self._check(tokens.facts)
        return Samples(tokens, range(len(tokens)))

    def _check(self, facts: dict[str, Any]) -> None:
        vocabulary = self._pretrained.config.vocab_size
        if facts.get("highest", 0) >= vocabulary:
            raise ConfigError(
                f"task.model: the tokenizer of {self._pretrained.name} gives the token {facts['highest']}, and the "
                f"model has only {vocabulary}. Call resize_token_embeddings() before saving it."
            )
        if facts.get("conversations") and not facts["arrays"]:
            raise ConfigError(
                f"{self._key}: all {self._reader.noun} would be left out, so there is nothing to learn. "
                f"{self._reader.why_left_out(self._chat_context)}. Check the data and task.context."
            )

    def _versions(self) -> list[object]:
        return [
            (each.kind, each.member, file_version(each.path) if each.path else sys.version)
            for each in self._files
        ]

    def _blocks(self, facts: Facts, versions: list[object]) -> Iterator[Block]:
        """While one batch is tokenised, the next is read and the last is written."""
        tally = Counter({name: facts.get(name, 0) for name in _COUNTED})
        unread = Counter[str](facts.get("unread"))
        cutter, written = Cutter(self._text_context, facts.get("held", [])), 4 * facts.get("values", 0)
        if facts:
            notices().note(f"Tokenising resumes from {facts['percent']}% of {self._key}.")
        with ThreadPoolExecutor(1) as thread:
            started = (
                (
                    batch,
                    thread.submit(
                        self._encoder.encode,
                        [each.content for each in batch if isinstance(each.content, str)],
                    ),
                    self._bytes_read,
                )
                for batch in _batches(self._pieces(*facts.get("next", (0, 0))))
            )
            for (batch, encoded, bytes_read), following in pairwise(chain(started, [None])):  # type: ignore[misc]
                if following is not None and not self._encoder.is_thread_safe:
                    following[1].result()
                self._cut(batch, iter(encoded.result()), cutter, tally)
                for piece in batch:
                    unread.update(piece.unread)
                flat, lengths = cutter.take()
                tally["highest"] = max(tally["highest"], int(token_ids(flat).max(initial=0)))
                percent, written = 100 * bytes_read // max(1, self._sizes[-1]), written + flat.nbytes
                self._show("tokenising", percent)
                self._require_room(written, bytes_read)
                place = {
                    "next": (batch[-1].file, batch[-1].number + 1),
                    "held": cutter.held,
                    "percent": percent,
                    "unread": dict(unread.most_common(_NAMED_FIELDS)),
                }
                yield (
                    flat,
                    lengths,
                    {
                        **tally,
                        **place,
                        "text_context": self._text_context,
                        "chat_context": self._chat_context,
                    },
                )
        if self._versions() != versions:
            raise ConfigError(f"{self._key}: a file changed while it was being read.")

    def _pieces(self, first_file: int, first_number: int) -> Iterator[_Piece]:
        for number in range(first_file, len(self._files)):
            yield from islice(self._of_file(number), first_number if number == first_file else 0, None)

    def _of_file(self, which: int) -> Iterator[_Piece]:
        def on_read(position: int) -> None:
            self._bytes_read = self._sizes[which] + position

        file = self._files[which]
        if file.kind != "text":
            pieces: Iterator[_Piece] = (
                each
                for place, (content, has_field, unread) in self._reader.records(file, on_read)
                for each in self._in_passages(_Piece(which, 0, content, place, has_field, unread))
            )
        elif any(chunk.strip() for chunk in file.chunks()):
            pieces = _passages(which, file.chunks(on_read))
        else:
            return
        for number, piece in enumerate(pieces):
            yield piece._replace(number=number)

    def _in_passages(self, piece: _Piece) -> Iterator[_Piece]:
        text = piece.content
        if not isinstance(text, str) or len(text) <= _LONG_RECORD or self._reader.is_earlier:
            yield piece
            return
        chunks = (text[start : start + _CHARACTERS] for start in range(0, len(text), _CHARACTERS))
        for each in _passages(piece.file, chunks):
            yield piece._replace(content=each.content, ends=each.ends) if each.begins else each

    def _cut(
        self, batch: list[_Piece], encoded: Iterator[list[int]], cutter: Cutter, tally: Counter[str]
    ) -> None:
        tally["with_field"] += sum(each.has_field for each in batch)
        for piece in batch:
            if isinstance(piece.content, str):
                tokens, start, end = next(encoded), self._encoder.start, self._encoder.end
                is_empty = piece.begins and not piece.content
                if not self._reader.is_earlier:
                    start, end = lacking(tokens, start, end)
                    is_empty = piece.begins and piece.ends and not piece.content.strip()
                if not is_empty:
                    cutter.add(start * piece.begins + tokens + end * piece.ends, piece.ends)
                tally["documents"] += piece.begins
                tally["empty"] += is_empty
                tally["characters"] += len(piece.content)
                continue
            try:
                chat = self._chat.encode(piece.content, self._chat_context)
            except BadRecord as fault:
                raise fault.at(piece.place, self._key) from None
            tally.update(
                conversations=1,
                cut=chat.was_cut,
                without_targets=not chat.samples,
                harmed=chat.was_cut or not chat.samples,
                lacking=chat.lacks_context,
                without_words=chat.lacks_words,
                split=len(chat.samples) > 1,
            )
            for sample in chat.samples:
                cutter.add_whole(sample.tolist())

    def _wait(self, facts: Facts) -> None:
        self._show("tokenising in another process", facts.get("percent", 0))

    def _show(self, label: str, percent: int) -> None:
        notices().beat()
        if percent > self._shown_percent and self._sizes[-1] > _QUIET_BYTES:
            notices().progress(label, percent, f"of {self._sizes[-1] / 1e6:,.0f} MB in {self._key}")
            self._shown_percent = percent

    def _require_room(self, written: int, bytes_read: int) -> None:
        """Long before the disk is full. A compressed file may be uneven, hence the margin."""
        if bytes_read >= _TELLING_BYTES and self._folder.exists():
            needed, free = written * (self._sizes[-1] / bytes_read - 1), shutil.disk_usage(self._folder).free
            if 0.8 * needed > free:
                raise OSError(
                    f"they will need about {needed / 1e9:,.1f} GB more, and {free / 1e9:,.1f} GB are free"
                )


def _passages(file: int, chunks: Iterable[str]) -> Iterator[_Piece]:
    """Of one document, because a tokenizer needs many times the memory of its input."""
    for number, (passage, following) in enumerate(pairwise(chain(between_words(chunks), [None]))):
        yield _Piece(file, number, passage or "", begins=number == 0, ends=following is None)


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    cores, batch, characters = len(os.sched_getaffinity(0)), [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.content) if isinstance(piece.content, str) else _CHARACTERS // 32
        if len(batch) >= cores * _RECORDS or (len(batch) >= cores and characters >= cores * _CHARACTERS):
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
