"""Calls a task on a few samples, with nothing left to chance and nothing left behind. Every rank makes each call."""

import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hydraspeed.comm.shared_errors import suppress_if_on_all
from hydraspeed.data.batches import Batches, Request
from hydraspeed.data.order import Sample
from hydraspeed.data.randomness import seed_everything
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.model.rewind import Rewind
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.tasks.protocol import Task
from hydraspeed.train.batch_norm import handled_by
from hydraspeed.train.steady import HIGH, LOW, FixedRandomness, Mean, replaced
from hydraspeed.train.workload import Workload

_MOST_LAYERS = 64
# Gets a batch and its number of samples, and returns what should be sums over them.
Work = Callable[[Any, int], dict[str, Tensor]]


class Round(NamedTuple):
    """What the calls that are compared have in common."""

    seed: int
    uniform: float
    # As in the run's last step, by when a term that is annealed has come on.
    is_late: bool


# With these seeds, the first numbers of numpy and of `random` lie all over their range.
ROUNDS = (Round(0, LOW, False), Round(7, HIGH, True), Round(4, LOW, True), Round(31, HIGH, False))


class _Collated(NamedTuple):
    batch: Any
    counts: dict[str, float]
    # Where the generators stood afterwards.
    draws: int
    has_tossed: bool
    in_vain: str | None


@dataclass
class Probe:
    """What one call gave on rank 0."""

    sums: dict[str, Tensor]
    counts: dict[str, float]
    means: dict[str, Mean]
    # Of the rows that each layer got, by its name, its call and their shape: sums that any mixing of them changes.
    inputs: dict[str, Tensor]
    # Of the coarsest type that was computed in.
    eps: float
    # Where the generators of Python and numpy ended, which cannot be held constant. None if nothing drew from them.
    draws: tuple[int, int] | None
    has_tossed: bool
    in_vain: str | None
    # The buffers and the task's own state that it changed, with a checksum of each.
    changed: dict[str, float]
    # How many values BatchNorm layers would have taken statistics of.
    normalized: int


@contextmanager
def restoring_state(workload: Workload, engine: Engine) -> Iterator[None]:
    with workload.task.restoring_state(), Rewind(engine.model), workload.notices.listening():
        yield


class Prober:
    def __init__(
        self, workload: Workload, engine: Engine, batches: Batches, work: Work, beat: Callable[[], None]
    ) -> None:
        self._workload, self._engine, self._dataset = workload, engine, batches.dataset
        self._work, self._beat, self._batches = work, beat, batches
        # The first BatchNorm layer that asked for a batch's statistics. It got fixed ones.
        self.batch_norm: str | None = None
        # Sharpest is fp32 without a graph. Some tasks need the real thing.
        self.as_in_training = False
        self._normalized = 0

    def __call__(self, numbers: Sequence[int], round: Round) -> Probe | None:
        return next(iter(self.in_a_row(numbers, round, 1)), None)

    def warm_up(self, numbers: Sequence[int]) -> None:
        """What a first call draws and keeps, where nothing can take it back, must not be a constant."""
        self.in_a_row(numbers, ROUNDS[0], 1, is_steady=False)

    def in_a_row(
        self, numbers: Sequence[int], round: Round, times: int, own: bool = False, is_steady: bool = True
    ) -> list[Probe]:
        """Each call finds the task and the model as the last one left them. With `own`, this rank's results.

        Empty if the task fails on all ranks. It may need more samples, and a real fault shows in step 1.
        """
        workload, world, probes = self._workload, self._workload.world, []
        collate = cast(Task, _SteadyCollate(workload.task, round))
        batches = Batches(collate, {"": self._dataset}, round.seed, "probe")
        # Once a trial has read samples in the rank itself, there is nothing left to keep from the workers.
        workers = 0 if workload.training.was_read or self._batches.is_rolled_out else workload.workers
        request = Request([Sample(0, number) for number in numbers], dummy=True)
        with (
            suppress_if_on_all(
                world, lambda error: not isinstance(error, ConfigError | TrainingError), self._beat
            ),
            restoring_state(workload, self._engine),
        ):
            if round.is_late:
                workload.task.run.step = workload.task.run.steps
            for collated in batches.look_at([request] * times, workers):
                self._beat()
                probes.append(self._call(collated.batch, len(numbers), round, is_steady))
        probes = probes if len(probes) == times else []
        return probes if own else world.broadcast_object(probes)

    def _call(self, collated: _Collated, samples: int, round: Round, is_steady: bool) -> Probe:
        engine, steady = self._engine, FixedRandomness(round.uniform)
        seed_everything(round.seed, engine.device)
        self._normalized = 0
        untouched, before = _generators(), {name: each.clone() for name, each in self._state().items()}
        batch = to_device(collated.batch, engine.device)

        def work() -> dict[str, Tensor]:
            with ExitStack() as stack:
                if not (self.as_in_training or engine.settings.half_weights):
                    stack.enter_context(torch.autocast(engine.device.type, enabled=False))
                if is_steady:
                    stack.enter_context(steady.with_numpy())
                return self._work(batch, samples)

        with (
            torch.set_grad_enabled(self.as_in_training and torch.is_grad_enabled()),
            torch.compiler.set_stance("force_eager"),
            handled_by(self._with_fixed_statistics),
            replaced(sys, "breakpointhook", lambda *_, **__: None),  # They are set for the real steps.
            _noting_inputs(engine.model, samples) as inputs,
        ):
            sums = engine.forward(work)
        draws = (collated.draws, _generators())
        return Probe(
            {name: total.detach().double().cpu() for name, total in sums.items()},
            collated.counts,
            {name: each for name, total in sums.items() if (each := steady.mean_in(total))},
            {name: each.double().cpu() for name, each in inputs.items()},
            steady.eps,
            None if draws == (untouched, untouched) else draws,
            steady.has_tossed or collated.has_tossed,
            steady.in_vain or collated.in_vain,
            {
                name: float(now.double().abs().sum())
                for name, now in self._state().items()
                if name in before and _differ(before[name], now)
            },
            self._normalized,
        )

    def _state(self) -> dict[str, Tensor]:
        buffers = {f"the buffer {name}": each for name, each in _kept_buffers(self._engine.model)}
        return buffers | self._workload.task.state()

    def _with_fixed_statistics(
        self, name: str, layer: nn.Module, function: Callable[..., Tensor], call: dict[str, Any]
    ) -> Tensor:
        if function is not functional.batch_norm:
            return function(**call | {"running_mean": None, "running_var": None})
        self.batch_norm = self.batch_norm or name
        self._normalized += call["input"].numel()
        if call["running_mean"] is None:
            like = call["input"] if call["weight"] is None else call["weight"]
            zeros = like.new_zeros(call["input"].shape[1])
            call = call | {"running_mean": zeros, "running_var": zeros + 1}
        return function(**call | {"training": False})


