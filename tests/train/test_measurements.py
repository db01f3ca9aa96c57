"""Each loss's gradient, PCGrad, and the other figures of a logged step."""

import json
import re
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.data.order import Order
from hydraspeed.train.conflict import pcgrad
from tests.commands import TOY, metrics, on, weights
from tests.engine.oracle import STAGES
from tests.toy import Rivals
from tests.train.test_accumulation import PLAIN, STEPS

RIVALS = [*PLAIN, "task._target_=tests.toy.Rivals", "batch.size=12", "backward.loss_weights.shorter=0.5"]


def projected_sum(gradients):
    total = 0
    for own in gradients:
        projected = own.clone()
        for other in (other for other in gradients if other is not own):
            if projected @ other < 0:
                projected -= projected @ other / (other @ other) * other
        total = total + projected
    return total


def oracle(project):
    task = Rivals()
    torch.manual_seed(0)
    model, data, order, lines = task.build_model(), task.build_dataset("train"), Order(50, 0), []
    parameters = list(model.parameters())
    for step in range(STEPS):
        batch = task.collate([data[order[step * 12 + offset].number] for offset in range(12)])
        divisors, flat = {"length": 12, "shorter": 24, "token": task.counts(batch)["token"]}, {}
        for name, total in sorted(task.losses(model, batch).items()):
            parts = torch.autograd.grad(
                total / divisors[name], parameters, retain_graph=True, materialize_grads=True
            )
            flat[name] = torch.cat([part.to_dense().flatten() for part in parts])
        update = projected_sum(list(flat.values())) if project else sum(flat.values())
        line = {f"grad/norm/{name}": each.norm().item() for name, each in flat.items()}
        for a, b in combinations(flat, 2):
            line[f"grad/cosine/{a}/{b}"] = torch.cosine_similarity(flat[a], flat[b], 0).item()
        lines.append(line | {"train/grad_norm": update.norm().item()})
        vector = torch.nn.utils.parameters_to_vector(parameters).detach()
        torch.nn.utils.vector_to_parameters(vector - 0.1 * update / max(1, update.norm()), parameters)
    return lines, dict(model.state_dict())


@pytest.mark.covering(1)
@pytest.mark.parametrize("option", [pytest.param("retain_graph", marks=pytest.mark.slow), "pcgrad"])
@pytest.mark.parametrize(
    ("size", "gas", "stage"), [(1, 1, 0), (1, 3, 0), (2, 1, 0), *((2, 3, stage) for stage in STAGES)]
)
def test_norms_cosines_and_the_update_equal_plain_pytorch(ranks, tmp_path, size, gas, stage, option):
    on(
        ranks(size),
        *RIVALS,
        f"backward={option}",
        f"batch.gas={gas}",
        f"zero.stage={stage}",
        f"output_dir={tmp_path}",
    ).ok()
    lines, state = oracle(project=option == "pcgrad")
    assert min(line["grad/cosine/length/shorter"] for line in lines) < -0.3, "the losses must conflict"
    for line, wanted in zip(metrics(tmp_path), lines, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights(tmp_path), state, rtol=1e-4, atol=1e-5)


def test_pcgrad_acts_on_steps_that_are_not_logged_and_under_a_loss_scale(ranks, tmp_path):
    on(ranks(2), *RIVALS, "backward=pcgrad", "trainer.log_every=100", f"output_dir={tmp_path}/quiet").ok()
    lines, state = oracle(project=True)
    torch.testing.assert_close(weights(tmp_path / "quiet"), state, rtol=1e-4, atol=1e-5)
    on(ranks(2), *RIVALS, "backward=pcgrad", "precision=fp16", f"output_dir={tmp_path}/half").ok()
    first = metrics(tmp_path / "half")[0]
    assert first["grad/norm/token"] == pytest.approx(lines[0]["grad/norm/token"], rel=1e-2)
    assert first["train/loss_scale"] == 2**16


@given(st.integers(1, 5), st.integers(0, 1000))
def test_pcgrad_on_coefficients_equals_pcgrad_on_vectors(count, seed):
    gradients = torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    coefficients = torch.tensor(pcgrad((gradients @ gradients.T).tolist()), dtype=torch.float64)
    torch.testing.assert_close(coefficients @ gradients, projected_sum(list(gradients)))


def test_a_logged_step_says_where_its_time_went(ranks, tmp_path):
    slow = [
        "task.fault=dawdle",
        "+task.when={rank:1}",
        "comm=bf16",
        "trainer.profile=true",
        "trainer.steps=6",
    ]
    on(ranks(2), *PLAIN, *slow, f"output_dir={tmp_path}").ok()
    first, *later = metrics(tmp_path)
    line = later[-1]
    phases = [line[f"time/{name}_ms"] for name in ("data", "forward", "backward", "exchange", "optimizer")]
    assert min(phases) > 0
    assert sum(phases) <= line["time/step_ms"]
    assert (line["perf/slowest_rank"], line["time/forward_ms"] >= 150) == (1, True)
    assert line["perf/tokens_per_s"] > 10 * line["perf/samples_per_s"]
    assert 1e-4 < first["comm/rel_error"] < 8e-3
    assert not any("comm/rel_error" in each or "grad/norm/token" in each for each in later)
    for rank in range(2):
        events = json.loads((tmp_path / "logs" / f"trace-rank-{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name", "").startswith("ProfilerStep") for event in events) == 3


def test_a_speed_below_one_sample_a_second_keeps_its_digits(ranks, tmp_path):
    words = [*TOY, "batch.size=1", "trainer.steps=1", "task.seconds=[1.2,0,0]", f"output_dir={tmp_path}"]
    printed = re.findall(r"(\S+) samples/s", on(ranks(1), *words).ok().output)
    speed = metrics(tmp_path)[0]["perf/samples_per_s"]
    assert [float(each) for each in printed] == pytest.approx([speed, speed], rel=0.01)


def test_one_rank_says_that_it_sends_nothing(ranks, tmp_path):
    outcome = on(ranks(1), *TOY, "comm=fp16", "trainer.steps=1", f"output_dir={tmp_path}").ok()
    assert "nothing is sent or rounded" in outcome.output
    assert (metrics(tmp_path)[0]["comm/bytes"], metrics(tmp_path)[0]["comm/rel_error"]) == (0, 0)
