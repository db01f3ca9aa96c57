"""Muon (Jordan et al., 2024) for the marked matrices, and AdamW for the rest. Stored runs name it by this path."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hydraspeed.errors import ConfigError
from hydraspeed.weight_kinds import Kind, kinds_in

# Jordan's quintic, which takes every singular value to about 1 in five steps.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """A parameter gets Muon if it has a true attribute `use_muon`, as under DeepSpeed."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        match_adamw: bool = True,
    ) -> None:
        """`match_adamw` gives an update the size of AdamW's, so that its rates carry over (Liu et al., 2025)."""
        if not (lr >= 0 and weight_decay >= 0 and eps >= 0):
            raise ValueError("lr, weight_decay and eps must be at least 0.")
        if len(betas) != 2 or not all(0 <= each < 1 for each in (momentum, *betas)):
            raise ValueError("momentum and the two betas must be at least 0 and below 1.")
        settings = {"momentum": momentum, "betas": tuple(betas), "eps": eps, "match_adamw": match_adamw}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            rest = []
            for parameter in (each for each in group["params"] if each.grad is not None):
                # A resumed parameter keeps the method that its state is of.
                state = self.state[parameter]
                if "momentum_buffer" in state if state else getattr(parameter, "use_muon", False):
                    self._step_matrix(parameter, group)
                else:
                    rest.append(parameter)
            self._step_the_rest(rest, group)
        return loss

    def _step_matrix(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        state, gradient = self.state[parameter], parameter.grad.to_dense()
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        nesterov = gradient.lerp(
            state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"]), group["momentum"]
        )
        # Three dimensions are a stack of experts, and more are a convolution's filters.
        update = _orthogonalized(nesterov.flatten(1) if nesterov.dim() > 3 else nesterov)
        rows, columns = update.shape[-2:]
        scale = (
            0.2 * math.sqrt(max(rows, columns)) if group["match_adamw"] else math.sqrt(max(1, rows / columns))
        )
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * scale)

    def _step_the_rest(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter].update(moments, step=torch.zeros((), device="cpu"))
        first, second, steps = (
            [self.state[each][name] for each in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = group["betas"]
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        gradients = [each.grad.to_dense() for each in parameters]
        adamw(
            parameters,
            gradients,
            first,
            second,
            [],
            steps,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            maximize=False,
            **settings,
        )


def _orthogonalized(matrix: Tensor) -> Tensor:
    """By Newton-Schulz. Only a GPU gains from bf16, whose rounding magnifies that of another split of the batch."""
    is_tall, (a, b, c) = matrix.shape[-2] > matrix.shape[-1], _COEFFICIENTS
    wide: Tensor = matrix.mT if is_tall else matrix
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    wide = wide.bfloat16() if wide.is_cuda and wide.dtype == torch.float32 else wide
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = a * wide + (b * gram + c * gram @ gram) @ wide
    return wide.mT if is_tall else wide


def mark_matrices_in(blocks: Iterable[nn.Module], model: nn.Module) -> None:
    """For the trainer. A mark that the task has set stays."""
    kinds = kinds_in(model)
    for parameter in (each for block in blocks for each in block.parameters()):
        # A single row or column, as in a depthwise convolution, has nothing to be orthogonal to.
        is_matrix = kinds.get(parameter) is Kind.MATRIX and min(parameter.shape[:2]) > 1
        vars(parameter).setdefault("use_muon", is_matrix)
    if not any(getattr(each, "use_muon", False) for each in model.parameters()):
        raise ConfigError(
            f"optim=muon: {type(model).__name__} has no repeated blocks with matrices. Put them in an nn.ModuleList, "
            "or give the task a blocks(model) method that lists them."
        )


def muon_as_in_deepspeed(
    model: nn.Module, params: list[Any], muon_lr: float, adam_lr: float, **settings: Any
) -> Muon:
    """With its choice of matrices, its scale, and two groups for each one that is given."""
    for name, parameter in model.named_parameters():
        vars(parameter)["use_muon"] = parameter.dim() >= 2 and not any(
            word in name.lower() for word in ("embed", "lm_head")
        )
    given = (
        [group | {"params": list(group["params"])} for group in params]
        if params and isinstance(params[0], dict)
        else [{"params": params}]
    )
    groups = [
        {"lr": rate} | group | {"params": own}
        for group in given
        for use_muon, rate in ((True, muon_lr), (False, adam_lr))
        if (own := [each for each in group["params"] if getattr(each, "use_muon", False) == use_muon])
    ]
    return Muon(groups, muon_lr, match_adamw=False, **settings)
