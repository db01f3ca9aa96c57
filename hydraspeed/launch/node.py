"""One node of a job, and the store through which the nodes' supervisors agree."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from torch.distributed import DistError, TCPStore

from hydraspeed.comm.network import LOOPBACK, is_loopback, own_addresses, route_to

T = TypeVar("T")

# How long a node may take over what needs no work: to answer, or to have its ranks killed.
ANSWER_S = 30.0
_CONNECT_S = 5.0


class NodeLost(Exception):
    """This allocation cannot go on."""


@dataclass(frozen=True)
class Node:
    index: int
    # Of all nodes, in order.
    names: Sequence[str]
    ranks: int
    needs_gpu: bool
    store: TCPStore

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def name(self) -> str:
        return self.names[self.index]

    def gather(
        self, topic: str, value: Any, within_s: float = 2 * ANSWER_S, give_up: Callable[[], object] = bool
    ) -> list[Any]:
        """Every node's value, on every node. A topic is used once."""
        keys = [f"{topic}/{index}" for index in range(self.count)]
        self._ask(lambda: self.store.set(keys[self.index], json.dumps(value)))
        deadline = time.monotonic() + within_s
        for key, name in zip(keys, self.names, strict=True):
            while not self.sees_flag(key):
                if time.monotonic() > deadline or give_up():
                    raise NodeLost(f"The node {name} has not answered for {within_s:g} s")
                time.sleep(0.05)
        return [json.loads(each) for each in self._ask(lambda: self.store.multi_get(keys))]

    def raise_flag(self, name: str) -> None:
        self._ask(lambda: self.store.set(name, ""))

    def sees_flag(self, name: str) -> bool:
        return self._ask(lambda: self.store.check([name]))

    def count_up(self, name: str, by: int) -> int:
        return self._ask(lambda: self.store.add(name, by))

    def leave(self) -> None:
        """The first node holds the store, so it goes last."""
        with suppress(NodeLost, DistError):
            if self.index:
                self.raise_flag(f"left/{self.index}")
            elif self.count > 1:
                self.store.wait(
                    [f"left/{index}" for index in range(1, self.count)], timedelta(seconds=ANSWER_S)
                )

    def _ask(self, request: Callable[[], T]) -> T:
        if self.index == 0:
            return request()
        try:
            # The store's client would wait for ever on a host that is frozen or cut off.
            return in_background(request).result(ANSWER_S)
        except (TimeoutError, DistError) as error:
            raise NodeLost(f"The first node, {self.names[0]}, has stopped answering") from error


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def serve_store(alone: bool) -> TCPStore:
    """A store on a free port. A job on one machine does not open it to the network."""
    options: dict[str, Any] = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
    if not alone:
        return TCPStore(LOOPBACK, 0, **options)
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, master_listen_fd=listener.detach(), **options)


def reach_store(name: str, addresses: Sequence[str], port: int) -> TCPStore:
    """The first node's, by its name if that leads off this host, or else by the addresses that it has."""
    # Some addresses, such as Docker's bridge, are the same on every host.
    elsewhere = [address for address in addresses if address not in own_addresses()]
    route = route_to(name)
    by_name = [route.target] if route and not is_loopback(route.target) else []
    candidates = dict.fromkeys([*by_name, *(elsewhere or [LOOPBACK])])
    for host in candidates:
        with suppress(OSError, DistError):
            socket.create_connection((host, port), _CONNECT_S).close()
            return in_background(partial(TCPStore, host, port)).result(ANSWER_S)
    raise NodeLost(
        f"{socket.gethostname()} cannot reach the first node, {name}, at port {port} of {' or '.join(candidates)}"
    )
