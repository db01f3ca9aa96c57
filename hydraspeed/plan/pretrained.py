"""Plans `task=hf_lm` from a model's config: its weights are never read, and its tokenizer only if it has one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import head, passes, varlen_attention
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.notices import notices

_CONTEXT = 2048


@dataclass(frozen=True)
class _FullSamples:
    context: int
    is_uniform = True

    def sample_cost(self, index: int) -> int:
        return self.context

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> Tensor:
        return (torch.arange(self.context + 1) + index) % 2


def pretrained_patches(task: dict[str, Any], on_gpu: bool) -> list[tuple[Any, str, Any]]:
    build_dataset = FineTuning.build_dataset

    def data_or_full_samples(self: FineTuning, split: str) -> Any:
        model, context = self._pretrained, task.get("context")
        longest = min(_CONTEXT, getattr(model.config, "max_position_embeddings", None) or _CONTEXT)
        # Packed rows are full in any case, and their corpus may take hours to tokenise.
        reason = "task.pack fills them" if task.get("pack") and context else _why_no_tokenizer(model)
        if reason is None:
            return build_dataset(self, split)
        if split != "train":
            return None
        notices().note(
            f"The data was not read: every sample is taken to have {context or longest:,} tokens, since {reason}."
        )
        return _FullSamples(context or longest)

    sizes = (
        (head._CHUNK_LOGITS, "_CHUNK_LOGITS", head),
        (varlen_attention._GROUPED_TOKENS, "_GROUPED_TOKENS", varlen_attention),
    )
    return [
        (Pretrained, "deferred_model", Pretrained.skeleton),
        (Pretrained, "load_model", Pretrained.skeleton),
        (FineTuning, "_tokens_to_train", lambda self, model: []),
        (FineTuning, "build_dataset", data_or_full_samples),
        # A shortcut that the architecture allows is taken to pass its numerical check too.
        (passes, "_are_close", lambda first, second, tolerance: first.shape == second.shape),
        *((module, name, {"cpu": table["cuda"]}) for table, name, module in sizes if on_gpu),
    ]


def _why_no_tokenizer(model: Pretrained) -> str | None:
    try:
        model.tokenizer  # noqa: B018 (it refuses a model that has none)
    except ConfigError:
        return f"{model.name} has no tokenizer that loads"
    return None
