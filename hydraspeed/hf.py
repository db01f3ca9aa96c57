"""The parts that the tasks on Hugging Face causal models share, for objectives of your own."""

from hydraspeed.tasks.hf.model_task import ModelTask
from hydraspeed.tasks.hf.pair_task import PairTask
from hydraspeed.tasks.hf.passes import Batch, LogProbs, collate
from hydraspeed.tasks.hf.reader import read_records

__all__ = ["Batch", "LogProbs", "ModelTask", "PairTask", "collate", "read_records"]
