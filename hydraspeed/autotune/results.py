"""A sweep's files, and the table that it prints."""

import re
from pathlib import Path
from typing import Any

import yaml

from hydraspeed import ownership
from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.evidence import Evidence, Result
from hydraspeed.autotune.space import Space
from hydraspeed.config.command import key_of
from hydraspeed.config.secrets import redact, scrub
from hydraspeed.files import to_json
from hydraspeed.stored import OVERLAY, OVERLAY_HEADER, TRIALS
from hydraspeed.tracking.terminal import rate


def describe(space: Space, candidate: Candidate) -> str:
    return " ".join([f"mbs {candidate.mbs} × gas {candidate.gas}", *space.overrides(candidate)[:-2]])


def trial_line(space: Space, candidate: Candidate, result: Result) -> dict[str, Any]:
    return line_of(candidate, space.overrides(candidate), result)


def line_of(candidate: Candidate, overrides: list[str], result: Result) -> dict[str, Any]:
    """The last two overrides are the sizes."""
    line = {
        "mbs": candidate.mbs,
        "gas": candidate.gas,
        "batch_size": candidate.batch_size,
        "same_gas": list(candidate.same_gas),
        "overrides": overrides,
        "status": result.status,
        "reason": result.reason and scrub(result.reason),
    }
    measured = ("samples_per_s", "peak_memory_mb", "gradient_error", "log")
    return line | {name: getattr(result, name) for name in measured if getattr(result, name) is not None}


def write_trials(folder: Path, space: Space, evidence: Evidence) -> None:
    """Written whole each time, because a later measurement may change a candidate's line."""
    verdicts = [
        (candidate, result) for candidate in space.candidates if (result := evidence.verdict(candidate))
    ]
    if verdicts:
        lines = (to_json(trial_line(space, *verdict)) + "\n" for verdict in verdicts)
        ownership.write(folder, TRIALS, "".join(lines))


def write_overlay(folder: Path, space: Space, winner: Candidate, experiment: str | None) -> None:
    """It holds no gas, so that it stays right on another number of ranks."""
    values = redact(space.settings(winner).model_dump())
    overlay: dict[str, Any] = {"defaults": []}
    for override in space.overrides(winner):
        *groups, name = key_of(override).split(".")
        if not groups and isinstance(values[name], dict):
            overlay["defaults"].append({f"override /{name}": override.partition("=")[2]})
            continue
        source, target = values, overlay
        for group in groups:
            source, target = source[group], target.setdefault(group, {})
        target[name] = source[name]
    if space.variants[winner.variant].settings.batch.undo_gas:
        overlay["batch"]["gas"] = None
    overlay["defaults"][:0] = ["_self_"] if experiment in (None, "best") else [experiment, "_self_"]
    overlay = {key: value for key, value in overlay.items() if value != ["_self_"]}
    ownership.write(folder, OVERLAY, OVERLAY_HEADER + yaml.safe_dump(overlay, sort_keys=False))


def table(lines: list[dict[str, Any]], best: dict[str, Any] | None) -> dict[str, Any]:
    """A row for each trial. Neighbours that were skipped for one reason share a row."""
    rows: list[list[str]] = []
    for line, before in zip(lines, [None, *lines], strict=False):
        variant, note = " ".join(line["overrides"][:-2]), line["reason"] or ""
        note = re.sub(r"^(predicted.*) to need .*, above", r"\1 to be above", note)
        if (
            line["status"] == "skipped"
            and before
            and [variant, "skipped", note] == [rows[-1][i] for i in (0, 4, 7)]
        ):
            for column, key in enumerate(("mbs", "gas", "batch_size"), 1):
                first = rows[-1][column].partition("..")[0]
                rows[-1][column] = first if first == str(line[key]) else f"{first}..{line[key]}"
            continue
        first, last = line["same_gas"]
        if line["status"] == "ok":
            notes = ["winner"] if line == best else []
            if last > first:
                notes.append(f"stands for {first}..{last}, which need the same gas")
            note = "; ".join(notes)
        elif "log" in line:
            note += f" (see {line['log']})"
        figures = [
            rate(line["samples_per_s"]) if "samples_per_s" in line else "",
            f"{line['peak_memory_mb']:,.0f}" if "peak_memory_mb" in line else "",
        ]
        rows.append(
            [
                variant,
                str(line["mbs"]),
                str(line["gas"]),
                str(line["batch_size"]),
                line["status"],
                *figures,
                note,
            ]
        )
    columns = ["variant", "mbs", "gas", "batch", "status", "samples/s", "peak MB", "note"]
    start = 0 if any(row[0] for row in rows) else 1
    return {"columns": columns[start:], "rows": [row[start:] for row in rows]}
