"""Changes a library's function as soon as its module has been imported."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from wrapt import register_post_import_hook

from hydraspeed.dropin.plug_ins.versions import is_tested

F = TypeVar("F", bound=Callable[..., Any])
# Each with its function in our module of the library's name. Other modules copy their names only afterwards.
_AMENDED = {
    "accelerate": "amend",
    "transformers.integrations.deepspeed": "amend_integration",
    "transformers.modeling_utils": "amend_models",
    "transformers.trainer": "amend_trainer",
    "transformers.training_args": "amend_arguments",
    "trl.models.utils": "amend_generation",
    "trl.trainer.utils": "amend_head",
}


def amend_on_import() -> None:
    for module, function in _AMENDED.items():
        register_post_import_hook(partial(_amend, function), module)


def _amend(function: str, module: ModuleType) -> None:
    if is_tested(library := module.__name__.partition(".")[0]):
        getattr(import_module(f"{__package__}.{library}"), function)(module)


def around(owner: Any, name: str) -> Callable[[F], F]:
    """The decorated function takes the place of the owner's, which it gets before that one's arguments."""

    def replace(wrapper: F) -> F:
        original = vars(owner)[name]
        function = getattr(original, "__func__", original)

        @wraps(function)
        def amended(*args: Any, **kwargs: Any) -> Any:
            return wrapper(function, *args, **kwargs)

        setattr(owner, name, classmethod(amended) if isinstance(original, classmethod) else amended)
        return wrapper

    return replace