@dataclass
class _SteadyCollate:
    """Stands for the task where batches are made, which may be in a worker. `collate` may mix or mask."""

    task: Task
    round: Round

    def collate(self, samples: list[Any]) -> _Collated:
        # The generators are put back, for the reader to see whether the data set has drawn from them.
        with Rewind(nn.Module()):
            seed_everything(self.round.seed, torch.device("cpu"))
            with (steady := FixedRandomness(self.round.uniform)).with_numpy():
                batch = self.task.collate(samples)
            return _Collated(batch, self.task.counts(batch), _generators(), steady.has_tossed, steady.in_vain)


@contextmanager
def _noting_inputs(model: nn.Module, samples: int) -> Iterator[dict[str, Tensor]]:
    """An untrained model's loss hardly depends on its input, and so does not show that samples were mixed."""
    noted, calls = dict[str, Tensor](), Counter[str]()

    def note(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        calls[name] += 1
        rows = inputs[0] if inputs else None
        if type(rows) is not Tensor or rows.is_nested or rows.layout != torch.strided:
            return
        if rows.is_floating_point() and rows.dim() > 1 and len(rows) == samples and rows.numel():
            flat = rows.detach().reshape(samples, -1).float()
            projected = (flat * torch.arange(flat.shape[1], device=flat.device).cos()).sum(1)
            key = f"{name} {calls[name]} {tuple(rows.shape[1:])}"
            noted[key] = torch.stack([projected.abs().sum(), flat.norm(dim=1).sum()])

    with ExitStack() as hooks:
        layers = (each for each in model.named_modules() if each[1]._parameters)
        for name, module in islice(layers, _MOST_LAYERS):
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        yield noted


def _generators() -> int:
    _, words, *position = np.random.get_state()
    return zlib.crc32(repr((random.getstate(), position)).encode() + words.tobytes())  # type: ignore[attr-defined]


def _kept_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of the state dict. The others are caches."""
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            is_kept = name not in module._non_persistent_buffers_set and name != "num_batches_tracked"
            if is_kept and buffer is not None and buffer.layout == torch.strided and not buffer.is_complex():
                yield f"{prefix}.{name}".lstrip("."), buffer


def _differ(before: Tensor, now: Tensor) -> bool:
    if before.shape != now.shape or torch.equal(before, now):
        return False
    return bool((before.double() - now.double()).norm() > 1e-6 * before.double().norm())
