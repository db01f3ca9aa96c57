import socket

import pytest

from hydraspeed.train.stragglers import Stragglers
from tests.commands import TOY, on
from tests.covering import in_full
from tests.engine.oracle import STAGES


def named(steps, samples=(4, 4, 4)):
    stragglers = Stragglers()
    return [found[0] for work_s in steps if (found := stragglers.observe(work_s, samples))]


def test_each_slow_rank_is_named_once_despite_hiccups():
    slow, hiccup = [0.1, 0.3, 0.1], [0.9, 0.3, 0.1]
    assert named(([slow] * 9 + [hiccup]) * 10) == [1]
    assert named([[0.1, 0.9, 0.3]] * 100) == [1, 2]


def test_noise_turns_tiny_steps_and_larger_shares_name_nobody():
    assert not named([[0.1, 0.13, 0.1]] * 100)
    assert not named([[0.3, 0.1, 0.1], [0.1, 0.3, 0.1]] * 50)
    assert not named([[0.001, 0.004, 0.001]] * 100)
    assert not named([[0.2, 0.1, 0.1]] * 100, samples=(2, 1, 1))


@pytest.mark.parametrize("stage", [0, *in_full(*STAGES[1:])])
@pytest.mark.slow
def test_a_run_warns_once_with_the_host_though_it_logs_no_step(ranks, tmp_path, stage):
    words = [*TOY, "trainer.steps=28", "trainer.log_every=1000", "task.fault=dawdle", "+task.when={rank:1}"]
    output = on(ranks(2), *words, f"zero.stage={stage}", f"output_dir={tmp_path}").ok().output
    assert output.count("straggler") == 1
    assert f"Rank 1 on {socket.gethostname()} is a straggler" in output
