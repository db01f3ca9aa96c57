"""One optimizer update, from a rank's micro-batches. Training and the tuner's trials both run this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hydraspeed.comm.world import World
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import MicroBatch
from hydraspeed.data.order import derive_seed
from hydraspeed.data.randomness import seed_group
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.per_loss import PerLossGradients
from hydraspeed.tasks.protocol import Task
from hydraspeed.train import conflict
from hydraspeed.train.coupled import CoupledPasses
from hydraspeed.train.step_norms import Norms, norms_for
from hydraspeed.train.step_pool import StepPool
from hydraspeed.train.sums import Counts, NamedSums, local_counts, require_known_names, weighted_total


@dataclass
class StepResult:
    counts: Counts
    stop_requested: bool
    # The sum of sample_cost over all ranks.
    cost: float = 0
    loss_requested: bool = False
    # False if the step was skipped.
    updated: bool = False
    # This rank's sums, still on the device: reading them is left to the steps that are logged.
    sums: dict[str, Tensor] = field(default_factory=dict)
    gradient_metrics: dict[str, float] = field(default_factory=dict)


class Stepper:
    def __init__(
        self,
        task: Task,
        engine: Engine,
        world: World,
        settings: Settings,
        on_error: Callable[[Exception], None] | None = None,
        passes_apart: bool = False,
    ) -> None:
        """With `on_error`, a rank whose pass fails still ends the step if it can, so no other is left waiting.

        With `passes_apart`, BatchNorm's statistics and a task's tallies are each pass's own.
        """
        self._task = task
        self._engine = engine
        self._phase = engine.exchange.clock.phase
        self._world = world
        self._settings, self._seed = settings.backward, settings.seed
        self._on_error = on_error
        in_groups = settings.batch.group_size is not None
        self._norms = Norms() if passes_apart else norms_for(engine, in_groups)
        self._gathers_rows = task.represents and not in_groups
        self._pooling = None if in_groups or passes_apart else task.pools
        self._weights = task.loss_weights(settings.backward.loss_weights)
        self._counts = NamedSums(world)
        self._losses = NamedSums(world)
        self._checked_names = False

    def run(
        self,
        micro_batches: Sequence[MicroBatch],
        logged: bool = False,
        wants_stop: bool = False,
        before_pass: Callable[[int], None] = lambda remaining: None,
        prefetch: Callable[[], None] = lambda: None,
        before_update: Callable[[], None] = lambda: None,
        wants_loss: bool = False,
    ) -> StepResult:
        """A rank's wishes travel with the counts, so that all ranks learn of them at the same step for free."""
        samples = sum(micro_batch.samples for micro_batch in micro_batches)
        own_cost = sum(each.cost for each in micro_batches)
        with self._phase("exchange"):
            by_name, (all_samples, cost, stops, askers) = self._counts.all_reduce(
                local_counts(micro_batches), samples, own_cost, wants_stop, wants_loss
            )
        result = StepResult(Counts(by_name, all_samples), stops > 0, cost, askers > 0)
        needs_each = self._settings.combine == "pcgrad" or (logged and self._settings.retain_graph)
        per_loss = PerLossGradients(self._engine) if needs_each else None
        try:
            with self._norms.step(micro_batches):
                if self._gathers_rows and micro_batches:
                    self._coupled_passes(micro_batches, result, per_loss, before_pass, compare=logged)
                else:
                    self._passes(micro_batches, result, per_loss, before_pass)
        except Exception as error:
            in_step_with_others = per_loss is not None and self._engine.sender.reduces_every_pass
            if (
                self._on_error is None
                or in_step_with_others
                or self._gathers_rows
                or self._pooling
                or self._norms.has_collectives
                or self._engine.exchange.failure
                or self._engine.assignment.fsdp
            ):
                raise
            self._on_error(error)
        # A GPU is still busy with the passes here, and the update will wait for it.
        with self._phase("data"):
            prefetch()
        if per_loss is None:
            self._engine.reduce()
        else:
            self._combine(per_loss, result)
        before_update()
        result.updated = self._engine.step()
        return result

    def metrics(self, result: StepResult) -> dict[str, Any]:
        """The last step's losses and update, under their names in metrics.jsonl. Every rank calls this."""
        sums, _ = self._losses.all_reduce({name: total.item() for name, total in result.sums.items()})
        if not self._checked_names and result.counts.samples:
            require_known_names(result.counts, self._settings.loss_weights, sums, self._task.has("metrics"))
            self._checked_names = True
        engine, means = self._engine, result.counts.means(sums)
        assert engine.optimizer is not None
        losses = {f"train/loss/{name}": mean for name, mean in means.items()}
        return {
            "train/loss": weighted_total(means, self._weights) if result.counts.samples else math.nan,
            **losses,
            **result.gradient_metrics,
            "train/grad_norm": engine.grad_norm,
            "train/lr": engine.optimizer.param_groups[0]["lr"],
            "train/skipped_steps": engine.skipped_steps,
            **({"train/skipped_spikes": engine.spikes.count} if engine.settings.skip_spikes else {}),
            **({"train/loss_scale": engine.loss_scale.value} if engine.settings.precision == "fp16" else {}),
        }

    def _passes(
        self,
        micro_batches: Sequence[MicroBatch],
        result: StepResult,
        per_loss: PerLossGradients | None,
        before_pass: Callable[[int], None],
    ) -> None:
        pool, last = None, len(micro_batches) - 1
        if self._pooling:
            pool = StepPool(self._engine, micro_batches, result.counts.samples, self._seed)
            for index in range(1, last + 1):
                before_pass(last)
                with self._phase("forward"):
                    pool.run_ahead(self._pooling, index)
        for index, micro_batch in enumerate(micro_batches):
            before_pass(last - index)
            self._norms.begin_pass(micro_batch)
            if pool:
                pool.seed_pass(index)
            self._backward(self._forward(micro_batch, result, pool), index == last, per_loss)

    def _forward(
        self, micro_batch: MicroBatch, result: StepResult, pool: StepPool | None
    ) -> dict[str, Tensor]:
        """Each loss's term of the step's loss."""
        engine = self._engine
        with self._phase("data"):
            batch = to_device(micro_batch.batch, engine.device)
        with self._phase("forward"):
            seed_group(self._seed, micro_batch.group, engine.device)
            sums = engine.forward(
                lambda: self._task.losses_of_pass(engine.model, batch, micro_batch.samples, pool)
            )
        # The engine averages over ranks, and we want their sum.
        factor = self._world.size if micro_batch.samples else 0
        return self._terms(sums, result, factor, reported=micro_batch.samples > 0)

    def _coupled_passes(
        self,
        micro_batches: Sequence[MicroBatch],
        result: StepResult,
        per_loss: PerLossGradients | None,
        before_pass: Callable[[int], None],
        compare: bool,
    ) -> None:
        passes, deferred = CoupledPasses(self._task, self._engine), len(micro_batches) - 1
        seed = derive_seed(self._seed, "coupled", self._engine.steps)
        with self._phase("forward"):
            sums = passes.losses(micro_batches, seed, lambda: before_pass(deferred))
        # Every rank has the whole loss.
        terms = self._terms(sums, result, factor=1, reported=self._world.rank == 0)
        self._backward(terms, not deferred, per_loss, passes.keep_gradients)
        for remaining in reversed(range(deferred)):
            before_pass(remaining)
            with self._phase("forward"):
                terms = passes.replay(compare or self._engine.steps == 0)
            self._backward(terms, not remaining, per_loss)

    def _terms(
        self, sums: dict[str, Tensor], result: StepResult, factor: int, reported: bool
    ) -> dict[str, Tensor]:
        terms = {}
        for name, total in sorted(sums.items()):
            weight = self._weights.get(name, 1.0) * result.counts.share(name) * factor
            if total.requires_grad:
                terms[name] = total.to(torch.promote_types(total.dtype, torch.float32)) * weight
            if reported:
                result.sums[name] = result.sums.get(name, 0) + total.detach().double()
        return terms

    def _backward(
        self,
        terms: dict[str, Tensor],
        last: bool,
        per_loss: PerLossGradients | None,
        after_each: Callable[[str], None] = lambda name: None,
    ) -> None:
        if len(terms) > 1 and not self._settings.retain_graph:
            terms = {"all": torch.stack(list(terms.values())).sum()}
        names = (
            self._known_names(terms) if per_loss and self._engine.sender.reduces_every_pass else list(terms)
        )
        with self._phase("backward"):
            for name in names:
                if name in terms:
                    term = terms.pop(name)
                    self._engine.backward(
                        term, last=last and not terms and not per_loss, retain_graph=bool(terms)
                    )
                    after_each(name)
                if per_loss:
                    per_loss.keep(name)

    def _combine(self, per_loss: PerLossGradients, result: StepResult) -> None:
        names = self._known_names(result.sums)
        with self._phase("optimizer"):
            products = per_loss.reduce(names)
            projected = self._settings.combine == "pcgrad"
            per_loss.combine(names, conflict.pcgrad(products) if projected else [1.0] * len(names))
        result.gradient_metrics.update(conflict.describe(names, products, self._engine.loss_scale.value))

    def _known_names(self, own: dict[str, Tensor]) -> list[str]:
        """The losses that any rank has met, in sorted order."""
        return list(self._losses.all_reduce(dict.fromkeys(own, 0.0))[0])
