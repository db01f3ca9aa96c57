"""`@pytest.mark.covering(n)` keeps a few of a test's cases for CI, and leaves the rest to `make test-full`.

In those few, any n of the test's parameters still take all their values together: 2 makes a pairwise set.
"""

import random
from collections import defaultdict
from itertools import combinations

import pytest


def in_full(*cases):
    """For `parametrize`: cases that only `make test-full` runs."""
    return [
        pytest.param(*each if isinstance(each, tuple) else [each], marks=pytest.mark.full) for each in cases
    ]


def cover(cases, strength, seed):
    """Greedily, the numbers of some of these dicts. The seed breaks ties, so that tests differ in what they keep."""
    meetings = [set(combinations(sorted(case.items()), min(strength, len(case)))) for case in cases]
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    unmet, kept = set().union(*meetings), set()
    while unmet:
        best = max(order, key=lambda number: len(meetings[number] & unmet))
        kept.add(best)
        unmet -= meetings[best]
    return kept


def mark_the_rest(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering") and hasattr(item, "callspec"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for name, cases in tests.items():
        [strength] = cases[0].get_closest_marker("covering").args
        kept = cover([_parameters(case) for case in cases], strength, name)
        for number, case in enumerate(cases):
            if number not in kept:
                case.add_marker(pytest.mark.full)


def _parameters(item):
    """Each key of a dict counts as a parameter."""
    return {
        f"{name}.{key}": repr(each)
        for name, value in item.callspec.params.items()
        for key, each in (value.items() if isinstance(value, dict) else [("", value)])
    }
