"""For a command that is itself one rank of a group that something else has started."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from hydraspeed.comm.process_groups import init_world
from hydraspeed.config.launch import LaunchSettings
from hydraspeed.errors import ConfigError
from hydraspeed.launch.in_process import InProcess
from hydraspeed.launch.job import Job
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.signals import StopRequest
from hydraspeed.tracking.events import Event

T = TypeVar("T")
# With no supervisor, the groups' own timeout finds hangs, and it covers set-up and saving too.
_SHORTEST_TIMEOUT_S = 1800


class Torchrun(InProcess):
    def __init__(self, settings: LaunchSettings) -> None:
        if settings.kind != "local":
            raise ConfigError(f"launch={settings.kind} starts its own ranks. Run it without torchrun.")
        os.environ.update(settings.env)
        self._world = init_world(timedelta(seconds=max(settings.timeout_s, _SHORTEST_TIMEOUT_S)))
        self.speaks = self._world.rank == 0
        super().__init__(settings)

    @property
    def ranks_per_node(self) -> int:
        return self._world.local_size

    def once(self, work: Callable[[], T]) -> T:
        result: T | ConfigError | None = None
        if self.speaks:
            try:
                result = work()
            except ConfigError as error:
                result = error
        shared: T | ConfigError = self._world.broadcast_object(result)  # type: ignore[assignment]
        if isinstance(shared, ConfigError):
            raise shared
        return shared

    def wait(self, job: Job, show: Callable[[Event], None]) -> Outcome:
        return self._run(job, self._world, StopRequest())

    def _count_ranks(self) -> int:
        if self.settings.ranks_per_node not in (None, self._world.local_size):
            raise ConfigError(
                f"launch.ranks_per_node={self.settings.ranks_per_node}, but torchrun has started "
                f"{self._world.local_size} ranks on this node."
            )
        return self._world.size
