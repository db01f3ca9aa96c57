"""zero.shard_size: shards within groups, and replicas across them."""

import json

import pytest
import torch
import torch.distributed as dist

from hydraspeed.comm.exchange import Channel
from hydraspeed.dropin.config import read_config
from hydraspeed.errors import ConfigError, TrainingError
from tests.commands import TOY, here, on, summary, weights
from tests.engine.cases import Deep, Loop
from tests.engine.optimizers import Lamb
from tests.engine.oracle import SHARDED_MODES, assert_like_oracle, build, sgd, zero_config
from tests.engine.test_backward import retained, summed
from tests.engine.test_optimizers import on_a_gpu
from tests.engine.test_wire import BOUNDS

pytestmark = pytest.mark.slow


def grouped(mode, size):
    return {"zero_optimization": zero_config(mode) | {"mics_shard_size": size}}


@pytest.mark.covering(2)
@pytest.mark.parametrize("mode", SHARDED_MODES)
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("make_optimizer", [sgd, Lamb], ids=["sgd", "lamb"])
def test_it_gives_plain_pytorchs_update(ranks, mode, size, make_optimizer):
    options = {"gas": 2, "gradient_clipping": 0.1, "make_optimizer": make_optimizer, "tolerance": 1e-5}
    assert_like_oracle(ranks(4, 2), retained, **options, **grouped(mode, size))


