"""What the inner products of the losses' gradients say, and what PCGrad makes of them. Pure arithmetic."""

import math
from collections.abc import Sequence
from itertools import combinations

Products = Sequence[Sequence[float]]


def describe(names: Sequence[str], products: Products, loss_scale: float) -> dict[str, float]:
    norms = [math.sqrt(max(row[index], 0.0)) for index, row in enumerate(products)]
    metrics = {f"grad/norm/{name}": norm / loss_scale for name, norm in zip(names, norms, strict=True)}
    for i, j in combinations(range(len(names)), 2):
        cosine = products[i][j] / (norms[i] * norms[j]) if norms[i] and norms[j] else math.nan
        metrics[f"grad/cosine/{names[i]}/{names[j]}"] = cosine
    return metrics


def pcgrad(products: Products) -> list[float]:
    """Each gradient's coefficient in the sum of the projected gradients (Yu et al., 2020).

    Each gradient in turn loses its component along every other one that it conflicts with. A projection
    only mixes the gradients, so it can be worked out on their coefficients.
    """
    count = len(products)
    total = [0.0] * count
    for own in range(count):
        mix = [float(index == own) for index in range(count)]
        for other in range(count):
            along = sum(share * products[index][other] for index, share in enumerate(mix))
            if other != own and along < 0 < products[other][other]:
                mix[other] -= along / products[other][other]
        total = [before + share for before, share in zip(total, mix, strict=True)]
    return total
