"""Keeps stage 3's ranks at the same collective, and carries one rank's refusal to the others."""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.comm.world import World, ranks_differ, signed
from hydraspeed.engine.model.hooks import eager
from hydraspeed.errors import TrainingError

# Above every checksum, so that a refusal wins the maximum.
_REFUSAL = 1 << 32


class Collective(NamedTuple):
    where: str
    # Takes part in it with zeros.
    go_through: Callable[[], object]


class Lockstep:
    """Ranks that reach different collectives would hang, or mix up two blocks of one size. This tells them.

    All its messages have one size and a group of their own. So a rank that refuses can post one and leave, and
    the others find it wherever they arrive next. Texts go through the store, and only after a mismatch.

    Ranks that have agreed on a pass's plan make its collectives without meeting. One that departs from the plan
    first goes through the rest with zeros, so that nobody is left waiting, and then meets. If all have departed
    alike, they go on. If not, that meeting shows it, before the pass's result is used.
    """

    def __init__(self, world: World) -> None:
        self._rank, self._size = world.rank, world.size
        self._transport = world.transport(world.split([list(range(world.size))], "gloo"), world.accelerator)
        self._store = dist.PrefixStore("lockstep", self._transport.group.get_group_store())
        self._posted: list[dist.Work] = []
        self._plan: deque[Collective] = deque()
        self._followed = 0
        # Where the pass's collectives are noted, up to its first other meeting.
        self._record: list[Collective] | None = None
        self.messages = 0

    @eager
    def meet(self, where: str, flag: bool = False) -> bool:
        """Whether any rank has set `flag`."""
        self._record = None
        return bool(self._meet(where, flag)[0])

    @eager
    def begin_pass(self, where: str, plan: Sequence[Collective]) -> list[Collective]:
        """The plan counts if all ranks have the same. Returns the list that the pass's collectives will be added to."""
        agreed = self._meet(where, False, zlib.crc32(repr([each.where for each in plan]).encode()))[1:]
        self._plan, self._record = deque(() if ranks_differ(agreed) else plan), []
        return self._record

    @eager
    def before(self, collective: Collective) -> None:
        if self._record is not None:
            self._record.append(collective)
        if self._plan and self._plan[0].where == collective.where:
            self._plan.popleft()
            self._followed += 1
        else:
            self._meet(collective.where, False)

    def refuse(self, text: str) -> NoReturn:
        self.leave_plan()
        self._store.set(f"{self.messages + 1}/{self._rank}", text)
        self._posted += self._transport.post_maximum(self._next_message(_REFUSAL))
        raise TrainingError(text)

    def leave_plan(self) -> int:
        """Returns how far this rank has followed it."""
        while self._plan:
            self._plan.popleft().go_through()
        followed, self._followed = self._followed, 0
        return followed

    def catch_up(self, messages: int) -> None:
        """Answer refusals that this rank has never come across."""
        while self.messages < messages:
            self._transport.maximum(self._next_message(_REFUSAL))
        while self._posted:
            self._posted.pop().wait()

    def _meet(self, where: str, flag: bool, plan: int = 0) -> list[int]:
        token = zlib.crc32(where.encode(), self.leave_plan())
        highest, lowest, *agreed = self._transport.maximum(self._next_message(token, flag, plan)).tolist()
        self._require_one_place(highest, -lowest, where)
        return agreed

    def _next_message(self, token: int, flag: bool = False, plan: int = 0) -> Tensor:
        self.messages += 1
        return torch.tensor([*signed(token * self._size + self._rank), flag, *signed(plan)], device="cpu")

    def _require_one_place(self, highest: int, lowest: int, where: str) -> None:
        (token, rank), (other_token, other) = divmod(highest, self._size), divmod(lowest, self._size)
        if token == other_token:
            return
        if token == _REFUSAL:
            raise TrainingError(f"On rank {rank}: {self._text_of(rank)}")
        if self._rank in (rank, other):
            self._store.set(f"{self.messages}/{self._rank}", where)
        first, second = sorted((rank, other))
        raise TrainingError(
            "At ZeRO stage 3, all ranks must run the same blocks in the same passes, and use the same parameters "
            f"between them. Rank {first} is at {self._text_of(first)}, but rank {second} is at "
            f"{self._text_of(second)}. Do the same on all ranks, or use stage 2."
        )

    def _text_of(self, rank: int) -> str:
        return self._store.get(f"{self.messages}/{rank}").decode()


_locksteps: WeakKeyDictionary[World, Lockstep] = WeakKeyDictionary()


def lockstep_of(world: World) -> Lockstep:
    """One for all engines of the process, so that each sees where the others are. Every rank calls this."""
    if world not in _locksteps:
        _locksteps[world] = Lockstep(world)
    lockstep = _locksteps[world]
    lockstep.leave_plan()
    lockstep.catch_up(int(world.max([lockstep.messages])[0]))
    return lockstep
