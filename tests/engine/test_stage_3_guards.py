"""What only stage 3 has to refuse, how a refusal reaches all ranks, and what the guards cost."""

import copy
import io
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hydraspeed.engine.implicit import whole_access
from hydraspeed.engine.parallel.fsdp import lockstep
from hydraspeed.errors import TrainingError
from tests.engine.cases import MODES, Block, Deep, Loop, case


class UsesJacobian(Block):
    def forward(self, x):
        return super().forward(x + torch.func.jacrev(torch.sin)(self.gain).diagonal())


def keeps_a_view(loop, net):
    row = net.a.weight.data[0]
    loop.train(1)
    row.sum()


def replaces(loop, net):
    net.a.weight = nn.Parameter(torch.zeros(20, 20))
    loop.train(1)


@pytest.mark.parametrize(
    ("misuse", "expected"),
    [
        (keeps_a_view, "view of blocks.1.linear.weight was kept"),
        (replaces, "blocks.1.linear.weight cannot be replaced"),
        (lambda loop, net: net.load_state_dict(Deep().state_dict(), assign=True), "gain cannot be replaced"),
        (lambda loop, net: setattr(net.b.bias, "data", torch.zeros(3)), "b.bias cannot get a new shape"),
        (lambda loop, net: net.half(), "gain cannot become torch.float16"),
        (lambda loop, net: copy.deepcopy(net.b), "cannot be copied or pickled, since b.weight"),
        (lambda loop, net: torch.save(net, io.BytesIO()), "cannot be copied or pickled"),
        (lambda loop, net: loop.backward(net.b.bias.to_local().sum()), "one rank's shard of b.bias"),
    ],
)
def test_refusals_name_the_parameter(ranks, misuse, expected):
    def check():
        loop = Loop(3).start(net := Deep())
        with pytest.raises(TrainingError, match=expected):
            misuse(loop, net)

    ranks(2).run(check)


@case(
    modes=[2, 3],
    refused=[3],
    match="transforms cannot run inside blocks.0",
    nets=[lambda: Deep(UsesJacobian)],
)
def test_function_transforms_inside_a_block(loop, net):
    return loop.start(net).train()


@case(with_half={"refused": MODES, "match": "converted since|cannot become"})
def test_ordinary_uses_of_parameters_between_steps(loop, net):
    average = copy.deepcopy(net)
    loop.start(net).model.to(loop.x.device).float()
    for _ in range(2):
        loop.train(1)
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(net.parameters()), 0.3)
    best, norm = copy.deepcopy(net.state_dict()), net.a.weight.norm().item()
    torch.save(net.state_dict(), file := io.BytesIO())
    loop.train(1)
    net.load_state_dict(best)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(net.parameters()).detach() * 0.9, net.parameters()
    )
    nn.init.zeros_(net.b.bias)
    saved = torch.load(io.BytesIO(file.getvalue()))["b.weight"]
    return loop.train(1) | {"norm": torch.tensor(norm), "average": average.a.weight.detach(), "saved": saved}


@pytest.mark.slow
def test_a_compiled_engine_still_compiles_the_blocks(ranks):
    def work(mode):
        torch.compiler.reset()
        torch.manual_seed(0)
        loop, graphs = Loop(mode).start(net := Deep()), []
        model = (
            net
            if loop.is_plain
            else torch.compile(loop.engine, backend=lambda graph, _: graphs.append(graph) or graph)
        )
        weights = loop.train(loss=lambda: nn.functional.mse_loss(model(loop.x), loop.y))
        return dict(weights), any("tanh" in graph.code for graph in graphs)

    weights, compiled = ranks(2).run(work, 3)[0]
    assert compiled
    torch.testing.assert_close(weights, work(None)[0])


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("alone", [0, 1])
def test_one_ranks_refusal_reaches_the_others(ranks, alone, size):
    def check(misuse, expected):
        loop = Loop(3).start(net := Deep())
        with mock.patch.object(whole_access, "PATIENCE_S", 0.2), pytest.raises(TrainingError, match=expected):
            try:
                if dist.get_rank() == alone:
                    misuse(net)
            finally:
                dist.barrier()
            loop.train(1)
        return Loop(3).start(Deep()).train(1)["b.bias"].isfinite().all()

    assert all(ranks(size).run(check, copy.deepcopy, "cannot be copied"))
    assert all(
        ranks(size).run(check, lambda net: net.a.weight.norm(), "using blocks.1.linear.weight gathers it")
    )


def test_zero_grad_on_some_ranks_is_refused(ranks):
    def check():
        loop = Loop(3).start(net := Deep())
        with pytest.raises(TrainingError, match="Only some ranks called zero_grad"):
            loop.train(1, then=lambda: dist.get_rank() or net.zero_grad())

    ranks(2).run(check)


@pytest.mark.parametrize(("stage", "extras"), [(3, "exact"), (0, "half"), (2, "half")])
def test_an_earlier_view_cannot_pass_for_the_trained_weight(ranks, stage, extras):
    def check():
        held = (net := Deep()).state_dict()
        first = held["b.bias"].clone()
        with pytest.warns(UserWarning, match="still holds a view"):
            loop = Loop(stage, extras=extras).start(net)
        assert torch.equal(held["b.bias"], first)
        loop.train(1, loss=lambda: loop.engine(loop.x).float().square().mean())
        for use in (lambda: held["b.bias"] + first, lambda: torch.save(held, io.BytesIO())):
            with pytest.raises(TrainingError, match="was taken before initialize"):
                use()
        return held["b.bias"].shape

    assert ranks(2).run(check) == [(20,)] * 2


def test_the_guards_add_no_collective_and_read_no_value_in_a_healthy_step(ranks):
    def count():
        loop, places = Loop(3).start(Deep()), []
        loop.train(2)
        meet = lockstep.Lockstep._meet
        with (
            mock.patch.object(
                lockstep.Lockstep, "_meet", lambda self, at, *flag: places.append(at) or meet(self, at, *flag)
            ),
            torch.profiler.profile() as profile,
        ):
            loop.backward(loop.loss())
        names = Counter(event.name for event in profile.events())
        return (
            Counter(" ".join(place.split()[:2]) for place in places),
            names["c10d::send"],
            names["aten::item"],
        )

    places, sends, reads = ranks(2).run(count)[0]
    # Four units, of which two are gathered again. The ranks meet only around each pass.
    assert places == {"the start": 2, "the end": 2}
    assert (sends, reads) == (10 + 4, 0)
