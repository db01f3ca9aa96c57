"""Stage 3 follows a plan and prefetches, and is still right, or loud, when a pass departs from the last."""

import pytest
import torch
import torch.distributed as dist

from hydraspeed.engine.parallel.fsdp.lockstep import lockstep_of
from hydraspeed.errors import TrainingError
from tests.engine.cases import Block, Deep, Loop, case


class Chosen(Deep):
    def __init__(self, depth=5):
        super().__init__()
        self.blocks.extend(Block() for _ in range(depth - 3))
        self.chosen = range(depth)

    def forward(self, x):
        for number in self.chosen:
            x = self.blocks[number](x)
        return self.b(x)


@pytest.mark.parametrize("gas", [1, 3])
def test_meetings_do_not_grow_with_the_blocks(ranks, gas):
    def meetings(depth):
        loop = Loop(3).start(Chosen(depth), gas=gas)
        loop.train(3)
        lockstep = lockstep_of(loop.engine._engine.world)
        before = lockstep.messages
        loop.train(1)
        return lockstep.messages - before

    assert ranks(2).run(meetings, 3) == ranks(2).run(meetings, 9) == [4 * gas + 1] * 2


def test_the_next_block_is_on_its_way_while_one_runs(ranks):
    def work():
        loop, seen = Loop(3).start(Chosen()), []
        loop.train(1)
        units = loop.engine._engine.assignment.fsdp.units
        loop.model.a.register_forward_hook(
            lambda *_: seen.extend(unit.name for unit in units if unit.request)
        )
        loop.train(1)
        return seen

    assert ranks(2).run(work) == [["blocks.2"]] * 2


@case(modes=[3], nets=[Chosen])
def test_blocks_that_all_ranks_skip_repeat_or_turn_round(loop, model):
    loop.start(model).train(3)
    for model.chosen in ([0, 2, 4], [0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 1, 0, 1], [], [2]):
        with torch.no_grad():
            loop.loss()
        loop.train(2)
    return loop.weights()


@case(modes=[3], nets=[Chosen])
def test_a_gather_that_validation_did_not_use_is_not_kept(loop, model):
    loop.start(model).train(3)
    loop.backward(loop.loss())
    model.chosen = [0, 1]
    with torch.no_grad():
        loop.loss()
    loop.step()
    model.chosen = range(5)
    return loop.train(1)


@case(modes=[3], nets=[Chosen])
def test_a_block_may_edit_the_one_that_is_on_its_way(loop, model):
    loop.start(model).train(2)
    model.a.register_forward_hook(lambda *_: model.blocks[2].gain.data.mul_(0.9) is None or None)
    return loop.train(2)


@case(modes=[3], nets=[Chosen])
def test_a_script_goes_on_after_an_error_in_a_planned_pass(loop, model):
    def fail(*_):
        raise KeyError

    loop.start(model).train(3)
    with model.a.register_forward_hook(fail), pytest.raises(KeyError):
        loop.loss()
    return loop.train(2)


@pytest.mark.parametrize("chosen", [[0, 2, 3, 4], [0, 1, 2], [1, 0, 2, 3, 4], [0, 1, 2, 3, 4, 0]])
@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_departs_alone_is_an_error_on_all(ranks, size, chosen):
    def work():
        loop = Loop(3).start(Chosen())
        before = loop.train(4)
        if dist.get_rank() == 1:
            loop.model.chosen = chosen
        with pytest.raises(TrainingError, match=r"same blocks.*blocks\.\d"):
            loop.train(1)
        torch.testing.assert_close(loop.weights(), before, rtol=0, atol=0)

    ranks(size).run(work)
