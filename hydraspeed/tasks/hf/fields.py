"""What the names in a record mean. They are compared without case, spaces or punctuation."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from hydraspeed.errors import nearest

# Where a record has several of a kind, the first one here is used.
TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
SYSTEM = ("system", "systemprompt", "systemmessage", "systeminstruction")
QUESTION = (
    *(
        "instruction",
        "instructions",
        "prompt",
        "question",
        "query",
        "problem",
        "input",
        "inputs",
        "inputtext",
    ),
    *("userprompt", "usermessage", "userinput", "user", "human", "context"),
)
# These follow the question.
CONTEXT = ("input", "context")
ANSWER = (
    *("completion", "output", "response", "solution", "answer", "outputs", "outputtext"),
    *("assistant", "assistantresponse", "reply", "target", "targets", "targettext"),
)
CHOSEN, REJECTED = ("chosen", "chosenresponse"), ("rejected", "rejectedresponse")
TOOLS = ("tools", "functions")

# Of a message.
ROLE = ("from", "role", "speaker", "author")
CONTENT = ("value", "content", "text", "message")
THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")

# Flags, each with the value at which an answer is learnt.
FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "learn", "label", "loss", "lossmask"), True),
    "masked": False,
}
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
# Words in the name of a flag that we do not know, by the value at which it seems to keep an answer out.
_KEEPING_OUT = {
    False: {"train", "training", "loss", "learn", "weight", "mask"},
    True: {"skip", "ignore", "exclude", "excluded", "mask"},
}

# The last word of a name that describes a record, as in `id`, `source_url` or `createdAt`.
_METADATA = set(
    """annotator at author by category categories comment comments count dataset date difficulty domain file
    filename format hash id ids idx index info key kind label labels lang language length level licence license
    link meta metadata model name note notes origin path quality rating reviewer score source split src status
    subject subset tag tags time timestamp title topic topics type uid url uuid version""".split()  # noqa: SIM905
)
# A name with one of these holds a part of a conversation, however short.
_PARTS = {
    *("system", "instruction", "prompt", "question", "input", "context", "history", "text"),
    *("completion", "output", "response", "answer", "chosen", "rejected", "messages", "conversations"),
}
# Four words, or as much in a script without spaces.
_PROSE = re.compile(r"(?:[^\W\d]\S{0,40}\s+\S{0,40}?){3}[^\W\d]|[\u0e00-\u0e7f\u3040-\u9fff]{8}")


@lru_cache(1024)
def key_of(name: object) -> str:
    return re.sub(r"[\W_]+", "", str(name).lower())


def _words(name: object) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


@lru_cache(1024)
def is_metadata(name: object) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _METADATA or words[0] in ("meta", "metadata"))


@lru_cache(1024)
def _is_part(name: object) -> bool:
    return not _PARTS.isdisjoint(_words(name)) or nearest(key_of(name), _PARTS, 0.8) is not None


def strings_in(value: Any) -> Iterator[str]:
    """Those that are not blank, at any depth."""
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), str):
            if each.strip():
                yield each
        elif isinstance(each, Mapping | list):
            pending += each.values() if isinstance(each, Mapping) else each


def may_hold_training_text(name: object, value: Any) -> bool:
    """Whether a field that nothing reads may hold text that was meant for the model."""
    if is_metadata(name):
        return False
    return any(_is_part(name) or _PROSE.search(each, 0, 2000) for each in strings_in(value))


def as_bool(value: Any) -> bool | None:
    """Of a flag, which a table holds as text."""
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_like_a_flag(name: object, value: Any) -> bool:
    """Or like a list of them, one for each turn."""
    flag = False if isinstance(value, list) and value else as_bool(value)
    # skip_training is one, and skip_formatting is not.
    words = set(_words(name))
    if flag and words - _KEEPING_OUT[True] - {"is"} and words.isdisjoint(_KEEPING_OUT[False]):
        return False
    return flag is not None and not is_metadata(name) and bool(words & _KEEPING_OUT[flag])
