"""transformers: the Trainer keeps the script's optimizer, and a new model has the same weights at stage 3."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from hydraspeed.dropin.plug_ins.amending import around
from hydraspeed.errors import ConfigError

Original = Callable[..., Any]
_DEFAULT_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
# The Trainer requires these to equal its own arguments.
_ITS_OWN = {"lr", "betas", "eps", "weight_decay"}
_GIVE_A_CONFIG = 'Give it a DeepSpeed config: TrainingArguments(..., deepspeed="ds_config.json").'
_given: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def amend_integration(integration: Any) -> None:
    @around(integration, "deepspeed_init")
    def init(original: Original, trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        """It would drop an optimizer and a scheduler that the Trainer was given."""
        from accelerate.optimizer import AcceleratedOptimizer

        from hydraspeed.dropin.engine import DeepSpeedEngine

        if inference:
            return original(trainer, num_training_steps, inference)
        if isinstance(trainer.model_wrapped, DeepSpeedEngine):
            raise ConfigError(
                "With DeepSpeed, a Trainer cannot train() after it has evaluated or trained. Use eval_on_start=True, "
                "or a new Trainer with the same model."
            )
        # What is wrapped is left from an attempt with a larger batch.
        if not isinstance(trainer.optimizer, AcceleratedOptimizer):
            _given[trainer] = trainer.optimizer, trainer.lr_scheduler
        optimizer, scheduler = _given.get(trainer, (None, None))
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
        if optimizer is not None or _has_own_optimizer(trainer) or _repeats_the_arguments(config):
            config.pop("optimizer", None)
        if scheduler is not None:
            config.pop("scheduler", None)
        built = original(trainer, num_training_steps, inference)
        return optimizer or built[0], scheduler or built[1]


def _has_own_optimizer(trainer: Any) -> bool:
    is_overridden = type(trainer).create_optimizer.__module__ != "transformers.trainer"
    return (
        is_overridden
        or bool(trainer.optimizer_cls_and_kwargs)
        or trainer.args.optim not in _DEFAULT_OPTIMIZERS
    )


def _repeats_the_arguments(config: dict[str, Any]) -> bool:
    """Built from the config, the same AdamW would also decay the biases and norms."""
    block = config.get("optimizer", {})
    keys = set(block.get("params", {})) - {"torch_adam"}
    return str(block.get("type")).lower() in ("adam", "adamw") and keys == _ITS_OWN


def amend_models(models: Any) -> None:
    @around(models.PreTrainedModel, "_from_config")
    def from_config(original: Original, *args: Any, **kwargs: Any) -> Any:
        """Its way for stage 3 draws other weights, and on rank 0 alone. Our `zero.Init` needs no special way."""
        from hydraspeed.dropin.zero.construction import Init

        integration = sys.modules["transformers.integrations.deepspeed"]
        if not integration.is_deepspeed_zero3_enabled() or models._is_quantized or models._is_ds_init_called:
            return original(*args, **kwargs)
        switch = integration._hf_deepspeed_config_weak_ref()
        integration.unset_hf_deepspeed_config()
        try:
            with Init(config_dict_or_path=switch.config):
                return original(*args, **kwargs)
        finally:
            integration.set_hf_deepspeed_config(switch)

    @around(models.PreTrainedModel, "save_pretrained")
    def save(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        """At stage 3 all ranks have to gather the weights, or none, and only rank 0 has anything to write."""
        from hydraspeed.engine.implicit.sharded_weights import GuardedShard

        if len(args) > 2 or not any(isinstance(each, GuardedShard) for each in model.state_dict().values()):
            return original(model, *args, **kwargs)
        if "state_dict" not in kwargs:
            own, wholes = model.state_dict(keep_vars=True), dict[int, Any]()
            for each in (
                each for each in own.values() if isinstance(each, torch.Tensor) and id(each) not in wholes
            ):
                whole = each.detach().to("cpu", copy=True)
                wholes[id(each)] = None if dist.get_rank() else whole
            kwargs["state_dict"] = (
                None if dist.get_rank() else {k: wholes.get(id(v), v) for k, v in own.items()}
            )
        return None if kwargs["state_dict"] is None and dist.get_rank() else original(model, *args, **kwargs)


def amend_trainer(trainer: Any) -> None:
    trained_on_the_engine = []

    @around(trainer.Trainer, "train")
    def train(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a config it would train under DistributedDataParallel, and nothing would say so."""
        if self.is_deepspeed_enabled:
            trained_on_the_engine.append(True)
        elif not trained_on_the_engine and any(each.partition("=")[0] == "--deepspeed" for each in sys.argv):
            raise ConfigError(f"The script has not passed --deepspeed on to its Trainer. {_GIVE_A_CONFIG}")
        elif self.args.process_index == 0:
            print(
                f"hydraspeed: warning: this Trainer runs without ZeRO or hydraspeed. {_GIVE_A_CONFIG}",
                file=sys.stderr,
            )
        return original(self, *args, **kwargs)

    @around(trainer.Trainer, "_prepare_input")
    def prepare(original: Original, self: Any, data: Any) -> Any:
        """It would round a target, or DPO's reference score, to the weights' type: -300.9 to -300, in bf16."""
        if isinstance(data, torch.Tensor) and data.dtype == torch.float32 and data.dim() <= 1:
            return data.to(self.args.device)
        return original(self, data)


def amend_arguments(arguments: Any) -> None:
    @around(arguments, "is_torch_bf16_gpu_available")
    def has_bf16(original: Original) -> bool:
        """A script for GPUs asks for bf16 without `use_cpu`, and every CPU can compute in it."""
        return bool(original()) or not torch.accelerator.is_available()
