"""What a task object keeps in its attributes: the checks at the start read it, and put it back."""

import copy
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONTAINERS = (list, dict, set, defaultdict, Counter, deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@contextmanager
def restored(task: object) -> Iterator[None]:
    before = dict(attributes := getattr(task, "__dict__", {}))
    # Put back in place, since a hook may hold them too.
    contents = [(each, copy.copy(each)) for each in before.values() if type(each) in _CONTAINERS]
    tensors = [(each, each.clone()) for each in before.values() if _is_state(each)]
    for name, value in before.items():
        if isinstance(value, torch.Generator):
            attributes[name] = value.clone_state()
        elif type(value) in _GENERATORS:
            attributes[name] = copy.deepcopy(value)
    try:
        yield
    finally:
        for container, then in [*contents, (attributes, before)]:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(then)
        for tensor, then in tensors:
            if not torch.equal(tensor, then):
                tensor.data.copy_(then)


def state_of(task: object, run_state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The numbers and small tensors that it keeps. None if a generator of its own would blur their effect."""
    attributes = getattr(task, "__dict__", {})
    if any(type(each) in _GENERATORS for each in attributes.values()):
        return {}
    kept = {f"self.{name}": each for name, each in attributes.items()}
    kept |= {f"run.state[{name!r}]": each for name, each in run_state.items()}
    return {
        name: each if _is_state(each) else torch.tensor(float(each), dtype=torch.float64)
        for name, each in kept.items()
        if _is_state(each) or isinstance(each, int | float)
    }


def _is_state(value: Any) -> bool:
    """A larger tensor is data."""
    is_plain = (
        type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.requires_grad)
    )
    return is_plain and value.is_floating_point() and value.numel() <= 1 << 20
