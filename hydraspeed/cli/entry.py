"""Hands a command to Hydra, and takes its errors back."""

import sys

import hydra

from hydraspeed.cli import arguments, compose, invocation, yaml_source
from hydraspeed.cli.train import Escape, train
from hydraspeed.config import secrets
from hydraspeed.errors import ConfigError
from hydraspeed.launch.environment import environment
from hydraspeed.private.hydra import sweeps_unchecked
from hydraspeed.train.folder import code_version


def run_hydra(call: invocation.Invocation) -> None:
    """Raises JobFailed, after telling the user why, or ConfigError."""
    command = call.command
    token = invocation.CURRENT.set(call)
    code_version.cache_clear()  # Once for each command, and not for each of a multirun's jobs.
    secrets.adopt(secrets.Notes())
    yaml_source.install()
    as_program = hydra.main(config_path=str(arguments.CONF), config_name="config", **compose.VERSION_BASE)
    # Whatever a config says: Hydra would save the overrides and the whole config there, secrets and all.
    no_files = [] if "--shell-completion" in command.flags else ["hydra.output_subdir=null"]
    before, sys.argv = sys.argv, ["hydraspeed", *arguments.for_hydra(command), *no_files]
    try:
        # Hydra then raises its errors, where it would print them and exit with 1.
        # Our launcher checks more of a sweep's jobs than Hydra would, in a fraction of the time.
        with environment({"HYDRA_FULL_ERROR": "1"}), sweeps_unchecked():
            try:
                as_program(train)()
            except Escape as escape:
                raise escape.args[0] from None
            finally:
                call.at_end()
    except Exception as error:
        if not compose.is_composition_error(error):
            raise
        raise ConfigError(compose.explain(error, command)) from None
    finally:
        sys.argv = before
        invocation.CURRENT.reset(token)
