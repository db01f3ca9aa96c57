"""What a parameter is, which decides whether it decays and whether Muon updates it. Its shape alone does not say."""

import re
from enum import Enum, auto

from torch import Tensor, nn

# The attribute of a quantized matrix that says how many values its bytes stand for.
PACKED_VALUES = "packed_values"


class Kind(Enum):
    # Multiplies activations: a linear layer's weight, a stack of those, or a convolution's filters.
    MATRIX = auto()
    # Rows that are looked up or used one by one: embeddings, and filters along one axis.
    TABLE = auto()
    # Acts on each channel alone: biases and gains, also those of many experts or heads in one tensor.
    VECTOR = auto()


_VECTOR = re.compile(r".*bias.*|(.*_)?(b\d?|gains?|scales?|gamma|beta|alpha|norm|A_log|D)(_\w+)?|time_\w+")
_TABLE = re.compile(r"(.*_)?(embed\w*|emb|pos|positions?|ape|table|tokens?)(_\w+)?")
# Of the names of a module's classes, and the parameter's own.
_GAIN = re.compile(r"Norm(\dd)?(Gated)?\.weight$|[._](norm|ln)\d?_weights?$")


def kind_of(module: nn.Module, name: str, parameter: Tensor) -> Kind:
    """`name` is the parameter's own, in `module`."""
    if parameter.dim() < 2 or any(_GAIN.search(f"{each.__name__}.{name}") for each in type(module).__mro__):
        return Kind.VECTOR
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d | nn.ConvTranspose1d):
        return Kind.TABLE
    if "weight" in name or name.endswith("proj"):
        return Kind.MATRIX
    if _VECTOR.fullmatch(name):
        return Kind.VECTOR
    if _TABLE.fullmatch(name):
        return Kind.TABLE
    return Kind.MATRIX if sum(size > 1 for size in parameter.shape) > 1 else Kind.VECTOR


def kinds_in(model: nn.Module) -> dict[Tensor, Kind]:
    """A tied parameter is a table if one of its uses is."""
    kinds: dict[Tensor, Kind] = {}
    for path, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            name = path.rpartition(".")[2] if isinstance(module, nn.ParameterList) else key
            if kinds.get(parameter, Kind.MATRIX) is Kind.MATRIX:
                kinds[parameter] = kind_of(module, name, parameter)
    return kinds


def values_in(parameter: Tensor) -> int:
    """More than its elements, if it is quantized."""
    return int(getattr(parameter, PACKED_VALUES, parameter.numel()))
