"""PyTorch's private names.

Elsewhere, only the underscored members that `tests/private/test_torch.py` lists are used, such as a module's
`_parameters` and the `_foreach` operations.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "no_dispatch", "tree_leaves", "tree_map_only"]

# What a fake tensor raises where its values would be needed.
NEEDS_VALUES = DataDependentOutputException, DynamicOutputShapeException
# Inside, a tensor subclass's `__torch_function__` is not called.
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = _disable_current_modes
OpOverload = torch._ops.OpOverload


def schema_of(operation: Any) -> Any:
    return operation._schema


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Have the compiler expect other sizes there from its first call on, if the code allows for them."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def keep_equal_sizes_apart() -> None:
    """Or the compiler would take two sizes that happen to be equal in its first call to be so for ever."""
    from torch.fx.experimental import _config

    _config.use_duck_shape = False


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the wrapper that says so would double each operation's time.


class _WithoutMemory(Tensor):
    """torch gives a storage without memory only to a class such as this."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def without_memory(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Under `no_dispatch`, its views are plain tensors whose storage has a size and no memory."""
    return Tensor._make_wrapper_subclass(_WithoutMemory, (length,), dtype=dtype, device=device)


def real_address(tensor: Tensor) -> int:
    """Even where `Tensor.data_ptr` has been replaced."""
    return torch._C.TensorBase.data_ptr(tensor)


def identity_of(storage: UntypedStorage) -> int:
    return int(storage._cdata)


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def view_count(tensor: Tensor) -> int:
    """How many tensors share its memory, itself included."""
    return int(torch._C._storage_Use_Count(identity_of(tensor.untyped_storage()))) - 1


def is_held_by_torch(tensor: Tensor) -> bool:
    """As by a graph, or by a view of it."""
    return bool(Tensor._use_count(tensor) > 1)  # type: ignore[attr-defined]


def local_values(dtensor: Tensor) -> Tensor:
    """What this rank holds of it, flattened. Unlike `to_local`, this goes past autograd and subclasses."""
    values: Tensor = dtensor._local_tensor  # type: ignore[attr-defined]
    return values.detach().view(-1)


def share_local_values(dtensor: Any, source: Any) -> None:
    dtensor._local_tensor = source._local_tensor


def backward_pass() -> int | None:
    """The number of the one that is under way on this thread."""
    return None if (number := torch._C._current_graph_task_id()) == -1 else number


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensors_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def keeping_version(tensor: Tensor) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def donate_buffers(allowed: bool) -> None:
    """Whether a compiled backward pass may overwrite what the forward pass saved."""
    from torch._functorch import config

    config.donated_buffer = allowed


@contextmanager
def before_compiling(callback: Callable[[Any], None]) -> Iterator[None]:
    """The callback may leave this context itself."""
    from torch._dynamo import callback_handler as handler

    handler.register_start_callback(callback)
    try:
        yield
    finally:
        # A new list, since the compiler may be running through this one.
        handler.start_callbacks = list(handler.start_callbacks)
        with suppress(ValueError):  # torch.compiler.reset() has dropped it.
            handler.remove_start_callback(callback)


def is_compiled(module: torch.nn.Module) -> bool:
    return bool(
        vars(module).get("_compiled_call_impl")
        or "_orig_mod" in module._modules
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def while_compiling(tell: Callable[[bool], None]) -> None:
    """It is told when the compiler starts and ends, until `torch.compiler.reset`."""
    from torch._dynamo import callback

    callback.on_compile_start(lambda _: tell(True))
    callback.on_compile_end(lambda _: tell(False))


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def start_fake_group(size: int) -> dist.ProcessGroup:
    """The default group, as its rank 0. Its collectives do nothing."""
    import torch.distributed._tools.fake_collectives  # noqa: F401
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    return cast(dist.ProcessGroup, dist.group.WORLD)


@contextmanager
def without_fsdp_hooks(modules: Sequence[Any]) -> Iterator[None]:
    """Inside, a call of these modules neither gathers nor frees their weights."""
    hooks = []
    for state in (module._get_fsdp_state() for module in modules):
        for handle in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
            table = handle.hooks_dict_ref()
            hooks.append((table, handle.id, table[handle.id]))
            table[handle.id] = lambda *_: None
    try:
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


def undo_fully_shard(module: Any) -> None:
    """Undo `fully_shard`, apart from the parameters, which the caller puts back."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping

    state = module._get_fsdp_state()
    handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
    if (group := state._fsdp_param_group) is not None:
        handles += group._module_to_pre_save_state_dict_hook_handle.values()
        handles += group._module_to_pre_load_state_dict_hook_handle.values()
    for handle in handles:
        handle.remove()
    del _module_state_mapping[module], vars(module)[STATE_KEY], vars(module)[REGISTRY_KEY]
    module.__class__ = type(module).__bases__[1]
    for each in module.modules():
        vars(each).pop("_is_fsdp_managed_module", None)


def reset_fsdp(modules: Sequence[Any]) -> None:
    """After an error in mid-pass. The last module is the root."""
    if hasattr(modules[-1], "reset_iter_state"):
        modules[-1].reset_iter_state()
        return
    # The same by hand, for the releases before torch 2.13, whose private names no longer change.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    for state in (module._get_fsdp_state() for module in modules):
        state._training_state = idle = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        state._comm_ctx.post_forward_order.clear()
        if (group := state._fsdp_param_group) is not None:
            group._training_state, group._all_gather_result = idle, None
            group._post_forward_indices.clear()
            group.reshard()


# torch has no type for these errors.


def is_a_short_write(error: BaseException) -> bool:
    """torch.save reports a failed write as a wrong position in its archive, and drops the reason."""
    return "unexpected pos" in str(error) or "file write failed" in str(error)


def refuses_saved_tensors_hooks(error: BaseException) -> bool:
    """As torch.func's transforms do."""
    return "support saved tensor hooks" in str(error)


def met_a_freed_storage(error: BaseException) -> bool:
    return "for storage of size 0" in str(error)
