"""A task's step as plain PyTorch takes it: one process, fp32, and no engine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import MicroBatch
from hydraspeed.data.randomness import seed_everything, seed_group, seed_step
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.model.placement import promote
from hydraspeed.engine.optim.kernels import fit_gradients
from hydraspeed.engine.parameters import ParameterTable
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tasks.protocol import Referenced
from hydraspeed.train import conflict
from hydraspeed.train.sums import Counts, local_counts
from hydraspeed.train.workload import Workload

# By the parameter's name, on the CPU.
Tensors = dict[str, Tensor]
# For each rank, its micro-batches.
Split = Sequence[Sequence[MicroBatch]]


class Pass(NamedTuple):
    gradients: Tensors
    sums: dict[str, float]
    counts: Mapping[str, float]


class Reference:
    def __init__(self, settings: Settings, workload: Workload) -> None:
        self._settings, self.task, self._device = settings, workload.task, workload.world.device
        self.model = model = workload.model
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_meta:  # It gets the engine's values.
                real = torch.zeros_like(tensor, device="cpu")
                torch.utils.swap_tensors(
                    tensor,
                    nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real,
                )
        promote([*model.parameters(), *model.buffers()])
        self._optimizer = workload.build_optimizer(settings, model.to(self._device))
        self._parameters = {entry.name: entry.parameter for entry in ParameterTable(model, self._optimizer)}
        for parameter in self._parameters.values():
            parameter.data = parameter.data.to(self._device)
        self._buffers: Tensors = {}
        self._initial: Tensors = {}

    @torch.no_grad()
    def load(self, weights: Tensors, buffers: Tensors) -> None:
        """So that a step's comparison does not inherit the rounding of the steps before."""
        for name, values in weights.items():
            self._parameters[name].copy_(values)
        self._buffers = buffers
        if self.task.has("reference_outputs") and not self._initial:
            self._initial = {
                name: weights[name] for name, each in self._parameters.items() if each.requires_grad
            }

    def rollout(self, samples: list[Any], seed: int) -> list[Any]:
        seed_everything(seed, self._device)
        with evaluating(self.model):
            return self.task.rollout(self.model, samples, is_rehearsal=False)

    def run(self, split: Split, seed: int, precision: str = "fp32") -> Pass:
        """The gradient of the whole step's loss, with each of the split's micro-batches in a pass of its own."""
        batches = [each for own in split for each in own if each.samples]
        counts = Counts(local_counts(batches), sum(each.samples for each in batches))
        trained = {name: each for name, each in self._parameters.items() if each.requires_grad}
        weights = self.task.loss_weights(self._settings.backward.loss_weights)
        by_loss: dict[str, Tensors] = {}
        sums: dict[str, float] = defaultdict(float)
        # Small gradients would vanish in fp16.
        scale = 1024.0 if precision == "fp16" else 1.0
        for rank, own in enumerate(split):
            self._put_buffers()
            seed_step(self._settings.seed, seed, rank, self._device)
            for micro_batch in own:
                for name, total in (
                    self._losses(micro_batch, precision).items() if micro_batch.samples else ()
                ):
                    sums[name] += total.item()
                    factor = counts.share(name) * weights.get(name, 1.0)
                    if total.requires_grad:
                        found = torch.autograd.grad(
                            total * (factor * scale),
                            list(trained.values()),
                            retain_graph=True,
                            allow_unused=True,
                        )
                        _add(
                            by_loss.setdefault(name, {}),
                            {key: each for key, each in zip(trained, found, strict=True) if each is not None},
                            1 / scale,
                        )
        return Pass(self._combined([by_loss[name] for name in sorted(by_loss)]), sums, counts.by_name)

    def updated(self, gradients: Tensors) -> Tensors:
        """The weights after clipping these gradients and stepping with them."""
        norm = sum(each.to_dense().double().square().sum().item() for each in gradients.values()) ** 0.5
        limit = self._settings.backward.clip_norm
        factor = 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))
        for name, parameter in self._parameters.items():
            parameter.grad = (gradients[name] * factor).to(parameter) if name in gradients else None
        fit_gradients(self._optimizer)
        self._optimizer.step()
        return {name: each.detach().cpu() for name, each in self._parameters.items()}

    def _losses(self, micro_batch: MicroBatch, precision: str) -> dict[str, Tensor]:
        batch = to_device(micro_batch.batch, self._device)
        with torch.autocast(
            self._device.type, WIRE_DTYPES[precision] if precision != "fp32" else None, precision != "fp32"
        ):
            if self._initial:
                batch = Referenced(batch, self._initial_outputs(batch))
            seed_group(self._settings.seed, micro_batch.group, self._device)
            return self.task.losses_of_pass(self.model, batch, micro_batch.samples)

    def _initial_outputs(self, batch: Any) -> Tensor:
        trained = {name: self._parameters[name].data for name in self._initial}
        for name, values in self._initial.items():
            self._parameters[name].data = values.to(trained[name])
        with evaluating(self.model):
            outputs = self.task.reference_outputs(self.model, batch)
        torch.clear_autocast_cache()
        for name, values in trained.items():
            self._parameters[name].data = values
        return outputs

    @torch.no_grad()
    def _put_buffers(self) -> None:
        for name, buffer in self.model.named_buffers():
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                buffer.copy_(self._buffers[name])

    def _combined(self, gradients: list[Tensors]) -> Tensors:
        factors = [1.0] * len(gradients)
        if self._settings.backward.combine == "pcgrad":
            factors = conflict.pcgrad(
                [[_inner(first, second) for second in gradients] for first in gradients]
            )
        total: Tensors = {}
        for own, factor in zip(gradients, factors, strict=True):
            _add(total, own, factor)
        return total


def _add(total: Tensors, terms: Tensors, factor: float) -> None:
    for name, term in terms.items():
        total[name] = term.to_dense().cpu() * factor + total.get(name, 0)


def _inner(first: Tensors, second: Tensors) -> float:
    return sum((first[name].double() * second[name]).sum().item() for name in first.keys() & second.keys())
