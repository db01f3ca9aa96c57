"""Optimizers as people write them."""

from collections import deque
from functools import partial

import torch


class Lamb(torch.optim.Optimizer):
    """Scales each tensor's update by that tensor's norms. With `max_norm`, clips by the global norm first."""

    def __init__(self, parameters, max_norm=None):
        super().__init__(parameters, {"lr": 0.05})
        self.max_norm = max_norm

    @torch.no_grad()
    def step(self):
        held = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        clip = 1
        if self.max_norm and held:
            clip = min(1, self.max_norm / torch.nn.utils.get_total_norm([each.grad for each in held]))
        for each in held:
            mean = self.state[each].setdefault("mean", torch.zeros_like(each)).lerp_(each.grad * clip, 0.2)
            update = mean / (mean.abs() + 0.01) + 0.1 * each * getattr(each, "decays", True)
            each -= self.param_groups[0]["lr"] * each.norm() / update.norm() * update


class FactorsLargeMatrices(torch.optim.SGD):
    """Looks elementwise on any small tensor, and expects every parameter to have a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01)

    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.dim() == 2 and min(each.shape) > 16:
                each.grad /= each.grad.norm(dim=1, keepdim=True) + 1e-2
        super().step()


class MuonAndAdam(torch.optim.Optimizer):
    """A wrapper, whose state lies in the optimizers inside it."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.inner = [
            torch.optim.Muon([each for each in parameters if each.dim() == 2], lr=0.01),
            torch.optim.AdamW([each for each in parameters if each.dim() != 2], lr=0.01, eps=1e-3),
        ]
        super().__init__([group for each in self.inner for group in each.param_groups], {})

    def step(self):
        for each in self.inner:
            each.step()

    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, state):
        for each, own in zip(self.inner, state["inner"], strict=True):
            each.load_state_dict(own)
        self.param_groups = [group for each in self.inner for group in each.param_groups]


class EstimatesItsRate(torch.optim.Optimizer):
    """Prodigy's shape: a sum over all parameters, kept in the group, that at first is too small to act."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0, "estimate": 0.0})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        group["estimate"] += 1e-12 * sum(each.grad.abs().sum().item() for each in group["params"])
        for each in group["params"]:
            each -= max(0.01, group["estimate"]) * each.grad


class DecaysByPosition(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for depth, each in enumerate(self.param_groups[0]["params"]):
            each -= 0.1 * 0.5**depth * each.grad


class ShardsItself(Lamb):
    def step(self):
        torch.distributed.all_reduce(torch.zeros(1))
        super().step()


class OddState(torch.optim.Optimizer):
    """Every value of its state goes into its next update."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["clock"] = self.state.get("clock", torch.zeros(2, device="cpu")) + 1
        rate = self.param_groups[0]["lr"] / self.calls / self.state["clock"][0]
        for each in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            state = self.state[each]
            if not state:
                state |= {
                    "rows": each.new_ones(len(each)),
                    "a/b": each.new_ones(3),
                    7: each.new_ones(()),
                    "mode": "on",
                }
                state |= {
                    "mask": each > 0,
                    "count": torch.tensor(2**40 + 1, device="cpu"),
                    "history": deque(maxlen=2),
                }
                state["nested"] = {"pair": [each.clone(), (each.new_zeros(1, dtype=torch.uint8),)]}
            state["history"].append(each.grad.clone())
            for key in ("rows", "a/b", 7):
                state[key] += each.grad.abs().mean()
            state["count"] += 1
            start, (byte,) = state["nested"]["pair"]
            byte += 100
            factor = state["rows"][0] * state["a/b"][0] * state[7] * (state["count"] % 3 + len(state["mode"]))
            each -= rate * (factor * sum(state["history"]) * ~state["mask"] + (each - start) * byte / 256)

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


def marked_lamb(parameters):
    parameters = list(parameters)
    for each in parameters[::3]:
        each.decays = False
    return Lamb(parameters)


# With the tolerance of each. Muon iterates in bf16, which magnifies the rounding of a right split.
SEPARABLE = {
    "adafactor": (partial(torch.optim.Adafactor, lr=0.05), 1e-5),
    "muon": (
        lambda parameters: torch.optim.Muon([each for each in parameters if each.dim() == 2], lr=0.01),
        1e-3,
    ),
    "lamb": (marked_lamb, 1e-5),
    "by_size": (FactorsLargeMatrices, 1e-5),
    "wrapper": (MuonAndAdam, 1e-3),
}
POOLED = {
    "global_clip": partial(Lamb, max_norm=50.0),
    "prodigy": EstimatesItsRate,
    "by_position": DecaysByPosition,
    "collective": ShardsItself,
}
