"""Finds before the first step what would otherwise show late, or never. Every rank makes each call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
from torch import nn

from hydraspeed.comm.shared_errors import suppress_if_on_all
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.model.rewind import Rewind
from hydraspeed.errors import ConfigError, TrainingError, suggest
from hydraspeed.launch.rank import Rank
from hydraspeed.train.batches import Request, to_device
from hydraspeed.train.evaluate import Evaluation, evaluating
from hydraspeed.train.order import Sample
from hydraspeed.train.randomness import seed_everything
from hydraspeed.train.workload import Workload, coupling

_COMPARED_SAMPLES, _NOISY_ROUNDS = 4, 6
_SCANNED_SAMPLES = 10_000


class Preflight:
    def __init__(
        self, settings: Settings, plan: BatchPlan, workload: Workload, engine: Engine, rank: Rank
    ) -> None:
        self._settings, self._plan, self._workload = settings, plan, workload
        self._engine, self._rank, self._task = engine, rank, workload.task
        self.owes_a_validation = False

    def run(self, evaluation: Evaluation, key_that_needs_validation: str | None) -> None:
        self._rank.heartbeat.begin("trying the task out")
        if key_that_needs_validation and not (
            self._workload.scored and self._settings.trainer.eval_samples != 0
        ):
            raise ConfigError(
                f"{key_that_needs_validation} needs validation, and this run has no samples for it."
            )
        for warning in (
            *self._task.slips(),
            self._in_eval_mode(),
            self._coupled(),
            self._rounds_edits(),
            self._depends_on_the_split(),
        ):
            if warning:
                self._rank.events.warn(warning)
        if self._workload.scored and self._settings.trainer.eval_samples != 0:
            self.owes_a_validation, has_hook = True, self._task.has("after_step")
            # It may read what after_step() has yet to set.
            with self._tolerating(lambda error: has_hook and isinstance(error, KeyError | AttributeError)):
                self.try_validation(evaluation)

    def require_targets(self, loss_names: set[str]) -> None:
        """After a step in which every loss had a count of 0."""
        training, world = self._workload.training, self._rank.world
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

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        with self._task.leaving_no_trace(), Rewind(self._engine.model), self._workload.notices.listening():
            yield

    def _tolerating(self, is_harmless: Callable[[Exception], bool]) -> AbstractContextManager[None]:
        return suppress_if_on_all(self._rank.world, is_harmless, self._rank.heartbeat.beat)

    def try_validation(self, evaluation: Evaluation) -> None:
        limit, monitor = self._settings.trainer.eval_samples, self._settings.trainer.monitor
        few = min(self._plan.mbs * self._plan.ranks, limit or sys.maxsize)
        names = set[str]()
        # A few samples may lack a class or a label that the metrics need. Then only the whole set can tell.
        with self._without_trace():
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
        with self._without_trace():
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

    def _rounds_edits(self) -> str | None:
        if not (self._settings.half_weights and self._task.has("after_step")):
            return None
        return (
            f"With half_weights, after_step() may see the weights in {self._settings.precision}. A change to them that "
            "is smaller than their rounding, as in a slow decay or a momentum teacher, is then lost."
        )

    def _coupled(self) -> str | None:
        passes = self._plan.gas * self._plan.ranks
        if passes > 1 and (reason := coupling(self._task, self._engine.model)):
            return f"The result depends on how a step is split, here into {passes} micro-batches, because {reason}."
        return None

    def _depends_on_the_split(self) -> str | None:
        """A sum over some samples is the sum of their own sums."""
        if self._task.couples_samples:
            return None
        numbers = [number % self._workload.training.length for number in range(_COMPARED_SAMPLES)]
        # Each epoch has other random numbers, which a collate() that masks tokens draws too.
        epochs = [[Sample(epoch, number) for number in numbers] for epoch in range(_NOISY_ROUNDS)]
        breakpoint_hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
        try:
            with self._without_trace(), evaluating(self._engine.model):
                seed_everything(self._settings.seed, self._engine.device)
                if not (together := self._losses(epochs[:2])):
                    return None
                is_noisy = together[0] != together[1]
                # The ranks must make the same passes.
                rounds = _NOISY_ROUNDS if any(self._rank.world.max([is_noisy])) else 1
                together += self._losses(epochs[2:rounds])
                apart = self._losses([[sample] for samples in epochs[:rounds] for sample in samples])
                if not apart:
                    return None
        finally:
            sys.breakpointhook = breakpoint_hook
        for name in together[0]:
            whole = sum(each.get(name, 0.0) for each in together) / len(together)
            parts = [each.get(name, 0.0) / rounds for each in apart]
            scale = max(abs(whole), sum(map(abs, parts)))
            if abs(whole - sum(parts)) > (0.55 if is_noisy else 0.1) * scale > 1e-6:
                return (
                    f"The loss '{name}' depends on how a step is split: {len(numbers)} samples give {whole:.4g} "
                    f"together, and {sum(parts):.4g} one by one. losses() must return a sum over the batch, not a "
                    'mean (reduction="sum"). If samples are meant to interact, see couples_samples and represent().'
                )
        return None

    def _losses(self, lists: list[list[Sample]]) -> list[dict[str, float]]:
        """Empty if they cannot be had. The task may need a graph, or more samples: a real fault shows in step 1."""
        engine, requests = self._engine, [Request(samples, dummy=False) for samples in lists]
        if requests:
            with self._tolerating(lambda error: not isinstance(error, ConfigError | TrainingError)):
                batches = self._workload.training.look_at(requests, self._settings.data.workers)
                return [self._losses_of(to_device(each.batch, engine.device)) for each in batches]
        return []

    def _losses_of(self, batch: object) -> dict[str, float]:
        sums = self._engine.forward(partial(self._task.losses, self._engine.model, batch))
        # The mean over no items is NaN.
        return {name: total.double().nan_to_num(0, 0, 0).item() for name, total in sums.items()}
