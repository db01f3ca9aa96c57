"""Opens a checkpoint: checks it for damage, and reads it without running any code from it."""

import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from hydraspeed.comm.world import World
from hydraspeed.disk import exists_now
from hydraspeed.engine.checkpoint.format import VALUES, fingerprint
from hydraspeed.engine.checkpoint.parts import Part, PartLoadPlanner
from hydraspeed.engine.checkpoint.shared_folder import await_same_files
from hydraspeed.engine.checkpoint.values import load_values
from hydraspeed.errors import CheckpointError, ConfigError
from hydraspeed.files import read_json
from hydraspeed.migrations import require_known, upgraded
from hydraspeed.ownership import checkpoint_files
from hydraspeed.stored import LATEST, MANIFEST
from hydraspeed.tasks.tensor_files import LazyTensor

_FILE_NAME = re.compile(r"[\w.]{1,100}", re.ASCII)
_METADATA_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch keeps its index as a pickle, which could name any function. This one knows only its classes."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("pathlib._local", "pathlib")  # Only Python 3.13 has it there.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which is not data")
        return super().find_class(module, name)


class _Storage(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self.index: Metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


class Checkpoint:
    def __init__(self, folder: Path, world: World | None = None) -> None:
        """With a world, every rank calls this, and they share the check."""
        rank, ranks = (world.rank, world.size) if world else (0, 1)
        if world:
            await_same_files(folder, world)
            manifest = folder / MANIFEST
            own = fingerprint(manifest)["crc32"] if manifest.is_file() else None
            world.require_same(
                {f"the checksum of the checkpoint's {MANIFEST}": own},
                "Every rank must load the same checkpoint.",
            )
        faults = [_find_damage(folder, rank, ranks)]
        if fault := next(filter(None, world.all_gather_object(faults[0]) if world else faults), None):
            raise CheckpointError(f"The checkpoint {folder} is damaged: {fault}.")
        self.folder = folder
        try:
            self._storage = _Storage(folder)
            values = load_values((folder / VALUES).read_bytes())
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"The checkpoint {folder} is not safe to load: {error}") from error
        listed = read_json(folder / MANIFEST)
        self.values = upgraded(MANIFEST, values, listed["format"], folder)
        needed = {each.relative_path for each in self._storage.index.storage_data.values()}
        if unlisted := needed - listed["files"].keys():
            raise CheckpointError(
                f"The checkpoint {folder} is damaged: {MANIFEST} does not list {min(unlisted)}."
            )

    def tensors_under(self, prefix: str) -> dict[str, TensorStorageMetadata]:
        return {
            name.removeprefix(prefix): entry
            for name, entry in self._storage.index.state_dict_metadata.items()
            if name.startswith(prefix) and isinstance(entry, TensorStorageMetadata)
        }

    def shapes_under(self, prefix: str) -> dict[str, torch.Size]:
        return {name: each.size for name, each in self.tensors_under(prefix).items()}

    def fill(self, parts: dict[str, Part]) -> None:
        """Read into the parts. Each rank reads its own, so this needs no collective."""
        planner = PartLoadPlanner()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(dict(parts), storage_reader=self._storage, planner=planner, no_dist=True)

    def read(self, prefix: str) -> dict[str, torch.Tensor]:
        """The whole tensors whose names start with `prefix`, by the rest of their names."""
        return self._read(prefix, self.tensors_under(prefix))

    def lazily(self, prefix: str) -> dict[str, LazyTensor]:
        def read(name: str, entry: TensorStorageMetadata) -> torch.Tensor:
            return self._read(prefix, {name: entry})[name]

        return {
            name: LazyTensor(each.size, each.properties.dtype, partial(read, name, each))
            for name, each in self.tensors_under(prefix).items()
        }

    def read_lists(self, prefix: str, names: Container[str]) -> defaultdict[str, list[torch.Tensor]]:
        """For each of the names, its tensors `prefix/NAME/0`, `prefix/NAME/1` and so on."""
        wanted = {
            path: each
            for path, each in self.tensors_under(prefix).items()
            if path.rpartition("/")[0] in names
        }
        tensors, lists = self._read(prefix, wanted), defaultdict[str, list[torch.Tensor]](list)
        for name, _, _ in (path.rpartition("/") for path in tensors):
            lists[name].append(tensors[f"{name}/{len(lists[name])}"])
        return lists

    def _read(self, prefix: str, wanted: dict[str, TensorStorageMetadata]) -> dict[str, torch.Tensor]:
        tensors = {
            name: torch.empty(each.size, dtype=each.properties.dtype, device="cpu")
            for name, each in wanted.items()
        }
        self.fill({prefix + name: Part.whole(tensor) for name, tensor in tensors.items()})
        return tensors


def open_checkpoint(parent: Path, tag: object, world: World) -> Checkpoint | None:
    if tag is None:
        tag = world.broadcast_object(
            (parent / LATEST).read_text().strip() if exists_now(parent / LATEST) else None
        )
        if tag is None:
            world.raise_on_all(lambda: _require_no_checkpoint(parent))
            warnings.warn(
                f"{parent} has no file named '{LATEST}', so no checkpoint was loaded.", stacklevel=3
            )
            return None
    folder = parent / str(tag)
    world.raise_on_all(lambda: require_ours(folder))
    return Checkpoint(folder, world)


def _require_no_checkpoint(parent: Path) -> None:
    """A script takes "none" for its first start. It would train from scratch, and save over what is there."""
    if checkpoint_files(parent):
        raise CheckpointError(
            f"{parent} is itself a checkpoint. Call load_checkpoint({str(parent.parent)!r}, tag={parent.name!r})."
        )
    if tags := sorted(each.name for each in parent.glob("[!.]*") if checkpoint_files(each)):
        raise CheckpointError(
            f"{parent} holds checkpoints, but no file '{LATEST}' that names one. Pass a tag, such as {tags[-1]!r}."
        )


def require_ours(folder: Path) -> None:
    if not (exists_now(folder) and folder.is_dir()):
        raise CheckpointError(f"There is no checkpoint {folder}.")
    if any(folder.glob("*model_states.pt")):
        raise ConfigError(
            f"{folder} was written by DeepSpeed, whose checkpoints hydraspeed does not read. Convert it with its "
            "zero_to_fp32.py, and load those weights into the model before initialize()."
        )


def _find_damage(folder: Path, rank: int, ranks: int) -> str | None:
    try:
        manifest = read_json(folder / MANIFEST)
    except ConfigError:
        manifest = {}
    if not isinstance(manifest.get("format"), int):
        return f"{MANIFEST} is missing or unreadable"
    require_known(manifest["format"], folder)
    if not isinstance(manifest.get("files"), dict):
        return f"{MANIFEST} lists no files"
    if unlisted := {".metadata", VALUES} - manifest["files"].keys():
        return f"{MANIFEST} does not list {min(unlisted)}"
    if strange := [name for name in manifest["files"] if not _FILE_NAME.fullmatch(name)]:
        return f"{MANIFEST} lists {strange[0]!a:.80}, which is no file of a checkpoint"
    for name, expected in sorted(manifest["files"].items())[rank::ranks]:
        if not (folder / name).is_file():
            return f"{name} is missing"
        if fingerprint(folder / name) != expected:
            return f"{name} is not as it was written"
    return None
