"""Distributed PyTorch training in which how a step is executed never changes what it computes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydraspeed.cli.fit import fit
    from hydraspeed.dropin.initialize import add_config_arguments, init_distributed, initialize

__version__ = "0.1.0"
__all__ = ["add_config_arguments", "fit", "init_distributed", "initialize"]
_DROP_IN = ("add_config_arguments", "init_distributed", "initialize")
# The parts of DeepSpeed that `import hydraspeed as deepspeed` reaches as attributes. `exec` answers all.
_PARTS = (
    *("DeepSpeedEngine", "accelerator", "checkpointing", "get_accelerator", "ops", "profiling", "runtime"),
    *("utils", "zero"),
)
_OUTSIDE = ("PipelineModule", "add_tuning_arguments", "init_inference", "moe", "pipe", "tp_model_init")


def __getattr__(name: str) -> Any:
    # Deferred, so that `--help` and the config check do not wait for torch.
    if name == "fit":
        return import_module("hydraspeed.cli.fit").fit
    if name in _DROP_IN:
        return getattr(import_module("hydraspeed.dropin.initialize"), name)
    if name in ("autotune", "errors", "hf"):
        return import_module(f"hydraspeed.{name}")
    if name in _PARTS:
        return getattr(import_module("hydraspeed.dropin.imports.finder").Module("deepspeed"), name)
    if name in _OUTSIDE:
        advice = import_module("hydraspeed.dropin.imports.names").advice_for(f"deepspeed.{name}")
        raise AttributeError(f"DeepSpeed's {name!r} is outside hydraspeed's drop-in. {advice}")
    raise AttributeError(f"module 'hydraspeed' has no attribute {name!r}")
