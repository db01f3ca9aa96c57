"""Keeps keys and passwords out of everything that is saved or shown."""

import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(api_?key|access_?key(_id)?|private_?key|secret(_key)?|passw(or)?d|credentials?|token)$", re.IGNORECASE
)
# A tokenizer's special tokens are settings like any other.
_SPECIAL_TOKEN = re.compile(r"(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop)_token$", re.IGNORECASE)


def is_secret(key: str) -> bool:
    return bool(_SECRET_NAME.search(key)) and not _SPECIAL_TOKEN.search(key)


def redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if is_secret(str(key)) and isinstance(item, str) else redact(item)
            for key, item in value.items()
        }
    return [redact(item) for item in value] if isinstance(value, list) else value
