"""The one rule for users' folders: hydraspeed replaces or deletes only what it can prove that it wrote.

The proof is a file's own content, so that it also holds for folders that were copied, or written by an earlier
release. Files that users may have copied or imitated also need their folder's run.json.
"""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any

from hydraspeed.errors import ConfigError
from hydraspeed.files import parse_line, write_whole
from hydraspeed.stored import (
    CHOICE,
    CONFIG,
    EARLIER,
    JOURNAL,
    LATEST,
    MANIFEST,
    METRICS,
    OVERLAY,
    OVERLAY_HEADER,
    RECORD,
    REFERENCE,
    REFERENCE_MARK,
    REPORT,
    SUMMARY,
    TABLES,
    TASK,
    TASK_HEADER,
    TRIALS,
    eval_logs,
    predictions_file,
    scores_file,
)

_LONGEST_PROOF = 1 << 24
_LOGS = (
    "logs/events.jsonl",
    "logs/rank-*.log",
    "logs/trace-rank-*.json",
    "logs/slurm/job.json",
    EARLIER,
)
_CHECKPOINT_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|values\.pt|\.?manifest\.json(\.\w+)?")
# Format 1's first release had no random part.
_WORK_FOLDER = re.compile(r"\.(?P<tag>.+?)(\.[0-9a-f]{32})?\.(?P<purpose>partial|replaced|pruned)")


def _start_of(path: Path, length: int = _LONGEST_PROOF) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(length)
    return b"\0"


def _object_in(path: Path, *keys: str) -> dict[str, Any]:
    """The file's JSON object, if it has a format number and these keys."""
    values = parse_line(_start_of(path)) or {}
    return values if type(values.get("format")) is int and values.keys() >= set(keys) else {}


def has_record(folder: Path) -> bool:
    return bool(_object_in(folder / RECORD, "kind", "id", "identity"))


def _holds_lines_with(key: str, path: Path) -> bool:
    *whole, rest = _start_of(path, 1 << 20).split(b"\n")
    # A kill may have cut the only line short.
    return any(key in (parse_line(line) or {}) for line in whole) or (
        not whole and f'{{"{key}": '.encode().startswith(rest[: len(key) + 4])
    )


def _names_a_checkpoint(path: Path) -> bool:
    """DeepSpeed's `latest` passes too, as it is the same pointer. So does one whose checkpoint was deleted."""
    name = _start_of(path, 300).decode(errors="replace")
    if re.fullmatch(r"[^/\0\s]{1,255}", name):
        return True
    folder = path.parent / name.strip()
    with suppress(OSError, ValueError):
        return bool(checkpoint_files(folder)) or any(folder.glob("*model_states.pt"))
    return False


def _receipts(folder: Path, split: str) -> Path:
    """Predictions may hold anything, so their proof is a checksum that we have noted."""
    return folder / eval_logs(split) / "predictions.sha256"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_a_receipt(path: Path, folder: Path) -> bool:
    return _checksum(path).encode() in _start_of(
        _receipts(folder, path.name.removesuffix(".predictions.jsonl"))
    )


# By a pattern for a file's name within its folder. Each takes the file and the folder.
_PROOFS: dict[str, Callable[[Path, Path], object]] = {
    RECORD: lambda path, folder: has_record(folder),
    CONFIG: lambda path, folder: (
        has_record(folder)
        and len(re.findall(rb"^(?:output_dir|autotune|comm):", _start_of(path), re.MULTILINE)) == 3
    ),
    SUMMARY: lambda path, folder: has_record(folder) and _object_in(path, "status"),
    METRICS: lambda path, folder: has_record(folder) and _holds_lines_with("step", path),
    TABLES: lambda path, folder: has_record(folder) and _holds_lines_with("step", path),
    TRIALS: lambda path, folder: has_record(folder) and _holds_lines_with("mbs", path),
    OVERLAY: lambda path, folder: has_record(folder) and _start_of(path).startswith(OVERLAY_HEADER.encode()),
    JOURNAL: lambda path, folder: has_record(folder),
    CHOICE: lambda path, folder: _object_in(path, "mbs", "conditions"),
    REPORT: lambda path, folder: re.match(
        rb"<!doctype html>\n.*<title>[^<]* - hydraspeed</title><style>", _start_of(path, 1 << 12), re.DOTALL
    ),
    TASK: lambda path, folder: has_record(folder) and _start_of(path, len(TASK_HEADER)) == TASK_HEADER,
    REFERENCE: lambda path, folder: json.dumps(REFERENCE_MARK)[1:-1].encode() in _start_of(path, 100),
    scores_file("*"): lambda path, folder: has_record(folder) and _object_in(path, "step"),
    predictions_file("*"): _has_a_receipt,
    LATEST: lambda path, folder: _names_a_checkpoint(path),
}


