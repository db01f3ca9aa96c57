"""The settings of a `train` command, for the commands that examine one without running it."""

from hydraspeed.cli import arguments, invocation
from hydraspeed.cli.compose import composed, settings_from
from hydraspeed.config.command import Command
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError


def single_run(words: list[str], tool: str) -> tuple[Command, Settings]:
    command = arguments.parse(words)
    if flag := next(
        (each for each in command.flags if each.startswith("--") and each != "--config-dir"), None
    ):
        raise ConfigError(f"{flag}: {tool} looks at one run, and takes neither this flag nor a sweep.")
    token = invocation.CURRENT.set(invocation.Invocation(command))
    try:
        settings = settings_from(composed(command))
    finally:
        invocation.CURRENT.reset(token)
    if group := "autotune" if settings.autotune.search else settings.search.method and "search":
        raise ConfigError(f"{group}: {tool} looks at one run, and takes no sweep.")
    return command, settings
