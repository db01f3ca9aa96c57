"""The pure search, held against trying everything."""

import math
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hydraspeed.autotune.candidates import balanced_candidates
from hydraspeed.autotune.evidence import Evidence, Result
from hydraspeed.autotune.search import Plan, Rules, Search, VariantSizes


class Machine:
    """A pass costs a fixed time, a time for each sample, and more once it falls out of the cache."""

    def __init__(self, overhead=1.0, crowding=0.0, limit=math.inf, disturbed=None):
        self.overhead, self.crowding, self.limit, self.disturbed = overhead, crowding, limit, disturbed
        self.calls = []

    def speed(self, candidate):
        size = candidate.batch_size / candidate.gas
        return size / (self.overhead + size + self.crowding * size**2)

    def memory(self, candidate):
        return 100 + 10 * candidate.mbs

    def __call__(self, candidate, rehearse):
        self.calls.append(candidate)
        if self.memory(candidate) > self.limit:
            return Result("oom", "too large")
        slowdown = 3 if len(self.calls) == self.disturbed else 1
        return Result("ok", None, self.speed(candidate) / slowdown, self.memory(candidate))

    def best(self, candidates):
        fitting = [each for each in candidates if self.memory(each) <= self.limit]
        close = [each for each in fitting if self.speed(each) >= 0.98 * max(map(self.speed, fitting))]
        return min(close, key=self.memory, default=None)


def search(measure, variant_sizes, plan=None, **rules):
    evidence = Evidence(measure)
    winner = Search(variant_sizes, Rules(**rules), evidence, plan).run()
    verdicts = {
        each: evidence.verdict(each)
        for sizes_of_variant in variant_sizes
        for each in sizes_of_variant.candidates
    }
    assert all(verdict.reason for verdict in verdicts.values() if verdict.status != "ok")
    return winner, verdicts


overheads = st.floats(-2, 3).map(lambda exponent: 10**exponent)
crowdings = st.just(0.0) | st.floats(-4, 0).map(lambda exponent: 10**exponent)


@settings(max_examples=300)
@given(st.integers(1, 512), overheads, crowdings, st.data())
def test_grid_picks_what_trying_everything_would_at_any_limit(share, overhead, crowding, data):
    candidates = balanced_candidates(share, 1)
    machine = Machine(overhead, crowding, limit=100 + 10 * data.draw(st.integers(0, share)))
    winner, verdicts = search(
        machine, [VariantSizes(candidates)], exhaustive=True, memory_limit_mb=machine.limit
    )
    assert winner == machine.best(candidates)
    assert sum(verdict.status == "oom" for verdict in verdicts.values()) <= 1


def drawn(seed):
    """Not from hypothesis, whose examples change with the constants in the source: these bounds are empirical."""
    chance = random.Random(seed)
    return chance, 10 ** chance.uniform(-2, 3), chance.choice([0, 1, 10 ** chance.uniform(-4, 0)])


@pytest.mark.slow
def test_fast_comes_close_in_twelve_trials():
    for chance, overhead, crowding in map(drawn, range(300)):
        fits, disturbed = (
            chance.randint(1, chance.choice([70, 600])),
            chance.choice([None, chance.randint(1, 25)]),
        )
        check_fast(overhead, crowding, fits, chance.random() < 0.5, disturbed)


