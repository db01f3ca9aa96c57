"""The planner's process: `python -m hydraspeed.plan.planner FILE` replaces the question there with its answer."""

import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import psutil
import torch
from torch import nn

from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import MicroBatch, Request
from hydraspeed.data.order import Order
from hydraspeed.engine.model.blocks import find_blocks, fraction_for
from hydraspeed.errors import ConfigError
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.signals import StopRequest
from hydraspeed.plan import rank_zero
from hydraspeed.plan.fakes import Fakes
from hydraspeed.plan.forecast import Answer, Forecast, Question
from hydraspeed.plan.obstacles import explain
from hydraspeed.plan.sizes import interpolate, largest_that_fits
from hydraspeed.plan.steps import FakeSteps
from hydraspeed.tracking.events import Events
from hydraspeed.tracking.memory import MB
from hydraspeed.train.workload import Workload, coupling
from hydraspeed.weight_kinds import values_in

# A login node is shared.
_MOST_PROCESSES = 4
# So that the same question gets the same answer.
_RUNTIME_STEP_MB = 128


class Planner:
    def __init__(self, question: Question, rank: Rank) -> None:
        self._question, settings = question, question.variants[0]
        device = "cuda" if question.cluster.on_gpu else "cpu"
        self._workload = workload = Workload(settings, rank, planned_device=device)
        self._order = Order(workload.training.length, settings.seed)
        self._read = lru_cache(maxsize=2)(self._micro_batch)
        self._is_sparse = False
        batch = self._read(1).batch
        with Fakes(question.cluster.on_gpu).running() as fakes:
            model = self._build(fakes)
            # What a task does only in its first pass is not part of a step. A failure will come again.
            with suppress(Exception), torch.no_grad(), workload.notices.listening():
                if (task := workload.task).has("rollout"):
                    batch = task.collate(task.rollout(model, batch, is_rehearsal=True))
                task.losses(model, batch)
        held_mb = math.ceil(psutil.Process().memory_info().rss / MB / _RUNTIME_STEP_MB) * _RUNTIME_STEP_MB
        self._blocks = len(workload.task.blocks(model) or find_blocks(model))
        weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
        self.answer = Answer(
            forecasts=[],
            runtime_mb=held_mb if question.runtime_mb is None else question.runtime_mb,
            parameters=sum(map(values_in, weights)),
            trainable_parameters=sum(each.numel() for each in weights if each.requires_grad),
            coupling="batch.group_size is set"
            if question.variants[0].batch.group_size
            else coupling(workload.task, model),
            costs_are_known=workload.training.costs.are_known,
            is_sparse=self._is_sparse,
        )

    def forecast(self, settings: Settings) -> Forecast:
        if settings.optim["_target_"].endswith(".SparseAdam"):  # Its state is Adam's.
            settings = settings.model_copy(
                update={"optim": settings.optim | {"_target_": "torch.optim.Adam"}}
            )
        with suppress(Exception):  # A model may need more of its blocks than their output.
            return self._run(settings, None, skips_repeats=True)
        obstacle = None
        for _ in ("the whole step", "the state alone"):
            try:
                return self._run(settings, obstacle)
            except ConfigError as refusal:
                return Forecast(refusal=str(refusal))
            except Exception as error:
                obstacle = explain(error)
        return Forecast(refusal=f"Not even the update can run on fake tensors, {obstacle}.")

    def fits(self, forecast: Forecast) -> bool:
        return (forecast.largest_mbs or 0) >= self._least_mbs

    def with_least_recomputation(self, settings: Settings, full: Forecast, without: Forecast) -> Forecast:
        """From a variant that fits with all its blocks recomputed, and not with none."""
        size, forecasts = self._least_mbs, {0: full, self._blocks: without}

        def peak_if_kept(blocks: int) -> float:
            fraction = fraction_for(self._blocks - blocks, self._blocks)
            forecasts[blocks] = self.forecast(settings.with_keys("backward", recompute_fraction=fraction))
            return peak_of(forecasts[blocks])

        def peak_of(forecast: Forecast) -> float:
            # Each has the sizes on either side of the largest that fits.
            peak = interpolate(forecast.peaks_mb, size) if forecast.peaks_mb else math.inf
            return min(peak, self._room) if self.fits(forecast) else max(peak, self._room + 1)

        # The search counts from 1.
        known = {kept + 1: peak_of(each) for kept, each in forecasts.items()}
        found = largest_that_fits(lambda n: peak_if_kept(n - 1), known, self._blocks, self._room)
        return forecasts[found - 1]

    @property
    def _least_mbs(self) -> int:
        plan = self._question.variants[0].batch.plan(self._question.cluster.ranks)
        return plan.largest_pass if self.answer.coupling else 1

    @property
    def _room(self) -> float:
        return self._question.usable_mb - self.answer.runtime_mb

    def _build(self, fakes: Fakes) -> nn.Module:
        self._workload.forget_model()
        try:
            model = fakes.build(lambda: self._workload.model)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"task: the model cannot be built on fake tensors, {explain(error)}") from None
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                module.sparse, self._is_sparse = False, True
        return model

    def _run(self, settings: Settings, obstacle: str | None, skips_repeats: bool = False) -> Forecast:
        forecast = Forecast(obstacle=obstacle, recompute_fraction=settings.backward.recompute_fraction)
        question, room, peaks = self._question, self._room, forecast.peaks_mb
        plan, read = settings.batch.plan(question.cluster.ranks), None if obstacle else self._read
        samples = plan.largest_pass
        with Fakes(question.cluster.on_gpu).running() as fakes:
            self._build(fakes)
            with closing(FakeSteps(self._workload, settings, fakes, read, skips_repeats)) as steps:
                peaks[samples], forecast.bytes_sent = steps.as_configured()
                forecast.host_mb = steps.host_mb()
                if obstacle:
                    forecast.largest_mbs = 0 if peaks[samples] > room else None
                else:
                    forecast.largest_mbs = largest_that_fits(
                        lambda size: peaks.setdefault(size, steps.peak_mb(size)),
                        peaks,
                        plan.group or plan.largest_share,
                        room,
                    )
        return forecast

    def _micro_batch(self, count: int) -> MicroBatch:
        """The costliest that the run can meet, or else its first samples."""
        workload, settings = self._workload, self._question.variants[0]
        size = settings.batch.plan(workload.world.size).size
        samples = workload.costliest_samples(replace(workload.world, size=1), count, size)
        return workload.training[
            [Request(samples or [self._order[each] for each in range(count)], dummy=False)]
        ][0]


