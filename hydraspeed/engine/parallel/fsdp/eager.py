"""Keeps torch.compile out of stage 3's own code, when a script compiles the whole engine."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


def eager_around_the_model(function: F) -> F:
    """What the function calls is still compiled."""
    return cast(F, torch.compiler.disable(function, recursive=False))
