"""The releases whose plug-ins are tested, and who is calling."""

import sys
import traceback

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from hydraspeed.errors import ConfigError

TESTED = {"accelerate": ">=1.14,<1.17", "transformers": ">=5.12,<5.28", "trl": ">=1.10,<1.22"}
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def is_tested(library: str) -> bool:
    """It has been imported."""
    return Version(sys.modules[library].__version__).base_version in SpecifierSet(TESTED[library])


def calling_library() -> str:
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((each for each in packages if each != "hydraspeed"), "")


def require_supported_caller() -> None:
    """A plug-in that has not been amended may run, and yet train another model."""
    caller = calling_library()
    if caller in _LIGHTNING:
        raise ConfigError(
            "The DeepSpeed plug-in of Lightning is not supported. Call deepspeed.initialize() in a loop of your own, "
            "use the Hugging Face Trainer or Accelerate, or run this script under DeepSpeed."
        )
    if caller in TESTED and (
        others := [each for each in TESTED if each in sys.modules and not is_tested(each)]
    ):
        found = " and ".join(f"{each} {sys.modules[each].__version__}" for each in others)
        wanted = " ".join(f"'{each}{TESTED[each]}'" for each in others)
        raise ConfigError(
            f"hydraspeed has not been tested under the DeepSpeed plug-in of {found}. Run: pip install {wanted}"
        )
