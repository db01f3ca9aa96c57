"""The inside of the streams of `datasets`, which is no dependency: a task may have imported it."""

import sys
from typing import Any

from torch.utils.data import IterableDataset


def has_a_shuffle_buffer(stream: Any) -> bool:
    """Anywhere within. Its state_dict leaves the buffer out, which a source that is rarely drawn from shows late."""
    if (module := sys.modules.get("datasets.iterable_dataset")) is None:
        return False
    # A release that has renamed them is not trusted at all.
    shuffled = getattr(module, "BufferShuffledExamplesIterable", module.IterableDataset)
    kinds = (IterableDataset, getattr(module, "_BaseExamplesIterable", IterableDataset))
    found, seen = [stream], set[int]()
    while found:
        if isinstance(each := found.pop(), shuffled):
            return True
        seen.add(id(each))
        for value in getattr(each, "__dict__", {}).values():
            held = (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else [value]
            )
            found += [inner for inner in held if isinstance(inner, kinds) and id(inner) not in seen]
    return False
