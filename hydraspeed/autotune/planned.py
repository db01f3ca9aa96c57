"""The plan's peak of tensors for a sweep's candidates."""

from hydraspeed.autotune.space import Space
from hydraspeed.errors import ConfigError
from hydraspeed.launch.rank import Rank
from hydraspeed.plan.forecast import Cluster, PlannerFailed, Question, ask
from hydraspeed.plan.sizes import interpolate
from hydraspeed.tracking.memory import MB
from hydraspeed.train.workload import Workload

# A model with fewer weights than this share of a CPU's memory is tuned sooner than it is planned.
_WORTH_PLANNING = 0.02
_START_S = 60


def is_worth_planning(space: Space, workload: Workload, limit_mb: float) -> bool:
    return (
        workload.world.device.type == "cuda"
        or space.rules.memory_limit_mb is not None
        or sum(each.nbytes for each in workload.model.parameters()) / MB > _WORTH_PLANNING * limit_mb
    )


def planned_mb(
    space: Space, workload: Workload, rank: Rank, limit_mb: float, runtime_mb: float
) -> list[float]:
    """For each candidate in turn, or 0 where the plan cannot say. One rank calls this."""
    world, on_gpu = rank.world, rank.world.device.type == "cuda"
    refused = space.refusals(has_bf16 := world.accelerator.has_bf16())
    smallest = (
        sizes.candidates[0] for number, sizes in enumerate(space.variant_sizes) if number not in refused
    )
    variants = {
        each.variant: settings.on_devices(has_bf16)
        for each in smallest
        if workload.serves(settings := space.settings(each))
        # For these the plan errs high.
        and not (settings.compile or (on_gpu and settings.zero.offload))
    }
    if not variants:
        return []
    rank.events.note("Predicting the candidates' memory on fake tensors.")
    question = Question(
        list(variants.values()), Cluster(world.size, world.local_size, on_gpu), limit_mb, runtime_mb
    )
    rank.heartbeat.excuse(2 * (timeout_s := _START_S + space.rules.trial_timeout_s * len(variants)))
    try:
        answer = ask(question, lambda event: None, timeout_s)
    except (ConfigError, PlannerFailed) as failure:
        rank.events.note(f"There is no plan, so trials will show what fits. {failure}")
        return []
    if answer.is_sparse:
        return []
    if obstacle := next((each.obstacle for each in answer.forecasts if each.obstacle), None):
        rank.events.note(f"The plan leaves out activations: the step cannot run on fake tensors, {obstacle}.")
    peaks = {number: each.peaks_mb for number, each in zip(variants, answer.forecasts, strict=True)}
    return [
        interpolate(peaks[each.variant], each.mbs) if peaks.get(each.variant) else 0
        for each in space.candidates
    ]
