"""From swept overrides to each trial's own: every combination of lists, or draws where there is an interval."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override

from hydraspeed.errors import ConfigError

MAX_JOBS = 1000
# Whole numbers and lists may give fewer distinct settings than were asked for.
_DRAWS_FOR_A_TRIAL = 20


def trials_of(swept: Sequence[Override], trials: int | None, seed: int) -> list[list[str]]:
    """Each setting is tried with every swept `seed`."""
    lists = {each.get_key_element(): values_of(each, MAX_JOBS) for each in swept if each.is_discrete_sweep()}
    if len(lists) == len(swept):
        if trials is not None:
            raise ConfigError(
                "search.trials counts draws from intervals, and no swept key has one. Lists are tried in all their "
                "combinations."
            )
        settings = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    elif trials is None:
        raise ConfigError(
            "search.trials: say how many settings to draw from the intervals, as in search.trials=9."
        )
    else:
        seeds = [{key: value} for key in lists if key.lstrip("+") == "seed" for value in lists[key]] or [{}]
        keys = [each for each in swept if each.get_key_element() not in seeds[0]]
        settings = (drawn | own for drawn in _draws(keys, lists, trials, seed) for own in seeds)
    jobs = [[f"{key}={value}" for key, value in each.items()] for each in islice(settings, MAX_JOBS + 1)]
    if len(jobs) > MAX_JOBS:
        raise ConfigError(f"The search has more than {MAX_JOBS} trials, which is the limit.")
    return jobs


def values_of(override: Override, limit: int) -> list[str]:
    """Of a list or a range, each once, as an override spells them. Read only to just above the limit."""
    spelt = ({"True": "true", "False": "false"}.get(each, each) for each in override.sweep_string_iterator())
    return list(dict.fromkeys(islice(spelt, limit + 1)))


def _draws(
    swept: Sequence[Override], lists: Mapping[str, list[str]], count: int, seed: int
) -> list[dict[str, str]]:
    try:
        import optuna
        from optuna.distributions import FloatDistribution  # noqa: F401 (hydra-optuna-sweeper's Optuna lacks it)
    except ImportError:
        raise ConfigError(
            "An interval needs a recent Optuna. Give a list of values, or: pip install 'hydraspeed[search]'"
        ) from None

    space = {
        key: optuna.distributions.CategoricalDistribution(lists[key]) if key in lists else _distribution(each)
        for each in swept
        for key in [each.get_key_element()]
    }
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # All are drawn before any has a result, so a sampler that learns would have nothing to go by.
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed % 2**32))
    optuna.logging.set_verbosity(level)
    drawn: list[dict[str, str]] = []
    for _ in range(count * _DRAWS_FOR_A_TRIAL):
        setting = {key: _short(value, space[key]) for key, value in study.ask(space).params.items()}
        drawn += [setting] * (setting not in drawn)
        if len(drawn) == count:
            return drawn
    raise ConfigError(f"search.trials={count}: the swept keys gave only {len(drawn)} distinct settings.")


def _distribution(override: Override) -> Any:
    from optuna.distributions import FloatDistribution, IntDistribution

    interval = override.value()
    assert isinstance(interval, IntervalSweep) and interval.start is not None and interval.end is not None
    low, high, is_log = interval.start, interval.end, "log" in interval.tags
    if unknown := interval.tags - {"log"}:
        raise ConfigError(
            f"{override.input_line}: the tag '{min(unknown)}' means nothing here. There is only log."
        )
    if not (low < high and math.isfinite(high - low)) or (is_log and low <= 0):
        raise ConfigError(
            f"{override.input_line}: an interval runs from a lower to a higher number, with log above 0."
        )
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=is_log)
    return FloatDistribution(low, high, log=is_log)


def _short(value: Any, distribution: Any) -> str:
    """Rounded to a thousandth of its interval or finer, since a winner is there to be read and typed."""
    if not isinstance(value, float):
        return str(value)
    low, high = distribution.low, distribution.high
    digits = 4 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return repr(min(high, max(low, float(f"{value:.{digits}g}"))))
