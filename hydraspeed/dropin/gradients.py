"""What a script finds in `.grad` between `backward()` and `step()`.

Often that is not the step's gradient: it is one rank's part, or lies in shards, or carries the loss scale.
Clipping it would then be wrong. So each `.grad` is covered with a LazyGrad, whose first use makes all of them
the true mean. A script that never touches them pays only for the lazy gradients.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hydraspeed.dropin.lazy_grad import LazyGrad, Use
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.model.half_weights import gradient_type
from hydraspeed.engine.optim.scaling import clip_factor, gradient_norm, gradient_values
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import TrainingError

# How long a rank that reads a gradient waits for the others. They may be late, or in the script's own barrier.
# Once they have come it is less likely to be a barrier, and the rank waits ten times as long.
PATIENCE_S = 60.0
_engine_numbers = itertools.count()


class _Flags(NamedTuple):
    passes: int
    wants_mean: bool
    # The number of a parameter whose gradient was edited by one rank's part, or -1.
    misused: int
    # Whether anything has been added since the shard groups last averaged with each other.
    is_new: bool


class ScriptGradients:
    def __init__(self, engine: ImplicitEngine, at_boundary: Callable[[], bool]) -> None:
        self._engine = engine
        self._at_boundary = at_boundary
        self._lazy_grads: dict[Entry, LazyGrad] = {}
        # All that have had one in this step. A parameter that is frozen now may still have a gradient in shards.
        self._ever_covered: dict[Entry, None] = {}
        self._zeros: dict[tuple[torch.Size, torch.dtype, torch.device], Tensor] = {}
        # Whether `.grad` holds plain values, as a script would set or read them, without the loss scale.
        self._is_unscaled = True
        # A parameter whose gradient the script has read while that was only this rank's part.
        self._read_locally: Entry | None = None
        self._misused: Entry | None = None
        self._have_come = False
        # After `clip`: whether all ranks have reduced this step, and whether this one has made a pass since.
        self._is_reduced = self._is_new = False
        # Both are the same on all ranks.
        self._place, self._reductions = f"gradient/{next(_engine_numbers)}", 0

    def cover(self) -> None:
        """After a backward pass."""
        engine = self._engine
        if self._lazy_grads or (engine.grads_are_the_mean() and engine.loss_scale.value == 1):
            return
        for entry in (entry for entry in engine.table if not entry.is_dtensor):
            parameter, real = entry.parameter, entry.parameter.grad
            if real is None and not parameter.requires_grad and entry not in self._ever_covered:
                continue
            # On the same memory if possible, for code that reads it without going through PyTorch's functions.
            values = (
                real.data
                if real is not None and real.layout == torch.strided
                else self._zeros_like(parameter)
            )
            lazy_grad = parameter.grad = LazyGrad.of(entry, real, values, self._before_use)
            self._lazy_grads[entry], self._ever_covered[entry] = lazy_grad, None

    def uncover(self) -> None:
        """Before the engine next works on the gradients. Acts on any that the script has cleared or replaced."""
        lazy_grads = self._lazy_grads
        changes = self._remove_lazy_grads()
        if changes and not self._engine.sender.has_sent:
            for entry, gradient in changes.items():
                scale = self._engine.loss_scale.value
                entry.parameter.grad = gradient if gradient is None or scale == 1 else gradient * scale
                if gradient is not None and self._read_locally:
                    self._misused = entry
        elif changes and len(changes) == len(lazy_grads) and all(each is None for each in changes.values()):
            self._engine.zero_grad()
        elif changes:
            self._misused = self._misused or self._read_locally
            self._average()
            for entry, gradient in changes.items():
                entry.parameter.grad = gradient
        if self._is_unscaled:
            self._is_unscaled = False
            self._engine.scale_grads(self._engine.loss_scale.value)

    def _before_use(self, lazy_grad: LazyGrad, use: Use) -> bool:
        entry, engine = lazy_grad.entry, self._engine
        if lazy_grad.seen_version < 0:
            raise TrainingError(
                f"The gradient of {entry.name} was kept past the next backward() or step(), and is gone. Keep a "
                ".clone() of it."
            )
        if entry not in self._lazy_grads:
            return False
        is_derived = self._lazy_grads[entry] is not lazy_grad
        if not engine.sender.has_sent and not self._read_locally:
            derives = use is Use.SCALED_COPY or (use is Use.INDEX and not self._at_boundary())
            if use is Use.SCALE or (derives and engine.loss_scale.value == 1):
                return True
        if is_derived or (use not in (Use.WRITE, Use.SCALE) and not self._can_average(entry, use)):
            self._read_locally = self._read_locally or entry
            if is_derived and use in (Use.WRITE, Use.SCALE):
                self._misused = entry
            return False
        if use is not Use.READ:
            self._misused = self._misused or self._read_locally
        lazy_grads = self._lazy_grads
        self.uncover()
        self._average()
        for entry, each in lazy_grads.items():
            each.covered, each.seen_version = entry.parameter.grad, 0
        return False

    def _can_average(self, entry: Entry, use: Use) -> bool:
        """Waits for the others. Rank 0 alone may log its gradients, and gets their part when they reach `step()`."""
        world = self._engine.world
        if world.size == 1:
            return True
        if use is not Use.NORM and not self._at_boundary() and not self._engine.sender.has_sent:
            return False
        seconds = PATIENCE_S * (10 if self._have_come else 1)
        if not world.all_reach_within(seconds, self._place, self._reductions + 1):
            raise TrainingError(
                f"Rank {world.rank} reads the gradient of {entry.name}, which is the mean over all ranks, but the "
                f"others have neither read one nor ended the step within {seconds:g} s. Read gradients on all ranks "
                "at the same point, or use engine.get_global_grad_norm() after step()."
            )
        self._have_come = True
        return True

    def reduce(self, passes: int) -> int:
        """For `step()`: the engine's `reduce`, which also finds the ranks' largest `passes`.

        Other ranks may be asking for the mean instead. They get it first.
        """
        passes = self._settle(passes)
        self.forget()
        return passes

    def clip(self, limit: float | None) -> float:
        """Before `step()`: the mean's norm. The mean is clipped where it lies, in shards too. Every rank calls this."""
        engine = self._engine
        self._settle(0)
        self._is_reduced = True
        norm = gradient_norm(engine.table, engine.exchange) / engine.loss_scale.value
        if math.isfinite(norm) and (factor := clip_factor(norm, limit)) < 1:
            for each in gradient_values([*engine.table.replicated(), *engine.table.shards()]):
                each.mul_(factor)
        engine.restore_gradients()
        self.cover()
        return norm

    def before_pass(self) -> None:
        self._is_new = True
        self.uncover()

    def _settle(self, passes: int) -> int:
        self.uncover()
        while (agreed := self._reduce(passes, wants_mean=False)).wants_mean:
            self._engine.gather_gradients()
        return agreed.passes

    def forget(self) -> None:
        """When the step's gradients are used up, or dropped."""
        self._remove_lazy_grads()
        self._ever_covered.clear()
        self._is_reduced = False
        self._is_unscaled, self._read_locally, self._misused = True, None, None

    def _average(self) -> None:
        self._reduce(0, wants_mean=True)
        self._engine.gather_gradients()
        self._engine.scale_grads(1 / self._engine.loss_scale.value)
        self._is_unscaled, self._read_locally = True, None

    def _reduce(self, passes: int, wants_mean: bool) -> _Flags:
        self._reductions += 1
        self._engine.world.announce(self._place, self._reductions)
        misused = list(self._engine.table).index(self._misused) if self._misused else -1
        own, self._is_new = _Flags(passes, wants_mean, misused, self._is_new), False
        agreed = self._engine.reduce(own, across_replicas=not self._is_reduced)
        if agreed.is_new and self._is_reduced and self._engine.exchange.replicas is not None:
            self._engine.reduce()
        if (number := agreed.misused) >= 0:
            self._misused = self._read_locally = None
            raise TrainingError(
                f"The gradient of {list(self._engine.table)[number].name} was edited on the strength of "
                "one rank's part, so the result would depend on the split of the batch. Edit gradients on all ranks, "
                "and only where engine.is_gradient_accumulation_boundary(), or set gradient_clipping in the config."
            )
        return agreed

    def _zeros_like(self, parameter: Tensor) -> Tensor:
        """Without memory of their own."""
        if (form := (parameter.shape, gradient_type(parameter), parameter.device)) not in self._zeros:
            self._zeros[form] = parameter.new_zeros((), dtype=gradient_type(parameter)).expand(
                parameter.shape
            )
        return self._zeros[form]

    def _remove_lazy_grads(self) -> dict[Entry, Tensor | None]:
        """Returns what the script has put in the place of any."""
        lazy_grads, self._lazy_grads = self._lazy_grads, {}
        has_sent = bool(lazy_grads) and self._engine.sender.has_sent
        found = {
            entry: entry.parameter.grad
            for entry, each in lazy_grads.items()
            if entry.parameter.grad is not each
        }
        changes = {
            entry: each.covered if isinstance(each, LazyGrad) else each for entry, each in found.items()
        }
        for entry, lazy_grad in lazy_grads.items():
            entry.parameter.grad = real = lazy_grad.covered
            if self._read_locally and real is not None and real._version != lazy_grad.seen_version:
                self._misused = self._read_locally  # Through a view.
            if has_sent:
                lazy_grad.covered, lazy_grad.seen_version = None, -1
        return changes
