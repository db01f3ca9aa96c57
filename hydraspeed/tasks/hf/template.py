"""A chat template, and where in its text the assistant's turns lie.

Few templates mark those. So a turn is found by rendering the conversation again with another answer in its
place: what changes is the turn. What opens and ends a turn is learnt once, from a small conversation.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import tool_calls
from hydraspeed.tasks.hf.conversations import BadRecord, Conversation, Message

Span = tuple[int, int]
# Letters from Unicode's private area, which no real answer begins or ends with.
_ANSWER, _QUESTION, MARK = "\U0010f001", "\U0010f002", "\U0010f003"
_PAIR = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
# Some templates write today's date, and a sample must be the same on the day that its run resumes.
_TODAY = datetime(2025, 1, 1)
_DATE = re.compile(r"""\bstrftime_now\(\s*(?P<quote>['"])(?P<format>.*?)(?P=quote)\s*\)""")


class Template:
    def __init__(self, tokenizer: Any, source: str | None, model: str) -> None:
        """Without a `source`, the tokenizer's own."""
        self._tokenizer, self._source, self._model = tokenizer, source, model
        self._key = "task.model" if source is None else "task.chat_template"

    @property
    def exists(self) -> bool:
        return bool(self._source or self._tokenizer.chat_template)

    @property
    def last_ending(self) -> str:
        return self._endings[1]

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, **options: Any) -> str:
        text = self._apply(messages, tools, **options)
        if messages[-1]["role"] != "assistant" or not self._next_speaker_token:
            return text
        if "tool_calls" not in messages[-1]:
            return text + self._next_speaker_token
        # After a call, the next speaker is the tool.
        answered = self.attempt([*messages, {"role": "tool", "content": _QUESTION}], tools)
        token = self._special.match(answered, len(text)) if answered.startswith(text) else None
        return text + (token[0] if token else self._next_speaker_token)

    def _apply(self, messages: Sequence[Message], tools: list[Any] | None = None, **options: Any) -> str:
        import jinja2

        if not self.exists:
            raise ConfigError(
                f"task.chat_template: {self._model} has no chat template, and the data holds conversations. "
                "Name a Jinja file that says how to write them, or choose an instruction-tuned model."
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_dated(self._tokenizer.get_chat_template(self._source, tools)),
                tokenize=False,
                **options,
            )
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"{self._key}: line {error.lineno} of the chat template is not Jinja: {error.message}"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRecord(f": the chat template refuses it: {error}") from None
        return text

    def prompt(self, messages: Sequence[Message], tools: list[Any] | None, **options: Any) -> str:
        """What the model is given, for it to answer."""
        return self._apply(messages, tools, add_generation_prompt=True, **options)

    def mentions(self, word: str) -> bool:
        own = self._source or self._tokenizer.chat_template or ""
        return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", str(own)))

    def knows(self, token: str) -> bool:
        return token in str(self._source or self._tokenizer.chat_template) or bool(
            self._special.fullmatch(token)
        )

    @cached_property
    def given_by_the_prompt(self) -> str:
        """The start of an answer that its prompt writes already, such as <think>."""
        prompt, opening = self.prompt(_PAIR[:1], None).partition(_QUESTION)[2], self._openings[1]
        return prompt.removeprefix(opening) if prompt.startswith(opening) else ""

    def fitted(self, chat: Conversation, is_earlier: bool) -> Conversation:
        """With its tool calls in the form that the template is written for."""
        if any("tool_calls" in each for each in chat.messages):
            for messages in tool_calls.forms(chat.messages, is_earlier):
                if (text := self.attempt(messages, chat.tools)) and not tool_calls.shows_python(
                    messages, text
                ):
                    return replace(chat, messages=messages)
        return chat

    def leaves_out_context(self, chat: Conversation, text: str) -> bool:
        """Whether the tools, or a message that is not the assistant's, have left no trace in the text."""
        if chat.tools and self.attempt(chat.messages, None) == text:
            return True
        at = 0
        for number, each in enumerate(chat.messages):
            if each["role"] == "assistant":
                continue
            if (found := text.find(each["content"].strip(), at)) >= 0:
                at = found
            elif self.attempt(_saying(chat.messages, number, _QUESTION), chat.tools) == text:
                return True
        return False

    def turn(self, chat: Conversation, number: int, text: str) -> Span:
        """From where the prompt for this message ends, to the end of the token that ends it."""
        message, ways = chat.messages[number], [self._by_another_answer, self._by_its_neighbours]
        if "tool_calls" in message:
            silent = {key: each for key, each in message.items() if key != "tool_calls"}
            if self.attempt(_with(chat.messages, number, silent), chat.tools) == text:
                raise BadRecord(
                    f": the chat template leaves out the tool calls of message {number + 1}. Name one that "
                    "writes them as task.chat_template, or put them in the message's content.",
                    self._key,
                )
            # A template may write the results as a part of the call, and they would go with it.
            has_result = any(each["role"] != "assistant" for each in chat.messages[number + 1 : number + 2])
            ways = [self._by_its_neighbours, *[self._by_another_answer] * (not has_result)]
        for way in ways:
            if span := way(chat, number, text):
                return span
        raise BadRecord(f": cannot tell where message {number + 1} lies in the chat template.", self._key)

    def _by_another_answer(self, chat: Conversation, number: int, text: str) -> Span | None:
        message = chat.messages[number]
        other = {key: message[key] for key in ("role", "name") if key in message} | {"content": _ANSWER}
        changed = self.attempt(_with(chat.messages, number, other), chat.tools)
        before, answer, after = changed.partition(_ANSWER)
        start = len(_common_start(text, before))
        same_end = len(_common_start(text[start:][::-1], after[::-1]))
        # More than the frame of an answer has changed, so the difference holds other messages too.
        if not (
            answer
            and any(each.endswith(before[start:]) for each in self._openings)
            and any(each.startswith(after[: len(after) - same_end]) for each in self._closings)
        ):
            return None
        end, ending = len(text) - same_end, self._endings[number == len(chat.messages) - 1]
        has_calls = "tool_calls" in message
        # A tool call may end in another way than an answer does.
        found = text.find(ending, max(start, end - len(ending) * has_calls))
        if found >= 0 and not self._special.search(text, end, max(end, found)):
            end = found + len(ending)
        elif not has_calls:
            return None
        return min(start, len(self._without_lead(before))), end

    def _by_its_neighbours(self, chat: Conversation, number: int, text: str) -> Span | None:
        """For a turn that the others depend on, as a tool's result does on its call."""
        start, limit = self._start_after_a_neighbour(chat, number, text), len(text)
        if start is None:
            return None
        if number + 1 < len(chat.messages):
            following = _saying(chat.messages, number + 1, _QUESTION)
            before, found, _ = self.attempt(following, chat.tools).partition(_QUESTION)
            if not (found and text.startswith(before)):
                return None
            limit = len(before)
        # The turn's own end shows where it is the last one.
        as_last = self.attempt(chat.messages[: number + 1], chat.tools)
        as_last = as_last.removesuffix(self._closings[1].removeprefix(self.last_ending))
        own = [each for each in self._special.findall(as_last)[-1:] if as_last.endswith(each)]
        places = {each: text.rfind(each, start, limit) for each in (*self._endings, *own) if each}
        ends = [place + len(each) for each, place in places.items() if place >= 0]
        return (start, max(ends)) if ends else None

    def _start_after_a_neighbour(self, chat: Conversation, number: int, text: str) -> int | None:
        marked = _saying(chat.messages, number - 1, _QUESTION) if number else chat.messages
        _, found, rest = self.attempt(marked, chat.tools).partition(_QUESTION)
        opening = _between(self.attempt([*marked[:number], _PAIR[1]], chat.tools), _QUESTION, _ANSWER)
        if found and opening and text.endswith(rest):
            return len(text) - len(rest) + len(_common_start(rest, self._without_lead(opening)))
        # The message before is a call without text, say. So this one is taken for the last.
        other = replace(chat, messages=chat.messages[: number + 1])
        span = self._by_another_answer(other, number, written := self.attempt(other.messages, chat.tools))
        return span[0] if span and text.startswith(written[: span[0]]) else None

    def _without_lead(self, text: str) -> str:
        return min((text.removesuffix(each) for each in self._leads), key=len)

    @cached_property
    def _next_speaker_token(self) -> str:
        """Where nothing follows a last answer, as with GLM: the token of the next speaker, at which the model stops."""
        inner, final = (_between(self._apply(each), _ANSWER, _QUESTION) for each in (_PAIR * 2, _PAIR))
        return token[0] if not final and (token := self._special.match(inner)) else ""

    @cached_property
    def _probes(self) -> tuple[str, str]:
        """An answer in the middle of a conversation, and one at its end."""
        return self.render(_PAIR * 2), self.render(_PAIR)

    @cached_property
    def _openings(self) -> list[str]:
        return [_between(each, _QUESTION, _ANSWER) for each in self._probes]

    @cached_property
    def _closings(self) -> list[str]:
        return [_between(each, _ANSWER, _QUESTION) for each in self._probes]

    @cached_property
    def _leads(self) -> list[str]:
        """What the model has to write between the prompt for an answer and the answer's text, such as a space."""
        prompt = self.prompt(_PAIR[:1], None)
        has_prompt, prompt = prompt != self.render(_PAIR[:1]), prompt.partition(_QUESTION)[2]
        leads = [each.removeprefix(prompt) if each.startswith(prompt) else "" for each in self._openings]
        # Without a prompt, words there are the speaker's name.
        return [each if has_prompt or each.isspace() else "" for each in leads]

    @cached_property
    def _endings(self) -> tuple[str, str]:
        """Of the closings, what belongs to the answer."""
        inner, final = self._closings
        # It may take several tokens: one that ends the text, say, and then one that ends the turn.
        shared = _common_start(inner, final)
        for token in reversed(list(self._special.finditer(shared))):
            if token[0] == self._tokenizer.eos_token or token.end() == len(final.rstrip()):
                return shared[: token.end()], shared[: token.end()]
        in_inner, in_final = self._special.search(inner), self._special.search(final)
        final = final[: in_final.end()] if in_final else final.rstrip() or final
        if in_inner and in_final and in_inner.start() == in_final.start():
            return inner[: in_inner.end()], final
        return _common_start(inner, final), final

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = (
            each.content for each in self._tokenizer.added_tokens_decoder.values() if each.content.strip()
        )
        return re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    def attempt(self, messages: Sequence[Message], tools: list[Any] | None) -> str:
        """Nothing, if the template refuses these."""
        with suppress(BadRecord):
            return self.render(messages, tools)
        return ""


def _with(messages: list[Message], number: int, message: Message) -> list[Message]:
    return [*messages[:number], message, *messages[number + 1 :]]


def _saying(messages: list[Message], number: int, content: str) -> list[Message]:
    return _with(messages, number, messages[number] | {"content": content})


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _common_start(first: str, second: str) -> str:
    # By blocks first, since commonprefix() takes one character at a time.
    at = 0
    while len(block := first[at : at + 4096]) == 4096 and second.startswith(block, at):
        at += 4096
    return first[:at] + os.path.commonprefix([block, second[at : at + 4096]])  # noqa: RUF071


@cache
def _dated(source: str) -> str:
    """In the template's text, since transformers passes no function on to it."""
    return _DATE.sub(lambda call: call["quote"] + _TODAY.strftime(call["format"]) + call["quote"], source)
