"""The files that `task.path` names, and the kind of each."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hydraspeed.errors import ConfigError
from hydraspeed.files import files_in, is_many_files, parse_line, require_file, text_chunks, text_lines
from hydraspeed.tasks.text import TextSource

Kind = Literal["text", "json", "csv", "parquet", "arrow"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
# What lies beside the data in a folder from the Hugging Face Hub, or from save_to_disk().
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow")
_PACKED = (".zst", ".zstd", ".xz", ".bz2", ".lz4")


@dataclass(frozen=True)
class DataFile:
    # None for the documentation that Python ships.
    path: Path | None
    kind: Kind
    # The setting that named it.
    key: str

    def __str__(self) -> str:
        return str(self.path or TextSource(None))

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path else 1

    def chunks(self, on_read: Callable[[int], None] = lambda position: None) -> Iterator[str]:
        return text_chunks(self.path, self.key, on_read) if self.path else TextSource(None).chunks()

    def lines(self, on_read: Callable[[int], None]) -> Iterator[str]:
        assert self.path is not None
        return text_lines(self.path, self.key, on_read)


def find_files(named: object, key: str, csv_as_text: bool = False) -> list[DataFile]:
    """A file, or those in a folder or that match a pattern, in the order of their names."""
    if named is None:
        return [DataFile(None, "text", key)]
    if isinstance(named, dict | list):
        raise ConfigError(f"{key}: must be one file, folder or pattern, not {named!r:.80}.")
    path = Path(str(named)).expanduser()
    if path.is_dir():
        paths = [each for each in files_in(path) if _is_data(each)]
        if not paths:
            raise ConfigError(
                f"{key}: the folder {path} holds no file that ends in {', '.join(_KINDS)} or .md."
            )
    elif is_many_files(path):
        if not (paths := files_in(path)):
            raise ConfigError(f"{key}: no file matches {path}.")
    else:
        if not (path.is_file() and _suffix(path) in (".parquet", ".arrow", *_PACKED)):
            require_file(path, key)
        paths = [path]
    try:
        return [DataFile(each, _kind_of(each, key, csv_as_text), key) for each in paths]
    except OSError as error:
        raise ConfigError(f"{key}: {error.filename} cannot be read: {error.strerror}.") from None


def _is_data(path: Path) -> bool:
    name = path.with_suffix("") if _suffix(path) in _PACKED else path
    return _suffix(name) in (*_KINDS, ".md") and not _NOT_DATA.fullmatch(path.name.lower())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _kind_of(path: Path, key: str, csv_as_text: bool) -> Kind:
    """By the file's name, or by its first line where the name does not settle it."""
    if _suffix(path) in _PACKED:
        raise ConfigError(f"{key}: {path} is compressed, but not with gzip. Unpack it.")
    path.stat()  # A link may lead nowhere.
    named = _KINDS.get(_suffix(path))
    if named not in (None, "csv"):
        return named
    first_line = next(text_chunks(path, key), "").lstrip().partition("\n")[0]
    if first_line.startswith("{") and parse_line(first_line.encode()) is not None:
        return "json"
    return "csv" if named and not csv_as_text else "text"
