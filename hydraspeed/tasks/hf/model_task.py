"""What every task on a Hugging Face causal model does: loading it, LoRA, and the export."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.files import read_text
from hydraspeed.private.transformers import layers_to_quantize
from hydraspeed.tasks.hf import router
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
from hydraspeed.tasks.hf.passes import Batch, Passes
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.quantize import quantize, wants_nf4
from hydraspeed.tasks.hf.reader import RULES
from hydraspeed.tasks.lm import decay_matrices_only
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.tensor_files import LazyTensor, read_deferred


class ModelTask:
    """A subclass adds the data and the losses."""

    export_ignores: tuple[str, ...] = ("chat_template",)

    def __init__(
        self,
        model: str,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        lora: dict[str, Any] | None = None,
        quantize: str | None = None,
        from_scratch: bool = False,
        router_loss: float | None = None,
        rules: int = RULES,
    ) -> None:
        """`rules` say how data is read and what is trained. A migration gives a stored run those it began under."""
        if not isinstance(from_scratch, bool):
            raise ConfigError(f"task.from_scratch: must be true or false, not {from_scratch!r}.")
        self._pretrained = Pretrained(model, revision, strict=rules >= 2)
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
        self._is_quantized = wants_nf4(quantize, self._lora is not None)
        self._from_scratch, self._rules = from_scratch, rules
        self._passes = Passes()
        self.starts_pretrained = not from_scratch
        if router_loss is not None and not (
            type(router_loss) in (int, float) and 0 <= router_loss < math.inf
        ):
            raise ConfigError(f"task.router_loss: must be a number of at least 0, not {router_loss!r}.")
        self._router_loss = 0.0 if router_loss is None and rules < 2 else router_loss

    def plan_for(self, device_type: str) -> None:
        self._passes.planned_device = device_type

    def set_compiled(self, is_compiled: bool) -> None:
        self._passes.is_compiled = is_compiled

    @property
    def _is_planned(self) -> bool:
        return self._passes.planned_device is not None

    @property
    def _has_conversations(self) -> bool:
        return self._template is not None

    def _used_tokens(self) -> set[int]:
        """Of which LoRA trains the rows that the base has not learnt."""
        return set()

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
        elif self._is_quantized:
            model = self._pretrained.deferred_model(or_whole=False)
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
            to_quantize = list(layers_to_quantize(model).values()) if self._is_quantized else []
            self._lora.add_to(model, self._pretrained, tokens, seed)
            trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
            fact = f"rank {self._lora.rank}, alpha {self._lora.alpha:g}: {trained:,} parameters are trained"
            if tokens:
                shown = " ".join(self._pretrained.tokenizer.convert_ids_to_tokens(tokens[:8]))
                fact += f"\nwith the embeddings of {len(tokens)} tokens that the base has not learnt: {shown}"
            notices().facts["LoRA"] = fact
            if self._is_quantized:
                quantize(model, to_quantize)
                if not deferred:
                    read_deferred(model)
        self._balance(model)
        trainable: nn.Module = model.train()
        return trainable

    def _tokens_to_train(self, model: nn.Module) -> list[int]:
        if self._rules < 2 or self._is_planned:
            return []
        return sorted(untrained_tokens(self._pretrained, model, self._used_tokens()))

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
            "has_conversations": self._has_conversations,
        }

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        if self._lora is not None:
            return [{"params": [each for each in model.parameters() if each.requires_grad]}]
        return decay_matrices_only(model, by_shape=self._rules < 2)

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
            weights = adapter.merged(self._is_quantized) if adapter else weights
            target = export_model(self._pretrained, weights, out, self._from_scratch)
            if not self._from_scratch:
                copy_other_files(self._pretrained, template, out)
        chats = provenance.get("has_conversations", template is not None)
        save_generation_config(self._pretrained, template, chats, out)
        save_tokenizer(self._pretrained, template, out)
        return target
