"""Makes whatever reads a weight wait until its update has arrived.

A weight that is still on its way is gated twice: by its module's table of parameters, for code that asks the
module for it, and by its own class, for code that kept a reference. Either gate, once passed, is gone, so the
rest of the step runs on plain objects.
"""

import atexit
import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hydraspeed.accelerator import Wait
from hydraspeed.engine.implicit.operations import describes, name_of
from hydraspeed.engine.model.hooks import Hooks, OfThisModel
from hydraspeed.engine.parameters import Entry, ParameterTable

# They describe a tensor, but lead to its values.
_ADDRESSES = ("data_ptr", "storage", "untyped_storage", "__repr__")
# The gates that each gated parameter belongs to, by its id.
_gates_of: dict[int, "Gates"] = {}


class Gates:
    def __init__(self, table: ParameterTable, class_of: Callable[[Tensor], type[nn.Parameter]]) -> None:
        """`class_of` gives the class that a parameter has without its gate."""
        self._table, self._class_of = table, class_of
        self._waits: dict[Tensor, Wait] = {}
        self._unfinished: list[Wait] = []
        self._tables: dict[nn.Module, dict[str, Any]] = {}
        self._uses = itertools.count()
        self._hooks = Hooks()
        self._modules: list[nn.Module] | None = None
        # Compiled code reads weights behind Python's back, so it has to wait for all before it starts.
        self._waits_for_all = False
        self._in_block = False

    def close(self, pending: Mapping[Entry, Wait]) -> None:
        self._unfinished = list(pending.values())
        if self._modules is None:
            self._survey_the_model()
        for entry, wait in pending.items():
            entry.first_use = sys.maxsize
            if type(parameter := entry.parameter) is self._class_of(parameter) and not self._waits_for_all:
                self._waits[parameter], _gates_of[id(parameter)], parameter.__class__ = (
                    wait,
                    self,
                    _GatedParameter,
                )
            else:
                wait()
        if not self._waits:
            return
        for module in self._modules or ():
            if any(each in self._waits for each in module._parameters.values() if each is not None):
                self._tables[module] = module._parameters
                vars(module)["_parameters"] = _GatedTable(self, module)
        torch._dynamo.callback_handler.register_start_callback(self._before_compiling)

    def open(self, parameter: Tensor) -> None:
        if (wait := self._waits.get(parameter)) is not None:
            wait()
            self._remove_gate(parameter)
            self._table[parameter].first_use = next(self._uses)

    def open_module(self, module: nn.Module) -> dict[str, Any]:
        """Returns its own table."""
        if module in self._tables:
            for parameter in self._tables[module].values():
                self.open(parameter)
            vars(module)["_parameters"] = self._tables.pop(module)
        return module._parameters

    def open_all(self) -> None:
        if not self._unfinished:
            return
        try:
            for wait in self._unfinished:
                wait()
        finally:
            for parameter in list(self._waits):
                self._remove_gate(parameter)
            for module in list(self._tables):
                self.open_module(module)
            with suppress(ValueError):
                torch._dynamo.callback_handler.remove_start_callback(self._before_compiling)
            self._unfinished, self._uses = [], itertools.count()

    def remove(self) -> None:
        self._hooks.remove()
        self.open_all()

    def _remove_gate(self, parameter: Tensor) -> None:
        parameter.__class__ = self._class_of(parameter)
        del self._waits[parameter], _gates_of[id(parameter)]

    def _survey_the_model(self) -> None:
        # After the process groups' own, so that it runs before them.
        atexit.unregister(_open_all_gates)
        atexit.register(_open_all_gates)
        self._modules = list(self._table.model.modules())
        self._waits_for_all = any(isinstance(module, torch.jit.ScriptModule) for module in self._modules)
        for module in () if self._waits_for_all else self._modules:
            # As `compile_blocks` does it. Such a block waits for all its own weights, and no others.
            if "forward" in vars(module):
                self._hooks.keep(module.register_forward_pre_hook(OfThisModel(self._enter_block)))
                self._hooks.keep(
                    module.register_forward_hook(OfThisModel(self._leave_block), always_call=True)
                )

    def _enter_block(self, block: nn.Module, *_: Any) -> None:
        self._in_block = True
        for module in block.modules() if self._tables else ():
            self.open_module(module)

    def _leave_block(self, *_: Any) -> None:
        self._in_block = False

    def _before_compiling(self, *_: Any) -> None:
        """The compiler has met a gate, or is about to."""
        self._waits_for_all |= not self._in_block
        # It is running through its list, from which `open_all` takes this.
        handler = torch._dynamo.callback_handler
        handler.start_callbacks = list(handler.start_callbacks)
        self.open_all()


def _open_all_gates() -> None:
    """At the exit too, since other ranks may still need this one's slices."""
    for gates in set(_gates_of.values()):
        gates.open_all()


def is_viewed(tensor: Tensor, own_views: int = 1) -> bool:
    """Whether more tensors than the caller's own share its memory. No gate can stand before those."""
    return view_count(tensor) > own_views


def view_count(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


class _GatedParameter(nn.Parameter):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if describes(func) and name_of(func) not in _ADDRESSES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        gated = [each for each in tree_leaves((args, kwargs)) if type(each) is _GatedParameter]
        for parameter in gated:
            if gates := _gates_of.get(id(parameter)):
                gates.open(parameter)
        if not gated:  # It lies in a container that we cannot look into.
            _open_all_gates()
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _gates_of[id(self)].open(self)
        return self.__deepcopy__(memo)


class _GatedTable(dict[str, Any]):
    """Listing the parameters, as `zero_grad` does, need not wait: they have gates of their own."""

    def __init__(self, gates: Gates, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._open = lambda: gates.open_module(module)

    def __getitem__(self, name: str) -> Any:
        return self._open()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._open()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._open()[name]

    def pop(self, *arguments: Any) -> Any:
        return self._open().pop(*arguments)

    def update(self, *arguments: Any, **values: Any) -> None:
        self._open().update(*arguments, **values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self._open(),)
