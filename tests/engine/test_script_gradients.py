"""Scripts that read, edit or drop gradients themselves."""

import copy
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from hydraspeed.dropin import gradients
from hydraspeed.errors import TrainingError
from tests.engine.cases import MODES, Loop, Net, case


@case()
def test_clips_by_hand(loop, net):
    return loop.start(net).train(then=lambda: clip_grad_norm_(net.parameters(), 0.01))


@case()
def test_clips_values_through_the_optimizers_groups(loop, net):
    return loop.start(net).train(
        then=lambda: clip_grad_value_(loop.optimizer.param_groups[0]["params"], 0.003)
    )


@case()
def test_clips_in_every_micro_batch(loop, net):
    return loop.start(net, gas=2).train(then=lambda: clip_grad_norm_(net.parameters(), 0.01))


@case()
def test_clips_after_two_passes_and_after_a_bare_one(loop, net):
    loop.start(net)
    for second in (loop.backward, loop.bare_backward, loop.backward):
        loop.backward(loop.loss())
        second(net(loop.x).square().mean())
        clip_grad_norm_(net.parameters(), 0.01)
        loop.step()
    return loop.weights()


@case()
def test_clips_sparse_scalar_and_unused_parameters_too(loop, net):
    net.scale, net.idle, net.table = (
        nn.Parameter(torch.ones(())),
        nn.Linear(2, 2),
        nn.Embedding(3, 20, sparse=True),
    )
    loop.start(net, torch.optim.SGD(net.parameters(), 0.5))

    def clip():
        norm = (
            sum(each.grad.to_dense().square().sum() for each in net.parameters() if each.grad is not None)
            ** 0.5
        )
        for each in (each for each in net.parameters() if each.grad is not None):
            each.grad.mul_(0.01 / norm)

    return loop.train(
        loss=lambda: mse_loss(net(loop.x + net.table(torch.tensor(1))) * net.scale, loop.y), then=clip
    )


@case(tolerance=1e-4)
def test_clips_under_a_loss_scale(loop, net):
    loop.start(net, fp16={"enabled": True, "initial_scale_power": 8})
    return loop.train(then=lambda: clip_grad_norm_(net.parameters(), 0.01))


@case()
def test_reads_the_norm_and_acts_on_it(loop, net):
    norms = []

    def normalise():
        norms.append(sum(each.grad.data.norm().item() ** 2 for each in net.parameters()) ** 0.5)
        if norms[-1] > 0.01:
            for each in net.parameters():
                each.grad.data /= norms[-1]

    return loop.start(net).train(then=normalise) | {"norms": torch.tensor(norms)}


@case()
def test_edits_through_views_and_replaces(loop, net):
    def edit():
        net.a.weight.grad[:3].zero_()
        net.a.weight.grad.data[5] = 0.1
        net.b.weight.grad = (100 * net.b.weight.grad).tanh() * 0.01
        net.b.bias.grad.data = net.b.bias.grad.detach_().data.clamp(-0.01, 0.01)

    return loop.start(net).train(then=edit)


@case()
def test_drops_some_gradients(loop, net):
    loop.start(net, torch.optim.SGD(net.parameters(), 0.5, weight_decay=0.1), gas=2)
    loop.train(1, then=net.a.zero_grad)
    loop.train(1, then=lambda: setattr(net.b.bias, "grad", None if loop.at_boundary else torch.ones(20)))
    return loop.train(1, then=lambda: loop.at_boundary or net.zero_grad(set_to_none=False))


@case()
def test_sets_gradients_without_a_backward_pass(loop, net):
    loop.start(net)
    for _ in range(2):
        parameters = list(net.parameters())
        for each, gradient in zip(parameters, torch.autograd.grad(loop.loss(), parameters), strict=True):
            each.grad = gradient
        loop.step()
    return loop.weights()


@case(modes=MODES[:2])
def test_each_rank_weighs_its_own_part(loop, net):
    loop.start(net)
    if loop.is_plain:
        return loop.train(1, loss=lambda: mse_loss(net(loop.whole[:1]), loop.whole[:1]))
    loop.bare_backward(mse_loss(net(loop.whole[dist.get_rank()]), loop.whole[dist.get_rank()]))
    weight = 0 if dist.get_rank() else dist.get_world_size()
    for each in net.parameters():
        each.grad = each.grad.mul_(weight) * (2 if dist.get_rank() else 1)
    loop.step()
    return loop.weights()


@case(modes=MODES[:4], nets=[Net])
def test_the_first_rank_alone_logs_the_mean_while_the_others_are_late(loop, net):
    def log():
        if loop.at_boundary and dist.get_rank() == 0:
            seen[f"gradient {len(seen)}"] = net.a.weight.grad.clone()
        elif loop.at_boundary and not loop.is_plain:
            time.sleep(0.1)

    seen = {}
    return loop.start(net, gas=2).train(2, then=log) | seen


