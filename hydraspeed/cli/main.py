"""The program: picks the command, and turns how it ended into an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import hydra

import hydraspeed
from hydraspeed.cli import arguments, completion, compose, invocation, yaml_source
from hydraspeed.cli.execute import JobFailed
from hydraspeed.cli.train import Escape, train
from hydraspeed.config.command import Command
from hydraspeed.errors import ConfigError
from hydraspeed.launch.job import environment
from hydraspeed.tracking.terminal import complain, say


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    # The console script, like `python -m`, finds the user's tasks in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if "--version" in words:
            say(f"hydraspeed {hydraspeed.__version__}")
        elif words and words[0] in arguments.COMMANDS[1:]:
            _run_tool(words)
        elif completion.is_query(command := arguments.parse(words)):
            completion.answer(command, _run_hydra)
        else:
            _run_hydra(command)
    except ConfigError as error:
        complain(f"Error: {error}")
        return 2
    except JobFailed as failure:
        return failure.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


def _run_hydra(command: Command) -> None:
    invocation.COMMAND.set(command)
    yaml_source.install()
    before, sys.argv = sys.argv, ["hydraspeed", *arguments.for_hydra(command)]
    try:
        # Hydra then raises its errors, where it would print them and exit with 1.
        with environment({"HYDRA_FULL_ERROR": "1"}):
            try:
                hydra.main(config_path=str(compose.CONF), config_name="config", version_base="1.3")(train)()
            except Escape as escape:
                raise escape.args[0] from None
    except Exception as error:
        if not compose.is_composition_error(error):
            raise
        raise ConfigError(compose.explain(error, command)) from None
    finally:
        sys.argv = before


def _run_tool(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hydraspeed")
    commands = parser.add_subparsers(required=True)

    tool = commands.add_parser("export", description="Write the weights of a run's newest checkpoint.")
    tool.add_argument("run", metavar="DIR", type=Path, help="the run's output_dir")
    tool.add_argument("out", metavar="OUT", type=Path, help="the folder that gets model.safetensors")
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

    options = vars(parser.parse_args(words))
    name = options.pop("function")
    getattr(import_module(f"hydraspeed.cli.{name}"), name)(**options)
