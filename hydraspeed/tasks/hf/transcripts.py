"""The texts in which a conversation's answers are learnt, each answer in one of them.

Mostly that is the whole conversation. But a template may drop an answer's thoughts once the talk goes on, or
write the system's message only into a prompt. Such an answer gets a text of its own: its prompt, and then itself.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.conversations import BadRecord, Conversation, Message, shown, way_out
from hydraspeed.tasks.hf.template import MARK, Span, Template
from hydraspeed.tasks.hf.tool_calls import with_calls_from_content

Transcript = tuple[str, Iterable[Span]]
_OPEN, _CLOSE = "<think>", "</think>"
_KNOWN = {"role", "content", "tool_calls", *fields.THOUGHTS}


class Transcripts:
    def __init__(self, template: Template, chat: Conversation, is_earlier: bool) -> None:
        self._template, self._is_earlier = template, is_earlier
        if any("calls_in_content" in each for each in chat.messages) and template.mentions("tool_calls"):
            chat = replace(chat, messages=list(map(with_calls_from_content, chat.messages)))
        self._chat = template.fitted(chat, is_earlier)
        # Whether the template leaves out the tools, or a message that an answer may rest on.
        self.lacks_context = False
        # Whether it has no place for the words beside a tool call.
        self.lacks_words = False

    def __iter__(self) -> Iterator[Transcript]:
        """Spans are found as they are asked for, since few of a very long conversation's are."""
        chat, template = self._chat, self._template
        whole, apart = template.render(chat.messages, chat.tools), list[int]()
        lacks_context = template.leaves_out_context(chat, whole)
        learnt = [
            number
            for number, each in enumerate(chat.messages)
            if each["role"] == "assistant" and each.get("weight") != 0
        ]
        if self._is_earlier:
            self.lacks_context = lacks_context
            yield whole, (template.turn(chat, number, whole) for number in learnt)
            return
        self._require_known_keys()

        def spans() -> Iterator[Span]:
            for number in learnt:
                if (lacks_context and self._prompt_has_context(number)) or self._gains_words(number):
                    apart.append(number)
                else:
                    yield self._span(chat, number, whole)

        yield whole, spans()
        yield from map(self._alone, apart)

    def _span(self, chat: Conversation, number: int, text: str) -> Span:
        start, end = self._template.turn(chat, number, text)
        given = self._template.given_by_the_prompt
        return start + len(given) * text.startswith(given, start), end

    def _up_to(self, end: int) -> Conversation:
        return replace(self._chat, messages=self._chat.messages[:end])

    def _prompt_has_context(self, number: int) -> bool:
        before = self._up_to(number)
        prompt = self._template.attempt(before.messages, before.tools) if number else ""
        found = bool(prompt) and not self._template.leaves_out_context(before, prompt)
        self.lacks_context |= not found
        return found

    def _gains_words(self, number: int) -> bool:
        """By a text of its own."""
        message = self._chat.messages[number]
        if (marked := _with_marked_thought(message)) and not self._shows(self._chat, number, marked):
            return True
        if "tool_calls" not in message or not message["content"].rpartition(_CLOSE)[2].strip():
            return False
        marked = message | {"content": message["content"] + MARK}
        if self._shows(self._chat, number, marked):
            return False
        found = self._shows(self._up_to(number + 1), number, marked)
        self.lacks_words |= not found
        return found

    def _shows(self, chat: Conversation, number: int, marked: Message) -> bool:
        messages = [*chat.messages[:number], marked, *chat.messages[number + 1 :]]
        return MARK in self._template.attempt(messages, chat.tools)

    def _alone(self, number: int) -> Transcript:
        template, chat, message = self._template, self._up_to(number + 1), self._chat.messages[number]
        text, marked = template.render(chat.messages, chat.tools), _with_marked_thought(message)
        start, end = self._span(chat, number, text)
        has_thought = not marked or self._shows(chat, number, marked)
        if has_thought and not template.leaves_out_context(chat, text):
            return text, [(start, end)]
        prompt, answer = template.prompt(chat.messages[:number], chat.tools), text[start:end]
        if not has_thought:
            answer = self._thought(number, prompt, answer) + answer.lstrip()
        return prompt + answer, [(len(prompt), len(prompt) + len(answer))]

    def _thought(self, number: int, prompt: str, answer: str) -> str:
        """As the model has to write it after the prompt, for a template like DeepSeek-R1's, which writes none."""
        message, name = self._chat.messages[number], fields.THOUGHTS[0]
        if name in message:
            thought = f"{_OPEN}\n{message[name].strip()}\n{_CLOSE}\n\n"
        else:
            after = message["content"].rpartition(_CLOSE)[2]
            thought = message["content"][: len(message["content"]) - len(after.lstrip())]
        is_closed = prompt.rstrip().endswith(_CLOSE) or _CLOSE in answer
        if is_closed or not self._template.knows(_CLOSE):
            raise BadRecord(
                f": the chat template has no place for the thoughts of message {number + 1}. Name one that "
                f"writes them as task.chat_template. {way_out(name) if name in message else ''}"
            )
        if opening := re.search(rf"{_OPEN}(\s*)$", prompt[-100:]):
            return thought.lstrip().removeprefix(_OPEN).removeprefix(opening[1])
        return thought

    def _require_known_keys(self) -> None:
        for number, message in enumerate(self._chat.messages, 1):
            for name in (name for name in message if name not in _KNOWN):
                if fields.may_hold_training_text(name, message[name]) and not self._template.mentions(name):
                    raise BadRecord(
                        f": message {number} has text in '{name}', which the chat template does not write: "
                        f"{shown(message[name])}. Put it into the content. {way_out(name)}"
                    )


def _with_marked_thought(message: Message) -> Message | None:
    if fields.THOUGHTS[0] in message:
        return message | dict.fromkeys(fields.THOUGHTS, MARK)
    thought, close, answer = message["content"].rpartition(_CLOSE)
    if not thought.replace(_OPEN, "").strip():
        return None
    return message | {"content": thought + MARK + close + answer}
