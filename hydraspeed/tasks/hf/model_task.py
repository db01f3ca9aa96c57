"""What every task on a Hugging Face causal model does: loading it, LoRA, and the export."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hydraspeed.config.given_task import ARGUMENTS
from hydraspeed.errors import ConfigError
from hydraspeed.files import read_text
from hydraspeed.private.transformers import layers_to_quantize
from hydraspeed.tasks.hf import router, sampling
from hydraspeed.tasks.hf.answers import AnswerFormat, Prompt, as_messages
from hydraspeed.tasks.hf.chat import ChatFormat
from hydraspeed.tasks.hf.conversations import BadRecord, messages_of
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
from hydraspeed.tasks.hf.passes import Batch, LogProbs, Passes, remove_dropout
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.quantize import quantize, wants_nf4
from hydraspeed.tasks.hf.reader import RULES
from hydraspeed.tasks.hf.sampling import Sampling
from hydraspeed.tasks.lm import decay_matrices_only
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.run import Run
from hydraspeed.tasks.tensor_files import LazyTensor, read_deferred
from hydraspeed.tasks.text import require_number


class ModelTask:
    """A subclass adds the data and the losses."""

    export_ignores: tuple[str, ...] = ("chat_template",)
    # An objective that compares log-probabilities would compare the noise.
    keeps_dropout = True
    # Of the usual learning rate; and the metric that picks the best step, with its direction.
    _lr_factor, _monitor = 1.0, ("val/loss", "min")

    def __new__(cls, *args: Any, **keys: Any) -> Self:
        made = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        # For fit(), which tells one experiment from another by them.
        setattr(made, ARGUMENTS, dict(zip(names, args, strict=False)) | keys)
        return made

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
        self._passes, self._has_encoded_messages = Passes(), False
        self.starts_pretrained = not from_scratch
        if router_loss is not None:
            require_number(may_be_zero=True, router_loss=router_loss)
        self._router_loss = 0.0 if router_loss is None and rules < 2 else router_loss

    # For subclasses.

    @cached_property  # So that a subclass may set its own.
    def tokenizer(self) -> Any:
        return self._pretrained.tokenizer

    def encode(self, prompt: Any, answers: Sequence[Any]) -> list[Tensor]:
        """Of texts, or of lists of messages: a group for `collate`, with a sample for each answer."""
        with _explaining():
            contents = [
                each if isinstance(each, str) else messages_of(each, "answer", ()) for each in answers
            ]
            is_plain = all(isinstance(each, str) for each in contents)
            samples = self._format.samples(_prompt_of(prompt, is_plain), contents, self._limit)
        self._has_encoded_messages |= not (is_plain and isinstance(prompt, str))
        if (longest := max(map(len, samples))) > self._limit:
            raise ConfigError(f"task: encode() made {longest:,} tokens, and the model takes {self._limit:,}.")
        return [torch.from_numpy(each).long() for each in samples]

    def encode_prompt(self, prompt: Any) -> list[int]:
        with _explaining():
            return self._format.prompt_tokens(_prompt_of(prompt), self._limit)

    def log_probs(self, model: nn.Module, batch: Batch, temperature: float = 1.0) -> LogProbs:
        return self._passes.log_probs(model, batch, temperature)

    def generate(
        self,
        model: nn.Module,
        prompts: Sequence[list[int]],
        run: Run,
        answers: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
    ) -> list[list[list[int]]]:
        """Inside `rollout`: each prompt's answers, which depend on neither the rank nor the other prompts."""
        if (longest := max(map(len, prompts)) + max_new_tokens) > self._limit:
            raise ConfigError(
                f"task: generate() may reach {longest:,} tokens, and the model takes {self._limit:,}."
            )
        settings = Sampling(answers, max_new_tokens, temperature, self._end_tokens, (run.seed, run.step))
        with self._passes.uncompiled():
            return sampling.sample(model, prompts, settings, self._passes.joins(model))

    def _rehearse_generate(
        self, model: Any, prompts: list[list[int]], answers: int, max_new_tokens: int
    ) -> None:
        if self._passes.joins(model):
            with self._passes.uncompiled():
                kind = self._passes.planned_device or model.device.type
                sampling.rehearse(model, prompts, Sampling(answers, max_new_tokens, 1.0, (), ()), kind)

    @cached_property
    def _format(self) -> AnswerFormat:
        return AnswerFormat(self.tokenizer, self._template, self._pretrained.name)

    @property
    def _limit(self) -> int:
        return self._pretrained.max_positions

    @cached_property
    def _end_tokens(self) -> set[int]:
        listed = self._pretrained.generation_config().eos_token_id
        of_a_turn = ChatFormat(self.tokenizer, self._template, self._pretrained.name).end_token
        ends = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id, of_a_turn]
        return {each for each in ends if each is not None}

    # For the trainer: see pretrained_task.py.

    def task_defaults(self) -> tuple[float, tuple[str, str]]:
        return self._lr_factor, self._monitor

    def plan_for(self, device_type: str) -> None:
        self._passes.planned_device = device_type

    def find_shortcuts(self, model: nn.Module) -> None:
        self._passes.joins(model)

    def set_compiled(self, is_compiled: bool) -> None:
        self._passes.is_compiled = is_compiled

    @property
    def _is_planned(self) -> bool:
        return self._passes.planned_device is not None

    @property
    def _has_conversations(self) -> bool:
        return self._template is not None or self._has_encoded_messages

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
        if not self.keeps_dropout:
            remove_dropout(model)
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
            "adapter": self._lora
            and {"alpha": self._lora.alpha, "quantize": "nf4" if self._is_quantized else "null"},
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


def _prompt_of(prompt: Any, may_be_plain: bool = True) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(prompt if may_be_plain else as_messages(prompt, "user"))
    return Prompt(messages_of(prompt, "prompt", ()))


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except BadRecord as fault:
        raise fault.at("what was given to encode()", "task") from None
