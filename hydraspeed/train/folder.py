"""An output folder's record of which experiment it holds, so that only the same one goes on there."""

import hashlib
import json
import shutil
import subprocess
import uuid
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from hydraspeed import ownership
from hydraspeed.config import secrets
from hydraspeed.config.given_task import MARK
from hydraspeed.config.identity import what_is_computed
from hydraspeed.config.schema import Settings
from hydraspeed.disk import exists_now, when_there_is_room
from hydraspeed.errors import ConfigError
from hydraspeed.files import json_file
from hydraspeed.launch.outcome import Outcome
from hydraspeed.migrations import read_stored
from hydraspeed.stored import (
    CONFIG,
    EARLIER,
    FORMAT,
    JOURNAL,
    LATEST,
    METRICS,
    OVERLAY,
    RECORD,
    REFERENCE,
    REPORT,
    SUMMARY,
    TABLES,
    TASK,
    TASK_HEADER,
    TRIALS,
    flatten,
)
from hydraspeed.tracking.events import Events
from hydraspeed.tracking.wandb_run import WandbRun

_RESULTS = (METRICS, TRIALS, "checkpoints")
_REWRITTEN = (RECORD, CONFIG, SUMMARY, TASK)
_FILES = {"run": (METRICS, TABLES, REFERENCE), "sweep": (TRIALS, OVERLAY, JOURNAL)}


def experiment_of(settings: Settings, ranks: int) -> dict[str, Any]:
    """The settings that decide what is computed. The rest decide only how, and may change on resuming."""
    values = what_is_computed(settings.model_dump())
    return values | {"batch": values["batch"] | {"size": settings.batch.plan(ranks).size}}


def as_stored(identity: Mapping[str, Any]) -> dict[str, Any]:
    return {key: secrets.comparable(key, value) for key, value in _flat(identity).items()}


def _flat(identity: Mapping[str, Any]) -> dict[str, Any]:
    """As it will come back from strict JSON."""
    text = json.dumps(dict(flatten(identity)), default=str)
    return dict(json.loads(text, parse_constant=str))


def differences(
    then: Mapping[str, Any], identity: Mapping[str, Any], unless: Container[str] = ()
) -> list[str]:
    """Between a stored identity and today's."""
    now = _flat(identity)
    return [
        f"{key} was {then.get(key)!r}, and is now {secrets.comparable(key, now.get(key))!r}"
        for key in {**then, **now}
        if key not in unless and not secrets.is_same(key, then.get(key), now.get(key))
    ]


def holds(folder: Path, identity: Mapping[str, Any]) -> bool:
    """Whether the folder's record is of this experiment."""
    record = read_record(folder)
    return bool(record) and not differences(record["identity"], identity)


def read_record(folder: Path) -> dict[str, Any]:
    return read_stored(folder / RECORD)


def stored_pass_size(folder: Path) -> int | None:
    return read_record(folder).get("pass_size") if has_results(folder) else None


def require_ours(folder: Path, kind: str) -> None:
    """Refuse a folder in which a run or a sweep would write over the user's files."""
    ownership.require_ours(folder, RECORD, CONFIG, SUMMARY, REPORT, *_FILES[kind])
    ownership.require_ours(folder / "checkpoints", LATEST)
    ownership.require_own_logs(folder)


def check(folder: Path, kind: str, identity: Mapping[str, Any], unless: Container[str] = ()) -> None:
    """Refuse a folder that holds anything but this experiment, `unless` in these keys. Writes nothing."""
    require_ours(folder, kind)
    if MARK in identity["task"]:
        ownership.require_ours(folder, TASK)
    record = read_record(folder)
    if not record:
        for name in (*_RESULTS, f"0/{RECORD}"):
            if (folder / name).exists():
                raise ConfigError(
                    f"output_dir: {folder} holds a {name} that is not this {kind}'s. Choose another."
                )
        return
    if not has_results(folder) and record["kind"] != "multirun":
        return  # An attempt that never got going binds nobody.
    if record["kind"] != kind:
        raise ConfigError(f"output_dir: {folder} holds a {record['kind']}, not a {kind}. Choose another.")
    if changes := differences(record["identity"], identity, unless):
        raise ConfigError(
            f"output_dir: {folder} holds another experiment, so it was left as it is:\n"
            + "".join(f"  {change}\n" for change in changes[:12])
            + "Undo the change to resume it, or choose a new output_dir."
        )


def check_unused(folder: Path) -> None:
    """For a run whose settings a sweep has yet to find."""
    require_ours(folder, "run")
    if name := next((name for name in _RESULTS if (folder / name).exists()), None):
        raise ConfigError(f"output_dir: {folder} holds a {name} that is not this sweep's. Choose another.")


