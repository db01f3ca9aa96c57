"""A run's length, its best step, its patience and its task's state, and that an interruption changes none of them."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.train.monitor import Monitor
from hydraspeed.train.run_length import RunLength
from hydraspeed.train.saved import saved_steps
from tests.commands import assert_same_run, here, metrics, on, run, summary, weights
from tests.covering import in_full
from tests.experiments import Classifier, Scripted, command, tower

SCORES = "[1,5,nan,7,7,2,3,9,9,9]"
WATCHED = [
    "trainer.monitor=val/score",
    "trainer.monitor_mode=max",
    "trainer.eval_every=1",
    "trainer.steps=10",
]


@given(st.integers(1, 5000), st.integers(1, 10**9), st.integers(1, 4096), st.integers(-99, 0))
def test_epochs_are_rounded_up_to_a_whole_step(hundredths, length, size, origin):
    run_length = RunLength(SimpleNamespace(epochs=hundredths / 100, tokens=None), size, length, origin)
    assert (
        100 * run_length.samples_after(run_length.steps - 1)
        < hundredths * length
        <= 100 * run_length.samples_after(run_length.steps)
    )
    assert run_length.epochs_after(run_length.steps) >= hundredths / 100


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, math.nan, math.inf, -math.inf])), st.sampled_from([min, max]))
def test_the_best_is_the_first_finite_extreme(values, extreme):
    monitor = Monitor("val/score", extreme.__name__)
    for step, value in enumerate(values, 1):
        monitor.observe(step, value)
    best = extreme(filter(math.isfinite, values), default=None)
    assert (monitor.best_value, monitor.best_step) == (best, None if best is None else values.index(best) + 1)
    assert monitor.validations_since_best == len(values) - (monitor.best_step or 0)


def test_epochs_and_what_the_task_sees_of_the_run(ranks, tmp_path):
    words = command(Scripted, tmp_path, "trainer.epochs=1.1")
    on(ranks(2), *words).ok()
    found = [
        [line[key] for key in ("step", "steps", "epoch", "train/epoch", "total", "rank")]
        for line in metrics(tmp_path)
    ]
    assert found == [[step, 5, step // 5, step / 4, sum(range(step + 1)), 0.5] for step in range(1, 6)]
    assert "already finished" in on(ranks(2), *words).ok().output
    on(ranks(2), *command(Scripted, tmp_path, "trainer.epochs=2")).ok()
    assert summary(tmp_path)["steps"] == 8
    assert "Leave one of the two out" in here(*words, "trainer.steps=3").output


@pytest.mark.parametrize(("size", "stage"), [(2, 2), (3, 3), pytest.param(2, 0, marks=pytest.mark.slow)])
def test_state_and_edits_are_those_of_one_rank(ranks, tmp_path, size, stage):
    for name, group, how in (("one", ranks(1), 0), ("more", ranks(size), stage)):
        on(
            group,
            *command(Scripted, tmp_path / name, "trainer.steps=4", "ema.decay=0.5", f"zero.stage={how}"),
        ).ok()
    torch.testing.assert_close(weights(tmp_path / "more"), weights(tmp_path / "one"))
    one, more = ([line["bias"] for line in metrics(tmp_path / name)] for name in ("one", "more"))
    assert more == pytest.approx(one, abs=1e-6)


def test_any_rank_may_stop_the_run_which_is_then_validated_saved_and_done(ranks, tmp_path):
    words = command(Scripted, tmp_path, stop_at=3)
    assert "run.stop()" in on(ranks(2), *words).ok().output
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"], list(saved_steps(tmp_path))) == (
        "done",
        3,
        [3],
    )
    assert "val/loss" in metrics(tmp_path)[-1]
    (tmp_path / "summary.json").unlink()  # As after a kill just before it was written.
    on(ranks(2), *words).ok()
    assert summary(tmp_path)["steps"] == 3


def course_of(folder):
    keys = ("status", "steps", "best_step", "best_value", "metrics", "ended_by")
    return (
        [summary(folder)[key] for key in keys],
        [line["total"] for line in metrics(folder)],
        list(saved_steps(folder)),
    )


def patient(folder, *more, **arguments):
    settings = [
        "trainer.patience=3",
        "checkpoint.best=true",
        "checkpoint.keep=1",
        "checkpoint.every=3",
        "ema.decay=0.6",
    ]
    return command(Scripted, folder, *WATCHED, *settings, "zero.stage=2", *more, scores=SCORES, **arguments)


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert "Best: val/score 7.0000, after step 4." in on(ranks(2), *patient(folder)).ok().output
    return folder


def test_patience_ends_the_run_and_the_best_checkpoint_stays(unbroken, ranks, tmp_path):
    found, _, saved = course_of(unbroken)
    assert (found[:4], saved) == (["done", 7, 4, 7.0], [7, 4])
    assert "after step 4" in here("export", unbroken, tmp_path, "--checkpoint", "best").ok().output
    assert "already finished" in on(ranks(2), *patient(unbroken)).ok().output


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 5])
def test_a_stop_changes_nothing(unbroken, ranks, tmp_path, step):
    words = patient(tmp_path / "run", interrupt=f"[SIGTERM,{step - 1}]", marker=tmp_path / "marker")
    assert on(ranks(2), *words).status == 143
    assert summary(tmp_path / "run")["steps"] == step
    on(ranks(2), *words).ok()
    assert course_of(tmp_path / "run") == course_of(unbroken)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 7])
def test_a_kill_changes_nothing(unbroken, tmp_path, step):
    output = (
        run(*patient(tmp_path / "run", interrupt=f"[SIGKILL,{step}]", marker=tmp_path / "marker")).ok().output
    )
    assert "Restarting" in output
    assert course_of(tmp_path / "run") == course_of(unbroken)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_more_patience_goes_on_and_another_monitor_forgets(ranks, tmp_path):
    on(ranks(2), *patient(tmp_path)).ok()
    on(ranks(2), *patient(tmp_path, "trainer.patience=4", "trainer.steps=8")).ok()
    assert (summary(tmp_path)["best_step"], list(saved_steps(tmp_path))) == (8, [8])
    assert "forgotten" in on(ranks(2), *patient(tmp_path, "trainer.monitor_mode=min")).ok().output
    assert (summary(tmp_path)["best_step"], list(saved_steps(tmp_path))) == (9, [10, 9])
    assert (
        "ema.decay was 0.6" in on(ranks(2), *patient(tmp_path, "ema.decay=null", "trainer.steps=11")).output
    )


def test_a_best_checkpoint_that_was_not_kept_is_not_made_up(ranks, tmp_path):
    on(ranks(1), *command(Scripted, tmp_path, *WATCHED, scores=SCORES)).ok()
    assert "checkpoint.best=true" in here("export", tmp_path, tmp_path / "out", "--checkpoint", "best").output


class Unfreezes(Classifier):
    def build_model(self):
        model = tower(3, dropout=0.3)
        model[0].requires_grad_(False)
        return model

    def after_step(self, model, run):
        if run.step == 1:
            model[0].requires_grad_(True)
            model[2].requires_grad_(False)
            model[1][0].eval()


@pytest.mark.parametrize("stage", [3, *in_full(0, 2)])
@pytest.mark.slow
def test_what_after_step_has_switched_survives_a_resume(ranks, tmp_path, stage):
    common = [
        f"zero.stage={stage}",
        "optim.momentum=0.9",
        "ema.decay=0.5",
        "trainer.log_every=1",
        "trainer.eval_every=1",
    ]
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        on(ranks(2), *command(Unfreezes, tmp_path / name, *common, f"trainer.steps={steps}")).ok()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
