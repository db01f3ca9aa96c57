"""Keeps validation samples out of training, wherever else in the data they stand."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.samples import Samples
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.token_store import Block, Facts, Store, derived

Hashes = NDArray[np.uint64]
_TOKENS_AT_ONCE, _HASHES_AT_ONCE = 1 << 18, 1 << 20
# In tokens. What is left over of a long document may be no more than its full stop, which is no copy of another's.
_SHORT_REST = 16


class Hashed:
    """A corpus, with a hash for each sample. 0 stands for one that says too little to be a copy."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._hashes = derived(samples.store, "hashes", self._blocks, "task.path")

    def _blocks(self, facts: Facts) -> Iterator[Block]:
        store = self.samples.store
        step = max(1, _TOKENS_AT_ONCE * len(store) // max(1, store.facts["values"]))
        for start in range(facts.get("values", 0), len(store), step):
            notices().beat()
            hashes = _hashes(store, start, min(start + step, len(store)))
            yield hashes, np.array([len(hashes)]), {}

    def hashes(self, numbers: range) -> Hashes:
        return self._hashes.values(numbers.start, numbers.stop)

    def find(self, wanted: Hashes, numbers: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The samples whose hash is among the sorted ones, and its place there."""
        found, places = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for start in numbers[::_HASHES_AT_ONCE] if len(wanted) else ():
            own = self.hashes(range(start, min(start + _HASHES_AT_ONCE, numbers.stop)))
            place = wanted.searchsorted(own).clip(max=len(wanted) - 1)
            hits = np.flatnonzero((wanted[place] == own) & (own != 0))
            found.append(start + hits)
            places.append(place[hits])
        return np.concatenate(found), np.concatenate(places)

    def end(self, wanted: range) -> range:
        """The samples to hold out. Fewer than are wanted, if their copies would take more than as many again."""
        distinct, first = np.unique(self.hashes(wanted)[::-1], return_index=True)
        _, places = self.find(distinct, range(wanted.stop))
        # How many samples go, if the last 1, 2, ... are held out.
        costs = np.bincount(first[places], minlength=len(wanted)).cumsum()
        count = min(len(wanted), max(1, int(costs.searchsorted(2 * len(wanted), "right"))))
        if count < wanted.stop:
            # Something must be left to train on.
            count = min(count, int(costs.searchsorted(wanted.stop)))
        return range(wanted.stop - count, wanted.stop)

    def without(self, held_out: Hashes, numbers: range) -> Samples:
        return replace(self.samples, numbers=numbers, dropped=self.find(held_out, numbers)[0])


def joined(hashes: Iterable[Hashes]) -> Hashes:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))


def _hashes(store: Store, start: int, stop: int) -> Hashes:
    # With the sample before the first, which tells whether that is the rest of a document.
    ends = store.ends(max(0, start - 1), stop)
    tokens, firsts, lengths = store.values(ends[0], ends[-1]), ends[:-1] - ends[0], np.diff(ends)
    places = np.arange(len(tokens)) - firsts.repeat(lengths)
    # SplitMix64's mixer, on each token with its place.
    mixed = (places + 1 << 32 | token_ids(tokens)).astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    hashes: Hashes = np.add.reduceat(mixed, firsts)
    context = store.facts["text_context"]
    goes_on = (lengths[:-1] == context) & (tokens[firsts[1:]] == tokens[firsts[1:] - 1])
    hashes[1:][goes_on & (lengths[1:] < min(_SHORT_REST, context))] = 0
    return hashes[bool(start) :]
