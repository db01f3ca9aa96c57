"""`hf_lm`'s data sets, and what the run's header says of them."""

import os
import re
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.corpus import Corpus, contents
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.hf.sources import DataFile, find_files
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.text import part

VAL_FRACTION = 0.1
_SHOWN_CHARACTERS = 400
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation)(?![a-z])")
# By the set's name, which is "" for a single one.
Sources = dict[str, list[DataFile]]


def sources_of(named: Any, key: str, csv_as_text: bool = False) -> Sources:
    if not isinstance(named, dict):
        return {"": find_files(named, key, csv_as_text)}
    if not named or None in named.values():
        raise ConfigError(f"{key}: a mapping needs a file, a folder or a pattern for each name.")
    return {str(name): find_files(each, f"{key}.{name}") for name, each in named.items()}


class Data:
    def __init__(
        self,
        pretrained: Pretrained,
        training: Sources,
        held_out: Sources,
        val_fraction: float,
        field: str,
        context: int | None,
        template: str | None,
    ) -> None:
        training = {name: _without(own, held_out) for name, own in training.items()}
        self._pretrained, self._training, self._held_out = pretrained, training, held_out
        self._val_fraction, self._field, self._context, self._template = (
            val_fraction,
            field,
            context,
            template,
        )
        files = [each for own in training.values() for each in own]
        if field != "text" and all(each.kind == "text" for each in files):
            raise ConfigError(f"task.field has no effect: {files[0]} is plain text, and has no records.")
        for first, *_ in (*training.values(), *held_out.values()):
            if first.kind != "text":
                # A wrong field shows in the first record, before any job is queued.
                next(contents(first, field), None)

    @property
    def first_sample(self) -> Tensor:
        return next(iter(self._whole.values()))[0]

    @property
    def has_conversations(self) -> bool:
        return bool(_total(list(self._whole.values()), "conversations"))

    def sets(self, split: str) -> dict[str, Samples]:
        if split == "val" and self._held_out:
            return self._read_held_out()
        fraction = 0 if self._held_out else self._val_fraction
        sets = {
            name: replace(each, numbers=part(each.numbers, split, fraction))
            for name, each in self._whole.items()
        }
        if split == "train":
            for name in (name for name, each in sets.items() if not len(each)):
                raise ConfigError(
                    f"task.path: {self._training[name][0]} is too short: its {self._whole[name].total_cost()} tokens "
                    f"leave no sample to train on with task.val_fraction={self._val_fraction}."
                )
            self._describe(list(self._whole.values()))
        return sets

    @cached_property
    def _whole(self) -> dict[str, Samples]:
        sets = self._read(self._training)
        if self._field != "text" and not any(each.store.facts.get("with_field") for each in sets.values()):
            raise ConfigError(f"task.field: no record has a field '{self._field}'.")
        return sets

    def _read(self, sources: Sources) -> dict[str, Samples]:
        return {
            name: Corpus(files, self._pretrained, self._field, self._context, self._template).samples()
            for name, files in sources.items()
        }

    def _read_held_out(self) -> dict[str, Samples]:
        sets = self._read(self._held_out)
        for name in (name for name, each in sets.items() if not len(each)):
            raise ConfigError(f"task.val_path: {self._held_out[name][0]} holds no sample.")
        if any(_total(list(sets.values()), name) for name in ("cut", "without_targets", "lacking")):
            notices().facts["Held out"] = _conversations(list(sets.values()))
        return sets

    def _describe(self, sets: list[Samples]) -> None:
        facts, files = notices().facts, sum(map(len, self._training.values()))
        facts["Tokens"] = f"{_total(sets, 'values'):,}" + (f" from {files:,} files" if files > 1 else "")
        if self._held_out and self._val_fraction not in (0, VAL_FRACTION):
            facts["Tokens"] += ", all for training: task.val_path takes the place of task.val_fraction"
        if suspect := next(filter(None, map(_held_out_by_name, self._training.values())), None):
            facts["Tokens"] += f"\n{suspect} is trained on too. task.val_path or a pattern would keep it out."
        folder, size = sets[0].store.folder, f"{sum(each.store.size for each in sets) / 1e6:,.1f} MB"
        where = folder if len(sets) == 1 else folder.parent
        facts["Cache"] = (
            f"{size} in {where}"
            if folder.exists()
            else f"{size}, not kept: set XDG_CACHE_HOME to a folder that can be written and locked"
        )
        if chats := next((each for each in sets if each.store.facts.get("conversations")), None):
            facts["Chats"] = _conversations(sets)
            example = next(
                (each for each in map(chats.__getitem__, chats.numbers[:1000]) if each.min() < 0), chats[0]
            )
            facts["Example"] = f"{self._marked(example)}\n(the model learns what is between [[ and ]])"

    def _marked(self, sample: Tensor) -> str:
        parts = []
        for is_target, tokens in groupby(sample.tolist(), key=lambda token: token >= 0):
            text = self._pretrained.tokenizer.decode(list(map(token_ids, tokens)))
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
            parts.append(f"[[{text}]]" if is_target else text)
        return "".join(parts[:6]) + " ..." * (len(parts) > 6)


def _without(files: list[DataFile], held_out: Sources) -> list[DataFile]:
    """A folder often holds the files for validation too."""
    taken = {each.path.resolve() for own in held_out.values() for each in own if each.path}
    return [each for each in files if not (each.path and each.path.resolve() in taken)] or files


def _held_out_by_name(files: list[DataFile]) -> DataFile | None:
    """One that its name sets apart from the others, as in a data set from the Hugging Face Hub."""
    shared = len(os.path.commonpath([str(each) for each in files]))
    return next((each for each in files if _HELD_OUT.search(str(each)[shared:].lower())), None)


def _total(sets: list[Samples], name: str) -> int:
    return sum(each.store.facts.get(name, 0) for each in sets)


def _conversations(sets: list[Samples]) -> str:
    counted = (
        f"{_total(sets, 'conversations'):,} conversations: {_total(sets, 'cut'):,} cut at "
        f"{sets[0].store.facts['chat_context']:,} tokens, "
        f"{_total(sets, 'without_targets'):,} left out with nothing to learn"
    )
    if lacking := _total(sets, "lacking"):
        counted += (
            f"\nIn {lacking:,}, the chat template drops the tools or a message, such as the system's. "
            "task.chat_template can name another."
        )
    return counted
