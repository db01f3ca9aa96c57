"""`task=hf_lm`: fine-tunes a Hugging Face causal model on texts or conversations, whole or with LoRA."""

from torch import Tensor, nn

from hydraspeed.tasks.hf.data_task import DataTask
from hydraspeed.tasks.hf.passes import Batch, collate


class FineTuning(DataTask):
    # Some of transformers' models reach into their blocks, where stage 3 has only shards.
    _explicit_up_to_stage = 2

    def collate(self, samples: list[Tensor | list[Tensor]]) -> Batch:
        return collate([[each for row in samples for each in (row if isinstance(row, list) else [row])]])

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._passes.losses(model, batch)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"lm": sum(batch.target_counts)}
