from itertools import combinations, product

from hypothesis import given
from hypothesis import strategies as st

from tests.covering import cover


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(1, 2), st.integers())
def test_the_kept_cases_hold_every_meeting_of_values(sizes, strength, seed):
    cases = [dict(enumerate(values)) for values in product(*map(range, sizes))]
    kept = [cases[number] for number in cover(cases, strength, seed)]
    for axes in combinations(range(len(sizes)), strength):
        met = {tuple(case[axis] for axis in axes) for case in kept}
        assert met == set(product(*(range(sizes[axis]) for axis in axes)))


def test_a_pairwise_set_is_small():
    assert len(cover([dict(enumerate(values)) for values in product(range(3), repeat=6)], 2, 0)) < 20