def require_ours(folder: Path, *names: str) -> None:
    """Refuse if any of these files is there and is not ours."""
    for name in names:
        path = folder / name
        proof = _PROOFS.get(name) or next(
            each for pattern, each in _PROOFS.items() if fnmatchcase(name, pattern)
        )
        if path.is_symlink() or (path.exists() and not (path.is_file() and proof(path, folder))):
            raise _not_ours(path)
        if path.parent != folder and path.parent.exists() and not path.parent.is_dir():
            raise _not_ours(path.parent)


def require_own_logs(folder: Path) -> None:
    if not has_record(folder):
        for pattern in _LOGS:
            if path := next(folder.glob(pattern), None):
                raise _not_ours(path)


def _not_ours(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is in the way, and hydraspeed cannot tell that it wrote it, so it was left as it is. "
        "Move it, or choose another folder."
    )


def write(folder: Path, name: str, content: str | bytes) -> None:
    require_ours(folder, name)
    # An object's pickle holds all its attributes.
    write_whole(folder / name, content, private=name == TASK)


def remove(folder: Path, name: str) -> None:
    require_ours(folder, name)
    (folder / name).unlink(missing_ok=True)


def replace_predictions(folder: Path, split: str, new: Path | None) -> None:
    remove(folder, predictions_file(split))
    if new is not None:
        write_whole(_receipts(folder, split), _checksum(new))
        (folder / predictions_file(split)).parent.mkdir(exist_ok=True)
        shutil.move(new, folder / predictions_file(split))


def checkpoint_files(folder: Path) -> set[str]:
    """The names that our manifest vouches for; none if the folder has no such manifest."""
    listed = {} if folder.is_symlink() else _object_in(folder / MANIFEST, "files").get("files")
    if not isinstance(listed, dict) or ".metadata" not in listed:
        return set()
    return {MANIFEST, *filter(_CHECKPOINT_FILE.fullmatch, listed)}


def holds_only_users_files(folder: Path) -> bool:
    """As a checkpoint's folder does once it has been pruned, if the user had put something there."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else [""]
    return bool(names) and not any(map(_CHECKPOINT_FILE.fullmatch, names))


def work_folder(folder: Path, purpose: str) -> Path:
    """A hidden name that was never used, so that no other host has an older folder cached under it."""
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.{purpose}")


def require_replaceable(folder: Path) -> None:
    if folder.is_symlink() or folder.is_file():
        raise _not_ours(folder)
    if folder.exists() and not checkpoint_files(folder) and (path := next(folder.iterdir(), None)):
        raise _not_ours(path)


def replace_checkpoint(folder: Path, new: Path) -> None:
    """Give `new` the folder's name. What the user has added to the folder is in it afterwards too."""
    require_replaceable(folder)
    if folder.exists():
        if in_the_way := next((each for each in _users_files(folder) if (new / each.name).exists()), None):
            raise _not_ours(in_the_way)
        folder.rename(work_folder(folder, "replaced"))
    new.rename(folder)


def remove_checkpoint(folder: Path) -> None:
    """What the user has added stays where it is."""
    if not (names := checkpoint_files(folder)):
        return
    if not _users_files(folder):
        # So that a kill in mid-deletion leaves nothing that looks like a checkpoint.
        folder = folder.rename(work_folder(folder, "pruned"))
    _remove_files(folder, names)


def set_aside(folder: Path, prefix: str) -> None:
    names = (f"{prefix}{'' if number == 1 else f'{number}-'}{folder.name}" for number in count(1))
    folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))


def clear_work_folders(parent: Path, tags: str) -> None:
    """Finish what saves have left half done, also after a kill. `tags` is a pattern for their names."""
    for work in list(parent.glob(".*")):
        match = _WORK_FOLDER.fullmatch(work.name)
        if not match or not re.fullmatch(tags, match["tag"]) or work.is_symlink() or not work.is_dir():
            continue
        folder = parent / match["tag"]
        with suppress(OSError):  # What cannot go now goes with a later save.
            if match["purpose"] == "replaced" and checkpoint_files(work):
                if not folder.exists():
                    work.rename(folder)
                    continue
                for path in _users_files(work):
                    if not (folder / path.name).exists():
                        path.rename(folder / path.name)
                _remove_files(work, checkpoint_files(work))
            else:
                _remove_files(
                    work, set(filter(_CHECKPOINT_FILE.fullmatch, (path.name for path in work.iterdir())))
                )


def _users_files(folder: Path) -> list[Path]:
    ours = checkpoint_files(folder)
    return [path for path in folder.iterdir() if path.name not in ours]


def _remove_files(folder: Path, names: set[str]) -> None:
    with suppress(OSError):
        # The manifest last, since it is the proof for the others.
        for name in sorted(names, key=MANIFEST.__eq__):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