def _answer(question: Question, folder: Path) -> Answer:
    global _planner
    world = rank_zero.join(question.cluster)
    _planner = Planner(question, Rank(world, Heartbeat(folder, 0), StopRequest(), Events(folder)))
    gc.collect()
    gc.freeze()
    # Forks, which inherit the imports and the data sets. This process has run no thread and no GPU.
    processes = min(_MOST_PROCESSES, len(question.variants), os.cpu_count() or 1)
    # torch makes a fork's thread pool anew at its next use, and aborts if autograd's threads race to do so.
    with ProcessPoolExecutor(
        processes, multiprocessing.get_context("fork"), torch.set_num_threads, (1,)
    ) as pool:
        # The highest stages take longest, so they go first.
        forecasts = list(pool.map(_forecast, question.variants[::-1]))[::-1]
        # Each variant without recomputation is then followed by the same with it.
        if question.finds_fraction and not any(map(_planner.fits, forecasts[::2])):
            searches = {
                n: pool.submit(_least_recomputation, question.variants[n], forecasts[n], forecasts[n - 1])
                for n in range(1, len(forecasts), 2)
                if _planner.fits(forecasts[n])
            }
            forecasts = [searches[n].result() if n in searches else each for n, each in enumerate(forecasts)]
    return replace(_planner.answer, forecasts=forecasts)


def _forecast(settings: Settings) -> Forecast:
    return _planner.forecast(settings)


def _least_recomputation(settings: Settings, full: Forecast, without: Forecast) -> Forecast:
    return _planner.with_least_recomputation(settings, full, without)


def main(path: Path) -> None:
    faulthandler.enable()
    torch.set_num_threads(1)
    result: Answer | ConfigError
    try:
        result = _answer(pickle.loads(path.read_bytes()), path.parent)
    except ConfigError as refusal:
        result = refusal
    path.write_bytes(pickle.dumps(result))


_planner: Planner

if __name__ == "__main__":
    main(Path(sys.argv[1]))
