"""The one table of DeepSpeed's keys: each is honoured, has no effect on results, or is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from hydraspeed.errors import ConfigError, nearest, suggest


@dataclass(frozen=True)
class Refused:
    reason: str
    # Values that ask for nothing. So do false, an empty block, and a block that is not enabled.
    harmless: tuple[Any, ...] = ()


HONOURED, NO_EFFECT = "honoured", "no effect"
# A block whose keys depend on a `type` beside it.
ARGUMENTS = "arguments"


def _all(verdict: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), verdict)


_NVME = "NVMe offload is not supported. Use the device cpu."
_QUANTISED = Refused("quantisation and compression of the model are not supported.")
_SPLIT = "only data parallelism is supported, not {} parallelism."
_MOE = Refused("mixtures of experts (MoE) with expert parallelism are not supported.")
_MASTER = Refused("master weights, gradients and optimizer state are always fp32.", ("fp32", "float32"))

_OFFLOAD = {
    "device": HONOURED,
    **_all(NO_EFFECT, "nvme_path buffer_count buffer_size max_in_cpu pin_memory ratio fast_init"),
    **_all(NO_EFFECT, "pipeline pipeline_read pipeline_write super_offload cpuadam_cores_perc"),
}
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
_ZERO = {
    **_all(HONOURED, "stage cpu_offload cpu_offload_param zero_hpz_partition_size mics_shard_size"),
    **_all(HONOURED, "overlap_gather delta_gather"),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **{prefix + name: NO_EFFECT for name in _STAGE_3.split() for prefix in ("", "stage3_")},
    **_all(
        NO_EFFECT,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size allgather_size overlap_comm compute_grad_norm
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint sub_group_size
        cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 round_robin_gradients grad_hooks
        parameter_alignment mics_hierarchical_params_gather
        memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
        enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module max_elements_per_comm
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    ),
    **_all(_QUANTISED, "zero_quantized_weights zero_quantized_nontrainable_weights"),
    **_all(
        Refused('ZeRO++ is not supported. For 8-bit gradients, use "communication_data_type": "int8".'),
        "zero_quantized_gradients zeropp_loco_param",
    ),
    **_all(Refused("updates that lag behind their gradients are not supported."), "zenflow reflow"),
}

KEYS: dict[str, Any] = {
    **_all(
        HONOURED,
        """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping
        communication_data_type prescale_gradients gradient_predivide_factor dataloader_drop_last
        fp32_allreduce allreduce_always_fp32 allreduce_always_fp16
        deterministic_mode communication_algorithm reduce_bucket_mb half_weights""",
    ),
    "optimizer": {"type": HONOURED, "params": ARGUMENTS, "legacy_fusion": NO_EFFECT},
    "scheduler": {"type": HONOURED, "params": ARGUMENTS},
    "zero_optimization": _ZERO,
    "fp16": {
        **_all(HONOURED, "enabled loss_scale initial_scale_power loss_scale_window min_loss_scale"),
        **_all(HONOURED, "hysteresis consecutive_hysteresis"),
        # The last four are not DeepSpeed's, which ignores them, but many public configs carry them.
        **_all(NO_EFFECT, "auto_cast opt_level fp16_opt_level type fp16"),
        "fp16_master_weights_and_grads": _MASTER,
    },
    "bf16": {
        "enabled": HONOURED,
        **_all(NO_EFFECT, "immediate_grad_update check_grad_overflow check_overflow auto_cast"),
        # Often copied from the fp16 block. bf16 needs no loss scale.
        **_all(NO_EFFECT, "loss_scale initial_scale_power loss_scale_window min_loss_scale"),
        **_all(NO_EFFECT, "hysteresis consecutive_hysteresis"),
        **_all(_MASTER, "bf16_master_weights_and_grads bf16_optimizer_states"),
    },
    "torch_autocast": {"enabled": HONOURED, "dtype": HONOURED, "lower_precision_safe_modules": NO_EFFECT},
    "data_types": {
        **_all(NO_EFFECT, "grad_accum_dtype keep_in_fp32_modules"),
        **_all(_MASTER, "param_dtype buffer_dtype"),
    },
    **_all(
        NO_EFFECT,
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler
        comms_logger tensorboard wandb comet csv_monitor monitor_config autotuning activation_checkpointing
        checkpoint nebula datastates datastates_ckpt aio compile graph_harvesting disable_python_gc disable_allgather
        allgather_size sparse_gradients vocabulary_size zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer seq_parallel_communication_data_type use_node_local_storage
        use_data_before_expert_parallelism""",
    ),
    "amp": Refused("Apex AMP is not supported. Enable fp16 or bf16."),
    "pipeline": Refused(_SPLIT.format("pipeline")),
    "tensor_parallel": Refused(_SPLIT.format("tensor"), ({"autotp_size": 0}, {"autotp_size": 1})),
    "sequence_parallel_size": Refused(_SPLIT.format("sequence"), (1,)),
    "data_parallel_size": Refused("every rank is data-parallel, so the launcher decides this."),
    **_all(_MOE, "moe expert_parallel"),
    **_all(_QUANTISED, "compression_training quantize_training weight_quantization quantization eigenvalue"),
    **_all(Refused("curricula and data routing are not supported."), "curriculum_learning data_efficiency"),
    **_all(
        Refused("DeepSpeed's changes to the model's layers are not supported."),
        "progressive_layer_drop sparse_attention hybrid_engine",
    ),
    "elasticity": Refused("the batch size never follows the rank count. Set train_batch_size."),
    "gradient_allreduce_op": Refused("gradients are always averaged over the ranks.", ("mean",)),
}
_MANAGED = "managed_gradient_accumulation"
KEYS[_MANAGED] = Refused("false is not supported. Call set_gradient_accumulation_boundary().", (True,))
_OLD_NAMES = {"bfloat16": "bf16", "bfp16": "bf16", "cpu_offload_params": "cpu_offload_param"}


