"""How far a run goes, and where in the data each of its steps lies. Pure arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction

from hydraspeed.config.schema import TrainerSettings


@dataclass(frozen=True)
class RunLength:
    trainer: TrainerSettings
    batch_size: int
    dataset_length: int
    # The position in the data that step 0 stands for. A run that goes on from another's step may not have 0.
    origin: int = 0
    # For trainer.tokens: the mean cost of a sample, and the tokens that step 0 stands for.
    mean_cost: Fraction = Fraction(1)
    tokens_origin: Fraction = Fraction(0)

    @property
    def steps(self) -> int:
        if self.trainer.tokens is not None:
            return math.ceil(
                (Fraction(self.trainer.tokens) - self.tokens_origin) / (self.mean_cost * self.batch_size)
            )
        if self.trainer.epochs is None:
            return self.trainer.steps
        # As written, since the float 1.1 times 100 is above 110.
        samples = Fraction(str(self.trainer.epochs)) * self.dataset_length
        return math.ceil((samples - self.origin) / self.batch_size)

    def samples_after(self, step: int) -> int:
        return self.origin + step * self.batch_size

    def epochs_after(self, step: int) -> float:
        return self.samples_after(step) / self.dataset_length

    def epoch_of(self, step: int) -> int:
        """That of the step's first sample, from 0."""
        return self.samples_after(step - 1) // self.dataset_length
