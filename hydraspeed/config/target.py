"""A config node that names a class in `_target_` and holds its arguments."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from hydraspeed.config.secrets import require_known
from hydraspeed.errors import ConfigError, root_cause, suggest

# YAML takes 0,0002 and (0.9, 0.99) for text.
_MISTYPED_NUMBER = re.compile(r"[\s(\[+.,-]*\d[\d\W_eEx]*(?<!%)")


def locate(key: str, node: dict[str, Any]) -> Callable[..., Any]:
    """The class or function that the node names, once its arguments are known to fit."""
    path = node["_target_"]
    try:
        found: Callable[..., Any] = _partial({"_target_": path}).func
    except InstantiationException as error:
        cause = root_cause(error)
        raise ConfigError(
            f"{key}._target_: cannot load {path}: {type(cause).__name__}: {cause}. "
            "Its module must be installed, or lie in the working directory."
        ) from None
    parameters = inspect.signature(found).parameters
    for name in node:
        if name not in parameters and not name.startswith("_") and not takes(found, name):
            raise ConfigError(f"{key}.{name}: {path} takes no such argument. {suggest(name, parameters)}")
    for name in node.keys() & parameters.keys():
        default, value = parameters[name].default, node[name]
        if (
            isinstance(default, int | float | tuple)
            and isinstance(value, str)
            and _MISTYPED_NUMBER.fullmatch(value)
        ):
            raise ConfigError(
                f"{key}.{name}: {value!r:.80} is text, not a number. Write numbers as 0.0002 or 2e-4, and "
                "lists as [0.9, 0.99], without quotes."
            )
    return found


def takes(maker: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(maker).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def build(key: str, node: dict[str, Any], *args: Any) -> Any:
    """Call what the node names. Arguments that it rejects are a ConfigError; other faults are its own."""
    found = locate(key, node)
    require_known({key: node})
    # The node is resolved, so a ${ in it is text, which Hydra would resolve once more.
    texts = {
        name: value for name, value in node.items() if "${" in str(value) and "_target_" not in str(value)
    }
    rest = {name: value for name, value in node.items() if name not in texts}
    plain = {name: value for name, value in node.items() if name != "_target_"}
    try:
        if not any(name.startswith("_") for name in plain) and "_target_" not in str(plain):
            return found(*args, **copy.deepcopy(plain))  # As Hydra would, in a tenth of the time.
        # Partial, so that `args` reach it as they are: Hydra would turn parameter groups into configs.
        return _partial({"_convert_": "all", **rest})(*args, **texts)
    except ConfigError:
        raise
    except (InstantiationException, OSError, TypeError, ValueError) as error:
        raise ConfigError(f"{key}: {node['_target_']} refused its arguments: {error}") from error


def _partial(node: dict[str, Any]) -> Any:
    # From 1.4 on, Hydra wants a list of what it may call. Here that is whatever the user's own config names.
    allowed = (
        {"_execution_whitelist_": list(_targets(node))} if hasattr(hydra.utils, "execution_whitelist") else {}
    )
    return hydra.utils.instantiate({**node, "_partial_": True}, **allowed)


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "_target_" in node:
        yield node["_target_"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _targets(child)
