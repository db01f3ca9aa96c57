"""Memory on four ranks with Adam: what a rank holds between micro-batches, and its peak beside DeepSpeed's."""

import gc
import sys
import warnings
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
import torch.distributed.tensor

from benchmarks import contenders, harness
from benchmarks.wire_bytes import kernel_bytes
from hydraspeed.engine.implicit.watched import WatchedParameter
from hydraspeed.tracking import memory

RANKS, GAS = 4, 3
IDEAL_BYTES = {1: 8 + 8 / RANKS, 2: 4 + 12 / RANKS, 3: 16 / RANKS}
HALF_HELD, HALF_FROZEN, HALF_SENT = {1: 9.5, 2: 6.6, 3: 4.8}, {2: 2.1, 3: 0.9}, {1: 4.1, 2: 4.1, 3: 6.1}


def held_bytes() -> int:
    """All the storage that any live tensor uses, whoever owns it."""
    storages = {}
    with warnings.catch_warnings(action="ignore"):
        kinds = (torch.Tensor, torch.nn.Parameter, WatchedParameter)
        tensors = [each for each in gc.get_objects() if type(each) in kinds]
        sharded = [each for each in gc.get_objects() if isinstance(each, torch.distributed.tensor.DTensor)]
        gradients = [each.grad for each in tensors + sharded if each.is_leaf and each.grad is not None]
    for tensor in (getattr(each, "_local_tensor", each) for each in tensors + sharded + gradients):
        if tensor.layout == torch.strided and not tensor.is_meta:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())


def measure(framework: str, stage: int) -> None:
    """In processes of its own, so that nothing else is in the peak. That is counted from after the imports."""
    device = harness.join()
    __import__(framework), __import__("torch._dynamo"), __import__("hydraspeed.dropin.initialize")
    memory.reset_peak(device)
    start = memory.peak_mb(device)
    model = harness.transformer(device, width=768, layers=6)
    count = sum(parameter.numel() for parameter in model.parameters())
    engine = contenders.engine_for(framework, model, stage=stage, gas=GAS)
    memory.reset_peak(device)
    for micro in range(GAS + 2):
        engine.backward(sum(contenders.two_losses(engine, harness.tokens(micro, device, mbs=1))))
        engine.step()
    gc.collect()
    figures = torch.tensor([held_bytes() / count, memory.peak_mb(device) - start])
    torch.distributed.all_reduce(figures, torch.distributed.ReduceOp.MAX)
    held, peak = figures.tolist()
    label = f"{framework}, stage {stage}: peak {peak:.0f} MB"
    if framework == "hydraspeed":
        harness.report(f"{label}, holds {held:.2f} B a parameter", [held / IDEAL_BYTES[stage]], at_most=1.15)
    else:
        harness.say(f"  {label}")


def measure_half_weights() -> None:
    """With gas 1 and 16 blocks: the most that is held before or after the backward pass, and the bytes sent."""
    device = harness.join()
    for stage, frozen in ((1, False), (2, False), (3, False), (2, True), (3, True)):
        gc.collect()
        before, held = held_bytes(), []
        model = harness.transformer(device, width=192, layers=16).requires_grad_(not frozen)
        model.norm.requires_grad_(True)
        count = sum(parameter.numel() for parameter in model.parameters())
        engine = contenders.engine_for("hydraspeed", model, stage=stage, bf16=True)
        for step in range(3):
            sent = kernel_bytes()
            held.append(held_bytes())
            engine.backward(sum(contenders.two_losses(engine, harness.tokens(step, device, mbs=1))))
            held.append(held_bytes())
            engine.step()
            sent = kernel_bytes() - sent
        name = f"half weights, stage {stage}{', frozen' * frozen}"
        most = HALF_FROZEN[stage] if frozen else HALF_HELD[stage]
        harness.report(f"{name}: bytes held for a parameter", [(max(held) - before) / count], at_most=most)
        wire = sent / count * RANKS / (RANKS - 1)
        harness.report(
            f"{name}: bytes sent, without (N-1)/N", [wire], at_most=None if frozen else HALF_SENT[stage]
        )
        engine.destroy()
        del engine, model


if __name__ == "__main__":
    if harness.is_rank() and sys.argv[1:] == ["half"]:
        measure_half_weights()
    elif harness.is_rank():
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        harness.launch("benchmarks.memory", "half", ranks=RANKS)
        harness.say("Memory of a 43M-parameter transformer in fp32. What is held, against the ideal")
        for stage in IDEAL_BYTES:
            for framework in ("hydraspeed", "deepspeed")[: 1 + contenders.HAS_DEEPSPEED]:
                harness.launch("benchmarks.memory", framework, str(stage), ranks=RANKS)
