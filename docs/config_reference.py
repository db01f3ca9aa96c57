"""Writes reference/config.md from the comments in conf/. `make docs` runs this, and a test holds it current."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import yaml

CONF = Path(__file__).parents[1] / "conf"
PAGE = Path(__file__).parent / "reference" / "config.md"
_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):(?: (?P<value>.*?))?(?:  # (?P<meaning>.*))?")
_HEAD = """\
<!-- Made from conf/ by `make docs`. Edit the comments there. -->

# Config keys

Set a key as `KEY=VALUE`, and pick a group's option as `GROUP=OPTION`.
"""
Key = tuple[str, str, str]


def keys_in(path: Path, prefix: str = "") -> Iterator[Key]:
    """Each key that has a comment, with its default."""
    section = ""
    for line in filter(None, map(_LINE.fullmatch, path.read_text().splitlines())):
        section = section if line["indent"] else "" if line["value"] else f"{line['name']}."
        if line["meaning"]:
            default = re.sub(r"\$\{hydraspeed\.\w+:(.*)}", r"\1", line["value"])
            yield prefix + section + line["name"], f"`{default}`" if default else "required", line["meaning"]


def _table(keys: list[Key]) -> str:
    rows = "".join(f"| `{key}` | {default} | {meaning} |\n" for key, default, meaning in keys)
    return f"| Key | Default | Meaning |\n|---|---|---|\n{rows}" if keys else ""


def _description(path: Path) -> str:
    return next(line[2:] for line in path.read_text().splitlines() if re.match("# (?!@package)", line))


def _groups(defaults: dict[str, str | None]) -> Iterator[str]:
    for group, default in defaults.items():
        yield f"### {group}=\n"
        options = sorted((CONF / group).glob("*.yaml"), key=lambda path: (path.stem != default, path.stem))
        yield "".join(
            f"- `{path.stem}`{' (default)' * (path.stem == default)}: {_description(path)}\n"
            for path in options
        )


def page() -> str:
    listed = yaml.safe_load((CONF / "config.yaml").read_text())["defaults"]
    defaults = {key: value for each in listed[1:] for key, value in each.items() if "/" not in key}
    keys = [*keys_in(CONF / "config.yaml"), *keys_in(CONF / "launch" / "slurm.yaml", "launch.")]
    keys += [
        *keys_in(CONF / "optim" / "adamw.yaml", "optim."),
        *keys_in(CONF / "schedule" / "cosine.yaml", "schedule."),
    ]

    def section_of(key: Key) -> str:
        return key[0].partition(".")[0] if "." in key[0] else "General"

    parts = [_HEAD]
    for section, own in groupby(sorted(keys, key=section_of), section_of):
        note = "Those from `launch.nodes` on need `launch=slurm`.\n\n" * (section == "launch")
        parts += [f"## {section}\n", note + _table(list(own))]
    for path in sorted((CONF / "task").glob("*.yaml")):
        parts += [f"## task={path.stem}\n", _table(list(keys_in(path, "task.")))]
    return "\n".join([*parts, "## Groups\n", *_groups(defaults)])


if __name__ == "__main__":
    PAGE.write_text(page())
