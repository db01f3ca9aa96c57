"""What the reduced gradient is multiplied by, or that the step is skipped: the loss scale, clipping and spikes.

All ranks have the same norm, to the bit, and so decide alike.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from hydraspeed.accelerator import Accelerator
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings, LossScaleSettings
from hydraspeed.engine.parameters import GradientHolder, ParameterTable

_NO_SCALING = LossScaleSettings(initial=1.0, dynamic=False)
# Of the norms that a spike is held against.
_WINDOW, _FEWEST = 50, 5


def gradient_norm(table: ParameterTable, exchange: Exchange) -> float:
    """Of the reduced gradient, with the same bits on every rank."""
    total = _square_sum(gradient_values(table.replicated()), exchange.accelerator)
    if any(entry.shards is not None for entry in table):
        own = _square_sum(gradient_values(table.shards()), exchange.accelerator)
        total += exchange.sum_over_shards([own])[0]
    return math.sqrt(total)


def gradient_values(holders: Iterable[GradientHolder]) -> list[Tensor]:
    """The stored values of dense or coalesced gradients, which can be scaled in place."""
    gradients = (holder.grad for holder in holders if holder.grad is not None)
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def _square_sum(tensors: Sequence[Tensor], accelerator: Accelerator) -> float:
    """Not finite exactly if a value is not. On a GPU, this is the one point at which a step synchronises."""
    total = accelerator.of(tensors[0]).square_sum(tensors) if tensors else 0.0
    if total == math.inf:  # Finite values may have squares that fp32 cannot hold.
        chunks = (chunk for tensor in tensors for chunk in tensor.reshape(-1).split(1 << 20))
        total = sum(chunk.double().square().sum().item() for chunk in chunks)
    return total


def clip_factor(norm: float, limit: float | None) -> float:
    # The formula of torch.nn.utils.clip_grad_norm_.
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


class LossScale:
    """Keeps small fp16 gradients from vanishing in the backward pass."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings.loss_scale if settings.precision == "fp16" else _NO_SCALING
        self.value = self._settings.initial
        self._good_steps = 0
        self._patience = self._settings.hysteresis

    @property
    def can_shrink(self) -> bool:
        """While it can, a skipped step is the scale's doing and no sign of trouble."""
        return self._settings.dynamic and self.value > self._settings.minimum

    def update(self, overflowed: bool) -> None:
        settings = self._settings
        if not settings.dynamic:
            return
        if overflowed:
            self._good_steps = 0
            self._patience -= 1
            if self._patience < 1:
                self.value = max(self.value / 2, settings.minimum)
            return
        self._good_steps += 1
        grows = self._good_steps % settings.window == 0
        if grows:
            self.value *= 2
        if grows or settings.consecutive_hysteresis:
            self._patience = settings.hysteresis

    def state_dict(self) -> dict[str, float] | None:
        state = {"value": self.value, "good_steps": self._good_steps, "patience": self._patience}
        return state if self._settings.dynamic else None

    def load_state_dict(self, state: dict[str, float] | None) -> None:
        if state is not None and self._settings.dynamic:
            self.value = state["value"]
            self._good_steps, self._patience = int(state["good_steps"]), int(state["patience"])


class Spikes:
    """Tells a norm that stands far above the recent ones."""

    def __init__(self, factor: float | None) -> None:
        self._factor = factor
        # Kept even without a factor, for a run that goes on from this one with one.
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self.count = 0

    def observe(self, norm: float) -> bool:
        """Whether this finite norm is a spike. It joins the others either way, so a lasting rise ends the skipping."""
        is_spike = (
            self._factor is not None
            and len(self._norms) >= _FEWEST
            and 0 < self._factor * statistics.median(self._norms) < norm
        )
        self._norms.append(norm)
        self.count += is_spike
        return is_spike

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self._norms), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._norms, self.count = deque(state["norms"], _WINDOW), state["count"]
