"""`hf_lm`'s data sets: what is trained on, what is held out, and what is refused."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import data_report
from hydraspeed.tasks.hf.conversations import way_out
from hydraspeed.tasks.hf.corpus import Corpus
from hydraspeed.tasks.hf.held_out import Hashed, joined
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.reader import Reader, Source
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.hf.sources import DataFile, held_out_by_name
from hydraspeed.tasks.text import part, require_split
from hydraspeed.tasks.token_store import Facts

VAL_FRACTION = 0.1
# The share of a set that may be cut, left out or written without its context.
_MOST_LOST = 0.5
Sets = dict[str, Samples]


class Data:
    def __init__(
        self,
        pretrained: Pretrained,
        reader: Reader,
        path: object,
        val_path: object,
        val_fraction: float,
        context: int | None,
        template: str | None,
    ) -> None:
        self._pretrained, self._reader, self._val_fraction = pretrained, reader, val_fraction
        self.context, self._template = context, template
        self._held_out = {} if val_path is None else reader.sources(val_path, "task.val_path")
        training = reader.sources(path, "task.path")
        # Who names one file for both wants to score what is trained on.
        named = {_identity(each) for own in training.values() if own.is_one_file for each in own.files}
        self._scored_again = {
            name
            for name, own in self._held_out.items()
            if own.is_one_file and named.issuperset(map(_identity, own.files))
        }
        self._training = {name: self._for_training(own) for name, own in training.items()}
        files = [each for own in self._training.values() for each in own.files]
        for own in (*self._training.values(), *self._held_out.values()):
            reader.check(own.files)
        if reader.field != "text" and {each.kind for each in files} == {"text"}:
            raise ConfigError(f"task.field has no effect: {files[0]} is plain text, and has no records.")

    def _for_training(self, source: Source) -> Source:
        """A folder often holds the files for validation too."""
        taken = {_identity(each) for own in self._held_out.values() for each in own.files}
        apart = set() if self._reader.is_earlier else set(held_out_by_name(source.files))
        others = [each for each in source.files if _identity(each) not in taken]
        files = [each for each in others if each not in apart] or others or source.files
        unused = [each for each in others if each in apart and each not in files]
        return source._replace(files=files, passed_over=source.passed_over + unused)

    @property
    def first_sample(self) -> Tensor:
        """A held-out one, if there is any: what was trained on may just be repeated."""
        return next(each for each in (*self._split[1].values(), *self._whole.values()) if len(each))[0]

    @property
    def has_conversations(self) -> bool:
        return any(each.store.facts.get("conversations") for each in self._whole.values())

    def files(self, split: str, name: str) -> list[DataFile]:
        return (self._held_out if split == "val" and self._held_out else self._training)[name].files

    def sets(self, split: str) -> Sets:
        require_split(split)
        training, validation = self._split
        if split == "val":
            if self._held_out:
                data_report.describe_held_out(
                    self._reader, self._held_out, validation, bool(self._scored_again)
                )
            return validation
        for name in (name for name, each in training.items() if not len(each)):
            raise ConfigError(
                f"task.path: {self._training[name].files[0]} is too short: its {self._whole[name].total_cost()} "
                f"tokens leave no sample to train on with task.val_fraction={self._val_fraction}."
            )
        is_replaced = bool(self._held_out) and self._val_fraction not in (0, VAL_FRACTION)
        data_report.describe(self._reader, self._training, training, self._pretrained.tokenizer, is_replaced)
        if self._template is None and self._pretrained.tokenizer.chat_template:
            data_report.warn_of_plain_prompts(self._reader, self._training)
        return training

    @cached_property
    def _split(self) -> tuple[Sets, Sets]:
        whole, fraction = self._whole, 0 if self._held_out else self._val_fraction
        given = self._read(self._held_out)
        for name in (name for name, each in given.items() if not len(each)):
            raise ConfigError(f"task.val_path: {self._held_out[name].files[0]} holds no sample.")
        guarded = [each for name, each in given.items() if name not in self._scored_again]
        ends = {name: part(each.numbers, "val", fraction) for name, each in whole.items()}
        if self._reader.is_earlier or not (guarded or fraction):
            training = {name: replace(each, numbers=range(ends[name].start)) for name, each in whole.items()}
        else:
            hashed = {name: Hashed(each) for name, each in whole.items()}
            ends = {name: each.end(ends[name]) for name, each in hashed.items()}
            held_out = joined(
                [
                    *(each.hashes(ends[name]) for name, each in hashed.items()),
                    *(Hashed(each).hashes(each.numbers) for each in guarded),
                ]
            )
            training = {
                name: each.without(held_out, range(ends[name].start)) for name, each in hashed.items()
            }
            for name, each in training.items():
                self._require_few_copies(self._training[name].files[0], each)
        return training, given or {name: replace(each, numbers=ends[name]) for name, each in whole.items()}

    def _require_few_copies(self, file: DataFile, samples: Samples) -> None:
        if len(samples.dropped) > _MOST_LOST * len(samples.numbers) and (self._held_out or not len(samples)):
            raise ConfigError(
                f"task.val_path: {len(samples.dropped):,} of the {len(samples.numbers):,} samples in {file.key} "
                "are also validation samples, so the score would say nothing of new data. Name other data. To "
                "score what is trained on, name the same file for both."
            )

    @cached_property
    def _whole(self) -> Sets:
        if not self._training:
            raise ConfigError(f"task.path: a value is required: the file of {self._reader.noun}.")
        sets, field = self._read(self._training), self._reader.field
        if field != "text" and not any(each.store.facts.get("with_field") for each in sets.values()):
            if not any(each.store.facts.get("next") for each in sets.values()):
                raise ConfigError("task.path holds no record.")
            raise ConfigError(f"task.field: no record has a field '{field}'.")
        return sets

    def _read(self, sources: dict[str, Source]) -> Sets:
        sets = {}
        for name, (files, *_) in sources.items():
            sets[name] = Corpus(files, self._pretrained, self._reader, self.context, self._template).samples()
            if not self._reader.is_earlier and sets[name].store.facts.get("next"):
                self._require_most(files[0].key, sets[name].store.facts)
        return sets

    def _require_most(self, key: str, facts: Facts) -> None:
        total, context = facts["conversations"], facts["chat_context"]
        most, of_all = _MOST_LOST * total, f"of the {total:,} {self._reader.noun} in {key}"
        if self.context is None and facts["harmed"] > most and 2 * facts["cut"] >= facts["harmed"]:
            raise ConfigError(
                f"task.context: {facts['cut']:,} {of_all} are longer than {context:,} tokens, and would be cut. "
                f"Give a higher task.context, or task.context={context} to cut them all the same."
            )
        if facts["without_targets"] > most or (self.context is None and facts["harmed"] > most):
            raise ConfigError(
                f"{key}: {facts['without_targets']:,} {of_all} would be left out. "
                f"{self._reader.why_left_out(context)}. Check the data and task.context, or take them out."
            )
        if facts["lacking"] > most:
            raise ConfigError(
                f"task.chat_template: in {facts['lacking']:,} {of_all}, the chat template drops the tools or a "
                "message, such as the system's. Name one that writes them, or take them out of the data, as "
                "'task.ignore_fields=[tools]' does."
            )
        unread: dict[str, int] = facts["unread"]
        if (
            self._reader.field == "text"
            and unread
            and unread[name := max(unread, key=unread.__getitem__)] > facts["characters"]
        ):
            raise ConfigError(
                f"task.field: the records of {key} have more text in '{name}' than in 'text', which alone would "
                f"be learnt. To learn that instead, give task.field={name}. {way_out(name)}"
            )


def _identity(file: DataFile) -> object:
    return file.path and file.path.resolve(), file.member
