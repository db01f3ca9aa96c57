"""Accelerate: a way from CPU ranks to the engine, and steps that end where the script ends them."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch

from hydraspeed.dropin.plug_ins.amending import around
from hydraspeed.dropin.plug_ins.steps import Steps
from hydraspeed.errors import ConfigError

Original = Callable[..., Any]
_steps_of: WeakKeyDictionary[Any, Steps] = WeakKeyDictionary()


def amend(accelerate: Any) -> None:
    amend_states(accelerate)
    _amend_steps(accelerate)
    # With offloading, it would put Adam in the place of any optimizer. Here every optimizer can run on the host.
    accelerate.accelerator.map_pytorch_optim_to_deepspeed = lambda optimizer: optimizer


def amend_states(accelerate: Any) -> None:
    kinds = accelerate.DistributedType

    @around(accelerate.PartialState, "_prepare_backend")
    def on_cpus_too(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a GPU, each rank would believe that it is alone."""
        backend, kind = original(state, *args, **kwargs)
        if kind == kinds.NO and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            backend, kind = "gloo", kinds.MULTI_CPU
        if kind == kinds.MULTI_CPU:
            state.device = torch.device("cpu")  # To cpu:0, every `to` would copy.
        return backend, kind

    @around(accelerate.state.AcceleratorState, "__init__")
    def with_use_cpu_too(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
        """Asked for the CPU, it would drop the plug-in without a word."""
        if kwargs.get("deepspeed_plugin") is None:
            return original(state, *args, **kwargs)
        if kwargs.pop("cpu", False) or accelerate.utils.parse_flag_from_env("ACCELERATE_USE_CPU"):
            accelerate.PartialState(cpu=True)
        with accelerate.utils.patch_environment(ACCELERATE_USE_CPU="false"):
            return original(state, *args, **kwargs)


def _amend_steps(accelerate: Any) -> None:
    wrapper = import_module("accelerate.utils.deepspeed").DeepSpeedOptimizerWrapper

    @around(accelerate.Accelerator, "_prepare_deepspeed")
    def prepare(original: Original, accelerator: Any, *given: Any) -> Any:
        config = accelerator.deepspeed_plugin.deepspeed_config
        # Accelerate would fill in 1.0, whatever limit the script has, or none.
        if config.get("gradient_clipping", "auto") == "auto":
            config["gradient_clipping"] = 0.0
            accelerator.deepspeed_plugin.leaves_clipping_open = True
        is_first = accelerator.deepspeed_engine_wrapped is None
        _require_one_optimizer([each for each in given if not isinstance(each, wrapper)], is_first)
        prepared = original(accelerator, *given)
        if (theirs := accelerator.deepspeed_engine_wrapped) is None or not is_first:
            return prepared
        if accelerator.num_processes != theirs.engine.world_size:
            raise ConfigError(
                f"Accelerate counts {accelerator.num_processes} processes, but there are "
                f"{theirs.engine.world_size} ranks. Start the script with `hydraspeed exec`."
            )
        is_open = getattr(accelerator.deepspeed_plugin, "leaves_clipping_open", False)
        accelerator.deepspeed_engine_wrapped = steps = Steps(
            theirs.engine, accelerator.gradient_state, is_open
        )
        _steps_of.update({each: proxy(steps) for each in prepared if isinstance(each, wrapper)})
        return prepared

    @around(accelerate.Accelerator, "clip_grad_norm_")
    def clip(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        steps = getattr(accelerator, "deepspeed_engine_wrapped", None)
        return steps.clip(*args, **kwargs) if steps else original(accelerator, *args, **kwargs)

    @around(wrapper, "step")
    def step(original: Original, optimizer: Any) -> None:
        _steps_of[optimizer].step()

    @around(wrapper, "zero_grad")
    def zero_grad(original: Original, optimizer: Any, set_to_none: bool | None = None) -> None:
        _steps_of[optimizer].zero_grad()


def _require_one_optimizer(given: list[Any], is_first: bool) -> None:
    """Accelerate would hand back any other as if it were prepared, and its weights would never be trained."""
    count = sum(
        isinstance(each, torch.optim.Optimizer) or type(each).__name__ == "DummyOptim" for each in given
    )
    if count > 1:
        raise ConfigError(
            f"prepare() was given {count} optimizers, and with DeepSpeed it keeps one. Use one optimizer with several "
            "parameter groups, or an Accelerator for each model and its optimizer."
        )
    if count and not (is_first and any(isinstance(each, torch.nn.Module) for each in given)):
        raise ConfigError(
            "With DeepSpeed, an Accelerator trains the model of its first prepare(), with the optimizer that is given "
            "in that call. Prepare the two together, and use another Accelerator for another pair."
        )
