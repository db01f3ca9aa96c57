"""The jobs of a multirun: their ranking, and their curves side by side."""

from typing import Any

from hydraspeed.report.charts import against, over_steps
from hydraspeed.report.markup import (
    MISSING,
    Html,
    badge,
    card,
    cards,
    figure,
    grid,
    join,
    section,
    size,
    table,
    tag,
)
from hydraspeed.report.ranking import Job, Ranking
from hydraspeed.report.run_view import steps_of


def multirun_view(ranking: Ranking, title: str) -> Html:
    runs, labels = [job.run for job in ranking.jobs], [job.label for job in ranking.jobs]

    def overlay(title: str, metric: str, **yaxis: Any) -> Html:
        return over_steps(title, {name: run[metric] for name, run in zip(labels, runs, strict=True)}, **yaxis)

    def names(prefix: str) -> list[str]:
        return sorted({name for run in runs for name in run.under(prefix)})

    errors = [
        tag("pre", f"Job {run.folder.name}: {run.summary['error']}", style="error")
        for run in runs
        if run.summary.get("error")
    ]
    scores = sorted({name for run in runs for name in run.scores})
    own_numbers = sorted({name for run in runs for name in run.own_numbers})
    learning = grid(
        overlay("Training loss", "train/loss"),
        overlay("Validation loss", "val/loss"),
        *(overlay(f"Validation {name.removeprefix('val/')}", name) for name in scores),
        overlay("Gradient norm, before clipping", "train/grad_norm", rangemode="tozero"),
        overlay("Learning rate", "train/lr", rangemode="tozero"),
    )
    speed = grid(
        overlay("Throughput, samples/s", "perf/samples_per_s", rangemode="tozero"),
        overlay("Time of a step, ms", "time/step_ms", rangemode="tozero"),
        overlay("Peak memory of a rank, MB", "perf/peak_memory_mb", rangemode="tozero"),
    )
    wire = grid(
        overlay("Bytes sent by a rank in a step", "comm/bytes", rangemode="tozero"),
        overlay("Wait for the exchange, ms", "time/exchange_ms", rangemode="tozero"),
        overlay("Relative error against an fp32 exchange", "comm/rel_error", rangemode="tozero"),
    )
    cosines = [
        overlay(f"Cosine of {pair} (below 0 they fight)", f"grad/cosine/{pair}", range=[-1, 1])
        for pair in names("grad/cosine/")
    ]
    return join(
        [
            tag("header", tag("h1", title)),
            _verdict(ranking),
            *(tag("p", f"Warning: {each}", style="warning") for each in ranking.warnings),
            section("Ranking", _table(ranking)),
            *errors,
            section("Settings", _choice(ranking)),
            section("Learning", learning),
            section("The task's own numbers", grid(*(overlay(name, name) for name in own_numbers))),
            section("Speed", speed),
            section("Communication", wire),
            section("Losses against each other", grid(*cosines)),
        ]
    )


def _verdict(ranking: Ranking) -> Html:
    question = "Which settings win?"
    if (winner := ranking.winner) is None:
        return cards(card(question, MISSING, f"There is no winner: {ranking.why_no_winner}."))
    step, value = winner.result
    detail = f"Job {winner.name}, with {ranking.monitor} {figure(value)} after step {figure(step)}."
    verdicts = [card(question, " ".join(winner.overrides) or "As configured", detail)]
    if ranking.halving:
        steps = sum(job.run["train/loss"].steps[-1] for job in ranking.jobs if job.run["train/loss"].steps)
        done = sum(job.is_done for job in ranking.jobs)
        detail = (
            f"{len(ranking.jobs)} trials in {ranking.halving.rungs} rungs, of which {done} ran to the end."
        )
        verdicts.append(card("What did the search cost?", f"{figure(int(steps))} steps", detail))
    return cards(*verdicts)


def _table(ranking: Ranking) -> Html:
    """Where seeds were swept, each setting has a row of its own above its jobs."""
    rows: list[list[str]] = []
    for place, each in enumerate(ranking.ranked, 1):
        is_alone = len(each.jobs) == 1
        if not is_alone:
            settings = tag("b", " ".join(each.overrides) or "as configured")
            rows.append(
                [str(place), "", settings, tag("b", each.value_text), f"{len(each.jobs)} seeds", *[""] * 5]
            )
        rows += [[str(place) * is_alone, *_row(job, job is ranking.winner)] for job in each.jobs]
    columns = ["", "job", "settings", ranking.monitor, "status", "steps", "loss", "validation loss"]
    return table([*columns, "samples/s", "sent a step"], rows)


def _row(job: Job, has_won: bool) -> list[str]:
    run, step = job.run, job.result[0]
    is_earlier = job.is_done and step not in (None, run.summary.get("steps"))
    return [
        job.name,
        " ".join(job.overrides),
        MISSING if job.value is None else f"{job.value:#.5g}" + f" at step {figure(step)}" * is_earlier,
        badge("winner" if has_won else job.status),
        steps_of(run),
        figure(run["train/loss"].last),
        figure(run["val/loss"].last),
        figure(run["perf/samples_per_s"].typical),
        size(run["comm/bytes"].typical),
    ]


def _choice(ranking: Ranking) -> Html:
    if not ranking.is_comparable:
        return Html()
    monitor, curves = ranking.monitor, {job.label: job.run["monitor/value"] for job in ranking.jobs}
    stopped = (job for job in ranking.jobs if job.run.summary.get("ended_by") == "search")
    stops = [point for job in stopped for point in curves[job.label].points[-1:]]
    best: Any = ranking.winner and ranking.winner.result
    # With the default monitor and no search, Learning has the same chart.
    is_new = ranking.halving or monitor != "val/loss"
    return join(
        [
            grid(over_steps(f"{monitor} of each job", curves, best=best, stops=stops) if is_new else Html()),
            grid(*(against(f"{monitor} against {key}", key, ranking.against(key)) for key in ranking.keys)),
        ]
    )
