"""An error that one rank dropped by itself would leave the others in a collective that it has skipped."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from hydraspeed.comm.world import World
from hydraspeed.disk import wait_until

# How long a rank that has failed waits for the others, beyond the time that its own work took.
PATIENCE_S = 15.0


@contextmanager
def suppress_if_on_all(
    world: World, is_harmless: Callable[[Exception], bool], beat: Callable[[], None]
) -> Iterator[None]:
    """Drops a harmless error, but only if every rank has met one. Every rank enters this.

    The work may make collectives, as a task's code may. So the ranks report through the store: those that wait
    in one collective cannot take part in another.
    """
    [place] = world.max([secrets.randbits(52)])
    store = dist.PrefixStore(f"errors/{place}", world.control_group.get_group_store())
    start = time.monotonic()

    def all_have_left() -> bool:
        beat()
        return store.add("passed", 0) + store.add("failed", 0) == world.size

    try:
        yield
    except Exception as error:
        if not is_harmless(error):
            raise
        store.add("failed", 1)
        if not wait_until(all_have_left, PATIENCE_S + time.monotonic() - start) or store.add("passed", 0):
            raise
    else:
        store.add("passed", 1)
