"""One interface for the places in which a job can run."""

import os
import socket
from collections.abc import Callable
from typing import TypeVar

from hydraspeed.comm.discovery import find_place
from hydraspeed.config.launch import LaunchSettings
from hydraspeed.errors import ConfigError
from hydraspeed.launch.environment import environment
from hydraspeed.launch.job import Job
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.signals import StopRequest
from hydraspeed.tracking.events import Event, Events

T = TypeVar("T")


class Launcher:
    """The base class starts the ranks on this machine."""

    # Whether this process is the one that talks to the user.
    speaks = True
    shows_a_bar = True
    # Whether a job gets under way before it is waited for.
    queues = False
    # The stop signal that this process got while it waited, whether or not the job then had to stop.
    signal = 0

    def __init__(self, settings: LaunchSettings) -> None:
        self.settings = settings
        self.ranks = self._count_ranks()

    @property
    def ranks_per_node(self) -> int:
        return self.ranks

    def once(self, work: Callable[[], T]) -> T:
        """Do something to the output folder, in just one of the command's processes."""
        return work()

    def submit(self, job: Job) -> None:
        """Get the job under way, where that is possible without waiting for it."""

    def wait(self, job: Job, show: Callable[[Event], None]) -> Outcome | None:
        """None if the job is left running. `show` takes the launcher's own news."""
        from hydraspeed.launch.node import Node, NodeLost, serve_store
        from hydraspeed.launch.supervisor import supervise

        if place := find_place():
            Events(job.folder).warn(
                f"{place.launcher} has started this command {place.size} times, and each trains alone. "
                "For one run on several nodes, use launch=slurm."
            )
        with StopRequest() as stop:
            node = Node(0, [socket.gethostname()], self.ranks, False, serve_store(alone=True))
            try:
                outcome = supervise(job, self.settings, node, stop)
            except NodeLost as error:
                job.conclude(outcome := Outcome("lost", str(error)))
        self.signal = stop.signal
        return outcome

    def withdraw(self) -> None:
        """Cancel all that was submitted."""

    def _count_ranks(self) -> int:
        import torch

        with environment(self.settings.env):
            gpus = torch.cuda.device_count()
        wanted = self.settings.ranks_per_node
        if wanted is not None and 0 < gpus < wanted:
            raise ConfigError(
                f"launch.ranks_per_node={wanted} is above this machine's {gpus} GPUs, and ranks cannot share one. "
                "To train on CPUs, hide them with CUDA_VISIBLE_DEVICES=."
            )
        return wanted or gpus or 2


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
