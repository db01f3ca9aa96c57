"""`exec SCRIPT`: a DeepSpeed script as it stands, with `import deepspeed` answered by the drop-in."""

import sys
from collections.abc import Sequence

from hydraspeed.dropin.launcher.flags import interpret, make_parser
from hydraspeed.dropin.launcher.ranks import start_ranks
from hydraspeed.dropin.launcher.script import run_as_main, take_place
from hydraspeed.errors import ConfigError, TrainingError


def exec_script(words: Sequence[str]) -> int:
    """The script's exit status. Its `sys.exit` goes through."""
    parser = make_parser()
    try:
        options = parser.parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if list(words[:2]) == ["accelerate", "launch"]:
            from hydraspeed.dropin.launcher.accelerate import launch_with_accelerate

            return launch_with_accelerate(words[2:])
        launch = interpret(options, words)
        if launch.autotuning:
            from hydraspeed.dropin.tuning.tuner import tune

            return tune(launch)
        if launch.ranks:
            return start_ranks(launch)
        take_place()
        return run_as_main(launch.command, launch.is_module)
    except (ConfigError, TrainingError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
