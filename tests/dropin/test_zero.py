"""`zero.Init`, `GatheredParameters` and the `safe_*` functions give what plain PyTorch does, at every stage."""

import copy
import io
import warnings
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import hydraspeed as deepspeed
from hydraspeed.dropin.zero import construction, gathered
from hydraspeed.errors import ConfigError, TrainingError
from tests.engine.cases import Deep, Loop, case
from tests.engine.oracle import STAGES, assert_identical


def gathering(loop, parameters, editor):
    """The context, and whether this rank is the one to edit."""
    if loop.is_plain:
        return nullcontext(), True
    return deepspeed.zero.GatheredParameters(parameters, editor), editor in (None, dist.get_rank())


def edit(model):
    model.a.weight.data[3:] *= 0.5
    model.b.weight.data = model.b.weight.data.flip(0)
    with torch.no_grad():
        model.b.bias.add_(model.a.bias)


@case()
def test_one_ranks_edits_reach_all(loop, model):
    for editor in (1, 0, 1):
        # A set, whose order differs between the ranks, once the engine knows their names.
        context, edits = gathering(
            loop, (set if hasattr(loop, "model") else list)(model.parameters()), editor
        )
        with context:
            if edits:
                edit(model)
        weights = (loop if hasattr(loop, "model") else loop.start(model)).train(1)
    return weights


@case(with_half={"tolerance": 4e-3})
def test_one_rank_reads_and_saves_alone(loop, model):
    early = list(model.parameters())
    loop.start(model).train(1)
    context, reads = gathering(loop, early, 0)
    with context:
        if reads:
            torch.save({**model.state_dict(), "sum": early[0].sum().detach()}, file := io.BytesIO())
    saved = [file.getvalue() if reads else None]
    dist.broadcast_object_list(saved)
    return torch.load(io.BytesIO(saved[0]))


@case()
def test_a_pass_inside_sees_the_edits_so_far(loop, model):
    loop.start(model).train(1)
    with warnings.catch_warnings(record=True) as caught, gathering(loop, model.parameters(), None)[0]:
        warnings.simplefilter("always")
        backups = [each.data for each in model.parameters()]
        for each in model.parameters():
            each.data = each.data * 0.5
        with torch.no_grad():
            output = model(loop.whole)
        for each, backup in zip(list(model.parameters())[1:], backups[1:], strict=True):
            each.data = backup
    assert any("without a modifier_rank" in str(each.message) for each in caught) == (loop.stage == 3)
    return {**loop.train(1), "output": output}


@case(refused=[3], match="inside GatheredParameters", nets=[Deep])
def test_a_step_inside_is_not_undone(loop, model):
    loop.start(model)
    with gathering(loop, model.parameters(), None)[0]:
        loop.train(1)
    return loop.weights()


@case(modes=[0, 2], nets=[Deep])
def test_below_stage_3_the_editor_may_come_alone_to_read(loop, model):
    loop.start(model)
    if loop.is_plain or dist.get_rank() == 0:
        with gathering(loop, model.parameters(), 0)[0]:
            pass
    loop.train(1)
    context, edits = gathering(loop, model.parameters(), 0)
    with context:
        if edits:
            edit(model)
    return loop.train(1)


def test_one_rank_that_offloads_gets_plain_tensors_too(ranks):
    def kind():
        model = Deep()
        loop = Loop("3+offload").start(model)
        with deepspeed.zero.GatheredParameters(loop.engine.parameters(), 0):
            return {type(each) for each in model.state_dict().values()}

    assert ranks(1).run(kind) == [{torch.Tensor}]


def test_an_edit_that_the_others_do_not_come_for_is_refused(ranks):
    def check():
        weight = nn.Linear(1, 3).weight
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gathered, "PATIENCE_S", 0.1)
            patch.setattr(construction, "PATIENCE_S", 0.1)
            patch.setattr(gathered, "_next_place", lambda *_: "a place of this test's own")
            with deepspeed.zero.Init():
                large = nn.Linear(300, 300)
            if dist.get_rank() == 0:
                with pytest.raises(TrainingError, match="Enter it on all ranks"):  # noqa: SIM117
                    with deepspeed.zero.GatheredParameters(weight, 0):
                        weight.data.zero_()
                with pytest.raises(TrainingError, match=r"shape \(300, 300\)"):
                    large.weight.sum()
        with (
            pytest.raises(ConfigError, match="modifier_rank: 2"),
            deepspeed.zero.GatheredParameters(weight, 2),
        ):
            pass

    ranks(2).run(check)


