"""Gives BatchNorm the statistics that one process would have: of the whole step, or of its groups in turn."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from hydraspeed.comm.world import World
from hydraspeed.data.batches import MicroBatch
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import TrainingError
from hydraspeed.train.batch_norm import handled_by, moments, normalize, takes_batch_statistics, watch
from hydraspeed.train.split_rules import batch_norm_refusal

_RUNNING = ("running_mean", "running_var")
_groups: WeakKeyDictionary[World, dist.ProcessGroup] = WeakKeyDictionary()


class Norms:
    """The base class leaves the layers as they are. Every rank makes each call."""

    has_collectives = False

    @contextmanager
    def step(self, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
        """Around a rank's forward and backward passes."""
        yield

    def begin_pass(self, micro_batch: MicroBatch) -> None:
        pass


def norms_for(engine: Engine, in_groups: bool) -> Norms:
    if in_groups:
        return _GroupsInTurn(engine) if engine.world.size > 1 else Norms()
    has_layers = any(isinstance(module, _BatchNorm) for module in engine.model.modules())
    return _WholeStep(engine) if has_layers else Norms()


class _WholeStep(Norms):
    """Each call of a layer is one message, and its backward pass another.

    All messages have one length, and say which call they are of. So ranks that call different layers never crash
    the backend, and are found out before the update, with no wait for the device until then.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._world = engine, engine.world
        self._layers = [module for module in engine.model.modules() if isinstance(module, _BatchNorm)]
        self._length = 2 + 2 * max(layer.num_features for layer in self._layers)
        self.has_collectives = engine.world.size > 1
        if self.has_collectives and engine.world not in _groups:
            # Its own, since other threads send the gradients meanwhile.
            _groups[engine.world] = engine.world.split([list(range(engine.world.size))])
        self._passes, self._is_dummy = 1, False
        self._mismatches: list[Tensor] = []

    @contextmanager
    def step(self, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
        self._passes, self._is_dummy, self._mismatches = (
            len(micro_batches),
            not any(each.samples for each in micro_batches[:1]),
            [],
        )
        with handled_by(self._handle if self._passes > 1 or self.has_collectives else None):
            yield
        if self.has_collectives and (self._mismatches or any(map(takes_batch_statistics, self._layers))):
            self.sum("the end of the pass", torch.zeros(1, dtype=torch.float64, device=self._engine.device))
            if torch.stack(self._mismatches).any():
                raise TrainingError(
                    "The ranks have not run the same BatchNorm layers in the same order, so those cannot take the "
                    "whole step's statistics. Make the same choices on all ranks, or set batch.group_size."
                )

    def sum(self, where: str, values: Tensor) -> Tensor:
        """Over the ranks."""
        self._engine.meet(where)
        token = zlib.crc32(where.encode())
        message = values.new_full((max(self._length, 1 + len(values)),), token)
        message[1 : 1 + len(values)] = values
        dist.all_reduce(message, group=_groups[self._world])
        self._mismatches.append(message[0] != token * self._world.size)
        return message[1 : 1 + len(values)].clone()

    def _handle(
        self, name: str, layer: nn.Module, function: Callable[..., Tensor], call: dict[str, Any]
    ) -> Tensor:
        if function is not functional.batch_norm:
            return function(**call)
        if self._passes > 1:
            raise batch_norm_refusal(name, self._passes)
        mean, variance = moments(values := call["input"])
        count = 0 if self._is_dummy else values.numel() // len(mean)
        # In fp64, where the difference of the squares loses nothing that fp32 had.
        own = torch.cat([mean.new_ones(1).double(), mean.double(), variance + mean.double().square()]) * count
        sums = _Sum.apply(self, f"the BatchNorm layer {name}", own)
        total = sums[0].detach()
        whole_mean, squares = (sums[1:] / total.clamp(min=1)).chunk(2)
        whole_variance = (squares - whole_mean.square()).clamp(min=0)
        if call["running_mean"] is not None:
            unbiased = whole_variance.detach() * total / (total - 1).clamp(min=1)
            for key, new in zip(_RUNNING, (whole_mean.detach(), unbiased), strict=True):
                call[key].data.lerp_(new.to(call[key].dtype), call["momentum"])
        return normalize(call, whole_mean.to(mean.dtype), whole_variance.to(mean.dtype))


class _Sum(torch.autograd.Function):
    """Over the ranks. The step's loss is the sum of theirs, and so is the gradient."""

    @staticmethod
    def forward(ctx: Any, norms: _WholeStep, where: str, values: Tensor) -> Tensor:
        ctx.norms, ctx.where = norms, where
        return norms.sum(where, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _Sum.apply(ctx.norms, f"the backward pass of {ctx.where}", gradient)


@dataclass
class _Running:
    """What a rank's passes do to a running statistic: they leave `kept` times its old value, plus `added`."""

    added: Tensor
    kept: float = 1.0
    # With a momentum of None, how many calls there were. Each then weighs the same.
    calls: int = 0


class _GroupsInTurn(Norms):
    """A group needs no other's statistics. The running ones are put together at the end, in the step's order."""

    def __init__(self, engine: Engine) -> None:
        self._world = engine.world
        watch(engine.model, _may_keep_statistics)
        self._layers = list(filter(_may_keep_statistics, engine.model.modules()))
        self._running: dict[Tensor, _Running] = {}
        self._counted: list[Tensor] | None = None

    @contextmanager
    def step(self, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
        owned = [(layer, each) for layer in self._layers for each in layer.buffers(recurse=False)]
        statistics = {each: layer for layer, each in owned if _is_statistic(each)}
        self._counters = list({each: None for _, each in owned if _is_counter(each)})
        self._running = {each: _Running(torch.zeros_like(each)) for each in statistics}
        self._counted, before = None, [each.clone() for each in self._counters]
        with handled_by(self._handle):
            yield
        if statistics:
            self._combine(statistics, dict(zip(self._counters, before, strict=True)))

    def begin_pass(self, micro_batch: MicroBatch) -> None:
        # Dummies come last.
        if not micro_batch.samples and self._counted is None:
            self._counted = [each.clone() for each in self._counters]

    def _handle(
        self, name: str, layer: nn.Module, function: Callable[..., Tensor], call: dict[str, Any]
    ) -> Tensor:
        if call["running_mean"] is None:
            return function(**call)
        if self._counted is not None or any(call[key] not in self._running for key in _RUNNING):
            # A dummy, or a layer that is recomputed on copies of its buffers.
            return function(**call | {key: call[key].clone() for key in _RUNNING})
        own = [self._running[call[key]] for key in _RUNNING]
        is_cumulative = isinstance(layer, _BatchNorm) and layer.momentum is None
        momentum = 1 / (own[0].calls + 1) if is_cumulative else call["momentum"]
        for each in own:
            each.kept, each.calls = each.kept * (1 - momentum), each.calls + is_cumulative
        return function(
            **call | {"running_mean": own[0].added, "running_var": own[1].added, "momentum": momentum}
        )

    @torch.no_grad()
    def _combine(self, layers: dict[Tensor, nn.Module], counters_before: dict[Tensor, Tensor]) -> None:
        world, running = self._world, list(self._running.values())
        said = torch.tensor(
            world.all_gather([each.kept for each in running] + [each.calls for each in running])
        )
        kept, calls = said.double().chunk(2, dim=1)
        used = (kept != 1).any(0).tolist()
        if not any(used):
            return
        later = kept[world.rank + 1 :].prod(0).tolist()
        parts = [
            each.added.double() * (each.calls or share) for each, share in zip(running, later, strict=True)
        ]
        counted = zip(self._counted or self._counters, counters_before.values(), strict=True)
        parts += [(now - before).double()[None] for now, before in counted]
        flat = torch.cat(parts).cpu()
        world.sum_tensor(flat)
        sums = flat.to(parts[0].device).split([len(each) for each in parts])
        facts = zip(used, kept.prod(0).tolist(), calls.sum(0).tolist(), strict=True)
        for (buffer, layer), added, (is_used, share, count) in zip(layers.items(), sums, facts, strict=False):
            if count:
                earlier = counters_before[layer.get_buffer("num_batches_tracked")]
                buffer.copy_((buffer * earlier + added) / (earlier + count))
            elif is_used:
                buffer.copy_(buffer * share + added)
        for (counter, before), added in zip(counters_before.items(), sums[len(layers) :], strict=True):
            counter.copy_(before + added[0].long())


def _is_counter(buffer: Tensor) -> bool:
    return buffer.dim() == 0 and buffer.dtype == torch.int64


def _is_statistic(buffer: Tensor) -> bool:
    return buffer.dim() == 1 and buffer.is_floating_point()


def _may_keep_statistics(module: nn.Module) -> bool:
    """By its buffers, since a layer of the user's own may call `F.batch_norm` too."""
    kept = [each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return sum(each is not None and _is_statistic(each) for each in kept) >= 2
