"""A block that is skipped takes the memory of one that runs."""

import pytest
import torch

from hydraspeed.engine.model.blocks import recompute
from hydraspeed.plan.fakes import Fakes
from hydraspeed.plan.skipped_blocks import skip_repeats
from hydraspeed.tasks.gpt import GPT


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("casts", [False, True])
def test_the_peak_and_what_each_pass_leaves_are_the_same(recomputes, casts):
    def measure(skips):
        with Fakes(on_gpu=True).running() as fakes:
            model, calls = fakes.build(lambda: GPT(256, 512, 9, 8, 1024, 0.0, True)), []
            if recomputes:
                recompute(model)
            next(model.blocks[4].children()).register_forward_hook(lambda *_: calls.append(1))
            if skips:
                skip_repeats(model.blocks, fakes.live)
            with torch.autocast("cpu", enabled=casts):
                loss = model(torch.zeros(8, 512, dtype=torch.long)).sum()
            after_forward = fakes.live.now
            loss.backward()
            assert bool(calls) != skips
            return fakes.live.peak, after_forward, fakes.live.now

    assert measure(skips=True) == pytest.approx(measure(skips=False), rel=0.01)
