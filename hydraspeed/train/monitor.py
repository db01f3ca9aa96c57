"""The best validation so far. Imports no torch, as a login node uses it too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydraspeed.config.schema import Settings
from hydraspeed.migrations import read_metrics
from hydraspeed.stored import RUNG

DEFAULT = ("val/loss", "min")


@dataclass
class Monitor:
    name: str
    mode: str
    best_step: int | None = None
    best_value: float | None = None
    validations_since_best: int = 0

    def observe(self, step: int, value: float | None) -> None:
        """A tie is no new best, and neither is a value that is not finite."""
        sign = 1 if self.mode == "min" else -1
        to_beat = math.inf if self.best_value is None else sign * self.best_value
        if value is not None and math.isfinite(value) and sign * value < to_beat:
            self.best_step, self.best_value, self.validations_since_best = step, value, 0
        else:
            self.validations_since_best += 1

    def as_metrics(self, value: float | None) -> dict[str, Any]:
        """Under fixed names, which a saved workspace can show for every task."""
        best = {"monitor/best_step": self.best_step, "monitor/best_value": self.best_value}
        return {"monitor/value": value} | (best if self.best_step is not None else {})


def logged_best(run: Path, last_step: float = math.inf) -> Monitor:
    """As far as metrics.jsonl shows it, up to that step."""
    monitor = Monitor(*DEFAULT)
    for line in read_metrics(run):
        if "monitor/value" in line and line.get("step", math.inf) <= last_step:
            monitor.best_step = line.get("monitor/best_step")
            monitor.best_value = line.get("monitor/best_value")
    return monitor


def logged_rung(run: Path, last_step: float = math.inf) -> int:
    """The highest that a search's trial has reached by that step; 0 for none."""
    lines = (line for line in read_metrics(run) if line.get("step", math.inf) <= last_step)
    return max((line.get(RUNG, 0) for line in lines), default=0)


def key_that_needs_validation(settings: Settings, given_keys: set[str]) -> str | None:
    trainer = settings.trainer
    needs: Mapping[str, object] = {
        "trainer.monitor": trainer.monitor != DEFAULT[0] or "trainer.monitor" in given_keys,
        "search=halving": settings.search.method,
        "trainer.eval_first": trainer.eval_first and "trainer.eval_first" in given_keys,
        "trainer.patience": trainer.patience,
        "checkpoint.best": settings.checkpoint.best,
    }
    return next((key for key, is_set in needs.items() if is_set), None)
