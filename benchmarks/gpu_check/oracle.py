"""One ZeRO mode, in every precision and wire type, against plain PyTorch on the whole batch."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.gpu_check.engines import DTYPES, build_engine
from benchmarks.gpu_check.models import FEATURES, perceptron

_MBS, _GAS = 4, 2
# Clipping hides a wrong factor, so only the second step's loss is large enough to be clipped.
_LOSS_FACTORS, _CLIP_NORM = (1.0, 8.0, 1.0), 4.0
# The bounds of docs/reference/engine.md.
_WIRE_ERRORS = {"fp32": 0.0, "fp16": 1e-3, "bf16": 8e-3, "int8": 2e-2}


@dataclass(frozen=True)
class _Run:
    weights: dict[str, Tensor]
    # Each step's, before clipping.
    gradient_norms: list[float]


def row(device: torch.device, stage: int, offload: bool) -> tuple[bool, str]:
    """Whether all cases pass, and either the faults or the case that came closest to its tolerance."""
    faults, errors = [], []
    for precision, wire in product(DTYPES, _WIRE_ERRORS):
        case = f"{precision} with {wire} wire" + ("" if dist.get_world_size() > 1 else " (unused)")
        print(f"  {case}:", end=" ")
        run, fault = _through_engine(device, stage, offload, precision, wire)
        everyone: list = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (run, fault))
        error, tolerance = _error(run), _tolerance(precision, wire)
        measured = f"error {error:.1e} (tolerance {tolerance:.1e})"
        fault = (
            next(filter(None, (fault for _, fault in everyone)), None)
            or (measured if error > tolerance else None)
            or _fault_between_ranks([run for run, _ in everyone], precision, wire, error)
        )
        print(f"FAIL: {fault}" if fault else measured)
        faults += [f"{case}: {fault}"] if fault else []
        errors.append((error / tolerance, f"{case}: {measured}"))
    if faults:
        return False, f"{len(faults)} of {len(errors)} cases fail, first {faults[0]}"
    return True, f"{len(errors)} cases, worst {max(errors)[1]}"


def _tolerance(precision: str, wire: str) -> float:
    # A gradient passes through some dozens of roundings, which add up like a random walk. In fp32 the
    # rounding of the weights counts too, and they are up to a hundred times as large as their updates.
    rounding = 4 * torch.finfo(DTYPES[precision]).eps + 200 * torch.finfo(torch.float32).eps
    return rounding + (_WIRE_ERRORS[wire] if dist.get_world_size() > 1 else 0)


def _error(run: _Run) -> float:
    """The largest relative error of any tensor's update, or of any step's gradient norm."""
    start, expected = _model(seed=0).state_dict(), _oracle()
    errors = [
        float((run.weights[name] - weight).norm() / (weight - start[name]).norm())
        for name, weight in expected.weights.items()
    ]
    errors += [
        abs(ours / norm - 1) for ours, norm in zip(run.gradient_norms, expected.gradient_norms, strict=True)
    ]
    # max() would pass over a NaN.
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def _fault_between_ranks(runs: list[_Run], precision: str, wire: str, error: float) -> str | None:
    for rank, run in enumerate(runs):
        if not all(torch.equal(weight, runs[0].weights[name]) for name, weight in run.weights.items()):
            return f"rank {rank} has other weights than rank 0"
    if len(runs) > 1 and precision == "fp32" and error < _WIRE_ERRORS[wire] / 100:
        return f"an error of only {error:.1e} means that the wire was wider than asked"
    return None


@cache
def _oracle() -> _Run:
    """In float64 on the CPU, so that it shares no kernel with what it judges."""
    model = _model(seed=0).double()
    optimizer, norms = _optimizer(model), []
    for step, factor in enumerate(_LOSS_FACTORS):
        inputs = _batch(step).flatten(0, 2).double()
        (factor * _loss(model(inputs), inputs)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), _CLIP_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    if not min(norms) < _CLIP_NORM < max(norms):
        raise RuntimeError(f"Some steps must be clipped and some not, but their norms are {norms}.")
    return _Run(dict(model.state_dict()), norms)


def _through_engine(
    device: torch.device, stage: int, offload: bool, precision: str, wire: str
) -> tuple[_Run, str | None]:
    rank = dist.get_rank()
    # Every rank but the first starts from other weights.
    model = _model(seed=rank).to(device)
    engine = build_engine(
        model,
        _optimizer(model),
        stage,
        offload,
        precision,
        train_micro_batch_size_per_gpu=_MBS,
        gradient_accumulation_steps=_GAS,
        gradient_clipping=_CLIP_NORM,
        communication_data_type=wire,
        # Small enough that this model takes several buckets.
        reduce_bucket_mb=0.01,
    )
    norms = []
    for step, factor in enumerate(_LOSS_FACTORS):
        for inputs in _batch(step)[rank].to(device):
            outputs = engine(inputs)
            engine.backward(factor * _loss(outputs.float(), inputs))
            engine.step()
        norms.append(float(engine.get_global_grad_norm()))
    run = _Run({name: weight.cpu().double() for name, weight in engine.full_state_dict().items()}, norms)
    fault = None
    if (outputs.dtype, outputs.device) != (DTYPES[precision], device):
        fault = f"it computed in {outputs.dtype} on {outputs.device}"
    elif engine.skipped_steps:
        fault = f"{engine.skipped_steps} steps were skipped"
    engine.destroy()
    return run, fault


def _model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return perceptron()


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Adam would hide a wrong factor. The momentum makes the optimizer's sharded state count."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def _batch(step: int) -> Tensor:
    """By rank, pass and sample."""
    generator = torch.Generator().manual_seed(step)
    return torch.randn(dist.get_world_size(), _GAS, _MBS, FEATURES, generator=generator)


def _loss(outputs: Tensor, inputs: Tensor) -> Tensor:
    # The offset gives all samples' gradients a common part. Ranks that cancel would inflate relative errors.
    return (outputs - inputs[:, : outputs.shape[1]].sin() - 1).square().mean()
