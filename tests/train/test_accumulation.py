"""However a step is split, the trainer computes what one process would on the whole batch."""

import pytest
import torch

from hydraspeed.data.order import Order
from tests.commands import TOY, losses, metrics, on, summary, weights
from tests.engine.oracle import STAGES
from tests.toy import Toy

STEPS = 4
PLAIN = [*TOY, "optim=sgd", "schedule=constant", f"trainer.steps={STEPS}", "trainer.log_every=1"]


def mean_losses(task, model, samples):
    batch = task.collate(samples)
    sums = task.losses(model, batch)
    return {
        "token": sums["token"] / max(1, task.counts(batch)["token"]),
        "length": sums["length"] / len(samples),
    }


# Stages 1 and 2 share most of their code with the others, and each case is a whole command.
every_stage = pytest.mark.parametrize(
    "stage", [pytest.param(each, marks=[pytest.mark.slow] * (each in (1, 2))) for each in STAGES]
)


def oracle(size, val_samples=7, weight=1.0):
    task = Toy(val_samples=val_samples)
    torch.manual_seed(0)
    model, data, order = task.build_model(), task.build_dataset("train"), Order(50, 0)
    optimizer, lines = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEPS):
        means = mean_losses(task, model, [data[order[step * size + offset].number] for offset in range(size)])
        loss = means["token"] + weight * means["length"]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        lines.append({"train/loss": loss.item(), "train/grad_norm": norm.item()})
        lines[-1] |= {f"train/loss/{name}": mean.item() for name, mean in means.items()}
    held_out = task.build_dataset("val").items
    means = mean_losses(task, model, held_out)
    lines[-1]["val/loss"] = (means["token"] + weight * means["length"]).item()
    lines[-1]["val/even_start"] = sum(int(item[0]) % 2 == 0 for item in held_out) / len(held_out)
    return lines, dict(model.state_dict())


def assert_matches(folder, expected):
    lines, state = expected
    for line, wanted in zip(metrics(folder), lines, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=2e-5, abs=1e-7)
    torch.testing.assert_close(weights(folder), state)


@pytest.mark.covering(1)
@every_stage
@pytest.mark.parametrize(
    ("ranks_used", "size", "split"),
    [
        (1, 22, "batch.mbs=5"),
        (1, 1, "batch.gas=1"),
        (2, 22, "batch.gas=1"),
        (2, 22, "batch.mbs=1"),
        (2, 3, "batch.mbs=1"),
        (2, 60, "batch.gas=7"),
        (3, 22, "batch.mbs=3"),
        (3, 4, "batch.gas=3"),
    ],
)
def test_every_split_gives_the_oracle(ranks, tmp_path, ranks_used, size, split, stage):
    on(
        ranks(ranks_used),
        *PLAIN,
        f"batch.size={size}",
        split,
        f"zero.stage={stage}",
        f"output_dir={tmp_path}",
    ).ok()
    assert_matches(tmp_path, oracle(size))


@pytest.mark.covering(1)
@every_stage
@pytest.mark.parametrize(
    "options",
    [["backward=retain_graph"], ["backward=recompute"], ["backward=retain_graph", "backward.recompute=true"]],
)
def test_backward_options_and_weights_give_the_oracle(ranks, tmp_path, options, stage):
    words = [*PLAIN, *options, "backward.loss_weights.length=0.25", "batch.size=7", "batch.mbs=2"]
    on(ranks(2), *words, f"zero.stage={stage}", f"output_dir={tmp_path}").ok()
    assert_matches(tmp_path, oracle(7, weight=0.25))


@pytest.mark.covering(1)
@every_stage
@pytest.mark.parametrize("words", [["task.val_samples=2"], ["task.val_samples=9", "trainer.eval_samples=2"]])
def test_a_validation_set_smaller_than_the_rank_count(ranks, tmp_path, words, stage):
    on(ranks(3), *PLAIN, "batch.size=6", *words, f"zero.stage={stage}", f"output_dir={tmp_path}").ok()
    assert_matches(tmp_path, oracle(6, val_samples=2))


@pytest.mark.slow
def test_a_data_sets_randomness_depends_on_neither_split_nor_workers(ranks, tmp_path):
    words = [*PLAIN, "task.noisy=true", "batch.size=30"]
    on(ranks(1), *words, f"output_dir={tmp_path}/one").ok()
    on(ranks(2), *words, "batch.mbs=4", "data.workers=2", f"output_dir={tmp_path}/two").ok()
    on(ranks(1), *words, "task.noisy=false", f"output_dir={tmp_path}/calm").ok()
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))
    assert losses(tmp_path / "one")[0] != losses(tmp_path / "calm")[0]


def test_a_skipped_step_uses_up_its_data_and_its_rate(ranks, tmp_path):
    words = [
        *PLAIN,
        "schedule=linear",
        "schedule.warmup_steps=0",
        "task.fault=poison",
        "+task.when={rank:1,pass:2}",
    ]
    on(ranks(2), *words, f"output_dir={tmp_path}").ok()
    assert [line["train/grad_norm"] is None for line in metrics(tmp_path)] == [False, True, False, False]
    assert [line["train/lr"] for line in metrics(tmp_path)] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert (summary(tmp_path)["steps"], summary(tmp_path)["skipped_steps"]) == (4, 1)


def test_a_run_that_only_skips_fails(ranks, tmp_path):
    outcome = on(ranks(2), *PLAIN, "task.fault=poison", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "never finite" in outcome.output
    assert summary(tmp_path)["status"] == "failed"


def test_a_misspelt_loss_name_is_refused(ranks, tmp_path):
    outcome = on(ranks(2), *PLAIN, "backward.loss_weights.lenght=2", f"output_dir={tmp_path}")
    assert outcome.status == 2
    assert "Did you mean 'length'?" in outcome.output


def test_a_metric_may_have_a_count_of_its_own_but_a_misspelt_count_is_refused(ranks, tmp_path):
    def train(extra, all_losses):
        task = ["task._target_=tests.toy.Counted", f"+task.extra={extra}", f"+task.all_losses={all_losses}"]
        return on(ranks(2), *TOY, *task, "trainer.steps=1", f"output_dir={tmp_path}/{extra}")

    train("length", False).ok()
    train("even_start", True).ok()
    by_samples, by_own = (metrics(tmp_path / name)[-1]["val/even_start"] for name in ("length", "even_start"))
    assert by_own == pytest.approx(by_samples / 4) and by_own > 0
    assert "Did you mean 'length'?" in train("lenght", False).output
    assert "Did you mean 'even_start'?" in train("even_strat", True).output
