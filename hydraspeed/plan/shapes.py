"""What an operation would return, as torch's fake tensors work it out. Each case is asked only once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydraspeed.private.torch import FakeTensor, FakeTensorMode, tree_map_only


class Form(NamedTuple):
    """A tensor, less its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    storage_bytes: int
    device: torch.device
    # The number of the input whose memory it shares, if any.
    alias_of: int | None


class Shapes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        self._known: dict[Any, Any] = {}

    def of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, with a Form in each tensor's place."""
        key = func, key_of(args), key_of(kwargs.items())
        try:
            known = self._known.get(key)
        except (TypeError, NotImplementedError):  # An argument has no hash, as a process group has none.
            return self._ask(func, args, kwargs)
        return self._known.setdefault(key, self._ask(func, args, kwargs)) if known is None else known

    def _ask(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Any] = []

        def fake(tensor: Tensor) -> Tensor:
            blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            inputs.append(blank.untyped_storage())
            return FakeTensor(self._mode, blank, tensor.device)

        def form(tensor: Tensor) -> Form:
            if tensor.layout != torch.strided:
                raise NotImplementedError("a sparse tensor's size depends on its values")
            storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
            alias = next((number for number, each in enumerate(inputs) if each is storage), None)
            return Form(
                tensor.shape, tensor.stride(), tensor.dtype, offset, storage.nbytes(), tensor.device, alias
            )

        args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
        with self._mode:
            return tree_map_only(Tensor, form, func(*args, **kwargs))


def key_of(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype, each.is_meta)
            if isinstance(each, Tensor)
            else key_of(each)
            if isinstance(each, list | tuple)
            else (each, type(each))
            for each in values
        ]
    )
