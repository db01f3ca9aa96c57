"""Views of weights that were taken before the engine moved those, as an earlier `state_dict()` holds.

In plain PyTorch they follow the training. Here they would show the first values for ever, so their use is refused.
"""

import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hydraspeed.engine.aliases import bytes_of
from hydraspeed.engine.implicit.operations import describes
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.errors import TrainingError
from hydraspeed.private.torch import has_storage, tree_leaves, without_subclasses


class StaleViews:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        """Before the weights move."""
        self._before = [
            (weight, weakref.ref(weight.untyped_storage()), bytes_of(weight), weight.device)
            for weight in dict.fromkeys(parameters)
            if type(weight) is torch.nn.Parameter and weight.layout == torch.strided
        ]

    def warn(self, table: ParameterTable) -> None:
        """Once they have."""
        if name := next(
            (entry.name for entry, _, _ in self._stale_storages(table) if entry.has_masters), None
        ):
            warnings.warn(
                f"Something still holds a view of {name}, such as an earlier state_dict(). With half_weights or at "
                "ZeRO stage 3 it keeps its memory, and cannot be used after the first step.",
                stacklevel=4,
            )

    def retire(self, table: ParameterTable) -> None:
        """When the first update makes them stale. By then most temporary ones are gone."""
        left = defaultdict(list)
        for entry, storage, span in self._stale_storages(table):
            if entry.used:
                left[storage].append((entry.name, span))
        self._before = []
        if not left:
            return
        for each in gc.get_objects():
            if type(each) is Tensor and each.layout == torch.strided and has_storage(each):
                own = bytes_of(each)
                for name, span in left.get(each.untyped_storage(), ()):
                    if max(own.start, span.start) < min(own.stop, span.stop):
                        vars(each)["_name"], each.__class__ = name, _StaleView
                        break

    def _stale_storages(self, table: ParameterTable) -> Iterator[tuple[Entry, UntypedStorage, range]]:
        for original, reference, span, device in self._before:
            entry, storage = table[original], reference()
            # After a move to another device, no script expects them to follow.
            if storage is None or entry.parameter.device != device:
                continue
            if entry.is_dtensor or entry.parameter.untyped_storage() is not storage:
                yield entry, storage, span


class _StaleView(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if describes(func) and func is not Tensor.__repr__:
            with without_subclasses():
                return func(*args, **kwargs or {})
        name = next(
            (vars(each)["_name"] for each in tree_leaves((args, kwargs)) if type(each) is cls), "a weight"
        )
        raise TrainingError(
            f"This view of {name} was taken before initialize(), as by an earlier state_dict(), and has not followed "
            "the training. Read the trained weights with engine.full_state_dict(), or keep a .clone() of the first."
        )
