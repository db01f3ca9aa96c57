"""TRL: its two ways around DeepSpeed's stage 3, which reach into internals that we do not have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from hydraspeed.dropin.plug_ins.amending import around
from hydraspeed.dropin.zero.marks import whole_model


def amend_generation(utilities: Any) -> None:
    @around(utilities, "_unwrap_model_for_generation")
    @contextmanager
    def unwrapped(
        original: Callable[..., Any],
        model: Any,
        accelerator: Any,
        gather_deepspeed3_params: bool = True,
        **options: Any,
    ) -> Iterator[Any]:
        with (
            whole_model(model) if gather_deepspeed3_params else nullcontext(),
            original(model, accelerator, gather_deepspeed3_params=False, **options) as module,
        ):
            yield module


def amend_head(utilities: Any) -> None:
    """Its fused head gathers its weight inside both passes, in which ours are at hand."""
    utilities.maybe_gather_lm_head_ctx = lambda *parameters: nullcontext()
