"""Keeps keys and passwords out of everything that is saved or shown."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(api_?key|access_?key(_id)?|private_?key|secret(_key)?|passw(or)?d|credentials?|token)$", re.IGNORECASE
)
# A tokenizer's special tokens are settings like any other.
_SPECIAL_TOKEN = re.compile(r"(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop)_token$", re.IGNORECASE)
# In a shell line, such as one of launch.setup. A value that begins with $ only says where the secret is.
_SHELL_SECRET = re.compile(
    r"""(?P<lead>(?<![\w.])(?P<name>[A-Z][A-Z0-9_]*)=|\bwandb login (?:--\w+ )*)"""
    r"""(?P<value>'[^'\s]+'|"[^"$\s]+"|[\w+/:@.=][\w+/:@.=-]*)"""
)
_MAPPING_ENTRY = re.compile(r"""(\w+)\s*:\s*('[^']*'|"[^"]*"|\$\{[^}]*\}|[^,{}]+)""")


def is_secret(key: str) -> bool:
    return bool(_SECRET_NAME.search(key)) and not _SPECIAL_TOKEN.search(key)


def redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if is_secret(str(key)) and isinstance(item, str) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, str):
        return _in_shell_text(value, lambda name: HIDDEN)
    return [redact(item) for item in value] if isinstance(value, list) else value


def restore(value: Any, folder: Path) -> Any:
    """A secret that `redact` hid comes from the environment variable of its name, or else is left out."""
    if not isinstance(value, dict):
        return value
    return {
        key: os.environ[key.upper()] if item == HIDDEN else restore(item, folder)
        for key, item in value.items()
        if item != HIDDEN or key.upper() in os.environ
    }


def hide_in_override(override: str) -> str:
    """A secret becomes a reference to the environment variable of its name, so the command still runs."""
    left, equals, value = override.partition("=")
    name = left.lstrip("+~").rpartition(".")[2]
    if is_secret(name) and value and not value.startswith("${"):
        return f"{left}={_reference(name)}"
    if value.startswith("{"):
        value = _MAPPING_ENTRY.sub(lambda m: f"{m[1]}:{_reference(m[1])}" if is_secret(m[1]) else m[0], value)
    return left + equals + _in_shell_text(value, _reference)


def _reference(name: str) -> str:
    return f"${{oc.env:{name.upper()}}}"


def _in_shell_text(text: str, stand_in: Callable[[str], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        name = match["name"] or "WANDB_API_KEY"
        return match["lead"] + stand_in(name) if is_secret(name) else match[0]

    return _SHELL_SECRET.sub(replace, text)
