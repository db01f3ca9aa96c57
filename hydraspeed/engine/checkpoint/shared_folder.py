"""Whether all ranks see the same files, on file systems that show other hosts' files late."""

import uuid
from contextlib import suppress
from pathlib import Path

from hydraspeed.comm.world import World
from hydraspeed.disk import exists_now, wait_until
from hydraspeed.errors import ConfigError


def require_shared(folder: Path, world: World) -> None:
    """Each rank writes a part of a checkpoint, so a folder on each node's own disk would hold no whole one."""
    if world.size == 1:
        return
    probe = folder / world.broadcast_object(f".probe-{uuid.uuid4().hex}")
    if world.rank == 0:
        with suppress(OSError):  # The save will say what is wrong with the disk.
            probe.mkdir(parents=True)
    if not world.broadcast_object(world.rank == 0 and probe.exists()):
        return
    shared = world.all_gather_object(world.rank == 0 or _is_on_the_server(probe))
    if world.rank == 0:
        probe.rmdir()
    if not all(shared):
        raise ConfigError(
            f"Rank {shared.index(False)} sees another {folder} than rank 0, so a checkpoint there could not be "
            "loaded. Save to a file system that all nodes share."
        )


def _is_on_the_server(folder: Path) -> bool:
    """A lookup may be answered from this host's cache. An attempt to make the folder never is."""
    try:
        folder.mkdir()
    except FileExistsError:
        return True
    except FileNotFoundError:
        above = folder.parent
        return (
            _is_on_the_server(above) and wait_until(lambda: exists_now(above)) and _is_on_the_server(folder)
        )
    except OSError:
        return exists_now(folder)
    folder.rmdir()
    return False


def await_same_files(folder: Path, world: World) -> None:
    """A file that any rank can see is late on the others, and must not pass for damage."""
    if world.size == world.local_size:
        return
    own = [path.name for path in folder.iterdir()] if exists_now(folder) and folder.is_dir() else []
    names = set().union(*world.all_gather_object(own))
    wait_until(lambda: all(exists_now(folder / name) for name in names))
