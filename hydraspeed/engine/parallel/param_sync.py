"""With `zero.overlap`, the new weights are still on their way when the step returns. Their first reader waits.

A module that has such a weight gets another table of parameters. Once passed, that is gone, so the rest of the
step runs on plain objects.
"""

import atexit
import itertools
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.accelerator import Wait
from hydraspeed.engine.model.hooks import Hooks, ModelBoundHook
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.private.torch import before_compiling


class ParamSync:
    # Whether listing a module's parameters, as `zero_grad` does, waits for them.
    listing_waits = True

    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._waits: dict[Tensor, Wait] = {}
        self._tables: dict[nn.Module, dict[str, Any]] = {}
        # What lasts until all have arrived.
        self._meanwhile = ExitStack()
        self._uses = itertools.count()
        self._hooks = Hooks()
        self._modules: list[nn.Module] | None = None
        # Compiled code reads weights behind Python's back, so it has to wait for all before it starts.
        self._waits_for_all = self._in_block = False

    def defer_param_sync(self, pending: Mapping[Entry, Wait]) -> None:
        if self._modules is None:
            self._survey_the_model()
        self._uses = itertools.count()
        for entry, wait in pending.items():
            entry.first_use = sys.maxsize
            if not self._waits_for_all and self._defer(entry):
                self._waits[entry.parameter] = wait
            else:
                wait()
        if not self._waits:
            return
        for module in self._modules or ():
            if any(each in self._waits for each in module._parameters.values() if each is not None):
                self._tables[module] = module._parameters
                vars(module)["_parameters"] = _WaitingTable(self, module)
        self._meanwhile.enter_context(before_compiling(self._before_compiling))
        # Other ranks may still need this one's slices. Being the last registered, this runs before the groups end.
        self._meanwhile.callback(atexit.unregister, atexit.register(self.wait_for_params))

    def wait_for_param(self, parameter: Tensor) -> None:
        if (wait := self._waits.get(parameter)) is not None:
            wait()
            self._forget(parameter)
            self._table[parameter].first_use = next(self._uses)

    def wait_for_module(self, module: nn.Module) -> dict[str, Any]:
        """Returns its own table."""
        if module in self._tables:
            for parameter in self._tables[module].values():
                self.wait_for_param(parameter)
            vars(module)["_parameters"] = self._tables.pop(module)
        return module._parameters

    def wait_for_params(self) -> None:
        try:
            for wait in self._waits.values():
                wait()
        finally:
            for parameter in list(self._waits):
                self._forget(parameter)
            for module in list(self._tables):
                self.wait_for_module(module)
            self._meanwhile.close()

    def remove(self) -> None:
        self._hooks.remove()
        self.wait_for_params()

    def _defer(self, entry: Entry) -> bool:
        """Whether its readers can be made to wait."""
        return not entry.is_outside

    def _forget(self, parameter: Tensor) -> None:
        del self._waits[parameter]

    def _survey_the_model(self) -> None:
        self._modules = list(self._table.model.modules())
        self._waits_for_all = any(isinstance(module, torch.jit.ScriptModule) for module in self._modules)
        if self._waits_for_all:
            return
        for module in self._modules:
            # As `compile_blocks` does it. Such a block waits for all its own weights, and no others.
            if "forward" in vars(module):
                self._hooks.keep(module.register_forward_pre_hook(ModelBoundHook(self._enter_block)))
                self._hooks.keep(
                    module.register_forward_hook(ModelBoundHook(self._leave_block), always_call=True)
                )

    def _enter_block(self, block: nn.Module, *_: Any) -> None:
        self._in_block = True
        if self._tables:
            for module in block.modules():
                self.wait_for_module(module)

    def _leave_block(self, *_: Any) -> None:
        self._in_block = False

    def _before_compiling(self, *_: Any) -> None:
        """The compiler has met such a table, or is about to."""
        self._waits_for_all |= not self._in_block
        self.wait_for_params()


class _WaitingTable(dict[str, Any]):
    def __init__(self, sync: ParamSync, module: nn.Module) -> None:
        super().__init__(own := module._parameters)
        self._arrived = lambda: sync.wait_for_module(module)
        self._listed = self._arrived if sync.listing_waits else lambda: own

    def __getitem__(self, name: str) -> Any:
        return self._arrived()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._arrived()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._arrived()[name]

    def pop(self, *arguments: Any) -> Any:
        return self._arrived().pop(*arguments)

    def update(self, *arguments: Any, **values: Any) -> None:
        self._arrived().update(*arguments, **values)

    def get(self, *arguments: Any) -> Any:
        return self._listed().get(*arguments)

    def items(self) -> Any:
        return self._listed().items()

    def values(self) -> Any:
        return self._listed().values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self._arrived(),)
