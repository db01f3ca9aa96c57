"""Which micro-batch sizes are worth a trial. Pure arithmetic."""

from dataclasses import dataclass

from hydraspeed.config.batch import ceil_div


@dataclass(frozen=True)
class Candidate:
    mbs: int
    gas: int
    batch_size: int
    # The first and last size that this one stands for.
    same_gas: tuple[int, int]
    # Which combination of the swept settings it belongs to.
    variant: int = 0


def balanced_candidates(
    batch_size: int, ranks: int, min_mbs: int = 1, max_mbs: int | None = None, variant: int = 0
) -> list[Candidate]:
    """One size for each gas, ascending. Larger sizes with that gas would make the very same passes."""
    share = ceil_div(batch_size, ranks)
    largest = min(share, max_mbs or share)
    candidates, mbs = [], min_mbs
    while mbs <= largest:
        gas = ceil_div(share, mbs)
        last = min(largest, share if gas == 1 else (share - 1) // (gas - 1))
        candidates.append(Candidate(mbs, gas, batch_size, (mbs, last), variant))
        mbs = last + 1
    return candidates


def capped_micro_batch_sizes(min_mbs: int, max_mbs: int, max_batch_per_rank: int, count: int) -> list[int]:
    """DeepSpeed's choice: about `count` sizes from the upper half of the range, ending with `max_mbs`.

    Sizes that would accumulate as often as `max_mbs` does under the cap `max_batch_per_rank` are left out.
    """
    arguments = {
        "min_mbs": min_mbs,
        "max_mbs": max_mbs,
        "max_batch_per_rank": max_batch_per_rank,
        "count": count,
    }
    for name, value in arguments.items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")
    if min_mbs > max_mbs:
        raise ValueError(f"min_mbs={min_mbs} is above max_mbs={max_mbs}.")
    lowest = max(min_mbs, max_mbs // 2)
    sizes = range(lowest, max_mbs, max((max_mbs - lowest) // count, 1))
    return [*(size for size in sizes if max_batch_per_rank // size != max_batch_per_rank // max_mbs), max_mbs]


def capped_candidates(
    cap: int, ranks: int, min_mbs: int, max_mbs: int | None, count: int, variant: int = 0
) -> list[Candidate]:
    per_rank = cap // ranks
    largest = min(per_rank, max_mbs or per_rank)
    sizes = capped_micro_batch_sizes(min_mbs, largest, per_rank, count) if min_mbs <= largest else []
    return [
        Candidate(mbs, per_rank // mbs, per_rank // mbs * mbs * ranks, (mbs, mbs), variant) for mbs in sizes
    ]
