"""The rows of a JSON, YAML, CSV, Parquet or Arrow file, one at a time, each with its place for a message."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import yaml

from hydraspeed.errors import ConfigError
from hydraspeed.files import unpacked
from hydraspeed.tasks.hf.csv_rows import csv_rows
from hydraspeed.tasks.hf.sources import DataFile

Rows = Iterator[tuple[str, Any]]
OnRead = Callable[[int], None]
# In characters: the most that is parsed in one piece.
_HELD_AT_ONCE = 1 << 28
_DEEPEST = 500
_SPACE = re.compile(r"[\s\ufeff]*")
_HALF_CHARACTER = re.compile(r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])(?=.{4})", re.DOTALL)
_RULE = "Each line must be one JSON object, or the file one array of them."


def rows(file: DataFile, on_read: OnRead = lambda position: None) -> Rows:
    if file.kind in ("parquet", "arrow"):
        return _of_table(file, on_read)
    if file.kind == "csv":
        return csv_rows(file, on_read)
    if file.kind == "yaml":
        return _of_yaml(file, on_read)
    first, _, rest = next(file.chunks(), "").lstrip().partition("\n")
    if first.startswith("["):
        is_a_line = rest.lstrip().startswith("[") and first.rstrip().endswith("]")
    else:
        is_a_line = not first.rstrip().endswith(("{", "[", ",")) or first.rstrip().endswith("},")
    return _of_json_lines(file, on_read) if is_a_line else _of_json(file, on_read, first.startswith("["))


class _KeyTwice(ValueError):
    """As where the braces between two messages are missing. `json` would keep the last value."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        for key in (key for key, value in pairs if value != made[key]):
            raise _KeyTwice(f"an object has '{key}' twice")
    return made


def _decoder(file: DataFile) -> json.JSONDecoder:
    return json.JSONDecoder(strict=False, object_pairs_hook=None if file.is_earlier else _object)


