"""What a script finds in `.grad` between `backward()` and `step()`.

Often that is not the step's gradient: it is one rank's part, or lies in shards, or carries the loss scale.
Clipping it would then be wrong. So each `.grad` is covered with a stand-in, whose first use makes all of them
the true mean. A script that never touches them pays only for the stand-ins.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from hydraspeed.comm.world import Flags
from hydraspeed.dropin.lazy_grad import StandIn, Use
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.model.half_weights import gradient_type
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import TrainingError

# How long a rank that reads a gradient waits for the others. They may be late, or in the script's own barrier.
# Once they have come it is less likely to be a barrier, and the rank waits ten times as long.
PATIENCE_S = 60.0
_engine_numbers = itertools.count()


class ScriptGradients:
    def __init__(self, engine: Engine, at_boundary: Callable[[], bool]) -> None:
        self._engine = engine
        self._at_boundary = at_boundary
        self._stand_ins: dict[Entry, StandIn] = {}
        # All that have had one in this step. A parameter that is frozen now may still have a gradient in shards.
        self._ever_covered: dict[Entry, None] = {}
        self._zeros: dict[tuple[torch.Size, torch.dtype, torch.device], Tensor] = {}
        # Whether `.grad` holds plain values, as a script would set or read them, without the loss scale.
        self._is_unscaled = True
        # A parameter whose gradient the script has read while that was only this rank's part.
        self._read_locally: Entry | None = None
        self._misused: Entry | None = None
        self._have_come = False
        # Both are the same on all ranks.
        self._place, self._reductions = f"gradient/{next(_engine_numbers)}", 0

    def cover(self) -> None:
        """After a backward pass."""
        engine = self._engine
        if self._stand_ins or (engine.reducers.grads_are_the_mean() and engine.loss_scale.value == 1):
            return
        for entry in engine.reducers.whole_entries():
            parameter, real = entry.parameter, entry.parameter.grad
            if real is None and not parameter.requires_grad and entry not in self._ever_covered:
                continue
            # On the same memory if possible, for code that reads it without going through PyTorch's functions.
            values = (
                real.data
                if real is not None and real.layout == torch.strided
                else self._zeros_like(parameter)
            )
            stand_in = parameter.grad = StandIn.of(entry, real, values, self._before_use)
            self._stand_ins[entry], self._ever_covered[entry] = stand_in, None

    def uncover(self) -> None:
        """Before the engine next works on the gradients. Acts on any that the script has cleared or replaced."""
        stand_ins = self._stand_ins
        changes = self._take_stand_ins_off()
        if changes and not self._engine.reducers.has_sent():
            for entry, gradient in changes.items():
                scale = self._engine.loss_scale.value
                entry.parameter.grad = gradient if gradient is None or scale == 1 else gradient * scale
                if gradient is not None and self._read_locally:
                    self._misused = entry
        elif changes and len(changes) == len(stand_ins) and all(each is None for each in changes.values()):
            self._engine.zero_grad()
        elif changes:
            self._misused = self._misused or self._read_locally
            self._average()
            for entry, gradient in changes.items():
                entry.parameter.grad = gradient
        if self._is_unscaled:
            self._is_unscaled = False
            self._engine.reducers.scale_grads(self._engine.loss_scale.value)

    def _before_use(self, stand_in: StandIn, use: Use) -> bool:
        entry, engine = stand_in.entry, self._engine
        if stand_in.seen_version < 0:
            raise TrainingError(
                f"The gradient of {entry.name} was kept past the next backward() or step(), and is gone. Keep a "
                ".clone() of it."
            )
        if entry not in self._stand_ins:
            return False
        is_derived = self._stand_ins[entry] is not stand_in
        if not engine.reducers.has_sent() and not self._read_locally:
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
        stand_ins = self._stand_ins
        self.uncover()
        self._average()
        for entry, each in stand_ins.items():
            each.covered, each.seen_version = entry.parameter.grad, 0
        return False

    def _can_average(self, entry: Entry, use: Use) -> bool:
        """Waits for the others. Rank 0 alone may log its gradients, and gets their part when they reach `step()`."""
        world = self._engine.world
        if world.size == 1:
            return True
        if use is not Use.NORM and not self._at_boundary() and not self._engine.reducers.has_sent():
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
        self.uncover()
        while any((agreed := self._reduce(passes, wants_mean=False))["wants_mean"]):
            self._engine.gather_gradients()
        self.forget()
        return agreed["passes"][0]

    def forget(self) -> None:
        """When the step's gradients are used up, or dropped."""
        self._take_stand_ins_off()
        self._ever_covered.clear()
        self._is_unscaled, self._read_locally, self._misused = True, None, None

    def _average(self) -> None:
        self._reduce(0, wants_mean=True)
        self._engine.gather_gradients()
        self._engine.reducers.scale_grads(1 / self._engine.loss_scale.value)
        self._is_unscaled, self._read_locally = True, None

    def _reduce(self, passes: int, wants_mean: bool) -> Flags:
        self._reductions += 1
        self._engine.world.announce(self._place, self._reductions)
        misused = list(self._engine.table).index(self._misused) if self._misused else -1
        agreed = self._engine.reduce({"passes": [passes], "wants_mean": [wants_mean], "misused": [misused]})
        if (number := agreed["misused"][0]) >= 0:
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

    def _take_stand_ins_off(self) -> dict[Entry, Tensor | None]:
        """Returns what the script has put in the place of any."""
        stand_ins, self._stand_ins = self._stand_ins, {}
        has_sent = bool(stand_ins) and self._engine.reducers.has_sent()
        found = {
            entry: entry.parameter.grad
            for entry, each in stand_ins.items()
            if entry.parameter.grad is not each
        }
        changes = {
            entry: each.covered if isinstance(each, StandIn) else each for entry, each in found.items()
        }
        for entry, stand_in in stand_ins.items():
            entry.parameter.grad = real = stand_in.covered
            if self._read_locally and real is not None and real._version != stand_in.seen_version:
                self._misused = self._read_locally  # Through a view.
            if has_sent:
                stand_in.covered, stand_in.seen_version = None, -1
        return changes
