"""Measures one candidate on warm ranks, with the step that training runs."""

import math
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from hydraspeed.autotune.evidence import Result
from hydraspeed.autotune.journal import result_of
from hydraspeed.autotune.timing import LONGEST_S, Timing, step_time
from hydraspeed.comm import shared_errors
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import Request, training_requests
from hydraspeed.data.randomness import seed_step
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.launch.outcome import Outcome, first_cause
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.run_job import outcome_for
from hydraspeed.tasks.run import Run
from hydraspeed.tracking import memory
from hydraspeed.train.defaults import with_default_lr
from hydraspeed.train.evaluate import Evaluation
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.progress import Progress
from hydraspeed.train.split_check import SplitCheck
from hydraspeed.train.split_rules import Kind, refusal, tuning_refusal
from hydraspeed.train.step import Stepper, StepResult
from hydraspeed.train.workload import Workload

T = TypeVar("T")

# A long step with more passes is estimated from this many.
_MOST_PASSES = 8


class _Failed(Exception):
    """All ranks have agreed that the trial is over."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Trial:
    def __init__(
        self,
        settings: Settings,
        plan: BatchPlan,
        workload: Workload,
        rank: Rank,
        limit_mb: float,
        folder: Path,
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._workload = workload
        self._rank = rank
        self._world = rank.world
        self._limit_mb = limit_mb
        self._folder = folder
        self._data = Progress(settings, plan.size, workload)
        self._order = self._data.order()
        self._began = time.monotonic()
        self._failure: Outcome | None = None
        self._giving_up: threading.Timer | None = None
        self._peak_mb = 0.0
        self._timings: list[Timing] = []
        self._prepare: Preparation
        # A loss over all of a step's samples cannot be estimated from some.
        needs_all = (workload.task.represents or workload.task.pools) and not plan.group
        self._passes = plan.gas if needs_all else min(plan.gas, _MOST_PASSES)

    def run(self, rehearse: bool) -> Result:
        memory.reset_peak(self._world.device)
        try:
            with _allocation_guard(self._world.device, self._limit_mb, self._world.local_size):
                self._together(lambda: self._workload.model)
                with self._engine() as engine:
                    return self._rehearse(engine) if rehearse else self._measure(engine)
        except _Failed as failed:
            return failed.result
        except TrainingError as error:  # The engine raises these on all ranks at once.
            return Result("failed", str(error))

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        """It leaves the weights as they were, since a task may hold its model and give it again."""
        workload, settings, before = self._workload, self._settings, {}
        may_hold = settings.given_task or not workload.task.is_explicit_at(settings.zero.stage)
        # Half weights would be left rounded, and with deltas also trained.
        if (
            may_hold
            and settings.on_devices(workload.world.have_bf16()).half_weights
            and settings.zero.stage < 3
        ):
            real = (each for each in workload.model.parameters() if not each.is_meta)
            before = {each: each.detach().to("cpu", copy=True) for each in real}
        engine = workload.build_engine(with_default_lr(settings, workload))
        try:
            assert engine.optimizer is not None
            if not settings.zero.delta_gather:
                # The update costs the same at any rate, but deltas do not.
                for group in engine.optimizer.param_groups:
                    group["lr"] = 0.0
            yield engine
        finally:
            engine.close()
            for parameter, values in before.items():
                # In place where it can be, since two may share their memory.
                parameter.data = parameter.data.copy_(values) if parameter.dtype == values.dtype else values

    def _measure(self, engine: Engine) -> Result:
        stepper, error = self._warm_up(engine)
        limit = self._settings.autotune.max_gradient_error
        if error > limit:
            reason = f"gradient error {error:.2g} is above autotune.max_gradient_error={limit:g}"
            return Result("inaccurate", reason, peak_memory_mb=self._peak_mb, gradient_error=error)
        warm_up = len(self._timings)
        while (seconds := step_time(self._timings, warm_up)) is None:
            self._step(stepper)
        return Result("ok", None, self._plan.size / seconds, self._peak_mb, error)

    def _rehearse(self, engine: Engine) -> Result:
        """What a long run does now and then, and a trial otherwise would not."""
        stepper, _ = self._warm_up(engine)
        checkpointer = Checkpointer(engine)  # Holds its copy to the end, as a run's does.
        checkpointer.rehearse_save(self._workload.omits_frozen_weights or self._workload.rebuildable)
        engine.exchange.start_audit()
        stepper.metrics(self._step(stepper, logged=True))
        engine.exchange.finish_audit()
        one_pass, wanted = self._plan.mbs * self._plan.ranks, self._settings.trainer.eval_samples
        one_pass = self._plan.size if self._workload.task.represents else one_pass
        samples = one_pass if wanted is None else min(one_pass, wanted)
        with engine.averaged():
            # Workers would inherit whatever the trial's own reading has opened.
            in_rank = self._settings.with_keys("data", workers=0)
            evaluation = Evaluation(self._workload, engine, in_rank, self._plan, self._prepare)
            evaluation.totals(samples)
            evaluation.rehearse_the_costliest(wanted)
        self._agree()
        return Result("ok", peak_memory_mb=self._peak_mb)

    def _warm_up(self, engine: Engine) -> tuple[Stepper, float]:
        """Steps until the optimizer has state, and once more. Returns the wire's error on a real gradient."""
        assert engine.optimizer is not None
        # What a task does to it in a trial is dropped.
        self._workload.task.run = Run(steps=self._data.run_length.steps, seed=self._settings.seed)
        self._prepare = Preparation(self._workload, engine, is_rehearsal=True)
        stepper = Stepper(self._workload.task, engine, self._world, self._settings, self._note_failure)
        self._check_the_split(engine)
        exchange, error = engine.exchange, 0.0
        while engine.steps == engine.skipped_steps:
            exchange.start_audit()
            result = self._step(stepper)
            error = exchange.finish_audit()
            if error == math.inf:
                break
        stepper.metrics(result)
        self._costliest_step(stepper)
        self._step(stepper)
        # Fewer passes flatter a size whose exchange grows with its samples, as a sparse one does.
        if self._timings[-1].estimate < LONGEST_S:
            self._passes = self._plan.gas
        return stepper, error

    def _check_the_split(self, engine: Engine) -> None:
        """Until a trial has passes of several samples, without which little shows."""
        workload, plan = self._workload, self._plan
        if workload.is_cleared_for_tuning:
            return
        workload.training.was_read = True  # As it is about to be.
        rolled_out = None
        if workload.task.has("rollout"):
            read = workload.training[training_requests(self._order, plan, self._world.rank, 1)]
            if not (made := self._prepare.rolled_out(read)):
                raise ConfigError(
                    "task: rollout() leaves the first step no sample, so there is no pass to measure."
                )
            rolled_out = workload.batches_after_rollout(made, plan.size)
        for finding in SplitCheck(
            workload, engine, plan, self._rank.heartbeat.beat, rolled_out
        ).of_training():
            if finding.kind is not Kind.NOT_A_SUM and not plan.group:
                raise tuning_refusal(finding.reason)
            if error := refusal(finding, plan):
                raise error
        workload.is_cleared_for_tuning = plan.largest_pass > 1

    def _costliest_step(self, stepper: Stepper) -> None:
        """So that a long sample late in the run cannot end it. Only its memory counts."""
        plan, training = self._plan, self._workload.training
        if not (samples := self._workload.costliest_samples(self._world, plan.mbs, plan.size)):
            return
        # A second pass runs beside the first one's gradient.
        requests = [Request(samples, dummy=False)] * min(2, plan.gas)
        stepper.run(self._prepare(self._together(lambda: training[requests]) or [], training))
        self._agree()

    def _step(self, stepper: Stepper, logged: bool = False) -> StepResult:
        """Adds the slowest rank's timing to the list."""
        number = len(self._timings) + 1
        plan, device, passes = self._plan, self._world.device, self._passes
        chosen = [index * plan.gas // passes for index in range(passes)]
        cost = self._workload.training.balancing_cost(self._settings.batch.balance)
        requests = training_requests(self._order, plan, self._world.rank, number, chosen, cost)
        began = time.perf_counter()
        micro_batches = self._together(lambda: self._workload.training[requests], agree=False) or []
        # Workers load the next step while this one runs.
        loading = 0.0 if self._settings.data.workers else time.perf_counter() - began
        marks = {}

        def mark(remaining: int) -> None:
            if remaining in (0, passes - 1):
                marks[remaining] = _now(device)

        start = time.perf_counter()
        micro_batches = self._prepare(micro_batches, self._workload.training)
        preparing = _now(device) - start
        seed_step(self._settings.seed, number, self._world.rank, device)
        result = stepper.run(micro_batches, logged, before_pass=mark)
        seconds = _now(device) - start + loading
        if plan.gas > passes and len(marks) == 2:
            seconds += (plan.gas - passes) * (
                (marks[0] - marks[passes - 1]) / (passes - 1) + (loading + preparing) / passes
            )
        self._timings.append(Timing(*self._agree(seconds, time.perf_counter() - began)))
        return result

    def _together(self, work: Callable[[], T], agree: bool = True) -> T | None:
        """Work with none of our collectives, whose failure on one rank therefore need not cost the group."""
        try:
            return work()
        except Exception as error:
            self._note_failure(error)
            return None
        finally:
            if agree:
                self._agree()

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, ConfigError):
            raise error
        traceback.print_exception(error)
        if self._failure is None:
            self._failure = outcome_for(error, self._world.rank)
            # If the others never come to agree, they wait in a collective of the task's own that this rank has
            # skipped. The supervisor then ends them all, with this as the cause.
            patience = shared_errors.PATIENCE_S + time.monotonic() - self._began
            self._giving_up = threading.Timer(patience, self._rank.heartbeat.end, [self._failure])
            self._giving_up.daemon = True
            self._giving_up.start()

    def _agree(self, *times: float) -> list[float]:
        """The slowest rank's times. Ends the trial on all ranks if any has failed or is over the limit."""
        own = [self._failure is not None, memory.peak_mb(self._world.device), *times]
        failed, self._peak_mb, *slowest = self._world.max(own)
        if self._giving_up is not None:
            self._giving_up.cancel()
        if failed:
            raise _Failed(
                result_of(
                    first_cause(filter(None, self._world.all_gather_object(self._failure))), self._folder
                )
            )
        if self._peak_mb > self._limit_mb:
            reason = (
                f"its peak of {self._peak_mb:,.0f} MB is above the memory limit of {self._limit_mb:,.0f} MB"
            )
            raise _Failed(Result("oom", reason, peak_memory_mb=self._peak_mb))
        return slowest


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def _allocation_guard(device: torch.device, limit_mb: float, local_ranks: int) -> Iterator[None]:
    """Make a CPU trial that is far too large fail in its allocator, before the machine starts to suffer.

    The kernel counts pages that were never touched too, so the guard lies well above the limit.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device.type == "cpu" and sys.platform == "linux":
        room = min(2 * limit_mb + 512, memory.capacity_mb(device, local_ranks) + 256) - memory.status_mb(
            "VmRSS"
        )
        guard = int((memory.status_mb("VmData") + max(room, 256)) * memory.MB)
        if before[0] == resource.RLIM_INFINITY or guard < before[0]:
            resource.setrlimit(resource.RLIMIT_DATA, (guard, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
