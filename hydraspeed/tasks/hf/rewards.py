"""`task.rewards`: the user's functions, called by keyword as TRL calls them, on one prompt's answers at a time."""

import asyncio
import copy
import inspect
import math
import pkgutil
import random
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.tasks.hf.fields import key_of
from hydraspeed.tasks.hf.prompts import PromptSample
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.run import Run, as_number

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Completions(NamedTuple):
    asked: PromptSample
    tokens: list[list[int]]
    texts: list[str]
    # What the rewards have added to the table of answers: a value for each, by the column's name.
    extras: dict[str, list[Any]]


class Rewards:
    def __init__(self, given: Any) -> None:
        listed = [given] if isinstance(given, str) or callable(given) else given
        if not isinstance(listed, list | tuple) or not listed:
            raise ConfigError(
                f"task.rewards: must list functions, such as [my_rewards.is_correct], not {given!r}."
            )
        self._functions: dict[str, Callable[..., Any]] = {}
        for each in listed:
            name = each.rpartition(".")[2] if isinstance(each, str) else getattr(each, "__name__", "reward")
            name += f"_{len(self._functions) + 1}" * (name in self._functions)
            self._functions[name] = each if callable(each) else _imported(each)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def require_columns(self, columns: Collection[str]) -> None:
        for name, function in self._functions.items():
            for each in inspect.signature(function).parameters.values():
                is_required = each.default is each.empty and each.kind not in (
                    each.VAR_KEYWORD,
                    each.VAR_POSITIONAL,
                )
                if is_required and key_of(each.name) not in map(key_of, (*_ALWAYS_GIVEN, *columns)):
                    raise ConfigError(
                        f"task.rewards: {name} needs '{each.name}', and the data has no such column. A reward gets "
                        f"{', '.join((*_ALWAYS_GIVEN[:3], *columns))} by keyword."
                    )

    def __call__(self, groups: Sequence[Completions], run: Run) -> NDArray[np.float64]:
        """By prompt, answer and function. NaN where one has returned None."""
        calls = [(name, group) for group in groups for name in self._functions]
        results = [self._call(name, group, run) for name, group in calls]
        if any(map(inspect.isawaitable, results)):
            # On a thread, since a notebook's has a loop running already.
            with ThreadPoolExecutor(1) as thread:
                results = thread.submit(self._loop.run, _awaited(results, calls, run)).result()
        numbers = [_checked(each, *call) for each, call in zip(results, calls, strict=True)]
        return np.array(numbers).reshape(len(groups), len(self._functions), -1).transpose(0, 2, 1)

    @cached_property
    def _loop(self) -> asyncio.Runner:
        """One for the run, since a reward's client may be bound to it."""
        return asyncio.Runner()

    def _call(self, name: str, group: Completions, run: Run) -> Any:
        from transformers import TrainerState

        asked, function = group.asked, self._functions[name]
        as_messages = not isinstance(asked.prompt, str)
        columns = {
            key: [copy.deepcopy(each) for _ in group.texts]
            for key, each in (asked.columns | {"prompts": asked.prompt}).items()
        }
        arguments = columns | {
            "completions": [
                [{"role": "assistant", "content": each}] if as_messages else each for each in group.texts
            ],
            "completion_ids": copy.deepcopy(group.tokens),
            "trainer_state": TrainerState(epoch=run.epoch, global_step=run.step - 1, max_steps=run.steps),
            "log_metric": lambda key, value: run.log({key: value}, weight=1),
            "log_extra": group.extras.__setitem__,
        }
        parameters = inspect.signature(function).parameters
        # A table's header may spell a column in its own way.
        spelt = {key_of(key): each for key, each in columns.items()}
        arguments = {key: spelt[key_of(key)] for key in parameters if key_of(key) in spelt} | arguments
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {key: each for key, each in arguments.items() if key in parameters}
        notices().beat()
        with _calling(name, group, run):
            result = function(**arguments)
            return list(result) if isinstance(result, Iterator) else result


def _imported(name: Any) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(str(name))
    except Exception as error:
        raise ConfigError(
            f"task.rewards: cannot load {name}: {type(error).__name__}: {error}. Name it as module.function, of a "
            "module that is installed or lies in the working directory."
        ) from None
    if not callable(found) or isinstance(found, type):
        raise ConfigError(f"task.rewards: {name} is not a function.")
    return found


async def _awaited(results: list[Any], calls: list[tuple[str, Completions]], run: Run) -> list[Any]:
    async def one(result: Any, call: tuple[str, Completions]) -> Any:
        with _calling(*call, run):
            return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(one, results, calls))


@contextmanager
def _calling(name: str, group: Completions, run: Run) -> Iterator[None]:
    # So that a reward which draws random numbers gives the same on any rank; a coroutine, up to its first await.
    seed = zlib.crc32(repr((run.seed, run.step, group.asked.tokens, name)).encode())
    for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        set_seed(seed)
    try:
        yield
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
        place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
        raise _fault(name, group, f"raised {type(error).__name__}: {error}{place}") from None


def _checked(result: Any, name: str, group: Completions) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _fault(name, group, f"returned {result!r:.60}, not a list with a number for each answer")
    if len(values) != len(group.texts):
        raise _fault(name, group, f"returned {len(values)} rewards for {len(group.texts)} answers")
    numbers = []
    for each in values:
        if (number := math.nan if each is None else as_number(each)) is None or math.isinf(number):
            raise _fault(
                name, group, f"returned {each!r:.60} for an answer, which is neither a finite number nor None"
            )
        numbers.append(float(number))
    return numbers


def _fault(name: str, group: Completions, what: str) -> TrainingError:
    prompt = group.asked.prompt
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    shown = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    return TrainingError(f"task.rewards: {name} {what}.\nThe prompt was: {shown}")
