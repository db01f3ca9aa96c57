"""`task=dpo`: direct preference optimisation (Rafailov et al., 2023), with TRL's losses."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hydraspeed.errors import ConfigError, suggest
from hydraspeed.tasks.hf.pair_task import PairTask
from hydraspeed.tasks.hf.passes import Batch, LogProbs
from hydraspeed.tasks.run import Run
from hydraspeed.tasks.text import require_number

_LOSSES = ("sigmoid", "ipo", "hinge")


class DPO(PairTask):
    _explicit_up_to_stage = 2
    reference_is_fixed = True

    def __init__(self, beta: float = 0.1, loss: str = "sigmoid", **keys: Any) -> None:
        require_number(beta=beta)
        if loss not in _LOSSES:
            raise ConfigError(
                f"task.loss: must be sigmoid, ipo or hinge, not {loss!r}. {suggest(str(loss), _LOSSES)}"
            )
        super().__init__(**keys)
        self._beta, self._loss = beta, loss
        # Validation asks for a batch's metrics right after its losses, and needs no second pass for them.
        self._scored: tuple[Batch, dict[str, Tensor]] | None = None

    def reference_outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.log_probs(model, batch).sums.view(-1, 2)

    def losses(self, model: nn.Module, batch: Batch, reference: Tensor, run: Run) -> dict[str, Tensor]:
        answers = self.log_probs(model, batch)
        ratios = answers.sums.view(-1, 2) - reference
        self._scored = batch, (scores := self._scores(ratios))
        if model.training:
            run.log({f"train/{name}": total / len(ratios) for name, total in scores.items()})
        return {"dpo": self._of_each_pair(ratios, answers).sum()} | answers.losses

    def metrics(self, model: nn.Module, batch: Batch, reference: Tensor) -> dict[str, Tensor]:
        if self._scored and self._scored[0] is batch:
            return self._scored[1]
        return self._scores(self.reference_outputs(model, batch) - reference)

    def _of_each_pair(self, ratios: Tensor, answers: LogProbs) -> Tensor:
        """From the log-ratios of the model's and the reference's probabilities."""
        if self._loss == "ipo":
            ratios = ratios / answers.lengths.view(-1, 2)
            return (ratios[:, 0] - ratios[:, 1] - 1 / (2 * self._beta)).square()
        margins = self._beta * (ratios[:, 0] - ratios[:, 1])
        return torch.relu(1 - margins) if self._loss == "hinge" else -functional.logsigmoid(margins)

    def _scores(self, ratios: Tensor) -> dict[str, Tensor]:
        chosen, rejected = self._beta * ratios.detach().T
        return {
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).sum(),
            "reward_chosen": chosen.sum(),
        }
