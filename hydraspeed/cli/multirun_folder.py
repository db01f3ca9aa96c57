"""A multirun's own folder: the record of its jobs, and at the end their ranking."""

import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydraspeed import ownership
from hydraspeed.cli import invocation
from hydraspeed.config.command import key_of
from hydraspeed.errors import ConfigError
from hydraspeed.files import json_file
from hydraspeed.report.page import write_report
from hydraspeed.report.ranking import Ranking
from hydraspeed.report.run_view import steps_of
from hydraspeed.stored import FORMAT, RECORD, REPORT, SUMMARY
from hydraspeed.tracking.terminal import Terminal, complain, say
from hydraspeed.train.folder import has_results, read_record

_MOST_ROWS = 20


def wandb_group(folder: Path) -> str:
    return f"{'/'.join(folder.parts[-2:])[-100:]}-{zlib.crc32(bytes(folder)) % 2**16:04x}"


def check(folder: Path, finished: Mapping[str, list[str]]) -> None:
    """`finished` are the swept overrides of the jobs that will not run again. Writes nothing."""
    ownership.require_ours(folder, RECORD, SUMMARY, REPORT)
    if (kind := read_record(folder).get("kind", "multirun")) != "multirun" and has_results(folder):
        raise ConfigError(f"output_dir: {folder} holds a {kind}, not a multirun. Choose another.")
    stored = read_record(folder).get("jobs", {})
    for name in sorted(finished.keys() & stored.keys()):
        now = {key_of(each): each for each in finished[name]}
        for then in stored[name]:
            if now.get(key_of(then), then) != then:
                raise ConfigError(
                    f"output_dir: job {name} in {folder} has finished with {then}, and would be ranked as "
                    f"{now[key_of(then)]}. Add new values at the end, or choose a new output_dir."
                )


def begin(folder: Path, jobs: Mapping[str, list[str]], identity: Mapping[str, Any]) -> None:
    """`jobs` are the swept overrides by folder. A sweeper may hand them over a few at a time."""
    earlier = read_record(folder)
    record = {
        "format": FORMAT,
        "kind": "multirun",
        "id": earlier.get("id") or uuid.uuid4().hex[:12],
        "identity": identity,
        "jobs": ({} if "0" in jobs else earlier.get("jobs", {})) | dict(jobs),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ownership.write(folder, RECORD, json_file(record))
        ownership.remove(folder, SUMMARY)
    except OSError as error:
        raise ConfigError(f"output_dir: cannot write to {folder}: {error.strerror}.") from None


def conclude(folder: Path) -> Ranking:
    ranking = Ranking(folder)
    if any(job.run.metrics for job in ranking.jobs):
        _show(ranking)
    try:
        ownership.write(folder, SUMMARY, json_file(ranking.summary()))
        say(f"All jobs side by side: {write_report(folder)}")
    except OSError as error:
        raise ConfigError(f"Cannot write {folder / SUMMARY}: {error.strerror}.") from None
    has_failed = any(job.status == "failed" for job in ranking.jobs)
    if ranking.status == "stopped" or (has_failed and not (ranking.halving and ranking.winner)):
        complain(f"To resume all jobs that are not finished:\n  {invocation.current().into(folder)}", "")
    return ranking


def _show(ranking: Ranking) -> None:
    has_seeds = any(len(each.jobs) > 1 for each in ranking.settings)
    value = ranking.monitor + " (mean ± std over seeds)" * has_seeds
    rows = [
        [
            place,
            " ".join(each.overrides) or "as configured",
            each.value_text,
            each.status,
            steps_of(each.jobs[0].run) if each.jobs[0].run.metrics else "",
            ",".join(job.name for job in each.jobs),
        ]
        for place, each in enumerate(ranking.ranked[:_MOST_ROWS], 1)
    ]
    say("")
    columns = ["", "settings", value, "status", "steps", "jobs" if has_seeds else "job"]
    Terminal().show({"kind": "table", "columns": columns, "rows": rows})
    if left_out := len(ranking.ranked[_MOST_ROWS:]):
        say(f"and {left_out} more, in {SUMMARY}")
    for warning in ranking.warnings:
        say(f"Warning: {warning}", "yellow")
    if (winner := ranking.winner) is None:
        say(f"No winner: {ranking.why_no_winner}.")
        return
    (step, best), extreme = winner.result, "lowest" if ranking.mode == "min" else "highest"
    say(
        f"Winner: job {winner.name}, {' '.join(winner.overrides) or 'as configured'}, with the {extreme} "
        f"{ranking.monitor}, {best:#.5g} after step {step}.",
        "bold",
    )
    say("export, eval and init.path take it from the multirun's folder.")
