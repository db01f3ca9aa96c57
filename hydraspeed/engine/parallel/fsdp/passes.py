"""Runs forward and backward passes through FSDP2's units."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.model.hooks import Hooks, eager_around_the_model
from hydraspeed.engine.parallel.fsdp.inputs import call_with_writable_inputs
from hydraspeed.engine.parallel.fsdp.lockstep import Lockstep
from hydraspeed.engine.parallel.fsdp.plans import Plans
from hydraspeed.engine.parallel.fsdp.saved_weights import SavedWeights
from hydraspeed.engine.parallel.fsdp.unit import Unit
from hydraspeed.private.torch import (
    backward_pass,
    met_a_freed_storage,
    refuses_saved_tensors_hooks,
    reset_fsdp,
)

T = TypeVar("T")


class Passes:
    def __init__(self, units: Sequence[Unit], lockstep: Lockstep, exchange: Exchange, hooks: Hooks) -> None:
        self._units, self._root = units, units[-1]
        self._lockstep, self._exchange, self.in_pass = lockstep, exchange, False
        self.plans = Plans(self._lockstep)
        # The blocks in the order of their first use: in this forward pass, and in the one before.
        self._order: dict[Unit, None] = {}
        self._prefetched: list[Unit] = []
        self._saved_weights = SavedWeights(units)
        # FSDP warns of views because it may miss their gradient. `SavedWeights` covers that.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # The root needs no hooks on its saved weights, since it stays gathered to the end of the backward pass.
        self._root.module.set_reshard_after_backward(False, recurse=False)
        for unit in units[:-1]:
            wrap_forward(unit.module, partial(self._run_block, unit), hooks)

    def is_under_way(self) -> bool:
        """A forward pass inside a backward one is a recomputation."""
        return self.in_pass or backward_pass() is not None

    @eager_around_the_model
    def forward(self, work: Callable[[], T]) -> T:
        if self.is_under_way():
            return work()
        casts = torch.is_autocast_enabled(self._exchange.device.type)
        self._order = {}
        self._root.module.set_modules_to_forward_prefetch([unit.module for unit in self._prefetched[:1]])
        with (
            self._pass("forward", torch.is_grad_enabled()),
            self._saving_weights(self._root) if casts else nullcontext(),
        ):
            result: T = self._root.module(work)
            self._drop_unused_gathers()
        with self._exchange.clock.phase("exchange"):
            blocks = ", ".join(unit.name for unit in self._order) or "no block"
            self._lockstep.meet(f"the end of a forward pass through {blocks}")
        self._prefetch_in(list(self._order))
        return result

    def _prefetch_in(self, order: list[Unit]) -> None:
        """The ranks have just agreed on it. FSDP finds the backward pass's order itself."""
        if order != self._prefetched:
            following = {unit: [after.module] for unit, after in pairwise(order)}
            for unit in self._units[:-1]:
                unit.module.set_modules_to_forward_prefetch(following.get(unit, []))
            self._prefetched = order

    def _drop_unused_gathers(self) -> None:
        """FSDP would keep them for a later pass, with weights that are stale by then."""
        for unit in self._units[:-1]:
            if unit.request or (unit.is_gathered and unit in self._prefetched and unit not in self._order):
                unit.gather()
                unit.module.reshard()

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        self._root.module.set_modules_to_forward_prefetch([])
        with self._pass("backward", retain_graph):
            # As the root's output, the loss starts FSDP's backward pass, whatever way it has come by.
            self._root.module(loss.clone).backward(retain_graph=retain_graph)
        self.reshard()

    def reshard(self) -> None:
        for unit in self._units:
            if unit.request or unit.is_gathered:
                unit.gather()
                unit.module.reshard()

    @eager_around_the_model
    def _run_block(
        self, unit: Unit, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._order[unit] = None
        with self._saving_weights(unit):
            return call_with_writable_inputs(forward, args, kwargs)

    @contextmanager
    def _saving_weights(self, unit: Unit) -> Iterator[None]:
        try:
            with self._saved_weights.hooks():
                yield
        except RuntimeError as error:
            if not refuses_saved_tensors_hooks(error):
                raise
            self._lockstep.refuse(
                f"At ZeRO stage 3, torch.func's transforms cannot run inside {unit.name}. Use "
                "torch.autograd.grad(..., create_graph=True), or stage 2."
            )

    @contextmanager
    def _pass(self, kind: str, variant: bool) -> Iterator[None]:
        self.in_pass = True
        try:
            with ExitStack() as stack:
                with self._exchange.clock.phase("exchange"):
                    stack.enter_context(self.plans.following(kind, variant))
                yield
        except BaseException as error:
            # FSDP stands in mid-pass, with weights gathered that the next update would not reach.
            for request in filter(None, (unit.request for unit in self._units)):
                request.wait()
            reset_fsdp([unit.module for unit in self._units])
            if met_a_freed_storage(error):
                self._lockstep.refuse(
                    "At ZeRO stage 3, the backward pass needs a block's weight that torch.func has saved where it "
                    "cannot be gathered again. Use torch.autograd.grad(..., create_graph=True), or stage 2."
                )
            raise
        finally:
            self.in_pass = False


def wrap_forward(module: nn.Module, run: Callable[..., Any], hooks: Hooks) -> None:
    """`run` gets the method as it was, and a call's arguments and keywords."""
    forward = module.forward

    @wraps(forward)  # transformers reads the signature, to decide which inputs to build.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run(forward, args, kwargs)

    hooks.replace(module, "forward", wrapper)
