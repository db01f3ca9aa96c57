"""A model's repeated blocks: the units that are recomputed, compiled and sharded."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from hydraspeed.engine.model.repeats import differ, excerpt
from hydraspeed.engine.model.rewind import Rewind
from hydraspeed.errors import ConfigError
from hydraspeed.private.torch import donate_buffers, keep_equal_sizes_apart


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters whose class occurs more than once among their siblings."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    repeats = Counter(map(type, children))
    is_list = isinstance(model, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    blocks = []
    for child in children:
        is_callable = not isinstance(
            child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
        )
        inner = find_blocks(child)
        # Outside a list, two Linear layers are just layers, and two towers with blocks are not blocks.
        is_composite = next(child.children(), None) is not None and not inner
        repeated = repeats[type(child)] > 1 or (isinstance(model, nn.ModuleList) and len(model) == 1)
        blocks += [child] if is_callable and repeated and (is_list or is_composite) else inner
    return list(dict.fromkeys(blocks))


def recompute(model: nn.Module, blocks: Sequence[nn.Module] | None = None, fraction: float = 1.0) -> None:
    """Keep only each block's input, and run the block again in the backward pass. Names stay as they are.

    A fraction takes the first blocks: by the time that those run again, the others' activations are gone.
    """
    names = {module: name for name, module in model.named_modules()}
    blocks = _required(model, blocks, "backward.recompute")
    for block in blocks[: blocks_in(fraction, len(blocks))]:
        block.forward = _Recomputed(names.get(block) or type(block).__name__, block)


def blocks_in(fraction: float, blocks: int) -> int:
    """Rounded up, but 0.28 of 25 is 7, whatever floats make of it."""
    return math.ceil(Decimal(str(fraction)) * blocks)


def fraction_for(count: int, blocks: int) -> float:
    """One that stands for that many, in few digits."""
    shortened = (count * 10**digits // blocks / 10**digits for digits in itertools.count(2))
    return next(float(each) for each in shortened if blocks_in(each, blocks) == count)


def compile_blocks(
    model: nn.Module, blocks: Sequence[nn.Module] | None, retain_graph: bool, any_shape: bool = False
) -> None:
    """Block by block: equal blocks share one compilation, and gradients still arrive, and leave, in turn.

    Without `any_shape`, a block is compiled for its first shape, and once more if that ever changes.
    """
    # An earlier trial's shapes would make this model's dynamic, and use up the allowed recompilations.
    torch.compiler.reset()
    donate_buffers(not retain_graph)  # Or a compiled backward pass could not run twice.
    keep_equal_sizes_apart()
    for block in _required(model, blocks, "compile"):
        block.forward = torch.compile(block.forward, dynamic=any_shape or None)


def _required(model: nn.Module, blocks: Sequence[nn.Module] | None, key: str) -> Sequence[nn.Module]:
    blocks = find_blocks(model) if blocks is None else blocks
    if not blocks:
        raise ConfigError(
            f"{key}: {type(model).__name__} has no repeated blocks. Put them in an nn.ModuleList, or give the "
            "task a blocks(model) method that lists them."
        )
    return blocks


class _Recomputed:
    """A block's forward method."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self._name, self._block, self._forward = name, block, block.forward
        self._passes = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        self._passes += 1
        # A comparison waits for the device. The interval is prime, so that it meets each pass of a step in turn.
        compares = self._passes <= 8 or self._passes % 101 == 0
        outputs: list[list[Tensor]] = []

        def run(*values: Any) -> Any:
            output = self._forward(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )
            if compares:
                outputs.append(excerpt(output))
                if len(outputs) > 1 and differ(outputs[0], outputs.pop()):
                    raise ConfigError(
                        f"backward.recompute: {self._name} gave another output when it ran again, so its gradient "
                        "would be wrong. It depends on something outside its modules that has changed since, such "
                        "as a global switch or a generator of its own. Make that an attribute, or do not recompute."
                    )
            return output

        with set_checkpoint_early_stop(not compares):
            # All by position: that is where checkpoint looks for the devices whose random state it must keep.
            return checkpoint(
                run,
                *args,
                *kwargs.values(),
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), Rewind(self._block)),
            )
