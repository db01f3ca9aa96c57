"""Whole sweeps. Those that kill a rank launch their own."""

import math
import shlex
import signal
from collections import Counter
from unittest import mock

import pytest
import yaml

from hydraspeed.autotune import timing, trial
from tests.commands import TOY, Process, here, metrics, on, snapshot, summary, trials, wait_for

GRID = [*TOY, "--multirun", "autotune=grid", "batch.size=24"]
# Larger passes are clearly faster, whatever else the machine is doing.
STEEP = "task.seconds=[0.01,0,0]"


def statuses(folder):
    return {line["mbs"]: line["status"] for line in trials(folder)}


@pytest.mark.slow
def test_grid_finds_a_winner_whose_command_and_overlay_train(ranks, tmp_path):
    folder = tmp_path / "my sweep, é=1"
    outcome = on(ranks(2), "comm=fp16", *GRID, "task.seconds=[0.004,0,0.00025]", f"output_dir={folder}").ok()
    assert [(line["mbs"], line["gas"], line["batch_size"]) for line in trials(folder)] == [
        (mbs, 12 // mbs, 24) for mbs in (1, 2, 3, 4, 6, 12)
    ]
    best = summary(folder)["best"]
    assert best in trials(folder)
    assert best["mbs"] in (2, 3, 4, 6)
    assert "4..5" in outcome.output
    assert shlex.split(summary(folder)["command"])[3:] == outcome.printed_command()
    on(ranks(2), *outcome.printed_command(), "trainer.steps=2", f"output_dir={tmp_path}/run").ok()
    assert {key: summary(tmp_path / "run")[key] for key in ("mbs", "batch_size", "comm_dtype")} == {
        "mbs": best["mbs"],
        "batch_size": 24,
        "comm_dtype": "fp16",
    }
    config = yaml.safe_load(here("--config-dir", folder, "experiment=best", "--cfg", "job").ok().output)
    assert config["batch"] == {
        "size": 24,
        "mbs": best["mbs"],
        "gas": None,
        "group_size": None,
        "balance": True,
    }

    before = snapshot(folder)
    assert (
        "already finished"
        in on(ranks(2), "comm=fp16", *GRID, "task.seconds=[0.004,0,0.00025]", f"output_dir={folder}")
        .ok()
        .output
    )
    assert snapshot(folder) == before


@pytest.mark.slow
def test_a_huge_gas_is_estimated_from_a_few_passes(ranks, tmp_path):
    words = [*GRID, "batch.size=4000", "autotune.max_mbs=1", STEEP, f"task.trace={tmp_path}/trace"]
    on(ranks(2), *words, f"output_dir={tmp_path}/out").ok()
    assert len((tmp_path / "trace").read_text().splitlines()) < 1000
    # Two ranks that each sleep for 10 ms in a pass cannot exceed 200 samples a second.
    assert 30 < summary(tmp_path / "out")["best"]["samples_per_s"] <= 200


def test_a_short_step_runs_all_its_passes(ranks, tmp_path):
    def sweep():
        # Every step counts as short, and three timed ones are enough, however busy the machine is.
        with (
            mock.patch.object(trial, "LONGEST_S", math.inf),
            mock.patch.multiple(timing, _SHORTEST_S=0, _AMPLE_S=math.inf, _WANTED_ERROR=math.inf),
        ):
            here(
                *GRID, "autotune.max_mbs=1", f"task.trace={tmp_path}/trace", f"output_dir={tmp_path}/out"
            ).ok()

    ranks(2).run(sweep)
    warm_up, whole = 2 * 8, 12
    measuring, rehearsal = warm_up + 3 * whole, warm_up + whole
    assert len((tmp_path / "trace").read_text().splitlines()) == 2 * (measuring + rehearsal)


@pytest.mark.slow
def test_out_of_memory_on_one_rank_keeps_the_group_and_skips_larger_sizes(ranks, tmp_path):
    fault = ["task.fault=oom", "+task.when={rank:1,from_size:100}", "batch.size=1024", "autotune.min_mbs=60"]
    outcome = on(ranks(2), *GRID, *fault, f"output_dir={tmp_path}").ok()
    assert statuses(tmp_path) == {60: "ok", 64: "ok", 74: "ok", 86: "ok", 103: "oom"} | dict.fromkeys(
        [128, 171, 256, 512], "skipped"
    )
    assert "above mbs 103, which ran out of memory" in outcome.output


@pytest.fixture
def fresh_ranks(ranks):
    """Warm ranks hold what earlier tests have imported, which counts against a memory limit."""
    ranks(2).close()


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.usefixtures("fresh_ranks")
def test_the_plan_rules_a_size_out_and_the_winner_fits(ranks, tmp_path):
    words = [*GRID, "task.mb_per_sample=20", "task.seconds=[0.03,0,0]", "batch.size=12", "autotune.min_mbs=2"]
    on(ranks(2), *words, "autotune.max_mbs=2", f"output_dir={tmp_path}/probe").ok()
    limit = trials(tmp_path / "probe")[0]["peak_memory_mb"] + 50
    words += [f"autotune.memory_limit_mb={limit}", "autotune.then_train=true", "trainer.steps=3"]
    on(ranks(2), *words, f"output_dir={tmp_path}/out").ok()
    assert statuses(tmp_path / "out") == {2: "ok", 3: "ok", 6: "skipped"}
    assert "predicted by the plan" in trials(tmp_path / "out")[-1]["reason"]
    assert summary(tmp_path / "out" / "train")["mbs"] == summary(tmp_path / "out")["best"]["mbs"]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_ranks")
def test_a_trial_far_above_the_limit_never_gets_its_memory(ranks, tmp_path):
    fault = [
        "task.fault=hog",
        "+task.when={rank:1,from_size:2}",
        "batch.size=4",
        "autotune.memory_limit_mb=800",
    ]
    on(ranks(2), *GRID, *fault, f"output_dir={tmp_path}").ok()
    assert statuses(tmp_path) == {1: "ok", 2: "oom"}
    assert "allocate" in trials(tmp_path)[1]["reason"]


@pytest.mark.full
@pytest.mark.slow
def test_when_even_size_one_does_not_fit(ranks, tmp_path):
    outcome = on(ranks(2), *GRID, "autotune.memory_limit_mb=10", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "above the memory limit of 10 MB" in outcome.output
    assert "backward=recompute" in outcome.output
    assert Counter(statuses(tmp_path).values()) == {"oom": 1, "skipped": 5}
    assert (summary(tmp_path)["status"], summary(tmp_path)["best"]) == ("failed", None)


def test_a_fault_common_to_all_trials_stops_the_sweep_early(ranks, tmp_path):
    outcome = on(ranks(2), *GRID, "task.fault=raise", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "a typo" in outcome.output
    assert Counter(statuses(tmp_path).values()) == {"failed": 3, "skipped": 3}


def test_a_swept_wire_type_is_a_dimension_and_must_be_accurate(ranks, tmp_path):
    words = [*GRID, "batch.size=4", "comm=bf16,fp16", "autotune.max_gradient_error=1e-3", STEEP]
    on(ranks(2), *words, f"output_dir={tmp_path}").ok()
    assert [(line["overrides"][0], line["status"]) for line in trials(tmp_path)] == [
        ("comm=bf16", "inaccurate"),
        ("comm=bf16", "skipped"),
        ("comm=fp16", "ok"),
        ("comm=fp16", "ok"),
    ]
    config = yaml.safe_load(here("--config-dir", tmp_path, "experiment=best", "--cfg", "job").ok().output)
    assert config["comm"]["dtype"] == "fp16"


@pytest.mark.slow
def test_capped_lets_the_batch_shrink_under_the_cap(ranks, tmp_path):
    words = [*TOY, "autotune=capped", "batch.size=128", "autotune.max_mbs=32", "autotune.count=8"]
    on(ranks(2), *words, f"output_dir={tmp_path}").ok()
    assert [(line["mbs"], line["batch_size"]) for line in trials(tmp_path)] == [
        (16, 128),
        (18, 108),
        (20, 120),
        (32, 128),
    ]


@pytest.mark.full
@pytest.mark.slow
def test_full_recomputes_only_if_memory_is_short(ranks, tmp_path):
    on(ranks(2), *TOY, "autotune=full", "batch.size=4", STEEP, f"output_dir={tmp_path}").ok()
    thrifty = [line for line in trials(tmp_path) if "backward.recompute=true" in line["overrides"]]
    assert {line["status"] for line in thrifty} == {"skipped"}
    assert "backward.recompute=false" in summary(tmp_path)["command"]


@pytest.mark.slow
def test_batch_norm_is_tuned_only_within_its_groups(ranks, tmp_path):
    words = [*GRID, "batch.size=12", "task.batch_norm=true", f"output_dir={tmp_path}"]
    outcome = on(ranks(2), *words)
    assert (outcome.status, "BatchNorm" in outcome.output) == (2, True)
    on(ranks(2), *words, "batch.group_size=3").ok()
    assert [(line["mbs"], line["gas"]) for line in trials(tmp_path)] == [(3, 2)]


@pytest.mark.slow
def test_auto_tunes_once_and_changes_no_result(ranks, tmp_path):
    def train(name, *more):
        return on(
            ranks(2), *TOY, "trainer.steps=3", "batch.size=8", STEEP, *more, f"output_dir={tmp_path / name}"
        ).ok()

    assert "from the cache" not in train("first", "batch.mbs=auto").output
    assert "from the cache" in train("second", "batch.mbs=auto", "optim.lr=0.1").output
    assert "from the cache" not in train("other", "batch.mbs=auto", "comm=bf16").output
    train("fixed", "batch.mbs=4")
    assert summary(tmp_path / "first")["mbs"] == summary(tmp_path / "second")["mbs"] == 4
    assert not trials(tmp_path / "second" / "tuning")
    assert metrics(tmp_path / "first")[-1]["val/loss"] == metrics(tmp_path / "fixed")[-1]["val/loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "when", "expected", "cause"),
    [
        ("SIGKILL", "from_size:2", ["ok", "oom", "skipped"], "SIGKILL"),
        ("oom_in_exchange", "size:2", ["ok", "oom", "skipped"], "allocate memory"),
        pytest.param("SIGSEGV", "size:2", ["ok", "failed", "ok"], "SIGSEGV", marks=pytest.mark.full),
        ("hang", "size:2", ["ok", "timeout", "ok"], "trial_timeout_s"),
    ],
)
def test_a_trial_that_takes_its_ranks_down_is_recorded_and_the_search_goes_on(
    tmp_path, fault, when, expected, cause
):
    words = [
        *GRID,
        "batch.size=8",
        "comm=fp16",
        f"task.fault={fault}",
        f"+task.when={{rank:1,{when}}}",
        f"task.trace={tmp_path}/trace",
    ]
    here(*words, "autotune.trial_timeout_s=6", f"output_dir={tmp_path}/out").ok()
    assert list(statuses(tmp_path / "out").values()) == expected
    fatal = trials(tmp_path / "out")[1]
    assert cause in fatal["reason"]
    assert (tmp_path / "out" / fatal["log"]).exists()
    processes = {line.split()[0] for line in (tmp_path / "trace").read_text().splitlines()}
    assert len(processes) == 4, "one group before the fault, and one after it"


@pytest.mark.slow
def test_a_killed_sweep_goes_on_without_repeating_a_trial(ranks, tmp_path):
    trace, folder = tmp_path / "trace", tmp_path / "out"
    words = [*GRID, STEEP, f"task.trace={trace}", f"output_dir={folder}"]
    with Process(*words) as sweep:
        wait_for(lambda: len(trials(folder)) >= 3)
        sweep.process.send_signal(signal.SIGKILL)
    finished = trials(folder)
    trace.unlink()

    before, refused = snapshot(folder), on(ranks(2), *words, "comm=fp16")
    assert refused.status == 2
    assert "comm.dtype" in refused.output
    assert snapshot(folder) == before

    on(ranks(2), *words).ok()
    assert trials(folder)[:3] == finished[:3]
    assert not {line.split()[2] for line in trace.read_text().splitlines()} & {"1", "2", "3"}
    assert summary(folder)["best"]["mbs"] == 12


def test_the_winner_keeps_the_users_recipe_and_settings(ranks, tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults:\n  - override /task: toy\nbatch: {size: 2, gas: 7}\nseed: 5\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    folders = [*TOY[:2], "--config-dir", tmp_path]
    words = [*folders, "experiment=mine", "autotune=grid", "optim=adam,sgd", "optim.lr=1e-4"]
    printed = on(ranks(2), *words, f"output_dir={tmp_path}/out").ok().printed_command()
    config = yaml.safe_load(here(*printed, "--cfg", "job").ok().output)
    assert (config["optim"]["lr"], config["batch"]["gas"], config["seed"]) == (1e-4, None, 5)
    overlaid = here(*folders, "--config-dir", tmp_path / "out", "experiment=best", "--cfg", "job").ok().output
    for key in ("seed", "task", "batch"):
        assert yaml.safe_load(overlaid)[key] == config[key]
    assert yaml.safe_load(overlaid)["optim"]["_target_"] == config["optim"]["_target_"]