@dataclass
class ClassifiedKeys:
    honoured: dict[str, Any] = field(default_factory=dict)
    # Full names, such as zero_optimization.overlap_comm.
    without_effect: list[str] = field(default_factory=list)
    auto: list[str] = field(default_factory=list)
    # Top-level keys that are not DeepSpeed's, and so the script's own.
    foreign: list[str] = field(default_factory=list)


def classify_keys(values: Mapping[str, Any]) -> ClassifiedKeys:
    """Sort the keys by the table, and raise for all that are refused, misspelt or misplaced."""
    values, sifted, faults = dict(values), ClassifiedKeys(), list[str]()
    if isinstance(values.get("zero_optimization"), bool):
        values["zero_optimization"] = {"stage": int(values["zero_optimization"])}
    # The one key for which false asks for something.
    if values.get(_MANAGED) is False:
        faults.append(f"{_MANAGED}: {KEYS[_MANAGED].reason}")
    sifted.honoured = _classify_keys(values, KEYS, "", sifted, faults)
    if faults:
        raise ConfigError("\n".join(faults[:8]))
    return sifted


def _classify_keys(
    values: Mapping[str, Any],
    table: Mapping[str, Any],
    prefix: str,
    sifted: ClassifiedKeys,
    faults: list[str],
) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for spelling, value in values.items():
        if len(faults) >= 8:
            break
        key = _OLD_NAMES.get(spelling, spelling)
        name, verdict = prefix + spelling, table.get(key)
        if verdict is None:
            # JSON has no comments, so people write keys such as "_comment".
            if spelling.startswith(("_", "//", "#", "$", "comment")):
                continue
            if (
                hint := _top_level_hint(spelling, values) if table is KEYS else _hint(spelling, table)
            ) is None:
                sifted.foreign.append(f"{name:.120}")
            else:
                faults.append(f"{name:.120}: no such key. {hint}".rstrip())
        elif _is_auto(value):
            sifted.auto.append(name)
        elif value is None and name != "gradient_clipping":
            continue
        elif isinstance(verdict, Refused):
            if not _is_off(value) and value not in verdict.harmless:
                faults.append(f"{name}: {verdict.reason}")
        elif verdict == NO_EFFECT:
            if not _is_off(value):
                sifted.without_effect.append(name)
        elif table is _OFFLOAD and value == "nvme":
            faults.append(f"{name}: {_NVME}")
        elif verdict != HONOURED and not isinstance(value, dict):
            example = f' Write "{spelling}": {{"enabled": true}}.' if value is True and "16" in key else ""
            faults.append(f"{name}: must be a group of keys, not {value!r:.80}.{example}")
        else:
            if verdict == ARGUMENTS:
                sifted.auto += [f"{name}.{each}" for each in value if _is_auto(value[each])]
                value = {
                    each: item for each, item in value.items() if not _is_auto(item) and item is not None
                }
            elif verdict != HONOURED:
                value = _classify_keys(value, verdict, f"{name}.", sifted, faults)
            if kept.get(key) and value != {} and value != kept[key]:
                faults.append(f"{name}: contradicts another spelling of {prefix}{key}. Keep one.")
            kept[key] = kept.get(key) or value
    return kept


def _hint(key: str, table: Mapping[str, Any]) -> str:
    return "It belongs at the top level." if key in KEYS else suggest(key, table)


def _top_level_hint(key: str, values: Mapping[str, Any]) -> str | None:
    """None if nothing suggests that it was meant for DeepSpeed."""
    if key == "stage":
        return "It belongs in zero_optimization."
    # A slip matters only for a key that has an effect, and that the config lacks.
    lacking = [name for name, verdict in KEYS.items() if verdict != NO_EFFECT and name not in values]
    word = key.lower().replace("-", "_")
    # Any short word is near another, as `mode` is to `moe`.
    known = [name for name in (*lacking, "bfloat16") if len(name) > 3 or name == word]
    match = next((name for name in known if sorted(name) == sorted(word)), None) or nearest(word, known, 0.8)
    # A name where DeepSpeed has a block, as in "schedule": "cosine", is a script's.
    if match is None or (isinstance(values[key], str) and isinstance(KEYS.get(match), dict)):
        return None
    return f"Did you mean '{match}'?" if _is_typo(word, match) else None


def _is_typo(word: str, name: str) -> bool:
    """Wrong letters, or a word left out. Another word, as in `gradient_accumulation_fusion`, makes another key."""
    given, meant = word.split("_"), name.split("_")
    if sorted("".join(given)) == sorted("".join(meant)):
        return True
    is_honoured = not isinstance(KEYS.get(name), Refused)
    return (len(given) == len(meant) or (len(given) < len(meant) and is_honoured)) and all(
        nearest(each, [*meant, *map("".join, pairwise(meant))], 0.6) for each in given
    )


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _is_off(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is False
    if "enabled" in value:
        return value["enabled"] is False or _is_auto(value["enabled"])
    # As in compression_training, where each method has a switch of its own, two levels down.
    return all(
        isinstance(item, dict) and _is_off(item.get("shared_parameters", item)) for item in value.values()
    )
