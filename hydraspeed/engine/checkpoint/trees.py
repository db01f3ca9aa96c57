"""Nested values with tensors in them, taken apart so that the tensors can be stored like any other."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Plain tuples, since values.pt may hold no classes.
_TENSOR, _DEQUE = "hydraspeed.tensor", "hydraspeed.deque"


def extract_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    """The tree with a mark for each tensor, which is appended to `tensors`."""
    if isinstance(tree, Tensor) and tree.layout == torch.strided:
        tensors.append(tree)
        return _TENSOR, len(tensors) - 1, tree.is_cpu
    if isinstance(tree, dict):
        return {key: extract_tensors(value, tensors) for key, value in tree.items()}
    if isinstance(tree, deque):
        return _DEQUE, extract_tensors(list(tree), tensors), tree.maxlen
    if type(tree) in (list, tuple):
        return type(tree)(extract_tensors(value, tensors) for value in tree)
    return tree


def put_together(skeleton: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """What was not in host memory goes to `device`."""
    mark = skeleton[0] if type(skeleton) is tuple and skeleton and isinstance(skeleton[0], str) else None
    if mark == _TENSOR:
        _, number, on_host = skeleton
        return tensors[number] if on_host else tensors[number].to(device)
    if mark == _DEQUE:
        return deque(put_together(skeleton[1], tensors, device), skeleton[2])
    if isinstance(skeleton, dict):
        return {key: put_together(value, tensors, device) for key, value in skeleton.items()}
    if type(skeleton) in (list, tuple):
        return type(skeleton)(put_together(value, tensors, device) for value in skeleton)
    return skeleton


def merge(first: Any, second: Any) -> Any:
    """The union of two trees. A ValueError if they have different values in one place."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {
            key: merge(first[key], value) if key in first else value for key, value in second.items()
        }
    if type(first) in (list, tuple) and type(first) is type(second):
        return type(first)(merge(*pair) for pair in zip(first, second, strict=True))
    if isinstance(first, Tensor) != isinstance(second, Tensor) or not (
        torch.equal(first, second) if isinstance(first, Tensor) else first == second
    ):
        raise ValueError("The trees disagree.")
    return first
