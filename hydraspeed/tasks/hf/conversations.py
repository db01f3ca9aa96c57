"""A conversation, and its messages as people and other tools write them."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydraspeed.errors import ConfigError, suggest
from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.fields import key_of

Message = dict[str, Any]
_SURROGATE = re.compile("[\ud800-\udfff]")
ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("ai", "gpt", "chatgpt", "model", "bot", "chatbot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}


class BadRecord(Exception):
    """Its text follows the record's place."""

    def __init__(self, text: str, key: str | None = None) -> None:
        super().__init__(text)
        self.key = key

    def at(self, place: str, key: str) -> ConfigError:
        return ConfigError(f"{self.key or key}: {place}{self}".rstrip())


@dataclass(frozen=True)
class Conversation:
    # An answer with a `weight` of 0 is not learnt, as in OpenAI's files.
    messages: list[Message]
    tools: list[Any] | None = None
    # A prompt and its completion, which a model without a template takes as they are.
    is_completion: bool = False


class Fields:
    """Those of a record or a message. What has not been taken is `left`."""

    def __init__(self, row: Mapping[Any, Any], ignored: Collection[str]) -> None:
        # pandas writes NaN for an empty cell.
        self.left = {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in row.items()
            if key_of(name) not in ignored
        }
        self._names: dict[str, list[Any]] = {}
        for name in self.left:
            self._names.setdefault(key_of(name), []).append(name)

    def find(self, keys: Iterable[str], or_blank: bool = False) -> Any:
        """The first name that holds something. In a table, a row also has the columns of other layouts."""
        names = [name for key in keys for name in self._names.get(key_of(key), ()) if name in self.left]
        filled = [name for name in names if not is_blank(self.left[name])]
        if or_blank:
            filled += sorted(names, key=lambda name: self.left[name] is None)
        return filled[0] if filled else None

    def take(self, keys: Iterable[str], or_blank: bool = False) -> Any:
        name = self.find(keys, or_blank)
        return None if name is None else self.left.pop(name)

    def is_learnt(self, where: str) -> bool:
        """By its flags."""
        learnt = True
        while (name := self.find(fields.FLAGS)) is not None:
            flag = fields.as_bool(value := self.left.pop(name))
            # These two may be a class and a score.
            if flag is None and (key_of(name) not in ("label", "loss") or isinstance(value, list)):
                raise BadRecord(
                    f": {where} has the {name} {shown(value)}, which must be 0 or 1. {way_out(name)}"
                )
            learnt &= flag in (None, fields.FLAGS[key_of(name)])
        for name in (name for name, value in self.left.items() if fields.is_like_a_flag(name, value)):
            raise BadRecord(
                f": {where} has '{name}', which seems to say what is learnt, and is not known. Write "
                f'"weight": 0 on an answer that is not to be learnt. {way_out(name)}'
            )
        return learnt


def way_out(name: object) -> str:
    name = name if re.fullmatch(r"\w+", str(name), re.ASCII) else f'"{name}"'
    return f"To do without it, give 'task.ignore_fields=[{name}]'."


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def messages_of(value: Any, name: str, ignored: Collection[str]) -> list[Message]:
    return [
        _message(item, f"message {number} of '{name}'", ignored)
        for number, item in enumerate(list_of(value, name), 1)
    ]


def _message(item: Any, where: str, ignored: Collection[str]) -> Message:
    if not isinstance(item, Mapping):
        return checked(item, where)
    own = Fields(item, ignored)
    role, content = own.take(fields.ROLE), own.take(fields.CONTENT, or_blank=True)
    if role is None:
        raise BadRecord(f": {where} has no role. It has {', '.join(map(str, item)) or 'nothing'}.")
    speaker = ROLES.get(str(role).strip().lower())
    message = {"role": role, "content": content, "tool_calls": own.take(["tool_calls"])}
    if speaker in ("tool", "function", "ipython") and content is not None and not _is_text(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    else:
        message["content"] = spelt(content)
    if speaker == "assistant":
        if not message["tool_calls"] and (call := own.take(["function_call"])):
            message["tool_calls"] = [{"type": "function", "function": call}]
        if isinstance(thought := own.take(fields.THOUGHTS), str | list | Mapping):
            # Templates differ in the name that they read.
            message |= dict.fromkeys(fields.THOUGHTS, text_of(thought, f"the thought of {where}"))
            message["content"] = message["content"] or ""
        if str(role).strip().lower() == "function_call":
            message["calls_in_content"] = True
        # An empty answer would teach the model to say nothing.
        is_empty = is_blank(message["content"]) and not (
            message["tool_calls"] or fields.THOUGHTS[0] in message
        )
        if not own.is_learnt(where) or is_empty:
            message["weight"] = 0
    else:
        own.take(["weight"])
    return checked(own.left | message, where)


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def checked(item: Any, where: str) -> Message:
    """With a role that templates know, and its content as one text."""
    if not isinstance(item, Mapping):
        raise BadRecord(f": {where} must be an object with a role and a content, not {shown(item)}.")
    message = {key: each for key, each in item.items() if each is not None}
    role, content = message.get("role"), message.get("content")
    if str(role).strip().lower() not in ROLES:
        raise BadRecord(f": {where} has the unknown role {shown(role)}. {suggest(str(role), ROLES)}")
    if isinstance(content, list):
        if not _is_text(content):
            raise BadRecord(f": {where} has a part that is not text.")
        content = "".join(part["text"] for part in content)
    # Templates ask whether the key is there.
    if calls := list_of(message.pop("tool_calls", None) or [], "tool_calls"):
        message["tool_calls"], content = calls, "" if content is None else content
    return message | {
        "role": ROLES[str(role).strip().lower()],
        "content": text_of(content, f"the content of {where}"),
    }


def list_of(value: Any, name: str) -> list[Any]:
    """A cell of a table holds it as JSON, or as pandas writes it."""
    if isinstance(value, str):
        # NumPy's arrays have a line break where a list has a comma.
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(value)
                break
    if not isinstance(value, list):
        raise BadRecord(f": '{name}' must be a list, not {shown(value)}.")
    return value


def spelt(value: Any) -> Any:
    """An answer such as 42 is often saved as a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


def text_of(value: Any, name: str, key: str | None = None) -> str:
    if not isinstance(value, str):
        raise BadRecord(f": {name} must be a string, not {shown(value)}.", key)
    if half := _SURROGATE.search(value):
        raise BadRecord(f": \\u{ord(half[0]):x} is only half of a character.")
    return value


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.40}"
