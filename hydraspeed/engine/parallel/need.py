"""The order in which the next forward pass will need the buckets, going by the last one."""

from collections.abc import Sequence

from hydraspeed.engine.parallel.layout import Layout
from hydraspeed.engine.parameters import Entry


def need_flags(entries: Sequence[Entry], layout: Layout) -> list[int]:
    """Negated, so that their maximum over the ranks is the earliest use on any."""
    never = len(entries) << 8
    return [-min([never, *(entries[index].first_use for index in members)]) for members in layout.members]


def buckets_by_need(agreed: Sequence[int]) -> list[int]:
    """Buckets lie in the order of the backward pass, so where nothing else is known the last comes first."""
    return sorted(range(len(agreed)), key=lambda bucket: (agreed[bucket], bucket), reverse=True)
