"""Makes `deepspeed`, and any module below it, from the table of names."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from hydraspeed.dropin.imports.missing import missing
from hydraspeed.dropin.imports.names import MODULES, NAMES, VERSION
from hydraspeed.dropin.plug_ins.amending import amend_on_import

# Has a `deepspeed` for child processes, and the version for importlib.metadata.
_PATH = str(Path(__file__).with_name("_path"))


def answer_deepspeed() -> None:
    """From here on, in this process and those that it starts, whether or not the real one is installed."""
    if is_answering():
        return
    sys.meta_path.insert(0, _Finder())
    if _PATH not in sys.path:
        sys.path.insert(1, _PATH)
    inherited = [
        each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", _PATH)
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join([_PATH, *inherited])
    amend_on_import()


def is_answering() -> bool:
    """Whether the script was written for DeepSpeed, and not for `import hydraspeed`."""
    return any(isinstance(each, _Finder) for each in sys.meta_path)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "deepspeed" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class Module(ModuleType):
    """One of DeepSpeed's. Each name is imported when it is first asked for."""

    def __init__(self, name: str) -> None:
        super().__init__(name, f"hydraspeed's answer to {name}.")
        vars(self)["__all__"] = list(NAMES.get(name, ()))
        if name == "deepspeed":
            major, minor, patch = map(int, VERSION.split("."))
            vars(self).update(
                __version__=VERSION,
                version=VERSION,
                __version_major__=major,
                __version_minor__=minor,
                __version_patch__=patch,
                __git_hash__="hydraspeed",
                __git_branch__="hydraspeed",
                __file__=str(Path(_PATH, "deepspeed.py")),
            )

    def __getattr__(self, name: str) -> Any:
        full_name = f"{self.__name__}.{name}"
        if target := NAMES.get(self.__name__, {}).get(name):
            value = getattr(import_module(target.module), target.name)
        elif full_name in MODULES:
            # Without the finder, this is `import hydraspeed as deepspeed`, which must leave the real one alone.
            value = Module(full_name) if self.__spec__ is None else import_module(full_name)
        elif name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        else:
            value = missing(full_name)
        vars(self)[name] = value
        return value
