"""The training loop, on one rank."""

import math
from dataclasses import asdict, replace
from pathlib import Path

from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import MicroBatch, Prefetcher, training_requests
from hydraspeed.data.randomness import seed_step
from hydraspeed.errors import ConfigError
from hydraspeed.launch.rank import Rank
from hydraspeed.search.halving import Rung
from hydraspeed.tasks.run import Run, is_table
from hydraspeed.tracking.profile import tracing
from hydraspeed.tracking.wandb_run import FINISH_TIMEOUT_S
from hydraspeed.train.checkpoints import Checkpoints
from hydraspeed.train.defaults import settled
from hydraspeed.train.evaluate import Evaluation
from hydraspeed.train.header import describe
from hydraspeed.train.log import RunLog, open_log
from hydraspeed.train.meter import Meter
from hydraspeed.train.monitor import Monitor, key_that_needs_validation
from hydraspeed.train.preflight import NeedsItsGroups, Preflight
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.progress import Progress
from hydraspeed.train.run_length import RunLength
from hydraspeed.train.run_sync import Logged, restore_state, stored_state, synchronize
from hydraspeed.train.schedule import lr_factor
from hydraspeed.train.state import TrainerState
from hydraspeed.train.step import Stepper, StepResult
from hydraspeed.train.summary import write_summary
from hydraspeed.train.task_hooks import after_step, show_a_sample
from hydraspeed.train.updates import ZeroGradients, require_updates
from hydraspeed.train.validation import Validation
from hydraspeed.train.warm_start import warm_start
from hydraspeed.train.workload import Workload

_FIRST_STEP_TIMEOUTS = 9


