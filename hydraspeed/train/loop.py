"""The training loop, on one rank."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.launch.rank import Rank
from hydraspeed.tracking.profile import tracing
from hydraspeed.train.batches import training_requests
from hydraspeed.train.checkpoints import Checkpoints
from hydraspeed.train.evaluate import evaluate, evaluating
from hydraspeed.train.folder import wandb_run_of
from hydraspeed.train.header import describe
from hydraspeed.train.log import RunLog
from hydraspeed.train.meter import Meter
from hydraspeed.train.order import Order, derive_seed
from hydraspeed.train.randomness import seed_everything
from hydraspeed.train.schedule import rate_factor
from hydraspeed.train.step import Stepper
from hydraspeed.train.summary import write_summary
from hydraspeed.train.workload import Workload


def train(settings: Settings, workload: Workload, rank: Rank, group: str | None) -> int:
    """Returns the signal that the run stopped for, or 0 when it is done."""
    folder, team = Path(settings.output_dir), rank.team
    plan = settings.batch.plan(team.size)
    engine = workload.build_engine(settings)
    rank.events.emit("facts", rows=describe(settings, plan, workload, engine))
    with wandb_run_of(folder, settings, rank.events, group) if team.rank == 0 else nullcontext() as wandb:
        log = RunLog(folder, settings.trainer.steps, rank.events, wandb)
        meter = Meter(engine, team)
        _run_steps(settings, plan, workload, engine, rank, log, meter)
        done = engine.global_steps >= settings.trainer.steps
        if done and engine.skipped_steps == engine.global_steps:
            advice = "Look for NaN or inf in the data and the loss."
            if engine._scale.can_shrink:
                advice = f"The fp16 loss scale was still falling, at {engine._scale.value:g}: try more steps."
            raise TrainingError(
                f"All {engine.global_steps} steps were skipped: the gradient was never finite. {advice}"
            )
        signal = 0 if done else rank.agreed_signal()
        if team.rank == 0:
            counts = {"steps": engine.global_steps, "skipped_steps": engine.skipped_steps}
            write_summary(
                settings, plan, "done" if done else "stopped", samples_per_s=meter.samples_per_s, **counts
            )
        if done:
            seed_everything(settings.seed, engine.device)
            with evaluating(engine.module):
                if text := engine._compute(lambda: workload.task.sample(engine.module)):
                    rank.events.emit("sample", text=text)
    team.barrier()
    return signal


def _run_steps(
    settings: Settings,
    plan: BatchPlan,
    workload: Workload,
    engine: Engine,
    rank: Rank,
    log: RunLog,
    meter: Meter,
) -> None:
    assert engine.optimizer is not None
    team, trainer = rank.team, settings.trainer
    peak_rates = [group["lr"] for group in engine.optimizer.param_groups]
    stepper = Stepper(workload.task, engine, team, settings.backward)
    checkpoints = Checkpoints(Path(settings.output_dir), settings.checkpoint.keep, engine, rank)
    # The data's position, the rate and the random state all follow from the step, so little else is saved.
    position = {"dataset_length": workload.training.length}
    _require_same_data(checkpoints.resume(), position)
    if engine.global_steps:
        rank.events.note(f"Resuming after step {engine.global_steps}.")

    def beat() -> None:
        rank.pulse.expect_progress(settings.launch.timeout_s)

    steps = range(engine.global_steps + 1, trainer.steps + 1)
    order = Order(workload.training.length, settings.seed)
    requests = (training_requests(order, plan, team.rank, step) for step in steps)
    batches = workload.training.load(requests, settings.data.workers, engine.device)
    # Only now may W&B start: a worker that is forked while it does would hold its pipes open, and block it.
    log.rewind(engine.global_steps)
    rank.pulse.stops_by_itself = True
    trace = Path(settings.output_dir, "logs") / f"trace-rank-{team.rank}.json" if trainer.profile else None
    with tracing(trace, len(steps)) as traced:
        for step in steps:
            last = step == trainer.steps
            validated = last or _is_due(step, trainer.eval_every)
            logged = validated or step == 1 or _is_due(step, trainer.log_every)
            for group, peak in zip(engine.optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate_factor(settings.schedule, step, trainer.steps)

            beat()
            with meter.step(step, logged):
                with meter.phase("data"):
                    micro_batches = next(batches)
                seed_everything(derive_seed(settings.seed, "step", step, team.rank), engine.device)
                result = stepper.run(micro_batches, logged, bool(rank.stop.signal), lambda _: beat())
            meter.count(result.counts)
            traced()

            if logged:
                metrics = stepper.metrics(result) | _optimizer_metrics(engine) | meter.read()
                if validated:
                    metrics |= evaluate(workload, engine, settings, plan.mbs, beat)
                log.record(step, metrics)
            log.progress(step)

            if last or result.stop_requested or _is_due(step, settings.checkpoint.every):
                checkpoints.save(position, last=last or result.stop_requested)
            if result.stop_requested:
                break
            checkpoints.poll()
    rank.pulse.expect_progress(None)


def _optimizer_metrics(engine: Engine) -> dict[str, Any]:
    return {
        "train/grad_norm": engine.get_global_grad_norm(),
        "train/lr": engine.get_lr()[0],
        "train/skipped_steps": engine.skipped_steps,
        **({"train/loss_scale": engine._scale.value} if engine.fp16_enabled() else {}),
    }


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def _require_same_data(saved: dict[str, Any], position: dict[str, int]) -> None:
    if saved and saved["dataset_length"] != position["dataset_length"]:
        raise ConfigError(
            f"task: the training set had {saved['dataset_length']} samples when this run began, and now has "
            f"{position['dataset_length']}. Restore the data, or choose a new output_dir."
        )
