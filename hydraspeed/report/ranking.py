"""A multirun's jobs in the order of their results, as far as their folders show them."""

import math
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydraspeed.config.command import key_of
from hydraspeed.migrations import read_stored
from hydraspeed.report.markup import setting
from hydraspeed.report.records import Run, read_folder, read_jobs
from hydraspeed.search.halving import Halving, Standing
from hydraspeed.stored import FORMAT, RECORD, RUNG, RUNG_VALUE


@dataclass
class Job:
    run: Run
    # The swept ones.
    overrides: list[str]

    @property
    def name(self) -> str:
        return self.run.folder.name

    @property
    def label(self) -> str:
        return f"{self.name}: {' '.join(self.overrides)}".removesuffix(": ")

    @property
    def swept(self) -> dict[str, str]:
        return {key_of(each): each.partition("=")[2] for each in self.overrides}

    @property
    def is_done(self) -> bool:
        return self.run.status == "done"

    @property
    def rungs(self) -> list[tuple[int | None, float | None]]:
        """Its step and value at each that it has reached. In a short run, several fall on one step."""
        results: list[tuple[int | None, float | None]] = []
        for (step, rung), value in zip(self.run[RUNG].points, self.run[RUNG_VALUE].values, strict=True):
            results += [(int(step), value)] * (int(rung) - len(results))
        return results

    @property
    def result(self) -> tuple[int | None, float | None]:
        """The step that it is ranked by, and its value there."""
        run = self.run
        if self.is_done and run.config.get("checkpoint.best") and run.best:
            return int(run.best[0]), run.best[1]
        series = run["monitor/value" if self.is_done else RUNG_VALUE]
        return (int(series.steps[-1]), series.last) if series.steps else (None, None)

    @property
    def status(self) -> str:
        step, value = self.result
        return "diverged" if step is not None and value is None else self.run.status

    @property
    def has_lost(self) -> bool:
        return self.status in ("failed", "diverged")

    @property
    def value(self) -> float | None:
        return None if self.has_lost else self.result[1]

    def summary(self) -> dict[str, Any]:
        return {"folder": self.name, "overrides": self.overrides, "value": self.value, "step": self.result[0]}


