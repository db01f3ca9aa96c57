"""`deepspeed.runtime.lr_schedules`: the config's schedulers, for a script that builds one itself."""

from typing import Any

from torch.optim import Optimizer

from hydraspeed.dropin.config.scheduler import read_scheduler
from hydraspeed.dropin.schedulers import Scheduler, build_scheduler
from hydraspeed.errors import ConfigError


class _FromArguments(Scheduler):
    # The scheduler's type in a config, and the arguments that may come by position.
    _kind: str
    _positions: str

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        names = [*self._positions.split(), "last_batch_iteration"]
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise ConfigError(
                f"{self._kind} takes the optimizer, and then each of these once: {', '.join(names)}."
            )
        plan = read_scheduler(self._kind, dict(zip(names, args, strict=False)) | kwargs, auto_peak=False)
        vars(self).update(vars(build_scheduler(plan, optimizer)))


class WarmupLR(_FromArguments):
    _kind, _positions = "WarmupLR", "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type"


class WarmupDecayLR(WarmupLR):
    _kind, _positions = "WarmupDecayLR", f"total_num_steps {WarmupLR._positions}"


class WarmupCosineLR(_FromArguments):
    _kind = "WarmupCosineLR"
    _positions = "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio warmup_type"


class LRRangeTest(_FromArguments):
    _kind = "LRRangeTest"
    _positions = (
        "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase"
    )


class OneCycle(_FromArguments):
    _kind = "OneCycle"
    _positions = """cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
        cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom
        decay_mom_rate"""


VALID_LR_SCHEDULES = [
    each.__name__ for each in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
]
