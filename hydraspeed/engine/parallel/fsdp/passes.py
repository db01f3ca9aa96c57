"""Runs forward and backward passes through FSDP2's units."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hydraspeed.engine.implicit.sharded_modules import require_in_place
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parallel.fsdp.eager import eager_around_the_model
from hydraspeed.engine.parallel.fsdp.inputs import call_with_writable_inputs
from hydraspeed.engine.parallel.fsdp.plans import Plans
from hydraspeed.engine.parallel.fsdp.saved_weights import SavedWeights
from hydraspeed.engine.parallel.fsdp.unit import Unit
from hydraspeed.engine.parallel.fsdp.whole_access import WholeAccess

T = TypeVar("T")


class Passes:
    def __init__(self, units: Sequence[Unit], access: WholeAccess) -> None:
        self._units, self._root = units, units[-1]
        self._sharded = [parameter for unit in units for parameter in unit.parameters]
        self._access, self._lockstep = access, access.lockstep
        self.plans = Plans(self._lockstep)
        # The blocks in the order of their first use: in this forward pass, and in the one before.
        self._order: dict[Unit, None] = {}
        self._prefetched: list[Unit] = []
        self._saved_weights = SavedWeights(units)
        # FSDP warns of views because it may miss their gradient. `SavedWeights` covers that.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # The root needs no hooks on its saved weights, since it stays gathered to the end of the backward pass.
        self._root.module.set_reshard_after_backward(False, recurse=False)

    @eager_around_the_model
    def forward(self, work: Callable[[], T]) -> T:
        is_recomputation = torch._C._current_graph_task_id() != -1
        if self._access.in_pass or is_recomputation:
            return work()
        require_in_place(self._sharded, self._lockstep)
        self._access.take_held_edits()
        casts = torch.is_autocast_enabled(self._access.device.type)
        self._order = {}
        self._root.module.set_modules_to_forward_prefetch([unit.module for unit in self._prefetched[:1]])
        with (
            self._pass("forward", torch.is_grad_enabled()),
            self._saving_weights(self._root) if casts else nullcontext(),
        ):
            result: T = self._root.module(partial(_while_gathered, self._root, work))
            self._drop_unused_gathers()
        with self._access.clock.phase("exchange"):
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
            through_root = self._root.module(loss.clone)
            for unit in self._units:
                unit.expose()
            through_root.backward(retain_graph=retain_graph)
        self.reshard()
        self.after_backward()
        self._access.reduce_late_gradients("the end of a backward pass")

    def reshard(self) -> None:
        """A forward pass without a backward one leaves weights gathered, which an update would make stale."""
        for unit in self._units:
            if unit.request or unit.is_gathered:
                unit.gather()
                unit.module.reshard()

    def wrap_forwards(self, model: nn.Module, hooks: Hooks) -> None:
        blocks = {unit.module: unit for unit in self._units[:-1]}
        for module in model.modules():
            if module in blocks:
                run = partial(self._run_block, blocks[module])
            # Also the parts above the blocks, which generate(), or a script, may call on their own.
            elif module is model or any(each in blocks for each in module.modules()):
                run = partial(self._run_above_blocks)
            else:
                continue
            hooks.replace(module, "forward", _wrapped(module.forward, run))

    @eager_around_the_model
    def _run_above_blocks(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.forward(lambda: forward(*args, **kwargs))

    @eager_around_the_model
    def _run_block(
        self, unit: Unit, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._order[unit] = None
        if not self._access.in_pass:
            self._access.take_held_edits()
        with self._saving_weights(unit):
            return _while_gathered(unit, partial(call_with_writable_inputs, forward, args, kwargs))

    @contextmanager
    def _saving_weights(self, unit: Unit) -> Iterator[None]:
        try:
            with self._saved_weights.hooks():
                yield
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            self._lockstep.refuse(
                f"At ZeRO stage 3, torch.func's transforms cannot run inside {unit.name}. Use "
                "torch.autograd.grad(..., create_graph=True), or stage 2."
            )

    @contextmanager
    def _pass(self, kind: str, variant: bool) -> Iterator[None]:
        self._access.in_pass = True
        try:
            with ExitStack() as stack:
                with self._access.clock.phase("exchange"):
                    stack.enter_context(self.plans.following(kind, variant))
                yield
        except BaseException as error:
            _reset_after_error(self._units)
            if "for storage of size 0" in str(error):
                self._lockstep.refuse(
                    "At ZeRO stage 3, the backward pass needs a block's weight that torch.func has saved where it "
                    "cannot be gathered again. Use torch.autograd.grad(..., create_graph=True), or stage 2."
                )
            raise
        finally:
            self._access.in_pass = False

    def after_backward(self) -> None:
        self._access.note_change(None, is_gradient=True)
        for unit in self._units:
            unit.hide()


def _reset_after_error(units: Sequence[Unit]) -> None:
    """FSDP stands in mid-pass, with weights gathered that the next update would not reach."""
    for request in filter(None, (unit.request for unit in units)):
        request.wait()
    root = units[-1].module
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # The same by hand, for the releases before torch 2.13, whose private names no longer change.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    for state in (unit.module._get_fsdp_state() for unit in units):
        state._training_state = idle = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        state._comm_ctx.post_forward_order.clear()
        if (group := state._fsdp_param_group) is not None:
            group._training_state, group._all_gather_result = idle, None
            group._post_forward_indices.clear()
            group.reshard()


@eager_around_the_model
def _while_gathered(unit: Unit, work: Callable[[], T]) -> T:
    unit.expose()
    result = work()
    unit.write_back()
    if unit.stays_gathered:
        unit.hide()
    return result


def _wrapped(forward: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)  # transformers reads the signature, to decide which inputs to build.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run(forward, args, kwargs)

    return wrapper
