"""The tokens of a large text, kept between runs: one line of JSON, the bare numbers, and their checksum."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hydraspeed.errors import ConfigError
from hydraspeed.files import cache_folder, replacing
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.tokens import MappedTokens, TokenArray

FORMAT = 2
# Up to here, a cache is checked at each start. A larger one only when it has been written to.
_ALWAYS_CHECKED_BYTES = 1 << 27


class TokenCache:
    """The entry for a text file as it is now."""

    def __init__(self, text: Path) -> None:
        self._text = text
        self._version = file_version(text)
        key = hashlib.sha256(repr((FORMAT, self._version)).encode()).hexdigest()[:32]
        self.path = cache_folder().absolute() / "tokens" / f"{key}.tokens"

    def read(self) -> tuple[MappedTokens, str] | None:
        """The tokens and their alphabet. A damaged entry counts as none."""
        with suppress(OSError, ValueError, KeyError, TypeError), self.path.open("rb") as file:
            header = json.loads(file.readline())
            tokens = MappedTokens(self.path, np.dtype(header["dtype"]), file.tell(), header["length"])
            size = tokens.offset + len(tokens) * tokens.dtype.itemsize
            file.seek(size)
            if header["format"] == FORMAT and is_intact(self.path, 0, size, int(file.read())):
                return tokens, header["alphabet"]
        return None

    def write(
        self, chunks: Iterable[TokenArray], dtype: np.dtype[Any], length: int, alphabet: str
    ) -> MappedTokens:
        header = json.dumps({"format": FORMAT, "dtype": dtype.str, "length": length, "alphabet": alphabet})
        # Padded, so that the numbers are aligned.
        line = f"{header}{' ' * (-(len(header) + 1) % 8)}\n".encode()
        try:
            with replacing(self.path) as file:
                checksum = 0
                for data in chain([line], (chunk.tobytes() for chunk in chunks)):
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
                file.write(b"%d" % checksum)
                if file_version(self._text) != self._version:
                    raise ConfigError(f"task.path: {self._text} changed while it was being read.")
        except OSError as error:
            raise ConfigError(
                f"task.path: the tokens of {self._text} cannot be written to {self.path.parent}: "
                f"{error.strerror}. Set XDG_CACHE_HOME to a folder with room for "
                f"{length * dtype.itemsize / 2**20:,.0f} MB."
            ) from None
        return MappedTokens(self.path, dtype, len(line), length)


def is_intact(path: Path, start: int, size: int, checksum: int) -> bool:
    """Whether the bytes from `start` up to `size` have this CRC. A crash can leave zeros among them."""
    with path.open("rb") as file:
        status, record = os.fstat(file.fileno()), path.with_name(f"{path.name}.checked")
        version = repr((status.st_ctime_ns, size, checksum)).encode()
        with suppress(OSError):
            if record.read_bytes() == version:
                return True
        found = 0
        file.seek(start)
        while data := file.read(min(1 << 20, size - file.tell())):
            found = zlib.crc32(data, found)
            notices().beat()
        if (file.tell(), found) != (size, checksum):
            return False
    if size > _ALWAYS_CHECKED_BYTES:
        with suppress(OSError):
            record.write_bytes(version)
    return True


def file_version(text: Path) -> tuple[str, int, int, int]:
    """No digest of the content, for which every rank would read it all. Unlike mtime, ctime cannot be set."""
    changed = text.stat().st_ctime_ns
    # Two changes within one tick of the file system's clock look like one, so let that tick pass.
    tick = 0.02 if changed % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
    status = text.stat()
    return str(text.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
