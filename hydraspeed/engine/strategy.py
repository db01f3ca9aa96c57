"""What the engine asks of a way to spread a step over ranks. The base class is the way of a single rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydraspeed.comm.courier import Courier
from hydraspeed.comm.exchange import exchange_for
from hydraspeed.comm.team import Team
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.hooks import Hooks
from hydraspeed.engine.norm import square_sum, values_of
from hydraspeed.engine.sparse import fit_gradients
from hydraspeed.errors import ConfigError, TrainingError


class Place(NamedTuple):
    parameter: Tensor
    # In the flattened parameter.
    start: int


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    return (
        [parameter for group in optimizer.param_groups for parameter in group["params"]] if optimizer else []
    )


class Strategy:
    # Whether a rank can leave out passes that the others make, and still end the step with them.
    survives_a_failed_pass = True

    def __init__(
        self, module: nn.Module, optimizer: Optimizer | None, team: Team, settings: EngineSettings
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.team = team
        self.settings = settings
        # An optimizer may also hold tensors from outside the model, such as a learnt temperature.
        self.parameters = list(dict.fromkeys(chain(module.parameters(), parameters_of(optimizer))))
        self.dtype, self.device = _common_type(module, self.parameters)
        self.courier = Courier(
            exchange_for(settings, team, self.dtype, self.device), team, self.dtype, self.device
        )
        # What a bare `loss.backward()` is multiplied by, so that it counts as `engine.backward(loss)` does.
        self.bare_factor = 1 / settings.gas
        self._in_engine = False
        self._hooks = Hooks()
        self._watched: set[Tensor] = set()
        self._watch_new_parameters()
        if optimizer is not None:
            self._hooks.keep(optimizer.register_step_pre_hook(self._refuse_bare_update))

    def backward(self, loss: Tensor, retain_graph: bool, last_micro_batch: bool) -> None:
        with self._inside():
            loss.backward(retain_graph=retain_graph)

    def reduce(self) -> None:
        """Turn what has accumulated on each rank into the mean over the ranks."""
        self._watch_new_parameters()
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()

    def gradient_values(self) -> list[Tensor]:
        """This rank's part of the reduced gradient, in as few tensors as can be."""
        return [values_of(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def gradient_square_sum(self) -> float:
        return square_sum(self.gradient_values())

    def update(self, factor: float) -> None:
        """Multiply the reduced gradient by `factor`, and let the optimizer step."""
        assert self.optimizer is not None
        if factor != 1 and (values := self.gradient_values()):
            torch._foreach_mul_(values, factor)
        fit_gradients(self.optimizer)
        with self._inside():
            self.optimizer.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def end_step(self) -> None:
        self.zero_grad()

    def share_buffers(self) -> None:
        """Running statistics differ between ranks. As under DistributedDataParallel, rank 0's count."""
        self.team.copy_from_first(list(self.module.buffers()))

    def full_state_dict(self) -> dict[str, Any]:
        self.share_buffers()
        return {
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in self.module.state_dict().items()
        }

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where a tensor that the optimizer holds lies in its parameter. None if it is the whole of it."""
        return None

    def weights_loaded(self) -> None:
        """A checkpoint has overwritten the model's weights."""

    def close(self) -> None:
        self._hooks.remove()

    def _watch_new_parameters(self) -> list[Tensor]:
        """Those that were unfrozen, or added to the optimizer, since the last call."""
        candidates = dict.fromkeys(chain(self.parameters, parameters_of(self.optimizer)))
        new = [each for each in candidates if each.requires_grad and each not in self._watched]
        self.parameters = list(candidates)
        self._watched.update(new)
        for parameter in new if self.bare_factor != 1 else ():
            self._hooks.before_accumulation(parameter, self._scale_bare_gradient)
        return new

    def _scale_bare_gradient(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        return None if self._in_engine or gradients[0] is None else (gradients[0] * self.bare_factor,)

    def _refuse_bare_update(self, *_: object) -> None:
        if not self._in_engine:
            raise TrainingError(
                "Call engine.step(), not optimizer.step(): the engine averages the gradients."
            )

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._in_engine = True
        try:
            yield
        finally:
            self._in_engine = False


def _common_type(module: nn.Module, parameters: list[Tensor]) -> tuple[torch.dtype, torch.device]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad] or parameters
    if not trainable:
        raise ConfigError("The model has no parameters.")
    first = trainable[0]
    for parameter in trainable:
        alike = (parameter.dtype, parameter.device) == (first.dtype, first.device)
        if parameter.requires_grad and not (alike and parameter.dtype in (torch.float32, torch.float64)):
            name = next((name for name, each in module.named_parameters() if each is parameter), "(unnamed)")
            raise ConfigError(
                f"The parameter {name} is {parameter.dtype} on {parameter.device}. Trainable parameters must "
                "lie on one device, and be all float32 or all float64."
            )
    return first.dtype, first.device
