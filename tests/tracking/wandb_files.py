"""Offline runs, read back with W&B's own reader."""

import json
import subprocess
import sys
from dataclasses import dataclass, field


@dataclass
class OfflineRun:
    records: list
    id: str = ""
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    state: str = "unclosed"

    def of_type(self, kind):
        return [record[kind] for record in self.records if record.get("type") == kind]


def wandb_runs(folder):
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        run = OfflineRun(
            [json.loads(line) for line in output.splitlines()], id=path.stem.removeprefix("run-")
        )
        for start in run.of_type("run"):
            run.config = start["config"]["update"]
        run.history = [
            {k: v for k, v in row["item"].items() if k[0] != "_"} for row in run.of_type("history")
        ]
        for change in run.of_type("summary"):
            run.summary |= change.get("update", {})
        for end in run.of_type("exit"):
            run.state = "failed" if end["exit_code"] else "finished"
        runs.append(run)
    return runs
