"""The loss that balances a mixture of experts (Fedus et al., 2021), as transformers has it, but of a whole step.

It is E × Σ f × P over the E experts: f is how often one is chosen for a token, and P its mean probability, both
over all layers. Only P has a gradient. So once f is known for the step, the loss is a sum over its passes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.pooling import Pool


@dataclass(frozen=True)
class Routing:
    # For each layer, a row for each token.
    logits: Sequence[Tensor]
    # How many of the step's tokens each row stands for: 0 for padding, and several in a start that samples share.
    weights: Tensor
    top_k: int

    def tally(self) -> Tensor:
        """How often each expert was chosen, and last the number of choices that were made."""
        return self._tally(self._probabilities())

    def loss_sum(self, pool: Pool) -> Tensor:
        """This pass's part of the loss, times the samples that it will be divided by."""
        probabilities = self._probabilities()
        total, samples = pool(self._tally(probabilities))
        factors = total[:-1] * (len(total) - 1) * samples / total[-1].square()
        return ((probabilities.sum(0) * self.weights[:, None]).sum(0) * factors.float()).sum()

    def _probabilities(self) -> Tensor:
        return torch.stack([each.reshape(len(self.weights), -1) for each in self.logits]).float().softmax(-1)

    def _tally(self, probabilities: Tensor) -> Tensor:
        layers, _, experts = probabilities.shape
        chosen = probabilities.detach().topk(self.top_k, sorted=False).indices
        weights = self.weights[:, None].expand_as(chosen)
        counts = self.weights.new_zeros(experts).scatter_add_(0, chosen.flatten(), weights.flatten())
        return torch.cat([counts, self.weights.sum()[None] * layers])


def has_experts(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def top_k_of(model: Any) -> int:
    return int(
        getattr(model, "num_experts_per_tok", None) or model.config.get_text_config().num_experts_per_tok
    )


def default_weight(model: Any) -> float:
    """The model's own, if its routers are trained."""
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    if not any(re.search(r"\.(gate|router\w*)\.", name) for name in trained):
        return 0.0
    # Not the config's: some have the key, and no such loss.
    return float(getattr(model, "router_aux_loss_coef", None) or getattr(model, "aux_loss_coef", None) or 0)


def require_known_loss(model: Any, tokens: Tensor) -> None:
    """Ours has to be the one that the architecture itself computes."""
    is_same: Tensor | bool
    try:
        output = model(input_ids=tokens, use_cache=False, output_router_logits=True)
        routing = Routing(
            output.router_logits, torch.ones(tokens.numel(), device=tokens.device), top_k_of(model)
        )
        ours = routing.loss_sum(lambda own: (own, 1))
        is_same = (ours - output.aux_loss).abs() <= max(1e-4, 8 * torch.finfo(output.logits.dtype).eps) * ours
    except (AttributeError, TypeError, ValueError, RuntimeError):
        is_same = False
    if not is_same:
        raise ConfigError(
            f"task.router_loss: {type(model).__name__} does not balance its experts by the usual loss, which is the "
            "only one that can be had for a whole step. To train without one, set task.router_loss=0."
        )
