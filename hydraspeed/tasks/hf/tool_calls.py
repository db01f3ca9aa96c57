"""The forms in which a chat template may want a conversation's tool calls."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from hydraspeed.tasks.hf.conversations import BadRecord, Message


def forms(messages: list[Message], is_earlier: bool) -> Iterator[list[Message]]:
    """The likeliest first. Most templates want the arguments as an object, and would quote JSON text once more."""
    if is_earlier:
        yield _changed(messages, lambda call: _parsed(call) if _is_wrapped(call) else call)
        return
    for shaped in (messages, _changed(messages, _wrapped)):
        yield _changed(shaped, _parsed)
        yield _changed(shaped, _dumped)


def shows_python(messages: list[Message], text: str) -> bool:
    """Whether the template has taken an object for text."""
    objects = (_arguments(call) for each in messages for call in each.get("tool_calls", ()))
    return any(repr(each) in text for each in objects if each and isinstance(each, dict))


def with_calls_from_content(message: Message) -> Message:
    """ShareGPT's `function_call` has them as JSON, where the model has to write them in its template's way."""
    with suppress(ValueError, RecursionError):
        found = json.loads(message["content"]) if message.get("calls_in_content") else None
        calls = found if isinstance(found, list) else [found]
        if calls and all(isinstance(each, dict) and "name" in each for each in calls):
            return message | {"content": "", "tool_calls": list(map(_wrapped, calls))}
    return message


def _changed(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [
        each | {"tool_calls": list(map(change, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _is_wrapped(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _wrapped(call: Any) -> Any:
    if _is_wrapped(call) or not isinstance(call, dict):
        return call
    own = {key: each for key, each in call.items() if key not in ("id", "type")}
    return {key: call[key] for key in call.keys() & {"id"}} | {"type": "function", "function": own}


def _arguments(call: Any) -> Any:
    function = call["function"] if _is_wrapped(call) else call
    return function.get("arguments") if isinstance(function, dict) else None


def _with_arguments(call: Any, arguments: Any) -> Any:
    if _is_wrapped(call):
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"arguments": arguments}


def _parsed(call: Any) -> Any:
    if not isinstance(text := _arguments(call), str):
        return call
    try:
        return _with_arguments(call, json.loads(text or "{}", strict=False))
    except (ValueError, RecursionError):
        raise BadRecord(f": the arguments of a tool call are not JSON: {text:.40}") from None


def _dumped(call: Any) -> Any:
    if not isinstance(arguments := _arguments(call), dict | list):
        return call
    return _with_arguments(call, json.dumps(arguments, ensure_ascii=False, default=str))
