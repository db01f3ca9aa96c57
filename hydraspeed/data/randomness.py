"""Seeds for the model and for the data, which must not disturb each other."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from hydraspeed.accelerator import accelerator_of
from hydraspeed.data.order import Sample, derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class _Generator:
    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]
    same: Callable[[Any, Any], bool]


_GENERATORS = (
    _Generator(torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state, torch.equal),
    _Generator(random.seed, random.getstate, random.setstate, tuple.__eq__),
    _Generator(
        np.random.seed,
        np.random.get_state,
        np.random.set_state,
        lambda first, second: first[2:] == second[2:] and first[1].tobytes() == second[1].tobytes(),
    ),
)


def seed_everything(seed: int, device: torch.device) -> None:
    for generator in _GENERATORS:
        generator.seed(seed % 2**32)
    accelerator_of(device).seed(seed)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """For dropout and the like. A step's seed does not depend on the steps before, so a resume is exact."""
    seed_everything(derive_seed(seed, "step", step, rank), device)


def seed_group(seed: int, group: int | None, device: torch.device) -> None:
    """So that what a group draws, such as mixup's pairs, depends neither on its rank nor on the passes before."""
    if group is not None:
        seed_everything(derive_seed(seed, "group", group), device)


class OwnGenerators:
    """The global generators of the CPU, in states that go on from one use to the next and touch nothing else."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.states: list[Any] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        others = [generator.save() for generator in _GENERATORS]
        for generator, state in zip(_GENERATORS, self.states, strict=False):
            generator.restore(state)
        if not self.states:
            for generator in _GENERATORS:
                generator.seed(self._seed % 2**32)
        try:
            yield
        finally:
            self.states = [generator.save() for generator in _GENERATORS]
            for generator, state in zip(_GENERATORS, others, strict=True):
                generator.restore(state)


class SeededReader:
    """Reads each sample under a seed of its own, and leaves the generators as it found them.

    Seeding all three generators costs more than most samples do. So only those that the data set has been
    seen to draw from are seeded, and a read that turns out to draw from another is done again.
    """

    def __init__(self, seed: int, split: str) -> None:
        self._salt = (seed, split)
        self._drawn: list[_Generator] = []

    def read(self, work: Callable[[Callable[[Sample], None]], T]) -> T:
        """Call `work` with the function that it is to call before each sample."""
        while True:
            states = [generator.save() for generator in _GENERATORS]
            result = work(self._seed)
            known = len(self._drawn)
            for generator, state in zip(_GENERATORS, states, strict=True):
                if generator not in self._drawn and not generator.same(state, generator.save()):
                    self._drawn.append(generator)
                if generator in self._drawn:
                    generator.restore(state)
            if len(self._drawn) == known:
                return result

    def _seed(self, sample: Sample) -> None:
        for generator in self._drawn:
            generator.seed(derive_seed(*self._salt, *sample, _GENERATORS.index(generator)))