@case(nets=[Deep])
def test_full_tensors_are_read_and_written(loop, model):
    loop.start(model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-3))
    weight, utils, found = model.a.weight, deepspeed.utils, {}
    loop.train(1)
    loop.backward(loop.loss())
    if loop.is_plain:
        state = loop.optimizer.state[weight]
        found = {"weight": weight.detach().clone(), "gradient": weight.grad.clone()}
        found |= {key: state[key].clone() for key in ("exp_avg", "step")}
        for tensor in (weight.data, weight.grad, state["exp_avg"]):
            tensor.copy_(tensor.T.clone())
    else:
        found = {
            "weight": utils.safe_get_full_fp32_param(weight),
            "gradient": utils.safe_get_full_grad(weight),
        }
        found |= {key: utils.safe_get_full_optimizer_state(weight, key) for key in ("exp_avg", "step")}
        assert {type(each) for each in found.values()} == {torch.Tensor}
        utils.safe_set_full_fp32_param(weight, found["weight"].T)
        utils.safe_set_full_grad(weight, found["gradient"].T)
        utils.safe_set_full_optimizer_state(weight, found["exp_avg"].T, "exp_avg")
        with pytest.raises(ConfigError, match="Choices: exp_avg"):
            utils.safe_get_full_optimizer_state(weight, "momentum")
    loop.step()
    return found | loop.train(1)


def test_local_tensors_are_the_ranks_rows_of_the_full_ones(ranks):
    def check():
        model, utils = Deep(), deepspeed.utils
        loop = Loop(3).start(
            model, torch.optim.Adam(model.parameters()), fp16={"enabled": True, "loss_scale": 8}
        )
        loop.train(1)
        loop.backward(loop.loss())
        for kind, arguments in (("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg",))):
            full = getattr(utils, f"safe_get_full_{kind}")(model.a.weight, *arguments)
            if dist.get_rank() == 1:
                local = getattr(utils, f"safe_get_local_{kind}")(model.a.weight, *arguments)
                assert full.any() and torch.equal(local, full[10:].flatten())
        loop.step()

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_with_half_weights_the_full_parameter_is_the_master(ranks, stage):
    def check():
        model, values = Deep(), torch.linspace(0, 1, 400).view(20, 20)
        loop = Loop(stage).start(model, bf16={"enabled": True}, half_weights=True)
        deepspeed.utils.safe_set_full_fp32_param(model.a.weight, values)
        assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(model.a.weight), values)
        with deepspeed.zero.GatheredParameters(model.parameters(), 1):
            if dist.get_rank() == 1:
                model.a.weight.data[0] = 2
        values[0] = 2
        assert torch.equal(loop.weights()["blocks.1.linear.weight"], values)

    ranks(2).run(check)


class Wide(nn.Module):
    """Its constructor comes back to its layers, keeps a view of one, and ties two."""

    def __init__(self, after_each_layer=lambda model: None):
        super().__init__()
        self.first, self.layers = nn.Linear(20, 257), nn.ModuleList()
        for _ in range(6):
            self.layers.append(nn.Linear(257, 257))
            after_each_layer(self)
        view = self.layers[0].weight.data[1]
        self.layers[5].weight = self.layers[4].weight
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.06)
            after_each_layer(self)
        view.fill_(0.01)
        with torch.no_grad():
            self.layers[5].weight.add_(self.layers[2].weight)
        self.layers.append(copy.deepcopy(self.layers[2]))
        self.last = nn.Linear(257, 20)
        self.last.weight.data = self.layers[3].weight.data[:20].clone()
        self.register_buffer("first_values", torch.empty(0))
        self.first_values.data = self.layers.pop(1).weight.data
        self.layers.insert(1, nn.Linear(257, 257))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.last(x)


def whole_layers(model):
    with torch._C.DisableTorchFunctionSubclass():
        return sum(layer.weight.untyped_storage().nbytes() > 4 for layer in model.layers)


