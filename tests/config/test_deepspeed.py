"""DeepSpeed's JSON as people write it: read, noted or refused by name, and converted."""

import contextlib
import json
import time
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hydraspeed.cli.compose import settings_from
from hydraspeed.cli.convert import convert
from hydraspeed.config.engine import EngineSettings, LossScaleSettings
from hydraspeed.dropin.config import read_config
from hydraspeed.dropin.config.keys import KEYS
from hydraspeed.errors import ConfigError
from tests.commands import ROOT, here

PUBLIC = ROOT.parent / "shared" / "data" / "ds_configs"
HAND_WRITTEN = """// for two GPUs
{
  "_comment": "see http://example.org/#a: {B}",
  "train_batch_size": 6.4e1, # "train_batch_size": SIZE,
  /* "fp16": {"enabled": true}, */
  "gradient_accumulation_steps": 4,
  "train_micro_batch_size_per_gpu": "auto",
  "bfloat16": {"enabled": true,},
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8},
}
"""


def engine(**config):
    return read_config(config).engine


def named(kind, **params):
    return {"type": kind, "params": params}


@pytest.fixture
def file(tmp_path):
    def write(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "ds.json").write_bytes(text.encode(encoding))
        return tmp_path / "ds.json"

    return write


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(file, encoding, line_end):
    config = read_config(file(HAND_WRITTEN.replace("\n", line_end), encoding))
    assert config.mbs_and_gas(2) == (8, 4)
    assert config.engine == EngineSettings(stage=2, precision="bf16")
    assert config.without_effect == ("zero_optimization.reduce_bucket_size",)


def test_auto_and_disabled_blocks_leave_the_defaults():
    config = dict.fromkeys(KEYS, "auto") | {
        "amp": {"enabled": False, "opt_level": "O2"},
        "fp16": {"enabled": "auto"},
        "compression_training": {"weight_quantization": {"shared_parameters": {"enabled": False}}},
        "gradient_allreduce_op": "mean",
    }
    assert engine(**config) == EngineSettings()
    assert engine(gradient_clipping=0).clip_norm is None


@pytest.mark.parametrize(
    ("config", "wire"),
    [
        ({"fp32_allreduce": True, "fp16": {"enabled": True}}, "fp32"),
        ({"allreduce_always_fp16": True, "sparse_gradients": True}, "fp16"),
        ({"communication_data_type": "bfp16"}, "bf16"),
        ({"communication_data_type": torch.float16}, "fp16"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "bf16"),
    ],
)
def test_spellings_of_the_wire_type(config, wire):
    assert engine(**config).wire_type == wire


def test_dividing_first_selects_allreduce():
    assert engine(gradient_predivide_factor=2).comm.algorithm == "allreduce"
    both = engine(prescale_gradients=True, gradient_predivide_factor=2).comm
    assert (both.algorithm, both.prescale, both.predivide_factor) == ("allreduce", True, 1)


@pytest.mark.parametrize(
    ("zero", "stage", "offload"),
    [
        (True, 1, False),
        ({"stage": 2, "cpu_offload": True}, 2, True),
        ({"stage": 0, "offload_optimizer": {"device": "cpu"}}, 0, False),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, 2, False),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, 3, True),
        ({"stage": 3, "offload_param": {"device": "none", "nvme_path": "/nvme"}}, 3, False),
    ],
)
def test_zero(zero, stage, offload):
    assert engine(zero_optimization=zero) == EngineSettings(stage=stage, offload=offload)


def test_loss_scale():
    assert engine(fp16={"loss_scale": 128}).loss_scale == LossScaleSettings(128, dynamic=False)
    dynamic = {"loss_scale": 0, "initial_scale_power": 11, "loss_scale_window": 500, "hysteresis": 1}
    assert engine(fp16=dynamic).loss_scale == LossScaleSettings(2048, True, 500, 1)


