"""A prompt and its answers as tokens, cut where TRL cuts them, so that the losses are TRL's."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hydraspeed.tasks.hf.chat import start_of
from hydraspeed.tasks.hf.conversations import BadRecord, Conversation, Message, list_of, shown
from hydraspeed.tasks.hf.template import Template


class Prompt(NamedTuple):
    # A text is taken as it is, and messages go through the chat template.
    content: str | list[Message]
    tools: list[Any] | None = None
    # For the template, such as enable_thinking.
    options: Mapping[str, Any] = {}


class AnswerFormat:
    def __init__(self, tokenizer: Any, template: str | None, model: str) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer, template, model)
        # Who names a template wants it used.
        self._templates_texts = template is not None

    def prompt_tokens(self, prompt: Prompt, context: int) -> list[int]:
        """More than `context` of them may be only its start."""
        if (chat := self._chat(prompt)) is None:
            return self._tokens(str(prompt.content), context, is_plain=True)
        return self._tokens(self._template.prompt(chat.messages, chat.tools, **prompt.options), context)

    def samples(
        self, prompt: Prompt, answers: Sequence[str | list[Message]], context: int
    ) -> list[NDArray[np.int32]]:
        """The prompt with each answer, not yet cut to `context`. The targets begin at the same place in all."""
        wholes = [self._with_answer(prompt, each, context) for each in answers]
        # A token may span the seam, and is then the answer's.
        columns = zip(self.prompt_tokens(prompt, context), *wholes, strict=False)
        start = max(1, sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        return [np.array([*(~token for token in each[:start]), *each[start:]], np.int32) for each in wholes]

    def lacks_context(self, prompt: Prompt) -> bool:
        """Whether the template leaves out the tools or a message."""
        chat = self._chat(prompt)
        text = chat and self._template.attempt(chat.messages, chat.tools)
        return bool(chat and text and self._template.leaves_out_context(chat, text))

    def _with_answer(self, prompt: Prompt, answer: str | list[Message], context: int) -> list[int]:
        if (chat := self._chat(prompt, as_messages(answer, "assistant"))) is not None:
            return self._tokens(self._template.render(chat.messages, chat.tools, **prompt.options), context)
        text, end = f"{prompt.content}{answer}", self._tokenizer.eos_token or ""
        return self._tokens(text.removesuffix(end) + end, context, is_plain=True)

    def _chat(self, prompt: Prompt, answer: Sequence[Message] = ()) -> Conversation | None:
        if isinstance(prompt.content, str) and not self._templates_texts:
            return None
        chat = Conversation([*as_messages(prompt.content, "user"), *answer], prompt.tools)
        return self._template.fitted(chat, is_earlier=False)

    def _tokens(self, text: str, context: int, is_plain: bool = False) -> list[int]:
        start = self._tokenizer.bos_token
        adds_start = is_plain and not (start and text.startswith(start))
        return list(start_of(self._tokenizer, text, context, add_special_tokens=adds_start)[0]["input_ids"])


def as_messages(content: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def template_options(value: Any) -> dict[str, Any]:
    """A record's chat_template_kwargs. A table holds them as JSON, with a null for those of other rows."""
    [options] = list_of(f"[{value}]" if isinstance(value, str) else [value or {}], "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise BadRecord(f": 'chat_template_kwargs' must be an object, not {shown(value)}.")
    return {key: each for key, each in options.items() if each is not None}