@pytest.mark.covering(1)
@pytest.mark.parametrize("mode", SHARDED_MODES)
@pytest.mark.parametrize("wire", BOUNDS)
def test_also_on_simulated_gpus_in_each_wire_type(gpus, mode, wire):
    options = {"gas": 2, "communication_data_type": wire, "tolerance": BOUNDS[wire] + 1e-5}
    assert_like_oracle(gpus(4, 2), retained, runner=on_a_gpu, **options, **grouped(mode, 2))


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4], ids=["replicas on two levels", "shards on two levels"])
def test_groups_within_a_node_and_over_several(ranks, size):
    options = {"communication_data_type": "fp16", "tolerance": BOUNDS["fp16"]}
    assert_like_oracle(ranks(8, 8 // size), summed, **options, **grouped(2, size))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("words", ["", pytest.param("backward=pcgrad", marks=pytest.mark.full)])
def test_each_shard_crosses_once_in_the_wire_type_whatever_gas_is(ranks, tmp_path, stage, words):
    def crossing_bytes(gas):
        sent, all_reduce = [], Channel.all_reduce

        def counted(channel, values, *rest):
            sent.append((len(values), channel.algorithm.bytes_to_all_reduce(len(values))))
            return all_reduce(channel, values, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Channel, "all_reduce", counted)
            zero = f"zero.stage={stage} zero.shard_size=node comm=bf16 batch.size=16 batch.gas={gas} {words}"
            here(*TOY, *zero.split(), "trainer.steps=3", f"output_dir={tmp_path / str(gas)}").ok()
        return sent

    once, four_times = (ranks(4, 2).run(crossing_bytes, gas)[0] for gas in (1, 4))
    # One bucket in each of the three steps.
    assert once == four_times and [size / values for values, size in once] == [2] * 3


@pytest.mark.parametrize("optim", ["adamw", pytest.param("muon", marks=pytest.mark.full)])
def test_a_checkpoint_loads_under_any_other_grouping(ranks, tmp_path, optim):
    words = [*TOY, f"optim={optim}", "schedule=constant", "ema.decay=0.5", "schedule.warmup_steps=0"]
    on(ranks(4, 2), *words, "trainer.steps=8", f"output_dir={tmp_path / 'plain'}").ok()
    for steps, (stage, size) in zip(
        (2, 4, 6, 8), ((3, 2), (1, "null"), (2, "node"), (3, "null")), strict=True
    ):
        zero = [f"zero.stage={stage}", f"zero.shard_size={size}", f"trainer.steps={steps}"]
        output = on(ranks(4, 2), *words, *zero, f"output_dir={tmp_path / 'regrouped'}").ok().output
        assert ("within each of 2 groups of 2" in output) == (size != "null")
    tolerance = {"adamw": 1e-5, "muon": 2e-3}[optim]
    torch.testing.assert_close(
        weights(tmp_path / "regrouped"), weights(tmp_path / "plain"), rtol=0, atol=tolerance
    )


def test_replicas_write_each_shard_once_and_share_that_work(ranks, tmp_path):
    def save(size):
        engine = build(make_optimizer=torch.optim.Adam, **grouped(3, size))
        summed(engine, 0, dist.get_rank(), 0)
        engine.step()
        engine.save_checkpoint(tmp_path, tag=size)
        return sum(
            each.numel() for each in engine._checkpointer._saver._copies if each.dtype == torch.float32
        )

    hybrid, full = (ranks(4, 2).run(save, size) for size in (2, 4))
    assert sum(hybrid) == pytest.approx(sum(full), rel=0.02) and max(hybrid) < 0.35 * sum(hybrid)


def test_replicas_that_come_apart_are_refused(ranks):
    def work():
        loop = Loop(3, extras="hybrid").start(Deep())
        loop.model.a.register_forward_hook(
            lambda layer, *_: layer.bias.data.add_(dist.get_rank()) is None or None
        )
        with pytest.raises(TrainingError, match=r"come apart.*blocks.1.linear.bias"):
            loop.train(1)

    ranks(4).run(work)


@pytest.mark.parametrize("method", ["full_tensor", "to_local"])
def test_a_gradient_that_is_only_its_groups_is_not_handed_out(ranks, method):
    def work():
        loop = Loop(3, extras="hybrid").start(Deep())
        loop.backward(loop.loss())
        getattr(loop.model.b.weight, method)()
        with pytest.raises(TrainingError, match="only its own group's"):
            getattr(loop.model.b.weight.grad, method)()

    ranks(4).run(work)


def test_verify_and_eval_take_the_key(ranks, tmp_path):
    words = [*TOY, "zero.stage=3", "zero.shard_size=2", "batch.mbs=1"]
    on(ranks(4, 2), "verify", *words).ok()
    on(ranks(4, 2), *words, "trainer.steps=2", f"output_dir={tmp_path}").ok()
    on(ranks(3), "eval", tmp_path).ok()
    scores = json.loads((tmp_path / "eval" / "val.json").read_text())
    assert scores["val/loss"] == pytest.approx(summary(tmp_path)["val_loss"], rel=1e-5)


@pytest.mark.parametrize(("group", "stages"), [((2,), []), ((4, 2), [1, 2, 3])])
@pytest.mark.full
def test_autotune_full_tries_it_on_several_nodes(ranks, tmp_path, group, stages):
    words = ["autotune=full", "backward.recompute=false", "autotune.prune=false", "batch.size=4"]
    on(ranks(*group), *TOY, *words, "autotune.min_mbs=1", "autotune.max_mbs=1", f"output_dir={tmp_path}").ok()
    trials = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    by_node = [each for each in trials if "zero.shard_size=node" in each["overrides"]]
    assert [each["overrides"][0] for each in by_node] == [f"zero.stage={each}" for each in stages]
    assert len(trials) == 4 + len(stages)
    assert {each["status"] for each in trials} == {"ok"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("zero.shard_size=2", "needs zero.stage 1, 2 or 3"),
        ("zero.stage=3 zero.shard_size=3 launch.ranks_per_node=4", "does not divide the 4 ranks"),
        ("zero.stage=3 zero.shard_size=4", "does not divide the 2 ranks"),
        ("zero.stage=3 zero.shard_size=0", "zero.shard_size"),
        ("zero.stage=3 zero.shard_size=nodes", "zero.shard_size"),
    ],
)
@pytest.mark.parametrize("command", ["train", "plan", "verify"])
def test_refusals_come_before_any_rank_starts(tmp_path, command, words, said):
    outcome = here(command, *TOY, *words.split(), f"output_dir={tmp_path / 'run'}")
    assert outcome.status == 2 and said in outcome.output and not list(tmp_path.iterdir())


def test_deepspeeds_keys(tmp_path):
    def size(ranks, **keys):
        return read_config({"zero_optimization": {"stage": 3} | keys}).shard_size(ranks)

    assert size(16, zero_hpz_partition_size=8) == size(16, mics_shard_size=8, zero_hpz_partition_size=1) == 8
    assert (
        size(16, zero_hpz_partition_size=1, mics_shard_size=-1)
        is size(16, stage=0, mics_shard_size=8)
        is None
    )
    assert size(2, zero_hpz_partition_size=8) == 2
    for keys in ({"mics_shard_size": 3}, {"mics_shard_size": 2, "zero_hpz_partition_size": 4}):
        with pytest.raises(ConfigError, match="mics_shard_size"):
            size(4, **keys)
    (tmp_path / "ds.json").write_text(json.dumps(grouped(3, 8)))
    assert "shard_size: 8" in here("convert", tmp_path / "ds.json").ok().output
