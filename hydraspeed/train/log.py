"""What a run reports: metrics.jsonl, W&B and the progress bar."""

import json
import math
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydraspeed import ownership
from hydraspeed.config.schema import Settings
from hydraspeed.disk import when_there_is_room
from hydraspeed.files import Appender, parse_line
from hydraspeed.launch.rank import Rank
from hydraspeed.stored import METRICS, TABLES
from hydraspeed.tasks.run import is_table
from hydraspeed.tracking.events import Events
from hydraspeed.tracking.terminal import rate
from hydraspeed.tracking.wandb_run import WandbRun
from hydraspeed.train.folder import forget_earlier, wandb_run_of


class RunLog:
    """The base class is the silent log of every rank but the first."""

    def rewind(self, step: int) -> None:
        """Forget the steps after the checkpoint, which are about to run again."""

    def record(self, step: int, metrics: dict[str, Any], media: dict[str, Any]) -> None:
        """Store a logged step."""

    def wants_progress(self) -> bool:
        """Before each step: whether it will be time to tell the user after it."""
        return False

    def progress(self, step: int, metrics: dict[str, Any]) -> None:
        """Tell the user of this step, if it is time to."""

    def flush(self) -> None:
        """Before the last save, after which no step's line could be made again."""


@contextmanager
def open_log(settings: Settings, steps: int, until: int, rank: Rank, group: str | None) -> Iterator[RunLog]:
    """`until` is the step at which a search's trial pauses, and else the last."""
    if rank.world.rank:
        yield RunLog()
        return
    folder = Path(settings.output_dir)
    with wandb_run_of(folder, settings, rank.events, group) as wandb:
        yield _FirstRankLog(folder, steps, until, settings.trainer.monitor, rank.events, wandb)


class _FirstRankLog(RunLog):
    def __init__(
        self, folder: Path, steps: int, until: int, monitor: str, events: Events, wandb: WandbRun
    ) -> None:
        self._path = folder / METRICS
        self._lines = Appender(self._path)
        self._tables = Appender(folder / TABLES)
        self._steps, self._until = steps, until
        self._monitor = monitor
        self._events = events
        self._wandb = wandb
        self._speed: float | None = None
        self._step_began, self._is_due = time.monotonic(), True
        self._start: tuple[float, int] | None = None
        self._next_progress = self._next_plain_line = 0.0

    def rewind(self, step: int) -> None:
        self._wandb.do(lambda run: run.define_metric("*", step_metric="step"))
        for path in filter(Path.exists, (self._path, self._path.with_name(TABLES))):
            ownership.require_ours(path.parent, path.name)
            with path.open("r+b") as file:
                kept = 0
                for line in file:
                    if line.endswith(b"\n") and (parse_line(line) or {}).get("step", math.inf) <= step:
                        kept = file.tell()
                if kept < file.tell():
                    file.truncate(kept)

    def record(self, step: int, metrics: dict[str, Any], media: dict[str, Any]) -> None:
        line = {"step": step, **metrics}
        # W&B drops a step lower than its last, so ours is a metric, and the x-axis.
        tables = {
            name: json.loads(json.dumps(each, default=str)) for name, each in media.items() if is_table(each)
        }
        self._wandb.do(
            lambda run: run.log(line | media | {name: _for_wandb(each) for name, each in tables.items()})
        )
        self._tables.append(*({"step": step, "name": name, "rows": rows} for name, rows in tables.items()))
        if "monitor/best_step" in metrics:
            best = {name: metrics[f"monitor/{name}"] for name in ("best_step", "best_value")}
            self._wandb.do(lambda run: run.summary.update(best))
        if not metrics:
            return
        was_full = self._lines.is_behind
        self._lines.append(line)
        if self._lines.is_behind and not was_full:
            self._events.warn(
                f"The disk of {self._path.parent} was full at step {step}. Training continues, and its metrics "
                "wait in memory."
            )

    def flush(self) -> None:
        when_there_is_room(self._lines.flush)
        when_there_is_room(self._tables.flush)

    def wants_progress(self) -> bool:
        self._lines.append()
        before, self._step_began = self._step_began, time.monotonic()
        self._is_due = 2 * self._step_began - before >= self._next_progress
        return self._is_due

    def progress(self, step: int, metrics: dict[str, Any]) -> None:
        now, self._speed = time.monotonic(), metrics.get("perf/samples_per_s", self._speed)
        milestone = step in (1, self._steps) or "val/loss" in metrics
        if not (self._is_due or milestone or now >= self._next_progress):
            return
        if self._start is None:
            forget_earlier(self._path.parent)
        began, first_step = self._start or (now, step)
        if "train/loss" in metrics:  # Or the first step, which is slow, would count for the time left.
            self._start = began, first_step
        # Ever rarer, so that the events of a run of weeks stay small.
        self._next_progress = now + min(10.0, max(0.5, (now - began) / 300))
        plain = now >= self._next_plain_line
        if plain or milestone:
            self._next_plain_line = now + min(300.0, max(5.0, (now - began) / 10))
        labels = {"train/loss": "loss", "val/loss": "val loss"}
        shown = dict.fromkeys([*labels, self._monitor.replace("val/", "train/", 1), self._monitor])
        details = [f"{labels.get(name, name)} {metrics[name]:.4f}" for name in shown if name in metrics]
        if self._speed is not None:
            details.append(f"{rate(self._speed)} samples/s")
        self._events.emit(
            "progress",
            label="step",
            done=step,
            total=self._steps,
            detail="  ".join(details),
            scores=_further_scores(metrics, shown),
            seconds_left=(now - began) / (step - first_step) * (self._until - step)
            if step > first_step
            else None,
            keep=milestone,
            plain=plain,
        )


def _further_scores(metrics: dict[str, Any], shown: Container[str]) -> list[str]:
    """A loss's only part is that loss again."""
    names = [name for name in metrics if name.startswith("val/") and name not in shown]
    parts = {name.rpartition("/loss/")[2] for name in names if "/loss/" in name}
    return [
        f"{name} {metrics[name]:{'d' if type(metrics[name]) is int else '.4f'}}"
        for name in names
        if len(parts) > 1 or "/loss/" not in name
    ]


def _for_wandb(rows: list[dict[str, Any]]) -> Any:
    import wandb

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    return wandb.Table(columns, [[row.get(key) for key in columns] for row in rows], allow_mixed_types=True)
