"""Stands for a name of DeepSpeed's that we lack, and fails when it is used.

Scripts import much that they never run. So this is a class: it can be imported, annotated with, subclassed and
asked about in `isinstance`, whose answer is rightly no.
"""

from abc import ABCMeta
from functools import cache
from typing import Any, NoReturn

from hydraspeed.dropin.imports.names import advice_for
from hydraspeed.dropin.plug_ins.versions import require_supported_caller
from hydraspeed.errors import ConfigError


class _Missing(ABCMeta):
    _stands_for: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(cls)

    def __getattr__(cls, name: str) -> Any:
        # Python and its libraries probe classes for private names.
        if name.startswith("_") or not _is_deepspeeds(cls):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return missing(f"{cls._stands_for}.{name}")

    def __setattr__(cls, name: str, value: Any) -> None:
        # A patch of DeepSpeed's own code would have no effect.
        if _is_deepspeeds(cls) and not name.startswith("_abc_") and name != "__abstractmethods__":
            _refuse(cls)
        super().__setattr__(name, value)

    def __bool__(cls) -> bool:
        return _refuse(cls) if _is_deepspeeds(cls) else True

    def __iter__(cls) -> NoReturn:
        _refuse(cls)

    def __getitem__(cls, key: object) -> NoReturn:
        _refuse(cls)

    def __str__(cls) -> str:
        return _refuse(cls) if _is_deepspeeds(cls) else repr(cls)


@cache
def missing(name: str) -> type:
    module, _, last = name.rpartition(".")
    return _Missing(last, (), {"_stands_for": name, "__module__": module})


def _is_deepspeeds(cls: _Missing) -> bool:
    """Not a script's subclass."""
    return "_stands_for" in vars(cls)


def _refuse(cls: _Missing) -> NoReturn:
    require_supported_caller()
    raise ConfigError(f"{cls._stands_for} is outside hydraspeed's drop-in. {advice_for(cls._stands_for)}")
