"""A finished search as a W&B run, in the group of its trials."""

from typing import Any

from hydraspeed.report.ranking import Ranking


def log_search(run: Any, ranking: Ranking) -> None:
    import wandb

    jobs, monitor = [job for each in ranking.ranked for job in each.jobs], ranking.monitor
    columns: list[Any] = ["job", *ranking.keys, monitor, "stopped after step", "status"]
    rows = [
        [job.name, *(job.swept.get(key) for key in ranking.keys), job.value, job.result[0], job.status]
        for job in jobs
    ]
    curves = [[*point, job.label] for job in jobs for point in job.run["monitor/value"].points]
    panels = {
        "search/trials": wandb.Table(columns, rows),
        "search/curves": wandb.plot.line(
            wandb.Table(["step", monitor, "trial"], curves),
            "step",
            monitor,
            "trial",
            f"{monitor} of each trial",
        ),
    }
    for key in ranking.keys:
        # Only there have all trials trained alike.
        settings, values = ranking.against(key)["rung 1"]
        table = wandb.Table([key, monitor], [list(point) for point in zip(settings, values, strict=True)])
        plot = wandb.plot.bar if isinstance(settings[0], str) else wandb.plot.scatter
        panels[f"search/{key}"] = plot(table, key, monitor, f"{monitor} at the first rung, against {key}")
    run.log(panels)
    if winner := ranking.winner:
        run.summary.update({f"best/{name}": value for name, value in winner.summary().items()})
