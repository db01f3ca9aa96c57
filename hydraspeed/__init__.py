"""Distributed PyTorch training in which how a step is executed never changes what it computes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydraspeed.engine.api import initialize

__all__ = ["initialize"]


def __getattr__(name: str) -> Any:
    # Deferred, so that `--help` and the config check do not wait for torch.
    if name in __all__:
        return getattr(import_module("hydraspeed.engine.api"), name)
    if name == "autotune":
        return import_module("hydraspeed.autotune")
    if name == "__version__":
        return import_module("importlib.metadata").version("hydraspeed")
    raise AttributeError(f"module 'hydraspeed' has no attribute {name!r}")
