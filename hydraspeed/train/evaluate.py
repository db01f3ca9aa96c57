"""Scores a model on held-out sets: the training formula over each whole set, each sample once."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial

from torch.utils.data import Subset

from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import Batches, MicroBatch, validation_requests
from hydraspeed.data.order import derive_seed
from hydraspeed.data.randomness import seed_everything, seed_group
from hydraspeed.data.transfer import on_host, to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.state import broadcast_buffers
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tracking.memory import MB, capacity_mb
from hydraspeed.train.coupled import CoupledPasses
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.rollouts import with_whole_weights
from hydraspeed.train.step_norms import Norms, norms_for
from hydraspeed.train.sums import require_sums_for, weighted_total
from hydraspeed.train.totals import Totals, of_all_sets
from hydraspeed.train.workload import Workload


class Evaluation:
    """Every rank makes each call."""

    def __init__(
        self,
        workload: Workload,
        engine: Engine,
        settings: Settings,
        plan: BatchPlan,
        prepare: Preparation,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        self._workload, self._engine, self._settings = workload, engine, settings
        self._plan, self._prepare, self._beat = plan, prepare, beat
        self._sets = workload.scored
        is_plain = plan.group or workload.keeps_plain_norms(plan)
        self._norms = Norms() if is_plain else norms_for(engine, in_groups=False)

    @cached_property
    def _predicts_whole(self) -> bool:
        """At stage 3, if there is room: generating takes as many passes as a rank's longest answer has tokens."""
        engine, world = self._engine, self._workload.world
        if not engine.assignment.fsdp:
            return False
        needed_mb = sum(each.numel() * each.element_size() for each in engine.model.parameters()) / MB
        return not any(world.max([4 * needed_mb > capacity_mb(engine.device, world.local_size)]))

    def on(self, batches: Batches) -> "Evaluation":
        """With these samples in the place of each set's."""
        twin = copy.copy(self)
        twin._sets = dict.fromkeys(self._sets, batches)
        return twin

    def agreed_scores(self, sets: dict[str, Totals]) -> dict[str, float]:
        """Rank 0's, since they decide when all ranks save and stop. The names are those of metrics.jsonl."""
        return self._workload.world.broadcast_object(self.scores(sets))

    def totals(self, limit: int | None) -> dict[str, Totals]:
        """On the first `limit` samples of each set."""
        engine, world = self._engine, self._workload.world
        if not self._workload.scored or limit == 0:
            return {}
        broadcast_buffers(engine)
        seed_everything(derive_seed(self._settings.seed, "validation", world.rank), engine.device)
        with evaluating(engine.model):
            return {
                name: self._add_up(batches, min(batches.length, limit or batches.length)).over_ranks(world)
                for name, batches in self._sets.items()
            }

    def rehearse_the_costliest(self, limit: int | None) -> None:
        """Take the memory that the costliest samples of each set would, together on every rank."""
        workload, plan = self._workload, self._plan
        with evaluating(self._engine.model):
            for batches in workload.scored.values() if limit != 0 else ():
                if numbers := batches.costs.costliest(workload.world, plan.mbs, among=limit):
                    subset = Subset(batches.dataset, numbers * plan.ranks)  # type: ignore[arg-type, var-annotated]
                    self._add_up(workload.batches_of({"": subset}, workload.split), len(subset))

    def is_unlabelled(self, limit: int | None) -> bool:
        """Whether the task counts items, and finds none."""
        world, counted, found = self._workload.world, False, False
        for batches in self._workload.scored.values():
            samples = min(batches.length, limit or batches.length)
            chunk = self._plan.mbs * world.size
            requests = (each for [each] in validation_requests(samples, self._plan, world.rank, chunk))
            for micro_batch in batches.look_at(requests, self._settings.data.workers):
                self._beat()
                counted, found = (
                    counted or bool(micro_batch.counts),
                    found or any(micro_batch.counts.values()),
                )
                if found or not counted:
                    break
        return world.max([counted, found]) == [True, False]

    def scores(self, sets: dict[str, Totals]) -> dict[str, float]:
        """Of all sets together, and of each one that has a name. This makes no collective."""
        split, scores = self._workload.split, dict[str, float]()
        for name, totals in sets.items():
            if totals.losses and not any(map(totals.divisors.share, totals.losses)):
                where = f"the set '{name}' of '{split}'" if name else f"'{split}'"
                raise ConfigError(
                    f"task: counts() is 0 for every loss, in all {totals.samples:,} samples used of {where}, so "
                    "it has no loss to measure. Is every label ignored?"
                )
        if sets:
            whole, metrics_fit = of_all_sets(list(sets.values()))
            if metrics_fit:
                require_sums_for(
                    whole.divisors, whole.losses | whole.metrics, "neither losses() nor metrics() does"
                )
            scores = {f"{split}/{key}": value for key, value in self._means(whole, metrics_fit).items()}
        for name in filter(None, sets):
            own = {f"{split}/{name}/{key}": value for key, value in self._means(sets[name]).items()}
            if taken := own.keys() & scores.keys():
                raise ConfigError(
                    f"task: {min(taken)} would stand for two numbers. Rename a set or a metric."
                )
            scores |= own
        return scores

    def _means(self, totals: Totals, with_metrics: bool = True) -> dict[str, float]:
        task, divisors = self._workload.task, totals.divisors
        if with_metrics and totals.samples and task.has("summarize_metrics"):
            metrics = task.summarize_metrics({name: total.clone() for name, total in totals.metrics.items()})
        else:
            metrics = divisors.means(totals.metrics.numbers())
        if totals.samples and task.scores_predictions:
            computed = task.compute_metrics(copy.deepcopy(totals.predictions))
            if taken := computed.keys() & metrics.keys():
                raise ConfigError(
                    f"task: both metrics() and compute_metrics() give '{min(taken)}'. Rename one."
                )
            metrics |= computed
        losses = divisors.means(totals.losses.numbers())
        return (
            metrics
            | {
                "loss": weighted_total(losses, self._settings.backward.loss_weights)
                if totals.samples
                else math.nan
            }
            | {f"loss/{name}": mean for name, mean in losses.items()}
        )

    def _add_up(self, batches: Batches, samples: int) -> Totals:
        engine, task, world = self._engine, self._workload.task, self._workload.world
        totals, plan, seed = Totals(), self._plan, self._settings.seed
        gathers_rows = task.represents and not plan.group
        # Samples meet as they do in a step. Where they do not meet at all, `eval` may take more at once.
        is_free = plan.group or (plan.mbs > plan.largest_share and not gathers_rows)
        requests = validation_requests(
            samples, plan, world.rank, plan.mbs * plan.ranks if is_free else plan.size
        )
        workers = 0 if batches.is_rolled_out else self._settings.data.workers
        for number, read in enumerate(batches.load(requests, workers, engine.device)):
            with task.run._unlogged():
                step = self._prepare(read, batches)
            if not step:
                continue
            if task.scores_predictions:
                totals.predicted.append([])
            with self._norms.step(step):
                if gathers_rows:
                    own_seed = derive_seed(seed, "coupled validation", number)
                    whole = CoupledPasses(task, engine).losses(step, own_seed, self._beat)
                    totals.losses.add(whole if world.rank == 0 else {})
                for micro_batch in step:
                    self._add_pass(micro_batch, totals, with_losses=not gathers_rows)
        return totals

    def _add_pass(self, micro_batch: MicroBatch, totals: Totals, with_losses: bool) -> None:
        engine, task = self._engine, self._workload.task
        self._beat()
        batch, samples = to_device(micro_batch.batch, engine.device), micro_batch.samples
        seed_group(self._settings.seed, micro_batch.group, engine.device)
        losses, metrics = {}, {}
        if with_losses:
            losses = engine.forward(partial(task.losses_of_pass, engine.model, batch, samples))
        if task.has("metrics"):
            metrics = engine.forward(partial(task.metrics, engine.model, batch, samples))
        if samples:
            totals.samples += samples
            totals.losses.add(losses)
            totals.metrics.add(metrics)
            totals.counts.update(micro_batch.counts)
        if task.scores_predictions:
            with with_whole_weights(engine) if self._predicts_whole else nullcontext():
                values = engine.forward(partial(task.predict, engine.model, batch, samples))
            totals.predicted[-1] += on_host(list(values[:samples]), copy=True)
