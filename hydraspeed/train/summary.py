"""A run's summary.json."""

import math
from pathlib import Path
from typing import Any

from hydraspeed import ownership
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings, TrainerSettings
from hydraspeed.errors import ConfigError
from hydraspeed.files import json_file, read_lines
from hydraspeed.stored import FORMAT, METRICS, SUMMARY
from hydraspeed.tracking.terminal import rate
from hydraspeed.train.monitor import DEFAULT, Monitor, logged_best

_EARLY_ENDS = {"task": "the task called run.stop()", "patience": "trainer.patience ran out"}


def write_summary(
    settings: Settings, plan: BatchPlan, status: str, best: Monitor | None = None, **known: Any
) -> None:
    """What the caller does not know comes from metrics.jsonl, which outlives a rank that was killed."""
    folder = Path(settings.output_dir)
    latest: dict[str, Any] = {}
    validated: dict[str, Any] = {}
    for line in read_lines(folder / METRICS):
        latest |= line
        validated = line if "val/loss" in line else validated
    summary = {
        "format": FORMAT,
        "status": status,
        "steps": latest.get("step", 0),
        "skipped_steps": latest.get("train/skipped_steps", 0),
        "world_size": plan.ranks,
        "batch_size": plan.size,
        **({} if settings.batch.mbs == "auto" else {"mbs": plan.mbs, "gas": plan.gas}),
        "comm_dtype": settings.comm.dtype
        if settings.precision == "auto"
        else settings.for_engine().wire_type,
        "zero_stage": settings.zero.stage,
    }
    for key, metric in (("val_loss", "val/loss"), ("samples_per_s", "perf/samples_per_s")):
        if metric in latest:
            summary[key] = latest[metric]
    if validated:
        best, monitor = best or logged_best(folder), settings.trainer.monitor
        summary |= {
            "metrics": {key: value for key, value in validated.items() if key.startswith("val/")},
            "monitor": monitor,
            "monitor_mode": settings.trainer.monitor_mode,
            "best_step": best.best_step,
            "best_value": best.best_value,
        }
    summary |= {key: value for key, value in known.items() if value is not None}
    ownership.write(folder, SUMMARY, json_file(summary))


def is_finished(summary: dict[str, Any], trainer: TrainerSettings) -> bool:
    """Whether a run with this summary has nothing left to do under these settings."""
    if summary.get("status") != "done" or not _has_ended(summary, trainer):
        return False
    then = summary.get("monitor", DEFAULT[0]), summary.get("monitor_mode", DEFAULT[1])
    if then != (trainer.monitor, trainer.monitor_mode):
        raise ConfigError(
            f"trainer.monitor: this run has finished, and its best step was picked by {then[0]} ({then[1]}). Another "
            "monitor forgets that step, and needs further steps to find its own."
        )
    return True


def _has_ended(summary: dict[str, Any], trainer: TrainerSettings) -> bool:
    if summary.get("ended_by") == "task":
        return True
    same_monitor = (summary.get("monitor"), summary.get("monitor_mode")) == (
        trainer.monitor,
        trainer.monitor_mode,
    )
    if same_monitor and summary.get("validations_since_best", 0) >= (trainer.patience or math.inf):
        return True
    if trainer.tokens is not None:
        return bool(summary.get("planned_tokens", 0) >= trainer.tokens)
    if trainer.epochs is not None:
        return bool(summary.get("epochs", 0) >= trainer.epochs)
    return bool(summary["steps"] >= trainer.steps)


def objective(summary: dict[str, Any], trainer: TrainerSettings) -> float | None:
    """The monitored metric's last value, for a sweeper."""
    metrics = summary.get("metrics", {})
    # The run may have settled on its task's own.
    name, mode = summary.get("monitor", trainer.monitor), summary.get("monitor_mode", trainer.monitor_mode)
    if name not in metrics:
        return None
    # null is a value that was not finite, which a sweeper should take for a bad one.
    worst = math.inf if mode == "min" else -math.inf
    return worst if metrics[name] is None else float(metrics[name])


def outline(summary: dict[str, Any]) -> str:
    """Of a run that is done."""
    facts = [f"{summary['steps']} steps"]
    if reason := _EARLY_ENDS.get(summary.get("ended_by", "")):
        facts[0] += f" ({reason})"
    if summary["skipped_steps"]:
        cause = "a spike or not finite" if summary.get("skipped_spikes") else "not finite"
        facts.append(f"{summary['skipped_steps']} skipped for a gradient that was {cause}")
    if summary.get("val_loss") is not None:
        facts.append(f"validation loss {summary['val_loss']:.4f}")
    if summary.get("samples_per_s"):
        facts.append(f"{rate(summary['samples_per_s'])} samples/s")
    text = f"Done: {', '.join(facts)}."
    best_step = summary.get("best_step")
    if best_step is not None and (best_step != summary["steps"] or summary["monitor"] != "val/loss"):
        text += f"\nBest: {summary['monitor']} {summary['best_value']:.4f}, after step {best_step}."
    return text
