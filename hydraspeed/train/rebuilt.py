"""Frozen weights that `build_model` gives again, such as the base under an own task's LoRA, need no checkpoint."""

import multiprocessing
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.config.schema import Settings
from hydraspeed.data.randomness import seed_everything
from hydraspeed.engine.checkpoint.state import weight_part
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.state import live_state
from hydraspeed.errors import ConfigError
from hydraspeed.private.torch import TorchDispatchMode
from hydraspeed.tasks.protocol import Task

# By the name of each weight that a checkpoint has left out: its fingerprint as built, and its type in the run.
LeftOut = Mapping[str, Any]
# Below this, or below half of the weights, a checkpoint that stands alone is worth more than the room.
_FEWEST_BYTES = 1 << 16
# How long the first save waits for the second build. SLURM's warning leaves two minutes.
_PATIENCE_S = 20


def fingerprint(tensors: Iterable[Tensor]) -> list[int]:
    """Sums of the bits, at the speed of memory on any device. Those at a stride notice another order too."""
    found = []
    for tensor in tensors:
        words = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
        if len(words) % 4 == 0 and words.storage_offset() % 4 == 0:
            words = words.view(torch.int32)
        found += [len(words), *(int(words[::stride].sum(dtype=torch.int32)) for stride in (1, 7))]
    return found


def fingerprints(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, list[int]]:
    weights = _plain_weights(model)
    return {
        name: fingerprint([weights[name]])
        for name in (weights if names is None else names)
        if name in weights
    }


def frozen_weights_to_omit(model: nn.Module) -> list[str]:
    weights = _plain_weights(model)
    frozen = {name: each for name, each in weights.items() if not each.requires_grad}
    size = sum(each.nbytes for each in set(frozen.values()))
    whole = sum(each.nbytes for each in weights.values())
    return list(frozen) if size >= max(_FEWEST_BYTES, whole / 2) else []


def require_the_same(left_out: LeftOut, as_built: Mapping[str, list[int]], advice: str) -> None:
    if name := next((name for name, (then, _) in left_out.items() if as_built.get(name) != then), None):
        raise ConfigError(
            f"task: the checkpoint leaves out the frozen weights that build_model() gave, and that now gives "
            f"another {name}, or none. {advice}"
        )


def build_again(node: dict[str, Any], seed: int, left_out: LeftOut) -> dict[str, Tensor]:
    """For an export."""
    model = _fresh_model(node, seed)
    require_the_same(left_out, fingerprints(model, left_out), "Restore what it loads.")
    weights = _plain_weights(model)
    return {name: weights[name].detach().to(getattr(torch, dtype)) for name, (_, dtype) in left_out.items()}


def _fresh_model(node: dict[str, Any], seed: int) -> nn.Module:
    seed_everything(seed, torch.device("cpu"))
    task = Task(node)
    seed_everything(seed, torch.device("cpu"))
    return task.build_model()


class _NoLinearAlgebra(TorchDispatchMode):
    """What an SVD or a product gives depends on the processor and on the number of threads."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.search(r"linalg|svd|qr|mm\b|\bmv\b|convolution", str(function)):
            raise RuntimeError(f"Weights that come of {function} may not come out the same again.")
        return function(*args, **kwargs or {})


class _SecondBuild:
    """As an export would make it. In a process of its own, since a task may hand out the modules that it has."""

    def __init__(self, settings: Settings, names: list[str]) -> None:
        context = multiprocessing.get_context("fork")
        self._results, sender = context.Pipe(duplex=False)

        def build() -> None:
            os.nice(10)
            torch.set_num_threads(1)
            with suppress(Exception), _NoLinearAlgebra():
                sender.send(fingerprints(_fresh_model(settings.task, settings.seed), names))

        self._process = context.Process(target=build, daemon=True)
        self._process.start()
        sender.close()

    def fingerprints(self) -> dict[str, list[int]]:
        """Empty if it has failed, or is slow."""
        found: dict[str, list[int]] = {}
        with suppress(EOFError), self._results:
            found = self._results.recv() if self._results.poll(_PATIENCE_S) else {}
        self._process.kill()
        self._process.join()
        return found


class UnchangedWeights:
    """Which weights are still as they were built. Every rank makes each call."""

    def __init__(self, engine: Engine, as_built: Mapping[str, list[int]], settings: Settings) -> None:
        """Before anything is loaded into the engine."""
        self._engine, self._as_built = engine, as_built
        self._at_first, self._is_confirmed = self._own_parts(as_built), False
        self._second = _SecondBuild(settings, list(as_built)) if as_built and engine.world.rank == 0 else None

    def left_out(self) -> LeftOut:
        engine = self._engine
        if not self._as_built:
            return {}
        engine.wait_for_params()
        if not self._is_confirmed:
            again = engine.world.broadcast_object(self._second.fingerprints() if self._second else {})
            self._as_built = {name: each for name, each in self._as_built.items() if again.get(name) == each}
            self._is_confirmed = True
        now = self._own_parts(self._as_built)
        weights = dict(engine.model.named_parameters(remove_duplicate=False))
        differ = engine.world.max(
            [name not in now or now[name] != self._at_first.get(name) for name in self._as_built]
        )
        return {
            name: (then, str(weights[name].dtype).removeprefix("torch."))
            for (name, then), differs in zip(self._as_built.items(), differ, strict=True)
            if not differs
        }

    def _own_parts(self, names: Iterable[str]) -> dict[str, list[int]]:
        state = live_state(self._engine) if names else {}
        frozen = [
            name
            for name in names
            if isinstance(state.get(name), nn.Parameter) and not state[name].requires_grad
        ]
        return {name: fingerprint(weight_part(self._engine, state[name]).views.values()) for name in frozen}


def _plain_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: each
        for name, each in model.named_parameters(remove_duplicate=False)
        if type(each) is nn.Parameter and not each.is_meta and each.layout == torch.strided
    }
