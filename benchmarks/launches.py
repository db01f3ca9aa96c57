"""Kernel launches and collectives in one exchange of a 7B Llama on 2 × 8 ranks, counted on torch's fake backend.

No data moves. The buckets lie on the meta device, with a GPU's codecs and collectives.
"""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import harness
from hydraspeed.accelerator import Accelerator, Cuda
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import World
from hydraspeed.config.engine import CommSettings, EngineSettings
from hydraspeed.private.torch import start_fake_group

PARAMETERS, NODES, PER_NODE = 6_738_415_616, 2, 8
META = torch.device("meta")


class MetaGpu(Accelerator):
    is_gpu, chunk_length = True, Cuda.chunk_length


class OneRank(World):
    def max(self, values):
        return list(values)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__)
        return func(*args, **kwargs or {})


def count(world: World, wire: str, bucket_mb: float | None) -> int:
    settings = EngineSettings(comm=CommSettings(dtype=wire, bucket_mb=bucket_mb))
    exchange = Exchange(settings, world, torch.float32, world.accelerator)
    length = exchange.bucket_length(PARAMETERS)
    with Launches() as launches:
        exchange.everyone.algorithm.all_reduce(torch.empty(length, device=META), 0)
    return launches.count * -(-PARAMETERS // length)


def main() -> None:
    size = NODES * PER_NODE
    world = OneRank(0, size, 0, PER_NODE, MetaGpu(META), *[start_fake_group(size)] * 3, None)
    harness.say("Launches and collectives in one exchange of a 7B Llama on 2 × 8 ranks")
    harness.report("bf16, in buckets of 8 MB", [count(world, "bf16", 8)])
    for wire in ("bf16", "fp16", "int8"):
        harness.report(wire, [count(world, wire, None)], at_most=4000)


if __name__ == "__main__":
    main()
