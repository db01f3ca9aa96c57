"""Small scripts that run once on plain PyTorch with the whole batch, and then through the engine in each mode."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import hydraspeed
from hydraspeed.errors import ConfigError, TrainingError
from tests.covering import cover
from tests.engine.oracle import zero_config

MODES = (0, 1, 2, "2+offload", 3)
# What else is on. Half weights are fp16, whose rounding stays far below an update, so that fp32 is their oracle.
EXTRAS = ("exact", "overlap", "half+overlap")
HALF = {"fp16": {"enabled": True, "loss_scale": 1}, "half_weights": True, "communication_data_type": "fp32"}
HALF_TOLERANCE = 1e-3
NO_MASTER = {"refused": [3], "match": "no fp32 master"}
X, Y = torch.randn(2, 12, 20, generator=torch.Generator().manual_seed(1))
# Each case's check, modes and models, for test_cuda.py to run them again on a GPU.
CASES = {}


class Net(nn.Module):
    """At stage 3, all of it belongs to the root."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(20, 20), nn.Linear(20, 20)

    def forward(self, x):
        return self.b(self.a(x).tanh())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(20, 20), nn.Parameter(torch.rand(20) + 0.5)

    def forward(self, x):
        return self.linear(x).tanh() * self.gain


class Deep(nn.Module):
    """`a` lies in a block that stage 3 frees after its forward pass, and `b` in the root."""

    def __init__(self, block=Block):
        super().__init__()
        self.blocks, self.b = nn.ModuleList(block() for _ in range(3)), nn.Linear(20, 20)

    @property
    def a(self):
        return self.blocks[1].linear

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.b(x)


class Loop:
    """A training loop on plain PyTorch (mode None) or on hydraspeed."""

    def __init__(self, mode, folder=None, extras="exact"):
        self.mode, self.folder, self.is_plain, self.extras = mode, folder, mode is None, extras
        self.stage = None if mode is None else zero_config(mode)["stage"]
        self.whole, targets = X.to(torch.get_default_device()), Y.to(torch.get_default_device())
        ranks, rank = (1, 0) if self.is_plain else (dist.get_world_size(), dist.get_rank())
        self.x, self.y = self.whole.chunk(ranks)[rank], targets.chunk(ranks)[rank]

    def start(self, model, optimizer=None, gas=1, **config):
        self.model, self.optimizer = model, optimizer or torch.optim.SGD(model.parameters(), 0.5)
        self.gas, self.micro_steps = gas, 0
        if not self.is_plain:
            zero = zero_config(self.mode) | {"overlap_gather": "overlap" in self.extras}
            zero |= {"mics_shard_size": 2} if "hybrid" in self.extras else {}
            config = (HALF if "half" in self.extras else {}) | config
            config |= {"zero_optimization": zero, "gradient_accumulation_steps": gas}
            config |= {"gradient_clipping": 0, "reduce_bucket_mb": 0.002}
            self.engine = hydraspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]
        return self

    def loss(self):
        return mse_loss(self.model(self.x), self.y)

    def backward(self, loss, retain_graph=False):
        if self.is_plain:
            (loss / self.gas).backward(retain_graph=retain_graph)
        else:
            self.engine.backward(loss, retain_graph=retain_graph)

    def bare_backward(self, loss):
        (loss / self.gas if self.is_plain else loss).backward()

    @property
    def at_boundary(self):
        return (self.micro_steps + 1) % self.gas == 0

    def step(self):
        with torch.autocast(self.x.device.type, enabled=False):
            if not self.is_plain:
                self.engine.step()
            elif self.at_boundary:
                self.optimizer.step()
                self.model.zero_grad()
                self.optimizer.zero_grad()
        self.micro_steps += 1

    def weights(self):
        return copy.deepcopy(self.model.state_dict()) if self.is_plain else self.engine.full_state_dict()

    def train(self, steps=3, loss=None, then=lambda: None):
        """`then` runs between `backward` and `step`."""
        for _ in range(steps * self.gas):
            self.backward((loss or self.loss)())
            then()
            self.step()
        return self.weights()


