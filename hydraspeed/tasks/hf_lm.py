"""`task=hf_lm`: fine-tunes a Hugging Face causal model on texts or conversations, whole or with LoRA."""

import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.files import read_text
from hydraspeed.tasks.hf import router
from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.data import VAL_FRACTION, Data
from hydraspeed.tasks.hf.export import (
    copy_other_files,
    export_adapter,
    export_model,
    save_generation_config,
    save_tokenizer,
)
from hydraspeed.tasks.hf.hub import HubModel
from hydraspeed.tasks.hf.init_weights import fresh_model
from hydraspeed.tasks.hf.layout import Weights
from hydraspeed.tasks.hf.lora import Adapter, lora_of
from hydraspeed.tasks.hf.lora_targets import untrained_tokens
from hydraspeed.tasks.hf.packing import packed
from hydraspeed.tasks.hf.passes import Batch, Passes, collate
from hydraspeed.tasks.hf.planning import FullSamples, assumed_sets
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.reader import reader_of
from hydraspeed.tasks.lm import decay_matrices_only, draw
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.tensor_files import LazyTensor
from hydraspeed.tasks.text import require_fraction


class FineTuning:
    export_ignores = ("path", "val_path", "field", "chat_template")

    # Some of transformers' models reach into their blocks, where stage 3 has only shards.
    _explicit_up_to_stage = 2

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
        rules: int = 2,
        revision: str | None = None,
    ) -> None:
        """`rules` say how data is read and what is trained. A migration gives a stored run those it began under."""
        require_fraction(val_fraction=val_fraction)
        if context is not None and (type(context) is not int or context < 2):
            raise ConfigError(f"task.context: must be a whole number above 1, not {context!r}.")
        reader = reader_of(field, ignore_fields, rules)
        for name, flag in (("pack", pack), ("from_scratch", from_scratch)):
            if not isinstance(flag, bool):
                raise ConfigError(f"task.{name}: must be true or false, not {flag!r}.")
        self._pretrained, self._pack = Pretrained(model, revision, strict=rules >= 2), pack
        self._template = (
            None
            if chat_template is None
            else read_text(Path(str(chat_template)).expanduser(), "task.chat_template")
        )
        self._lora = lora_of(lora, by_name_alone=rules < 2)
        if from_scratch and self._lora is not None:
            raise ConfigError(
                "task.from_scratch has no trained weights for task.lora to adapt. Leave one of the two out."
            )
        self._from_scratch, self._rules = from_scratch, rules
        self._passes = Passes()
        self.starts_pretrained = not from_scratch
        if router_loss is not None and not (
            type(router_loss) in (int, float) and 0 <= router_loss < math.inf
        ):
            raise ConfigError(f"task.router_loss: must be a number of at least 0, not {router_loss!r}.")
        self._router_loss = 0.0 if router_loss is None and rules < 2 else router_loss
        self._data = Data(self._pretrained, reader, path, val_path, val_fraction, context, self._template)

    def plan_for(self, device_type: str) -> None:
        self._passes.planned_device = device_type

    def set_compiled(self, is_compiled: bool) -> None:
        self._passes.is_compiled = is_compiled

    @property
    def _is_planned(self) -> bool:
        return self._passes.planned_device is not None

    @cached_property
    def _assumed_sets(self) -> dict[str, FullSamples] | None:
        return assumed_sets(self._pretrained, self._data.context, self._pack) if self._is_planned else None

    def hub_model(self) -> HubModel | None:
        return self._pretrained.hub

    def fetch_hub_files(self) -> None:
        if (hub := self._pretrained.hub) and not self._is_planned:
            notices().facts["Revision"] = f"{hub.name} at {hub.commit}"
            with suppress(ConfigError):  # A subclass with data of its own may need none.
                self._pretrained.tokenizer  # noqa: B018
            if not self._from_scratch:
                self._pretrained.download()

    def build_model(self) -> nn.Module:
        return self._built(deferred=False)

    def build_deferred_model(self) -> nn.Module:
        return self._built(deferred=True)

    def _built(self, deferred: bool) -> nn.Module:
        seed = int(torch.randint(2**31, (), device="cpu"))
        if self._from_scratch:
            model = fresh_model(self._pretrained, seed, deferred)
        elif self._is_planned:
            model = self._pretrained.skeleton()
        else:
            model = self._pretrained.deferred_model() if deferred else self._pretrained.load_model()
        model.config.use_cache = False
        if getattr(model.config, "rescale_every", 0):
            # For fp16 inference, RWKV divides its weights in place whenever it is evaluated.
            model.config.rescale_every = 0
        # With tuples, a model's own head cannot read its base's output.
        model.config.return_dict = model.config.get_text_config().return_dict = True
        if self._lora is not None:
            tokens = self._tokens_to_train(model)
            self._lora.add_to(model, self._pretrained, tokens, seed)
            trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
            fact = f"rank {self._lora.rank}, alpha {self._lora.alpha:g}: {trained:,} parameters are trained"
            if tokens:
                shown = " ".join(self._pretrained.tokenizer.convert_ids_to_tokens(tokens[:8]))
                fact += f"\nwith the embeddings of {len(tokens)} tokens that the base has not learnt: {shown}"
            notices().facts["LoRA"] = fact
        self._balance(model)
        trainable: nn.Module = model.train()
        return trainable

    def _tokens_to_train(self, model: nn.Module) -> list[int]:
        """Those that the data uses, going by samples from all over it, and that the base has not learnt."""
        if self._rules < 2 or self._is_planned:
            return []
        used: set[int] = set()
        for samples in self._data.sets("train").values():
            count = min(len(samples), 2000)
            for number in range(count):
                used.update(token_ids(samples[number * len(samples) // count].numpy()).tolist())
        return sorted(untrained_tokens(self._pretrained, model, used))

    def _balance(self, model: Any) -> None:
        if router.has_experts(model):
            weight = router.default_weight(model) if self._router_loss is None else self._router_loss
            self._router_loss, self._passes.balances_experts = weight, weight > 0
            notices().facts["Experts"] = (
                f"balancing loss of weight {weight:g}" if weight else "no balancing loss"
            )
        elif self._router_loss:
            raise ConfigError(f"task.router_loss: {self._pretrained.name} has no routers to balance.")

    def pooled_loss_weights(self) -> dict[str, float]:
        return {"router": self._router_loss} if self._router_loss else {}

    def tally(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._passes.tally(model, batch)

    def provenance(self) -> dict[str, Any]:
        return {
            "base": self._lora and self._pretrained.checksum(),
            "chat_template": self._template,
            "has_conversations": self._data.has_conversations,
        }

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

    def collate(self, samples: list[Tensor | list[Tensor]]) -> Batch:
        return collate([[each for row in samples for each in (row if isinstance(row, list) else [row])]])

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._passes.losses(model, batch)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"lm": sum(batch.target_counts)}

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        if self._lora is not None:
            return [{"params": [each for each in model.parameters() if each.requires_grad]}]
        return decay_matrices_only(model, by_shape=self._rules < 2)

    def sample(self, model: nn.Module) -> str:
        device, tokenizer = next(model.parameters()).device, self._pretrained.tokenizer
        first = self._data.first_sample[:-1]
        # A conversation up to its first answer, or the start of a text.
        prompt = int((first < 0).cumprod(dim=0).sum())
        tokens = token_ids(first[: prompt or 8]).tolist()
        context = min(256, getattr(self._pretrained.config, "max_position_embeddings", None) or 256)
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

    def export(self, weights: dict[str, Tensor], out: Path) -> None:
        lazy = {name: LazyTensor.of(each) for name, each in weights.items()}
        self.export_lazily(lazy, {"chat_template": self._template}, out, merge=False)

    def check_export(self, provenance: dict[str, Any], merge: bool) -> None:
        if merge and self._lora is None:
            raise ConfigError(
                "--merge: this run has no LoRA adapter. Without the flag, it exports a whole model."
            )
        if self._lora is not None and provenance.get("base") != self._pretrained.checksum():
            raise ConfigError(
                f"task.model: {self._pretrained.name} has changed since the adapter was trained on it."
            )

    def export_lazily(self, weights: Weights, provenance: dict[str, Any], out: Path, merge: bool) -> Path:
        template = provenance.get("chat_template")
        adapter = self._lora and Adapter(self._lora, self._pretrained, weights)
        if adapter and not merge:
            target = export_adapter(self._pretrained, adapter, out)
        else:
            target = export_model(
                self._pretrained, adapter.merged() if adapter else weights, out, self._from_scratch
            )
            if not self._from_scratch:
                copy_other_files(self._pretrained, template, out)
        chats = provenance.get("has_conversations", template is not None)
        save_generation_config(self._pretrained, template, chats, out)
        save_tokenizer(self._pretrained, template, out)
        return target
