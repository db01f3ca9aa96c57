"""The one table of DeepSpeed's names: where each is answered, and what to do about those that are not."""

import re
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from hydraspeed.errors import nearest

# The release whose behaviour the drop-in follows.
VERSION = "0.20.3"


class Target(NamedTuple):
    module: str
    name: str


_COMM = "comm comm.comm dist"
_ZERO = "zero runtime.zero runtime.zero.partition_parameters"
# Our module in dropin/, its names, and the modules below `deepspeed` that have them. "." is the package itself.
_OFFERS = [
    ("initialize", "initialize add_config_arguments", "."),
    ("distributed", "init_distributed", f". {_COMM}"),
    ("engine", "DeepSpeedEngine", ". runtime.engine"),
    ("loader", "DeepSpeedDataLoader=Loader", ". runtime.dataloader"),
    (
        "scheduler_classes",
        "WarmupLR WarmupDecayLR WarmupCosineLR LRRangeTest OneCycle VALID_LR_SCHEDULES",
        "runtime.lr_schedules",
    ),
    (
        "collectives",
        """ReduceOp ProcessGroup is_available is_initialized new_group destroy_process_group get_backend get_rank
        get_local_rank get_global_rank get_world_size get_world_group get_all_ranks_from_group barrier
        monitored_barrier all_reduce reduce broadcast broadcast_object_list all_gather all_gather_object
        all_gather_into_tensor gather scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single
        send recv isend irecv""",
        _COMM,
    ),
    ("accelerator", "get_accelerator", ". accelerator accelerator.real_accelerator"),
    ("adam", "FusedAdam", "ops.adam ops.adam.fused_adam"),
    ("adam", "DeepSpeedCPUAdam", "ops.adam ops.adam.cpu_adam"),
    ("adam", "CPUAdamBuilder=AdamBuilder FusedAdamBuilder=AdamBuilder", "ops.op_builder"),
    (
        "activations",
        "checkpoint non_reentrant_checkpoint=checkpoint configure is_configured reset",
        "checkpointing runtime.activation_checkpointing.checkpointing",
    ),
    ("utilities", "logger log_dist", ". utils utils.logging"),
    ("utilities", "see_memory_usage set_random_seed", "runtime.utils"),
    ("utilities", "RepeatingLoader", "utils runtime.dataloader"),
    ("weights", "clone_tensors_for_torch_save", "checkpoint.utils"),
    ("utilities", "is_moe_param", "moe.utils"),
    (
        "flops",
        "FlopsProfiler get_model_profile",
        "profiling.flops_profiler profiling.flops_profiler.profiler",
    ),
    ("zero.construction", "Init", _ZERO),
    ("zero.gathered", "GatheredParameters register_external_parameter", _ZERO),
    ("zero.marks", "ZeroParamStatus", _ZERO),
    ("zero.marks", "is_zero_param", "runtime.zero.utils runtime.zero.partition_parameters"),
    ("zero.leaves", "set_z3_leaf_modules get_z3_leaf_modules", "utils utils.z3_leaf_module"),
    ("zero.estimates", "estimate_zero2_model_states_mem_needs_all_live", "runtime.zero.stage_1_and_2"),
    ("zero.estimates", "estimate_zero3_model_states_mem_needs_all_live", "runtime.zero.stage3"),
    (
        "zero.full_tensors",
        """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
        safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state
        safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state""",
        "utils utils.tensor_fragment",
    ),
    (
        "weight_files",
        """get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint
        convert_zero_checkpoint_to_fp32_state_dict""",
        "utils.zero_to_fp32",
    ),
]

_DATA_PARALLEL = "Only data parallelism is supported. For a model that is too large, use ZeRO stage 3."
# The first pattern that is found in a full name counts.
_ADVICE = {
    r"onebit|zero_?one": "1-bit optimizers are not supported. Use Adam, and communication_data_type for less traffic.",
    r"pipe|LayerSpec": f"It belongs to pipeline parallelism. {_DATA_PARALLEL}",
    r"moe|expert": f"It belongs to expert parallelism (MoE). {_DATA_PARALLEL}",
    r"tp_model|tensor_parallel|model_parallel|auto_?tp|rng_tracker|\.sequence|domino": (
        f"It belongs to tensor or sequence parallelism. {_DATA_PARALLEL}"
    ),
    r"inference|module_inject|replace_transformer|hybrid_?engine": (
        "DeepSpeed's inference is not supported. Call the model itself, under torch.no_grad()."
    ),
    r"nvme|aio|async_?io|swap_tensor|\.io\b": "NVMe offload is not supported. Offload to the device cpu.",
    r"\.ops\..*(adam|lamb|lion|adagrad)": "Build the optimizer from torch.optim or another library, and pass that.",
    r"safe_set_local": "Shards are laid out otherwise here. Use the function with `full` in its name.",
    r"\.OnDevice": 'Use `with torch.device("meta")`.',
    r"\.DeepSpeedConfig$": "Pass the dict or the path to initialize().",
}
_GENERAL = (
    "docs/reference/deepspeed.md lists its names. Take this use out, or run the script under DeepSpeed."
)


def _tabulate() -> dict[str, dict[str, Target]]:
    names: dict[str, dict[str, Target]] = defaultdict(dict)
    for ours, offered, places in _OFFERS:
        for place in places.split():
            for word in offered.split():
                # As in `theirs=ours`.
                name, _, own_name = word.partition("=")
                names[f"deepspeed.{place}".rstrip(".")][name] = Target(
                    f"hydraspeed.dropin.{ours}", own_name or name
                )
    return dict(names)


NAMES = _tabulate()
MODULES = {parent for module in NAMES for parent in accumulate(module.split("."), "{}.{}".format)}


def advice_for(full_name: str) -> str:
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, full_name, re.IGNORECASE):
            return advice
    module, _, name = full_name.rpartition(".")
    match = nearest(name, NAMES.get(module, ()), cutoff=0.85)
    return f"Did you mean {match}? {_GENERAL}" if match else _GENERAL
