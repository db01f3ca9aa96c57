"""Runs the script once, on ranks that are forked with their imports done."""

import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydraspeed.dropin.launcher.flags import Launch
from hydraspeed.dropin.launcher.ranks import free_port, place_of, shared_variables
from hydraspeed.dropin.tuning.probe import Probe
from hydraspeed.dropin.tuning.traces import Traces
from hydraspeed.errors import TrainingError
from hydraspeed.files import read_json
from hydraspeed.launch.fork_server import ForkServer, ServerLost

Found = dict[str, Any]
# Once a rank has failed, how long the others get to say why.
_GRACE_S = 2.0


class Trials:
    def __init__(self, launch: Launch, window: tuple[int, int] | None) -> None:
        self._launch, self._window = launch, window
        self._server: ForkServer | None = None
        self._modules: list[str] = []
        self._variables: dict[str, str] = {}

    def preload(self, modules: list[str], variables: dict[str, str]) -> None:
        """What the script has imported, and the variables that it has set for that."""
        if modules:
            self.close()
            self._modules, self._variables = modules, variables

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._server = None

    def run(self, command: list[str], folder: Path, timeout_s: float) -> Found:
        """What rank 0 has found, with the highest peak. After a failure, also the `status` and `log` of its cause."""
        launch, size, port = self._launch.with_command(command), self._launch.ranks or 1, free_port()
        logs = [folder / f"rank{rank}.log" for rank in range(size)]
        with tempfile.TemporaryDirectory(dir=folder.resolve()) as name:
            scratch = Path(name)
            probes = [
                Probe(
                    launch.words_of(rank)[launch.is_module :],
                    launch.is_module,
                    place_of(rank, size, port) | launch.variables,
                    self._window,
                    logs[rank],
                    scratch,
                )
                for rank in range(size)
            ]
            for log in logs:
                log.unlink(missing_ok=True)
            try:
                statuses = self._wait_for(probes, timeout_s)
            except ServerLost as lost:
                raise TrainingError(f"The trials cannot start: {lost}") from None
            finally:
                Traces(scratch).undo()
            paths = [scratch / f"rank{rank}.json" for rank in range(size)]
            reports = [read_json(path) if path.exists() else {} for path in paths]
        found = reports[0] | {"peak_mb": max(each.get("peak_mb", 0) for each in reports), "log": str(logs[0])}
        if failed := [rank for rank, status in statuses.items() if status]:
            # The first to fail is the cause, unless memory has run out.
            is_oom = {
                each: bool(reports[each].get("is_oom")) or statuses[each] == -signal.SIGKILL
                for each in failed
            }
            cause = max(failed, key=is_oom.__getitem__)
            error = reports[cause].get("error", f"Rank {cause} ended with the status {statuses[cause]}.")
            return found | {
                "status": "oom" if is_oom[cause] else "failed",
                "error": error,
                "log": str(logs[cause]),
            }
        if len(statuses) < size:
            return found | {"status": "timeout", "error": f"It took more than {timeout_s:.0f} s."}
        return found

    def _wait_for(self, probes: list[Probe], timeout_s: float) -> dict[int, int]:
        """The statuses of those that have ended by themselves, in that order."""
        if self._server is None:
            modules = ["deepspeed", "torch._dynamo", Probe.__module__, *self._modules]
            self._server = ForkServer(
                shared_variables(self._launch) | self._variables, modules, may_fork=False
            )
        server, pids, statuses = self._server, list[int](), dict[int, int]()
        while not server.wait_until_ready(1):
            pass
        deadline = time.monotonic() + timeout_s
        try:
            pids += map(server.fork, probes)
            while len(statuses) < len(pids) and time.monotonic() < deadline:
                time.sleep(0.02)
                for rank, pid in enumerate(pids):
                    if rank not in statuses and (status := server.reap(pid)) is not None:
                        statuses[rank] = status
                        deadline = min(deadline, time.monotonic() + _GRACE_S) if status else deadline
        finally:
            for rank, pid in enumerate(pids):
                # Each leads a group, with its loader's workers.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                while rank not in statuses and server.reap(pid) is None:
                    time.sleep(0.02)
        return statuses
