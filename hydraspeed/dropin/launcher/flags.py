"""The flags of DeepSpeed's launcher: each is honoured, or refused with the line to use instead."""

import argparse
import os
import re
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

from hydraspeed.comm.discovery import find_place
from hydraspeed.errors import ConfigError

_FOR_SEVERAL_NODES = "-H --hostfile --launcher --launcher_args --ssh_port --node_rank --venv_script"
_SWITCHES_FOR_SEVERAL_NODES = "--no_ssh --no_ssh_check --force_multi"
_REFUSED = {
    "no_python": "Put `hydraspeed exec` before the Python script that this program starts.",
    "save_pid": "The shell has it in $!, and a signal to that process reaches all ranks.",
    "bind_cores_to_rank": "Use srun --cpu-bind, or mpirun --bind-to.",
    "bind_core_list": "Use taskset, srun --cpu-bind or mpirun --bind-to.",
}
_SLOTS = re.compile(r"([^:@\s]+)(?::(\d{1,4}(?:,\d{1,4})*))?")


@dataclass(frozen=True)
class Launch:
    # The script or module, and its arguments.
    command: tuple[str, ...]
    is_module: bool = False
    # None: this process is the rank.
    ranks: int | None = None
    passes_local_rank: bool = True
    variables: dict[str, str] = field(default_factory=dict)
    log_folder: str | None = None
    autotuning: str | None = None
    # As they were given, without --autotuning.
    flags: tuple[str, ...] = ()

    def words_of(self, rank: int) -> list[str]:
        """For `exec` in that rank."""
        script, *arguments = self.command
        place = [f"--local_rank={rank}"] * self.passes_local_rank
        return [*["--module"] * self.is_module, script, *place, *arguments]

    def with_command(self, command: Sequence[str]) -> "Launch":
        return replace(self, command=tuple(command), autotuning=None)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hydraspeed exec",
        usage="hydraspeed exec [--num_gpus N] [--autotuning tune|run] SCRIPT [ARGUMENTS]\n"
        "       hydraspeed exec accelerate launch [ITS FLAGS] SCRIPT [ARGUMENTS]",
        allow_abbrev=False,
        description="Run a script that uses DeepSpeed, itself or through the Trainer, Accelerate or TRL, on "
        "hydraspeed's engine. With no flag it runs in this process; --num_gpus starts ranks.",
        epilog="For several nodes: torchrun ... -m hydraspeed exec SCRIPT, or srun hydraspeed exec SCRIPT",
    )
    add = parser.add_argument
    add(
        "--num_gpus",
        "--num_accelerators",
        type=int,
        metavar="N",
        help="start N ranks, on CPUs if there is no GPU",
    )
    add("-i", "--include", metavar="localhost:0,1", help="start a rank on each of these GPUs")
    add("-e", "--exclude", metavar="localhost:0,1", help="start a rank on each of the other GPUs")
    add("--master_addr", metavar="HOST", help="where the ranks meet; default: the loopback address")
    add("--master_port", type=int, metavar="PORT", help="default: $MASTER_PORT, or a free one")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank to the script")
    add("--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("--enable_each_rank_log", metavar="DIR", help="write each rank's output to files below DIR")
    add(
        "--autotuning",
        choices=("tune", "run"),
        help="find the fastest micro-batch size, and with `run` train on it",
    )
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and its arguments")
    add("--num_nodes", type=int, help=argparse.SUPPRESS)
    # This launcher prints nothing of its own at any level.
    add("--log_level", help=argparse.SUPPRESS)
    for name in ("-q", "--quiet", "--no_python", "--save_pid", "--bind_cores_to_rank"):
        add(name, action="store_true", help=argparse.SUPPRESS)
    add("--bind_core_list", help=argparse.SUPPRESS)
    for name in _FOR_SEVERAL_NODES.split():
        add(name, dest="for_nodes", type=partial(_flag_for_value, name), help=argparse.SUPPRESS)
    for name in _SWITCHES_FOR_SEVERAL_NODES.split():
        add(name, dest="for_nodes", action="store_const", const=name, help=argparse.SUPPRESS)
    return parser


def _flag_for_value(flag: str, value: str) -> str:
    return flag


def interpret(options: argparse.Namespace, words: Sequence[str]) -> Launch:
    if not options.command:
        raise ConfigError("a SCRIPT is required")
    if options.for_nodes or (options.num_nodes or 1) > 1:
        _refuse_ssh(options.for_nodes or "--num_nodes", options)
    for name in (name for name in _REFUSED if getattr(options, name)):
        raise ConfigError(f"--{name} is not supported. {_REFUSED[name]}")
    if not options.module and not os.path.isfile(options.command[0]):  # noqa: PTH113
        raise ConfigError(f"there is no file {options.command[0]!r:.200}")
    launch = Launch(tuple(options.command), options.module)
    names = "num_gpus include exclude master_addr master_port enable_each_rank_log autotuning"
    starting = [f"--{name}" for name in names.split() if getattr(options, name) is not None]
    if options.num_gpus is not None and options.num_gpus < 1:
        raise ConfigError(f"--num_gpus must be at least 1, not {options.num_gpus}")
    if "LOCAL_RANK" in os.environ or find_place():
        if starting:
            raise ConfigError(
                f"{starting[0]} starts ranks, and a launcher such as torchrun has done that. Leave one out."
            )
        return launch
    if not (starting or options.no_local_rank or options.num_nodes):
        return launch
    if options.master_port is not None and not 0 < options.master_port < 1 << 16:
        raise ConfigError(f"--master_port must be from 1 to 65535, not {options.master_port}")
    ranks, variables = _devices(options)
    meeting = {"MASTER_ADDR": options.master_addr, "MASTER_PORT": options.master_port}
    return replace(
        launch,
        ranks=ranks,
        passes_local_rank=not options.no_local_rank,
        variables=variables | {name: str(value) for name, value in meeting.items() if value},
        log_folder=options.enable_each_rank_log,
        autotuning=options.autotuning,
        flags=_without_autotuning(words[: len(words) - len(options.command)], ranks, options),
    )


def _without_autotuning(flags: Sequence[str], ranks: int, options: argparse.Namespace) -> tuple[str, ...]:
    kept = [
        word
        for before, word in zip(["", *flags], flags, strict=False)
        if before != "--autotuning" and word.partition("=")[0] != "--autotuning"
    ]
    return tuple(
        kept if options.num_gpus or options.include or options.exclude else [f"--num_gpus={ranks}", *kept]
    )


def _devices(options: argparse.Namespace) -> tuple[int, dict[str, str]]:
    """The rank count, and what shows the ranks their GPUs."""
    given = [f"--{name}" for name in ("num_gpus", "include", "exclude") if getattr(options, name) is not None]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(given)} each choose the GPUs. Keep one.")
    if options.num_gpus:
        return options.num_gpus, {}
    visible = visible_gpus()
    slots = _slots(given[0], options.include or options.exclude or "", options) if given else []
    if options.exclude is not None:
        chosen = [each for each in visible if slots and each not in slots]
        if not chosen:
            raise ConfigError("--exclude leaves no GPU. For ranks on CPUs, use --num_gpus.")
    else:
        chosen = slots or visible
    if not visible:
        return len(chosen) or 1, {}
    if lacking := [each for each in slots if each not in visible]:
        raise ConfigError(f"{given[0]}: there is no GPU {lacking[0]}. Those visible are {','.join(visible)}.")
    return len(chosen), {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [each.strip() for each in named.split(",")][:count] if named else list(map(str, range(count)))


def _slots(flag: str, text: str, options: argparse.Namespace) -> list[str]:
    if "@" in text:
        _refuse_ssh(f"{flag} with several hosts", options)
    if not (match := _SLOTS.fullmatch(text)):
        raise ConfigError(f"{flag}: {text!r:.80} is not of the form localhost:0,1")
    if match[1] not in ("localhost", "127.0.0.1", name := socket.gethostname(), name.partition(".")[0]):
        _refuse_ssh(f"{flag} with the host {match[1]!r:.80}", options)
    return [str(each) for each in sorted(set(map(int, match[2].split(","))))] if match[2] else []


def _refuse_ssh(what: str, options: argparse.Namespace) -> NoReturn:
    nodes, ranks = options.num_nodes or "NODES", options.num_gpus or "GPUS"
    command = f"-m hydraspeed exec {'--module ' * options.module}{shlex.join(options.command)}"
    address = f"{options.master_addr or 'FIRST_HOST'}:{options.master_port or 29500}"
    raise ConfigError(
        f"{what} starts ranks on other machines, which exec leaves to SLURM or torchrun. In a SLURM job:\n"
        f"  srun --nodes {nodes} --ntasks-per-node {ranks} python {command}\n"
        "Or on each machine:\n"
        f"  torchrun --nnodes {nodes} --nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint {address} {command}"
    )
