"""Keeps secrets out of all that is stored or sent, by where a value came from and by its form.

Where a value came from shows only while a config is composed. So this process notes it, and hands the notes on
to its ranks.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydraspeed.config.credentials import HIDDEN, Secrecy, Span, find, mask, secrecy_of
from hydraspeed.errors import ConfigError
from hydraspeed.files import cache_folder, read_json, write_whole
from hydraspeed.migrations import read_stored
from hydraspeed.stored import RECORD, flatten

_HIDDEN_WHOLE = re.compile(r"launch\.(env|setup)(\.|$)")
# The keys that take any text. The others choose among our own values, or label a run for others to see.
_FREE = re.compile(r"(task|optim|launch\.sbatch)\..*|init\.path|launch\.(partition|account|qos|constraint)")
_NEVER_HIDDEN = re.compile(r"output_dir|.*\._target_")
_WITH_SOURCE = re.compile(r"<hidden: (.*)>", re.DOTALL)
_MARKS = (HIDDEN, "<hidden: ", "<hidden, ")
# These keys are asked for under their own name. Others, such as task.path, would meet the shell's variables.
_OWN_VARIABLE = re.compile(
    r"(?i)((api|access|private|secret)_?key(_id)?|secret|passw(or)?d|credentials?|token)$"
)
# A shorter value would be found in any text.
_SHORTEST = 6


@dataclass
class Notes:
    # By key and value: the interpolation that took it from the environment.
    sources: dict[tuple[str, str], str] = field(default_factory=dict)
    # Both are cut out of messages. Credentials are kept out of a job's private files too.
    texts: set[str] = field(default_factory=set)
    credentials: set[str] = field(default_factory=set)


notes = Notes()


def adopt(others: Notes) -> None:
    vars(notes).update(vars(others))


def note(values: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    """Of a config. `sources` has the interpolations of the keys that read the environment."""
    for key, value in flatten(values):
        # A rate, a switch or a size is no secret, and a run is hard to read without it.
        is_plain = value is None or isinstance(value, bool | float) or (type(value) is int and value < 1000)
        source = next((text for each, text in sources.items() if f"{key}.".startswith(f"{each}.")), None)
        if source is not None and not is_plain and (_FREE.fullmatch(key) or _HIDDEN_WHOLE.match(key)):
            notes.sources[key, str(value)] = source
            variables = re.findall(r"oc\.env:\s*(\w+)", source)
            notes.texts.update(os.environ.get(each, "") for each in variables)
        if _shown(key, value) != value:
            for text in _texts_in(value):
                parts = [text[start:end] for start, end, _ in _spans(text, Secrecy.POSSIBLE, key)]
                notes.credentials.update([text] if _secrecy(key, text) else parts)
                if _HIDDEN_WHOLE.match(key) or (key, str(value)) in notes.sources:
                    notes.texts.add(text)


def redact(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config, as others may see it."""
    return _map(values, _shown)


def scrub(text: str) -> str:
    """A message, as others may see it."""
    known = [each for each in notes.texts | notes.credentials if len(each) >= _SHORTEST]
    return mask(text, [*_spans(text, Secrecy.POSSIBLE), *_occurrences(text, dict.fromkeys(known, ""))])


def holds_a_credential(key: str, value: Any) -> bool:
    known = (each for each in notes.credentials if len(each) >= _SHORTEST)
    return _masked(key, value, Secrecy.POSSIBLE) != value or any(each in str(value) for each in known)


def hide_in_override(override: str, for_others: bool = True) -> str:
    """A secret becomes a reference to an environment variable, so the command still runs.

    On the user's own terminal only credentials are hidden.
    """
    left, equals, value = override.partition("=")
    key = left.lstrip("+~")
    is_reference = re.fullmatch(r"""['"]?(\$\{[\w.:]+)+\}+['"]?""", value)
    if (
        not value
        or is_reference
        or value in ("null", "true", "false", "[]", "{}")
        or _NEVER_HIDDEN.fullmatch(key)
    ):
        return override
    is_group = value.startswith("{") and "." not in key
    is_whole = bool(_HIDDEN_WHOLE.match(key)) or (is_group and key == "launch")
    if (for_others and is_whole) or _secrecy(key, int(value) if value.isdecimal() else value):
        is_text = not value.startswith(("[", "{")) and (is_whole or not value.isdecimal())
        return f"{left}={_reference(variable_for(key), is_text)}"
    return left + equals + mask(value, _spans(value, Secrecy.POSSIBLE, key), _reference)


