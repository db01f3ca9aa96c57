"""DeepSpeed's other names do their work, and those that we lack fail when they are used."""

import contextlib
import io
import json
import logging
import re
import sys
from types import SimpleNamespace
from typing import Optional

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import hydraspeed
from hydraspeed.dropin.imports.finder import Module
from hydraspeed.dropin.imports.names import NAMES
from hydraspeed.engine.optim.probe import is_elementwise
from hydraspeed.errors import CheckpointError, ConfigError
from tests.engine.cases import NO_MASTER, Deep, Loop, case
from tests.engine.oracle import STAGES, assert_like_oracle, build, inputs
from tests.engine.test_drop_in import MEASURED, SGD


def deepspeed(path=""):
    """What the import would give, without leaving a `deepspeed` in this process."""
    found = Module("deepspeed")
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


def test_every_name_in_the_table_is_answered():
    for module, names in NAMES.items():
        for name in names:
            assert not hasattr(deepspeed(f"{module}.{name}".removeprefix("deepspeed")), "_stands_for")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pipe.PipelineModule", "pipeline parallelism"),
        ("runtime.pipe.LayerSpec", "pipeline parallelism"),
        ("moe.layer.MoE", "expert parallelism"),
        ("tp_model_init", "tensor or sequence parallelism"),
        ("init_inference", "inference"),
        ("ops.op_builder.AsyncIOBuilder", "NVMe"),
        ("runtime.fp16.onebit.adam.OnebitAdam", "1-bit"),
        ("ops.lamb.FusedLamb", "Build the optimizer"),
        ("initalize", "Did you mean initialize"),
        ("anything.at.all", "docs/reference/deepspeed.md"),
    ],
)
def test_a_name_that_we_lack_fails_at_its_use(name, expected):
    lacking = deepspeed(name)

    class Extended(lacking, nn.Module):
        def method(self, other: Optional[lacking], another: lacking | None):  # noqa: UP045
            pass

    assert not isinstance(nn.Linear(1, 1), lacking)
    uses = [
        lacking,
        Extended,
        lambda: bool(lacking),
        lambda: f"{lacking}",
        lambda: setattr(lacking, "step", 1),
    ]
    for use in uses:
        with pytest.raises(ConfigError, match=rf"deepspeed\.{name} is outside .*{expected}"):
            use()


@pytest.mark.parametrize("name", ["initialize", "utils.logging.LoggerFactory"])
def test_lightning_is_refused_by_name(name):
    with pytest.raises(ConfigError, match="plug-in of Lightning"):
        exec("used()", {"__name__": "lightning.pytorch.strategies.deepspeed", "used": deepspeed(name)})


@pytest.mark.parametrize(("library", "version"), [("accelerate", "0.34.2"), ("trl", "2.0.0.dev0")])
def test_a_plug_in_of_an_untested_release_is_refused(monkeypatch, library, version):
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__=version))
    with pytest.raises(ConfigError, match=f"{library} {version}. Run: pip install '{library}>="):
        exec("used()", {"__name__": "accelerate.accelerator", "used": deepspeed("initialize")})


def test_collectives_take_deepspeeds_keywords(ranks):
    def check():
        comm = deepspeed("comm")
        rank, mean, both, part = comm.get_rank(), torch.zeros(1), torch.zeros(2), torch.zeros(1)
        comm.all_reduce(mean.add_(rank), op=comm.ReduceOp.AVG, prof=True, log_name="mean")
        comm.all_gather_into_tensor(output_tensor=both, tensor=torch.tensor([rank + 1.0]))
        comm.reduce_scatter_tensor(output_tensor=part, tensor=both.clone())
        swapped = torch.zeros(2)
        comm.all_to_all_single(swapped, tensor=both * 10**rank)
        comm.barrier()
        assert (comm.get_local_rank(), comm.get_all_ranks_from_group()) == (rank, [0, 1])
        return torch.cat([mean, both, part, swapped]).tolist()

    assert ranks(2).run(check) == [[0.5, 1, 2, 2, 1, 10], [0.5, 1, 2, 4, 2, 20]]