def check_fast(overhead, crowding, fits, predictable, disturbed):
    candidates = balanced_candidates(512, 1)
    machine = Machine(overhead, crowding, 100 + 10 * fits, disturbed)
    limit = machine.limit if predictable else math.inf
    winner, _ = search(machine, [VariantSizes(candidates)], exhaustive=False, memory_limit_mb=limit)
    fastest = max(machine.speed(each) for each in candidates if each.mbs <= fits)
    assert len(set(machine.calls)) <= 12
    assert machine.speed(winner) >= 0.95 * fastest
    assert (
        not predictable or max(map(machine.memory, machine.calls[2:]), default=0) <= 1.05 * machine.limit + 40
    )


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [4, pytest.param(5, marks=pytest.mark.full)])
def test_fast_finds_any_knee(fixed):
    candidates = balanced_candidates(512, 1)

    def speed(candidate, knee):
        sizes = [512 // candidate.gas + (each < 512 % candidate.gas) for each in range(candidate.gas)]
        return 512 / sum(fixed + size + max(0, size - knee) ** 2 for size in sizes)

    for knee in range(8, 201):
        speeds, tried = {each: speed(each, knee) for each in candidates}, set()

        def measure(candidate, rehearse, speeds=speeds, tried=tried):
            tried.add(candidate)
            return Result("ok", None, speeds[candidate], 100 + candidate.mbs)

        winner, _ = search(measure, [VariantSizes(candidates)], exhaustive=False)
        assert len(tried) <= 12 and speeds[winner] >= 0.97 * max(speeds.values()), knee


def test_one_disturbed_measurement_does_not_pick_the_winner():
    for chance, overhead, crowding in map(drawn, range(300)):
        candidates = balanced_candidates(chance.randint(2, 100), 1)
        machine = Machine(overhead, crowding, disturbed=chance.randint(1, 30))
        winner, _ = search(machine, [VariantSizes(candidates)], exhaustive=True)
        assert machine.speed(winner) >= 0.98 * max(map(machine.speed, candidates))


def test_a_size_that_is_far_slower_than_the_best_runs_once():
    machine = Machine()
    machine.speed = lambda each: each.mbs / (4 + each.mbs + max(0, each.mbs - 64) ** 2)
    winner, _ = search(machine, [VariantSizes(balanced_candidates(512, 1))], exhaustive=False)
    hopeless = [each for each in machine.calls if machine.speed(each) < machine.speed(winner) / 10]
    assert len(hopeless) == len(set(hopeless)) > 0


def test_fast_stops_on_a_plateau():
    machine = Machine(overhead=0.05)
    search(machine, [VariantSizes(balanced_candidates(512, 1))], exhaustive=False)
    assert max(each.mbs for each in machine.calls) <= 16


@pytest.mark.parametrize("exhaustive", [True, False])
def test_a_winner_that_fails_its_rehearsal_gives_way(exhaustive):
    machine = Machine(overhead=100)

    def measure(candidate, rehearse):
        return (
            Result("oom", "in validation") if rehearse and candidate.mbs > 4 else machine(candidate, rehearse)
        )

    assert search(measure, [VariantSizes(balanced_candidates(12, 1))], exhaustive=exhaustive)[0].mbs == 4


@pytest.mark.parametrize("exhaustive", [True, False])
def test_a_fault_common_to_all_trials_ends_the_search_early(exhaustive):
    def broken(candidate, rehearse):
        return Result("failed", f"shape {candidate.mbs} is wrong")

    winner, verdicts = search(broken, [VariantSizes(balanced_candidates(512, 1))], exhaustive=exhaustive)
    assert winner is None
    assert sum(verdict.status == "failed" for verdict in verdicts.values()) == 3


@pytest.mark.parametrize(("fits", "tried"), [(math.inf, set()), (4, {6, 12})])
def test_a_thrifty_variant_runs_only_where_memory_was_the_limit(fits, tried):
    plain, thrifty = Machine(100, limit=100 + 10 * fits), Machine(130)
    variant_sizes = [
        VariantSizes(balanced_candidates(12, 1)),
        VariantSizes(balanced_candidates(12, 1, variant=1), outrun_by=(0,)),
    ]
    winner, _ = search(
        lambda each, flag: (plain, thrifty)[each.variant](each, flag), variant_sizes, exhaustive=False
    )
    assert {each.mbs for each in thrifty.calls} == tried
    assert (winner.mbs, winner.variant) == (12, int(bool(tried)))


@pytest.mark.parametrize("factor", [0.85, 0.7, 0.4])
@pytest.mark.parametrize("busy_from", range(1, 16))
def test_a_machine_that_turns_busy_for_good_does_not_pick_the_winner(busy_from, factor):
    machine = Machine(overhead=1.5)

    def measure(candidate, rehearse):
        result = machine(candidate, rehearse)
        return replace(
            result, samples_per_s=result.samples_per_s * (factor if len(machine.calls) > busy_from else 1)
        )

    assert search(measure, [VariantSizes(balanced_candidates(12, 1))], exhaustive=True)[0].mbs == 12


@pytest.mark.parametrize("exhaustive", [True, False])
@pytest.mark.parametrize(
    ("planned_for_a_sample", "fits", "winner", "failures"),
    [(10, 20, 16, 0), (10, 31, 22, 1), (10, 0, None, 1), (1000, 20, 1, 0)],
    ids=["right", "near the limit", "nothing fits", "far too high"],
)
def test_the_plan_spares_what_surely_fails(exhaustive, planned_for_a_sample, fits, winner, failures):
    candidates, machine = balanced_candidates(64, 1), Machine(overhead=100, limit=100 + 10 * fits)
    plan = Plan({each: planned_for_a_sample * each.mbs for each in candidates}, runtime_mb=100)
    found, verdicts = search(
        machine, [VariantSizes(candidates)], plan, exhaustive=exhaustive, memory_limit_mb=machine.limit
    )
    assert (found and found.mbs) == winner
    assert sum(each.status == "oom" for each in verdicts.values()) == failures
    assert failures or "by the plan" in verdicts[candidates[-1]].reason