@case(nets=[lambda: None])
def test_a_model_from_init_is_the_one_built_plainly(loop, _):
    with nullcontext() if loop.is_plain else deepspeed.zero.Init():
        model = Wide()
    context, edits = gathering(loop, {model.layers[1].weight, model.layers[3].weight, model.last.bias}, 1)
    with context:
        if edits:
            model.layers[1].weight.data[0] = model.layers[3].weight.data[1]
            model.last.bias.data.zero_()
    return loop.start(model).train(2)


@case(modes=[0], nets=[lambda: None])
def test_the_state_dict_of_a_model_from_init_has_its_values(loop, _):
    with nullcontext() if loop.is_plain else deepspeed.zero.Init():
        model = Wide()
    state = model.state_dict()
    context, edits = gathering(loop, model.layers[1].weight, 0)
    with context:
        if edits:
            model.layers[1].weight.data[0] = 1
    state["layers.2.weight"].mul_(2)
    # The library reads from the tensor's address.
    saved = safetensors.torch.load(safetensors.torch.save({name: state[name] for name in sorted(state)[:10]}))
    torch.save(model.state_dict(), file := io.BytesIO())
    return {"saved": saved, "pickled": dict(torch.load(io.BytesIO(file.getvalue())))}


def test_no_rank_holds_a_model_from_init_whole(ranks):
    def check():
        counts = []
        torch.manual_seed(dist.get_rank())
        with deepspeed.zero.Init(dtype=torch.bfloat16):
            model = Wide(lambda model: counts.append(whole_layers(model)))
        # The one that is being filled, under both its names, and the one with the view.
        assert max(counts) <= 3
        assert {name: each.shape for name, each in model.state_dict().items()}["layers.1.weight"] == (
            257,
            257,
        )
        assert whole_layers(model) == 1  # The copy.
        with deepspeed.zero.GatheredParameters(model.layers[1].weight):
            weight = model.layers[1].weight.detach().clone()
        assert (whole_layers(model), weight.dtype, model.layers[1].weight.ds_numel) == (
            1,
            torch.bfloat16,
            257**2,
        )
        assert model.layers[1].weight.ds_tensor.numel() == 257**2 // 2 + 1
        assert model.last.weight.ds_tensor.shape == (20, 257)
        bias = model.last.bias.detach().clone()
        counts.clear()
        for layer in model.layers:
            layer._apply = lambda *args, layer=layer, **kwargs: (
                counts.append(sum(map(construction.is_sharded, model.parameters()))),
                nn.Module._apply(layer, *args, **kwargs),
            )
        engine = Loop(3).start(model).engine
        assert counts[:4] == [5, 4, 3, 2]
        assert engine.bfloat16_enabled()
        return {"weight": weight, "bias": bias}

    assert_identical(ranks(2).run(check))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"mpu": object()}, "mpu is not supported"),
        ({"remote_device": "nvme"}, "NVMe"),
        ({"config_dict_or_path": {"pipeline": {"stages": 2}}}, "pipeline"),
    ],
)
def test_init_refuses_what_it_cannot_do(arguments, expected):
    with pytest.raises(ConfigError, match=expected):
        deepspeed.zero.Init(**arguments)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(20, 20) for _ in range(2))

    def forward(self, x):
        chosen = [(x[:, 0] > 100) == bool(number) for number in range(2)]
        return torch.cat(
            [expert(x[rows]) for expert, rows in zip(self.experts, chosen, strict=True) if rows.any()]
        )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 needs the same parameters on all ranks")
@case(modes=[3], nets=[lambda: nn.Sequential(nn.Linear(20, 20), Experts())])
def test_ranks_may_take_different_ways_through_a_leaf(loop, model):
    assert deepspeed.utils.set_z3_leaf_modules(model, [Experts]) == [model[1]]
    # The first half of the samples, and so rank 0's, go to the first expert.
    second = (loop.whole[:, None, 0] == loop.x[None, :, 0]).float().argmax(0) >= 6
    model[1].register_forward_pre_hook(lambda _, inputs: inputs[0] + 200 * second[:, None] * torch.eye(20)[0])
    return loop.start(model, torch.optim.SGD(model.parameters(), 1e-4)).train(2)
