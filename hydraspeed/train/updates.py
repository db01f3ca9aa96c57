"""Says so if a run's steps have not changed its model."""

from collections.abc import Callable

from hydraspeed.engine.engine import Engine
from hydraspeed.errors import TrainingError

_SCALE_SEARCH_STEPS = 17
_IDLE_STEPS = 10


class ZeroGradients:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._in_a_row = warn, 0

    def observe(self, norm: float | None, run_steps: int) -> None:
        self._in_a_row = self._in_a_row + 1 if norm == 0 else 0
        if self._in_a_row == min(_IDLE_STEPS, run_steps):
            self._warn(
                f"The gradient was 0 in {self._in_a_row} steps in a row, so they taught nothing. With rewards, "
                "that is so when all answers to a prompt get the same."
            )


def require_updates(engine: Engine) -> None:
    if engine.skipped_steps == engine.steps:
        advice = "Look for NaN or inf in the data and the loss."
        if engine.loss_scale.can_shrink:
            advice = f"The fp16 loss scale was still falling, at {engine.loss_scale.value:g}: try more steps."
        raise TrainingError(f"All {engine.steps} steps were skipped: the gradient was never finite. {advice}")
    # fp16 takes some steps to find its loss scale.
    searching = _SCALE_SEARCH_STEPS if engine.loss_scale.can_shrink else 0
    not_finite = engine.skipped_steps - engine.spikes.count
    if not_finite - searching > engine.steps - not_finite:
        raise TrainingError(
            f"{not_finite} of {engine.steps} steps were skipped, because the gradient was not finite. Look for "
            "NaN or inf in the data and the loss, or lower the learning rate."
        )
