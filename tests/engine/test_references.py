"""Scripts that change what is trained, or that hold, hook, load or edit parameters."""

import io
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from tests.engine.cases import MODES, NO_MASTER, Net, case


@contextmanager
def frozen(module):
    module.requires_grad_(False)
    yield
    module.requires_grad_(True)


@case()
def test_control(loop, net):
    return loop.start(net).train()


@case()
def test_adapter_off_first(loop, net):
    def loss():
        with torch.no_grad(), frozen(net.a), frozen(net.b):
            reference = net(loop.x)
        return mse_loss(net(loop.x), loop.y + reference)

    return loop.start(net).train(loss=loss)


@case()
def test_frozen_at_first(loop, net):
    loop.start(net)
    with frozen(net.a):
        loop.train(1)
    return loop.train()


@case(with_half=NO_MASTER)
def test_unfrozen_layer_by_layer(loop, net):
    loop.start(net.requires_grad_(False), torch.optim.Adam(net.parameters(), 0.01, eps=1e-3), gas=2)
    for parameter in reversed(list(net.parameters())[-5:]):
        parameter.requires_grad_(True)
        for _ in range(2):
            loop.bare_backward(loop.loss())
            loop.step()
    return loop.weights()


@case(with_half=NO_MASTER)
def test_frozen_again_before_the_step(loop, net):
    net.a.requires_grad_(False)

    def loss():
        net.a.requires_grad_(True)
        return loop.loss()

    return loop.start(net).train(loss=loss, then=lambda: net.a.requires_grad_(False))


@case()
def test_group_added(loop, net):
    loop.start(net, torch.optim.SGD(net.b.parameters(), 0.5, momentum=0.5)).train(1)
    torch.manual_seed(0 if loop.is_plain else dist.get_rank())
    net.c = nn.Linear(20, 20)
    loop.optimizer.add_param_group({"params": [*net.a.parameters(), *net.c.parameters()], "lr": 0.1})
    return loop.train(loss=lambda: mse_loss(net.c(net(loop.x)), loop.y))


@case(modes=MODES[:4])
def test_first_rank_saves(loop, net):
    weights = loop.start(net).train()
    if dist.get_rank():
        return weights
    torch.save(net, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


@case()
def test_weights_loaded(loop, net):
    others = type(net)().state_dict()
    loop.start(net).train(1)
    net.load_state_dict(others)
    return loop.train()


@case()
def test_early_references(loop, net):
    held = dict(net.named_parameters())
    loop.start(net).train()
    return {name: parameter.detach() * 1 for name, parameter in held.items()}


# Half weights have new memory, and initialize() warns of a view of the old.
@case(modes=MODES[:4], with_half=None)
def test_early_views(loop, net):
    held = net.state_dict()
    loop.start(net).train()
    held["b.weight"].mul_(0.5)
    loop.train(1)
    return held


@case()
def test_a_buffer_that_views_a_weight(loop, net):
    net.register_buffer("turned", net.a.weight.data.t(), persistent=False)
    return loop.start(net).train(loss=lambda: mse_loss(net(loop.x @ net.turned.clone()), loop.y))


@case()
def test_gradient_hooks(loop, net):
    net.a.weight.register_hook(torch.zeros_like)
    net.b.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad[:5].zero_() is None or None)
    loop.start(net, gas=2).train(1)
    handle = net.b.weight.register_hook(lambda gradient: gradient * 3)
    net.a.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad[5:].zero_() is None or None)
    loop.train(1)
    handle.remove()
    return loop.train(1)


@case()
def test_edit_after_validation(loop, net):
    loop.start(net).train()
    with torch.no_grad():
        net(loop.x)
        for parameter in net.parameters():
            parameter.clamp_(-0.1, 0.1)
    return loop.train(1)


@case()
def test_edits_through_data_and_views(loop, net):
    loop.start(net).train(1)
    for layer in (net.a, net.b):
        layer.weight.data[3].zero_()
        layer.weight.data.view(-1)[::7] = 0.1
        layer.bias.data = layer.bias.data.flip(0)
    net.a.weight.data, net.b.weight.data = net.b.weight.data.clone(), net.a.weight.data.clone()
    return loop.train(2)


@case(modes=MODES[:4])
def test_weights_change_places(loop, net):
    loop.start(net).train(1)
    net.a.weight.data, net.b.weight.data = net.b.weight.data, net.a.weight.data
    return loop.train(2)


@case()
def test_tied_by_data(loop, net):
    net.b.weight.data = net.a.weight.data.t()
    return loop.start(net).train()


@case(
    modes=MODES[:4],
    refused=MODES[1:4],
    match="weight has been tied",
    nets=[Net],
    with_half={"refused": MODES},
)
def test_tied_by_data_later(loop, net):
    loop.start(net).train(1)
    net.b.weight.data = net.a.weight.data.t()
    return loop.train()


@case(modes=MODES[:4], with_half={"refused": MODES, "match": "converted since"})
def test_converted_and_converted_back(loop, net):
    loop.start(net, gas=2).train(1)
    net.double().float()
    return loop.train(2, then=lambda: loop.bare_backward(loop.loss()))


@case(modes=MODES[:4], refused=MODES, match="has been converted", nets=[Net])
def test_a_bare_pass_that_follows_a_conversion_unseen(loop, net):
    loop.start(net, gas=2).model.double().float()
    loop.bare_backward(loop.loss())
    loop.step()


@case(modes=MODES[:4], nets=[lambda: nn.Conv2d(2, 3, 2)])
def test_a_new_memory_format(loop, net):
    loop.start(net, torch.optim.Adam(net.parameters(), 0.01, eps=1e-3, fused=not loop.is_plain))
    net.to(memory_format=torch.channels_last)
    return loop.train(loss=lambda: net(loop.x.view(-1, 2, 2, 5)).square().mean())


@case()
def test_weights_swapped_out_and_back(loop, net):
    loop.start(net).train(1)
    backup = [each.data for each in net.parameters()]
    for each in net.parameters():
        each.data = torch.ones_like(each) / 20
    with torch.inference_mode():
        swapped = net(loop.whole) + net.a.weight.sum()
    for each, values in zip(net.parameters(), backup, strict=True):
        each.data = values
    return loop.train(1) | {"swapped": swapped}


@case()
def test_the_first_ranks_weights_broadcast_by_hand(loop, net):
    loop.start(net).train(1)
    net.a.weight.data.fill_(0.05 if loop.is_plain or dist.get_rank() == 0 else 0.01)
    if not loop.is_plain:
        dist.broadcast(net.a.weight.data, 0)
    return loop.train(1)
