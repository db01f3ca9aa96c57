"""submitit saves a job and its script in the output folder, so their credentials travel in the environment.

Whatever else is hidden stays in those files, which only the user can read.
"""

import base64
import io
import os
import pickle
import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from hydraspeed.config.secrets import hide_in_override, holds_a_credential

_VARIABLE = "HYDRASPEED_WITHHELD"


def pack(values: Sequence[Any]) -> tuple[list[bytes], dict[str, str]]:
    """Pickles without secrets, and the variables that `unpack` needs beside any of them."""
    withheld: dict[bytes, int] = {}
    is_secret = cache(_is_secret)

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            pairs = item.items() if type(item) is dict else [("", item)]
            if any(type(value) in (str, int) and is_secret(str(key), value) for key, value in pairs):
                return withheld.setdefault(pickle.dumps(item), len(withheld))
            return None

    files = [io.BytesIO() for _ in values]
    for file, value in zip(files, values, strict=True):
        Pickler(file).dump(value)
    # Compressed, since a variable holds 128 KB at most, and an array's jobs differ little.
    text = base64.b64encode(zlib.compress(pickle.dumps(list(withheld)))).decode()
    return [file.getvalue() for file in files], {_VARIABLE: text} if withheld else {}


def unpack(payload: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Any:
            if _VARIABLE not in os.environ:
                raise SystemExit(
                    "The config's secrets reach a job in its environment, which was not exported."
                )
            return pickle.loads(
                pickle.loads(zlib.decompress(base64.b64decode(os.environ[_VARIABLE])))[number]
            )

    return Unpickler(io.BytesIO(payload)).load()


def pack_lines(lines: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The same for shell lines."""
    names = {
        line: f"{_VARIABLE}_{number}" for number, line in enumerate(lines) if holds_a_credential("", line)
    }
    script = [f'eval "${{{names[line]}:?}}"' if line in names else line for line in lines]
    return script, {name: line for line, name in names.items()}


def _is_secret(key: str, value: str | int) -> bool:
    return holds_a_credential(key, value) or hide_in_override(str(value), for_others=False) != str(value)
