"""A run's validations: those that pick its best step, and those that only look. Every rank makes each call."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydraspeed.config.schema import Settings
from hydraspeed.engine.engine import Engine
from hydraspeed.launch.rank import Rank
from hydraspeed.search.halving import Rung
from hydraspeed.stored import RUNG, RUNG_VALUE
from hydraspeed.train.evaluate import Evaluation
from hydraspeed.train.monitor import Monitor, logged_rung
from hydraspeed.train.probes import restoring_state
from hydraspeed.train.saved import saved_steps
from hydraspeed.train.workload import Workload


class Validation:
    def __init__(
        self, settings: Settings, evaluation: Evaluation, workload: Workload, engine: Engine, rank: Rank
    ) -> None:
        self._settings, self._evaluation, self._workload = settings, evaluation, workload
        self._engine, self._rank = engine, rank
        self.monitor = Monitor(settings.trainer.monitor, settings.trainer.monitor_mode)

    def resume(self, then: Monitor) -> int | None:
        """Returns the step whose checkpoint is to be kept as the best, if there is one."""
        world, events, wanted = self._rank.world, self._rank.events, self.monitor
        if (then.name, then.mode) != (wanted.name, wanted.mode):
            events.note(f"The monitor was {then.name} ({then.mode}), so its best step is forgotten.")
            return None
        self.monitor = then
        if self._settings.checkpoint.best and then.best_step is not None:
            if world.broadcast_object(then.best_step in saved_steps(Path(self._settings.output_dir))):
                return then.best_step
            events.warn(f"checkpoint.best: the best step so far is {then.best_step}, and has no checkpoint.")
        return None

    def run(self, counts: bool) -> dict[str, Any]:
        """Unless it `counts`, the run goes on as it would have without it, patience and best step included."""
        engine = self._engine
        self._rank.heartbeat.begin(f"validating after step {engine.steps}")
        with engine.averaged(), nullcontext() if counts else restoring_state(self._workload, engine):
            line = self._evaluation.agreed_scores(
                self._evaluation.totals(self._settings.trainer.eval_samples)
            )
        if not line:
            return {}
        value = line.get(self.monitor.name)
        if counts:
            self.monitor.observe(engine.steps, value)
        return line | self.monitor.as_metrics(value)

    def rung_steps(self, rung: Rung | None, began_after: int, last_step: int) -> dict[int, int]:
        """By step, the rungs up to this one that are still to be reached. The run's end is none."""
        if rung is None:
            return {}
        step, folder = self._engine.steps, Path(self._settings.output_dir)
        reached = self._rank.world.broadcast_object(logged_rung(folder, step) if step else 0)
        own = {
            # One that was trained on by hand may be past it.
            number: max(step + 1, rung.halving.step_of(number, began_after, last_step))
            for number in range(reached + 1, rung.halving.rungs + 1)
        }
        until = min(own.get(rung.number, last_step), last_step - 1)
        return {at: number for number, at in own.items() if at <= until}

    def at_rung(self, number: int, value: float | None) -> dict[str, Any]:
        """Ranked as the whole run would be, if it ended here."""
        best = self.monitor.best_value if self._settings.checkpoint.best else None
        if best is not None and value is not None and math.isfinite(value):
            value = (min if self.monitor.mode == "min" else max)(value, best)
        return {RUNG: number, RUNG_VALUE: value}
