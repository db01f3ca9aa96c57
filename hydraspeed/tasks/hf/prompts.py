"""Prompts to answer: their tokens, and in a second store their records, whose columns the rewards get."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hydraspeed.errors import ConfigError, suggest
from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.answers import AnswerFormat, Prompt, as_messages, template_options
from hydraspeed.tasks.hf.chat import Encoded, token_ids
from hydraspeed.tasks.hf.conversations import (
    BadRecord,
    Fields,
    is_blank,
    list_of,
    messages_of,
    spelt,
    text_of,
)
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.reader import RecordReader, Source
from hydraspeed.tasks.hf.records import Record, holds_messages
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.hf.sources import DataFile
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.token_store import Block, Facts, Store, derived

SUMS = Path(__file__).with_name("sums.jsonl")
_RECORDS_AT_ONCE = 256


class Question(NamedTuple):
    prompt: Prompt
    columns: dict[str, Any]


class PromptSample(NamedTuple):
    """A sample."""

    tokens: list[int]
    # As the record has it.
    prompt: Any
    columns: dict[str, Any]


@dataclass(frozen=True)
class PromptReader(RecordReader):
    answer_tokens: int = 0
    noun = "prompts"
    legend = "the model's answers follow this"

    def sources(self, named: Any, key: str) -> dict[str, Source]:
        return super().sources(SUMS if named is None else named, key)

    def record(self, row: Any, ignored: Collection[str], file: DataFile) -> Record:
        own = Fields(super().record(row, ignored, file).content, ignored)
        name = self.field if self.field in own.left else own.find([self.field], or_blank=True)
        if name is None:
            hint = suggest(self.field, map(str, row))
            raise BadRecord(
                f" has no field '{self.field}'. {hint} task.field names the prompt's.", "task.field"
            )
        if is_blank(value := own.left.pop(name)):
            raise BadRecord(f": its '{name}' is empty.")
        content = (
            messages_of(value, name, ignored) if holds_messages(value) else text_of(spelt(value), f"'{name}'")
        )
        if as_messages(content, "user")[-1]["role"] == "assistant":
            raise BadRecord(
                f": its '{name}' ends with the assistant's message, so there is nothing to answer."
            )
        columns = {str(key): each for key, each in own.left.items()}
        tools = list_of(own.take(fields.TOOLS[:1]) or [], "tools") or None
        options = template_options(own.take(["chat_template_kwargs"]))
        is_instruction = isinstance(content, str) and fields.key_of(name) == "instruction"
        if is_instruction and (given := own.take(fields.CONTEXT[:1])):
            content = f"{content}\n\n{spelt(given)}"
        # By the column and not by its value, so that a table's rows are all of one kind.
        system = own.find(fields.SYSTEM, or_blank=True)
        if tools or options or is_instruction or system is not None:
            content = as_messages(content, "user")
            if not is_blank(own.left.get(system)) and all(each["role"] != "system" for each in content):
                content = [{"role": "system", "content": text_of(own.left[system], f"'{system}'")}, *content]
        return Record(Question(Prompt(content, tools, options), columns), True, {})

    def format(self, pretrained: Pretrained, template: str | None) -> "_PromptFormat":
        return _PromptFormat(
            AnswerFormat(pretrained.tokenizer, template, pretrained.name), self.answer_tokens
        )

    def real_part(self, sample: Tensor) -> Tensor:
        return sample[:-1]

    def why_left_out(self, context: int) -> str:
        return f"With task.max_new_tokens={self.answer_tokens} more, they have over {context:,} tokens"


class _PromptFormat(NamedTuple):
    answers: AnswerFormat
    answer_tokens: int

    def encode(self, question: Question, context: int) -> Encoded:
        """A sample has to end with a target, and here the token 0 stands for the answer."""
        tokens = self.answers.prompt_tokens(question.prompt, context)
        if not 0 < len(tokens) <= context - self.answer_tokens:
            return Encoded([], False)
        sample = np.array([*(~each for each in tokens), 0], np.int32)
        return Encoded([sample], False, self.answers.lacks_context(question.prompt))


class Prompts:
    def __init__(self, samples: Samples, records: Store) -> None:
        self._samples, self._records = samples, records
        self.columns: list[str] = records.facts.get("columns", [])
        self.longest: int = records.facts.get("longest", 0)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> PromptSample:
        prompt, columns = json.loads(self._records[self._samples.number(index)].tobytes())
        tokens = token_ids(self._samples[index][:-1]).tolist()
        return PromptSample(tokens, prompt, dict.fromkeys(self.columns) | columns)

    def content_digest(self) -> int:
        return int(self._samples.content_digest() ^ self._records.facts["checksums"][0])


def with_records(
    samples: Samples, files: Sequence[DataFile], reader: PromptReader, encoder: _PromptFormat
) -> Prompts:
    store = samples.store

    def blocks(facts: Facts) -> Iterator[Block]:
        kept: Iterator[Any] = (record.content for file in files for _, record in reader.records(file))
        if store.facts.get("without_targets"):
            kept = (each for each in kept if encoder.encode(each, store.facts["chat_context"]).samples)
        kept, columns = islice(kept, facts.get("arrays", 0), None), dict.fromkeys(facts.get("columns", ()))
        longest = int(np.diff(store.ends(0, len(store))).max(initial=1)) - 1
        while batch := list(islice(kept, _RECORDS_AT_ONCE)):
            notices().beat()
            texts = [json.dumps([each.prompt.content, each.columns], default=str).encode() for each in batch]
            columns |= dict.fromkeys(name for each in batch for name in each.columns)
            lengths = np.array(list(map(len, texts)))
            yield (
                np.frombuffer(b"".join(texts), np.uint8),
                lengths,
                {"columns": list(columns), "longest": longest},
            )

    records = derived(store, "records", blocks, files[0].key)
    if len(records) != len(store):
        raise ConfigError(f"{files[0].key}: a file changed while it was being read. Delete {records.home}.")
    return Prompts(samples, records)
