"""One optimizer update, from a rank's micro-batches. Training and the tuner's trials both run this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hydraspeed.comm.team import Team
from hydraspeed.config.schema import BackwardSettings
from hydraspeed.engine.engine import Engine
from hydraspeed.tasks.protocol import Task
from hydraspeed.train.batches import MicroBatch, to_device
from hydraspeed.train.tally import Counts, Tally, local_counts, require_known_names, weighted_total


@dataclass(frozen=True)
class StepResult:
    counts: Counts
    # This rank's sums, still on the device: reading them is left to the steps that are logged.
    sums: dict[str, Tensor]
    stop_requested: bool


class Stepper:
    def __init__(
        self,
        task: Task,
        engine: Engine,
        team: Team,
        settings: BackwardSettings,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        """With `on_error`, a rank whose pass fails still ends the step, so that no other is left waiting."""
        self._on_error = on_error
        self._task = task
        self._engine = engine
        self._team = team
        self._settings = settings
        self._counts = Tally(team)
        self._losses = Tally(team)
        self._checked_names = False

    def run(
        self,
        micro_batches: Sequence[MicroBatch],
        wants_stop: bool = False,
        before_pass: Callable[[int], None] = lambda remaining: None,
    ) -> StepResult:
        """`wants_stop` travels with the counts, so that all ranks learn of it at the same step for free."""
        samples = sum(micro_batch.samples for micro_batch in micro_batches)
        by_name, (all_samples, stops) = self._counts.add_up(local_counts(micro_batches), samples, wants_stop)
        result = StepResult(Counts(by_name, all_samples), {}, stops > 0)
        try:
            for number, micro_batch in enumerate(micro_batches, 1):
                before_pass(len(micro_batches) - number)
                self._engine.set_gradient_accumulation_boundary(number == len(micro_batches))
                self._accumulate(micro_batch, result)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)
        self._engine.set_gradient_accumulation_boundary(True)
        self._engine.step()
        return result

    def losses(self, result: StepResult) -> dict[str, float]:
        """The step's losses over all ranks, under their names in metrics.jsonl. Every rank calls this."""
        sums, _ = self._losses.add_up({name: total.item() for name, total in result.sums.items()})
        if not self._checked_names:
            require_known_names(result.counts, self._settings.loss_weights, sums)
            self._checked_names = True
        means = result.counts.means(sums)
        total = weighted_total(means, self._settings.loss_weights)
        return {"train/loss": total} | {f"train/loss/{name}": mean for name, mean in means.items()}

    def _accumulate(self, micro_batch: MicroBatch, result: StepResult) -> None:
        engine = self._engine
        sums = self._task.losses(engine.module, to_device(micro_batch.batch, engine.device))
        terms = []
        for name, total in sorted(sums.items()):
            # The engine averages over ranks, and we want their sum.
            weight = self._settings.loss_weights.get(name, 1.0) * result.counts.share(name) * self._team.size
            if total.requires_grad:
                terms.append(total * (weight if micro_batch.samples else 0.0))
            if micro_batch.samples:
                result.sums[name] = result.sums.get(name, 0) + total.detach().double()
        if len(terms) > 1 and not self._settings.retain_graph:
            terms = [torch.stack(terms).sum()]
        for number, term in enumerate(terms, 1):
            engine.backward(term, retain_graph=number < len(terms))
