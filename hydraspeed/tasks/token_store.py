"""The cache of tokens. An entry is a list of arrays: their `values`, where each `ends`, and `facts.json`, which
says how much of them is whole.

Arrays are read by position and not mapped, since each touch of a mapping makes far more than one of them resident.
"""

import hashlib
import os
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from hydraspeed.errors import ConfigError
from hydraspeed.files import cache_folder, read_json, write_json
from hydraspeed.tasks.notices import notices

_FORMAT = 2
Facts = dict[str, Any]
# Arrays of one type laid end to end, their lengths, and the facts after them, from which their maker could go on.
Block = tuple[NDArray[Any], NDArray[Any], Facts]
_SAVE_EVERY_S, _POLL_S = 1.0, 0.2
# Up to here, a file is checked at each start. A larger one only when it has been written to.
_ALWAYS_CHECKED_BYTES = 1 << 27


class Store:
    """Held open, so that it outlives the deletion of the cache."""

    def __init__(self, folder: Path, home: Path) -> None:
        """`home` is its place in the cache. That is its folder too, unless that had to be a temporary one."""
        self.home = home
        self.folder, self.facts = folder, _whole_part(folder)
        self._dtype = np.dtype(self.facts["dtype"])
        self._values, self._ends = descriptors = [
            os.open(folder / name, os.O_RDONLY) for name in ("values", "ends")
        ]
        for each in descriptors:
            weakref.finalize(self, os.close, each)

    def __reduce__(self) -> Any:
        return Store, (self.folder, self.home)

    def __len__(self) -> int:
        return int(self.facts["arrays"])

    def __getitem__(self, number: int) -> NDArray[Any]:
        return self.values(*self.ends(number, number + 1).tolist())

    @property
    def size(self) -> int:
        return int(self.facts["values"] * self._dtype.itemsize + 8 * len(self))

    def ends(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where the first of these arrays begins, and then where each ends."""
        return np.frombuffer(os.pread(self._ends, 8 * (stop - start + 1), 8 * start), "<i8")

    def values(self, start: int, end: int) -> NDArray[Any]:
        width = self._dtype.itemsize
        return np.frombuffer(os.pread(self._values, width * (end - start), width * start), self._dtype)


def entry_for(*source: object) -> Path:
    """The folder for what is made of just this."""
    name = hashlib.sha256(ascii((_FORMAT, *source)).encode()).hexdigest()[:32]
    return cache_folder().absolute() / "tokens" / name


def file_version(text: Path) -> tuple[str, int, int, int]:
    """No digest of the content, for which every rank would read it all. Unlike mtime, ctime cannot be set."""
    changed = text.stat().st_ctime_ns
    # Two changes within one tick of the file system's clock look like one, so let that tick pass.
    tick = 0.02 if changed % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
    status = text.stat()
    return str(text.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def made_once(
    folder: Path,
    blocks: Callable[[Facts], Iterator[Block]],
    waiting: Callable[[Facts], None] = lambda facts: notices().beat(),
) -> Store:
    """`blocks` gets the facts that an earlier process came to, or none, and goes on from there."""
    if not (_whole_part(folder).get("done") and _intact_part(folder)):
        with _locked_folder(folder, lambda: waiting(_whole_part(folder))) as own:
            if not (facts := _intact_part(own)).get("done"):
                _append(own, facts, blocks(dict(facts)))
            return Store(own, folder)
    return Store(folder, folder)


def derived(store: Store, name: str, blocks: Callable[[Facts], Iterator[Block]], key: str) -> Store:
    """An entry beside that one, which goes with it. `key` is the setting to name if it cannot be written."""
    folder = store.home.with_name(f"{store.home.name}-{name}")
    try:
        return made_once(folder, blocks)
    except OSError as error:
        raise ConfigError(f"{key}: the cache {folder} cannot be written: {error.strerror}.") from None


def _whole_part(folder: Path) -> Facts:
    """No facts if there are none, or if the files do not bear them out."""
    with suppress(OSError, ConfigError, LookupError, TypeError):
        facts = read_json(folder / "facts.json")
        wanted = _sizes(facts)
        sizes = {name: _size(folder / name) for name in wanted}
        if facts["format"] == _FORMAT and (
            sizes == wanted or (not facts["done"] and all(sizes[name] >= wanted[name] for name in wanted))
        ):
            return facts
    return {}


def _intact_part(folder: Path) -> Facts:
    """The same, once the content has been checked too."""
    with suppress(OSError, LookupError, TypeError, ValueError):
        facts = _whole_part(folder)
        checksums = dict(zip(("values", "ends"), facts["checksums"], strict=True))
        sizes = _sizes(facts)
        # The checksum of `ends` begins after its first, which is 0.
        if _is_intact(folder / "values", 0, sizes["values"], checksums["values"]) and _is_intact(
            folder / "ends", 8, sizes["ends"], checksums["ends"]
        ):
            return facts
    return {}


def _is_intact(path: Path, start: int, size: int, checksum: int) -> bool:
    """Whether the bytes from `start` up to `size` have this CRC. A crash can leave zeros among them."""
    with path.open("rb") as file:
        status, record = os.fstat(file.fileno()), path.with_name(f"{path.name}.checked")
        version = repr((status.st_ctime_ns, size, checksum)).encode()
        with suppress(OSError):
            if record.read_bytes() == version:
                return True
        found = 0
        file.seek(start)
        while data := file.read(min(1 << 20, size - file.tell())):
            found = zlib.crc32(data, found)
            notices().beat()
        if (file.tell(), found) != (size, checksum):
            return False
    if size > _ALWAYS_CHECKED_BYTES:
        with suppress(OSError):
            record.write_bytes(version)
    return True


def _sizes(facts: Facts) -> dict[str, int]:
    return {"values": facts["values"] * np.dtype(facts["dtype"]).itemsize, "ends": 8 * (facts["arrays"] + 1)}


def _size(path: Path) -> int:
    with path.open("rb") as file:  # Opening makes NFS ask its server.
        return os.fstat(file.fileno()).st_size


def _append(folder: Path, facts: Facts, blocks: Iterator[Block]) -> None:
    if not facts:
        # New files, since another run may have the old ones open.
        for name in ("facts.json", "values", "ends"):
            (folder / name).unlink(missing_ok=True)
        facts = {"format": _FORMAT, "done": False, "arrays": 0, "values": 0, "dtype": "<i4"}
        facts["checksums"] = [0, 0]
    with (folder / "values").open("ab") as values, (folder / "ends").open("ab") as ends:
        values.truncate(_sizes(facts)["values"])
        ends.truncate(8 * (facts["arrays"] + 1) if facts["arrays"] else 0)
        ends.write(b"" if facts["arrays"] else bytes(8))

        def save() -> None:
            for file in (values, ends):
                file.flush()
                os.fsync(file.fileno())
            write_json(folder / "facts.json", facts)

        due = time.monotonic() + _SAVE_EVERY_S
        for flat, lengths, own in blocks:
            data = flat.tobytes(), (facts["values"] + lengths.cumsum()).astype("<i8").tobytes()
            values.write(data[0])
            ends.write(data[1])
            counted = {"arrays": facts["arrays"] + len(lengths), "values": facts["values"] + len(flat)}
            checksums = list(map(zlib.crc32, data, facts["checksums"]))
            facts = facts | own | counted | {"dtype": flat.dtype.str, "checksums": checksums}
            if time.monotonic() > due:
                save()
                due = time.monotonic() + _SAVE_EVERY_S
        facts["done"] = True
        save()


@contextmanager
def _locked_folder(folder: Path, waiting: Callable[[], None]) -> Iterator[Path]:
    """The folder, once no other process writes there. A temporary one where it cannot be written to, or locked."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A soft lock would outlive a killed job.
        lock = filelock.FileLock(folder / "lock", fallback_to_soft=False)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_S)
            except filelock.Timeout:
                waiting()
    except (OSError, NotImplementedError):
        with tempfile.TemporaryDirectory(prefix="hydraspeed-") as scratch:
            yield Path(scratch)
    else:
        try:
            yield folder
        finally:
            lock.release()
