"""Switches dropout off, and nothing else: eval mode would also hide what BatchNorm does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn import functional

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@contextmanager
def without_dropout() -> Iterator[None]:
    attend: Any = functional.scaled_dot_product_attention
    recurrent = nn.RNNBase.__init__

    def attention(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    def build_recurrent(module: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
        recurrent(module, *args, **kwargs)
        module.dropout = 0.0

    replacements: dict[tuple[object, str], Any] = {
        **{(functional, name): lambda input, *args, **kwargs: input for name in _FUNCTIONS},
        (functional, "scaled_dot_product_attention"): attention,
        (nn.RNNBase, "__init__"): build_recurrent,
    }
    originals = {place: getattr(*place) for place in replacements}
    try:
        for place, replacement in replacements.items():
            setattr(*place, replacement)
        yield
    finally:
        for place, original in originals.items():
            setattr(*place, original)
