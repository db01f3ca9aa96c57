"""LongRoPE, as Phi-3 has it, scales positions in one way up to a length and in another above it.

transformers chooses by the longest sample of a pass, so a short one's loss would depend on its neighbours.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def long_tokens(model: Any, lengths: list[int], device: torch.device) -> Tensor | None:
    """Whether each token's sample is above that length. None if the samples are all of one kind."""
    if not min(lengths) <= (limit := limit_of(model)) < max(lengths):
        return None
    own = torch.tensor(lengths, device="cpu")
    return (own > limit).repeat_interleave(own).to(device, non_blocking=True)


@contextmanager
def scaled_apart(model: Any, is_long: Tensor | None) -> Iterator[None]:
    """`is_long` has the shape of the pass's inputs."""

    def choose(module: nn.Module, args: Any, kwargs: Any, as_long: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        assert is_long is not None
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        call.arguments["position_ids"] = call.arguments["position_ids"].clamp(max=limit_of(model) - 1)
        as_short = module.forward(*call.args, **call.kwargs)
        return tuple(torch.where(is_long[..., None], *pair) for pair in zip(as_long, as_short, strict=True))

    with ExitStack() as hooks:
        for module in () if is_long is None else model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                hooks.enter_context(module.register_forward_hook(choose, with_kwargs=True))
        yield


def limit_of(model: Any) -> int:
    """0 for a model without LongRoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
