"""A task on preference pairs, which lacks only its loss."""

from typing import Any

import torch
from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.data_task import DataTask
from hydraspeed.tasks.hf.pairs import PairReader, chosen_and_rejected
from hydraspeed.tasks.hf.passes import Batch, collate
from hydraspeed.tasks.hf.reader import Reader


class PairTask(DataTask):
    """In a batch, each pair's chosen answer is followed by its rejected one."""

    keeps_dropout = False
    _lr_factor = 1 / 20

    def _own_reader(self, usual: Reader) -> Reader:
        if usual.field != "text":
            raise ConfigError("task.field has no effect: a pair's fields are prompt, chosen and rejected.")
        return PairReader("chosen", usual.ignored)

    def _full_sample(self, context: int) -> Tensor:
        answer = [0] * (context - context // 2)
        return torch.tensor([~0] * (context // 2) + [*answer, ~0, *answer])

    def collate(self, samples: list[Any]) -> Batch:
        return collate(list(map(chosen_and_rejected, samples)))