def case(refused=(), match=None, modes=MODES, nets=(Net, Deep), tolerance=1e-5, with_half=(), compiles=False):
    """Makes a script a test: it gives plain PyTorch's tensors in each mode, but in the `refused` ones an error.

    `with_half` has other values of `refused`, `match` and `tolerance` for half weights. None: they do not apply.
    The simulated GPU has no compiler.
    """
    exact = {"refused": refused, "match": match, "tolerance": tolerance}
    half = exact | {"tolerance": HALF_TOLERANCE} | dict(with_half or ())
    all_extras = [each for each in EXTRAS if with_half is not None or "half" not in each]

    def decorate(script):
        def result(mode, net, folder, extras):
            torch.manual_seed(0)
            # The scripts call their models directly, and only the engine's own call would bring autocast.
            device = torch.get_default_device().type
            with torch.autocast(device, torch.float16, enabled="half" in extras, cache_enabled=False):
                return dict(script(Loop(mode, folder, extras), net()) or {})

        def check(mode, net, folder, extras="exact"):
            is_half = "half" in extras
            wanted = half if is_half else exact
            if {mode, zero_config(mode)["stage"]} & {*wanted["refused"]}:
                with pytest.raises((ConfigError, TrainingError), match=wanted["match"]):
                    result(mode, net, folder, extras)
                return
            expected, got = result(None, net, folder, extras), result(mode, net, folder, extras)
            assert expected
            bounds = {"atol": wanted["tolerance"], "rtol": HALF_TOLERANCE * is_half}
            torch.testing.assert_close(got, expected, **bounds, check_device=False, check_dtype=not is_half)

        def check_on_a_gpu(*arguments):
            with torch.device("cuda", torch.cuda.current_device()):
                check(*arguments)

        CASES[script.__name__] = check_on_a_gpu, _with_offloading(modes), nets, all_extras

        ways = [
            way
            for way in _ways(script.__name__, modes, all_extras)
            if not (compiles and "gpus" in way.values)
        ]

        @pytest.mark.parametrize(("mode", "size", "extras"), ways)
        def test(request, tmp_path, mode, size, extras):
            for net in nets:
                if size == "gpus":
                    request.getfixturevalue("gpus")(2).run(check_on_a_gpu, mode, net, tmp_path, extras)
                else:
                    request.getfixturevalue("ranks")(size).run(check, mode, net, tmp_path, extras)

        return test

    return decorate


def _with_offloading(modes):
    return list(dict.fromkeys([*modes, *(f"{mode}+offload" for mode in modes if mode in (1, 2, 3))]))


def _ways(name, modes, all_extras):
    """CI takes each mode once in fp32, where the bound is tight.

    It also takes one with half weights, one on simulated GPUs, and now and then one with hybrid sharding.
    """
    ways = [
        {"mode": mode, "size": size, "extras": extras}
        for mode in modes
        for size in (2, 3)
        for extras in all_extras
    ]
    halves = [way for way in ways if "half" in way["extras"] and way["size"] == 2]
    exact = [way for way in ways if "half" not in way["extras"]]
    kept = [exact[number] for number in cover(exact, 1, name)]
    kept += random.Random(name).sample(halves, min(1, len(halves)))
    on_gpus = [
        {"mode": mode, "size": "gpus", "extras": extras}
        for mode in _with_offloading(modes)
        # There, overlap only adds to what can go wrong.
        for extras in all_extras[1:]
    ]
    kept += random.Random(name).sample(on_gpus, 1)
    hybrid = [
        {"mode": mode, "size": 4, "extras": f"{all_extras[-1 if mode == 2 else 1]}+hybrid"}
        for mode in modes
        if mode
    ]
    # Stage 3 has the most to do for it.
    kept += hybrid[-1:] * (random.Random(name).random() < 0.3)
    for way in ways + on_gpus + hybrid:
        # On a CPU, offloading changes next to nothing.
        is_slow = way["size"] != 2 or way["mode"] == "2+offload" or way in halves
        marks = [pytest.mark.slow] * is_slow + [pytest.mark.full] * (way not in kept)
        yield pytest.param(*way.values(), marks=marks)
