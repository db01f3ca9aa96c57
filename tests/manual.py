"""The code blocks and commands that the README, the docs and --help show."""

import re
import shlex

from tests.commands import ROOT, here

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def _shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines()]


def _help_examples():
    return here("--help").ok().output.partition("Examples\n")[2].partition("\n\n")[0].splitlines()


COMMANDS = {page: _shell_lines(page) for page in PAGES} | {"--help": _help_examples()}


def arguments(line):
    """What a line passes to hydraspeed. None if it runs another program."""
    match = re.match(r"\s*(?:python -m |torchrun .*?-m )?hydraspeed (.*)", line)
    return match and shlex.split(match[1], comments=True)


def mentioning(word):
    """The distinct hydraspeed commands that have `word` in them."""
    found = (arguments(line) for lines in COMMANDS.values() for line in lines if word in line)
    commands = list(map(list, dict.fromkeys(map(tuple, filter(None, found)))))
    assert commands, f"The manual has no command with {word}."
    return commands
