"""Which files and fields a run that began under `task.rules` 0 or 1 reads. It must get the tokens that it had."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydraspeed.files import parse_line, text_chunks
from hydraspeed.tasks.hf.conversations import Conversation, Message, checked, list_of, text_of
from hydraspeed.tasks.hf.records import Record, record_of
from hydraspeed.tasks.hf.sources import DataFile, Kind, kind_by_ending, listed

_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow")
_DATA = re.compile(r".+\.(jsonl?|ndjson|jsonlines|[ct]sv|txt|md|parquet|arrow)(\.gz)?")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


def find_files(path: Path, key: str, csv_as_text: bool) -> list[DataFile]:
    paths = listed(path, key)
    if path.is_dir():
        names = {each: each.name.lower() for each in paths}
        paths = [
            each for each, name in names.items() if _DATA.fullmatch(name) and not _NOT_DATA.fullmatch(name)
        ]
    return [DataFile(each, _kind_of(each, key, csv_as_text), key, is_earlier=True) for each in paths]


def _kind_of(path: Path, key: str, csv_as_text: bool) -> Kind:
    name = path.name.lower().removesuffix(".gz")
    named = "text" if name.endswith(".txt") else kind_by_ending(Path(name).suffix)
    if named in ("text", "json", "parquet", "arrow"):
        return named
    first_line = next(text_chunks(path, key), "").lstrip().partition("\n")[0]
    if first_line.startswith("{") and parse_line(first_line.encode()) is not None:
        return "json"
    return "csv" if named == "csv" and not csv_as_text else "text"


def record_by_earlier_rules(row: Any, field: str, in_csv: bool) -> Record:
    """The field won over every layout, names had one spelling, and every answer without a weight was learnt."""
    if not isinstance(row, Mapping):
        return record_of(row, field)
    if in_csv:
        row = {field if name.lower() == field.lower() else name.lower(): row[name] for name in row} | dict(
            row
        )
        for name in {field, "prompt", "completion"} & row.keys():
            row[name] = list_of(row[name], name) if _LIST_OF_MESSAGES.match(row[name]) else row[name]
    given = {name: value for name, value in row.items() if value is not None and not (in_csv and value == "")}
    if field in given and not isinstance(given[field], list):
        return Record(text_of(given[field], f"'{field}'", "task.field"), True, {})
    is_completion = False
    if turns := next((name for name in (field, "messages", "conversations") if name in given), None):
        messages = _turn(list_of(given[turns], turns), "")
    elif row.keys() >= {"prompt", "completion"} and given.keys() & {"prompt", "completion"}:
        messages = _turn(row["prompt"], "user") + _turn(row["completion"], "assistant")
        are_texts = isinstance(row["prompt"], str) and isinstance(row["completion"], str)
        is_completion = are_texts and not given.keys() & {"system", "tools"}
    elif row.keys() >= {"instruction", "output"} and given.keys() & {"instruction", "input", "output"}:
        parts = [text_of(given.get(name, ""), f"'{name}'") for name in ("instruction", "input")]
        last = ["\n\n".join(part for part in parts if part.strip()) or row["instruction"], row["output"]]
        pairs = [*list_of(given.get("history", []), "history"), last]
        messages = [each for pair in pairs for each in _turn(pair[0], "user") + _turn(pair[1], "assistant")]
    else:
        return record_of({field: row[field]} if field in row else row, field)
    if given.get("system") and not any(each["role"] == "system" for each in messages):
        messages = _turn(given["system"], "system") + messages
    tools = list_of(given.get("tools") or [], "tools") or None
    return Record(Conversation(messages, tools, is_completion), field in row, {})


def _turn(value: Any, role: str) -> list[Message]:
    messages = []
    for number, item in enumerate(
        value if isinstance(value, list) else [{"role": role, "content": value}], 1
    ):
        if isinstance(item, Mapping):
            item = {key: each for key, each in item.items() if each is not None}
            item |= {
                new: item.pop(old) for old, new in (("from", "role"), ("value", "content")) if old in item
            }
        messages.append(checked(item, f"message {number}"))
    return messages
