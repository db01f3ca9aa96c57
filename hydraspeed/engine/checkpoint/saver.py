"""Writes checkpoints on a thread, from a copy, and makes each visible only when it is whole."""

import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from hydraspeed import ownership
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import World
from hydraspeed.disk import exists_now, is_full, wait_until
from hydraspeed.engine.checkpoint.format import VALUES, fingerprint
from hydraspeed.engine.checkpoint.parts import Part, PartSavePlanner
from hydraspeed.engine.checkpoint.shared_folder import require_shared
from hydraspeed.errors import CheckpointError, DiskFullError
from hydraspeed.files import write_json
from hydraspeed.private.torch import is_a_short_write
from hydraspeed.stored import FORMAT, LATEST, MANIFEST

# All engines of a process save over one group, and so one after another.
_last_thread: WeakKeyDictionary[World, threading.Thread] = WeakKeyDictionary()


@dataclass(frozen=True)
class State:
    tensors: dict[str, Part]
    values: bytes


class Saver:
    def __init__(self, exchange: Exchange) -> None:
        self._world, self._mesh, self._accelerator = exchange.world, exchange.mesh, exchange.accelerator
        # Kept between saves: filling fresh pages takes several times as long as the copy itself.
        self._copies: list[Tensor] = []
        self._thread: threading.Thread | None = None
        self._error: CheckpointError | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, state: State, folder: Path, mark_latest: bool) -> None:
        """Returns as soon as training may change the state again. No earlier save may be under way."""
        if (earlier := _last_thread.get(self._world)) is not None:
            earlier.join()
        require_shared(folder.parent, self._world)
        # Not a daemon, so that a script that ends still gets its checkpoint.
        self._thread = threading.Thread(target=self._save, args=(self.copy(state), folder, mark_latest))
        self._thread.start()
        _last_thread[self._world] = self._thread

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def copy(self, state: State) -> State:
        """What this rank is to write, in host memory. Of the ranks that hold a part, the least loaded writes it."""
        axes, own = {"everyone": self._mesh.everyone, "replicas": self._mesh.replicas}, {}
        loads = {holders: [0] * axis.size for holders, axis in axes.items() if axis}
        for name, part in sorted(state.tensors.items(), key=lambda item: (-item[1].shape.numel(), item[0])):
            if axis := axes.get(part.holders):
                writer = (load := loads[part.holders]).index(min(load))
                load[writer] += sum(view.numel() for view in part.views.values())
            if not axis or writer == axis.rank:
                own[name] = part
        views = [view for part in own.values() for view in part.views.values()]
        forms = [(view.shape, view.dtype) for view in views]
        if forms != [(each.shape, each.dtype) for each in self._copies]:
            self._copies.clear()
            self._copies += self._accelerator.on_host(forms)
        for held, view in zip(self._copies, views, strict=True):
            held.copy_(view, non_blocking=True)
        self._accelerator.synchronize()
        copies = iter(self._copies)
        held_parts = {
            name: replace(part, views=dict(zip(part.views, copies, strict=False)))
            for name, part in own.items()
        }
        return State(held_parts, state.values)

    def _save(self, state: State, folder: Path, mark_latest: bool) -> None:
        first = self._world.rank == 0
        try:
            partial = self._together(lambda: _begin(folder, mark_latest) if first else None)[0]
            self._together(lambda: wait_until(lambda: exists_now(partial)))
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            planner = PartSavePlanner()
            dcp.save(
                dict(state.tensors),
                storage_writer=writer,
                planner=planner,
                process_group=self._world.checkpoint_group,
            )
            files = self._together(lambda: self._finish_own_files(partial, state))
            self._together(lambda: _publish(partial, folder, files, mark_latest) if first else None)
        except (dcp.CheckpointException, Exception) as error:
            if first:
                ownership.clear_work_folders(folder.parent, re.escape(folder.name))
            cause = _cause(error)
            self._error = type(cause)(f"The checkpoint {folder} could not be written: {cause}")
            self._error.__cause__ = error
            if not threading.main_thread().is_alive():  # Nobody is left to raise it.
                print(self._error, file=sys.stderr)

    def _finish_own_files(self, partial: Path, state: State) -> dict[str, dict[str, int]]:
        paths = list(partial.glob(f"__{self._world.rank}_*"))
        if self._world.rank == 0:
            with (partial / VALUES).open("wb") as file:
                file.write(state.values)
                file.flush()
                os.fsync(file.fileno())
            paths += [partial / VALUES, partial / ".metadata"]
        return {path.name: fingerprint(path) for path in paths}

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. A failure on one rank is raised on all, so none is left waiting."""
        try:
            own = work()
        except Exception as error:
            own = _cause(error)  # Not every error can be pickled.
        results: list[Any] = [None] * self._world.size
        dist.all_gather_object(results, own, group=self._world.checkpoint_group)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


def _begin(folder: Path, mark_latest: bool) -> Path:
    """Returns the hidden folder to write to."""
    ownership.clear_work_folders(folder.parent, re.escape(folder.name))
    ownership.require_replaceable(folder)
    if mark_latest:
        ownership.require_ours(folder.parent, LATEST)
    partial = ownership.work_folder(folder, "partial")
    partial.mkdir(parents=True)
    return partial


def _publish(partial: Path, folder: Path, files: list[dict[str, Any]], mark_latest: bool) -> None:
    merged = {name: found for own in files for name, found in own.items()}
    write_json(partial / MANIFEST, {"format": FORMAT, "files": merged})
    ownership.replace_checkpoint(folder, partial)
    if mark_latest:
        ownership.write(folder.parent, LATEST, folder.name)
    # The new name must be on disk before any older checkpoint is deleted.
    parent = os.open(folder.parent, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(parent)
    os.close(parent)
    ownership.clear_work_folders(folder.parent, re.escape(folder.name))


def _cause(error: BaseException) -> CheckpointError:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if isinstance(error, CheckpointError):
        return error
    if is_a_short_write(error):
        return DiskFullError(
            "a write fell short. The disk is full (No space left on device), or a quota has been reached."
        )
    return (DiskFullError if is_full(error) else CheckpointError)(str(error) or type(error).__name__)