def variable_for(key: str) -> str:
    """Which gives the key its value, where that is hidden."""
    name = key.rpartition(".")[2]
    if key.startswith("launch.env."):
        return name
    return re.sub(r"\W", "_", name if _OWN_VARIABLE.search(name) else f"HYDRASPEED_{key}").upper()


def comparable(key: str, value: Any) -> Any:
    """Stands for a value in a run's identity: it changes with all but a credential, and gives nothing away."""
    essence = _masked(key, value, Secrecy.CERTAIN)
    variable = re.fullmatch(r"\$\{oc\.env:(\w+)\}", notes.sources.get((key, str(value)), ""))
    if variable and secrecy_of(variable[1], value) == Secrecy.CERTAIN:
        return HIDDEN
    shown = _shown(key, value)
    return essence if essence in (shown, HIDDEN) else _digest(key, json.dumps(essence))


def is_same(key: str, then: Any, now: Any) -> bool:
    """`then` is of a stored identity. The value may have come another way at the time."""
    if then == now or then == comparable(key, now):
        return True
    if then == HIDDEN and _OWN_VARIABLE.search(key):
        return isinstance(now, str)
    essence = _masked(key, now, Secrecy.CERTAIN)
    if isinstance(then, str) and then.startswith(_MARKS[2]):
        return then == _digest(key, json.dumps(essence))
    return bool(_masked(key, then, Secrecy.CERTAIN) == essence)


def keep(values: Mapping[str, Any], run_id: str) -> None:
    """For `restore`. Not in the run's folder, which people copy, open to their team and upload."""
    hidden = {key: value for key, value in flatten(values) if _shown(key, value) != value}
    hidden.pop("launch.setup", None)  # Nothing that restores runs those lines.
    with suppress(OSError):  # Compute nodes often cannot write to the home folder.
        if hidden:
            write_whole(_kept_in(run_id), json.dumps(hidden, default=str), private=True)
        else:
            _kept_in(run_id).unlink(missing_ok=True)


