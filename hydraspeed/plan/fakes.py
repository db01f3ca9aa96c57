"""Runs PyTorch code with fake tensors in place of weights and activations, and counts their bytes.

Here a fake tensor is a plain one whose storage has a size but no memory. torch's own class for that takes ten
times as long for each operation, and is not a plain Parameter, which the engine relies on.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Literal, Self

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from hydraspeed.plan.live_bytes import LiveBytes, bytes_of
from hydraspeed.plan.obstacles import ValuesNeeded
from hydraspeed.plan.shapes import Form, Shapes
from hydraspeed.private.torch import (
    NEEDS_VALUES,
    EagerDispatchMode,
    identity_of,
    is_in_fake_mode,
    no_dispatch,
    real_address,
    schema_of,
    without_memory,
)

_MOST_REAL_VALUES = 1 << 20
_SHAPES = Shapes()
_ATTEND: Callable[..., Tensor] = functional.scaled_dot_product_attention


class Fakes(EagerDispatchMode):
    """A small result of real tensors stays real, so code may still branch on labels, lengths and masks."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self.live = LiveBytes()
        self._on_gpu, self._is_strict = on_gpu, False

    @contextmanager
    def running(self) -> Iterator[Self]:
        def resize(storage: UntypedStorage, size: int) -> None:
            vars(storage)["resized_to"] = size
            self.live.add(storage)

        replacements = {
            # FSDP frees and regrows a gathered weight so.
            (UntypedStorage, "resize_"): resize,
            (UntypedStorage, "size"): bytes_of,
            # These reach for the memory without an operation.
            (Tensor, "data_ptr"): _address,
            (UntypedStorage, "data_ptr"): lambda storage: identity_of(storage) << 48,
            (Tensor, "tolist"): self._reader(Tensor.tolist),
            (Tensor, "numpy"): self._reader(Tensor.numpy),
            (Tensor, "__repr__"): lambda tensor, **_: f"tensor(..., size={tuple(tensor.shape)})",
            # Nothing real is being waited for.
            (time, "sleep"): lambda seconds: None,
            (functional, "scaled_dot_product_attention"): _attend_without_dropout
            if self._on_gpu
            else _ATTEND,
        }
        with ExitStack() as stack, torch.compiler.set_stance("force_eager"), self:
            for (owner, name), replacement in replacements.items():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield self

    @contextmanager
    def strictly(self) -> Iterator[None]:
        """For a task's code, whose sizes may depend on what it reads. Other reads only check the step's health."""
        outer, self._is_strict = self._is_strict, True
        try:
            yield
        finally:
            self._is_strict = outer

    def build(self, make: Callable[[], nn.Module]) -> nn.Module:
        """The model with fake weights."""
        model = make()
        twins: dict[Tensor, Any] = {}
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    if tensor is not None and not nn.parameter.is_lazy(tensor):
                        table[name] = twins.setdefault(tensor, _twin(tensor))
        self.count(twins.values())
        return model

    def count(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_meta:
                self.live.add(tensor.untyped_storage())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(each, DTensor) for each in types):  # It comes back with its local tensor.
            return NotImplemented
        kind, kwargs = _kind(func), kwargs or {}
        # DTensor works out shapes under a mode of its own.
        if kind == "view" or is_in_fake_mode():
            return func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in _as_positions(index)]
        inputs = _tensors([*args, *kwargs.values()])
        if not any(map(is_fake, inputs)) and (kind == "write" or _stays_real(func, kind, args, kwargs)):
            result = func(*args, **kwargs)
        elif kind == "write":
            for target in _tensors(args[:1]):
                _forget_values(target)
            return args[0] if schema_of(func).returns else None
        elif kind == "read":
            self._require_a_check()
            return _healthy_value(args[0]) if len(inputs) == 1 else True
        else:
            try:
                result = _made(_SHAPES.of(func, args, kwargs), inputs)
            except NEEDS_VALUES:
                raise ValuesNeeded from None
        self.count(_tensors([result]))
        return result

    def _reader(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def read_if_possible(tensor: Tensor, **options: Any) -> Any:
            if is_fake(tensor):
                self._require_a_check()
                with no_dispatch():
                    tensor = torch.full(tensor.shape, _healthy_value(tensor), dtype=tensor.dtype)
            return read(tensor, **options)

        return read_if_possible

    def _require_a_check(self) -> None:
        if self._is_strict:
            raise ValuesNeeded


@cache
def _kind(func: Any) -> Literal["view", "write", "read", "allocation", "other"]:
    name = schema_of(func).name
    if (
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or name == "aten::set_"
        or func.namespace == "profiler"
    ):
        return "view"
    if func.namespace == "aten" and name.endswith("_"):
        return "write"
    if torch.Tag.data_dependent_output in func.tags:
        return "read"
    return "allocation" if "empty" in name or "zeros" in name else "other"


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """What a real mask selects has a size that is known."""
    is_real_mask = index is not None and index.dtype == torch.bool and index.dim() and not is_fake(index)
    return index.nonzero(as_tuple=True) if index is not None and is_real_mask else [index]


def _stays_real(func: Any, kind: str, args: Any, kwargs: Any) -> bool:
    try:
        forms = _forms(_SHAPES.of(func, args, kwargs))
    except Exception:  # It needs the values, or will now fail in its own words.
        return True
    # Buffers are allocated to take fake values.
    return not any(
        torch.Size(each.shape).numel() > _MOST_REAL_VALUES
        or (kind == "allocation" and each.shape and each.dtype.is_floating_point)
        for each in forms
    )


def _forms(result: Any) -> list[Form]:
    if isinstance(result, Form):
        return [result]
    return [form for each in result for form in _forms(each)] if isinstance(result, list | tuple) else []


def _made(result: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(result, Form):
        return (
            type(result)(_made(each, inputs) for each in result)
            if isinstance(result, list | tuple)
            else result
        )
    if result.alias_of is not None:
        base = inputs[result.alias_of]
        if (base.shape, base.stride()) == (result.shape, result.stride):
            return base
        return base.as_strided(result.shape, result.stride, int(base.storage_offset()) + result.offset)
    with no_dispatch():
        length = result.storage_bytes // result.dtype.itemsize
        flat = without_memory(length, result.dtype, result.device)
        vars(flat.untyped_storage())["is_fake"] = True
        return flat.as_strided(result.shape, result.stride, result.offset)


def fake(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One that is not counted."""
    size = torch.Size(shape).numel()
    flat: Tensor = _made(Form((size,), (1,), dtype, 0, size * dtype.itemsize, torch.device("cpu"), None), [])
    return flat.view(tuple(shape))


def _attend_without_dropout(*args: Any, **options: Any) -> Tensor:
    """A CPU keeps all scores for the sake of dropout, and a GPU's kernel does not."""
    if len(args) > 4:
        return _ATTEND(*args[:4], 0.0, *args[5:], **options)
    return _ATTEND(*args, **options | {"dropout_p": 0.0})


def _twin(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        tensor = moved(tensor, "cpu")
    if isinstance(tensor, nn.Parameter):
        _forget_values(tensor)
    return tensor


def moved(tensor: Tensor, device: str) -> Tensor:
    """All of it but its values."""
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    twin = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(twin).update(vars(tensor))
    return twin


def is_fake(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and "is_fake" in vars(tensor.untyped_storage())


def _forget_values(tensor: Tensor) -> None:
    vars(tensor.untyped_storage())["is_fake"] = True


def _healthy_value(tensor: Tensor) -> float:
    """No flag is raised, and every norm is finite."""
    return False if tensor.dtype == torch.bool else 1.0 if tensor.is_floating_point() else 1


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _address(tensor: Tensor) -> int:
    """Made up, but alike exactly where memory is shared, which is all that the engine asks."""
    if not is_fake(tensor):
        return real_address(tensor)
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size())
