"""Reading text as people save it, and writing files that survive a kill."""

import glob
import io
import json
import math
import os
import re
import threading
import uuid
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from hydraspeed.disk import exists_now, is_full, when_there_is_room
from hydraspeed.errors import ConfigError, nearest

_CHUNK_CHARACTERS = 1 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# By fsspec's names. The first bytes decide, since a download may have been unpacked and kept its name.
_COMPRESSIONS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh\d(1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<lzma>\]\0\0)"
    rb"|(?P<zstd>\(\xb5/\xfd|P\*M\x18)|(?P<lz4>\x04\"M\x18)|(?P<zip>PK(\x03\x04|\x05\x06))"
)


def require_file(path: Path, key: str) -> None:
    """Refuse a path that is not a readable file with something in it. `key` is the setting that named it."""
    if path.is_dir():
        raise ConfigError(f"{key}: {path} is a folder, not a file.")
    if not path.exists():
        siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []  # noqa: PTH208
        match = nearest(path.name, siblings)
        hint = f" Did you mean {path.parent / match}?" if match else ""
        raise ConfigError(f"{key}: {path} does not exist.{hint}")
    if not os.access(path, os.R_OK):
        raise ConfigError(f"{key}: {path} cannot be read: permission denied.")
    if not any(chunk.strip() for chunk in text_chunks(path, key)):
        raise ConfigError(f"{key}: {path} is empty.")


def is_many_files(path: Path) -> bool:
    return path.is_dir() or (not path.exists() and glob.has_magic(str(path)))


def files_in(path: Path) -> list[Path]:
    """Below a folder, or that match a pattern, in the order of their names. Hidden ones are passed over."""
    # Not Path.rglob(), which passes over linked folders too.
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found: dict[Path, Path] = {}
    for each in sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207
        if not each.is_dir():
            # Once, also where a link such as `latest` leads to its folder again.
            found.setdefault(each.parent.resolve() / each.name, each)
    return list(found.values())


def zip_members(path: Path, key: str) -> list[str] | None:
    """The files in a zip archive, less the hidden ones, in the order of their names. None for another file."""
    with path.open("rb") as raw:
        if _compression(raw) != "zip":
            return None
    names = _archive(path, key, _version(path)).namelist()
    return sorted(each for each in names if not re.search(r"(^|/)(\.(?!\.?/)|__MACOSX/)|/$", each))


def _version(path: Path) -> object:
    """With the process, since a forked one would share its place in the file."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns, os.getpid()


@lru_cache(1)
def _archive(path: Path, key: str, version: object) -> zipfile.ZipFile:
    """Kept open, since listing it again for each of many members would take hours."""
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ConfigError(f"{key}: {path} is not a whole zip file: {error}.") from None


def _compression(file: io.BufferedReader) -> str | None:
    return match.lastgroup if (match := _COMPRESSIONS.match(file.peek(10))) else None


@contextmanager
def unpacked(path: Path, key: str, member: str | None = None) -> Iterator[tuple[Any, Callable[[], int]]]:
    """A file's bytes, or those of one in a zip archive, and a function that says how far the file is read."""
    with path.open("rb") as raw:
        file: Any = raw
        position = raw.tell
        if _compression(raw) == "zip":
            members = [member] if member else zip_members(path, key) or []
            if len(members) != 1:
                raise ConfigError(f"{key}: {path} is an archive, and not of one file. Unpack it.")
            archive: Any = _archive(path, key, _version(path))
            file = io.BufferedReader(_Unpacking(partial(archive.open, members[0]), "zip", path, key))
            position = archive.fp.tell
        if name := _compression(file):
            from fsspec.compression import compr

            if name == "zip" or name not in compr:
                raise ConfigError(f"{key}: {path} holds {name} data, which cannot be read. Unpack it.")
            file = io.BufferedReader(_Unpacking(partial(compr[name], file, mode="rb"), name, path, key))
        yield file, position


class _Unpacking(io.RawIOBase):
    """Each decompressor has errors of its own, which all mean the same."""

    def __init__(self, start: Callable[[], Any], name: str, path: Path, key: str) -> None:
        self._start, self._fault = cache(start), f"{key}: {path} is not a whole {name} file"

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._start().readinto(buffer))
        except Exception as error:
            raise ConfigError(f"{self._fault}: {error}.") from None


