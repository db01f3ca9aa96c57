"""The files that `task.path` names, the kind of each, and which of a folder's files are data."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from hydraspeed.errors import ConfigError
from hydraspeed.files import (
    files_in,
    is_many_files,
    require_file,
    text_chunks,
    text_lines,
    unpacked,
    zip_members,
)
from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.fields import key_of
from hydraspeed.tasks.text import TextSource

Kind = Literal["text", "json", "csv", "yaml", "parquet", "arrow"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".parquet": "parquet",
}
_PACKED = re.compile(r"(\.(gz|gzip|zst|zstd|xz|lzma|bz2|lz4|zip))+$")
# These hold data that we cannot read, and passing over them would lose it.
_UNREADABLE = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "a spreadsheet. Save it as CSV"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive, and not a zip file. Unpack it"),
    **dict.fromkeys((".docx", ".odt"), "a word processor's. Save it as plain text"),
}
# What lies beside the data in a folder from the Hugging Face Hub, or from save_to_disk().
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow"
)
# Texts that, beside files of records, are about those.
_NOTES = re.compile(
    r"(notes?|notice|changelog|changes|todo|data(set)?[-_]?card|datasheet|citation|contributing|authors"
    r"|requirements|about|sources|checksums?|\w+sums|(readme|licen[cs]e)[-_.].*)\.(md|txt)"
)
_SPLIT = "(test|testing|dev|val|valid|validation|eval|evaluation|holdout|heldout)"
_HELD_OUT, _TRAINING = (re.compile(rf"(?<![a-z]){each}(set)?(?![a-z])") for each in (_SPLIT, "train(ing)?"))
_ONLY_HELD_OUT = re.compile(rf"(.*/)?{_SPLIT}([-_\d]|of)*\.[^/]*")
_JSON_START = re.compile(r'(\[\s*){0,2}\{\s*"[^"\n]*"\s*:\s*([\["{\d-]|true|false|null)')
_YAML_KEY = re.compile(r"^[ -]*(\w+):(?: |$)", re.MULTILINE)


@dataclass(frozen=True)
class DataFile:
    # None for the documentation that Python ships.
    path: Path | None
    kind: Kind
    # The setting that named it.
    key: str
    # Its name inside the zip archive at `path`.
    member: str | None = None
    # For a stored run: a table has no title and is quoted, and of two equal keys in JSON the last counts.
    is_earlier: bool = False

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path or TextSource(None))

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path else 1

    @property
    def name(self) -> str:
        """In lower case, without the ending of its compression."""
        return _PACKED.sub("", Path(str(self)).name.lower())

    def chunks(self, on_read: Callable[[int], None] = lambda position: None) -> Iterator[str]:
        if self.path is None:
            return TextSource(None).chunks()
        return text_chunks(self.path, self.key, on_read, self.member)

    def lines(self, on_read: Callable[[int], None] = lambda position: None) -> Iterator[str]:
        assert self.path is not None
        return text_lines(self.path, self.key, on_read, self.member)


def kind_by_ending(ending: str) -> Kind | None:
    return _KINDS.get(ending)


def listed(path: Path, key: str) -> list[Path]:
    """A file, or those in a folder or that match a pattern, in the order of their names."""
    if not is_many_files(path):
        if not (path.is_file() and path.stat().st_size):
            require_file(path, key)
        return [path]
    if not (paths := files_in(path)) and not path.is_dir():
        raise ConfigError(f"{key}: no file matches {path}.")
    return paths


def find_files(path: Path, key: str) -> tuple[list[DataFile], list[DataFile]]:
    """Those to read, and those beside them that are no data."""
    found, in_folder = [], path.is_dir()
    for own in listed(path, key):
        if what := _UNREADABLE.get(Path(DataFile(own, "text", key).name).suffix):
            raise ConfigError(f"{key}: {own} is {what}{', or move it away' * in_folder}.")
        members = zip_members(own, key)
        found += [DataFile(own, "text", key, member) for member in ([None] if members is None else members)]
    if len(found) == 1 and not in_folder:
        return [replace(found[0], kind=_kind_of(found[0]))], []
    # A pattern says by itself which endings are meant.
    judged = {each: _as_data(each, any_ending=not (in_folder or each.member)) for each in found}
    has_records = any(each and each.kind != "text" for each in judged.values())
    data, by_name = {}, dict[str, DataFile]()
    for each, file in judged.items():
        if file is None or (has_records and file.kind == "text" and _NOTES.fullmatch(file.name)):
            continue
        twin = by_name.setdefault(file.name, file)
        # A file often lies beside the archive that it was unpacked from.
        if twin is file or not (_is_packed(file) or _is_packed(twin)) or not _are_alike(file, twin):
            data[each] = file
    return list(data.values()), [each for each in found if each not in data and not _is_usual(each)]


def _is_usual(file: DataFile) -> bool:
    return bool(_NOT_DATA.fullmatch(file.name))


def _is_packed(file: DataFile) -> bool:
    return bool(file.member or _PACKED.search(str(file).lower()))


def _are_alike(first: DataFile, second: DataFile) -> bool:
    if {first.kind, second.kind} & {"parquet", "arrow"}:
        return False
    return all(one == other for one, other in zip_longest(first.chunks(), second.chunks()))


def _as_data(file: DataFile, any_ending: bool) -> DataFile | None:
    ending = Path(file.name).suffix
    if _is_usual(file):
        return None
    if what := _UNREADABLE.get(ending):
        raise ConfigError(f"{file.key}: {file} is {what}.")
    if any_ending or ending in (".txt", ".md") or _KINDS.get(ending, "yaml") != "yaml":
        return replace(file, kind=_kind_of(file))
    # A config, or a shard such as part-00000: only its content tells.
    if ending in _KINDS or not ending.strip(".0123456789"):
        with suppress(ConfigError):
            if (kind := _kind_by_content(file)) != "text":
                return replace(file, kind=kind)
    return None


def _kind_of(file: DataFile) -> Kind:
    """By its ending, or by its content where that does not settle it. Editors add .txt to a name."""
    named = _KINDS.get(Path(file.name.removesuffix(".txt")).suffix)
    if named not in (None, "csv"):
        return named
    found = _kind_by_content(file)
    return "csv" if named and found != "json" else found


def _kind_by_content(file: DataFile) -> Kind:
    assert file.path is not None
    with unpacked(file.path, file.key, file.member) as (binary, _):
        first = binary.peek(8)
    if first.startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")):
        return "parquet" if first.startswith(b"PAR1") else "arrow"
    start = next(file.chunks(), "").lstrip()[: 1 << 16]
    if _JSON_START.match(start) and not _continues_as_text(start):
        return "json"
    # Markdown has tables and lists of its own.
    if file.name.endswith(".md") or start.startswith("|"):
        return "text"
    if is_header(start.partition("\n")[0]):
        return "csv"
    lines = [each for each in start.split("\n")[:200] if each.strip() and not each.startswith(("#", "---"))]
    # A transcript has lines such as "user: Hi" too, but it is no list.
    is_list = any(each.lstrip().startswith("- ") and _YAML_KEY.match(each) for each in lines[:3])
    is_list |= bool(lines) and key_of(lines[0]) in fields.TURNS and lines[0].rstrip().endswith(":")
    keys = _YAML_KEY.findall("\n".join(lines))
    is_named = _KINDS.get(Path(file.name).suffix) == "yaml" and "text" in keys
    return "yaml" if is_list and (is_named or _is_layout([*keys, ""])) else "text"


def _continues_as_text(start: str) -> bool:
    """As an article does that opens with an example."""
    with suppress(ValueError, RecursionError):
        rest = start[json.JSONDecoder(strict=False).raw_decode(start)[1] :].lstrip("\ufeff \t\n,")
        return bool(rest) and '{"' not in re.sub(r"\s", "", rest[:2000]) and rest[0] not in "{["
    return False


def is_header(line: str) -> bool:
    """Of a table of conversations."""
    return _is_layout(re.split("[,;\t|]", line))


def _is_layout(names: list[str]) -> bool:
    """Whether these are the names of a conversation's fields, and no sentence."""
    keys = set(map(key_of, names))
    has_pair = bool(keys.intersection(fields.QUESTION) and keys.intersection(fields.ANSWER))
    has_pair |= bool(keys.intersection(fields.CHOSEN) and keys.intersection(fields.REJECTED))
    are_names = len(names) > 1 and all(len(each.split()) <= 2 for each in names)
    return are_names and (has_pair or not keys.isdisjoint(fields.TURNS[:2]))


def held_out_by_name(files: list[DataFile]) -> list[DataFile]:
    """Those that their names set apart from the others, as dev.jsonl beside train.jsonl."""
    shared = len(os.path.commonpath([str(each) for each in files]))
    names = {each: str(each)[shared:].lower() for each in files}
    # A text may well be called test-driven-design.md, and lie beside night-train.md.
    splits = {each for each in files if each.kind != "text"}
    splits |= {
        each for each in files if re.fullmatch(r"(.*[/.])?\w+[-\d]*\.(txt|raw|tokens)(\.\w+)?", names[each])
    }
    has_training = any(_TRAINING.search(names[each]) for each in splits)
    found = [
        each
        for each in files
        if each in splits
        and not _TRAINING.search(names[each])
        and (
            _HELD_OUT.search(names[each])
            if has_training
            else each.kind != "text" and _ONLY_HELD_OUT.fullmatch(names[each])
        )
    ]
    return found if len(found) < len(files) else []
