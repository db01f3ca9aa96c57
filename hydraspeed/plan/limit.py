"""The ranks that a launch would have, and each one's memory."""

import re
from typing import NamedTuple

from hydraspeed.config.launch import LaunchSettings, SlurmSettings
from hydraspeed.errors import ConfigError
from hydraspeed.launch.environment import environment
from hydraspeed.launch.launcher import Launcher
from hydraspeed.plan.forecast import Cluster

# GiB, less about what the driver keeps. Of a type with several sizes, the smallest.
_GPU_GB = {
    "b200": 178,
    "gh200": 95,
    "h200": 140,
    "h100_?nvl": 93,
    "[ah]800|h100": 79,
    "a100": 39.5,
    "l40s?|a40": 44.5,
    "a6000|rtx_?6000_?ada": 47.5,
    "a30|a5000|(rtx_?)?[34]090": 23.5,
    "l4|a10g?": 22,
    "[pv]100s?": 15.75,
    "t4": 14.5,
    "mi300x": 192,
    "mi2[15]0x?": 64,
}
_WITHOUT_BF16 = r"(?<![a-z0-9])([pv]100s?|t4)(?![a-z0-9])"


class Limit(NamedTuple):
    mb: float
    origin: str


def cluster_of(launch: LaunchSettings) -> Cluster:
    if isinstance(launch, SlurmSettings):
        return Cluster(launch.nodes * launch.ranks, launch.ranks, launch.gpus > 0)
    ranks = 1 if launch.kind == "debug" else Launcher(launch).ranks
    return Cluster(ranks, ranks, _local_gpu(launch) is not None)


def limit_of(launch: LaunchSettings, cluster: Cluster, memory_gb: float | None) -> Limit:
    if memory_gb is not None:
        return Limit(memory_gb * 1024, "--memory-gb")
    if not isinstance(launch, SlurmSettings):
        return _local_limit(launch, cluster.ranks_per_node)
    if not cluster.on_gpu and launch.mem_gb:
        return Limit(launch.mem_gb * 1024 / cluster.ranks_per_node, "a rank's share of launch.mem_gb")
    # A constraint with an `or` leaves the type open.
    name = launch.gpu_type or ("" if "|" in (launch.constraint or "|") else launch.constraint)
    if cluster.on_gpu and name and (size := gpu_gb(name)):
        return Limit(size * 1024, f"the GPU type {name}")
    if launch.gpu_type:
        raise ConfigError(
            f"plan: the memory of the GPU type '{name}' is not known. Give it with --memory-gb."
        )
    local = _local_limit(launch, 1 if cluster.on_gpu else cluster.ranks_per_node)
    return Limit(
        local.mb,
        f"{local.origin}, NOT the cluster's: give --memory-gb, or a type as in launch.gpus_per_node=h100:8",
    )


def have_bf16(launch: LaunchSettings, cluster: Cluster) -> bool:
    """By the GPUs' name. Those of a type that is not known are taken to."""
    if isinstance(launch, SlurmSettings):
        name = launch.gpu_type or launch.constraint or ""
    else:
        name = gpu.origin if (gpu := _local_gpu(launch)) else ""
    return cluster.on_gpu and not re.search(_WITHOUT_BF16, name.lower())


def gpu_gb(name: str) -> float | None:
    """By a name as clusters give them: h100, a100_80gb, nvidia_a100-sxm4-80gb, v100-32, 3g.20gb."""
    name = re.sub(r"[^a-z0-9]", "_", name.lower())
    if sizes := re.findall(r"(?<![a-z0-9])(\d{1,3})gb(?![a-z])|(?<=00)_(16|32|40|80)g?(?![a-z0-9])", name):
        return 0.985 * int("".join(sizes[-1]))  # The driver keeps some.
    return next(
        (gb for kind, gb in _GPU_GB.items() if re.search(rf"(?<![a-z0-9])({kind})(?![a-z0-9])", name)), None
    )


def _local_limit(launch: LaunchSettings, ranks: int) -> Limit:
    import torch

    from hydraspeed.tracking.memory import capacity_mb

    return _local_gpu(launch) or Limit(
        capacity_mb(torch.device("cpu"), ranks), "a rank's share of this machine's free memory"
    )


def _local_gpu(launch: LaunchSettings) -> Limit | None:
    import torch

    with environment(launch.env):
        gpus = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
    return min(
        (Limit(each.total_memory / 2**20, f"this machine's {each.name}") for each in gpus), default=None
    )