def begin(
    folder: Path,
    kind: str,
    identity: Mapping[str, Any],
    settings: Settings,
    labels: Mapping[str, str] | None = None,
    overridden: Iterable[str] = (),
) -> str | None:
    """Record this attempt, with the `labels` that W&B gets by default, and the keys that a resume is to keep.

    Returns a warning if the user's code has changed since the last one.
    """
    record, code = read_record(folder), code_version()
    earlier = record.get("code")
    if has_results(folder):
        _keep_earlier(folder, [name for name in _REWRITTEN if name != TASK or settings.given_task])
    identity = as_stored(identity)
    run_id = record.get("id") or uuid.uuid4().hex[:12]
    # One job of a multirun may be resumed alone.
    labels = labels or record.get("labels")
    overridden = sorted({*overridden, *(record.get("overridden", ()) if has_results(folder) else ())})
    revision = (has_results(folder) and record.get("revision")) or (
        settings.revision and settings.revision._asdict()
    )
    record = {"format": FORMAT, "kind": kind, "id": run_id, "code": code, "identity": identity}
    record |= {"labels": labels} if labels else {}
    record |= {"revision": revision} if revision else {}
    record |= {"overridden": overridden} if overridden else {}
    record |= {"pass_size": size} if (size := stored_pass_size(folder)) else {}
    secrets.keep(settings.model_dump(), run_id)
    _write(folder, record, settings)
    if settings.given_task is not None and settings.given_task.pickled is not None:
        ownership.write(folder, TASK, TASK_HEADER + settings.given_task.pickled)
    (folder / "logs").mkdir(exist_ok=True)
    ownership.remove(folder, SUMMARY)
    if earlier and earlier != code:
        return (
            f"This {kind} last ran on other code: git commit {_describe(earlier)}, and now {_describe(code)}."
        )
    return None


def amend(folder: Path, identity: Mapping[str, Any], settings: Settings) -> None:
    """With values that only the ranks could settle."""
    _write(folder, read_record(folder) | {"identity": as_stored(identity)}, settings)


def _write(folder: Path, record: dict[str, Any], settings: Settings) -> None:
    config = yaml.dump(
        secrets.redact(settings.model_dump()), Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
    )
    # A record proves that the config is ours, and must never claim a later format than the config has.
    for name in (CONFIG, RECORD) if (folder / RECORD).exists() else (RECORD, CONFIG):
        ownership.write(folder, name, config if name == CONFIG else json_file(record))


def has_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RESULTS)


def _keep_earlier(folder: Path, names: list[str]) -> None:
    """Only the ranks can refuse changed data or a changed model, and by then `begin` has written."""
    (folder / EARLIER).mkdir(parents=True, exist_ok=True)
    for name in names:
        if (folder / name).exists() and not (folder / EARLIER / name).exists():
            when_there_is_room(partial(shutil.copy2, folder / name, folder / EARLIER / ".copy"))
            (folder / EARLIER / ".copy").replace(folder / EARLIER / name)


def forget_earlier(folder: Path) -> None:
    """This attempt has got going."""
    if exists_now(folder / EARLIER):
        for name in _REWRITTEN:
            (folder / EARLIER / name).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / EARLIER).rmdir()


def undo_begin(folder: Path, outcome: Outcome) -> bool:
    """After a refusal, put the folder back as it was, unless this attempt has got going. Returns whether it did."""
    kept = [name for name in _REWRITTEN if outcome.kind == "refused" and exists_now(folder / EARLIER / name)]
    ownership.require_ours(folder, *kept)
    for name in kept:
        (folder / EARLIER / name).replace(folder / name)
    forget_earlier(folder)
    return bool(kept)


def wandb_run_of(folder: Path, settings: Settings, events: Events, group: str | None = None) -> WandbRun:
    """The folder's own run, under one id however often it resumes. A sweep's id is also its group."""
    record = read_record(folder)
    identity = {
        "id": record["id"],
        "name": "/".join(folder.parts[-2:]),
        "job_type": record["kind"],
        "group": group,
        **record.get("labels", {}),
    }
    return WandbRun(settings.wandb, folder, events, config=secrets.redact(settings.model_dump()), **identity)


def finish(folder: Path, events: Events) -> None:
    """A page that cannot be written is no reason to fail a run."""
    from hydraspeed.report.page import write_report

    if any((folder / name).exists() for name in (METRICS, TRIALS)):
        try:
            write_report(folder)
        except (ConfigError, OSError) as error:
            events.warn(f"report.html could not be written: {error}")


@cache
def code_version() -> dict[str, str | None] | None:
    """The working directory's git commit, and a digest of what is changed but not committed."""
    with suppress(OSError, subprocess.SubprocessError):
        commit, changes = (
            subprocess.run(["git", *arguments], capture_output=True, check=True, timeout=10).stdout
            for arguments in (["rev-parse", "HEAD"], ["diff", "--no-ext-diff", "HEAD"])
        )
        return {
            "commit": commit.decode().strip(),
            "changes": hashlib.sha256(changes).hexdigest() if changes else None,
        }
    return None


def _describe(code: Mapping[str, Any] | None) -> str:
    if code is None:
        return "outside any git repository"
    return str(
        code["commit"][:10]
        + (f" with uncommitted changes ({code['changes'][:6]})" if code["changes"] else "")
    )
