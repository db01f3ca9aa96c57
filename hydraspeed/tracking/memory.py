"""How much memory this rank has used at most, and how much it could have."""

import gc
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from hydraspeed import heap

MB = 1 << 20


def peak_mb(device: torch.device) -> float:
    """On a CPU the process's resident memory. On CUDA its tensors', without a cache that would yield to them."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MB
    if sys.platform == "linux":
        return status_mb("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB


def reset_peak(device: torch.device) -> None:
    """Hand freed memory back, and measure from here."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        heap.trim()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def status_mb(field: str) -> float:
    match = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(match[1]) / 1024 if match else psutil.Process().memory_info().rss / MB


def capacity_mb(device: torch.device, local_ranks: int) -> float:
    """What this rank holds now, plus its share of what is free."""
    if device.type == "cuda":
        return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) / MB
    free = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    share = (psutil.Process().memory_info().rss + free / local_ranks) / MB
    granted = float(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        float(os.environ.get("SLURM_MEM_PER_CPU", 0)) * float(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    )
    if not granted:
        return share
    # The fork server and the supervisor.
    above = sum(parent.memory_info().rss for parent in psutil.Process().parents()[:2]) / MB
    return min(share, (granted - above) / local_ranks)


def _free_in_cgroups() -> list[int]:
    """What each enclosing cgroup with a limit has left. Containers and SLURM set such limits."""
    free = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, held = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in (Path(name), *Path(name).parents):
                folder = Path("/sys/fs/cgroup", controllers, group.relative_to("/"))
                with suppress(OSError, ValueError, KeyError):
                    usage = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    free.append(int((folder / limit).read_text()) - int(usage[held]))
    return free
