"""What a sweep searches: the variants of the settings, and each one's sizes."""

import operator
from dataclasses import dataclass
from functools import cached_property

from hydraspeed.autotune.candidates import Candidate, balanced_candidates, capped_candidates
from hydraspeed.autotune.search import VariantSizes
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.command import key_of
from hydraspeed.config.schema import AutotuneSettings, Settings
from hydraspeed.config.support import UnsupportedError
from hydraspeed.errors import ConfigError

_SIZES = ("batch.size", "batch.mbs", "batch.gas")


@dataclass(frozen=True)
class Variant:
    """One combination of the swept overrides."""

    overrides: tuple[str, ...]
    settings: Settings
    # Whether its mbs or gas is itself swept, which leaves nothing to choose.
    pinned: bool = False


@dataclass(frozen=True)
class Space:
    variants: tuple[Variant, ...]
    ranks: int

    @property
    def rules(self) -> AutotuneSettings:
        return self.variants[0].settings.autotune

    @cached_property
    def variant_sizes(self) -> list[VariantSizes]:
        return [
            VariantSizes(self._sizes(index), self._outrun_by(index)) for index in range(len(self.variants))
        ]

    @property
    def candidates(self) -> list[Candidate]:
        return [
            candidate for sizes_of_variant in self.variant_sizes for candidate in sizes_of_variant.candidates
        ]

    @property
    def configured(self) -> Candidate | None:
        """What would run without tuning, with the first value of whatever is swept."""
        mbs = self.variants[0].settings.batch.plan(self.ranks).capped().mbs
        return next(
            (
                each
                for each in self.variant_sizes[0].candidates
                if each.same_gas[0] <= mbs <= each.same_gas[1]
            ),
            None,
        )

    def refusals(self, have_bf16: bool) -> dict[int, UnsupportedError]:
        """By variant: those that only the devices rule out."""
        found = {}
        for number, variant in enumerate(self.variants):
            try:
                variant.settings.on_devices(have_bf16)
            except UnsupportedError as refusal:
                found[number] = refusal
        return found

    def plan(self, candidate: Candidate) -> BatchPlan:
        group = self.variants[candidate.variant].settings.batch.group_size
        return BatchPlan(candidate.batch_size, candidate.mbs, candidate.gas, self.ranks, group)

    def settings(self, candidate: Candidate) -> Settings:
        return self.variants[candidate.variant].settings.with_batch(candidate.batch_size, candidate.mbs)

    def overrides(self, candidate: Candidate) -> list[str]:
        swept = self.variants[candidate.variant].overrides
        return [*(each for each in swept if key_of(each) not in _SIZES), *self.plan(candidate).overrides]

    def _sizes(self, index: int) -> list[Candidate]:
        rules, variant = self.rules, self.variants[index]
        plan = variant.settings.batch.plan(self.ranks)
        if plan.group:
            if not rules.min_mbs <= plan.group <= (rules.max_mbs or plan.group):
                raise ConfigError(
                    f"autotune.min_mbs and autotune.max_mbs leave out batch.group_size={plan.group}, the only size "
                    "that a pass may have."
                )
            return [Candidate(plan.mbs, plan.gas, plan.size, (plan.mbs, plan.mbs), index)]
        low, high = (plan.capped().mbs,) * 2 if variant.pinned else (rules.min_mbs, rules.max_mbs)
        if rules.sizes == "balanced":
            sizes = balanced_candidates(plan.size, self.ranks, low, high, index)
        else:
            assert rules.count is not None
            sizes = capped_candidates(plan.size, self.ranks, low, high, rules.count, index)
        if not sizes:
            raise ConfigError(
                f"autotune.min_mbs={low} leaves no size to try: batch.size={plan.size} on {self.ranks} ranks "
                f"allows at most {plan.size // self.ranks}."
            )
        return sizes

    def _outrun_by(self, index: int) -> tuple[int, ...]:
        if not self.rules.prune:
            return ()
        work, rest = self._work_and_rest[index]
        return tuple(
            other
            for other, (less, its_rest) in enumerate(self._work_and_rest)
            if less != work and all(map(operator.le, less, work)) and its_rest == rest
        )

    @cached_property
    def _work_and_rest(self) -> list[tuple[tuple[float, int], object]]:
        """Each variant's work that only saves memory, and its other settings.

        Stage 1 is no such work: it also divides the optimizer's.
        """
        keys = {"zero": {"stage"}, "backward": {"recompute", "recompute_fraction"}}
        return [
            ((each.backward.recomputed_share, max(1, each.zero.stage)), each.model_dump(exclude=keys))
            for each in (variant.settings for variant in self.variants)
        ]
