"""Makes the ranks agree on what a task has done with its `run`: rank 0's state, the passes' means, and any stop."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from hydraspeed.comm.world import World
from hydraspeed.engine.checkpoint.values import dump_values, load_values
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.run import Mean, Run, add_means


@dataclass
class Logged:
    numbers: dict[str, float] = field(default_factory=dict)
    # On rank 0 only.
    media: dict[str, Any] = field(default_factory=dict)
    stop: bool = False

    def and_then(self, later: "Logged") -> "Logged":
        """Validation calls `losses` too, and must not overwrite what that has logged in training."""
        return Logged(later.numbers | self.numbers, later.media | self.media, self.stop or later.stop)


def synchronize(run: Run, world: World) -> Logged:
    """Takes what was logged since the last call. Every rank calls this."""
    first = world.rank == 0
    (numbers, own), media, run._media, means = run._take_numbers(), run._media, {}, dict[str, Mean]()
    stop, has_news, has_means = world.max([run._stopped, first and bool(run.state or numbers), bool(own)])
    if has_means:
        for each in world.all_gather_object(own):
            add_means(means, each)
    state: bytes | ConfigError | None = None
    if has_news:
        try:
            state = stored_state(run) if first else None
        except ConfigError as refusal:
            state = refusal
        state, numbers = world.broadcast_object((state, numbers))
    if isinstance(state, ConfigError):
        raise state
    if not first:
        restore_state(run, state, world)
    numbers = {name: mean for name, (mean, _) in means.items()} | (numbers if has_news else {})
    return Logged(numbers, media if first else {}, bool(stop))


def stored_state(run: Run) -> bytes | None:
    """Raises if no checkpoint could keep it, which the first step then shows."""
    if not run.state:
        return None
    try:
        return dump_values({"state": run.state}, "task: run.state")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"task: run.state cannot be saved: {error}. Keep plain values and tensors there."
        ) from None


def restore_state(run: Run, stored: bytes | None, world: World) -> None:
    run.state.clear()
    if stored is not None:
        run.state.update(load_values(stored, world.device)["state"])
