"""Which parameters have sparse gradients."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydraspeed.errors import ConfigError


def sparse_parameters(module: nn.Module, optimizer: Optimizer | None) -> set[Tensor]:
    embeddings = (part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    found = {embedding.weight for embedding in embeddings if embedding.sparse}
    if isinstance(optimizer, torch.optim.SparseAdam):
        found.update(parameter for group in optimizer.param_groups for parameter in group["params"])
    return found


def refuse_renormalising(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
            raise ConfigError(
                f"The embedding '{name}' has max_norm, which rewrites the rows that a rank happens to look up, so "
                "the ranks' weights would drift apart. Normalise its output instead."
            )
