"""A tensor in a gradient's place, which tells its owner how it is about to be used."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from hydraspeed.engine.implicit.operations import describes, name_of, writes
from hydraspeed.engine.parameters import Entry
from hydraspeed.private.torch import tree_leaves, tree_map_only, without_subclasses


class Use(Enum):
    # These commute with averaging, so a rank may apply them to its own part.
    SCALE = auto()
    SCALED_COPY = auto()
    INDEX = auto()
    READ = auto()
    # How torch.nn.utils.clip_grad_norm_ begins.
    NORM = auto()
    WRITE = auto()


class LazyGrad(Tensor):
    before_use: Callable[["LazyGrad", Use], bool]
    entry: Entry
    # What it covers, and that tensor's version. After the first use, the mean.
    covered: Tensor | None
    seen_version: int

    @classmethod
    def of(cls, entry: Entry, covered: Tensor | None, values: Tensor, before_use: Any) -> "LazyGrad":
        """`before_use` returns whether the use is to act on this rank's own part."""
        lazy_grad = values.as_subclass(cls)
        lazy_grad.before_use, lazy_grad.entry, lazy_grad.covered = before_use, entry, covered
        lazy_grad.seen_version = 0 if covered is None else covered._version
        return lazy_grad

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in ("data.__get__", "detach", "detach_"):
            return args[0]
        first, *others = lazy_grads = [
            each for each in tree_leaves((args, kwargs)) if isinstance(each, LazyGrad)
        ]
        if describes(func):
            with without_subclasses():
                return func(first if first.covered is None else first.covered, *args[1:], **kwargs)
        use = _use_of(func, args, kwargs, is_alone=not others)
        targets = {id(each) for each in tree_leaves((args[:1], kwargs.get("out")))}
        for lazy_grad in lazy_grads:
            is_local = lazy_grad.before_use(
                lazy_grad, Use.READ if use is Use.WRITE and id(lazy_grad) not in targets else use
            )
        args, kwargs = tree_map_only(LazyGrad, LazyGrad._values, (args, kwargs))
        result = func(*args, **kwargs)
        if not is_local:
            return result
        if use is Use.SCALE and first.covered is not None:
            first.seen_version = first.covered._version
        # What comes of a rank's own part is one too, and is watched likewise.
        return (
            LazyGrad.of(first.entry, result, result, first.before_use)
            if use in (Use.SCALED_COPY, Use.INDEX)
            else result
        )

    def _values(self) -> Tensor:
        if self.covered is not None:
            return self.covered
        # No rank has used the parameter, so what is written here is rightly lost.
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def _use_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_alone: bool) -> Use:
    name = name_of(func).strip("_")
    is_linear = is_alone and isinstance(args[0], LazyGrad) and not kwargs
    if writes(func, kwargs):
        return Use.SCALE if is_linear and name in ("mul", "imul", "div", "itruediv", "zero") else Use.WRITE
    if is_linear and name in ("mul", "rmul", "div", "truediv"):
        return Use.SCALED_COPY
    if (
        is_linear
        and name == "getitem"
        and not any(isinstance(each, Tensor | list) for each in (*tree_leaves(args[1]), args[1]))
    ):
        return Use.INDEX
    return Use.NORM if name in ("linalg_vector_norm", "foreach_norm") else Use.READ