def _of_json_lines(file: DataFile, on_read: OnRead) -> Rows:
    decoder = _decoder(file)
    for number, line in enumerate(file.lines(on_read), 1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield f"{file}, line {number}", decoder.decode(line)
            except (RecursionError, ValueError) as error:
                raise _not_json(file, number, error) from None


def _not_json(file: DataFile, line: int, error: Exception) -> ConfigError:
    if isinstance(error, _KeyTwice):
        return ConfigError(
            f"{file.key}: {file}, from line {line}: {error}, and one of its values would be lost."
        )
    if not isinstance(error, json.JSONDecodeError):
        return ConfigError(
            f"{file.key}: {file}, line {line} is nested too deeply, or holds too long a number."
        )
    cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return ConfigError(f"{file.key}: {file}, line {line + error.lineno - 1} is not JSON: {cause}. {_RULE}")


def _of_json(file: DataFile, on_read: OnRead, is_array: bool) -> Rows:
    """An array's elements, or objects that span lines."""
    import ijson

    number = 0
    try:
        for number, record in enumerate(_streamed(file.chunks(on_read), is_array), 1):
            yield f"{file}, record {number}", record
    except (ijson.JSONError, UnicodeError, RecursionError, _KeyTwice) as error:
        # ijson knows no line numbers, and lacks what Python writes beyond the standard, such as NaN.
        text = ""
        for chunk in file.chunks():
            if len(text := text + chunk) > _HELD_AT_ONCE:
                cause = str(error).partition("\n")[0]
                raise ConfigError(f"{file.key}: {file}, record {number + 1} is not JSON: {cause}") from None
        for later, record in islice(enumerate(_parsed(file, text, is_array), 1), number, None):
            yield f"{file}, record {later}", record


def _streamed(chunks: Iterator[str], is_array: bool) -> Iterator[Any]:
    """Not ijson.items(), whose memory grows with the square of the depth."""
    import ijson

    def encoded() -> Iterator[bytes]:
        seam = ""
        for chunk in chunks:
            if _HALF_CHARACTER.search(seam := seam[-9:] + chunk):
                raise UnicodeError("half of a character, for which ijson would write a question mark")
            yield chunk.encode()

    builder, keys = ijson.ObjectBuilder(), list[set[str]]()
    for event, value in ijson.basic_parse(ijson.from_iter(encoded()), use_float=True, multiple_values=True):
        step = event.startswith("start") - event.startswith("end")
        keys[len(keys) + min(step, 0) :] = [set()] if step > 0 else []
        if event == "map_key":
            if value in keys[-1]:
                raise _KeyTwice(f"an object has '{value}' twice")
            keys[-1].add(value)
        if (depth := len(keys)) > _DEEPEST:
            raise RecursionError("it is nested too deeply")
        if not (is_array and event.endswith("array") and depth == max(step, 0)):
            builder.event(event, value)
            if depth <= is_array and step <= 0:
                yield builder.value
                builder = ijson.ObjectBuilder()


def _parsed(file: DataFile, text: str, is_array: bool) -> Iterator[Any]:
    decoder, at = _decoder(file), 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A comma after the last record, as in a file that was written by hand.
            if text[error.pos :].strip() != "]" or not (before := text[: error.pos].rstrip()).endswith("},"):
                raise _not_json(file, 1, error) from None
            text = f"{before[:-1]}]"
            continue
        except (RecursionError, ValueError) as error:
            raise _not_json(file, text.count("\n", 0, at) + 1, error) from None
        yield from value if is_array and isinstance(value, list) else [value]


def _of_yaml(file: DataFile, on_read: OnRead) -> Rows:
    try:
        for document in yaml.compose_all("".join(file.chunks(on_read)), yaml.SafeLoader):
            for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
                if (record := _value_of(node)) is not None:
                    yield f"{file}, line {node.start_mark.line + 1}", record
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(
            f"{file.key}: {file}{place} is not YAML: {getattr(error, 'problem', error)}."
        ) from None


def _value_of(node: yaml.Node) -> Any:
    """A scalar is text unless JSON writes it just so: `No`, `007` and `12:30` are answers."""
    if isinstance(node, yaml.SequenceNode):
        return list(map(_value_of, node.value))
    if isinstance(node, yaml.MappingNode):
        own, merged = dict[str, Any](), dict[str, Any]()
        for key, value in node.value:
            if key.tag.endswith(":merge") and isinstance(value, yaml.MappingNode):
                merged |= _value_of(value)
            elif (name := str(_value_of(key))) in own:
                raise yaml.MarkedYAMLError(problem=f"'{name}' is there twice", problem_mark=key.start_mark)
            else:
                own[name] = _value_of(value)
        return merged | own
    if node.tag.endswith(":null"):
        return None
    if not node.tag.endswith(":str"):
        with suppress(ValueError):
            if json.dumps(value := json.loads(node.value)) == node.value:
                return value
    return node.value


def _of_table(file: DataFile, on_read: OnRead) -> Rows:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            f"{file.key}: {file} needs pyarrow. Install it with: pip install 'hydraspeed[hf]'"
        ) from None
    assert file.path is not None
    try:
        with unpacked(file.path, file.key, file.member) as (binary, position):
            source = binary if binary.seekable() else io.BytesIO(binary.read())
            if file.kind == "parquet":
                table = pyarrow.parquet.ParquetFile(source, pre_buffer=False)
                names = [each.name for each in table.schema_arrow if _may_be_read(each.type)]
                batches = table.iter_batches(256, columns=names, use_threads=False)
            elif _is_feather(source):
                table = pyarrow.ipc.open_file(source)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
            number = 0
            for batch in batches:
                on_read(position())
                types = {each.name: each.type for each in batch.schema if _may_be_read(each.type)}
                for start in range(0, len(batch), 256):
                    for row in batch.select(list(types)).slice(start, 256).to_pylist():
                        number += 1
                        yield f"{file}, row {number}", {name: _plain(row[name], types[name]) for name in row}
    except ConfigError:
        raise
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ConfigError(f"{file.key}: {file} is not a whole {file.kind.title()} file: {error}") from None


def _is_feather(source: Any) -> bool:
    first = source.read(6)
    source.seek(0)
    return bool(first == b"ARROW1")


def _may_be_read(kind: Any) -> bool:
    """Not an image, a sound or a time, which are large, or need other libraries."""
    import pyarrow

    item = kind.value_type if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType) else kind
    is_media = isinstance(item, pyarrow.StructType) and {each.name for each in item} == {"bytes", "path"}
    return not (is_media or isinstance(kind, pyarrow.TimestampType | pyarrow.DurationType))


def _plain(value: Any, kind: Any) -> Any:
    """A column's objects all have the same keys, with None where one had none. A template would write those."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(kind, pyarrow.MapType) and value is not None:
        return {key: _plain(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(each, kind.value_type) for each in value]
    if isinstance(kind, pyarrow.StructType) and value is not None:
        return {key: _plain(each, kind.field(key).type) for key, each in value.items() if each is not None}
    return value
