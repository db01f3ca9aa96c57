"""Finds before the first step what would otherwise show late, or never. Every rank makes each call."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from torch import nn

from hydraspeed.comm.shared_errors import suppress_if_on_all
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import Batches, MicroBatch, Request
from hydraspeed.data.order import Sample
from hydraspeed.data.sources import as_held_out
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError, suggest
from hydraspeed.launch.rank import Rank
from hydraspeed.train.evaluate import Evaluation
from hydraspeed.train.monitor import DEFAULT
from hydraspeed.train.probes import restoring_state
from hydraspeed.train.split_check import SplitCheck
from hydraspeed.train.split_rules import enforce, refusal
from hydraspeed.train.workload import Workload

_SCANNED_SAMPLES = 10_000


class NeedsItsGroups(Exception):
    """A stored run has depended on the size of its passes, which becomes its batch.group_size."""


class Preflight:
    def __init__(
        self, settings: Settings, plan: BatchPlan, workload: Workload, engine: Engine, rank: Rank
    ) -> None:
        self._settings, self._plan, self._workload = settings, plan, workload
        self._engine, self._rank, self._task = engine, rank, workload.task
        self.owes_a_validation = self.awaits_a_rollout = False

    def run(self, evaluation: Evaluation, key_that_needs_validation: str | None) -> None:
        self._rank.heartbeat.begin("trying the task out")
        if key_that_needs_validation and not (
            self._workload.scored and self._settings.trainer.eval_samples != 0
        ):
            raise ConfigError(
                f"{key_that_needs_validation} needs validation, and this run has no samples for it."
            )
        for mistake, changes_the_result in self._task.lint():
            if changes_the_result and self._workload.stored_pass_size is None:
                raise ConfigError(mistake)
            self._rank.events.warn(mistake)
        if not self._task.has("rollout"):
            self._check_the_split()
        if warning := self._in_eval_mode():
            self._rank.events.warn(warning)
        self.awaits_a_rollout = self._task.has("rollout")
        if not self.awaits_a_rollout and self._workload.scored and self._settings.trainer.eval_samples != 0:
            self.owes_a_validation, has_hook = True, self._task.has("after_step")
            # It may read what after_step() has yet to set.
            with self._tolerating(lambda error: has_hook and isinstance(error, KeyError | AttributeError)):
                self.try_validation(evaluation)

    def run_after_rollout(self, evaluation: Evaluation, micro_batches: Sequence[MicroBatch]) -> None:
        """The checks that need samples, on those of the first step, and before its passes."""
        self.awaits_a_rollout, trainer = False, self._settings.trainer
        batches = self._workload.batches_after_rollout(micro_batches, self._plan.size)
        self._check_the_split(batches)
        if trainer.monitor != DEFAULT[0]:
            self.try_validation(evaluation.on(batches))

    def require_targets(self, loss_names: set[str]) -> None:
        """After a step in which every loss had a count of 0."""
        if self._task.has("rollout"):  # Later ones may give it targets.
            return
        sets = {
            name: as_held_out(each, _SCANNED_SAMPLES) for name, each in self._workload.training_sets.items()
        }
        training, world = self._workload.batches_of(sets, "train"), self._rank.world
        numbers = np.unique(np.linspace(0, training.length - 1, _SCANNED_SAMPLES).astype(int))
        self._rank.heartbeat.begin("looking for a sample with a target")
        requests = (Request([Sample(0, int(number))], False) for number in numbers[world.rank :: world.size])
        own = training.look_at(requests, self._settings.data.workers)
        found = any(each.counts.get(name) for each in own for name in loss_names)
        if not any(world.max([found])):
            raise ConfigError(
                f"task: counts() is 0 for every loss, in all {len(numbers):,} training samples that were looked "
                "at, so there is nothing to learn. Is every label ignored?"
            )

    def _check_the_split(self, rolled_out: Batches | None = None) -> None:
        workload, plan = self._workload, self._plan
        check = SplitCheck(workload, self._engine, plan, self._rank.heartbeat.beat, rolled_out)
        findings = list(check.of_training())
        then = None if plan.group or self._task.represents else workload.stored_pass_size
        if then and any(then < plan.size or refusal(each, plan) for each in findings):
            raise NeedsItsGroups(then)
        if workload.scored and self._settings.trainer.eval_samples != 0:
            findings += check.of_validation(with_losses=False)
        enforce(findings, plan, workload, self._rank.events.warn)

    def _restoring_task_state(self) -> AbstractContextManager[None]:
        return restoring_state(self._workload, self._engine)

    def _tolerating(self, is_harmless: Callable[[Exception], bool]) -> AbstractContextManager[None]:
        return suppress_if_on_all(self._rank.world, is_harmless, self._rank.heartbeat.beat)

    def try_validation(self, evaluation: Evaluation) -> None:
        limit, monitor = self._settings.trainer.eval_samples, self._settings.trainer.monitor
        few = min(self._plan.mbs * self._plan.ranks, limit or sys.maxsize)
        names = set[str]()
        # A few samples may lack a class or a label that the metrics need. Then only the whole set can tell.
        with self._restoring_task_state():
            totals = evaluation.totals(few)
            with self._tolerating(lambda _: True):
                names = set(evaluation.scores(totals))
        if not self._rank.world.broadcast_object(monitor in names):
            names = self._names_on_the_whole_set(evaluation)
            if not self._rank.world.broadcast_object(monitor in names):
                hint = (
                    f"Did you mean 'val/{monitor}'?" if f"val/{monitor}" in names else suggest(monitor, names)
                )
                raise ConfigError(f"trainer.monitor: no validation logs '{monitor}'. {hint}")
        self.owes_a_validation = False

    def _names_on_the_whole_set(self, evaluation: Evaluation) -> set[str]:
        with self._restoring_task_state():
            totals = evaluation.totals(self._settings.trainer.eval_samples)
            try:
                return set(evaluation.scores(totals))
            except Exception:
                self._rank.events.note("This was a trial validation, before training.")
                raise

    def _in_eval_mode(self) -> str | None:
        model = self._engine.model
        for name, module in model.named_modules():
            trained = any(each is not None and each.requires_grad for each in module._parameters.values())
            # A norm whose statistics are frozen, in a model that trains, is a known technique.
            if (
                trained
                and not module.training
                and not (model.training and isinstance(module, nn.modules.batchnorm._NormBase))
            ):
                return (
                    f"The layer {name or type(module).__name__} is trained, but is in eval mode, as from_pretrained "
                    "leaves a model: dropout is off there. Modes stay as you set them, so call train() on it in "
                    "build_model(), unless this is meant."
                )
        return None
