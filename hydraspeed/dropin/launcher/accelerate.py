"""`exec accelerate launch ...`: Accelerate reads its own config file and flags, and starts `exec` in each rank."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from hydraspeed.dropin.imports.finder import answer_deepspeed
from hydraspeed.errors import ConfigError


def launch_with_accelerate(words: Sequence[str]) -> int:
    if not find_spec("accelerate"):
        raise ConfigError("Accelerate is not installed. Run: pip install 'hydraspeed[hf]'")
    answer_deepspeed()
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = launch_command_parser().parse_args(words)
    if options.no_python:
        raise ConfigError("--no_python is not supported. Name the Python script.")
    if not options.module and not os.path.isfile(options.training_script):  # noqa: PTH113
        raise ConfigError(f"there is no file {options.training_script!r:.200}")
    if options.config_file and not os.path.isfile(options.config_file):  # noqa: PTH113
        raise ConfigError(f"--config_file: there is no file {options.config_file!r:.200}")
    has_file = options.config_file or os.path.isfile(default_config_file)  # noqa: PTH113
    stored = load_config_from_file(options.config_file) if has_file else None
    if options.use_deepspeed or getattr(stored, "distributed_type", None) == "DEEPSPEED":
        if options.cpu:
            raise ConfigError(
                "With --cpu, Accelerate leaves DeepSpeed out. Without a GPU, ranks use CPUs anyway."
            )
        way = options.deepspeed_multinode_launcher or getattr(stored, "deepspeed_config", {}).get(
            "deepspeed_multinode_launcher"
        )
        if (options.num_machines or getattr(stored, "num_machines", 1)) > 1 and way != "standard":
            raise ConfigError(
                f"deepspeed_multinode_launcher: {way or 'pdsh'} needs DeepSpeed's own launcher. Run this on each "
                "machine, or under srun, with --deepspeed_multinode_launcher standard --machine_rank N."
            )
    options.training_script_args[:0] = ["exec", *["--module"] * bool(options.module), options.training_script]
    options.training_script, options.module = "hydraspeed", True
    try:
        launch_command(options)
    except ChildFailedError as failure:
        status = failure.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0
