"""Makes code wait that has kept a reference to a weight that is on its way. The weight has another class meanwhile."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hydraspeed.engine.implicit.operations import describes, name_of
from hydraspeed.engine.parallel.param_sync import ParamSync
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.private.torch import tree_leaves, without_subclasses

# They describe a tensor, but lead to its values.
_ADDRESSES = ("data_ptr", "storage", "untyped_storage", "__repr__")
# By the id of each such weight.
_sync_of: dict[int, ParamSync] = {}


class ReferenceSync(ParamSync):
    listing_waits = False

    def __init__(self, table: ParameterTable, class_of: Callable[[Tensor], type[nn.Parameter]]) -> None:
        """`class_of` gives the class that a parameter has otherwise."""
        super().__init__(table)
        self._class_of = class_of

    def _defer(self, entry: Entry) -> bool:
        if is_plain := type(parameter := entry.parameter) is self._class_of(parameter):
            _sync_of[id(parameter)], parameter.__class__ = self, _PendingParameter
        return is_plain

    def _forget(self, parameter: Tensor) -> None:
        super()._forget(parameter)
        parameter.__class__ = self._class_of(parameter)
        del _sync_of[id(parameter)]


class _PendingParameter(nn.Parameter):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if describes(func) and name_of(func) not in _ADDRESSES:
            with without_subclasses():
                return func(*args, **kwargs or {})
        pending = [each for each in tree_leaves((args, kwargs)) if type(each) is _PendingParameter]
        for parameter in pending:
            if sync := _sync_of.get(id(parameter)):
                sync.wait_for_param(parameter)
        if not pending:  # It lies in a container that we cannot look into.
            for sync in set(_sync_of.values()):
                sync.wait_for_params()
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _sync_of[id(self)].wait_for_param(self)
        return self.__deepcopy__(memo)