def text_chunks(
    path: Path, key: str, on_read: Callable[[int], None] = lambda position: None, member: str | None = None
) -> Iterator[str]:
    """The text of a UTF-8, UTF-16 or UTF-32 file, in chunks, with "\\n" for every kind of line end.

    A compressed one is unpacked. `on_read` is told how many of its bytes have been read.
    """
    return chain.from_iterable(_read(path, key, on_read, member, lambda file: [file.read(_CHUNK_CHARACTERS)]))


def text_lines(
    path: Path, key: str, on_read: Callable[[int], None] = lambda position: None, member: str | None = None
) -> Iterator[str]:
    """The same text, line by line."""
    return chain.from_iterable(
        _read(path, key, on_read, member, lambda file: file.readlines(_CHUNK_CHARACTERS))
    )


def _read(
    path: Path,
    key: str,
    on_read: Callable[[int], None],
    member: str | None,
    next_parts: Callable[[TextIO], list[str]],
) -> Iterator[list[str]]:
    line, encoding, name = 1, "utf-8", f"{path}/{member}" if member else path
    try:
        with unpacked(path, key, member) as (binary, position):
            encoding = json.detect_encoding(binary.peek(4))
            # Undecodable bytes become lone surrogates, which lets the message give their line.
            file = io.TextIOWrapper(binary, encoding, errors="surrogateescape")
            while chunk := "".join(parts := next_parts(file)):
                if fault := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, fault.start())
                    cause = "a NUL byte" if fault[0] == "\0" else f"the byte {ord(fault[0]) & 0xFF:#x}"
                    raise ConfigError(
                        f"{key}: {name}, line {line}: {cause} is not UTF-8 text, and the file does not say "
                        "which encoding it has. Save it as UTF-8."
                    )
                line += chunk.count("\n")
                on_read(position())
                yield parts
    except UnicodeError as error:
        raise ConfigError(f"{key}: {name} is damaged {encoding} text after line {line}.") from error


def read_text(path: Path, key: str) -> str:
    require_file(path, key)
    return "".join(text_chunks(path, key))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydraspeed"


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Readers see the file whole or not at all. Only its owner can read a private one."""
    # Several nodes may write at once, and their process ids can be equal.
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        unfinished.touch(0o600 if private else 0o666)
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes, private: bool = False) -> None:
    """Waits for room on the disk. In a user's folder, go through `ownership.write`."""

    def write() -> None:
        with replacing(path, private) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    when_there_is_room(write)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: null stands for a number that is not finite."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def json_file(value: Any) -> str:
    return to_json(value, indent=2) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json_file(value))


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of our own files; empty if the file is missing."""
    exists_now(path)
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} is damaged: it does not hold a JSON object.")
    return value


def open_private(path: str | Path, flags: int) -> int:
    """For a log, which holds whatever a task or a library has said, keys included."""
    descriptor = os.open(path, flags, 0o600)
    with suppress(OSError):  # An older file may be another user's, and some file systems have no modes.
        os.fchmod(descriptor, 0o600)
    return descriptor


def append_line(path: Path, record: Mapping[str, Any], private: bool = False) -> None:
    """The whole line, or nothing of it."""
    with open(path, "a+b", buffering=0, opener=open_private if private else None) as file:
        size = file.tell()
        # A writer that was killed may have left half a line, which must not swallow this one.
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        line = rest = b"\n" * torn + to_json(record).encode() + b"\n"
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if rest != line:
                file.truncate(size)
            raise


class Appender:
    """Appends records, and holds them in memory for as long as the disk is full."""

    def __init__(self, path: Path, private: bool = False) -> None:
        self._path, self._private = path, private
        self._backlog: deque[Mapping[str, Any]] = deque()
        self.is_behind = False
        # W&B's thread has things to say too.
        self._writing = threading.Lock()

    def append(self, *records: Mapping[str, Any]) -> None:
        try:
            self.flush(*records)
        except OSError as error:
            if not is_full(error):
                raise

    def flush(self, *records: Mapping[str, Any]) -> None:
        with self._writing:
            self._backlog += records
            try:
                while self._backlog:
                    append_line(self._path, self._backlog[0], self._private)
                    self._backlog.popleft()
            finally:
                self.is_behind = bool(self._backlog)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of one of our own JSON Lines files, less any line that a kill cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_line, file))


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (RecursionError, ValueError):
        return None
    return record if isinstance(record, dict) else None
