"""One node of a job, and the store through which the nodes' supervisors agree."""

import json
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class Node:
    index: int
    count: int
    ranks: int
    needs_gpu: bool
    host: str
    store: TCPStore

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every node's value, on every node. A topic is used once."""
        self.store.set(f"{topic}/{self.index}", json.dumps(value))
        return [json.loads(self.store.get(f"{topic}/{index}")) for index in range(self.count)]

    def raise_flag(self, name: str) -> None:
        self.store.set(name, "")

    def sees_flag(self, name: str) -> bool:
        return self.store.check([name])

    def count_up(self, name: str, by: int) -> int:
        return self.store.add(name, by)

    def leave(self) -> None:
        """The first node holds the store, so it goes last."""
        if self.index:
            self.raise_flag(f"left/{self.index}")
        elif self.count > 1:
            self.store.wait([f"left/{index}" for index in range(1, self.count)])


def serve_store(host: str, alone: bool) -> TCPStore:
    """A store on a free port. A job on one machine opens nothing to the network."""
    options: dict[str, Any] = {"is_master": True, "timeout": _PATIENCE, "multi_tenant": True}
    if not alone:
        return TCPStore(host, 0, wait_for_workers=False, **options)
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return TCPStore(host, port, wait_for_workers=False, master_listen_fd=listener.detach(), **options)


def reach_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, timeout=_PATIENCE)
