"""Preference pairs: from records in TRL's layouts to samples.

A stored pair is the prompt and the chosen answer, and then the prompt's last token and the rejected answer.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hydraspeed.errors import suggest
from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.answers import AnswerFormat, Prompt, as_messages, template_options
from hydraspeed.tasks.hf.chat import Encoded
from hydraspeed.tasks.hf.conversations import BadRecord, Fields, Message, list_of
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.reader import RecordReader, Source
from hydraspeed.tasks.hf.records import Record, RecordLayout, holds_messages, unread
from hydraspeed.tasks.hf.sources import DataFile

Content = str | list[Message]


class Pair(NamedTuple):
    prompt: Prompt
    # The chosen and the rejected one. None if the record is marked as not to be learnt.
    answers: list[Content] | None
    is_implicit_text: bool


@dataclass(frozen=True)
class PairReader(RecordReader):
    noun = "pairs"
    legend = "the chosen answer and then the rejected one are between [[ and ]]"
    between = " or "

    def sources(self, named: Any, key: str) -> dict[str, Source]:
        """An export needs none."""
        return {} if named is None else super().sources(named, key)

    def record(self, row: Any, ignored: Collection[str], file: DataFile) -> Record:
        own = Fields(super().record(row, ignored, file).content, ignored)
        return Record(_PairLayout(own, ignored).pair(), True, dict.fromkeys(unread(own), 0))

    def format(self, pretrained: Pretrained, template: str | None) -> "_PairFormat":
        return _PairFormat(pretrained.tokenizer, template, pretrained.name)

    def why_left_out(self, context: int) -> str:
        return (
            f"Their prompts leave no room for an answer within {context:,} tokens, or a flag rules them out"
        )


class _PairLayout(RecordLayout):
    def pair(self) -> Pair:
        own = self._own
        answers = [self._answer(keys) for keys in (fields.CHOSEN, fields.REJECTED)]
        tools, options = list_of(own.take(fields.TOOLS) or [], "tools"), own.take(["chat_template_kwargs"])
        begins_a_chat = any(isinstance(each, list) and each[0]["role"] != "assistant" for each in answers)
        are_texts = all(isinstance(each, str) for each in answers)
        question = own.find(("prompt", *fields.TURNS, *fields.QUESTION), or_blank=are_texts)
        question = None if begins_a_chat or own.left.get(question) is None else question
        # By the columns and not by their values, so that a table's rows are all of one kind.
        framing = {own.find([key], or_blank=True) for key in (*fields.SYSTEM, *fields.CONTEXT[:1])}
        is_plain = are_texts and not framing - {None, question}
        if question is None:
            prompt, answers = _split_common_prompt(
                answers if are_texts else [as_messages(each, "assistant") for each in answers]
            )
        elif holds_messages(own.left[question]):
            prompt, is_plain = self._turn(question, "user"), False
        else:
            self._parts = [self._text(question)]
            while name := own.find(fields.CONTEXT):
                self._parts.append(self._text(name))
            prompt = "\n\n".join(self._parts)
            is_plain &= len(self._parts) == 1 and fields.key_of(question) == "prompt"
        messages = self._with_what_comes_before(as_messages(prompt, "user"))
        self._require_no_other_text(
            [*messages, *(turn for each in answers[::-1] for turn in as_messages(each, "assistant"))]
        )
        is_plain &= len(messages) == 1 and not (tools or options)
        is_implicit_text = are_texts and question is None
        if is_implicit_text and not is_plain:
            raise _no_turns("the fields beside them")
        if not is_plain and not prompt:
            raise BadRecord(" has no prompt, and its two answers do not begin with the same message.")
        content = prompt if is_plain else messages
        return Pair(
            Prompt(content, tools or None, template_options(options)),
            answers if own.is_learnt("the record") else None,
            is_implicit_text,
        )

    def _answer(self, keys: tuple[str, ...]) -> Content:
        own = self._own
        if (name := own.find(keys, or_blank=True)) is None or own.left[name] in (None, []):
            hint = suggest(keys[0], map(str, own.left)) if name is None else ""
            raise BadRecord(f" has no '{keys[0]}' answer. {hint}")
        if isinstance(value := own.left[name], Mapping):
            own.left[name] = [value if value.keys() & fields.ROLE else {"role": "assistant", **value}]
        return self._turn(name, "assistant") if holds_messages(own.left[name]) else self._text(name)


def _no_turns(cause: str) -> BadRecord:
    """Their common start may end in the middle of a word."""
    return BadRecord(
        f" has two whole texts and no prompt, so it cannot be a conversation, as {cause} would have it. Give the "
        "prompt a field of its own."
    )


def _split_common_prompt(answers: list[Any]) -> tuple[Content, list[Content]]:
    """An implicit prompt is what the two begin with. A space before the first difference is the answers'."""
    chosen, rejected = answers
    shortest = min(len(chosen), len(rejected))
    end = next((at for at in range(shortest) if chosen[at] != rejected[at]), None)
    end = max(0, shortest - 1) if end is None else end - (chosen[:end][-1:] == " ")
    return chosen[:end], [chosen[end:], rejected[end:]]


class _PairFormat(AnswerFormat):
    def encode(self, pair: Pair, context: int) -> Encoded:
        if pair.is_implicit_text and self._templates_texts:
            raise _no_turns("task.chat_template")
        wholes = self.samples(pair.prompt, pair.answers, context) if pair.answers else []
        cut = [each[:context] for each in wholes]
        if not cut or not all(len(each) and each[-1] >= 0 for each in cut):
            return Encoded([], False)
        stored = np.concatenate([cut[0], cut[1][(cut[1] < 0).sum() - 1 :]])
        return Encoded([stored], max(map(len, wholes)) > context, self.lacks_context(pair.prompt))


def chosen_and_rejected(stored: Tensor) -> list[Tensor]:
    *prompt, seam = np.flatnonzero(stored.numpy() < 0).tolist()
    return [stored[:seam], torch.cat([stored[: len(prompt) - 1], stored[seam:]])]
