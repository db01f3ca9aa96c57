"""Makes this process a rank, and runs the script in it."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from hydraspeed.comm.discovery import adopt_place
from hydraspeed.dropin.imports.finder import answer_deepspeed
from hydraspeed.dropin.launcher.ranks import free_port, place_of
from hydraspeed.errors import ConfigError


def take_place() -> None:
    """Scripts read a launcher's variables long before they call DeepSpeed."""
    adopt_place(None, needs_address=True)
    if "RANK" not in os.environ and os.environ.get("WORLD_SIZE", "1") == "1":
        os.environ.update(place_of(0, 1, free_port()))
    # The names that only DeepSpeed's launcher has.
    for theirs, torchruns in (("LOCAL_SIZE", "LOCAL_WORLD_SIZE"), ("CROSS_RANK", "GROUP_RANK")):
        if torchruns in os.environ:
            os.environ.setdefault(theirs, os.environ[torchruns])


def run_as_main(command: Sequence[str], is_module: bool) -> int:
    """As Python does. Its `sys.exit` goes through."""
    sys.argv = list(command)
    folder = Path.cwd() if is_module else Path(command[0]).resolve().parent
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(folder)]
    answer_deepspeed()
    if is_module:
        _require_module(command[0])
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            # runpy would take `__main__` away again before the script's exit handlers run.
            path = Path(command[0]).absolute()
            module = sys.modules["__main__"] = ModuleType("__main__")
            module.__file__, module.__loader__ = str(path), SourceFileLoader("__main__", str(path))
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        assert error.__traceback__ is not None
        error.__traceback__ = error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _require_module(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")) or not find_spec(name.partition(".")[0]):
        raise ConfigError(f"--module: there is no module {name!r:.200}")
