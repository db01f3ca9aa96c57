"""`plan` against real runs, and as a user meets it."""

import gc
import inspect
import json
import shlex

import pytest
import torch
from torch import nn

from benchmarks import live_tensors
from hydraspeed.train.step import Stepper
from tests.accelerator import allocator, counting
from tests.commands import here, metrics, on, run
from tests.experiments import Classifier, Contrastive, command

LLAMA = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 64, "vocab_size": 32000, "max_position_embeddings": 4096}
LM = ["task.width=128", "task.layers=3", "task.context=128", "batch.size=32", "launch.ranks_per_node=2"]


def plan(*words):
    output = here("plan", "--json", *words).ok().output
    return json.loads(output[output.index("{\n") :])


def way_of(row):
    return [f"zero.stage={row['zero_stage']}", f"backward.recompute={row['recompute']}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        pytest.param("batch.mbs=4 comm=fp16", marks=pytest.mark.full),
        "batch.mbs=16 precision=bf16 half_weights=true optim=muon",
        pytest.param("batch.mbs=3 comm=int8 ema.decay=0.9 task.dropout=0.1", marks=pytest.mark.full),
    ],
)
def test_peaks_and_bytes_are_those_of_real_runs(ranks, tmp_path, words):
    rows = plan(*LM, *words.split())["rows"]
    assert [(row["zero_stage"], row["recompute"]) for row in rows] == [
        (s, r) for s in range(4) for r in (0, 1)
    ]
    for number, row in ((number, rows[number]) for number in (0, 3, 4, 7)):
        short = ["trainer.steps=2", "trainer.eval_samples=0", f"output_dir={tmp_path / str(number)}"]
        peak = ranks(2).run(live_tensors.peak_mb, *LM, *words.split(), *way_of(row), *short)[0]
        # How many exchange threads get buffers, of some 2 MB each here, is left to chance.
        assert row["memory_mb"] == pytest.approx(peak, rel=0.1, abs=5), row
        sent = metrics(tmp_path / str(number))[-1]["comm/bytes"]
        assert row["bytes_sent"] == pytest.approx(sent, rel=0.02), row


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize("shard_size", ["null", "node"])
def test_bytes_over_two_nodes(ranks, tmp_path, shard_size):
    small = ["task.width=32", "task.layers=2", "batch.size=16", "batch.mbs=1", "comm=fp16"]
    cluster = ["launch=slurm", "launch.nodes=2", "launch.ranks_per_node=2", "launch.gpus_per_node=0"]
    for row in plan(*small, *cluster, "zero.stage=1", f"zero.shard_size={shard_size}")["rows"][::2]:
        folder = tmp_path / str(row["zero_stage"])
        on(
            ranks(4, 2),
            *small,
            *way_of(row),
            f"zero.shard_size={shard_size if row['zero_stage'] else 'null'}",
            "trainer.steps=2",
            "trainer.eval_samples=0",
            f"output_dir={folder}",
        ).ok()
        assert row["bytes_sent"] == metrics(folder)[-1]["comm/bytes"], row


@pytest.mark.full
@pytest.mark.slow
def test_the_largest_mbs_fits_and_the_next_does_not():
    words = [*LM, "batch.size=512", "--memory-gb=0.75"]
    found = plan(*words, "batch.mbs=1")
    [room] = [float(each.split("may take ")[1].split()[0]) for each in found["notes"] if "may take" in each]
    largest = found["rows"][0]["largest_mbs"]
    assert 1 < largest < found["rows"][1]["largest_mbs"]
    fits, next_one = (
        plan(*LM, f"batch.size={4 * mbs}", f"batch.mbs={mbs}")["rows"][0] for mbs in (largest, largest + 1)
    )
    assert fits["memory_mb"] <= room + 0.5 and next_one["memory_mb"] >= room - 0.5
    chosen = dict(each.split("=") for each in shlex.split(found["command"])[4:])
    assert chosen["backward.recompute"] == "false" and chosen["batch.size"] == "512"


