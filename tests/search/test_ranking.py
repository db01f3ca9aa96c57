"""A multirun's winner, and the commands that take it."""

import json
import statistics

import pytest
import torch

from tests.commands import TOY, here, metrics, on, snapshot, summary, weights

RUN = [*TOY, "trainer.steps=4", "launch=debug"]


def losses_of(folder):
    return [line["val/loss"] for line in metrics(folder) if "val/loss" in line]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    return folder, here(*RUN, "-m", "optim.lr=1e-4,0.05", "seed=0,1", f"output_dir={folder}").ok().output


def test_seeds_are_ranked_together_and_the_best_of_the_best_setting_wins(grid):
    folder, output = grid
    values = [losses_of(folder / str(job))[-1] for job in range(4)]
    first, second = summary(folder)["ranking"]
    assert (first["overrides"], second["overrides"]) == (["optim.lr=0.05"], ["optim.lr=0.0001"])
    assert (first["mean"], first["std"]) == pytest.approx(
        (statistics.mean(values[2:]), statistics.stdev(values[2:]))
    )
    job = values.index(min(values[2:]))
    overrides = ["optim.lr=0.05", f"seed={job - 2}"]
    assert summary(folder)["best"] == {
        "folder": str(job),
        "overrides": overrides,
        "value": values[job],
        "step": 4,
    }
    assert f"{first['mean']:#.5g} ± {first['std']:.2g}" in output
    assert f"Winner: job {job}" in output


def test_export_eval_and_init_path_take_the_winner(grid, tmp_path):
    folder, best = grid[0], summary(grid[0])["best"]
    expected = weights(folder / best["folder"])
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=0)
    assert " ".join(best["overrides"]) in here("export", folder, folder / "exported").output
    here("eval", folder, "launch=debug").ok()
    scores = json.loads((folder / best["folder"] / "eval/val.json").read_text())
    assert scores["val/loss"] == pytest.approx(best["value"])
    here(*RUN, "optim.lr=0", f"init.path={folder}", f"output_dir={tmp_path}").ok()
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=0)


def test_a_run_and_a_multirun_do_not_share_a_folder(grid):
    before = snapshot(grid[0])
    assert "holds a multirun, not a run" in here(*RUN, f"output_dir={grid[0]}").output
    assert "holds a run, not a multirun" in here(*RUN, "-m", "seed=0,1", f"output_dir={grid[0]}/0").output
    assert snapshot(grid[0]) == before


def test_a_job_is_ranked_where_it_is_and_as_what_it_was(tmp_path):
    assert (
        "cannot depend on a swept key"
        in here(*RUN, "-m", "seed=1,2", f"output_dir={tmp_path}/${{seed}}").output
    )
    assert not list(tmp_path.iterdir())
    here(*RUN, "-m", "comm=fp16,fp32", f"output_dir={tmp_path}").ok()
    assert (
        "has finished with comm=fp16" in here(*RUN, "-m", "comm=fp32,fp16", f"output_dir={tmp_path}").output
    )


def test_a_users_summary_is_left_alone(tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    assert "is in the way" in here(*RUN, "-m", "seed=0,1", f"output_dir={tmp_path}").output
    assert snapshot(tmp_path) == {tmp_path / "summary.json": b"{}"}


def test_with_the_best_checkpoint_kept_that_is_what_is_ranked_and_exported(ranks, tmp_path):
    """The highest loss is an early one, and that of the lower rate."""
    words = [
        *TOY,
        "trainer.steps=3",
        "trainer.eval_every=1",
        "checkpoint.best=true",
        "trainer.monitor_mode=max",
    ]
    on(ranks(2), *words, "-m", "optim.lr=0.01,0.001", f"output_dir={tmp_path}").ok()
    best = summary(tmp_path)["best"]
    assert (best["folder"], best["step"], best["value"]) == ("1", 1, max(losses_of(tmp_path / "1")))
    assert "after step 1 " in here("export", tmp_path, tmp_path / "out").ok().output
    assert "after step 3 " in here("export", tmp_path, tmp_path / "out", "--checkpoint", "last").ok().output


def test_a_job_that_fails_is_ranked_last(tmp_path):
    assert here(*RUN, "-m", "task.fault=raise,null", f"output_dir={tmp_path}").status == 1
    ranked = [(job["folder"], job["status"]) for each in summary(tmp_path)["ranking"] for job in each["jobs"]]
    assert (ranked, summary(tmp_path)["best"]["folder"]) == ([("1", "done"), ("0", "failed")], "1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["seed=0,1", "trainer.eval_samples=0"], "no job had a validation"),
        (["trainer.monitor=val/loss,val/even_start"], "cannot be compared"),
    ],
)
def test_without_values_to_compare_there_is_no_winner(tmp_path, words, cause):
    assert cause in here(*RUN, "-m", *words, f"output_dir={tmp_path}").ok().output
    assert summary(tmp_path)["best"] is None
    assert cause in here("export", tmp_path, tmp_path / "out").output
