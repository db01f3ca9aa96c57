"""Views of weights that were taken before the engine moved those, as an earlier `state_dict()` holds.

In plain PyTorch they follow the training. Here they would show the first values for ever, so their use is refused.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hydraspeed.engine.aliases import bytes_of
from hydraspeed.engine.implicit.operations import describes
from hydraspeed.engine.parameters import ParameterTable
from hydraspeed.errors import TrainingError


class StaleViews:
    def __init__(self, table: ParameterTable) -> None:
        """Before the weights move."""
        self._before = [
            (entry, weakref.ref(weight.untyped_storage()), bytes_of(weight), weight.device)
            for entry in table
            if type(weight := entry.parameter) is torch.nn.Parameter and weight.layout == torch.strided
        ]

    def retire(self) -> None:
        """When the first update makes them stale. By then most temporary ones are gone."""
        before, self._before = self._before, []
        left = defaultdict(list)
        for entry, reference, span, device in before:
            weight = entry.parameter
            # After a move to another device, no script expects them to follow.
            if (storage := reference()) is None or not entry.used or weight.device != device:
                continue
            if entry.is_dtensor or weight.untyped_storage() is not storage:
                left[storage].append((entry.name, span))
        if not left:
            return
        for each in gc.get_objects():
            if type(each) is Tensor and each.layout == torch.strided and torch._C._has_storage(each):
                own = bytes_of(each)
                for name, span in left.get(each.untyped_storage(), ()):
                    if max(own.start, span.start) < min(own.stop, span.stop):
                        vars(each)["_name"], each.__class__ = name, _StaleView
                        break


class _StaleView(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if describes(func) and func is not Tensor.__repr__:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        name = next(
            (vars(each)["_name"] for each in tree_leaves((args, kwargs)) if type(each) is cls), "a weight"
        )
        raise TrainingError(
            f"This view of {name} was taken before initialize(), as by an earlier state_dict(), and has not followed "
            "the training. Read the trained weights with engine.full_state_dict(), or keep a .clone() of the first."
        )
