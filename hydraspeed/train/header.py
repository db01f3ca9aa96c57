"""The few lines that say what is about to run."""

from typing import TYPE_CHECKING

from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings

if TYPE_CHECKING:
    from hydraspeed.engine.engine import Engine
    from hydraspeed.train.workload import Workload


def describe(settings: Settings, plan: BatchPlan, workload: "Workload", engine: "Engine") -> list[list[str]]:
    from hydraspeed.weight_kinds import values_in  # Not at the top: quick commands import no torch.

    world, held_out = workload.world, sum(each.length for each in workload.scored.values())
    names = f" ({', '.join(workload.scored)})" if any(workload.scored) else ""
    training = (
        "a stream for training,"
        if workload.training.has_streams
        else f"{workload.training.length:,} training"
    )
    parameters = sum(map(values_in, engine.model.parameters()))
    frozen = sum(each.numel() for each in engine.model.parameters() if not each.requires_grad) / max(
        1, parameters
    )
    precision = f"{'held and ' * settings.half_weights}computed in {settings.precision}"
    precision += ", with TF32 products" * (engine.uses_tf32 and settings.precision == "fp32")
    nodes = world.size // world.local_size
    where = "GPUs, over NCCL" if world.accelerator.is_gpu else "CPUs, over gloo"
    exact = plan.size == plan.mbs * plan.gas * plan.ranks
    unit = "groups of" if plan.group else "mbs"
    product = f"{unit} {plan.mbs} × gas {plan.gas} × {plan.ranks} rank{'s' * (plan.ranks > 1)}"
    return [
        [
            "Model",
            f"{type(engine.model).__name__} with {parameters:,} parameters, {precision}",
        ],
        [
            "Data",
            f"{training} and {held_out:,} validation samples{names}",
        ],
        *map(list, workload.notices.facts.items()),
        ["Ranks", f"{world.size} on {where}" + (f", across {nodes} nodes" if nodes > 1 else "")],
        ["Batch", f"{plan.size} samples {'=' if exact else 'within'} {product}"],
        ["Optim", _rate(settings, engine)],
        *(
            [["ZeRO", _zero(settings, engine.exchange.shards.size, world.size)]]
            if settings.zero.stage
            else []
        ),
        ["Wire", _wire(settings, world.size)],
        *(
            ["Hint", hint]
            for hint in (_fp32_hint(engine), half_weights_hint(settings, world.size, frozen))
            if hint
        ),
    ]


def half_weights_hint(settings: Settings, ranks: int, frozen_share: float = 0.0) -> str | None:
    """It changes rounding, so nothing turns it on but the user."""
    sends_weights = settings.zero.stage > 0 and ranks > 1
    if (
        settings.half_weights
        or settings.precision in ("fp32", "auto")
        or not (sends_weights or frozen_share > 0.5)
    ):
        return None
    gain = "halve the weights' traffic" if sends_weights else "halve the frozen weights' memory"
    return f"half_weights=true would {gain}, and round a little more"


def _fp32_hint(engine: "Engine") -> str | None:
    """By NVIDIA's figures for the A100 and the H100, bf16 has 15 times fp32's peak rate, and twice TF32's."""
    accelerator = engine.world.accelerator
    if engine.settings.precision != "fp32" or not accelerator.is_gpu:
        return None
    if not accelerator.has_bf16():
        return "fp32 leaves the GPU's tensor cores idle: precision=fp16 is often several times as fast"
    return (
        f"fp32 takes up to {2 if engine.uses_tf32 else 15} times as long for matrix products on this GPU, and twice "
        "the memory for activations. Try precision=bf16 half_weights=true, which a new run's precision=auto chooses"
    )


def _rate(settings: Settings, engine: "Engine") -> str:
    assert engine.optimizer is not None
    rates = sorted({float(group["lr"]) for group in engine.optimizer.param_groups})
    schedule = settings.schedule
    peak = f"{rates[0]:g}" + (f" to {rates[-1]:g}" if len(rates) > 1 else "")
    warm_up = f" after {schedule.warmup_steps} step{'s' * (schedule.warmup_steps > 1)} of warm-up"
    name = settings.optim["_target_"].rpartition(".")[2]
    return f"lr {peak} with {name}, {schedule.shape}{warm_up if schedule.warmup_steps else ''}"


def _zero(settings: Settings, group: int, ranks: int) -> str:
    sharded = ("optimizer state", "optimizer state and gradients", "optimizer state, gradients and weights")
    what = f"shards {sharded[settings.zero.stage - 1]}" if ranks > 1 else "one rank has nothing to shard"
    if group < ranks:
        what += f" within each of {ranks // group} groups of {group}"
    what += ", in host memory" * bool(settings.zero.offload)
    what += ", and gathers only the weights' changes" * (settings.zero.delta_gather and group > 1)
    return f"stage {settings.zero.stage}: {what}"


def _wire(settings: Settings, ranks: int) -> str:
    wire_type = settings.for_engine().wire_type
    if ranks == 1:
        return f"{wire_type}, but with one rank nothing is sent or rounded"
    if settings.comm.algorithm == "allreduce":
        return f"{wire_type}, cast and summed by the backend's all-reduce"
    return wire_type if wire_type == "fp32" else f"{wire_type}, summed in fp32"