def restore(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A run's stored config, with what it hid. What cannot be found stays hidden, and `require_known` asks."""
    record, kept = read_stored(folder / RECORD), {}
    with suppress(OSError, ConfigError):
        kept = read_json(_kept_in(str(record.get("id"))))

    def restored(key: str, shown: Any) -> Any:
        if not is_hidden(shown):
            return shown
        source = isinstance(shown, str) and _WITH_SOURCE.fullmatch(shown)
        offered = [*_read(_reference(variable_for(key), not isinstance(shown, list)))]
        offered += _read(source[1]) if source else []
        own = [kept[key]] if key in kept else []
        then = record.get("identity", {}).get(key)
        # A credential may have been rotated. Anything else has to be what the run had.
        rotates = then == HIDDEN or (own and _masked(key, own[0], Secrecy.CERTAIN) != own[0])
        for value in [*offered, *own] if rotates else [*own, *offered]:
            for each in (value, int(value)) if isinstance(value, str) and value.isdecimal() else (value,):
                if then in (None, HIDDEN) or is_same(key, then, each):
                    note({key: each}, {key: source[1]} if source else {})
                    return each
        return shown

    return _map(values, restored)


def is_hidden(value: Any) -> bool:
    return any(mark in text for text in _texts_in(value) for mark in _MARKS)


def require_known(values: Mapping[str, Any]) -> None:
    """A class's default, or the mark itself, would pass for the value in silence."""
    for key, value in flatten(values):
        if is_hidden(value):
            raise ConfigError(
                f"{key}: its value is hidden, and was not kept for this user on this machine. Set the environment "
                f"variable {variable_for(key)} to the value that the run was trained with."
            )


def _map(values: Mapping[str, Any], change: Callable[[str, Any], Any], prefix: str = "") -> dict[str, Any]:
    return {
        name: _map(value, change, f"{prefix}{name}.")
        if isinstance(value, Mapping)
        else change(f"{prefix}{name}", value)
        for name, value in values.items()
    }


def _shown(key: str, value: Any) -> Any:
    if _NEVER_HIDDEN.fullmatch(key) or value in (None, "", []):
        return value
    if _HIDDEN_WHOLE.match(key):
        return [HIDDEN] * len(value) if isinstance(value, list) else HIDDEN
    if (source := notes.sources.get((key, str(value)))) is not None:
        # A default may be as secret as the variable.
        source = re.sub(r"(oc\.env:\s*\w+)\s*,[^{}]*", r"\1", source)
        source = mask(source, _spans(source, Secrecy.POSSIBLE))
        if source and HIDDEN not in source:
            return f"<hidden: {source}>"
    masked = HIDDEN if source is not None else _masked(key, value, Secrecy.POSSIBLE)
    if masked == HIDDEN and not isinstance(value, str):
        return f"<hidden: {_reference(variable_for(key), is_text=False)}>"
    return masked


def _masked(key: str, value: Any, least: Secrecy) -> Any:
    """By form alone."""
    if isinstance(value, Mapping):
        return {name: _masked(f"{key}.{name}", item, least) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(key, item, least) for item in value]
    if _secrecy(key, value) >= least:
        return HIDDEN
    return mask(value, _spans(value, least, key)) if isinstance(value, str) else value


def _secrecy(key: str, value: Any) -> Secrecy:
    """By the key's own name, or that of a group around it, such as `credentials` or `headers`."""
    *groups, name = key.split(".")
    if isinstance(value, str) and value and re.search(r"(?i)(^|[._])header(\.|s\.|s$)", key):
        return max(secrecy_of(name, value), Secrecy.POSSIBLE)
    return max(secrecy_of(each, value) for each in (name, *groups))


def _spans(text: str, least: Secrecy, key: str = "") -> list[Span]:
    spans = list(find(text, least, key))
    if least == Secrecy.POSSIBLE and len(text) >= _SHORTEST:
        # The shell may have expanded a variable, and a script may have read one.
        variables = {
            value: name
            for name, value in os.environ.items()
            if len(value) >= 8 and value in text and (secrecy_of(name, value) or _is_opaque(value, text))
        }
        spans += _occurrences(text, variables)
    return spans


def _is_opaque(value: str, text: str) -> bool:
    """Whether a variable with any name may be a key. A path, a host or a job's number is none."""
    return value == text and bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{12,}", value))


def _occurrences(text: str, variables: Mapping[str, str]) -> Iterator[Span]:
    for value, name in variables.items():
        start = text.find(value)
        while start >= 0:
            yield Span(start, start + len(value), name)
            start = text.find(value, start + len(value))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif type(value) in (str, int):
        yield str(value)


def _reference(variable: str, is_text: bool = True) -> str:
    return f"${{oc.env:{variable}}}" if is_text else f"${{oc.decode:${{oc.env:{variable}}}}}"


def _read(interpolation: str) -> list[Any]:
    """Its value, if it has one here."""
    with suppress(OmegaConfBaseException):
        values: Any = OmegaConf.to_container(OmegaConf.create([interpolation]), resolve=True)
        return list(values)
    return []


@cache
def _digest(key: str, text: str) -> str:
    # Slow and short, so that it is of little use for guessing a password.
    return f"<hidden, {hashlib.pbkdf2_hmac('sha256', text.encode(), key.encode(), 50_000, 4).hex()}>"


def _kept_in(run_id: str) -> Path:
    return cache_folder() / "secrets" / f"{Path(run_id).name}.json"
