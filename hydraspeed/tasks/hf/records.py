"""What a record holds: a document, or a conversation in any of the usual layouts.

Each field is used, harmless or unknown. An unknown one that may hold text for the model is refused.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hydraspeed.errors import suggest
from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.conversations import (
    ROLES,
    BadRecord,
    Conversation,
    Fields,
    Message,
    is_blank,
    list_of,
    messages_of,
    shown,
    spelt,
    text_of,
    way_out,
)
from hydraspeed.tasks.hf.fields import key_of

_LIST_OF_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*['"](role|content|from|value|speaker|weight|tool_calls)['"]\s*:""", re.IGNORECASE
)
_LAYOUTS = "messages, conversations, prompt and completion, question and answer, or instruction and output"
_KNOWN = {*fields.TURNS, *fields.SYSTEM, *fields.QUESTION, *fields.ANSWER, *fields.TOOLS, *fields.ROLE[:2]}


class Record(NamedTuple):
    # A document, a conversation, or what another reader makes.
    content: Any
    # Whether it has `task.field`.
    has_field: bool
    # The fields that hold text and are not read, each with the length of that which may matter.
    unread: Mapping[str, int]


def record_of(row: Any, field: str = "text", ignored: Collection[str] = ()) -> Record:
    if _holds_turns(row):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise BadRecord(f' is not an object, such as {{"{field}": "..."}}.')
    own = Fields(row, ignored)
    chosen = field if field in own.left else own.find([field], or_blank=True)
    value = own.left.get(chosen)
    # A `text` beside a conversation is that conversation once more, in some other model's format.
    is_document = field != "text" and not is_blank(value) and not holds_messages(value)
    if not is_document and (chat := RecordLayout(own, ignored).conversation(chosen)):
        return Record(chat, chosen is not None, dict.fromkeys(unread(own), 0))
    if chosen is None:
        hint = suggest(field, map(str, row))
        raise BadRecord(f" has no field '{field}'. {hint} A conversation has {_LAYOUTS}.", "task.field")
    text = text_of(own.left.pop(chosen), f"'{chosen}'", "task.field")
    if fields.as_bool(own.take(["train"])) is False:
        text = ""
    answer = own.find(fields.ANSWER) if field == "text" else None
    if (
        answer is not None
        and fields.may_hold_training_text(answer, own.left[answer])
        and not _is_in(own.left[answer], text)
    ):
        raise BadRecord(
            f" has '{answer}' beside '{chosen}', and no question. If that is the question, call it 'prompt'. "
            + way_out(answer)
        )
    return Record(text, True, unread(own))


def wrapped_in(row: Any, field: str) -> list[str]:
    """The names under which an object holds lists of records, as in {"data": [...]}. None, if it is a record."""
    if not isinstance(row, Mapping) or field in row or any(key_of(name) in _KNOWN for name in row):
        return []
    return [
        name
        for name, value in row.items()
        if isinstance(value, list) and value and (_is_record(value[0], field) or _holds_turns(value[0]))
    ]


def _is_record(item: Any, field: str) -> bool:
    keys = set(map(key_of, item)) if isinstance(item, Mapping) else set()
    return bool(keys & {*_KNOWN, key_of(field)}) and keys.isdisjoint(fields.ROLE[:2])


def _holds_turns(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping)


def holds_messages(value: Any) -> bool:
    return _holds_turns(value) or (isinstance(value, str) and bool(_LIST_OF_MESSAGES.match(value)))


def unread(own: Fields) -> dict[str, int]:
    return {
        str(name): sum(map(len, fields.strings_in(value)))
        if fields.may_hold_training_text(name, value)
        else 0
        for name, value in own.left.items()
        if any(fields.strings_in(value))
    }


def _is_in(value: Any, text: str) -> bool:
    return all(each.strip() in text for each in fields.strings_in(value))


