"""Takes the place of Accelerate's wrapper of the engine.

That one steps inside `backward`. So it ignores the script's clipping and its own count of micro-batches, and makes
two steps of two losses. Here `backward`, `clip_grad_norm_`, `step` and `zero_grad` mean what they do without DeepSpeed.
"""

import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hydraspeed.dropin.engine import DeepSpeedEngine
from hydraspeed.engine.model.hooks import ModelBoundHook
from hydraspeed.errors import TrainingError

# No script accumulates as many by its own count.
MOST_PASSES_WITHOUT_A_STEP = 4096
# Where Accelerate has DeepSpeed clip, if the config gives no limit.
_DEFAULT_LIMIT = 1.0


class Steps:
    def __init__(self, engine: DeepSpeedEngine, gradient_state: Any, clipping_is_open: bool) -> None:
        self.engine, self._state = engine, gradient_state
        engine._engine.external_backward.divisor = 1  # Only Accelerate's own `backward` divides by gas.
        # Has an entry once the engine has stepped. Not a method as the listener, which would keep the engine alive.
        self._made: list[None] = []
        engine._step_listeners.append(partial(self._made.append, None))
        self._may_expect_clipping = clipping_is_open
        # Whether the last pass has left a window of accumulation open, and how many have ended since the last step.
        self._is_open, self._windows = False, 0
        self._clips = False
        # From before the script's clipping.
        self._norm: float | None = None
        me = weakref.proxy(self)
        before_saving = ModelBoundHook(lambda *_: me.require_steps(after=2))
        weakref.finalize(self, engine.module.register_state_dict_pre_hook(before_saving).remove)

    def backward(self, loss: Tensor, sync_gradients: bool = True, **options: Any) -> None:
        self.require_steps(after=MOST_PASSES_WITHOUT_A_STEP)
        self.engine.set_gradient_accumulation_boundary(sync_gradients)
        self.engine.backward(loss, **options)
        self._made.clear()
        self._is_open, self._windows, self._norm = not sync_gradients, self._windows + sync_gradients, None
        if sync_gradients and not self._clips:
            self.engine._clip_gradients(None)  # Such a script may ask for `get_global_grad_norm()`.

    def clip(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self._clips = True
        if not self._state.sync_gradients:
            # A part of the step's gradient, whose clipping would depend on the split.
            return torch.tensor(self.engine.get_global_grad_norm() or 0.0, device=self.engine.device)
        self.engine.set_gradient_accumulation_boundary(True)
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if norm_type != 2 or not self.engine._are_all_trained(listed):
            return torch.nn.utils.clip_grad_norm_(listed, max_norm, norm_type)
        norm = self.engine._clip_gradients(max_norm)
        self._norm = norm if self._norm is None else self._norm
        return torch.tensor(norm, device=self.engine.device)

    def step(self) -> None:
        engine = self.engine
        # A script for DeepSpeed may have called the engine's `step` itself.
        is_made = bool(self._made)
        self._made.clear()
        if is_made or not self._state.sync_gradients:
            return
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        self._made.clear()
        if self._norm is not None:
            self.engine._note_grad_norm(self._norm)
        self._is_open, self._windows, self._norm = False, 0, None
        if self._may_expect_clipping and not self._clips and self.get_global_grad_norm() > _DEFAULT_LIMIT:
            self._may_expect_clipping = False
            if self.engine.global_rank == 0:
                warnings.warn(
                    "Gradients are not clipped, since neither the script nor the config asks for it. Accelerate has "
                    f'DeepSpeed clip at {_DEFAULT_LIMIT}. To keep that, set "gradient_clipping": {_DEFAULT_LIMIT}.',
                    stacklevel=4,
                )

    def zero_grad(self) -> None:
        """Not in mid-window, where a script that calls it before each pass means to keep the earlier ones."""
        if self._state.sync_gradients and not self._is_open:
            self.engine.zero_grad()
            self._windows = 0

    def get_global_grad_norm(self) -> float:
        return self.engine.get_global_grad_norm() or 0.0

    def require_steps(self, after: int) -> None:
        if not self.engine.global_steps and self._windows >= after:
            raise TrainingError(
                f"The script has called accelerator.backward() {self._windows} times, and optimizer.step() never, so "
                "nothing has been learnt. Call it after backward(), as without DeepSpeed."
            )
