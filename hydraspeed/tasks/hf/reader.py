"""From a setting such as `task.path` to its files, and from those to their records."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import earlier
from hydraspeed.tasks.hf.chat import ChatFormat, Encoded
from hydraspeed.tasks.hf.conversations import BadRecord, Conversation
from hydraspeed.tasks.hf.fields import key_of
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.records import Record, record_of, wrapped_in
from hydraspeed.tasks.hf.rows import OnRead, Rows, rows
from hydraspeed.tasks.hf.sources import DataFile, find_files

RULES = 2


class Source(NamedTuple):
    files: list[DataFile]
    # What lies beside them, and is not read.
    passed_over: list[DataFile]
    # Whether the setting names one file, and no folder or pattern.
    is_one_file: bool = False


class Format(Protocol):
    def encode(self, content: Any, context: int, /) -> Encoded: ...


@dataclass(frozen=True)
class Reader:
    """Of texts and conversations."""

    field: str = "text"
    ignored: tuple[str, ...] = ()
    rules: int = RULES
    # For messages: what its records are, and what the marks in an example mean.
    noun: ClassVar = "conversations"
    legend: ClassVar = "the model learns what is between [[ and ]]"
    # Shown in place of what lies between a sample's targets, where that is no text of the user's.
    between: ClassVar = ""

    @property
    def is_earlier(self) -> bool:
        return self.rules < RULES

    def sources(self, named: Any, key: str) -> dict[str, Source]:
        """By the set's name, which is "" for a single one."""
        if named is None:
            return {"": Source([DataFile(None, "text", key)], [])}
        if not isinstance(named, dict):
            return {"": self._source(named, key)}
        if not named or None in named.values():
            raise ConfigError(f"{key}: a mapping needs a file, a folder or a pattern for each name.")
        return {str(name): self._source(each, f"{key}.{name}") for name, each in named.items()}

    def _source(self, named: Any, key: str) -> Source:
        if isinstance(named, dict | list):
            raise ConfigError(f"{key}: must be one file, folder or pattern, not {named!r:.80}.")
        path = Path(str(named)).expanduser()
        try:
            if self.is_earlier:
                source = Source(earlier.find_files(path, key, self.rules == 0 and key == "task.path"), [])
            else:
                source = Source(*find_files(path, key), path.is_file())
        except OSError as error:
            raise ConfigError(f"{key}: {error.filename} cannot be read: {error.strerror}.") from None
        if not source.files:
            raise ConfigError(
                f"{key}: {path} holds no file of JSON, CSV, YAML, Parquet or Arrow, and no .txt or .md file."
            )
        if path.is_file() and source.files[0].kind not in ("parquet", "arrow"):
            chunks = (chunk for file in source.files for chunk in file.chunks())
            if not any(map(str.strip, chunks)):
                raise ConfigError(f"{key}: {path} is empty.")
        return source

    def check(self, files: list[DataFile]) -> None:
        """A wrong field shows in the first record, before any job is queued."""
        table = next((each for each in files if each.kind != "text"), None)
        first = next(self.records(table), None) if table else None
        if first is None or self.is_earlier:
            return
        has_chats = isinstance(first[1].content, Conversation)
        for text in (
            each for each in files if each.kind == "text" and (has_chats or each.name.endswith(".md"))
        ):
            raise ConfigError(
                f"{text.key}: {text} is plain text, and may be data or a note about {table}. Leave it out with "
                "a pattern such as '*.jsonl', or give it a name of its own: 'task.path={a:*.jsonl,b:*.md}'."
            )

    def records(
        self, file: DataFile, on_read: OnRead = lambda position: None
    ) -> Iterator[tuple[str, Record]]:
        """Each with its place."""
        ignored = set(map(key_of, self.ignored))
        for place, row in self._unwrapped(file, rows(file, on_read)):
            try:
                yield place, self.record(row, ignored, file)
            except BadRecord as fault:
                error = fault.at(place, file.key)
                if file.kind == "csv" and fault.key == "task.field":
                    error = ConfigError(
                        f"{error} The first line must name the columns, with no title above it."
                    )
                raise error from None

    def record(self, row: Any, ignored: Collection[str], file: DataFile) -> Record:
        if self.is_earlier:
            return earlier.record_by_earlier_rules(row, self.field, file.kind == "csv")
        return record_of(row, self.field, ignored)

    def format(self, pretrained: Pretrained, template: str | None) -> Format:
        """What makes samples of its records, other than documents."""
        return ChatFormat(pretrained.tokenizer, template, pretrained.name, self.is_earlier)

    def real_part(self, sample: Tensor) -> Tensor:
        """Without any placeholder."""
        return sample

    def why_left_out(self, context: int) -> str:
        return f"They have no answer within {context:,} tokens, or only one that is empty or marked as not to be learnt"

    def _unwrapped(self, file: DataFile, found: Rows) -> Rows:
        for place, row in found:
            names = [name for name in wrapped_in(row, self.field) if name not in self.ignored]
            if len(names) > 1:
                raise ConfigError(
                    f"{file.key}: {place} holds several lists of records: {', '.join(names)}. Save each as a "
                    f"file, or leave the others out, as with 'task.ignore_fields=[{names[-1]}]'."
                )
            if not names:
                yield place, row
                continue
            for number, each in enumerate(row[names[0]], 1):
                yield f"{place}, item {number} of '{names[0]}'", each


@dataclass(frozen=True)
class RecordReader(Reader):
    """Of other records, which no plain text can be."""

    def check(self, files: list[DataFile]) -> None:
        for file in (each for each in files if each.kind == "text"):
            raise ConfigError(
                f"{file.key}: {file} is plain text, and this task needs records, as in a .jsonl file."
            )
        super().check(files)

    def record(self, row: Any, ignored: Collection[str], file: DataFile) -> Record:
        if not isinstance(row, Mapping):
            raise BadRecord(" is not an object with named fields.")
        return Record(dict(row), True, {})


def read_records(path: str | Path, key: str = "task.path") -> Iterator[dict[str, Any]]:
    """Of a file, a folder or a pattern, in any of the kinds that hf_lm reads. `key` is its name in messages."""
    reader = RecordReader()
    files = reader.sources(str(path), key)[""].files
    reader.check(files)
    return (record.content for file in files for _, record in reader.records(file))


def reader_of(field: object, ignored: object, rules: int) -> Reader:
    if not isinstance(field, str):
        raise ConfigError(f"task.field: must be the name of a field, not {field!r}.")
    names = [ignored] if isinstance(ignored, str) else ignored or []
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ConfigError(f"task.ignore_fields: must be a list of names, not {ignored!r}.")
    return Reader(field, tuple(names), rules)
