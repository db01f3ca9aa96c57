"""The one table of the engine's getters that only read a setting: where each looks, and DeepSpeed's default."""

import sys
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydraspeed.config.base import type_name

Values = dict[str, Any]
# A key and its default, or a function of the config.
Setting = tuple[str, Any] | Callable[[Values], Any]


def written(values: Any, path: str, default: Any = None) -> Any:
    for key in path.split("."):
        found = values if isinstance(values, dict) else {}
        values = found.get(key, found.get(f"stage3_{key}"))
    if values is None or values == "auto":
        return deepcopy(default)
    # Sizes are often written as 5e8.
    return (
        int(values) if type(default) is int and isinstance(values, float) and values.is_integer() else values
    )


def answer(name: str, values: Values) -> Any:
    setting = SETTINGS[name]
    return setting(values) if callable(setting) else written(values, *setting)


def _block(key: str, prefix: str, **defaults: Any) -> dict[str, Setting]:
    return {prefix + name: (f"{key}.{name}".lstrip("."), default) for name, default in defaults.items()}


def _always(value: Any, names: str) -> dict[str, Setting]:
    return dict.fromkeys(names.split(), lambda _: deepcopy(value))


def _offload(key: str, old_key: str, **defaults: Any) -> Callable[[Values], Any]:
    def read(values: Values) -> Any:
        block = (
            {"device": "cpu"} if written(values, f"{_ZERO}.{old_key}") else written(values, f"{_ZERO}.{key}")
        )
        every = {"device": "none", "nvme_path": None, "pin_memory": True, **defaults}
        return (
            None if block is None else SimpleNamespace(**{k: written(block, k, v) for k, v in every.items()})
        )

    return read


def _dynamic_scale(values: Values) -> dict[str, Any]:
    keys = {
        "scale_window": ("loss_scale_window", 1000),
        "delayed_shift": ("hysteresis", 2),
        "consecutive_hysteresis": ("consecutive_hysteresis", False),
        "min_scale": ("min_loss_scale", 1),
    }
    scale = {"init_scale": 2 ** written(values, "fp16.initial_scale_power", 16)}
    return scale | {name: written(values, f"fp16.{key}", default) for name, (key, default) in keys.items()}


def _autocast_type(values: Values) -> Any:
    import torch

    name = written(values, "torch_autocast.dtype")
    return name and {"bf16": torch.bfloat16, "fp16": torch.float16}.get(type_name(str(name)))


def _tag_validation(values: Values) -> str:
    return str(written(values, "checkpoint.tag_validation", "warn")).lower()


_ZERO = "zero_optimization"
_SAFE_MODULES = [
    f"torch.nn.modules.{each}" for each in ("linear.Linear", "conv.Conv1d", "conv.Conv2d", "conv.Conv3d")
]
_AIO = {"block_size": 1 << 20, "queue_depth": 8, "intra_op_parallelism": 1}
_AIO |= {"single_submit": False, "overlap_events": True, "use_gds": False}

