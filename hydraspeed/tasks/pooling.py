"""Lets a built-in task's loss use a tally of the whole step, such as how many tokens each expert has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

# From a pass's own tally: the sum of all, and the number of samples behind that. It has no gradient.
Pool = Callable[[Tensor], tuple[Tensor, float]]

_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


@runtime_checkable
class PoolingTask(Protocol):
    def pooled_loss_weights(self) -> dict[str, float]:
        """Of the losses that need the pool. Empty if it has none."""

    def tally(self, model: nn.Module, batch: Any) -> Tensor:
        """What `losses` will give the pool for this batch, at less cost."""


@contextmanager
def pooling(pool: Pool) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def current_pool() -> Pool | None:
    return _pool.get()
