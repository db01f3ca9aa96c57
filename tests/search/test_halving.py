"""The search's arithmetic and its draws, without training."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.errors import ConfigError
from hydraspeed.search.halving import Halving, Standing
from hydraspeed.search.trials import trials_of


def play(halving, score, lasts=lambda setting: 99):
    """Each setting's scores. One loses on its way to the rung after `lasts`."""
    standings = [Standing([], False) for _ in range(halving.settings)]
    while due := halving.due(standings):
        rung, settings = due
        for each in settings:
            scores, has_lost = standings[each]
            assert (len(scores), has_lost) == (rung - 1, False)
            loses = rung > lasts(each)
            standings[each] = Standing(scores + [score(each, rung)] * (not loses), loses)
    return [each.scores for each in standings]


@given(st.integers(4, 10**6))
def test_nine_settings_take_at_most_40_percent_of_the_grids_steps(steps):
    halving = Halving(9, 3)
    reached = play(halving, lambda setting, rung: setting)
    assert list(map(len, reached)) == [3, 2, 2, 1, 1, 1, 1, 1, 1]
    assert sum(halving.step_of(len(each), 0, steps) for each in reached) <= 0.4 * 9 * steps


@given(st.integers(2, 60).flatmap(lambda n: st.permutations(range(n))), st.integers(2, 5))
def test_the_best_go_on_and_fewer_than_the_factor_reach_the_end(order, factor):
    halving = Halving(len(order), factor)
    rungs = [len(each) for each in play(halving, lambda setting, rung: order[setting])]
    by_score = [rungs[order.index(score)] for score in range(len(order))]
    assert by_score == sorted(rungs, reverse=True)
    assert 1 <= rungs.count(halving.rungs) < max(2, factor)


@given(st.lists(st.tuples(st.integers(0, 6), st.randoms(use_true_random=False)), min_size=2, max_size=30))
def test_one_reaches_the_end_unless_none_can(settings):
    halving = Halving(len(settings), 3)
    reached = play(halving, lambda each, rung: settings[each][1].random(), lambda each: settings[each][0])
    assert (max(map(len, reached)) == halving.rungs) == any(lasts >= halving.rungs for lasts, _ in settings)


def draw(*overrides, trials=None, seed=0):
    return trials_of(OverridesParser.create().parse_overrides(list(overrides)), trials, seed)


def test_draws_keep_to_their_intervals_and_follow_the_seed():
    swept = ["a=tag(log,interval(1e-6,1))", "b=interval(0.9990,0.9999)", "c=int(interval(1,3))", "+d=x,y"]
    drawn = draw(*swept, trials=60)
    a, b, c, d = zip(*([each.partition("=")[2] for each in trial] for trial in drawn), strict=True)
    assert 20 < sum(float(each) < 1e-3 for each in a) < 40
    assert all(0.999 <= float(each) <= 0.9999 for each in b) and len(set(b)) > 55
    assert (set(c), set(d)) == ({"1", "2", "3"}, {"x", "y"})
    assert drawn == draw(*swept, trials=60) != draw(*swept, trials=60, seed=1)


def test_each_draw_is_tried_with_every_seed():
    drawn = draw("seed=0,1", "a=interval(0,1)", trials=3)
    assert [each[1] for each in drawn] == ["seed=0", "seed=1"] * 3
    assert [each[0] for each in drawn[::2]] == [each[0] for each in drawn[1::2]]


@pytest.mark.parametrize(
    ("override", "trials", "cause"),
    [
        ("a=interval(0,1)", None, "how many settings"),
        ("a=1,2", 2, "no swept key has one"),
        ("a=int(interval(1,3))", 4, "only 3 distinct"),
        ("a=interval(2,1)", 2, "from a lower to a higher"),
        ("a=interval(0,inf)", 2, "from a lower to a higher"),
        ("a=tag(log,interval(0,1))", 2, "with log above 0"),
        ("a=tag(lg,interval(1,2))", 2, "tag 'lg'"),
    ],
)
def test_what_cannot_be_drawn_is_refused(override, trials, cause):
    with pytest.raises(ConfigError, match=cause):
        draw(override, trials=trials)
