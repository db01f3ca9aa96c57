"""Counts the memory that tensors would take."""

import weakref

from torch import UntypedStorage

from hydraspeed.private.torch import identity_of


class LiveBytes:
    """Of the storages that it has been shown, and that still exist."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._watches: dict[int, weakref.ref[UntypedStorage]] = {}
        self.now = self.peak = 0

    def add(self, storage: UntypedStorage, size: int | None = None) -> None:
        if (key := identity_of(storage)) not in self._watches:
            self._watches[key], self._sizes[key] = weakref.ref(storage, lambda _: self._drop(key)), 0
        if key in self._sizes:
            size = bytes_of(storage) if size is None else size
            self.now += size - self._sizes[key]
            self._sizes[key], self.peak = size, max(self.peak, self.now)

    def storages(self) -> dict[int, weakref.ref[UntypedStorage]]:
        return dict(self._watches)

    def leave_out(self, storage: UntypedStorage) -> bool:
        """Whether it has counted so far."""
        self.now -= (size := self._sizes.pop(identity_of(storage), 0))
        return size > 0

    def _drop(self, key: int) -> None:
        self.now -= self._sizes.pop(key, 0)
        del self._watches[key]


def bytes_of(storage: UntypedStorage) -> int:
    return int(vars(storage).get("resized_to", storage.nbytes()))
