"""The batch arithmetic: from what the user gave to who takes which samples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hydraspeed.errors import ConfigError

DEFAULT_SIZE = 32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def balanced_part(whole: range, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges whose lengths differ by at most one, the longer ones first."""
    base, longer = divmod(len(whole), parts)
    start = index * base + min(index, longer)
    return whole[start : start + base + (index < longer)]


@dataclass(frozen=True)
class BatchPlan:
    size: int
    mbs: int
    gas: int
    ranks: int
    # If set, each pass is that many consecutive samples, and only the step's last may have fewer.
    group: int | None = None

    @property
    def largest_share(self) -> int:
        return ceil_div(self.size, self.ranks)

    @property
    def largest_pass(self) -> int:
        return self.mbs if self.group else ceil_div(self.largest_share, self.gas)

    def for_size(self, size: int) -> "BatchPlan":
        """Passes of the same mbs, for another number of samples."""
        return replace(self, size=size, gas=ceil_div(size, self.mbs * self.ranks))

    def capped(self) -> "BatchPlan":
        """With an mbs that a pass can reach."""
        return self if self.group else replace(self, mbs=min(self.mbs, self.largest_share))

    def micro_batches(self, rank: int, passes: Iterable[int] | None = None) -> list[range]:
        """The positions within a step that `rank` takes in each pass. An empty range is a dummy pass."""
        if self.group:
            starts = balanced_part(range(0, self.size, self.group), self.ranks, rank)
            groups = [range(start, min(start + self.group, self.size)) for start in starts]
            return [groups[index] if index < len(groups) else range(0) for index in passes or range(self.gas)]
        share = balanced_part(range(self.size), self.ranks, rank)
        return [balanced_part(share, self.gas, index) for index in passes or range(self.gas)]

    def with_smaller_mbs(self) -> "BatchPlan | None":
        """The next balanced size below the largest pass of this plan."""
        share, below = self.largest_share, 0 if self.group else self.largest_pass - 1
        return plan_batch(self.size, None, ceil_div(share, below), self.ranks) if below else None

    @property
    def overrides(self) -> list[str]:
        return [f"batch.size={self.size}", f"batch.mbs={self.mbs}"]

    @property
    def warning(self) -> str | None:
        share = self.largest_share
        if self.group:
            groups = ceil_div(self.size, self.group)
            idle = f"batch.group_size={self.group} makes {groups} groups, too few to keep {self.ranks} ranks busy."
            return idle if groups < self.ranks else None
        if self.mbs > share:
            return (
                f"batch.mbs={self.mbs} is above a rank's share of the batch, so passes hold {share} samples."
            )
        if self.gas > share:
            return (
                f"batch.gas={self.gas} is above a rank's {share} samples, so some passes do no useful work."
            )
        return None


def plan_batch(
    size: int | None, mbs: int | None, gas: int | None, ranks: int, group: int | None = None
) -> BatchPlan:
    if size is None:
        size = mbs * gas * ranks if mbs and gas else DEFAULT_SIZE
    if size < ranks:
        raise ConfigError(f"batch.size={size} is below the {ranks} ranks. The nearest valid size is {ranks}.")
    if group is not None:
        return _in_groups(size, mbs, gas, ranks, group)
    share = ceil_div(size, ranks)
    if mbs is None:
        return BatchPlan(size, ceil_div(share, gas or 1), gas or 1, ranks)
    needed = ceil_div(share, mbs)
    if gas is not None and gas != needed:
        raise ConfigError(
            f"batch.size={size}, batch.mbs={mbs} and batch.gas={gas} do not add up: on {ranks} ranks, a share "
            f"of {share} samples takes {needed} passes. Use batch.gas={needed} or "
            f"batch.size={mbs * gas * ranks}, or leave one of the three out."
        )
    return BatchPlan(size, mbs, needed, ranks)


def _in_groups(size: int, mbs: int | None, gas: int | None, ranks: int, group: int) -> BatchPlan:
    if group > size:
        raise ConfigError(f"batch.group_size={group} is above batch.size={size}.")
    if mbs is not None and mbs < group:
        raise ConfigError(
            f"batch.mbs={mbs} is below batch.group_size={group}, and one group is one forward pass. "
            "Leave batch.mbs out."
        )
    plan = BatchPlan(size, group, 1, ranks, group).for_size(size)
    if gas is not None and gas != plan.gas:
        raise ConfigError(
            f"batch.gas={gas} does not fit batch.group_size={group}: on {ranks} ranks, {size} samples take "
            f"{plan.gas} passes. Leave batch.gas out."
        )
    return plan
