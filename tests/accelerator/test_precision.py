"""precision=auto."""

import json
from unittest import mock

import pytest
import torch
import yaml

from tests.commands import ROOT, TOY, here, on, weights

pytestmark = pytest.mark.slow
AUTO = [*TOY, "precision=auto", "schedule=constant"]


def stored(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    return config["precision"], config["half_weights"]


def test_a_gpu_gets_bf16_with_half_weights_and_a_cpu_fp32(ranks, gpus, tmp_path):
    ways = {
        "gpu": (gpus(2), [], ["precision=bf16", "half_weights=true"], ("bf16", True)),
        "wide": (gpus(2), ["half_weights=false"], ["precision=bf16"], ("bf16", False)),
        "cpu": (ranks(2), [], ["precision=fp32"], ("fp32", False)),
    }
    for name, (group, given, meant, outcome) in ways.items():
        on(group, *AUTO, *given, "trainer.steps=2", f"output_dir={tmp_path / name}").ok()
        on(group, *AUTO, *meant, "trainer.steps=2", f"output_dir={tmp_path / name}-meant").ok()
        assert stored(tmp_path / name) == outcome
        expected = weights(tmp_path / f"{name}-meant")
        torch.testing.assert_close(weights(tmp_path / name), expected, rtol=0, atol=0)


def test_a_run_keeps_the_outcome_on_other_devices(ranks, gpus, tmp_path):
    for name, groups, outcome in (
        ("a", (gpus, ranks), ("bf16", True)),
        ("b", (ranks, gpus), ("fp32", False)),
    ):
        for steps, group in enumerate(groups, 1):
            output = (
                on(group(2), *AUTO, f"trainer.steps={steps}", f"output_dir={tmp_path / name}").ok().output
            )
            assert stored(tmp_path / name) == outcome and f"computed in {outcome[0]}" in output
    assert "15 times as long" in " ".join(output.split())


def test_one_gpu_without_bf16_decides_for_all(gpus, tmp_path):
    def work():
        with mock.patch("torch.cuda.is_bf16_supported", return_value=torch.distributed.get_rank() == 0):
            here(*AUTO, "trainer.steps=1", f"output_dir={tmp_path}").ok()

    gpus(2).run(work)
    assert stored(tmp_path) == ("fp32", False)


@pytest.mark.full
def test_the_tools_take_it(gpus, tmp_path):
    tuned = [*AUTO, "batch.size=4", "autotune.max_mbs=1"]
    for steps in (1, 2):
        output = (
            on(gpus(2), *tuned, "batch.mbs=auto", f"trainer.steps={steps}", f"output_dir={tmp_path}")
            .ok()
            .output
        )
        assert ("batch.mbs=auto" in output) == (steps == 1)
    assert stored(tmp_path) == ("bf16", True)
    assert "bf16" in on(gpus(2), "verify", *AUTO).ok().output
    on(gpus(2), "eval", tmp_path, "precision=auto").ok()


def test_deltas_are_refused_where_it_means_fp32(ranks, tmp_path):
    outcome = on(ranks(2), *AUTO, "zero.stage=1", "zero.delta_gather=true", f"output_dir={tmp_path}")
    assert outcome.status != 0 and "precision=auto means fp32" in outcome.output


def test_the_full_sweep_skips_deltas_where_it_means_fp32(ranks, tmp_path):
    words = ["autotune=full", "zero.stage=1", "backward.recompute=false", "batch.size=2"]
    on(ranks(2), *AUTO, *words, f"output_dir={tmp_path}").ok()
    plain, deltas = map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines())
    assert (plain["status"], deltas["status"]) == ("ok", "skipped") and "means fp32" in deltas["reason"]


@pytest.mark.full
def test_plan_goes_by_the_type_of_gpu():
    def bytes_sent(*words):
        output = here("plan", "--json", *TOY, "launch=slurm", *words).ok().output
        return json.loads(output[output.index("{\n") :])["rows"][2]["bytes_sent"]

    new, old = (bytes_sent("precision=auto", f"launch.gpus_per_node={kind}:2") for kind in ("h100", "v100"))
    assert old == 2 * new


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "conf" / "experiment").iterdir()))
def test_the_recipes_have_it(recipe):
    assert "\nprecision: auto\n" in here(f"experiment={recipe}", "--cfg", "job").ok().output
