"""Takes back what a trial's script has written. Its ranks note each path before they change it."""

import builtins
import hashlib
import io
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from hydraspeed.dropin.plug_ins.amending import around
from hydraspeed.errors import TrainingError
from hydraspeed.files import append_line, cache_folder, read_lines

_WRITES = os.O_WRONLY | os.O_RDWR
# What these write is a download or a cache, which the next trial should find.
_CACHING = (
    "huggingface_hub.",
    "datasets.",
    "torchvision.datasets.",
    "torch.hub",
    "torch._inductor.",
    "triton.",
)
# For each of Python's audit events: which arguments are paths that it removes, and which it writes.
_EVENTS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "open": ((), (0,)),
    "os.mkdir": ((), (0,)),
    "os.truncate": ((), (0,)),
    "os.symlink": ((), (1,)),
    "os.link": ((), (1,)),
    "os.rename": ((0,), (1,)),
    "os.remove": ((0,), ()),
    "os.rmdir": ((0,), ()),
    "shutil.rmtree": ((0,), ()),
}


class Traces:
    def __init__(self, scratch: Path) -> None:
        """What lies in `scratch` is the trial's own."""
        self._scratch, self._journal = scratch, scratch / "traces.jsonl"
        self._free = scratch, cache_folder().parent.resolve(), *map(Path, ("/dev", "/proc", "/sys"))
        self._busy = threading.local()

    def follow(self) -> None:
        """In a rank, for the rest of its life."""
        sys.addaudithook(self._on_event)
        around(builtins, "open")(self._open)
        around(io, "open")(self._open)

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        """What is appended goes aside. Other programs may be appending too, and an undo would take their lines."""
        if "a" in mode and "+" not in mode and isinstance(file, str | os.PathLike) and Path(file).is_file():
            path = Path(file).resolve()
            if not path.is_relative_to(self._scratch) and path not in self._noted() and not _is_caching():
                file = self._scratch / "appended"
        return original(file, mode, *args, **kwargs)

    def before_writing(self, path: Any) -> None:
        """For writers in native code, of which Python knows nothing."""
        self._on_event("open", (path, None, os.O_WRONLY))

    def undo(self) -> None:
        """Once the ranks have ended."""
        for path, was_there in reversed(self._noted().items()):
            if was_there:
                # Into the same file, which others may hold open.
                if (backup := self._backup_of(path)).is_symlink() or path.is_symlink():
                    path.unlink(missing_ok=True)
                shutil.copy2(backup, path, follow_symlinks=False)
            elif path.is_symlink() or not path.is_dir():
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
            else:
                # Files by native code. A folder that no rank has noted is another job's.
                for each in [each for each in path.iterdir() if not each.is_dir()]:
                    each.unlink()
                with suppress(OSError):
                    path.rmdir()

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or getattr(self._busy, "now", False):
            return
        # With a folder's descriptor, these are the parts of an `rmtree` that has been allowed.
        is_a_part = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        if is_a_part or (event == "open" and not arguments[2] & _WRITES):
            return
        self._busy.now = True
        try:
            for places, is_removed in zip(_EVENTS[event], (True, False), strict=True):
                for each in (arguments[place] for place in places):
                    if isinstance(each, str | bytes | os.PathLike):
                        self._note(Path(os.fsdecode(each)), is_removed, follows_links=event == "open")
            if event == "os.rename" and (source := Path(os.fsdecode(arguments[0]))).is_dir():
                for folder in (each for each in source.rglob("*") if each.is_dir()):
                    self._note(Path(os.fsdecode(arguments[1]), folder.relative_to(source)), False, False)
        finally:
            self._busy.now = False

    def _note(self, path: Path, is_removed: bool, follows_links: bool) -> None:
        path = path.resolve() if follows_links else path.absolute().parent.resolve() / path.name
        if any(map(path.is_relative_to, self._free)) or "__pycache__" in path.parts or _is_caching():
            return
        with FileLock(self._scratch / "traces.lock"):
            noted, exists = self._noted(), os.path.lexists(path)
            if any(noted.get(each) is False for each in (path, *path.parents)) and exists:
                return
            if is_removed and exists and path not in noted and path.is_dir():
                raise TrainingError(
                    f"The script would remove {path}, which a trial must not. Move it aside first."
                )
            if (
                path in noted
                or (is_removed and not exists)
                or (exists and not (path.is_file() or path.is_symlink()))
            ):
                return
            if exists:
                shutil.copy2(path, self._backup_of(path), follow_symlinks=False)
            append_line(self._journal, {"path": str(path), "was_there": exists})

    def _noted(self) -> dict[Path, bool]:
        lines = read_lines(self._journal) if self._journal.exists() else ()
        return {Path(line["path"]): line["was_there"] for line in lines}

    def _backup_of(self, path: Path) -> Path:
        return self._scratch / hashlib.sha256(os.fsencode(path)).hexdigest()


def _is_caching() -> bool:
    """By the call that the script has made into such a library: `save_to_disk` and `to_json` write its own files."""
    calls = [
        frame.f_code.co_name
        for frame, _ in traceback.walk_stack(sys._getframe())
        if (frame.f_globals.get("__name__") or "").startswith(_CACHING)
        and "-packages" in frame.f_code.co_filename
    ]
    return bool(calls) and not any(each.startswith(("to_", "save_", "export")) for each in calls[-2:])
