"""Runs a job on one node, as often as the job asks. Every node of the job runs this, locally or on SLURM."""

import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path

from hydraspeed.config.launch import LaunchSettings
from hydraspeed.disk import LATE_FILE_S
from hydraspeed.launch.attempt import Attempt
from hydraspeed.launch.environment import environment
from hydraspeed.launch.fork_server import ForkServer, ServerLost, server_for
from hydraspeed.launch.job import Job
from hydraspeed.launch.node import Node, NodeLost
from hydraspeed.launch.outcome import Outcome, first_cause
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest
from hydraspeed.tracking.events import Events

# What a node may need to import torch, and to see the first node's address.
STARTING_S = LATE_FILE_S + 60


def supervise(
    job: Job,
    launch: LaunchSettings,
    node: Node,
    stop: StopRequest,
    requeue: Callable[[], None] = lambda: None,
) -> Outcome:
    """At the time limit, `requeue` is called, perhaps often, before anything that is slow and can be lost."""
    for attempt in count():
        try:
            server = _ready_server(launch, stop)
            # Only now, so that one node's slow imports do not look like a hang to the others.
            within_s = launch.timeout_s + STARTING_S
            name = node.gather(f"attempt/{attempt}", uuid.uuid4().hex, within_s, lambda: stop.signal)[0]
            with tempfile.TemporaryDirectory(prefix="hydraspeed-") as node_folder, environment(launch.env):
                own = Attempt(job, node, name, Path(node_folder), stop, launch.timeout_s).run(server, requeue)
        except ServerLost as error:
            raise NodeLost(f"The ranks on {node.name} could not be started: {error}") from None
        reports = node.gather(f"{name}/outcome", [asdict(own), stop.signal])
        outcome = first_cause(Outcome(**fields) for fields, _ in reports)
        stopping = any(signal for _, signal in reports)
        again = node.index == 0 and outcome.status == "failed" and not stopping and job.recover(outcome)
        if node.index == 0 and stopping and outcome.kind == "hung":
            Events(job.folder).warn(f"{outcome}. They could not save.")
        if not node.gather(f"{name}/again", again)[0]:
            break
    if stopping and outcome.kind == "hung":
        outcome = Outcome("stopped", signal=stop.signal or max(signal for _, signal in reports))
    if outcome.kind == "stopped" and outcome.signal == TIME_LIMIT:
        requeue()
    if node.index == 0:
        job.conclude(outcome)
    node.leave()
    return outcome


def _ready_server(launch: LaunchSettings, stop: StopRequest) -> ForkServer:
    allowed_s = launch.timeout_s + STARTING_S
    deadline = time.monotonic() + allowed_s
    while True:
        server = server_for(launch.env)
        if stop.signal or (server.wait_until_ready(0.05) and server.suits(launch.env)):
            return server
        if time.monotonic() > deadline:
            raise ServerLost(f"importing torch has taken more than {allowed_s:g} s")
