"""An error on one rank alone ends the job and is shown, wherever it is raised."""

import pytest
import torch

from tests.commands import on, run, trials
from tests.experiments import Classifier, command
from tests.launch.failing import FAILURES, Failing, assert_ends_with_the_error

pytestmark = pytest.mark.slow

IMPATIENT = {"comm.shared_errors.PATIENCE_S": 1}


@pytest.mark.covering(1)
@pytest.mark.parametrize(("stage", "rank"), [(0, 1), (0, 0), (3, 1)])
@pytest.mark.parametrize("failure", FAILURES, ids=str)
def test_in_each_method(tmp_path, failure, stage, rank):
    method, call = failure
    words = [f"zero.stage={stage}"]
    assert_ends_with_the_error(tmp_path, *words, clocks=IMPATIENT, method=method, call=call, rank=rank)


@pytest.mark.parametrize(("stage", "all_reduces"), [(0, False), (0, True), (3, False)])
def test_in_the_first_call_of_losses_while_the_others_go_on_or_wait(tmp_path, stage, all_reduces):
    task = {"method": "losses", "call": 1, "rank": 1, "error": "ValueError", "all_reduces": all_reduces}
    assert_ends_with_the_error(tmp_path, f"zero.stage={stage}", clocks=IMPATIENT, **task)


def test_in_a_trial_while_the_others_wait_in_the_tasks_own_collective(tmp_path):
    task = {"method": "losses", "call": 1, "rank": 1, "all_reduces": True}
    words = ["autotune=grid", "autotune.min_mbs=5", "autotune.trial_timeout_s=30"]
    assert run(*command(Failing, tmp_path, *words, **task), clocks=IMPATIENT).status == 1
    [trial] = trials(tmp_path)
    assert trial["status"] == "failed"
    assert "a fault in losses" in trial["reason"]


class NeedsAGraph(Classifier):
    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def losses(self, model, batch):
        sums = super().losses(model, batch)
        assert torch.is_grad_enabled()
        return sums


@pytest.mark.parametrize("stage", [0, 3])
def test_a_check_that_fails_on_all_ranks_is_passed_over(ranks, tmp_path, stage):
    on(ranks(2), *command(NeedsAGraph, tmp_path, "trainer.steps=2", f"zero.stage={stage}")).ok()
