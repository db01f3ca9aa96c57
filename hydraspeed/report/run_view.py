"""One run's part of the page."""

from collections import Counter
from typing import Any

from hydraspeed.report import verdicts
from hydraspeed.report.charts import bars, over_steps
from hydraspeed.report.markup import (
    MISSING,
    Html,
    cards,
    config_table,
    figure,
    grid,
    heading,
    join,
    section,
    setting,
    table,
    tag,
)
from hydraspeed.report.records import Run

_MOST_ROWS = 64


def run_view(run: Run, title: str) -> Html:
    def single(title: str, metric: str, **yaxis: Any) -> Html:
        return over_steps(title, {metric: run[metric]}, legend=False, **yaxis)

    losses = run.under("train/loss/")
    losses |= {f"{name} (validation)": series for name, series in run.under("val/loss/").items()}
    monitored = over_steps(f"Monitored: {run.monitor}", {run.monitor: run[run.monitor]}, False, run.best)
    is_default = run.monitor == "val/loss"
    learning = grid(
        over_steps(
            "Loss",
            {"training": run["train/loss"], "validation": run["val/loss"]},
            best=run.best if is_default else None,
        ),
        Html() if is_default else monitored,
        over_steps("Each loss", losses if len(run.under("train/loss/")) > 1 else {}),
        *(
            single(f"Validation {name.removeprefix('val/')}", name)
            for name in run.scores
            if name != run.monitor
        ),
        single("Gradient norm, before clipping", "train/grad_norm", rangemode="tozero"),
        single("Tokens so far", "train/tokens", rangemode="tozero"),
        single("Learning rate", "train/lr", rangemode="tozero"),
        single("Loss scale", "train/loss_scale", type="log"),
        over_steps(
            "Skipped steps", {"all": run["train/skipped_steps"], "spikes": run["train/skipped_spikes"]}
        )
        if run["train/skipped_steps"].last
        else Html(),
    )
    evaluated = [
        [name, figure(value), figure(scores["step"])]
        for scores in run.evaluations()
        for name, value in scores.items()
        if "/" in name
    ]
    phases = {phase: run[f"time/{phase}_ms"] for phase in (*verdicts.PHASES, "step")}
    speed = grid(
        bars("The median step (exchange is the wait for it)", verdicts.phase_times(run), "ms"),
        over_steps("Time in a step, ms", phases, rangemode="tozero"),
        single("Throughput, samples/s", "perf/samples_per_s", rangemode="tozero"),
        single("Throughput, tokens/s", "perf/tokens_per_s", rangemode="tozero"),
        single("Share of the GPUs' peak (MFU)", "perf/mfu", rangemode="tozero"),
        single("Peak memory of a rank, MB", "perf/peak_memory_mb", rangemode="tozero"),
        _slowest_ranks(run),
    )
    wire = grid(
        single("Bytes sent by a rank in a step", "comm/bytes", rangemode="tozero"),
        single("Relative error against an fp32 exchange", "comm/rel_error", rangemode="tozero"),
    )
    conflict = grid(
        over_steps("Gradient norm of each loss", run.under("grad/norm/"), rangemode="tozero"),
        over_steps("Cosine of two gradients (below 0 they fight)", run.under("grad/cosine/"), range=[-1, 1]),
    )
    return join(
        [
            heading(title, run, _facts(run)),
            cards(
                verdicts.learning(run),
                verdicts.best(run),
                verdicts.time(run),
                verdicts.wire(run),
                verdicts.conflict(run),
            ),
            section("Learning", learning),
            section("The task's own numbers", grid(*(single(name, name) for name in run.own_numbers))),
            *(section(name[:1].upper() + name[1:], *_tables(each)) for name, each in run.tables().items()),
            section("Scores from eval", table(["metric", "value", "after step"], evaluated)),
            section("Speed", speed),
            section("Communication", wire if any(run["comm/bytes"].finite) else Html()),
            section("Losses against each other", conflict),
            config_table(run),
        ]
    )


def _tables(by_step: list[tuple[Any, list[dict[str, Any]]]]) -> list[Html]:
    """The last, and the earlier ones folded away."""
    shown: list[Html] = []
    for step, rows in reversed(by_step):
        columns = list(dict.fromkeys(key for row in rows for key in row))
        cells = [[_cell(row.get(key)) for key in columns] for row in rows[:_MOST_ROWS]]
        title = f"Step {figure(step)}" + f": {_MOST_ROWS} of {len(rows):,} rows" * (len(rows) > _MOST_ROWS)
        parts = tag("summary" if shown else "p", title), tag("div", table(columns, cells), style="texts")
        shown.append(tag("details" if shown else "div", *parts))
    return shown


def _cell(value: Any) -> str:
    return figure(value) if value is None or type(value) in (int, float) else setting(value)


def steps_of(run: Run) -> str:
    logged = run["train/loss"].steps
    done = figure(run.summary.get("steps", logged[-1] if logged else 0))
    if tokens := run.config.get("trainer.tokens"):
        return f"{done} ({figure(run['train/tokens'].last or 0)} of {figure(tokens)} tokens)"
    if epochs := run.config.get("trainer.epochs"):
        return f"{done} (epoch {figure(run['train/epoch'].last or 0)} of {figure(epochs)})"
    planned = figure(run.config.get("trainer.steps"))
    return done if planned in (MISSING, done) else f"{done} of {planned}"


def _facts(run: Run) -> dict[str, str]:
    def known(name: str, key: str) -> Any:
        # A run has no summary until it ends.
        return run.summary.get(name, run.config.get(key))

    return {
        "task": str(run.config.get("task._target_", MISSING)).rpartition(".")[2],
        "steps": steps_of(run),
        "skipped": figure(run.summary.get("skipped_steps", run["train/skipped_steps"].last) or None),
        "ranks": figure(run.summary.get("world_size")),
        "batch": figure(known("batch_size", "batch.size")),
        "mbs": figure(known("mbs", "batch.mbs")),
        "gas": figure(known("gas", "batch.gas")),
        "precision": str(run.config.get("precision", MISSING)),
        "wire": str(known("comm_dtype", "comm.dtype") or MISSING),
        "ZeRO stage": figure(known("zero_stage", "zero.stage")),
    }


def _slowest_ranks(run: Run) -> Html:
    ranks = run["perf/slowest_rank"].finite
    if run.summary.get("world_size") == 1:
        return Html()
    shares = {f"rank {rank:g}": 100 * count / len(ranks) for rank, count in Counter(ranks).most_common(8)}
    return bars("Slowest rank", shares, "% of logged steps")
