"""Which source each position of a run takes its sample from, as a pure function of the position.

The sources are the leaves of a Huffman tree of their shares. Each node hands its positions to its two children in
proportion, and is off by at most a half. Going up from a leaf, the nodes' weights grow at least as Fibonacci's
numbers do, so those errors add up to less than 1.7 samples, however many sources there are.
"""

import heapq
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate

from hydraspeed.data.order import InTurn, Order, Sample, derive_seed
from hydraspeed.errors import ConfigError, suggest


@dataclass(frozen=True)
class DataPosition:
    """Where in its sources a run began. With the step, this is the data's whole state."""

    # Positions are counted from that of step 0, which is not 0 if the run took over another's step.
    origin: int = 0
    # How far each source had been read when the present shares took effect, and at which position that was.
    offsets: dict[str, int] = field(default_factory=dict)
    start: int = 0
    keyed: bool = True


@dataclass(frozen=True)
class _Node:
    weight: int
    name: str
    children: "tuple[_Node, _Node] | None" = None

    def to_the_left(self, count: int) -> int:
        """Of the node's first `count` positions."""
        assert self.children is not None
        return (2 * count * self.children[0].weight + self.weight) // (2 * self.weight)


def shares_of(lengths: Mapping[str, int], weights: Mapping[str, float]) -> dict[str, int]:
    """As whole numbers with no common factor, so that all arithmetic on them is exact."""
    if weights and "" in lengths:
        raise ConfigError("data.weights needs named training sets, and the task has one without a name.")
    if unknown := next((name for name in weights if name not in lengths), None):
        raise ConfigError(
            f"data.weights.{unknown}: the task has no such training set. {suggest(unknown, lengths)}"
        )
    if weights and (missing := lengths.keys() - weights.keys()):
        raise ConfigError(
            f"data.weights has no weight for '{min(missing)}'. Give each set one; 0 leaves it out."
        )
    exact = {name: Fraction(str((weights or lengths)[name])) for name in lengths}
    if not any(exact.values()):
        raise ConfigError("data.weights: every weight is 0.")
    scale = Fraction(
        math.lcm(*(each.denominator for each in exact.values())),
        math.gcd(*(each.numerator for each in exact.values())),
    )
    return {name: int(each * scale) for name, each in exact.items()}


class Mixture:
    """Its samples are numbered through all sources, in the order of `lengths`. Each source has its own epochs."""

    def __init__(
        self,
        lengths: Mapping[str, int],
        shares: Mapping[str, int],
        seed: int,
        reading: DataPosition,
        streams: Container[str] = (),
    ) -> None:
        self._reading = reading
        self._firsts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        self._orders = {
            name: InTurn(length)
            if name in streams
            else Order(length, derive_seed(seed, name) if name else seed, reading.keyed)
            for name, length in lengths.items()
        }
        self._root = _tree(shares)

    def __getitem__(self, position: int) -> Sample:
        """Counted from the run's step 0."""
        node, index = self._root, self._reading.origin + position - self._reading.start
        while node.children is not None:
            left = node.to_the_left(index)
            node, index = (
                (node.children[0], left)
                if node.to_the_left(index + 1) > left
                else (node.children[1], index - left)
            )
        epoch, number = self._orders[node.name][self._reading.offsets.get(node.name, 0) + index]
        return Sample(epoch, self._firsts[node.name] + number)


def read_before(position: int, shares: Mapping[str, int], reading: DataPosition) -> dict[str, int]:
    """How many samples each source has given."""
    counts, open_nodes = (
        dict.fromkeys(shares, 0) | reading.offsets,
        [(_tree(shares), reading.origin + position - reading.start)],
    )
    while open_nodes:
        node, count = open_nodes.pop()
        if node.children is None:
            counts[node.name] += count
        else:
            left = node.to_the_left(count)
            open_nodes += [(node.children[0], left), (node.children[1], count - left)]
    return counts


def _tree(shares: Mapping[str, int]) -> _Node:
    heap = sorted((share, name, _Node(share, name)) for name, share in shares.items() if share)
    while len(heap) > 1:
        (_, name, left), (_, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(
            heap, (left.weight + right.weight, name, _Node(left.weight + right.weight, name, (left, right)))
        )
    return heap[0][2]
