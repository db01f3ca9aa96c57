"""A task on a Hugging Face causal model whose samples come from `task.path`."""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.data import VAL_FRACTION, Data
from hydraspeed.tasks.hf.model_task import ModelTask
from hydraspeed.tasks.hf.packing import packed
from hydraspeed.tasks.hf.planning import FullSamples, assumed_sets
from hydraspeed.tasks.hf.reader import RULES, Reader, reader_of
from hydraspeed.tasks.lm import draw
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.text import require_fraction


class DataTask(ModelTask):
    export_ignores: tuple[str, ...] = ("path", "val_path", "field", "chat_template")

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        path: str | dict[str, str] | None = None,
        field: str = "text",
        context: int | None = None,
        val_fraction: float = VAL_FRACTION,
        val_path: str | dict[str, str] | None = None,
        chat_template: str | None = None,
        lora: dict[str, Any] | None = None,
        pack: bool = False,
        from_scratch: bool = False,
        ignore_fields: list[str] | None = None,
        router_loss: float | None = None,
        rules: int = RULES,
        revision: str | None = None,
        quantize: str | None = None,
    ) -> None:
        require_fraction(val_fraction=val_fraction)
        if context is not None and (type(context) is not int or context < 2):
            raise ConfigError(f"task.context: must be a whole number above 1, not {context!r}.")
        reader = self._own_reader(reader_of(field, ignore_fields, rules))
        if pack is True and type(reader) is not Reader:
            raise ConfigError(
                f"task.pack: {reader.noun} cannot be packed. A pass joins them without padding as it is."
            )
        if not isinstance(pack, bool):
            raise ConfigError(f"task.pack: must be true or false, not {pack!r}.")
        super().__init__(
            model,
            revision=revision,
            chat_template=chat_template,
            lora=lora,
            quantize=quantize,
            from_scratch=from_scratch,
            router_loss=router_loss,
            rules=rules,
        )
        self._pack, self._reader = pack, reader
        self._data = Data(self._pretrained, reader, path, val_path, val_fraction, context, self._template)

    def _own_reader(self, usual: Reader) -> Reader:
        return usual

    def _full_sample(self, context: int) -> Any:
        """For a plan that cannot read the data."""
        return torch.arange(context + 1) % 2

    @cached_property
    def _assumed_sets(self) -> dict[str, FullSamples] | None:
        return (
            assumed_sets(self._pretrained, self._data.context, self._pack, self._full_sample)
            if self._is_planned
            else None
        )

    @property
    def _has_conversations(self) -> bool:
        return self._data.has_conversations

    def _used_tokens(self) -> set[int]:
        """Going by samples from all over the data."""
        used: set[int] = set()
        for samples in self._data.sets("train").values():
            count = min(len(samples), 2000)
            for number in range(count):
                sample = self._reader.real_part(samples[number * len(samples) // count])
                used.update(token_ids(sample.numpy()).tolist())
        return used

    def build_dataset(self, split: str) -> Any:
        if self._assumed_sets:
            return self._assumed_sets.get(split)
        sets: dict[str, Any] = self._data.sets(split)
        # Validation has its samples one by one, which the passes join all the same.
        if self._pack and split == "train":
            sets = {name: packed(each) for name, each in sets.items()}
            fill = sum(each.total_cost() for each in sets.values()) / sum(
                len(each) * each.length for each in sets.values()
            )
            notices().facts["Packing"] = (
                f"rows of {max(each.length for each in sets.values()):,} tokens, {fill:.1%} full"
            )
        return sets.get("", sets)

    def sample(self, model: nn.Module) -> str:
        device, tokenizer = next(model.parameters()).device, self._pretrained.tokenizer
        first = self._data.first_sample[:-1]
        # A conversation up to its first answer, or the start of a text.
        prompt = int((first < 0).cumprod(dim=0).sum())
        tokens = token_ids(first[: prompt or 8]).tolist()
        context = min(256, self._pretrained.max_positions)
        # A model may have spare rows, which stand for no text.
        known = len(tokenizer)
        # Not generate(), which stops early: with sharded weights, all ranks must make the same calls.
        for _ in range(32):
            inputs = torch.tensor([tokens[-context:]], device=device)
            with self._passes.uncompiled():
                logits = model(input_ids=inputs, use_cache=False).logits[0, -1, :known]
            # An answer is the likeliest one, so that those before and after training differ by training alone.
            tokens.append(int(logits.argmax()) if prompt else draw(logits))
        if prompt and tokenizer.eos_token_id in tokens[prompt:]:
            del tokens[tokens.index(tokenizer.eos_token_id, prompt) + 1 :]
        return str(tokenizer.decode(tokens[-160:]))
