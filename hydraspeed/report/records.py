"""What an output folder holds, as far as it has been written."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydraspeed.config.secrets import redact
from hydraspeed.files import parse_line, read_lines
from hydraspeed.migrations import read_config, read_metrics, read_stored
from hydraspeed.report.series import Series
from hydraspeed.stored import METRICS, RECORD, SUMMARY, TABLES, TRIALS, flatten, scores_file

Trial = dict[str, Any]
_TABLES = 6
# The names that are not the trainer's or W&B's, and so have come from run.log().
TASKS_OWN = (
    "^(?!step$|_|(val|monitor|tuning|system|grad/norm|grad/cosine|train/loss)/"
    "|train/(loss|grad_norm|lr|epoch|tokens|skipped_steps|skipped_spikes|loss_scale)$|comm/(bytes|rel_error)$"
    "|search/(rung|value)$"
    "|time/(step|data|forward|backward|exchange|optimizer)_ms$"
    "|perf/(samples_per_s|tokens_per_s|mfu|peak_memory_mb|slowest_rank)$).+"
)


@dataclass
class Record:
    folder: Path
    summary: dict[str, Any]
    # By dotted key.
    config: dict[str, Any]

    @property
    def status(self) -> str:
        return str(self.summary.get("status") or "unfinished")


@dataclass
class Run(Record):
    metrics: dict[str, Series]

    def __getitem__(self, name: str) -> Series:
        return self.metrics.get(name, Series())

    @property
    def monitor(self) -> str:
        return str(self.config.get("trainer.monitor", "val/loss"))

    @property
    def best(self) -> tuple[float, float] | None:
        """The best step so far, and its value."""
        step, value = self["monitor/best_step"].last, self["monitor/best_value"].last
        return None if step is None or value is None else (step, value)

    @property
    def scores(self) -> list[str]:
        """Validation's names, apart from its losses over all sets and each set's parts of its loss."""
        return [
            name
            for name in self.metrics
            if name.startswith("val/") and not re.search("^val/loss$|/loss/", name)
        ]

    @property
    def own_numbers(self) -> list[str]:
        return [name for name in self.metrics if re.match(TASKS_OWN, name)]

    def evaluations(self) -> list[dict[str, Any]]:
        """What `eval` has written. The user's own files may lie beside that."""
        found = (
            parse_line(path.read_bytes()) or {}
            for path in sorted(self.folder.glob(scores_file("*")))
            if path.is_file()
        )
        return [each for each in found if each.keys() >= {"format", "step"}]

    def tables(self) -> dict[str, list[tuple[Any, list[dict[str, Any]]]]]:
        """By name, with their steps: of those that the task has logged, the first, the last and a few between."""
        places = defaultdict(list)
        for number, line in enumerate(read_lines(self.folder / TABLES)):
            if isinstance(line.get("rows"), list) and all(isinstance(row, dict) for row in line["rows"]):
                places[line.get("name")].append(number)
        chosen = {
            each[(len(each) - 1) * part // (_TABLES - 1)]
            for each in places.values()
            for part in range(_TABLES)
        }
        found = defaultdict(list)
        for number, line in enumerate(read_lines(self.folder / TABLES)):
            if number in chosen:
                found[str(line.get("name"))].append((line.get("step"), line["rows"]))
        return found

    def under(self, prefix: str) -> dict[str, Series]:
        return {
            name.removeprefix(prefix): series
            for name, series in self.metrics.items()
            if name.startswith(prefix)
        }


@dataclass
class Sweep(Record):
    trials: list[Trial]


def read_folder(folder: Path) -> Run | Sweep | None:
    record, summary = read_stored(folder / RECORD), read_stored(folder / SUMMARY)
    trials, metrics = folder / TRIALS, folder / METRICS
    if record.get("kind") == "sweep" or trials.exists():
        lines = [line for line in read_lines(trials) if number(line.get("mbs"))]
        return Sweep(folder, summary, _config(folder), lines)
    if record.get("kind") == "run" or metrics.exists():
        return Run(folder, summary, _config(folder), _metrics(folder))
    return None


def read_jobs(folder: Path) -> list[Run]:
    """The runs of a multirun, in the order of their numbers."""
    jobs = sorted((path for path in folder.iterdir() if path.name.isdecimal()), key=lambda job: int(job.name))
    return [run for run in map(read_folder, jobs) if isinstance(run, Run)]


def number(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _metrics(run: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(Series)
    for line in read_metrics(run):
        step = number(line.pop("step", None))
        if step is not None:
            for name, value in line.items():
                series = metrics[name]
                series.steps.append(step)
                series.values.append(number(value))
    return dict(metrics)


def _config(folder: Path) -> dict[str, Any]:
    return dict(flatten(redact(read_config(folder))))
