"""Refuses a hook on a parameter whose result would depend on the split of the batch.

A hook sees a part of the step's gradient, times any loss scale. Masking or scaling the parts does the same to
their mean. Clamping or normalising them does not.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hydraspeed.accelerator import accelerator_of
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import TrainingError
from hydraspeed.private.torch import without_subclasses

# The sizes of the trial gradients. The larger meets any clamp, and still fits in fp16.
_SMALL, _LARGE = 2.0**-5, 2.0**10


def check_hooks(weights: Mapping[Tensor, Entry], may_add: bool) -> None:
    """Has each new hook tried when it next runs. `may_add`: a term that it adds, as a decay, counts just once."""
    with without_subclasses():
        for weight, entry in weights.items():
            kinds = (
                (weight._backward_hooks, _Checked),
                (weight._post_accumulate_grad_hooks, _CheckedPostAccumulateHook),
            )
            for hooks, kind in kinds:
                for key, hook in (hooks or {}).items():
                    if not isinstance(hook, _Checked):
                        hooks[key] = kind(hook, entry.name, may_add)  # type: ignore[index]


class _Checked:
    def __init__(self, hook: Callable[[Tensor], Any], name: str, may_add: bool) -> None:
        self._hook, self._name, self._may_add, self._is_due = hook, name, may_add, True

    def __call__(self, gradient: Tensor | None) -> Any:
        if not self._is_due or not _is_plain(gradient):
            return self._hook(gradient)  # type: ignore[arg-type]
        assert gradient is not None
        before, version = gradient.clone(), gradient._version
        result = self._hook(gradient)
        # One that only looks is not called again, as it may be counting or logging.
        is_idle = (result is None or result is gradient) and gradient._version == version
        self._probe(
            None if is_idle else before, lambda each: each if (new := self._hook(each)) is None else new
        )
        return result

    @torch.no_grad()
    def _probe(self, gradient: Tensor | None, apply: Callable[[Tensor], Tensor]) -> None:
        if gradient is not None and not 0 < (largest := float(gradient.abs().max())) < math.inf:
            return  # It says nothing, so the next one is tried.
        self._is_due = False
        if gradient is None:
            return
        unit = (gradient.double() / largest).to(gradient.dtype)
        results = []
        for factor in (0, _SMALL, _SMALL, _LARGE):
            with accelerator_of(gradient.device).fork_rng():
                results.append(apply(unit * factor).double().nan_to_num())
        added = results[0] * self._may_add
        small, again, large = (
            (results[1] - added) / _SMALL,
            (results[2] - added) / _SMALL,
            (results[3] - added) / _LARGE,
        )
        # One that answers otherwise each time has a state of its own, and cannot be judged.
        if torch.equal(small, again) and (large - small).norm() > 0.05 * max(small.norm(), large.norm()):
            raise TrainingError(
                f"A hook on {self._name} does more than mask or scale its gradient. It sees only one pass on one "
                "rank, so the result would depend on how the batch is split. Edit .grad between backward() and "
                "step() instead, or clip by the norm: gradient_clipping in a script, backward.clip_norm in a run."
            )


class _CheckedPostAccumulateHook(_Checked):
    """One that gets the parameter, once its `.grad` has been added to."""

    def __call__(self, parameter: Any) -> None:
        if not self._is_due or not _is_plain(gradient := parameter.grad):
            self._hook(parameter)
            return
        before, version = gradient.clone(), gradient._version
        self._hook(parameter)
        result = parameter.grad

        def apply(probe: Tensor) -> Tensor:
            parameter.grad = probe
            try:
                self._hook(parameter)
                return parameter.grad  # type: ignore[no-any-return]
            finally:
                parameter.grad = result

        is_idle = result is None or (result is gradient and gradient._version == version)
        self._probe(None if is_idle else before, apply)


def _is_plain(gradient: Tensor | None) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided and gradient.numel() > 0