class RecordLayout:
    def __init__(self, own: Fields, ignored: Collection[str]) -> None:
        self._own, self._ignored = own, ignored
        # The texts that were joined into the question.
        self._parts: list[str] = []

    def conversation(self, chosen: Any) -> Conversation | None:
        own = self._own
        chat = self._of_turns(chosen) or self._of_a_pair()
        if chat is None:
            is_empty = chosen is None and own.find(fields.TURNS[:2], or_blank=True) is not None
            return Conversation([]) if is_empty else None
        messages = self._with_what_comes_before(chat.messages)
        tools = list_of(own.take(fields.TOOLS) or [], "tools") or None
        if (name := own.find(["label"])) and str(own.left[name]).strip() in ("0", "0.0"):
            raise BadRecord(
                f": its '{name}' is 0, which may be a class, or mark a bad answer. For that, write false. "
                + way_out(name)
            )
        if not own.is_learnt("the record"):
            messages = _unlearnt(messages)
        self._require_no_other_text(messages)
        return Conversation(messages, tools, chat.is_completion and len(messages) == 2 and not tools)

    def _with_what_comes_before(self, messages: list[Message]) -> list[Message]:
        before = self._history()
        if not any(each["role"] == "system" for each in messages) and (name := self._own.find(fields.SYSTEM)):
            before = self._turn(name, "system") + before
        return before + messages

    def _of_turns(self, chosen: Any) -> Conversation | None:
        own = self._own
        names = [name for name in (chosen, *(own.find([key]) for key in fields.TURNS)) if name is not None]
        # Under the two usual names, anything but a list is a mistake.
        usual = {name for name in names if key_of(name) in fields.TURNS[:2]}
        filled = (name for name in names if not is_blank(own.left[name]))
        name = next((name for name in filled if name in usual or holds_messages(own.left[name])), None)
        if name is None:
            return None
        messages = messages_of(own.left.pop(name), name, self._ignored)
        if messages and messages[-1]["role"] != "assistant" and (answer := own.find(fields.ANSWER)):
            messages = _unlearnt(messages) + self._turn(answer, "assistant")
        return Conversation(messages)

    def _of_a_pair(self) -> Conversation | None:
        own = self._own
        keys = ("prompt",) * bool(own.find(["completion"])) + fields.QUESTION
        question, answer = own.find(keys, or_blank=True), own.find(fields.ANSWER, or_blank=True)
        if question is None or answer is None:
            return None
        if is_blank(own.left[answer]) and (is_blank(own.left[question]) or own.left[answer] is None):
            # A row of a table that holds documents too, or no more than a question.
            if own.find(["text"]) or is_blank(own.left[question]):
                return None if own.find(["text"], or_blank=True) else Conversation([])
            own.left[answer] = ""
        are_texts = not any(holds_messages(own.left[name]) for name in (question, answer))
        if holds_messages(own.left[question]):
            # Its own answers are history.
            prompt = _unlearnt(self._turn(question, "user"))
        else:
            self._parts = [self._text(question)]
            while name := own.find(fields.CONTEXT):
                self._parts.append(self._text(name))
            prompt = [{"role": "user", "content": "\n\n".join(self._parts)}]
        completion = self._turn(answer, "assistant")
        said = [[(each["role"], each["content"]) for each in turns] for turns in (prompt, completion)]
        if said[1][: len(prompt)] == said[0]:
            completion = completion[len(prompt) :]
        is_plain = are_texts and len(self._parts) == 1 and key_of(question) != "instruction"
        return Conversation(prompt + completion, None, is_plain)

    def _history(self) -> list[Message]:
        """Alpaca's, whose answers are learnt too."""
        turns = list_of(self._own.take(["history"]) or [], "history")
        if all(isinstance(each, Mapping) for each in turns):
            return _unlearnt(messages_of(turns, "history", self._ignored))
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
            raise BadRecord(": 'history' must be a list of pairs, each a question and its answer.")
        roles = ("user", "assistant")
        said = [{"role": roles[place], "content": each} for pair in turns for place, each in enumerate(pair)]
        return messages_of(said, "history", self._ignored)

    def _text(self, name: str) -> str:
        return text_of(spelt(self._own.left.pop(name)), f"'{name}'")

    def _turn(self, name: str, role: str) -> list[Message]:
        if isinstance(value := self._own.left[name], Mapping) and "content" in value:
            self._own.left[name] = [{"role": role, **value}]
        if holds_messages(self._own.left[name]):
            return messages_of(self._own.left.pop(name), name, self._ignored)
        return messages_of([{"role": role, "content": self._text(name)}], name, ())

    def _require_no_other_text(self, messages: list[Message]) -> None:
        others = {
            name: each for name, each in self._own.left.items() if fields.may_hold_training_text(name, each)
        }
        if not others:
            return
        whole = "\n".join(f"{each['content']}\n{each.get(fields.THOUGHTS[0], '')}" for each in messages)
        last: dict[str, Any] = {each["role"]: each["content"] for each in messages}
        question = self._parts or last.get("user", "")
        for name, value in others.items():
            # The same once more: a part of the conversation, or its rendering in some format.
            is_rendering = (
                isinstance(value, str) and any(fields.strings_in(question)) and _is_in(question, value)
            )
            if is_rendering and (key_of(name) == "prompt" or _is_in(last.get("assistant", ""), str(value))):
                continue
            if not _is_in([each for each in fields.strings_in(value) if each.lower() not in ROLES], whole):
                raise BadRecord(
                    f" has text in '{name}', which is no part of its conversation: {shown(value)}. Put it into "
                    f"a message, or into the field 'system' or 'input'. {way_out(name)}"
                )


def _unlearnt(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
