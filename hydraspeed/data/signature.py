"""Tells a data set from another of the same length, in a moment, whatever its size."""

import math
import os
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydraspeed.data.batches import Batches, Request
from hydraspeed.data.order import Sample
from hydraspeed.data.stream import Spool
from hydraspeed.private.torch import tree_leaves
from hydraspeed.tasks.protocol import Task
from hydraspeed.tasks.returned import Dataset

_FEWEST_SAMPLES, _MOST_SAMPLES, _SECONDS = 16, 256, 0.25
# Another machine may round a sample's values otherwise.
_TOLERANCE = 1e-4

# For each sample: a checksum of what is exact, a weighted sum of its floats, and the scale of that sum.
Signature = list[tuple[int, float, float]]
# Each named set's length, which is 0 for a stream, and its signature.
Described = dict[str, tuple[int, Signature]]


def signature_of(batches: Batches, workers: int) -> Signature:
    """Empty if there is nothing to compare, or if samples come out otherwise each time that they are read."""
    if isinstance(batches.dataset, Spool):
        return [(batches.dataset.first.crc, batches.dataset.first.floats, 8.0)]
    if callable(digest := getattr(batches.dataset, "content_digest", None)):
        return [(digest(), 0.0, 0.0)]
    spread = np.unique(np.linspace(0, batches.length - 1, _MOST_SAMPLES).astype(int))
    numbers = np.random.RandomState(0).permutation(spread).repeat(2).tolist()
    signature, deadline = [], time.monotonic() + _SECONDS
    try:
        read = batches.look_at((Request([Sample(0, number)], dummy=True) for number in numbers), workers)
        summaries = (_summary(each.batch) for each in read)
        for first in summaries:
            if first != next(summaries):
                return []
            signature.append(first)
            if len(signature) >= _FEWEST_SAMPLES and time.monotonic() > deadline:
                break
    except Exception:
        return []  # The step that takes this sample will report it.
    return signature if any(map(any, signature)) else []


def describe_sets(
    task: Task, sets: Mapping[str, Dataset], seed: int, split: str, workers: int = 0
) -> Described:
    with task.restoring_state():
        return {
            name: (
                0 if isinstance(each, Spool) else len(each),
                signature_of(
                    Batches(task, {"": each}, seed, split, collates=not task.has("rollout")), workers
                ),
            )
            for name, each in sets.items()
        }


def changes_in(then: Described, now: Described, split: str) -> dict[str, str]:
    """By set."""
    changes, kind = {}, "training" if split == "train" else "validation"
    for name in {**now, **then}:
        (before, signature), (length, own) = then.get(name, (0, [])), now.get(name, (0, []))
        which = f" '{name}'" if name else ""
        if before != length:
            changes[name] = (
                f"the {kind} set{which} had {before} samples when this run began, and now has {length}"
            )
        elif compare(signature, own) is False:
            changes[name] = f"the {kind} data{which} has changed since this run began"
    return changes


def compare(first: Signature, second: Signature) -> bool | None:
    """Whether they are of the same data; None if one cannot tell."""
    if not first or not second:
        return None
    return all(
        one[0] == other[0] and math.isclose(one[1], other[1], abs_tol=_TOLERANCE * one[2])
        for one, other in zip(first, second, strict=False)
    )


def _summary(batch: Any) -> tuple[int, float, float]:
    checksum, total, scale = 0, 0.0, 0.0
    # The tokenizers' BatchEncoding is a mapping that torch does not look into.
    for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.astype(np.float64 if leaf.dtype.kind == "f" else np.int64))
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
            values = leaf.detach().cpu().reshape(-1).double().nan_to_num(0, 0, 0)
            total += float(values @ torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu").cos())
            scale += float(values.norm())
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
            checksum += zlib.crc32(leaf.cpu().long().numpy().tobytes())
        elif isinstance(leaf, int):
            checksum += leaf
        # Prose, and not a path, which may move, or a name that is made up anew for each run.
        elif isinstance(leaf, str) and " " in leaf and not os.path.exists(leaf):  # noqa: PTH110
            checksum += zlib.crc32(leaf.encode(errors="replace"))
    # Sums, since the order of a dict's keys may vary.
    return checksum % 2**32, total, scale
