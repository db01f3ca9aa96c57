"""What the run's header and summary say of `hf_lm`'s data."""

from collections.abc import Collection, Mapping
from itertools import groupby, islice
from typing import Any

from torch import Tensor

from hydraspeed.tasks.hf.answers import Prompt
from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.reader import Reader, RecordReader, Source
from hydraspeed.tasks.hf.records import Record
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.notices import notices

_SHOWN_CHARACTERS, _SHOWN_NAMES = 400, 8
# The summary's names for the facts of a corpus.
_COUNTS = {
    "conversations": "conversations",
    "conversations_cut": "cut",
    "conversations_left_out": "without_targets",
    "conversations_without_context": "lacking",
    "conversations_without_words_beside_calls": "without_words",
    "documents": "documents",
    "documents_left_out": "empty",
}


def describe(
    reader: Reader,
    sources: Mapping[str, Source],
    by_name: Mapping[str, Samples],
    tokenizer: Any,
    replaces_fraction: bool,
) -> None:
    facts, sets = notices().facts, list(by_name.values())
    files = sum(len(each.files) for each in sources.values())
    facts["Tokens"] = f"{_total(sets, 'values'):,}" + (f" from {files:,} files" if files > 1 else "")
    if replaces_fraction:
        facts["Tokens"] += ", all for training: task.val_path takes the place of task.val_fraction"
    if empty := _total(sets, "empty"):
        facts["Tokens"] += (
            f"\n{empty:,} of {_total(sets, 'documents'):,} documents are left out: empty, or marked so"
        )
    if copies := sum(len(each.dropped) for each in sets):
        facts["Tokens"] += f"\n{copies:,} samples are kept out of training, since validation has them too"
        notices().counts["validation_copies_left_out"] = copies
    _count(reader, "", sources, sets)
    folder, size = sets[0].store.folder, f"{sum(each.store.size for each in sets) / 1e6:,.1f} MB"
    where = folder if len(sets) == 1 else folder.parent
    facts["Cache"] = (
        f"{size} in {where}"
        if folder.exists()
        else f"{size}, not kept: set XDG_CACHE_HOME to a folder that can be written and locked"
    )
    if chats := next((each for each in sets if each.store.facts.get("conversations")), None):
        facts["Chats" if type(reader) is Reader else reader.noun.title()] = _conversations(reader, sets)
        first = map(chats.__getitem__, range(min(len(chats), 1000)))
        example = next((each for each in first if each.min() < 0), chats[0])
        facts["Example"] = (
            f"{_marked(reader.real_part(example), tokenizer, reader.between)}\n({reader.legend})"
        )


def warn_of_plain_prompts(reader: Reader, sources: Mapping[str, Source]) -> None:
    """For a model with a chat template. It goes by each set's first record."""
    firsts = (each for source in sources.values() for _, each in islice(reader.records(source.files[0]), 1))
    if isinstance(reader, RecordReader) and any(map(_has_a_plain_prompt, firsts)):
        notices().warn(
            f"These {reader.noun} are plain text, so as in TRL they bypass the model's chat template. For a chat "
            'model, write each prompt as messages: "prompt": [{"role": "user", "content": "..."}].'
        )


def _has_a_plain_prompt(record: Record) -> bool:
    prompt = getattr(record.content, "prompt", None)
    return isinstance(prompt, Prompt) and isinstance(prompt.content, str)


def describe_held_out(
    reader: Reader, sources: Mapping[str, Source], by_name: Mapping[str, Samples], is_trained_on: bool
) -> None:
    sets, lines = list(by_name.values()), []
    if any(_total(sets, name) for name in ("cut", "without_targets", "lacking")):
        lines.append(_conversations(reader, sets))
    if is_trained_on:
        lines.append("task.val_path names a file of task.path, so its score is of data that is trained on")
    if lines:
        notices().facts["Held out"] = "\n".join(lines)
    _count(reader, "val_", sources, sets)


def _count(reader: Reader, prefix: str, sources: Mapping[str, Source], sets: list[Samples]) -> None:
    for name, fact in _COUNTS.items():
        # A 0 says something only of the usual two.
        is_usual = fact in ("cut", "without_targets") and _total(sets, "conversations")
        if (count := _total(sets, fact)) or is_usual:
            notices().counts[prefix + name.replace("conversations", reader.noun)] = count
    lines = []
    if files := [str(file) for each in sources.values() for file in each.passed_over]:
        notices().counts[f"{prefix}files_left_out"] = len(files)
        lines.append(_listed("files", files))
    if names := sorted({name for each in sets for name in each.store.facts.get("unread", ())}):
        lines.append(_listed("fields", names))
    if lines:
        notices().facts["Not scored" if prefix else "Not read"] = "\n".join(lines)


def _listed(what: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return f"{what}: {', '.join(list(names)[:_SHOWN_NAMES])}{more}"


def _marked(sample: Tensor, tokenizer: Any, between: str) -> str:
    parts: list[str] = []
    for is_target, tokens in groupby(sample.tolist(), key=lambda token: token >= 0):
        text = tokenizer.decode(list(map(token_ids, tokens)))
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if is_target else (parts and between) or text)
    return "".join(parts[:6]) + " ..." * (len(parts) > 6)


def _total(sets: list[Samples], name: str) -> int:
    return sum(each.store.facts.get(name, 0) for each in sets)


def _conversations(reader: Reader, sets: list[Samples]) -> str:
    counted = (
        f"{_total(sets, 'conversations'):,} {reader.noun}: {_total(sets, 'cut'):,} cut at "
        f"{sets[0].store.facts['chat_context']:,} tokens, "
        f"{_total(sets, 'without_targets'):,} left out with nothing to learn"
    )
    if split := _total(sets, "split"):
        counted += f"\n{split:,} are several samples, since the chat template changes earlier turns."
    if lacking := _total(sets, "lacking"):
        counted += (
            f"\nIn {lacking:,}, the chat template drops the tools or a message, such as the system's. "
            "task.chat_template can name another."
        )
    if wordless := _total(sets, "without_words"):
        counted += f"\nIn {wordless:,}, the chat template has no place for the words beside a tool call."
    return counted