class Training:
    def __init__(self, settings: Settings, workload: Workload, rank: Rank, rung: Rung | None = None) -> None:
        self._workload, self._rank, self._rung = workload, rank, rung
        self._folder = Path(settings.output_dir)
        self._plan = plan = settings.batch.plan(rank.world.size)
        self._progress = Progress(settings, plan.size, workload)
        self._progress.state(0)  # It reads samples, which has to come before any worker is started.
        rank.heartbeat.begin("building the model and broadcasting its weights")
        self._settings = settings = settled(settings, workload, self._run_length.steps, rank)
        self._engine = engine = workload.build_engine(settings)
        assert engine.optimizer is not None
        self._optimizer = engine.optimizer
        self._peak_lrs = [group["lr"] for group in engine.optimizer.param_groups]
        self._meter = Meter(engine, rank.world, rank.events)
        passes_apart = workload.keeps_plain_norms(plan)
        self._stepper = Stepper(workload.task, engine, rank.world, settings, passes_apart=passes_apart)
        self._checkpoints = Checkpoints(settings, engine, rank, workload)
        self._prepare = Preparation(workload, engine)
        self._evaluation = Evaluation(
            workload, engine, settings, plan.capped(), self._prepare, rank.heartbeat.beat
        )
        self._preflight = Preflight(settings, plan, workload, engine, rank)
        self._validation = Validation(settings, self._evaluation, workload, engine, rank)
        self._rung_steps: dict[int, int] = {}
        self._run = Run(seed=settings.seed)
        self._stopped_by_task = False
        self._began_after, self._zero_gradients = 0, ZeroGradients(rank.events.warn)
        rank.events.emit("facts", rows=describe(settings, plan, workload, engine))

    def run(self, group: str | None, given_keys: set[str]) -> int:
        """Returns the signal that the run stopped for, or 0 when it is done."""
        engine, rank = self._engine, self._rank
        self._begin()
        if not self._is_done:
            try:
                self._preflight.run(self._evaluation, key_that_needs_validation(self._settings, given_keys))
            except NeedsItsGroups:
                engine.close()
                raise
            is_a_chat = self._workload.provenance.get("has_conversations")
            if is_a_chat and self._workload.task.starts_pretrained and not engine.steps:
                show_a_sample(self._workload.task, engine, rank, "Sample, before training")
        with open_log(self._settings, self._run_length.steps, self._until, rank, group) as log:
            self._run_steps(log)
            if self._is_done:
                require_updates(engine)
            signal = 0 if self._is_done or self._ended_by else rank.agreed_signal()
            if rank.world.rank == 0:
                self._write_summary()
                # Before W&B is finished, which can take longer than the job has left.
                rank.heartbeat.signs.saved_for = signal
            if self._is_done:
                show_a_sample(self._workload.task, engine, rank, "Sample")
            rank.heartbeat.excuse(FINISH_TIMEOUT_S)
        rank.heartbeat.begin(f"ending after step {engine.steps}")
        rank.world.barrier()
        return signal

    @property
    def _run_length(self) -> RunLength:
        return self._progress.run_length

    @property
    def _monitor(self) -> Monitor:
        return self._validation.monitor

    @property
    def _ended_by(self) -> str | None:
        """What has ended the run before its last step."""
        if self._stopped_by_task:
            return "task"
        patience = self._settings.trainer.patience or math.inf
        if self._monitor.validations_since_best >= patience:
            return "patience"
        return "search" if self._until == self._engine.steps < self._run_length.steps else None

    @property
    def _until(self) -> int:
        """The step at which a search's trial pauses, and else the last."""
        due = (
            step for step, number in self._rung_steps.items() if self._rung and number >= self._rung.number
        )
        return min(due, default=self._run_length.steps)

    @property
    def _is_done(self) -> bool:
        return self._ended_by not in (None, "search") or self._engine.steps >= self._run_length.steps

    def _begin(self) -> None:
        settings, prepare = self._settings, self._prepare
        if (state := self._checkpoints.load_newest(lambda: prepare.begin_again(settings))) is not None:
            self._resume(state)
        else:
            if settings.init.path and (
                state := warm_start(settings.init, self._workload, self._engine, self._rank)
            ):
                self._take_over(state)
            self._began_after = self._engine.steps
            prepare.begin()
            prepare.store(settings)
        self._checkpoints.tidy()
        self._rung_steps = self._validation.rung_steps(self._rung, self._began_after, self._run_length.steps)
        if mixture := self._progress.mixture():
            self._rank.events.emit("facts", rows=[["Mixture", mixture]])
        if not self._is_done and self._settings.schedule.warmup_steps > self._run_length.steps:
            self._rank.events.warn("This run ends before schedule.warmup_steps, and never reaches optim.lr.")
        self._run.steps, self._workload.task.run = self._run_length.steps, self._run
        self._run.step = self._engine.steps + 1
        self._run.epoch = int(self._progress.epochs_after(self._engine.steps) or 0)

    def _state(self) -> TrainerState:
        return replace(
            self._progress.state(self._engine.steps),
            provenance=self._workload.provenance,
            reference=self._prepare.state(),
            run_state=self._rank.world.broadcast_object(stored_state(self._run)),
            steps_and_epoch=(self._run.steps, self._run.epoch),
            monitor=asdict(self._monitor),
            began_after=self._began_after,
            stopped_by_task=self._stopped_by_task,
        )

    def _resume(self, state: TrainerState) -> None:
        self._workload.require_same_base(state)
        self._progress.resume(state, self._engine.steps)
        self._prepare.resume(state)
        restore_state(self._run, state.run_state, self._rank.world)
        self._began_after, self._stopped_by_task = state.began_after, state.stopped_by_task
        self._rank.events.note(f"Resuming after step {self._engine.steps}.")
        if state.monitor and (best := self._validation.resume(Monitor(**state.monitor))):
            self._checkpoints.keep_as_best(best)

    def _take_over(self, state: TrainerState) -> None:
        """From another run."""
        for name in self._progress.take_over(state, self._engine.steps):
            which = f" '{name}'" if name else ""
            self._rank.events.note(
                f"The training data{which} is not that run's, so it is read from its start."
            )
        restore_state(self._run, state.run_state, self._rank.world)
        if self._is_done:
            trainer = self._settings.trainer
            key = f"trainer.{'tokens' if trainer.tokens else 'epochs' if trainer.epochs else 'steps'}"
            raise ConfigError(
                f"init.load=all continues after step {self._engine.steps}, and {key} ends the run at step "
                f"{self._run_length.steps}. It counts from the earlier run's start, so raise it."
            )

    def _run_steps(self, log: RunLog) -> None:
        settings, engine, rank = self._settings, self._engine, self._rank
        trainer, checkpoints = settings.trainer, self._checkpoints
        # The data's position, the rate and the random state all follow from the step.
        steps = range(engine.steps + 1, 1 if self._is_done else self._run_length.steps + 1)
        order = self._progress.order()
        cost = self._workload.training.balancing_cost(settings.batch.balance)
        fill = self._progress.streams.filled
        requests = (
            fill(step, training_requests(order, self._plan, rank.world.rank, step, cost=cost))
            for step in steps
        )
        batches = Prefetcher(self._workload.training.load(requests, settings.data.workers, engine.device))
        # Only now may W&B start: a worker that is forked while it does would hold its pipes open, and block it.
        is_new = engine.steps == self._began_after
        log.rewind(engine.steps - is_new)
        if is_new and trainer.eval_first:
            self._validate_first(log)

        rank.heartbeat.signs.stops_by_itself = True
        trace = self._folder / "logs" / f"trace-rank-{rank.world.rank}.json" if trainer.profile else None
        with tracing(trace, len(steps)) as traced:
            for step in steps:
                validated = step == steps[-1] or _is_due(step, trainer.eval_every)
                is_marked = validated or step == self._began_after + 1 or step in self._rung_steps
                logged = is_marked or _is_due(step, trainer.log_every)
                checkpoints.time_limit.before_step()
                rank.heartbeat.signs.step = step
                # A first step may build kernels in ways that torch does not announce.
                lenient_for_s = _FIRST_STEP_TIMEOUTS * settings.launch.timeout_s if step == steps[0] else 0
                rank.heartbeat.begin(f"in step {step}", lenient_for_s)
                result = self._step(step, batches, logged, log.wants_progress())
                self._after_step(result)
                traced()
                if self._preflight.owes_a_validation:
                    self._preflight.try_validation(self._evaluation)

                self._report(result, logged, validated, log)

                is_best = settings.checkpoint.best and self._monitor.best_step == step
                if self._is_done or self._ended_by or result.stop_requested:
                    log.flush()
                    checkpoints.save_last(self._state(), is_best)
                    break
                if is_best or _is_due(step, settings.checkpoint.every):
                    checkpoints.save(self._state(), is_best)
                checkpoints.poll()
        rank.heartbeat.begin(f"finishing after step {engine.steps}")

    def _step(self, step: int, batches: Prefetcher, logged: bool, wants_loss: bool) -> StepResult:
        settings, rank, meter = self._settings, self._rank, self._meter
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak * lr_factor(settings.schedule, step, self._run.steps)
        with meter.step(step, logged):
            with meter.phase("data"):
                micro_batches = batches.take()
                self._run.step, self._run.epoch = step, self._progress.enter(step)
            with meter.phase("forward"):
                micro_batches = self._prepare.with_reference(
                    self._rolled_out(micro_batches), self._workload.training
                )
            seed_step(settings.seed, step, rank.world.rank, self._engine.device)
            result = self._stepper.run(
                micro_batches,
                logged,
                bool(rank.stop.signal),
                rank.heartbeat.beat,
                batches.fetch,
                wants_loss=wants_loss,
            )
        self._progress.count(result.cost)
        meter.count(result.counts, sum(each.samples for each in micro_batches), result.cost)
        return result

    def _rolled_out(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        if not self._workload.task.has("rollout"):
            return micro_batches
        # It may take its time.
        with self._rank.heartbeat.aside(f"in rollout() of step {self._run.step}"):
            micro_batches = self._prepare.rolled_out(micro_batches)
            if self._preflight.awaits_a_rollout and micro_batches:
                self._preflight.run_after_rollout(self._evaluation, micro_batches)
        return micro_batches

    def _after_step(self, result: StepResult) -> None:
        engine, task = self._engine, self._workload.task
        after_step(task, engine, self._rank)
        if task.has("rollout"):
            self._zero_gradients.observe(engine.grad_norm, self._run_length.steps)
        if result.updated and engine.average is not None:
            engine.average.update()

    def _report(self, result: StepResult, logged: bool, validated: bool, log: RunLog) -> None:
        """The lines of metrics.jsonl and of the terminal, if the step that has just ended gets them."""
        step, own, line = self._engine.steps, self._logged_by_task(), {}
        if logged or own.numbers or own.stop:
            line = self._stepper.metrics(result) | self._progress.metrics(step)
        if step == self._began_after + 1:
            names = {key.removeprefix("train/loss/") for key in line if key.startswith("train/loss/")}
            if names and not any(map(result.counts.share, names)):
                self._preflight.require_targets(names)
        if logged:
            line |= self._meter.read()
        if validated or own.stop:
            line |= self._validation.run(counts=True)
            own = own.and_then(self._logged_by_task())
        if rung := self._rung_steps.get(step):
            line |= {} if "val/loss" in line else self._validation.run(counts=False)
            line |= self._validation.at_rung(rung, line["monitor/value"])
        if taken := line.keys() & own.numbers.keys():
            raise ConfigError(
                f"task: run.log() uses the name '{min(taken)}', which is the trainer's. Choose another."
            )
        self._stopped_by_task = own.stop
        # A table in every step would make the folder, and W&B, grow fast.
        media = {name: each for name, each in own.media.items() if logged or not is_table(each)}
        if line or media:
            log.record(step, line | own.numbers, media)
        if line or result.loss_requested:
            log.progress(step, (line or self._stepper.metrics(result)) | own.numbers)

    def _logged_by_task(self) -> Logged:
        return synchronize(self._run, self._rank.world) if self._workload.task.uses_run else Logged()

    def _validate_first(self, log: RunLog) -> None:
        if self._preflight.owes_a_validation:
            raise ConfigError(
                "trainer.eval_first: this task's validation needs what after_step() sets. Give that a first value."
            )
        if line := self._validation.run(counts=False):
            log.record(self._engine.steps, line, {})
            log.progress(self._engine.steps, line)

    def _write_summary(self) -> None:
        write_summary(
            self._settings,
            self._plan,
            "done" if self._is_done else "stopped",
            self._monitor,
            steps=self._engine.steps,
            epochs=self._progress.epochs_after(self._engine.steps),
            planned_tokens=self._settings.trainer.tokens,
            ended_by=self._ended_by,
            validations_since_best=self._monitor.validations_since_best,
            skipped_spikes=self._engine.spikes.count or None,
            skipped_steps=self._engine.skipped_steps,
            samples_per_s=self._meter.samples_per_s,
            counts=self._workload.notices.counts or None,
            warnings=self._rank.events.warnings() or None,
        )


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