@dataclass
class Setting:
    """Jobs that differ only in their seed."""

    overrides: list[str]
    jobs: list[Job]

    @property
    def values(self) -> list[float]:
        return [job.value for job in self.jobs if job.value is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def status(self) -> str:
        return ", ".join(dict.fromkeys(job.status for job in self.jobs))

    @property
    def value_text(self) -> str:
        spread = "" if self.std is None else f" ± {self.std:.2g}"
        return "" if self.mean is None else f"{self.mean:#.5g}{spread}"


class Ranking:
    def __init__(self, folder: Path) -> None:
        record = read_stored(folder / RECORD)
        if record.get("kind") == "multirun":
            self.jobs = [Job(_run_in(folder / name), each) for name, each in record["jobs"].items()]
        else:
            runs = read_jobs(folder)
            self.jobs = list(map(Job, runs, _differences(runs)))
        search = record.get("identity", {}).get("search.factor")
        self.settings = [
            Setting(list(shared), [self.jobs[number] for number in numbers])
            for shared, numbers in by_setting([job.overrides for job in self.jobs], bool(search)).items()
        ]
        self.halving = Halving(len(self.settings), search) if search else None
        # A run that was refused may not have settled on its task's monitor.
        runs = [job.run for job in self.jobs if job.run["monitor/value"].steps]
        monitors = ((run.monitor, run.config.get("trainer.monitor_mode", "min")) for run in runs)
        self._monitors = list(dict.fromkeys(monitors)) or [("val/loss", "min")]
        (self.monitor, self.mode), self.is_comparable = self._monitors[0], len(self._monitors) == 1
        self.keys = list(dict.fromkeys(key for job in self.jobs for key in job.swept))
        self._sign = 1 if self.mode == "min" else -1

    @cached_property
    def due(self) -> tuple[int, list[Job]] | None:
        """A search's next rung, and the jobs that have yet to reach it."""
        if not self.halving or not (due := self.halving.due(list(map(self._standing, self.settings)))):
            return None
        rung, numbers = due
        jobs = (job for number in numbers for job in self.settings[number].jobs)
        return rung, [job for job in jobs if len(self._scores(job)) < rung]

    @property
    def status(self) -> str:
        is_over = not self.due if self.halving else all(job.is_done or job.has_lost for job in self.jobs)
        if not is_over:
            return "stopped"
        return "done" if any(job.is_done and not job.has_lost for job in self.jobs) else "failed"

    @cached_property
    def ranked(self) -> list[Setting]:
        """A setting that has trained further comes first, and one that has lost a seed after those that have not."""

        def place(each: Setting) -> tuple[Any, ...]:
            standing, has_result = self._standing(each), any(map(_has_a_result, each.jobs))
            mean = math.inf if each.mean is None else self._sign * each.mean
            return not has_result, standing.has_lost, -len(standing.scores), mean, standing.scores[-1:]

        return sorted(self.settings, key=place) if self.is_comparable else self.settings

    @property
    def why_no_winner(self) -> str | None:
        if not self.is_comparable:
            names = " and ".join(f"{name} ({mode})" for name, mode in self._monitors[:2])
            return f"its jobs monitor {names}, which cannot be compared"
        if self.status != "done":
            return (
                "not all jobs have finished" if self.status == "stopped" else "every job failed or diverged"
            )
        return None if any(map(_has_a_result, self.jobs)) else "no job had a validation"

    @property
    def winner(self) -> Job | None:
        """The best seed of the setting with the best mean."""
        if self.why_no_winner:
            return None
        return min(filter(_has_a_result, self.ranked[0].jobs), key=lambda job: self._scores(job)[-1])

    @property
    def warnings(self) -> list[str]:
        if self.monitor == "val/loss" and any(key.startswith("backward.loss_weights") for key in self.keys):
            return [
                "val/loss is weighted by backward.loss_weights, so low weights win. To compare them, set "
                "trainer.monitor to one loss, as in val/loss/NAME, or to a metric."
            ]
        return []

    def against(self, key: str) -> dict[str, tuple[list[Any], list[float]]]:
        """For each rung, the key's settings, as numbers if all are, and the values that they gave."""
        jobs = [job for job in self.jobs if key in job.swept]
        settings: list[Any] = [job.swept[key] for job in jobs]
        with suppress(ValueError):
            if all(math.isfinite(float(each)) for each in settings):
                settings = list(map(float, settings))
        found: dict[str, tuple[list[Any], list[float]]] = defaultdict(lambda: ([], []))
        for job, own in zip(jobs, settings, strict=True):
            for rung, (score, _) in enumerate(self._scores(job), 1):
                found[f"rung {rung}"][0].append(own)
                found[f"rung {rung}"][1].append(self._sign * score)
        return dict(found)

    def summary(self) -> dict[str, Any]:
        ranking = [
            {
                "overrides": each.overrides,
                "mean": each.mean,
                "std": each.std,
                "jobs": [job.summary() | {"status": job.status} for job in each.jobs],
            }
            for each in self.ranked
        ]
        return {
            "format": FORMAT,
            "status": self.status,
            "monitor": self.monitor,
            "monitor_mode": self.mode,
            "best": self.winner and self.winner.summary(),
            "ranking": ranking,
            **({"error": self.why_no_winner} if self.why_no_winner else {}),
            **({"warnings": self.warnings} if self.warnings else {}),
        }

    def _scores(self, job: Job) -> list[tuple[float, float]]:
        """At each rung: its value, and the validation loss for a tie. A run that has ended early keeps its last."""
        rungs, losses = self.halving.rungs if self.halving else 1, dict(job.run["val/loss"].points)
        results = job.rungs[: rungs - 1]
        results += [job.result] * (rungs - len(results)) * job.is_done
        scores = []
        for step, value in results:
            if step is None or value is None:
                break
            scores.append((self._sign * value, losses.get(step, math.inf)))
        return scores

    def _standing(self, each: Setting) -> Standing:
        by_rung = zip(*map(self._scores, each.jobs), strict=False)
        means = [tuple(map(statistics.fmean, zip(*seeds, strict=True))) for seeds in by_rung]
        return Standing(means, any(job.has_lost for job in each.jobs))


def by_setting(jobs: list[list[str]], is_a_search: bool) -> dict[tuple[str, ...], list[int]]:
    """The jobs' numbers, by their overrides less the seed. A search among seeds alone keeps them apart."""
    groups = defaultdict(list)
    for number, overrides in enumerate(jobs):
        shared = tuple(each for each in overrides if key_of(each) != "seed")
        groups[shared or tuple(overrides) * is_a_search].append(number)
    return groups


def _has_a_result(job: Job) -> bool:
    return job.is_done and job.value is not None


def _run_in(folder: Path) -> Run:
    run = read_folder(folder)
    return run if isinstance(run, Run) else Run(folder, {}, {}, {})


def _differences(runs: list[Run]) -> list[list[str]]:
    """For a folder without a record: each run's values of the keys that the runs do not agree on."""
    configs = [{key: setting(value) for key, value in run.config.items()} for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    differing = [key for key in keys if len({config.get(key) for config in configs if config}) > 1]
    return [[f"{key}={config[key]}" for key in differing if key in config] for config in configs]
