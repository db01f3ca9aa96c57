"""Remembers what `batch.mbs=auto` found, by model, batch, settings and hardware."""

import hashlib
import json
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from hydraspeed.errors import ConfigError
from hydraspeed.files import cache_folder, write_json
from hydraspeed.migrations import as_in_cache_keys, read_stored
from hydraspeed.stored import FORMAT

if TYPE_CHECKING:
    from hydraspeed.train.workload import Workload


def folder() -> Path:
    return cache_folder() / "tuning"


def key_for(conditions: dict[str, Any], workload: "Workload") -> str:
    """Every rank calls this. The seed and the learning rate change no timing, so they are left out."""
    import torch

    from hydraspeed.data.batches import Request
    from hydraspeed.data.order import Sample
    from hydraspeed.private.torch import tree_leaves

    world, model = workload.world, workload.model
    [first] = workload.training[[Request([Sample(0, 0)], dummy=False)]]
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        hardware = [gpu.name, gpu.total_memory]
    else:
        hardware = [_processor(), torch.get_num_threads(), psutil.virtual_memory().total >> 30]
    return _digest(
        {
            "settings": as_in_cache_keys(conditions)
            | {"seed": None, "optim": conditions["optim"] | {"lr": None}},
            "modules": [type(module).__qualname__ for module in model.modules()],
            "parameters": [
                [name, *each.shape, each.requires_grad] for name, each in model.named_parameters()
            ],
            "sample": [
                list(leaf.shape) for leaf in tree_leaves(first.batch) if isinstance(leaf, torch.Tensor)
            ],
            "hardware": sorted(
                set(world.all_gather_object(repr([*hardware, os.environ.get("SLURM_MEM_PER_NODE")])))
            ),
            **({"costliest": costs} if (costs := workload.training.costs.highest(world, 8)) else {}),
            "ranks_per_node": world.local_size,
            "torch": torch.__version__,
        }
    )


def read(key: str) -> int | None:
    """A damaged entry, or one from a newer release, is a miss."""
    with suppress(ConfigError, OSError):
        entry = read_stored(folder() / f"{key}.json")
        if type(entry.get("mbs")) is int and entry["mbs"] > 0:
            return int(entry["mbs"])
    return None


def write(key: str, mbs: int) -> None:
    with suppress(OSError):  # Compute nodes often cannot write to the home folder.
        write_json(folder() / f"{key}.json", {"format": FORMAT, "mbs": mbs})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.machine()
