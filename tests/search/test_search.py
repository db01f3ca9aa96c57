"""`search=halving`, as a command."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.commands import TOY, Process, here, metrics, on, run, snapshot, summary, weights
from tests.toy import Toy
from tests.tracking.wandb_files import wandb_runs


class Trial(Toy):
    """Each validation changes its loss. `fate` strikes after step `at`, and the steps are noted in `steps`."""

    def __init__(self, steps=None, fate=None, at=None):
        super().__init__(dropout=0.1)
        self.steps, self.fate, self.at = steps, fate, at

    def losses(self, model, batch, run):
        factor = run.state.get("factor", 1.0)
        return {name: each * factor for name, each in super().losses(model, batch).items()}

    def metrics(self, model, batch, run):
        run.state["factor"] = run.state.get("factor", 1.0) * 0.999
        return {}

    def after_step(self, model, run):
        if self.steps and os.environ.get("RANK", "0") == "0":
            with Path(self.steps).open("a") as file:
                print(run.step, file=file)
        if run.step == self.at and self.fate == "crash":
            raise KeyError("a crash")
        if run.step == self.at and self.fate == "diverge":
            model.length.weight.fill_(float("nan"))
        if run.step == self.at and self.fate == "interrupt" and not Path(f"{self.steps}.once").exists():
            Path(f"{self.steps}.once").touch()
            os.killpg(os.getpgid(int(Path(f"{self.steps}.pid").read_text())), signal.SIGINT)


TASK = [*TOY[:2], "task=bare", f"task._target_={__name__}.Trial", "trainer.steps=9"]
SEARCH = [*TASK, "search=halving"]
RATES = "optim.lr=1e-4,1e-3,1e-2"


def steps_of(folder):
    return [summary(job)["steps"] for job in sorted(folder.glob("[0-9]"))]


@pytest.mark.slow
def test_the_winner_is_bit_for_bit_the_run_alone_and_no_step_is_repeated(ranks, tmp_path):
    words = [*TASK, "trainer.steps=12", "trainer.eval_every=5", "zero.stage=2", "checkpoint.best=true"]
    swept = [RATES, "optim.weight_decay=0,0.1,1", f"+task.steps={tmp_path}/steps"]
    on(ranks(2), *words, "search=halving", *swept, f"output_dir={(folder := tmp_path / 'search')}").ok()
    assert Counter(steps_of(folder)) == {3: 6, 6: 2, 12: 1}
    assert len((tmp_path / "steps").read_text().split()) == sum(steps_of(folder))
    first_rung = [metrics(folder / str(job))[1]["val/loss"] for job in range(9)]
    promoted = [job for job, steps in enumerate(steps_of(folder)) if steps > 3]
    assert promoted == sorted(sorted(range(9), key=first_rung.__getitem__)[:3])

    best = summary(folder)["best"]
    on(ranks(2), *words, *best["overrides"], f"output_dir={(alone := tmp_path / 'alone')}").ok()
    torch.testing.assert_close(weights(folder / best["folder"]), weights(alone), rtol=0, atol=0)
    assert (best["step"], best["value"]) == (summary(alone)["best_step"], summary(alone)["best_value"])


def test_trials_that_crash_or_diverge_lose_and_the_next_best_goes_on(tmp_path):
    """They are alike up to the first rung, so each is promoted when the one before has lost."""
    words = [*SEARCH, "launch=debug", "+task.at=9", "+task.fate=crash,diverge,null", f"output_dir={tmp_path}"]
    here(*words).ok()
    ranked = {job["folder"]: job["status"] for each in summary(tmp_path)["ranking"] for job in each["jobs"]}
    assert ranked == {"2": "done", "0": "failed", "1": "diverged"}
    assert summary(tmp_path)["best"]["overrides"] == ["+task.fate=null"]
    assert "Job " not in here(*words).ok().output


def test_the_validation_loss_breaks_a_tie(tmp_path):
    words = [*TOY, "launch=debug", "trainer.steps=6", "trainer.monitor=val/even_start", "optim.lr=0,0.01"]
    here(*words, "search=halving", f"output_dir={tmp_path}").ok()
    assert summary(tmp_path)["best"]["overrides"] == ["optim.lr=0.01"]


def test_if_all_fail_so_does_the_search_and_the_command_tries_them_again(tmp_path):
    words = [*SEARCH, "launch=debug", "+task.at=1", "+task.fate=crash", "seed=0,1", f"output_dir={tmp_path}"]
    for _ in range(2):
        outcome = here(*words)
        assert (outcome.status, outcome.output.count("failed: KeyError")) == (1, 2)
    assert (summary(tmp_path)["status"], summary(tmp_path)["best"]) == ("failed", None)


def test_seeds_go_on_together_and_another_search_is_refused_there(tmp_path):
    words = [*SEARCH, "launch=debug", "optim.lr=tag(log,interval(1e-4,1e-2))", "search.trials=2", "seed=3,4"]
    here(*words, f"output_dir={tmp_path}").ok()
    assert steps_of(tmp_path) in ([9, 9, 4, 4], [4, 4, 9, 9])
    before = snapshot(tmp_path)
    for change in ("search.factor=2", "search.trials=3", "trainer.steps=90", "batch.size=5", "seed=3,5"):
        outcome = here(*words, change, f"output_dir={tmp_path}")
        assert (outcome.status, "was left as it is" in outcome.output) == (2, True), outcome.output
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["search=halving"], "needs settings to choose among"),
        (["search=halving", "optim.lr=0.1,0.1"], "needs settings to choose among"),
        (["search=halving", RATES, "search.factor=1"], "search.factor"),
        (["search=halving", RATES, "trainer.eval_samples=0"], "needs validation"),
        (["search=halving", "trainer.monitor_mode=min,max"], "cannot vary"),
        (["search=halving", "launch.env.HF_TOKEN=hush,shush"], "hold secrets"),
        (["search=halving", "autotune=grid", RATES], "autotune"),
        (["search=halving", "optim.lr=0.1,-1"], "optim"),
        (["search.factor=2"], "needs search=halving"),
        (["-m", RATES, "search.method=halving"], "needs the sweeper"),
    ],
)
def test_a_search_that_cannot_be_is_refused_before_it_writes(tmp_path, words, cause):
    outcome = here(*TASK, "launch=debug", *words, f"output_dir={tmp_path}/out")
    assert (outcome.status, cause in outcome.output, list(tmp_path.iterdir())) == (2, True, []), (
        outcome.output
    )


@pytest.mark.slow
def test_after_ctrl_c_the_printed_command_goes_on_and_wandb_has_it_all(tmp_path):
    steps, folder = tmp_path / "steps", tmp_path / "search"
    words = [*SEARCH, RATES, "launch.ranks_per_node=1", "wandb.mode=offline", "trainer.steps=200"]
    words += [f"+task.steps={steps}", "+task.fate=interrupt", "+task.at=101", f"output_dir={folder}"]
    with Process(*words) as command:
        Path(f"{steps}.pid").write_text(str(command.process.pid))
        outcome = command.finish()
    assert (outcome.status, summary(folder)["status"]) == (130, "stopped"), outcome.output
    assert "not all jobs have finished" in here("export", folder, tmp_path / "out").output
    run(*outcome.printed_command(-1)).ok()
    assert sorted(steps_of(folder)) == [100, 100, 200]
    assert len(steps.read_text().split()) == 400

    [search] = wandb_runs(folder)
    trials = [each for job in "012" for each in wandb_runs(folder / job)]
    assert len({each.of_type("run")[0]["run_group"] for each in (search, *trials)}) == 1
    assert len({each.id for each in trials}) == 3
    tables = {path.name.partition("_")[0] for path in folder.glob("wandb/*/files/media/table/search/*")}
    assert tables == {"trials", "curves", "optim.lr"}