@pytest.mark.full
@pytest.mark.slow
def test_a_model_far_larger_than_this_machine_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 4_000_000}))
    cluster = [
        "launch=slurm",
        "launch.nodes=8",
        "launch.gpus_per_node=a100_80gb:8",
        "+launch.env.HF_TOKEN=hidden",
    ]
    words = ["task=hf_lm", f"task.model={tmp_path}", "task.lora.rank=8", "task.context=512", "batch.size=64"]
    found = plan(*words, *cluster, f"output_dir={tmp_path / 'run'}")
    assert found["parameters"] > 65e9 and found["trainable_parameters"] == 2 * 8 * (4 * 2 * 8192 + 3 * 36864)
    assert (
        found["rows"][0]["memory_mb"] > 4 * found["parameters"] / 2**20
        and found["rows"][0]["largest_mbs"] == 0
    )
    assert "#SBATCH --nodes=8" in found["sbatch"] and "--gpus-per-node=a100_80gb:8" in found["sbatch"]
    assert "hidden" not in json.dumps(found) and [each.name for each in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.slow
@pytest.mark.full
def test_a_gpus_peak_and_host_memory_are_the_simulated_ones(gpus, tmp_path):
    def measure(*words):
        gc.collect()
        held, pinned, peaks, run = allocator.allocated, allocator.pinned, [], Stepper.run
        with pytest.MonkeyPatch.context() as patch:

            def counted(*arguments, **options):
                with counting() as counts:
                    result = run(*arguments, **options)
                peaks.append(((counts.peak - held) / 2**20, (allocator.pinned - pinned) / 2**20))
                return result

            patch.setattr(Stepper, "run", counted)
            here(*words, "trainer.steps=2", "checkpoint.every=1", "trainer.eval_samples=0").ok()
        return peaks[-1]

    words = [
        "task.width=256",
        "task.layers=4",
        "task.context=32",
        "batch.size=4",
        "batch.mbs=1",
        "comm.bucket_mb=1",
    ]
    rows = plan(*words, "launch=slurm", "launch.gpus_per_node=h100:2")["rows"]
    for row in (rows[0], rows[5], rows[6]):
        peak, pinned = gpus(2).run(
            measure, *words, *way_of(row), f"output_dir={tmp_path / str(row['zero_stage'])}"
        )[0]
        assert (row["memory_mb"], row["host_memory_mb"]) == pytest.approx((peak, pinned), rel=0.1), row


class Branches(Classifier):
    """On its labels, which is possible, and with `on_output` on what the weights have made of the batch."""

    def __init__(self, on_output=False):
        super().__init__()
        self.on_output = on_output

    def build_model(self):
        rates = torch.linspace(0, 0.1, 2).tolist()
        blocks = [nn.Sequential(nn.Linear(512, 512), nn.Dropout(rate)) for rate in rates]
        nn.init.trunc_normal_(blocks[0][0].weight)
        return nn.Sequential(nn.Linear(4, 512), *blocks, nn.Linear(512, 3))

    def losses(self, model, batch):
        print("a task's own line", logits := model(batch[0])[batch[1] < batch[1].max().item() + 1])
        if self.on_output and logits.abs().max() > 1e9:
            logits = logits / 2
        return {"label": nn.functional.cross_entropy(logits, batch[1], reduction="sum")}


@pytest.mark.full
@pytest.mark.slow
def test_a_line_that_needs_values_is_named_and_the_state_is_given_alone(tmp_path):
    outcome = run("plan", *command(Branches, tmp_path / "run", "optim=adamw", on_output=True)).ok()
    lines, first = inspect.getsourcelines(Branches)
    number = first + next(index for index, line in enumerate(lines) if "> 1e9" in line)
    assert f"test_plan.py:{number}, `if self.on_output" in outcome.output
    rows = [line.split() for line in outcome.output.splitlines() if "(state only)" in line]
    state_mb = 16 * 2 * 512 * 512 / 2**20
    assert (
        len(rows) == 8
        and state_mb < float(rows[0][2]) < 2 * state_mb
        and float(rows[6][2]) < float(rows[0][2])
    )
    assert "python -m hydraspeed train" not in outcome.output and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("task", [Branches, pytest.param(Contrastive, marks=pytest.mark.full)])
def test_the_chosen_command_trains(ranks, tmp_path, task):
    found = plan(*command(task, tmp_path, "trainer.steps=2", "batch.gas=2"))
    assert not any(row["state_only"] for row in found["rows"])
    on(ranks(2), *shlex.split(found["command"])[3:]).ok()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--memory-gb=0", "--memory-gb"),
        ("--memory-gb=nan", "--memory-gb"),
        ("--multirun seed=1,2", "one run"),
        ("autotune=grid", "one run"),
        ("launch=slurm launch.gpus_per_node=quux:8", "'quux' is not known"),
        ("launch=slurm launch.nodes=64", "below the 64 ranks"),
    ],
)
def test_refusals(words, said):
    outcome = here("plan", *words.split())
    assert outcome.status == 2 and said in outcome.output
