"""What a task gets as its parameter `run`."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor

from hydraspeed.errors import ConfigError

# W&B draws its own classes, and these libraries' figures.
_MEDIA_PACKAGES = ("wandb", "matplotlib", "plotly")
Mean = tuple[float, int]
# A tensor is read only after the step, so that no pass waits for the device.
Number = Any


class Run:
    """The trainer reads the private attributes, in train/run_sync.py and protocol.py."""

    def __init__(self, step: int = 1, steps: int = 1, epoch: int = 0, seed: int = 0) -> None:
        self.step, self.steps, self.epoch, self.seed = step, steps, epoch, seed
        self.state: dict[Any, Any] = {}
        self._numbers: dict[str, Number] = {}
        self._media: dict[str, Any] = {}
        self._stopped = False
        # What passes have logged: each name and value, and the samples behind it.
        self._terms: list[tuple[str, Number, int]] = []
        self._in_pass = False

    def log(self, values: Mapping[str, Any], weight: int | None = None) -> None:
        """Numbers go to metrics.jsonl and W&B, tables to the report and W&B, and media to W&B.

        Of a step's passes, their mean counts: by their samples, or else by the `weight` of each call.
        """
        if not isinstance(values, Mapping):
            raise ConfigError(
                f"task: run.log() takes a dict from names to values, not {type(values).__name__}."
            )
        for name, value in values.items():
            if not isinstance(name, str) or name in ("", "step", "val/loss") or name.startswith("monitor/"):
                raise ConfigError(f"task: run.log() cannot use the name {name!r}. Choose another.")
            is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
            number = value.detach().clone() if is_tensor else as_number(value)
            if number is not None and weight is not None:
                self._terms += [(name, number, weight)] * bool(weight)
            elif number is not None:
                self._numbers[name] = number
            elif _is_media(value) or is_table(value):
                self._media[name] = value
            else:
                raise ConfigError(
                    f"task: '{name}' in run.log() is {value!r:.60}. It must be one number, a list of dicts, or "
                    "W&B's media such as wandb.Image, wandb.Table or wandb.Histogram."
                )

    def stop(self) -> None:
        """End the run, as done, after this step."""
        self._stopped = True

    @contextmanager
    def _averaging(self, samples: int) -> Iterator[None]:
        """Around a pass. Of nested ones, the outermost counts."""
        if self._in_pass:
            yield
            return
        others, self._numbers, self._in_pass = self._numbers, {}, True
        try:
            yield
        finally:
            own, self._numbers, self._in_pass = self._numbers, others, False
        if samples:
            self._terms += [(name, value, samples) for name, value in own.items()]

    @contextmanager
    def _unlogged(self) -> Iterator[None]:
        before = self._numbers, self._media, self._terms
        self._numbers, self._media, self._terms = {}, {}, []
        try:
            yield
        finally:
            self._numbers, self._media, self._terms = before

    def _take_numbers(self) -> tuple[dict[str, float], dict[str, Mean]]:
        """Those that were logged outside passes, and the passes' means."""
        numbers, terms, self._numbers, self._terms = self._numbers, self._terms, {}, []
        means = dict[str, Mean]()
        for name, value, weight in terms:
            add_means(means, {name: (_read(value), weight)})
        return {name: _read(each) for name, each in numbers.items()}, means


def _read(value: Number) -> float:
    return cast(float, as_number(value))


def add_means(means: dict[str, Mean], further: Mapping[str, Mean]) -> None:
    """A value that is the same in all passes stays exactly what it is."""
    for name, (value, samples) in further.items():
        mean, before = means.get(name, (value, 0))
        if value != mean:
            mean = (mean * before + value * samples) / (before + samples)
        means[name] = (mean, before + samples)


def as_number(value: Any) -> float | None:
    """Python's own, from a tensor or an array of one value too."""
    if hasattr(value, "item") and all(length == 1 for length in getattr(value, "shape", [0])):
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_media, value))
    return any(kind.__module__.partition(".")[0] in _MEDIA_PACKAGES for kind in type(value).__mro__)