def test_the_accelerator_is_the_engines_device(ranks):
    def check():
        accelerator, engine = deepspeed().get_accelerator(), build()
        accelerator.set_device(engine.local_rank)
        assert torch.device(accelerator.current_device_name()) == engine.device
        accelerator.manual_seed_all(5)
        accelerator.reset_max_memory_allocated()
        before = accelerator.max_memory_allocated()
        accelerator.FloatTensor(25 << 20).fill_(1)
        accelerator.synchronize()
        assert accelerator.max_memory_allocated() - before > 90 << 20
        assert accelerator.initial_seed() == 5

    ranks(1).run(check)


def test_reports_go_where_they_are_asked_for(ranks):
    def printed():

        output, utils = io.StringIO(), deepspeed("utils")
        utils.logger.addHandler(handler := logging.StreamHandler(output))
        with contextlib.redirect_stdout(output):
            utils.log_dist("one", ranks=[1])
            utils.log_dist("all", ranks=[-1])
            deepspeed("runtime.utils").see_memory_usage("silent")
            deepspeed("runtime.utils").see_memory_usage("forced", force=True)
        utils.logger.removeHandler(handler)
        return output.getvalue()

    first, second = ranks(2).run(printed)
    assert re.fullmatch(r"\[Rank 0\] all\nforced\n\d+\.\d\d GB allocated, .*\n", first)
    assert second == "[Rank 1] one\n[Rank 1] all\n"


def test_the_estimate_has_the_bytes_of_the_manual(capsys):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1 << 14, 1 << 14, bias=False) for _ in range(4)))
    deepspeed("runtime.zero.stage_1_and_2").estimate_zero2_model_states_mem_needs_all_live(model, 4)
    deepspeed("runtime.zero.stage3").estimate_zero3_model_states_mem_needs_all_live(model, 4)
    assert re.findall(r"no offloading: (\S+)", capsys.readouterr().out) == ["7.00", "6.00"]


@pytest.mark.parametrize("kind", ["FusedAdam", "DeepSpeedCPUAdam", "FusedAdam, coupled"])
@pytest.mark.parametrize("mode", [0, "2+offload", 3])
def test_deepspeeds_adams_are_torchs(ranks, kind, mode):
    def trained(is_plain):
        torch.manual_seed(0)
        model, (name, _, coupled) = Deep(), kind.partition(", ")
        options = {"lr": 0.01, "weight_decay": 0.3, "eps": 1e-3}
        if is_plain:
            optimizer = (torch.optim.Adam if coupled else torch.optim.AdamW)(model.parameters(), **options)
        else:
            options |= {"adam_w_mode": False} if coupled else {}
            optimizer = deepspeed(f"ops.adam.{name}")(model.parameters(), **options)
            assert is_elementwise(optimizer)
        return Loop(None if is_plain else mode).start(model, optimizer).train()

    torch.testing.assert_close(ranks(2).run(trained, False)[0], dict(trained(True)), check_device=False)


def test_a_subclass_of_them_is_not_taken_for_torchs_and_bias_correction_stays():
    class Own(deepspeed("ops.adam.FusedAdam")):
        pass

    assert not is_elementwise(Own([torch.zeros(1)]))
    with pytest.raises(ConfigError, match="bias_correction"):
        Own([torch.zeros(1)], bias_correction=False)


@pytest.mark.parametrize(("kind", "params", "expected"), MEASURED)
def test_scheduler_classes_have_deepspeeds_rates(kind, params, expected):
    optimizer, rates = torch.optim.Adam([torch.zeros(1)], lr=0.5), []
    first = [(params := dict(params)).pop("total_num_steps")] if "total_num_steps" in params else []
    scheduler = deepspeed(f"runtime.lr_schedules.{kind}")(optimizer, *first, **params)
    for _ in range(10):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == pytest.approx(expected, rel=1e-6)


class Checkpointed(Deep):
    def forward(self, x, checkpoint=None):
        self.calls = getattr(self, "calls", 0)

        def pair(x, scale):
            self.calls += 1
            return [self.blocks[2](self.blocks[1](x)) * scale]

        if checkpoint is None:
            return self.b(pair(self.blocks[0](x), 2)[0])
        return self.b(checkpoint(pair, checkpoint(self.blocks[0], x), scale=2))