SETTINGS: dict[str, Setting] = {
    **_block(
        "",
        "",
        steps_per_print=None,
        wall_clock_breakdown=False,
        memory_breakdown=False,
        dump_state=False,
        log_level=None,
        dataloader_drop_last=False,
        gradient_predivide_factor=1.0,
        zero_allow_untested_optimizer=False,
        zero_force_ds_cpu_optimizer=True,
    ),
    "postscale_gradients": lambda values: not written(values, "prescale_gradients"),
    **_block("optimizer", "optimizer_", params=None, legacy_fusion=False),
    "scheduler_name": ("scheduler.type", None),
    "scheduler_params": ("scheduler.params", None),
    **_block(
        _ZERO,
        "zero_",
        reduce_scatter=True,
        reduce_bucket_size=500_000_000,
        allgather_partitions=True,
        allgather_bucket_size=500_000_000,
        allgather_sequential=False,
        contiguous_gradients=True,
        round_robin_gradients=False,
        parameter_alignment=False,
        compute_grad_norm=True,
        retain_gpu_grad_partition_until_step=False,
        load_from_fp32_weights=True,
        elastic_checkpoint=False,
        legacy_stage1=False,
        ignore_unused_parameters=True,
        save_muon_momentum_buffer_in_memory=False,
        log_trace_cache_warnings=False,
        sub_group_size=1_000_000_000,
        max_live_parameters=1_000_000_000,
        max_reuse_distance=1_000_000_000,
        prefetch_bucket_size=50_000_000,
        module_granularity_threshold=0,
        param_persistence_threshold=100_000,
        model_persistence_threshold=sys.maxsize,
    ),
    "zero_overlap_comm": lambda values: written(
        values, f"{_ZERO}.overlap_comm", written(values, f"{_ZERO}.stage") == 3
    ),
    "zero_multi_rank_bucket_allreduce": (f"{_ZERO}.use_multi_rank_bucket_allreduce", True),
    "zero_hpz_partition_size": (f"{_ZERO}.zero_hpz_partition_size", 1),
    "is_sanity_checks_enabled": (f"{_ZERO}.enable_sanity_checks", False),
    "zero_offload_param": _offload(
        "offload_param",
        "cpu_offload_param",
        buffer_count=5,
        buffer_size=100_000_000,
        max_in_cpu=1_000_000_000,
    ),
    "zero_offload_optimizer": _offload(
        "offload_optimizer",
        "cpu_offload",
        buffer_count=4,
        ratio=1.0,
        cpuadam_cores_perc=0.8,
        **dict.fromkeys(("pipeline", "pipeline_read", "pipeline_write", "fast_init", "super_offload"), False),
    ),
    "zero_use_cpu_optimizer": lambda values: (
        getattr(answer("zero_offload_optimizer", values), "device", "") == "cpu"
    ),
    "zero_partial_offload": (f"{_ZERO}.offload_optimizer.ratio", 1.0),
    "super_offload": (f"{_ZERO}.offload_optimizer.super_offload", False),
    "cpuadam_cores_perc": lambda values: getattr(
        answer("zero_offload_optimizer", values), "cpuadam_cores_perc", 0.9
    ),
    "fp16_auto_cast": ("fp16.auto_cast", False),
    "initial_dynamic_scale": lambda values: _dynamic_scale(values)["init_scale"],
    "dynamic_loss_scale_args": _dynamic_scale,
    **_block("torch_autocast", "torch_autocast_", enabled=False, lower_precision_safe_modules=_SAFE_MODULES),
    "torch_autocast_dtype": _autocast_type,
    **_block(
        "flops_profiler",
        "flops_profiler_",
        enabled=False,
        recompute_fwd_factor=0.0,
        profile_step=1,
        module_depth=-1,
        top_modules=1,
        detailed=True,
        output_file=None,
    ),
    **_block(
        "autotuning",
        "autotuning_",
        enabled=False,
        start_profile_step=3,
        end_profile_step=5,
        metric="throughput",
    ),
    "autotuning_metric_path": lambda values: written(
        values, "autotuning.metric_path", str(Path.cwd() / "autotuning_metric.json")
    ),
    "autotuning_model_info_path": lambda values: written(
        values, "autotuning.model_info_path", str(Path.cwd() / "autotuning_model_info.json")
    ),
    "autotuning_profile_model_info": ("autotuning.model_info.profile", False),
    "checkpoint_serialization_enabled": ("checkpoint.checkpoint_serialization", True),
    "checkpoint_writer_enabled": lambda values: written(values, "checkpoint.writer") is not None,
    "checkpoint_tag_validation_enabled": lambda values: _tag_validation(values) != "ignore",
    "checkpoint_tag_validation_fail": lambda values: _tag_validation(values) == "fail",
    "use_node_local_storage": ("checkpoint.use_node_local_storage", False),
    "load_universal_checkpoint": ("checkpoint.load_universal", False),
    "aio_config": lambda values: _AIO | written(values, "aio", {}),
    # `save_16bit_model` always gathers them.
    **_always(True, "zero_gather_16bit_weights_on_model_save managed_gradient_accumulation"),
    # A config that asks for these is refused.
    **_always(
        False,
        """data_efficiency_enabled data_sampling_enabled curriculum_learning_enabled random_ltd_enabled
        zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zero_nvme_offload_optimizer
        fp16_master_weights_and_gradients bf16_master_weights_and_gradients bf16_optimizer_states
        is_deepcompile_enabled is_deepcompile_active compile_zero_optimization_stage compile_autosp compile_autotp
        uses_parallelization_pass_only""",
    ),
    **_always(
        {"enabled": False},
        "data_efficiency_config data_sampling_config curriculum_learning_config random_ltd_config",
    ),
    **_always(0, "autotp_size get_tensor_parallel_rank get_model_parallel_rank"),
    **_always(None, "zenflow_config swap_tensor_config get_sequence_parallel_group"),
    **_always(SimpleNamespace(autotp_size=0), "tensor_parallel_config"),
}
