"""Tells apart the functions that reach a tensor subclass's `__torch_function__`."""

from collections.abc import Callable
from typing import Any

_DESCRIPTIONS = {
    *(
        "size",
        "dim",
        "numel",
        "nelement",
        "ndimension",
        "element_size",
        "stride",
        "storage_offset",
        "get_device",
    ),
    *(
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_pinned",
        "is_shared",
        "is_inference",
        "is_conj",
    ),
    *(
        "untyped_storage",
        "storage",
        "data_ptr",
        "__len__",
        "__repr__",
        "__dir__",
        "requires_grad_",
        "detach_",
    ),
}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_WRITING_OPERATORS = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
}


def name_of(func: Callable[..., Any]) -> str:
    """Such as `add_`, or `shape.__get__` for a property."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        return f"{getattr(descriptor, '__name__', None) or descriptor.fget.__name__}.{name}"
    return name


def describes(func: Callable[..., Any]) -> bool:
    """Whether it concerns only what a tensor is like, and none of its values."""
    name, _, access = name_of(func).partition(".")
    return name not in _VALUE_PROPERTIES if access else name in _DESCRIPTIONS


def writes(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITING_OPERATORS or name == "data.__set__" or kwargs.get("out") is not None


def takes_only_the_form(func: Callable[..., Any], first_is_guarded: bool) -> bool:
    """Whether the subclass serves only as an example of a shape, type or device, as in `zeros_like`."""
    name = name_of(func)
    if first_is_guarded:
        return name.startswith("new_") or name.endswith("_like")
    return name in ("to", "type_as", "view_as", "expand_as", "reshape_as")
