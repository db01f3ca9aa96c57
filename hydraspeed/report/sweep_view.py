"""A sweep's part of the page: what won, by how much, and why nothing else did."""

from typing import Any

from hydraspeed.report.charts import Trace, chart, label, stroke
from hydraspeed.report.markup import (
    MISSING,
    Html,
    badge,
    card,
    cards,
    config_table,
    figure,
    grid,
    heading,
    join,
    section,
    table,
    tag,
)
from hydraspeed.report.records import Sweep, Trial, number

_MARKERS = {
    "best": {"symbol": "star", "size": 15, "color": "#f5b400", "line": {"width": 1, "color": "#1c2433"}},
    "configured": {"symbol": "circle-open", "size": 17, "color": "#1c2433"},
    "refused": {"symbol": "x", "size": 9, "color": "#c62828"},
}


def sweep_view(sweep: Sweep, title: str) -> Html:
    measured = sum(trial.get("status") != "skipped" for trial in sweep.trials)
    facts = {
        "task": str(sweep.config.get("task._target_", MISSING)).rpartition(".")[2],
        "ranks": figure(sweep.summary.get("world_size")),
        "tried": figure(measured),
        "skipped": figure(len(sweep.trials) - measured),
    }
    limit = number(sweep.summary.get("memory_limit_mb", sweep.config.get("autotune.memory_limit_mb")))
    charts = grid(
        _against_mbs(sweep, "Throughput, samples/s", "samples_per_s"),
        _against_mbs(sweep, "Peak memory of a rank, MB", "peak_memory_mb", limit),
    )
    return join(
        [
            heading(title, sweep, facts),
            _winner(sweep, limit),
            section("Speed and memory", charts),
            section("Candidates", _candidates(sweep)),
            config_table(sweep),
        ]
    )


def _variant(trial: Trial) -> str:
    return " ".join(each for each in map(str, trial.get("overrides") or []) if not each.startswith("batch."))


def _describe(trial: Trial) -> str:
    return f"mbs {figure(trial.get('mbs'))} × gas {figure(trial.get('gas'))}"


def _winner(sweep: Sweep, limit: float | None) -> Html:
    best = sweep.summary.get("best")
    if not best:
        if sweep.status == "failed":
            return cards(card("Winner", "None", "The sweep failed before it found one."))
        return cards(card("Winner", "None yet", "The same command resumes the sweep."))
    detail = f"{figure(best.get('samples_per_s'))} samples/s at batch {figure(best.get('batch_size'))}"
    room = f"For each rank, of {figure(limit)} MB allowed." if limit else "For each rank."
    speeds = [
        number(trial.get("samples_per_s")) or 0 for trial in sweep.trials if trial.get("status") == "ok"
    ]
    if max(speeds, default=0) > (number(best.get("samples_per_s")) or 0):
        room += " Of those that tie for speed, it needs the least."
    lead = cards(
        card("Winner", _describe(best), ", with ".join(filter(None, [detail, _variant(best)])) + "."),
        card("Gain over the configured setting", *_gain(best, sweep.summary.get("configured"))),
        card("Peak memory", f"{figure(best.get('peak_memory_mb'))} MB", room),
    )
    command = sweep.summary.get("command")
    return join(
        [
            lead,
            tag("div", tag("code", str(command)), tag("button", "Copy"), style="command") if command else "",
        ]
    )


def _gain(best: Trial, configured: Trial | None) -> tuple[str, str]:
    if not configured:
        return MISSING, "The configured setting was not among the candidates."
    if configured.get("overrides") == best.get("overrides"):
        return "None", "The configured setting is the winner."
    name = f"{_describe(configured)} {_variant(configured)}".strip()
    before, after = number(configured.get("samples_per_s")), number(best.get("samples_per_s"))
    outcome = f"{configured.get('status')}: {configured.get('reason')}"
    if not before or not after:
        return "Not measured", f"{name} ended as {outcome}"
    refusal = "" if configured.get("status") == "ok" else f" It ended as {outcome}"
    return f"{after / before:.2f}×", f"{name} gave {figure(before)} samples/s.{refusal}"


def _against_mbs(sweep: Sweep, title: str, key: str, limit: float | None = None) -> Html:
    def points(name: str, trials: list[Trial], **look: Any) -> list[Trace]:
        shown = sorted((each for each in trials if number(each.get(key))), key=lambda each: each["mbs"])
        x, y = ([each[axis] for each in shown] for axis in ("mbs", key))
        return [{"name": label(name), "x": x, "y": y, **look}] if shown else []

    worked = [trial for trial in sweep.trials if trial.get("status") == "ok"]
    traces = []
    for index, variant in enumerate(dict.fromkeys(map(_variant, sweep.trials))):
        trials = [trial for trial in worked if _variant(trial) == variant]
        traces += points(variant or "measured", trials, mode="lines+markers", line=stroke(index))
    refused = [trial for trial in sweep.trials if trial.get("status") != "ok"]
    traces += points("ruled out", refused, mode="markers", marker=_MARKERS["refused"])
    for name, role in (("configured", "configured"), ("winner", "best")):
        traces += points(name, [sweep.summary.get(role) or {}], mode="markers", marker=_MARKERS[role])
    sizes = sorted({size for trace in traces for size in trace["x"]})
    if traces and limit:
        highest = max(value for trace in traces for value in trace["y"])
        line = {"name": f"limit, {figure(limit)} MB", "mode": "lines", "hoverinfo": "skip"}
        line_look = {"color": "#c62828", "dash": "dash", "width": 1.5}
        # A limit far above would flatten the curves, so it then waits in the legend for a click.
        visible = limit <= 2 * highest or "legendonly"
        ends = [sizes[0] / 1.15, sizes[-1] * 1.15]
        traces.append({**line, "x": ends, "y": [limit, limit], "line": line_look, "visible": visible})
    ticks = sizes[:1]
    for size in sizes:
        if size / ticks[-1] > (sizes[-1] / sizes[0]) ** (1 / 16):
            ticks.append(size)
    xaxis = {"title": {"text": "micro-batch size (mbs)"}, "type": "log", "tickvals": ticks}
    # Most of the memory is the same at every size, and would hide the part that is not.
    yaxis = {"rangemode": "normal" if key == "peak_memory_mb" else "tozero"}
    return chart(title, traces, xaxis=xaxis, yaxis=yaxis, showlegend=True)


def _candidates(sweep: Sweep) -> Html:
    rows = []
    for trial in sweep.trials:
        notes = [str(trial["reason"])] if trial.get("reason") else []
        if trial == sweep.summary.get("configured"):
            notes.insert(0, "configured")
        first, last = trial.get("same_gas") or (0, 0)
        if last > first:
            notes.append(f"stands for mbs {first} to {last}, which need the same gas")
        if trial.get("log"):
            notes.append(f"see {trial['log']}")
        rows.append(
            [
                _variant(trial),
                *(figure(trial.get(key)) for key in ("mbs", "gas", "batch_size")),
                badge("winner" if trial == sweep.summary.get("best") else str(trial.get("status"))),
                *(figure(trial.get(key)) for key in ("samples_per_s", "peak_memory_mb")),
                "; ".join(notes),
            ]
        )
    columns = ["variant", "mbs", "gas", "batch", "status", "samples/s", "peak MB", "note"]
    start = 0 if any(row[0] for row in rows) else 1
    return table(columns[start:], [row[start:] for row in rows])
