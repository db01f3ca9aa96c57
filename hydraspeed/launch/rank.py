"""A job's view of the rank that it runs on."""

from dataclasses import dataclass
from functools import partial

from hydraspeed.comm.world import World
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest
from hydraspeed.private.torch import while_compiling
from hydraspeed.tracking.events import Events


@dataclass(frozen=True)
class Rank:
    world: World
    heartbeat: Heartbeat
    stop: StopRequest
    # These reach the user from rank 0 only.
    events: Events

    def excuse_compiling(self) -> None:
        """A new shape can start the compiler in any step. `torch.compiler.reset` undoes this."""
        while_compiling(partial(setattr, self.heartbeat.signs, "compiling"))

    def agreed_signal(self) -> int:
        """The stop signal that any rank has had, or 0. Every rank calls this."""
        signals = set(self.world.all_gather_object(self.stop.signal)) - {0}
        return min(signals - {TIME_LIMIT} or signals or {0})
