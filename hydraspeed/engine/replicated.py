"""Stage 0: every rank holds the whole model, and the gradients are averaged once in each step."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydraspeed.comm.exchange import bucket_length
from hydraspeed.comm.sparse import average_sparse
from hydraspeed.comm.team import Team
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.buckets import Buckets
from hydraspeed.engine.layout import Layout
from hydraspeed.engine.norm import values_of
from hydraspeed.engine.sparse import sparse_parameters
from hydraspeed.engine.strategy import Strategy
from hydraspeed.errors import ConfigError


class Replicated(Strategy):
    def __init__(
        self, module: nn.Module, optimizer: Optimizer | None, team: Team, settings: EngineSettings
    ) -> None:
        super().__init__(module, optimizer, team, settings)
        self._bucket_length = bucket_length(settings, team.size, self.dtype)
        self._plain_passes = 0
        self._expected_plain_passes = 1
        require_same_model(team, [*self.parameters, *module.buffers()])
        team.copy_from_first([*self.parameters, *module.buffers()])
        self._lay_out()

    def backward(self, loss: Tensor, retain_graph: bool, last_micro_batch: bool) -> None:
        # A loop that makes two plain passes will again, and sending after the first would double the traffic.
        may_be_last = last_micro_batch and not retain_graph
        self._plain_passes += may_be_last
        sends = may_be_last and self._plain_passes >= self._expected_plain_passes and not self._buckets.begun
        with self._buckets.sending_pass() if sends else nullcontext():
            super().backward(loss, retain_graph, last_micro_batch)

    def reduce(self) -> None:
        known = set(self.parameters)
        new = self._watch_new_parameters()
        sparse_used = [parameter.grad is not None for parameter in self._sparse]
        used, (grew, *sparse_used) = self._buckets.settle(self.team, [bool(new), *sparse_used])
        for parameter, is_used in zip(self._dense, used, strict=True):
            if not is_used:  # So that weight decay and momentum leave it alone, as in one process.
                parameter.grad = None
        if grew:
            self._buckets.close()
            require_same_model(self.team, self.parameters)
            self.team.copy_from_first([parameter for parameter in self.parameters if parameter not in known])
            self._lay_out()
            self.reduce()
            return
        for parameter, is_used in zip(self._sparse, sparse_used, strict=True):
            if is_used:
                parameter.grad = average_sparse(parameter, self.team, self.courier, self._bucket_length)

    def gradient_values(self) -> list[Tensor]:
        return [self._buckets.flat, *(values_of(each.grad) for each in self._sparse if each.grad is not None)]

    def zero_grad(self) -> None:
        self._buckets.drop()
        super().zero_grad()

    def end_step(self) -> None:
        self._buckets.start_over()
        self._expected_plain_passes, self._plain_passes = self._plain_passes, 0
        super().end_step()

    def close(self) -> None:
        self._buckets.close()
        super().close()

    def _lay_out(self) -> None:
        sparse = sparse_parameters(self.module, self.optimizer)
        # Gradients tend to arrive in the reverse of the order in which parameters were made.
        trainable = [parameter for parameter in reversed(self.parameters) if parameter in self._watched]
        self._sparse = [parameter for parameter in trainable if parameter in sparse]
        self._dense = [parameter for parameter in trainable if parameter not in sparse]
        layout = Layout([parameter.numel() for parameter in self._dense], self._bucket_length, self.team.size)
        flat = torch.zeros(layout.length, dtype=self.dtype, device=self.device)
        self._buckets = Buckets(self._dense, layout, flat, self.courier)


def require_same_model(team: Team, tensors: list[Tensor]) -> None:
    """Refuse ranks with different models, which would otherwise abort inside a collective."""
    own = [(tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad) for tensor in tensors]
    differs = team.gather(team.from_first(own) != own)
    if any(differs):
        raise ConfigError(
            f"The model on rank {differs.index(True)} differs from rank 0's in the number, shapes or types of "
            "its tensors, or in which of them are frozen."
        )