@case(nets=[Checkpointed])
def test_checkpointing_recomputes_and_keeps_the_gradient(loop, model):
    deepspeed("checkpointing").configure(
        None, deepspeed_config={"activation_checkpointing": {"profile": True}}
    )
    assert deepspeed("checkpointing").is_configured()
    checkpoint = None if loop.is_plain else deepspeed("checkpointing.checkpoint")
    weights = loop.start(model).train(2, lambda: (model(loop.x, checkpoint) - loop.y).square().mean())
    assert model.calls == (2 if loop.is_plain else 4)
    return weights


def without_sync(engine, step, rank, micro):
    with getattr(engine, "no_sync", torch.enable_grad)():
        engine.backward(engine(inputs(step, rank, micro))[0])
    engine.backward(engine(inputs(step, rank, micro + 5))[1])


@pytest.mark.parametrize("stage", STAGES)
def test_no_sync_keeps_the_result(ranks, stage):
    assert_like_oracle(ranks(2), without_sync, stage=stage, gas=2)


def test_no_sync_sends_nothing(ranks):
    def sent():
        engine = build(stage=1)
        with engine.no_sync():
            engine.backward(sum(engine(inputs(0, 0))))
        inside = engine._engine.sender.has_sent
        engine.backward(sum(engine(inputs(0, 0))))
        outside = engine._engine.sender.has_sent
        engine.step()
        return inside, outside

    assert ranks(2).run(sent) == [(False, True)] * 2


@pytest.mark.slow
@case(nets=[Deep], modes=STAGES, compiles=True)
def test_a_compiled_engine_trains_alike(loop, model):
    loop.start(model)
    if loop.is_plain:
        return loop.train()
    graphs = []
    torch.compiler.reset()
    loop.engine.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    weights = loop.train(loss=lambda: (loop.engine(loop.x) - loop.y).square().mean())
    assert graphs and loop.engine.is_compiled
    return weights


def test_the_engine_answers_for_its_config(ranks):
    def check():
        config = SGD | {
            "fp16": {"enabled": True, "initial_scale_power": 4},
            "steps_per_print": 7,
            "epochs": 3,
        }
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("hydraspeed").addHandler(handler)
        engine, optimizer, loader, _ = hydraspeed.initialize(
            model=nn.Linear(1, 1),
            training_data=torch.ones(4, 1),
            config=config | {"gradient_accumulation_steps": 2},
        )
        logging.getLogger("hydraspeed").removeHandler(handler)
        assert lines[0].endswith("left to the script: epochs.")
        assert isinstance(engine, deepspeed("runtime.engine.DeepSpeedEngine"))
        assert (engine.config["epochs"], engine.steps_per_print(), engine.gradient_clipping()) == (3, 7, 1)
        assert (engine.optimizer_name(), engine.loss_scale(), optimizer.cur_scale) == ("SGD", 0, 16)
        assert engine.training_dataloader is loader
        batches, applied = deepspeed("utils.RepeatingLoader")(loader), []
        for factor in (1, 1, 1, torch.inf):
            engine.backward(engine(next(batches).to(engine.device)).sum() * factor)
            engine.step()
            applied.append(engine.was_step_applied())
        assert (applied, optimizer.overflow) == ([False, True, False, False], True)
        assert [each.tolist() for each in engine.deepspeed_io(range(4), 3, "eval")] == [[0, 1, 2], [3]]
        with pytest.raises(AttributeError, match="nor has hydraspeed's engine"):
            engine.offload_states()
        with pytest.raises(ConfigError, match="Call initialize"):
            type(engine)(args=None, model=nn.Linear(1, 1))

    ranks(1).run(check)


@case(nets=[Deep], with_half=NO_MASTER)
def test_a_save_in_mid_step_warns_and_the_step_goes_on(loop, model):
    model.b.requires_grad_(False)
    after_one = loop.start(model, gas=3).train(1)
    model.b.requires_grad_(True)
    for micro in range(3):
        loop.backward(loop.loss() * (1 + micro))
        loop.step()
        if micro == 0 and not loop.is_plain:
            with pytest.warns(match="mid-step") if dist.get_rank() == 0 else contextlib.nullcontext():
                loop.engine.save_checkpoint(loop.folder)
            after_one = deepspeed("utils.zero_to_fp32").get_fp32_state_dict_from_zero_checkpoint(loop.folder)
    return {"saved": dict(after_one), "trained": dict(loop.train(1))}


