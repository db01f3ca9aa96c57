"""Model FLOPs utilisation: the arithmetic that a model needs, against what its GPUs could do."""

import re

from torch import nn

from hydraspeed.weight_kinds import PACKED_VALUES, values_in

# Dense half-precision TFLOP/s with fp32 sums, from the makers' data sheets. The first match counts.
_PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "G?H[128]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "MI300X": 1307,
}


def peak_flops(gpu: str) -> float | None:
    known = (tera for pattern, tera in _PEAKS.items() if re.search(rf"\b{pattern}\b(?! Laptop)", gpu))
    return next((tera * 1e12 for tera in known), None)


def flops_per_token(model: nn.Module) -> int | None:
    """6 for each trained weight of a matrix, and 4 for a frozen one. Attention's scores are left out.

    None for a mixture of experts, where a token meets only some of the weights.
    """
    if any("expert" in name for name, _ in model.named_modules()):
        return None
    owned = [(module, each) for module in model.modules() for each in module.parameters(recurse=False)]
    # A table is looked up and not multiplied, unless it is also the head.
    matrices = {each for module, each in owned if each.dim() > 1 and not isinstance(module, nn.Embedding)}
    matrices |= {each for _, each in owned if hasattr(each, PACKED_VALUES)}
    matrices |= {model.get_parameter(name) for name in getattr(model, "tied_head", ())}
    return sum((6 if each.requires_grad else 4) * values_in(each) for each in matrices)
