"""The program of one rank: `python -m benchmarks.gpu_check.rank_main FOLDER` computes the rows in job.json."""

import faulthandler
import gc
import json
import os
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_check.machine import Group


def main(folder: Path) -> None:
    group, module, cases, row_timeout_s = json.loads((folder / "job.json").read_text())
    compute_row = import_module(f"benchmarks.gpu_check.{module}").row
    device = _join(Group(**group), folder)
    results = folder / "results.jsonl"
    if dist.get_rank() == 0:
        results.touch()
    for name, arguments in cases:
        # A row that takes longer has hung. The rank then prints every thread's stack and exits.
        faulthandler.dump_traceback_later(row_timeout_s, exit=True)
        print(name)
        result = compute_row(device, **arguments)
        # The row's engines must not hold memory during the next.
        gc.collect()
        # A row counts only once every rank, and its GPU, has come through it.
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))
        if dist.get_rank() == 0:
            with results.open("a") as file:
                file.write(json.dumps(result) + "\n")
    # Rank 0 must have written the last row before any rank leaves.
    dist.all_reduce(torch.zeros(1))


def _join(group: Group, folder: Path) -> torch.device:
    rank, device = int(os.environ["RANK"]), torch.device("cpu")
    if group.device == "cuda":
        # gloo ranks share the first GPU.
        device = torch.device("cuda", rank if group.backend == "NCCL" else 0)
        torch.cuda.set_device(device)
    # Some containers turn TF32 on, which rounds like fp16.
    torch.set_float32_matmul_precision("highest")
    backend = "cpu:gloo,cuda:nccl" if group.backend == "NCCL" else "gloo"
    store = dist.FileStore(str(folder / "store"), group.ranks)
    dist.init_process_group(backend, rank=rank, world_size=group.ranks, store=store)
    # With one rank the engine may send nothing, and a row must not name a backend that cannot start.
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    if total.item() != group.ranks:
        raise RuntimeError(f"{group}: an all-reduce of ones gave {total.item()}.")
    return device


if __name__ == "__main__":
    status = 0
    try:
        main(Path(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
        status = 1
        # Its peers fail as soon as this rank is gone. The first to exit must be the one whose log has the cause.
        time.sleep(1)
    # No clean-up: it would wait for collectives whose other side may be gone.
    os._exit(status)