@pytest.mark.parametrize("stage", [1, 2])
def test_a_reading_that_the_others_never_join_is_an_error(ranks, stage):
    def work():
        loop = Loop(stage).start(net := Net())
        loop.backward(loop.loss())
        if dist.get_rank() == 0:
            with (
                mock.patch.object(gradients, "PATIENCE_S", 0.05),
                pytest.raises(TrainingError, match="neither"),
            ):
                net.a.weight.grad.norm()
        dist.barrier()
        loop.step()

    ranks(2).run(work)


@case(refused=MODES, match="does more than mask or scale", nets=[Net])
def test_clamps_each_ranks_part_in_a_hook(loop, net):
    net.a.weight.register_hook(lambda gradient: gradient.clamp(-5, 5))
    return loop.start(net).train(1)


@case(modes=MODES[:2], nets=[Net])
def test_adds_a_decay_in_a_hook(loop, net):
    net.a.weight.register_hook(lambda gradient: gradient + 0.1 * net.a.weight.detach())
    return loop.start(net).train(2)


@case(modes=MODES[:2], refused=MODES, match="does more than mask or scale", nets=[Net])
def test_normalises_each_ranks_part_in_a_later_hook(loop, net):
    loop.start(net)
    net.a.weight.register_post_accumulate_grad_hook(
        lambda each: each.grad.div_(each.grad.norm()) is None or None
    )
    return loop.train(1)


@case()
def test_masks_rows_in_every_micro_batch(loop, net):
    return loop.start(net, gas=2).train(then=lambda: net.a.weight.grad[:5].zero_())


@case(modes=MODES[:4], refused=MODES, match="was edited on the strength", nets=[Net])
def test_clamps_a_scaled_copy_of_a_ranks_own_part(loop, net):
    loop.start(net).bare_backward(loop.loss())
    net.a.weight.grad = (net.a.weight.grad / 2).clamp(-0.01, 0.01)
    loop.step()


@case(modes=MODES[:2])
def test_logging_in_mid_step_waits_for_no_other_rank(loop, net):
    def log():
        if dist.get_rank() == 0 and not loop.at_boundary:
            assert net.a.weight.grad.norm() > 0
        dist.barrier()

    return loop.start(net, gas=2).train(then=log)


@case(refused=(0, 1), match=r"gradient of .*weight was edited on the strength")
def test_edits_on_the_strength_of_a_local_reading(loop, net):
    return loop.start(net, gas=2).train(then=lambda: net.a.weight.grad.div_(net.a.weight.grad.norm() * 10))


@case(refused=[3], match="cannot be copied.*weight|gain", with_half={"tolerance": 4e-3})
def test_a_copy_of_the_model_has_its_own_gradients(loop, net):
    twin = copy.deepcopy(loop.start(net).model)
    loop.train(then=twin.zero_grad)
    twin(loop.whole).sum().backward()
    return loop.weights() | {"twin": twin(loop.whole).detach(), "its gradient": twin.a.weight.grad}


@case()
def test_goes_on_after_an_error(loop, net):
    loop.start(net).train(1)
    for owner in (net, loop.optimizer):
        x = loop.x.clone().requires_grad_()
        x.register_hook(lambda gradient: 1 / 0)
        with suppress(ZeroDivisionError):
            loop.backward(mse_loss(net(x), loop.y))
        owner.zero_grad()
        loop.train(1)
    return loop.weights()


@case()
def test_hooks_on_the_optimizer_see_whole_tensors(loop, net):
    @torch.no_grad()
    def normalise_rows(*_):
        net.a.weight /= net.a.weight.norm(dim=1, keepdim=True)

    def clip(optimizer, *_):
        clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)

    loop.start(net, gas=2)
    loop.optimizer.register_step_pre_hook(clip)
    loop.optimizer.register_step_post_hook(normalise_rows)
    return loop.train()


@pytest.mark.parametrize("size", [1, 2])
def test_adam_is_fused_and_still_follows_new_layouts(ranks, size):
    def script(mode):
        torch.manual_seed(0)
        loop, model = Loop(mode), Net()

        def transposed_in_memory(tensor):
            return tensor.t().contiguous().t()

        loop.start(model, torch.optim.Adam(model.parameters(), 0.1, eps=1e-3)).train(1)
        model.b.weight.data = transposed_in_memory(model.b.weight.data)
        weights = loop.train(
            2, then=lambda: setattr(model.a.weight, "grad", transposed_in_memory(model.a.weight.grad))
        )
        return dict(weights), loop.optimizer.param_groups[0]["fused"]

    weights, fused = ranks(size).run(script, 0)[0]
    assert fused
    torch.testing.assert_close(weights, script(None)[0], rtol=0, atol=1e-5)
