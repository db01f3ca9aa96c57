from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hydraspeed
from hydraspeed.autotune.candidates import balanced_candidates
from tests.commands import lines

# The sizes that DeepSpeed 0.20.3 picks for these inputs.
DEEPSPEED = lines(Path(__file__).parents[1] / "data" / "capped_candidates.jsonl")


def test_twelve_samples_a_rank():
    found = balanced_candidates(24, 2)
    assert [each.mbs for each in found] == [1, 2, 3, 4, 6, 12]
    assert [each.same_gas for each in found[3:]] == [(4, 5), (6, 11), (12, 12)]


def test_sizes_between_powers_of_two_are_candidates():
    sizes = [each.mbs for each in balanced_candidates(1024, 2)]
    assert len(sizes) == 45
    assert {74, 86} <= set(sizes)


@given(st.integers(1, 600), st.integers(1, 4), st.integers(1, 30), st.integers(0, 600))
def test_every_size_in_range_is_stood_for_by_the_smallest_with_its_gas(size, ranks, low, extra):
    share = -(-size // ranks)
    found = balanced_candidates(size, ranks, low, low + extra)
    covered = [(mbs, each) for each in found for mbs in range(each.same_gas[0], each.same_gas[1] + 1)]
    assert [mbs for mbs, _ in covered] == list(range(low, min(share, low + extra) + 1))
    assert all(-(-share // mbs) == each.gas and each.batch_size == size for mbs, each in covered)
    assert len({each.gas for each in found}) == len(found)


def test_capped_picks_what_deepspeed_picks():
    capped = hydraspeed.autotune.capped_micro_batch_sizes
    assert capped(1, 32, 64, 8) == [16, 18, 20, 32]
    assert len(DEEPSPEED) == 40
    for case in DEEPSPEED:
        assert (
            capped(case["min_mbs"], case["max_mbs"], case["max_batch_per_rank"], case["count"])
            == case["sizes"]
        )
    with pytest.raises(ValueError, match="count"):
        capped(1, 32, 64, 0)