@pytest.mark.parametrize(
    ("optimizer", "name", "decay"),
    [
        (named("Adam"), "AdamW", 0),
        (named("adam", adam_w_mode=False, weight_decay=0.1), "Adam", 0.1),
        (named("AdamW", adam_w_mode=False, weight_decay="auto"), "AdamW", 0),
        (named("AdamW", torch_adam=True), "AdamW", 0.01),
    ],
)
def test_adam_has_deepspeeds_defaults(optimizer, name, decay):
    recipe = read_config({"optimizer": optimizer}).optimizer
    assert recipe.name == name
    assert recipe.arguments == {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": decay}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"stag": 1}}, "zero_optimization.stag: .* 'stage'"),
        ({"stage": 1}, "belongs in zero_optimization"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.device: NVMe"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "quantisation"),
        ({"pipeline": {"stages": 2}}, "pipeline parallelism"),
        ({"moe": {"ep_size": 2}}, "MoE"),
        ({"amp": {"enabled": True}}, "amp: "),
        ({"managed_gradient_accumulation": False}, "managed_gradient_accumulation"),
        ({"optimizer": named("OneBitAdam", freeze_step=5)}, "OneBitAdam is a 1-bit"),
        ({"optimizer": named("AdamV")}, "Did you mean 'Adam"),
        ({"optimizer": named("Adam", weight_dekay=1)}, "optimizer.params.weight_dekay: .* 'weight_decay'"),
        ({"optimizer": named("Adam", bias_correction=False)}, "bias_correction"),
        ({"scheduler": named("WarmupLr")}, "Did you mean 'WarmupLR'"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16 and bf16"),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "another spelling"),
        ({"fp16": True}, '"enabled": true'),
        ({"fp32_allreduce": True, "communication_data_type": "fp16"}, "different types"),
        ({"train_batch_size": 2.5}, "train_batch_size"),
        ({"train_batch_size": True}, "train_batch_size"),
        ({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}, "4 × 1 × 2 = 8"),
        ('{\n"steps_per_print": EVERY,\n"dump_state": true}', "line 2: .* EVERY, .* unfilled template"),
        ('{"zero_optimization": {"stage": ${STAGE}}}', "line 1: .* unfilled template"),
        ('{"train_batch_size": {{ size }}}', "unfilled template"),
        ('{"fp16": {"enabled": True}}', "JSON spells true"),
        ('{"gradient_clipping": 0,5}', "line 1"),
        ('{"fp16": {}, "fp16": {}}', "'fp16' is given twice"),
        ('{"fp16": {\n', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ("", "empty"),
    ],
)
def test_refusals_name_the_cause(file, content, expected):
    with pytest.raises(ConfigError, match=expected):
        read_config(file(content)).mbs_and_gas(2)


# What DeepSpeed 0.20.3's config classes read, and the keys that they refuse as removed.
READ_BY_DEEPSPEED = {
    "": """activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comet comms_logger
        communication_data_type compile compression_training csv_monitor curriculum_learning data_efficiency
        data_types dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc
        dump_state eigenvalue elasticity expert_parallel flops_profiler fp16 gradient_accumulation_steps
        gradient_allreduce_op gradient_clipping gradient_predivide_factor graph_harvesting hybrid_engine log_level
        managed_gradient_accumulation memory_breakdown nebula optimizer pipeline prescale_gradients
        progressive_layer_drop quantization quantize_training scheduler seq_parallel_communication_data_type
        sequence_parallel_size data_parallel_size sparse_attention sparse_gradients steps_per_print tensor_parallel
        tensorboard timers torch_autocast train_batch_size train_micro_batch_size_per_gpu
        use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb weight_quantization
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization""",
    "optimizer": "type params legacy_fusion",
    "scheduler": "type params",
    "data_types": "buffer_dtype grad_accum_dtype keep_in_fp32_modules param_dtype",
    "torch_autocast": "dtype enabled lower_precision_safe_modules",
    "fp16": """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale fp16_master_weights_and_grads""",
    "bf16": "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states",
    "zero_optimization": """stage contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        use_multi_rank_bucket_allreduce allgather_bucket_size overlap_comm compute_grad_norm zenflow reflow
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint sub_group_size cpu_offload
        cpu_offload_param cpu_offload_use_pin_memory prefetch_bucket_size stage3_prefetch_bucket_size
        stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_live_parameters
        stage3_max_reuse_distance stage3_gather_16bit_weights_on_model_save stage3_module_granularity_threshold
        stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential stage3_gather_fp16_weights_on_model_save
        ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment zero_hpz_partition_size
        zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory leaf_module mics_shard_size mics_hierarchical_params_gather
        zeropp_loco_param""",
    "zero_optimization.offload_param": "device nvme_path buffer_count buffer_size max_in_cpu pin_memory",
    "zero_optimization.offload_optimizer": """device nvme_path buffer_count pin_memory pipeline_read pipeline_write
        fast_init ratio super_offload cpuadam_cores_perc""",
}


@pytest.mark.parametrize("block", READ_BY_DEEPSPEED)
def test_every_key_that_deepspeed_reads_is_in_the_table(block):
    config = dict.fromkeys(READ_BY_DEEPSPEED[block].split(), "auto")
    count = len(config)
    for name in reversed(block.split(".") if block else ()):
        config = {name: config}
    read = read_config(config)
    assert (len(read.auto), read.foreign) == (count, ())


def test_other_top_level_keys_are_the_scripts(file, capsys):
    own = "seed mode dtype checkpoint_dir lr_scheduler gradient_checkpointing eval_batch_size cpu_offload"
    config = {key: {"stage": 3} for key in own.split()}
    assert read_config(config).foreign == tuple(config)
    assert engine(**config) == EngineSettings()
    convert(file({"seed": 1}))
    assert "Not DeepSpeed's keys, so left out: seed." in capsys.readouterr().out


@pytest.mark.parametrize(
    "key",
    [
        "FP16",
        "pf16",
        "optimiser",
        "zero_optimisation",
        "train-batch-size",
        "gradient_accumulation",
        "Amp",
        "gradient_clip",
        "train_batchsize",
        "train_micro_batch_size",
        "grad_accumulation_steps",
    ],
)
def test_a_near_miss_is_refused(key):
    with pytest.raises(ConfigError, match=f"{key}: no such key. Did you mean"):
        read_config({key: 1})


def test_a_scripts_keys_may_resemble_deepspeeds():
    own = """gradient_accumulation_fusion sequence_parallel tensor_model_parallel_size tensor_parallel_size
        checkpoint-activations activations_checkpoint checkpoints tensorboard-dir train_batch_tokens
        train_data_size micro_batch_size global_batch_size data_parallel_rank expert_parallel_size
        eval_micro_batch_size_per_gpu test_batch_size text_batch_size optimizer_type loss_scale gradient_clip"""
    config = dict.fromkeys(own.split(), 2) | {"schedule": "cosine"}
    ours = {"gradient_clipping": 1, "fp16": {"fp16": True, "enabled": True}}
    assert read_config(config | ours).foreign == tuple(config)


def test_huge_and_deep_configs_are_refused_quickly(file):
    began, cycle = time.process_time(), {}
    cycle["wandb"] = cycle
    for text, expected in ((" " * (1 << 20) + "{}", "1 MB"), ("[" * 500_000, "20 levels")):
        with pytest.raises(ConfigError, match=expected):
            read_config(file(text))
    with pytest.raises(ConfigError, match="20 levels"):
        read_config(cycle)
    assert time.process_time() - began < 1


WORDS = st.sampled_from(["auto", "cpu", "fp16", "Adam", "SGD", "ASGD", "WarmupDecayLR", "WarmupCosineLR"])
NAMES = st.sampled_from(["enabled", "lr", "betas", "warmup_min_lr", "warmup_max_lr", "total_num_steps"])
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 4) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


def blocks(table):
    def entry(key):
        inner = blocks(table[key]) | VALUES if isinstance(table[key], dict) else VALUES
        return st.tuples(st.just(key), inner)

    return st.lists(st.sampled_from(sorted(table)).flatmap(entry), max_size=2).map(dict)


RECIPES = st.dictionaries(
    st.sampled_from(["optimizer", "scheduler"]),
    st.fixed_dictionaries({"type": WORDS, "params": st.dictionaries(NAMES, VALUES, max_size=2)}),
    max_size=1,
)


@settings(max_examples=200)
@given(blocks(KEYS) | RECIPES)
def test_any_dict_is_read_or_refused(config):
    with contextlib.suppress(ConfigError):
        read_config(config).mbs_and_gas(2)


@settings(max_examples=300)
@given(
    st.integers(0, len(HAND_WRITTEN)),
    st.sampled_from([0, 1, 5, 1000]),
    st.lists(st.sampled_from([*"{}[]\"':,/*#\\\n-.e9\0é", "'''", "\\ud800", "e999"]), max_size=4).map(
        "".join
    ),
)
def test_any_damaged_file_is_converted_or_refused(tmp_path_factory, start, length, insertion):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(HAND_WRITTEN[:start] + insertion + HAND_WRITTEN[start + length :], encoding="utf-8")
    with contextlib.suppress(ConfigError):
        convert(path)


@pytest.mark.parametrize("key", ["\x11", "a\x85seed: 5", "\ud800"])
def test_no_key_breaks_out_of_the_overlays_comments(file, capsys, key):
    convert(file({key: 1, "optimizer": named("SGD", **{key: "auto"})}))
    overlay = yaml.safe_load(capsys.readouterr().out)
    assert "optim" in overlay and "seed" not in overlay


def composed(path, folder, capsys):
    """The overlay's text, and the config that the trainer makes of it."""
    convert(path)
    text = capsys.readouterr().out
    (folder / "experiment").mkdir()
    (folder / "experiment" / "converted.yaml").write_text(text)
    shown = here("--config-dir", folder, "experiment=converted", "--cfg", "job").ok()
    values = yaml.safe_load(shown.output)
    settings_from(OmegaConf.create(values))
    return text, values


def test_convert_keeps_the_meaning_and_marks_what_differs(file, tmp_path, capsys):
    config = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "communication_data_type": "fp16",
        "prescale_gradients": True,
        "optimizer": named("Adam", lr=1e-5, eps="auto"),
        "scheduler": named("WarmupDecayLR", warmup_max_lr=2e-5, warmup_num_steps=10, total_num_steps=5e2),
    }
    text, values = composed(file(config), tmp_path, capsys)
    assert values["batch"] == {"size": 64, "mbs": 4, "gas": None, "group_size": None, "balance": True}
    assert (values["backward"]["clip_norm"], values["trainer"]["steps"]) == (None, 500)
    assert values["comm"].items() >= {"dtype": "fp16", "algorithm": "allreduce", "prescale": True}.items()
    adam = {
        "_target_": "torch.optim.AdamW",
        "lr": 2e-5,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "weight_decay": 0,
    }
    assert values["optim"] == adam
    assert values["schedule"] == {
        "shape": "linear",
        "warmup_steps": 10,
        "final_ratio": 0,
        "decay_steps": None,
    }
    assert "# DIFFERS: The warm-up is linear" in text


def test_convert_takes_any_torch_optimizer_and_refuses_other_schedules(file, tmp_path, capsys):
    _, values = composed(file({"optimizer": named("RMSprop", lr=0.1)}), tmp_path, capsys)
    assert values["optim"] == {"_target_": "torch.optim.RMSprop", "lr": 0.1}
    assert values["schedule"]["shape"] == "constant"
    with pytest.raises(ConfigError, match="nothing like StepLR"):
        convert(file({"scheduler": named("StepLR", step_size=2)}))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public configs are not part of the repository")
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.json")) or [Path()], ids=lambda path: path.stem)
def test_public_configs(path, tmp_path, capsys):
    refusals = {"onebitadam": "1-bit", "offload_nvme_aio": "NVMe", "gpt_TEMPLATE": "line 2: .* template"}
    if expected := refusals.get(path.stem.rpartition("__")[2]):
        with pytest.raises(ConfigError, match=expected):
            read_config(path)
    else:
        _, values = composed(path, tmp_path, capsys)
        assert values["zero"]["stage"] == json.loads(path.read_text()).get("zero_optimization", {}).get(
            "stage", 0
        )