def test_the_model_takes_half_inputs_and_config_is_deepspeeds(ranks):
    def check():
        model, config = nn.Linear(2, 2), {"bf16": {"enabled": True}}
        model.config = "the model's"
        engine = hydraspeed.initialize(model=model, config=config)[0]
        ones = torch.ones(2, device=engine.device)
        assert torch.equal(model(ones.bfloat16()), model(ones))
        assert (engine.config, engine.module.config) == (config, "the model's")

    ranks(1).run(check)


def test_the_profiler_counts_forward_passes(capsys):
    model, module = nn.Linear(30, 20), deepspeed("profiling.flops_profiler")
    profiler = module.FlopsProfiler(model)
    profiler.start_profile()
    for _ in range(2):
        model(torch.ones(5, 30)).sum().backward()
    profiler.stop_profile()
    model(torch.ones(5, 30))
    assert (profiler.get_total_macs(), profiler.get_total_params()) == (2 * 5 * 30 * 20, 620)
    assert module.get_model_profile(model, (5, 30)) == ("6 KFLOPs", "3 KMACs", "620")
    assert "6 KFLOPs" in capsys.readouterr().out


def test_deterministic_mode_reaches_torch(ranks):
    def check():
        build(deterministic_mode=True)
        found = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(False)
        return found

    assert ranks(1).run(check) == [True]


def tied_and_frozen():
    torch.manual_seed(0)
    model = Deep()
    model.b.weight = model.blocks[0].linear.weight
    model.blocks[2].gain.requires_grad_(False)
    model.register_buffer("count", torch.tensor(3))
    return model


@pytest.mark.parametrize("stage", STAGES)
def test_weights_are_saved_and_read_in_deepspeeds_ways(ranks, stage, tmp_path):
    def save():
        loop = Loop(stage).start(tied_and_frozen(), bf16={"enabled": True})
        weights = loop.train(1)
        loop.engine.save_checkpoint(tmp_path)
        if stage == 3 or dist.get_rank() == 0:
            assert loop.engine.save_16bit_model(tmp_path / "half", exclude_frozen_parameters=True)
        return {name: each.cpu() for name, each in weights.items()}

    weights, functions = ranks(2).run(save)[0], deepspeed("utils.zero_to_fp32")
    trained = {name: each for name, each in weights.items() if name != "blocks.2.gain"}

    def same(found, expected):
        torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)

    half = torch.load(tmp_path / "half" / "pytorch_model.bin")
    same(half, {name: each if name == "count" else each.bfloat16() for name, each in trained.items()})
    assert half["b.weight"].data_ptr() == half["blocks.0.linear.weight"].data_ptr()
    same(functions.get_fp32_state_dict_from_zero_checkpoint(str(tmp_path)), weights)
    same(functions.get_fp32_state_dict_from_zero_checkpoint(tmp_path, "global_step1", True, True), trained)
    same(functions.load_state_dict_from_zero_checkpoint(tied_and_frozen(), tmp_path).state_dict(), weights)
    convert = functions.convert_zero_checkpoint_to_fp32_state_dict
    convert(tmp_path, tmp_path / "one")
    same(torch.load(tmp_path / "one" / "pytorch_model.bin"), weights)
    convert(tmp_path, tmp_path / "parts", max_shard_size="4KB", safe_serialization=True)
    files = json.loads((tmp_path / "parts" / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) == 2
    same({name: load_file(tmp_path / "parts" / file)[name] for name, file in files.items()}, weights)
    with pytest.raises(ConfigError, match="in place of the new weights"):
        convert(tmp_path, tmp_path / "parts")
    with pytest.raises(ConfigError, match="no name in common"):
        functions.load_state_dict_from_zero_checkpoint(nn.Linear(1, 1), tmp_path)
    with pytest.raises(CheckpointError, match="no file named 'latest'"):
        convert(tmp_path / "half", tmp_path / "none")
