"""The command that this process is running. Hydra hands its plugins the overrides, but not the flags."""

from contextvars import ContextVar

from hydraspeed.config.command import Command

COMMAND: ContextVar[Command] = ContextVar("command")


def current() -> Command:
    return COMMAND.get(Command())
