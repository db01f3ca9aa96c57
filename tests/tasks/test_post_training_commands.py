"""DPO, GRPO and QLoRA with each command, and with the ways of executing a step."""

import contextlib
import re

import pytest
import torch

from tests import manual
from tests.commands import ROOT, here, metrics, on, run, summary, trials, weights
from tests.covering import in_full
from tests.launch.clusters import TWO_NODES, slurm_cluster
from tests.tasks import post_training
from tests.tasks.post_training import words
from tests.tasks.tiny_models import save_model, turns, write_chats, write_lines

pytestmark = pytest.mark.slow
LORA, QLORA = "task.lora.rank=2", "task.lora.rank=2 task.quantize=nf4"
HALF = "precision=bf16 half_weights=true"
OWN = {
    "dpo": [],
    "grpo": [
        "task.generations=3",
        "task.max_new_tokens=5",
        f"task.rewards=[{post_training.__name__}.scattered]",
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("post_training")
    save_model(folder / "llama", tie_word_embeddings=True, hidden_size=32)
    save_model(folder / "mixtral", "mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
    asked = [{"prompt": turns("Say " * (1 + each % 3) + str(each))} for each in range(12)]
    write_lines(folder / "grpo.jsonl", asked)
    write_lines(
        folder / "dpo.jsonl",
        [each | {"chosen": "Yes" * (n % 4 + 1), "rejected": "No"} for n, each in enumerate(asked)],
    )
    return folder


def command(folder, case, out=None):
    task, *more = case.replace("FOLDER", str(folder)).split()
    return words(
        task, folder / "llama", folder / f"{task}.jsonl", out, *OWN[task], "task.val_fraction=0.25", *more
    )


@pytest.mark.parametrize(
    "case",
    [
        f"dpo {QLORA} {HALF} zero.stage=2 ema.decay=0.5 batch.mbs=1",
        "grpo task.model=FOLDER/mixtral task.beta=0.1 batch.mbs=1 zero.stage=1",
        *in_full(
            "dpo task.model=FOLDER/mixtral batch.mbs=1 zero.stage=3",
            f"dpo {HALF} zero.stage=1 zero.delta_gather=true data.workers=1",
            f"dpo {HALF} zero.stage=3 backward=recompute optim=muon",
            "dpo batch.group_size=2 zero.stage=2 zero.offload=cpu",
            f"grpo {QLORA} {HALF} zero.stage=3 task.beta=0.1",
            f"grpo {LORA} precision=fp16 backward=recompute data.workers=1",
            "grpo task.beta=0.1 backward=pcgrad zero.stage=2",
        ),
    ],
)
def test_verify_finds_the_step_to_be_plain_pytorchs(ranks, folder, case):
    output = on(ranks(2), "verify", *command(folder, case)).ok().output
    assert "Verified" in output and "Warning" not in output


@pytest.mark.parametrize(
    "case",
    [
        f"grpo {QLORA} task.beta=0.1",
        *in_full("dpo", f"dpo {QLORA}", f"grpo {HALF} task.model=FOLDER/mixtral task.router_loss=0"),
    ],
)
@pytest.mark.full
def test_plan_has_the_whole_step_at_each_stage(folder, case):
    output = run("plan", *command(folder, case)).ok().output
    assert not re.search("Warning|state only", output), output


@pytest.mark.parametrize("case", ["grpo", f"dpo {QLORA}", "grpo task.beta=0.1 zero.stage=3"])
@pytest.mark.full
def test_the_tuner_picks_a_size_with_which_the_run_is_the_same(ranks, folder, tmp_path, case):
    run("train", *command(folder, case, tmp_path / "tuned"), "batch.mbs=auto").ok()
    on(ranks(2), "train", *command(folder, case, tmp_path / "plain")).ok()
    assert "ok" in {each["status"] for each in trials(tmp_path / "tuned" / "tuning")}
    flags = ["--merge"] * ("lora" in case)
    torch.testing.assert_close(weights(tmp_path / "tuned", *flags), weights(tmp_path / "plain", *flags))


@pytest.mark.parametrize(
    "case",
    [
        f"grpo {HALF} {LORA} task.beta=0.1 zero.stage=3",
        *(f"dpo {HALF} zero.stage=2", "grpo", "dpo zero.stage=3 zero.offload=cpu"),
    ],
)
@pytest.mark.full
def test_on_simulated_gpus_the_first_step_is_that_of_cpus(ranks, gpus, folder, tmp_path, case):
    for name, group in (("gpu", gpus(2)), ("cpu", ranks(2))):
        on(group, "train", *command(folder, case, tmp_path / name)).ok()
    first, second = (metrics(tmp_path / name)[0] for name in ("gpu", "cpu"))
    assert first["train/grad_norm"] == pytest.approx(second["train/grad_norm"], rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("case", [f"dpo {QLORA}", "grpo task.beta=0.1"])
def test_compiled_blocks_give_the_same_weights(ranks, folder, tmp_path, case):
    for name in ("true", "false"):
        on(ranks(2), "train", *command(folder, case, tmp_path / name), f"compile={name}").ok()
    flags = ["--merge"] * ("lora" in case)
    torch.testing.assert_close(weights(tmp_path / "true", *flags), weights(tmp_path / "false", *flags))


@pytest.mark.full
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("case", [f"dpo {QLORA}", "grpo task.beta=0.1"])
def test_two_nodes_of_slurm_give_the_local_run(ranks, folder, tmp_path, case):
    with slurm_cluster():
        run("train", *command(folder, case, tmp_path / "slurm"), *TWO_NODES).ok()
    on(ranks(2), "train", *command(folder, case, tmp_path / "local")).ok()
    assert summary(tmp_path / "slurm")["metrics"] == pytest.approx(
        summary(tmp_path / "local")["metrics"], abs=1e-5
    )


def here_in(folder, *words):
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return here(*words)


def test_the_manuals_page(ranks, folder, tmp_path, manuals_lines):
    """On a tiny model."""
    (tmp_path / "pairs.jsonl").write_text(
        "".join((ROOT / "examples" / "pairs.jsonl").read_text().splitlines(True)[:8])
    )
    write_lines(
        tmp_path / "prompts.jsonl",
        [{"prompt": turns(f"Name fruit {each}."), "limit": 40} for each in range(8)],
    )
    (tmp_path / "rewards.py").write_text(*manual.blocks("post-train.md", "python"))
    write_chats(tmp_path / "chats.jsonl")
    for line in ["hydraspeed train experiment=chat task.path=chats.jsonl output_dir=tuned", *manuals_lines]:
        given = manual.arguments(line)
        if given[0] == "train":
            smaller = [
                f"task.model={folder / 'llama'}",
                "batch.size=2",
                "trainer.steps=2",
                "trainer.eval_samples=2",
            ]
            ranks(2).run(here_in, tmp_path, *given, *smaller)[0].ok()
        else:
            here_in(tmp_path, *given).ok()
    assert (tmp_path / "preferring" / "model.safetensors").exists()
    assert [summary(tmp_path / each)["monitor"] for each in ("adding", "brief")] == ["val/reward"] * 2
    assert [metrics(tmp_path / each)[-2]["train/lr"] for each in ("preferred", "brief")] == pytest.approx(
        [1e-5] * 2, rel=0.5
    )
