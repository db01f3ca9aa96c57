"""How bytes move between the ranks of a group."""

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed them, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Transport:
    """The backend's collectives. All ranks must call them in one order. Tensors have a row for each rank."""

    # How many exchanges may be under way at once.
    max_in_flight = 1

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self.peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]

    def all_reduce(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)

    def reduce_scatter(self, rows: Tensor) -> None:
        """Put the sum of all ranks' row r into rank r's."""
        _reduce_scatter(rows[self.rank], rows.view(-1), group=self.group)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor, tag: int) -> None:
        """Send row r to rank r, and receive rank r's into row r. The own row means nothing afterwards."""
        dist.all_to_all_single(incoming, outgoing, group=self.group)

    def all_gather(self, rows: Tensor, tag: int) -> None:
        """Send the own row to all, and fill the other rows with theirs."""
        _wait(self.start_all_gather(rows, tag))

    def start_all_gather(self, rows: Tensor, tag: int) -> list[dist.Work]:
        """Returns what the host must wait for. On CUDA that is nothing: the current stream waits."""
        _all_gather(rows.view(-1), rows[self.rank], group=self.group)
        return []

    def maximum(self, values: Tensor) -> Tensor:
        """Of a few numbers on the host, by a dissemination exchange.

        In round k a rank sends what it knows to the rank 2^k further on, so log2(N) rounds reach everyone. gloo's
        own all-reduce goes round a ring, on other threads, and takes four times as long even on two ranks.
        """
        for power in range((self.size - 1).bit_length()):
            _wait(self._start_round(values, received := torch.empty_like(values), power))
            values = torch.maximum(values, received)
        return values

    def post_maximum(self, values: Tensor) -> list[dist.Work]:
        """Take part with values that are known to win, which needs no waiting. The caller must keep the result."""
        powers = range((self.size - 1).bit_length())
        return [
            work for power in powers for work in self._start_round(values, torch.empty_like(values), power)
        ]

    def _start_round(self, values: Tensor, received: Tensor, power: int) -> list[dist.Work]:
        return [
            self.group.recv([received], (self.rank - 2**power) % self.size, 0),
            self.group.send([values], (self.rank + 2**power) % self.size, 0),
        ]


class PointToPoint(Transport):
    """Tagged sends, for CPUs. gloo's collectives stage everything in fresh buffers; these copy nothing."""

    # A bucket leaves the wire idle while it is encoded and while it is summed, so others must be waiting.
    max_in_flight = 4

    def all_to_all(self, outgoing: Tensor, incoming: Tensor, tag: int) -> None:
        _wait(self._start({peer: outgoing[peer] for peer in self.peers}, incoming, tag))

    def start_all_gather(self, rows: Tensor, tag: int) -> list[dist.Work]:
        return self._start(dict.fromkeys(self.peers, rows[self.rank]), rows, tag)

    def _start(self, outgoing: dict[int, Tensor], incoming: Tensor, tag: int) -> list[dist.Work]:
        receipts = [self.group.recv([incoming[peer]], peer, tag) for peer in self.peers]
        return [*receipts, *(self.group.send([row], peer, tag) for peer, row in outgoing.items())]


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
