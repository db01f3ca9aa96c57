"""A finished search as a W&B run, in the group that its training run joins too."""

from pathlib import Path
from typing import Any

_COLUMNS = ("variant", "mbs", "gas", "batch_size", "status", "reason", "samples_per_s", "peak_memory_mb")
_CHARTS = {"speed": "samples_per_s", "memory": "peak_memory_mb"}


def log_sweep(run: Any, lines: list[dict[str, Any]], summary: dict[str, Any], overlay: Path) -> None:
    import wandb

    rows = [line | {"variant": " ".join(line["overrides"][:-2]) or "as configured"} for line in lines]
    run.define_metric("tuning/*", step_metric="tuning/mbs")
    for row in (row for row in rows if row["status"] == "ok"):
        run.log({f"tuning/{name}": row[name] for name in ("mbs", *_CHARTS.values())})
    panels: dict[str, Any] = {
        "tuning/trials": wandb.Table(list(_COLUMNS), [[row.get(name) for name in _COLUMNS] for row in rows])
    }
    for chart, measure in _CHARTS.items():
        columns = ["mbs", measure, "variant"]
        points = wandb.Table(
            list(columns), [[row[name] for name in columns] for row in rows if measure in row]
        )
        panels[f"tuning/{chart}"] = wandb.plot.line(
            points, "mbs", measure, "variant", f"{chart.title()} against mbs"
        )
    run.log(panels)
    if best := summary["best"]:
        run.summary.update(
            {f"best/{name}": best[name] for name in ("mbs", "gas", "batch_size", *_CHARTS.values())}
        )
        run.summary["best/command"] = summary["command"]
        winner = wandb.Artifact(f"winner-{run.id}", type="config", metadata=best)
        winner.add_file(str(overlay))
        run.log_artifact(winner)
