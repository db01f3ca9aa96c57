"""What the benchmarks share: starting ranks, taking turns, and printing a ratio beside its target."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from hydraspeed.tasks.gpt import GPT

ROOT = Path(__file__).parents[1]
VOCABULARY, CONTEXT = 65, 64
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "WANDB_MODE": "disabled"} | (
    {} if torch.cuda.is_available() else {"DS_ACCELERATOR": "cpu"}
)
_SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate {}mbit burst 256kb latency 200ms"


def is_rank() -> bool:
    return "RANK" in os.environ


def launch(module: str, *arguments: str, ranks: int = 2, link_mbit: int = 0) -> None:
    """Run a module on ranks. A link with a rate is the loopback device of a private network."""
    rendezvous = ["--master-addr=127.0.0.1"] if link_mbit else ["--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]
    command += ["-m", module, *arguments]
    threads = str(max(1, (os.cpu_count() or 1) // ranks))
    variables = (
        os.environ | ENVIRONMENT | {"OMP_NUM_THREADS": threads, "PYTHONWARNINGS": "ignore::FutureWarning"}
    )
    if torch.cuda.device_count() < ranks or link_mbit:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    if link_mbit:
        shell, shape = ["unshare", "--map-root-user", "--net", "sh", "-c"], _SLOW_LINK.format(link_mbit)
        if subprocess.run(shlex.join([*shell, shape]), shell=True, capture_output=True).returncode:
            print(
                "Skipped the slow link: it needs unshare, ip and tc, and the right to make a network namespace."
            )
            return
        command = [*shell, f"{shape} && exec {shlex.join(command)}"]
    subprocess.run(command, env=variables, check=True, timeout=3600)


def join() -> torch.device:
    """The default group, started as any script would start it."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl")
    return torch.device("cuda", torch.cuda.current_device())


def transformer(device: torch.device, width: int = 384, layers: int = 4) -> GPT:
    """7.1 million parameters as it stands."""
    torch.manual_seed(0)
    return GPT(VOCABULARY, CONTEXT, layers, 6, width, 0.0, True).to(device)


def tokens(step: int, device: torch.device, mbs: int = 2) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
    return torch.randint(VOCABULARY, (mbs, CONTEXT + 1), generator=generator).to(device)


def timed(work: Callable[[], object]) -> float:
    """Seconds on the slowest rank."""
    dist.all_reduce(torch.zeros(1))
    began = time.perf_counter()
    work()
    return slowest(began)


def in_turns(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[float]:
    """The ratio of their times in each round, after two of warm-up."""
    ratios = []
    for number in range(rounds + 2):
        seconds = {work: timed(work) for work in (first, second)[:: 1 if number % 2 else -1]}
        ratios.append(seconds[first] / seconds[second])
    return ratios[2:]


def slowest(began: float) -> float:
    """Seconds since then, on the slowest rank."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def say(text: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def report(
    name: str, ratios: list[float], at_least: float | None = None, at_most: float | None = None
) -> None:
    """The median of ratios that were each measured side by side, and their quartiles."""
    ratio, spread = statistics.median(ratios), ""
    if len(ratios) > 2:
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        spread = f"({low:.3g} to {high:.3g})"
    verdict = ""
    if at_least is not None:
        verdict = f"target at least {at_least:g}: {'met' if ratio >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"target at most {at_most:g}: {'met' if ratio <= at_most else 'MISSED'}"
    say(f"  {name:<62} {ratio:<7.3g} {spread:<19} {verdict}".rstrip())
