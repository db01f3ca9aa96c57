"""The program: picks the command, and turns how it ended into an exit status."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import hydraspeed
from hydraspeed.cli import arguments, completion
from hydraspeed.cli.usage import usage
from hydraspeed.config.command import Command
from hydraspeed.errors import ConfigError, plain_interrupts
from hydraspeed.launch import fork_server
from hydraspeed.launch.outcome import JobFailed
from hydraspeed.tracking.terminal import complain, say

_CHECKPOINT: dict[str, Any] = {
    "dest": "which",
    "metavar": "last|best|STEP",
    "help": "default: last; of a multirun, the one that has won",
}


def main(words: Sequence[str] | None = None) -> int:
    """Without `words`, this process is the program, and holds nothing of a caller's."""
    is_the_program, words = words is None, sys.argv[1:] if words is None else words
    if words and words[0] == "exec":
        # The process is the script's from here: its path, its flags, its errors and its exit status.
        return int(import_module("hydraspeed.dropin.command").exec_script(words[1:]))
    with fork_server.lifetime(may_fork=is_the_program):
        return _run(words)


def _run(words: Sequence[str]) -> int:
    # The console script, like `python -m`, finds the user's tasks in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Clusters' locales often lack a user's letters.
    try:
        _dispatch(words)
    except ConfigError as error:
        complain(f"Error: {error}")
        return 2
    except JobFailed as failure:
        return failure.outcome.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


@plain_interrupts()
def _dispatch(words: Sequence[str]) -> None:
    if "--version" in words:
        say(f"hydraspeed {hydraspeed.__version__}")
    elif words and words[0] in arguments.COMMANDS[1:]:
        _run_tool(words)
    elif completion.is_query(command := arguments.parse(words)):
        completion.answer(command, _run_hydra)
    elif "--help" in command.flags:
        print(usage(command))
    else:
        _run_hydra(command)


def _run_hydra(command: Command) -> None:
    # Deferred, so that --help and the tools start quickly.
    from hydraspeed.cli.entry import run_hydra
    from hydraspeed.cli.invocation import Invocation

    run_hydra(Invocation(command))


def _run_tool(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hydraspeed")
    commands = parser.add_subparsers(required=True)

    usage = (
        "hydraspeed eval DIR [--split NAME] [--checkpoint last|best|STEP] [--config-dir DIR] [KEY=VALUE ...]"
    )
    tool = commands.add_parser(
        "eval",
        usage=usage,
        allow_abbrev=False,
        description="Score a run's checkpoint, and write its predictions.",
    )
    tool.add_argument("folder", metavar="DIR", type=Path, help="the run's output_dir")
    tool.add_argument(
        "--split", default="val", metavar="NAME", help="what build_dataset() is asked for; default: val"
    )
    tool.add_argument("--checkpoint", **_CHECKPOINT)
    tool.add_argument(
        "--config-dir",
        "-cd",
        dest="words",
        action="append",
        default=[],
        metavar="DIR",
        type="--config-dir={}".format,
        help="as for train",
    )
    tool.set_defaults(function="eval")

    usage = "hydraspeed verify [--config-dir DIR] [KEY=VALUE ...]"
    description = "Compare a few steps of a train command with plain PyTorch. Exits with 1 if they differ."
    tool = commands.add_parser("verify", usage=usage, allow_abbrev=False, description=description)
    tool.set_defaults(function="verify", words=[])

    usage = "hydraspeed plan [--memory-gb G] [--json] [--config-dir DIR] [KEY=VALUE ...]"
    description = "Predict a train command's memory and traffic at each stage. No rank and no job is started."
    tool = commands.add_parser("plan", usage=usage, allow_abbrev=False, description=description)
    tool.add_argument("--memory-gb", type=float, metavar="G", help="of one rank; default: its device's")
    tool.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    tool.set_defaults(function="plan", words=[])

    tool = commands.add_parser("export", description="Write the weights of one of a run's checkpoints.")
    tool.add_argument("run", metavar="DIR", type=Path, help="the run's output_dir")
    tool.add_argument("out", metavar="OUT", type=Path, help="the folder that gets model.safetensors")
    tool.add_argument("--checkpoint", **_CHECKPOINT)
    tool.add_argument(
        "--merge", action="store_true", help="write a whole model, with the LoRA adapter merged in"
    )
    tool.add_argument("--force", action="store_true", help="replace a model in OUT that is no earlier export")
    tool.set_defaults(function="export")

    tool = commands.add_parser("convert", description="Print a DeepSpeed config as an `experiment` overlay.")
    tool.add_argument("path", metavar="FILE", type=Path, help="the DeepSpeed JSON file")
    tool.set_defaults(function="convert")

    tool = commands.add_parser("report", description="Write DIR/report.html for a run, sweep or multirun.")
    tool.add_argument("folder", metavar="DIR", type=Path, help="the output_dir")
    tool.set_defaults(function="report")

    tool = commands.add_parser("dashboard", description="Create the W&B workspace.")
    tool.add_argument("--project", default="hydraspeed", help="as wandb.project")
    tool.add_argument("--entity", help="as wandb.entity")
    tool.add_argument("--dry-run", action="store_true", help="print the workspace, and save nothing")
    tool.set_defaults(function="dashboard")

    known, rest = parser.parse_known_args(words)
    options = vars(known)
    if "words" in options:
        options["words"] += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    name = options.pop("function")
    getattr(import_module(f"hydraspeed.cli.{name}"), name)(**options)
