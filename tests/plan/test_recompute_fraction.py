"""backward.recompute_fraction, and the tools that look for the least that fits."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks import live_tensors
from hydraspeed.engine.model.blocks import blocks_in, fraction_for, recompute
from tests.commands import TOY, here, on, summary, weights
from tests.plan.test_plan import plan

# The weights are small beside what a block keeps of a sample.
DEEP = ["task.width=32", "task.layers=8", "task.context=2048", "batch.size=2", "launch.ranks_per_node=2"]


@given(st.integers(1, 500).flatmap(lambda blocks: st.tuples(st.integers(0, blocks), st.just(blocks))))
def test_a_fraction_stands_for_its_count(pair):
    count, blocks = pair
    assert blocks_in(fraction := fraction_for(count, blocks), blocks) == count and len(str(fraction)) <= 5


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.01, 1), (0.28, 7), (0.5, 13), (1, 25)])
def test_the_first_blocks_run_twice(fraction, count):
    model, ran = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(25))), []
    for number, block in enumerate(model):
        block[0].register_forward_pre_hook(lambda *_, number=number: ran.append(number))
    recompute(model, fraction=fraction)
    model(torch.ones(2)).sum().backward()
    assert ran[25:] == list(reversed(range(count)))


@pytest.mark.slow
def test_it_changes_no_result_and_may_change_on_resuming(ranks, tmp_path):
    words = [*TOY, "task.dropout=0.2", "zero.stage=3", "schedule=constant"]
    on(ranks(2), *words, "trainer.steps=4", f"output_dir={tmp_path / 'plain'}").ok()
    for steps, fraction in ((2, 0.5), (4, 1)):
        own = ["backward=recompute", f"backward.recompute_fraction={fraction}", f"trainer.steps={steps}"]
        on(ranks(2), *words, *own, f"output_dir={tmp_path / 'some'}").ok()
    torch.testing.assert_close(weights(tmp_path / "some"), weights(tmp_path / "plain"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "words", ["backward.recompute_fraction=0.5", "backward=recompute backward.recompute_fraction=2"]
)
def test_refusals(tmp_path, words):
    outcome = here(*TOY, *words.split(), f"output_dir={tmp_path}")
    assert outcome.status != 0 and "backward.recompute_fraction" in outcome.output


@pytest.mark.slow
@pytest.mark.full
def test_plan_finds_the_least_that_fits(ranks, tmp_path):
    def real_peak(blocks):
        own = ["backward=recompute", f"backward.recompute_fraction={blocks / 8}", "trainer.steps=2"]
        own += ["trainer.eval_samples=0", f"output_dir={tmp_path / str(blocks)}"]
        return ranks(2).run(live_tensors.peak_mb, *DEEP, *own)[0]

    [allowance] = re.findall(r"allowance is ([\d,]+) MB", plan(*DEEP, "--memory-gb=9")["notes"][0])
    room = (real_peak(2) + real_peak(3)) / 2
    found = plan(*DEEP, f"--memory-gb={(int(allowance.replace(',', '')) + room) / 0.8 / 1024}")
    fractions = [row["recompute_fraction"] for row in found["rows"]]
    # The real runs were at stage 0, and a higher one may need a block less.
    assert fractions[:2] == [0, 0.37] and not any(fractions[::2]) and min(fractions[1::2]) >= 0.25
    assert f"backward.recompute=true backward.recompute_fraction={min(fractions[1::2])}" in found["command"]


@pytest.mark.full
@pytest.mark.slow
def test_the_full_sweep_finds_the_least_quarter_that_fits_and_tries_deltas(gpus, tmp_path):
    words = [*DEEP, "precision=bf16", "half_weights=true", "zero.stage=1", "trainer.eval_samples=0"]
    [half] = plan(*words, "backward=recompute", "backward.recompute_fraction=0.5")["rows"][3:4]
    limit = f"autotune.memory_limit_mb={half['memory_mb'] * 1.15}"
    on(gpus(2), *words, "autotune=full", limit, f"output_dir={tmp_path}").ok()
    assert "backward.recompute_fraction=0.5" in summary(tmp_path)["best"]["overrides"]
    trials = map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines())
    worked = [set(each["overrides"]) for each in trials if each["status"] == "ok"]
    assert sorted("zero.delta_gather=true" in each for each in worked) == [False, True]
