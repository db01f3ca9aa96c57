"""Under which splits of a step a task that depends on them is still right, and what to say under the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from hydraspeed.config.batch import BatchPlan
from hydraspeed.errors import ConfigError

if TYPE_CHECKING:
    from hydraspeed.train.workload import Workload

_GROUPS = "Set batch.group_size, as to 32, and each group of that many samples is one micro-batch"


class Kind(Enum):
    # No setting makes it right.
    NOT_A_SUM = auto()
    # Right where a pass is the whole step or a group.
    INTERACTION = auto()
    # Also right with one pass on each rank.
    BATCH_NORM = auto()
    # Right only if all passes run in turn, in one process.
    STATE = auto()


@dataclass(frozen=True)
class Finding:
    kind: Kind
    # A whole message if it is not a sum; else a clause, or for BatchNorm the layer's name.
    reason: str


def refusal(finding: Finding, plan: BatchPlan) -> ConfigError | None:
    passes = plan.gas * plan.ranks
    lead = f"The result would depend on how a step is split, here into {passes} passes, because"
    match finding.kind:
        case Kind.NOT_A_SUM:
            return ConfigError(finding.reason)
        case Kind.BATCH_NORM if plan.gas > 1 and not plan.group:
            return batch_norm_refusal(finding.reason, plan.gas)
        case Kind.INTERACTION if passes > 1 and not plan.group:
            return ConfigError(
                f"{lead} {finding.reason}. {_GROUPS}. For a loss over the whole step, set couples_samples and add "
                "represent()."
            )
        case Kind.STATE if passes > 1 and not (plan.group and plan.ranks == 1):
            return ConfigError(
                f"{lead} {finding.reason}. Change it in after_step(), or use one rank (launch.ranks_per_node=1) "
                "with one pass or with batch.group_size."
            )
    return None


def batch_norm_refusal(name: str, gas: int) -> ConfigError:
    return ConfigError(
        f"The result would depend on how a step is split, here into {gas} passes on each rank, because the "
        f"BatchNorm layer {name} takes a batch's statistics. {_GROUPS}, or take the step in one pass (batch.gas=1, "
        "and no batch.mbs), which gives it the statistics of all ranks."
    )


def tuning_refusal(reason: str) -> ConfigError:
    return ConfigError(
        f"Tuning the micro-batch size would change this task's result, because {reason}. Train without tuning: "
        "in one pass, or with batch.group_size, which fixes the micro-batch size. GroupNorm and LayerNorm can be tuned."
    )


def enforce(
    findings: Iterable[Finding], plan: BatchPlan, workload: "Workload", warn: Callable[[str], None]
) -> None:
    """A run that a release has stored goes on as it began."""
    for error in filter(None, (refusal(each, plan) for each in findings)):
        if workload.stored_pass_size is None:
            raise error
        warn(f"A new run would be refused. {error}")
