"""Finds out whether an optimizer can be sharded, by trying a small twin of it."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hydraspeed.accelerator import Accelerator
from hydraspeed.engine.optim.kernels import step_class
from hydraspeed.engine.parameters import parameters_of
from hydraspeed.private.torch import TorchDispatchMode, tree_leaves

# Only these classes themselves. No trial can show that an unknown one never looks at a tensor's shape.
_ELEMENTWISE = (
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam),
    *(torch.optim.SGD, torch.optim.ASGD, torch.optim.Rprop, torch.optim.RMSprop),
    *(torch.optim.Adagrad, torch.optim.Adadelta, torch.optim.SparseAdam),
)
# The twin's tensors are cut to this length in each dimension, if they have several.
_CROP = 8
_MOST_TENSORS = 8
# Far apart, so that clipping by a global norm shows whatever its threshold is.
_GRADIENT_SIZES = (1.0, 1e3, 1e-3, 1.0, 30.0) * 3
# Room for kernels that round otherwise when they take several tensors at once.
_TOLERANCE = 0.02

_Crop = Callable[[Tensor], Tensor]
_Trace = tuple[dict[Tensor, list[Tensor]], list[dict[str, Any]]]


def is_elementwise(optimizer: Optimizer) -> bool:
    return step_class(optimizer) in _ELEMENTWISE


def find_obstacle(
    optimizer: Optimizer, accelerator: Accelerator, device: torch.device, on_copies: bool, apart: bool
) -> tuple[Tensor, str] | None:
    """A parameter whose update would change if it had an owner that saw no other, and how. None if none would.

    `on_copies` says that the owner's optimizer gets a copy of the parameter, and not the object itself. Without
    `apart`, that is all: one owner sees all parameters.
    """
    sample = _sample(optimizer)
    if sample and callable(getattr(optimizer, "eval", None)):
        return sample[0], "is changed again by the optimizer's eval() and train(), which would " + (
            "reach one rank only" if apart else "miss its master"
        )
    parameter = sample[0] if sample else torch.empty(0)
    run = partial(_run_twin, optimizer, sample, partial(_cropped, accelerator=accelerator, device=device))
    pooled = "depends on the other parameters, as with a statistic pooled over all of them"
    try:
        with accelerator.computing(), accelerator.fork_rng():
            together, shared = run(sample, on_copies=False)
            for parameter in sample:
                alone, shared_alone = run([parameter] if apart else sample, on_copies)
                group = _group_of(optimizer, parameter)
                if shared_alone[group] != shared[group] or not all(
                    map(_alike, alone[parameter], together[parameter])
                ):
                    return parameter, pooled if apart else "differs on a copy of it"
    except Exception as error:
        return (
            parameter,
            f"fails in a trial on that parameter alone ({type(error).__name__}: {str(error)[:200]})",
        )
    return None


def float_settings(group: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Not integers, which are mostly counters, nor tensors on a device, whose reading would synchronise."""
    settings = {}
    for key in keys:
        value = group.get(key)
        if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
            value = value.item()
        if all(isinstance(each, float) for each in (value if isinstance(value, list | tuple) else [value])):
            settings[key] = repr(value)
    return settings


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """Two of each dimensionality from each group, spread over the groups if that makes too many."""
    sample: list[Tensor] = []
    for group in optimizer.param_groups:
        floats = [each for each in group["params"] if each.is_floating_point() and each.numel()]
        trained = [each for each in floats if each.requires_grad] or floats
        for dimensions in sorted({each.dim() for each in trained}):
            sample += [each for each in trained if each.dim() == dimensions][:2]
    return (
        sample
        if len(sample) <= _MOST_TENSORS
        else sample[: _MOST_TENSORS // 2] + sample[-_MOST_TENSORS // 2 :]
    )


def _group_of(optimizer: Optimizer, parameter: Tensor) -> int:
    return next(
        number for number, group in enumerate(optimizer.param_groups) if parameter in set(group["params"])
    )


def _run_twin(
    optimizer: Optimizer, sample: list[Tensor], crop: _Crop, held: list[Tensor], on_copies: bool
) -> _Trace:
    """The updates of the `held` parameters, and each group's numbers at the end."""
    generator = torch.Generator().manual_seed(0)
    small = {each: crop(each) for each in parameters_of(optimizer)}
    gradients = {}
    for number, parameter in enumerate(sample):
        values = torch.randn(
            2 + len(_GRADIENT_SIZES), *small[parameter].shape, generator=generator, device="cpu"
        )
        small[parameter].data.copy_(0.1 * values[0])
        # Steady in direction, or an optimizer that estimates its own rate would never raise it.
        gradients[parameter] = ((values[1] + 0.3 * values[2:]) * (1 + number)).to(small[parameter])
    twin = _twin(optimizer, small, crop)
    masters = {each: crop(small[each]) if on_copies else small[each] for each in held}
    for group, real in zip(twin.param_groups, optimizer.param_groups, strict=True):
        group["params"] = [masters[each] for each in real["params"] if each in masters]
        if "param_names" in real:
            names = zip(real["param_names"], real["params"], strict=True)
            group["param_names"] = [name for name, each in names if each in masters]
        # A schedule may begin at 0, where all updates are alike.
        if isinstance(group.get("lr"), float):
            group["lr"] = 0.1
    for parameter, master in masters.items():
        if small[parameter] in twin.state:
            twin.state[master] = twin.state.pop(small[parameter])
    updates: dict[Tensor, list[Tensor]] = {parameter: [] for parameter in held}
    with _WithoutCollectives():
        for step, size in enumerate(_GRADIENT_SIZES):
            before = {parameter: master.detach().clone() for parameter, master in masters.items()}
            for parameter, master in masters.items():
                master.grad = gradients[parameter][step] * size
            twin.step()
            for parameter, master in masters.items():
                updates[parameter].append(master.detach() - before[parameter])
    return updates, [float_settings(group, twin.defaults) for group in twin.param_groups]


def _twin(optimizer: Optimizer, small: dict[Tensor, Tensor], crop: _Crop) -> Optimizer:
    """A deep copy in which every tensor is cropped, without the hooks and wrappers that others have attached."""
    twin = object.__new__(type(optimizer))
    attributes: dict[str, Any] = {
        name: OrderedDict() if name.endswith("_hooks") else value
        for name, value in vars(optimizer).items()
        if not callable(getattr(Optimizer, name, None))
    }
    # Only state in its parameter's shape can be cropped with it. The optimizer will make the rest anew.
    attributes["state"] = defaultdict(
        dict, {key: slots for key, slots in optimizer.state.items() if _fits(key, slots)}
    )
    memo: dict[int, Any] = {id(optimizer): twin} | {id(each): cropped for each, cropped in small.items()}
    with _CroppedCopies(crop):
        vars(twin).update(copy.deepcopy(attributes, memo))
    return twin


def _fits(key: Any, slots: Any) -> bool:
    tensors = (each for each in tree_leaves(slots) if isinstance(each, Tensor) and each.dim())
    return not isinstance(key, Tensor) or all(each.shape == key.shape for each in tensors)


def _cropped(tensor: Tensor, accelerator: Accelerator, device: torch.device) -> Tensor:
    # Vectors are small, and may be tables that a kernel indexes without a check, as in 8-bit optimizers.
    corner = tensor.detach()[(slice(_CROP),) * tensor.dim() if tensor.dim() > 1 else ...]
    # A step count stays on the host.
    device = (
        tensor.device
        if tensor.is_cpu and not tensor.dim() and not isinstance(tensor, nn.Parameter)
        else device
    )
    values = (
        corner.to(device, copy=True)
        if accelerator.has_values(tensor)
        else torch.zeros_like(corner, device=device)
    )
    if not isinstance(tensor, nn.Parameter):
        return values
    parameter = nn.Parameter(values, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter


def _alike(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).nan_to_num().norm() <= _TOLERANCE * second.nan_to_num().norm())


class _CroppedCopies(TorchFunctionMode):
    def __init__(self, crop: _Crop) -> None:
        self._crop = crop

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._crop(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


class _WithoutCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(
                "the optimizer communicates by itself, so it expects whole gradients on all ranks"
            )
        return func(*args, **kwargs or {})
