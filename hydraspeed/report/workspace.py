"""The saved W&B workspace: its panels as plain data, and their translation for wandb-workspaces."""

from dataclasses import dataclass
from typing import Any, Literal

from hydraspeed.errors import ConfigError
from hydraspeed.report.records import TASKS_OWN

NAME = "hydraspeed"


@dataclass(frozen=True)
class Panel:
    title: str
    # For the kind "pattern", one regular expression, because each task names its own losses and metrics.
    metrics: tuple[str, ...]
    kind: Literal["lines", "pattern", "number", "table"] = "lines"
    x: str = "step"


_PHASES = tuple(f"time/{phase}_ms" for phase in ("data", "forward", "backward", "exchange", "optimizer"))

SECTIONS = {
    "Learning": (
        Panel("Loss", ("train/loss", "val/loss")),
        Panel("Monitored metric", ("monitor/value", "monitor/best_value")),
        Panel("Best step", ("best_step",), "number"),
        Panel("Best value", ("best_value",), "number"),
        Panel("The task's own numbers", (TASKS_OWN,), "pattern"),
        Panel("Each loss", ("^train/loss/.+",), "pattern"),
        Panel("Validation", ("^val/.+",), "pattern"),
        Panel("Gradient norm, before clipping", ("train/grad_norm",)),
        Panel("Tokens so far", ("train/tokens",)),
        Panel("Learning rate", ("train/lr",)),
        Panel("Gradient norm of each loss", ("^grad/norm/.+",), "pattern"),
        Panel("Cosine of two gradients", ("^grad/cosine/.+",), "pattern"),
        Panel("Skipped steps", ("train/skipped_steps", "train/skipped_spikes")),
        Panel("Loss scale", ("train/loss_scale",)),
    ),
    "Speed": (
        Panel("Throughput, samples/s", ("perf/samples_per_s",)),
        Panel("Throughput, tokens/s", ("perf/tokens_per_s",)),
        Panel("Share of the GPUs' peak (MFU)", ("perf/mfu",)),
        Panel("Time in a step, ms", ("time/step_ms", *_PHASES)),
        Panel("Peak memory of a rank, MB", ("perf/peak_memory_mb",)),
        Panel("Slowest rank", ("perf/slowest_rank",)),
    ),
    "Communication": (
        Panel("Bytes sent by a rank in a step", ("comm/bytes",)),
        Panel("Wait for the exchange, ms", ("time/exchange_ms",)),
        Panel("Relative error against an fp32 exchange", ("comm/rel_error",)),
    ),
    "Tuning": (
        Panel("Winner's mbs", ("best/mbs",), "number"),
        Panel("Winner's gas", ("best/gas",), "number"),
        Panel("Winner's samples a second", ("best/samples_per_s",), "number"),
        Panel("Throughput, samples/s", ("tuning/samples_per_s",), x="tuning/mbs"),
        Panel("Peak memory of a rank, MB", ("tuning/peak_memory_mb",), x="tuning/mbs"),
        Panel("Trials", ("tuning/trials",), "table"),
    ),
}


def outline() -> str:
    lines = []
    for name, panels in SECTIONS.items():
        lines.append(name)
        for panel in panels:
            against = f" against {panel.x}" if panel.kind in ("lines", "pattern") else ""
            lines.append(f"  {panel.title:<41}{', '.join(panel.metrics)}{against}")
    return "\n".join(lines)


def build(project: str, entity: str) -> Any:
    """A `Workspace` that has not been saved. It needs no network."""
    try:
        import wandb_workspaces.reports.v2 as reports
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise ConfigError(
            f"The dashboard needs wandb-workspaces ({error}). "
            "Install it with: pip install 'hydraspeed[dashboard]', or pip install wandb-workspaces"
        ) from None

    def translate(panel: Panel) -> Any:
        match panel.kind:
            case "lines":
                return reports.LinePlot(title=panel.title, x=panel.x, y=list(panel.metrics))
            case "pattern":
                return reports.LinePlot(title=panel.title, x=panel.x, metric_regex=panel.metrics[0])
            case "number":
                return reports.ScalarChart(title=panel.title, metric=panel.metrics[0])
            case "table":
                return reports.WeavePanelSummaryTable(table_name=panel.metrics[0])

    sections = [
        workspaces.Section(name=name, panels=[translate(panel) for panel in panels], is_open=True)
        for name, panels in SECTIONS.items()
    ]
    settings = workspaces.WorkspaceSettings(x_axis="step")
    return workspaces.Workspace(
        entity=entity, project=project, name=NAME, sections=sections, settings=settings
    )
