"""What a task's methods must return: data sets, sums and scores."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from torch import Tensor
from torch.utils.data import IterableDataset

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.run import as_number


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def holds_named_sets(built: Any) -> bool:
    """A dict from numbers to samples is a data set itself."""
    return isinstance(built, Mapping) and all(isinstance(name, str) for name in built)


def checked_set(dataset: Any, origin: str) -> Any:
    if not isinstance(dataset, IterableDataset) and not all(
        hasattr(dataset, name) for name in ("__len__", "__getitem__")
    ):
        kind = "can only be iterated" if isinstance(dataset, Iterable) else "is not a data set"
        raise ConfigError(
            f"task: {origin} {type(dataset).__name__}, which {kind}. It needs __len__ and "
            "__getitem__, or for a stream has to be a torch.utils.data.IterableDataset."
        )
    return dataset


def is_empty(dataset: Any) -> bool:
    """A stream shows that only when it is read."""
    return not isinstance(dataset, IterableDataset) and not len(dataset)


def checked_sums(method: str, sums: Any, any_shape: bool = False) -> dict[str, Tensor]:
    if not isinstance(sums, Mapping):
        raise ConfigError(
            f'task: {method}() returned {type(sums).__name__}, not a dict such as {{"loss": total}}.'
        )
    for name, value in sums.items():
        if not isinstance(value, Tensor):
            raise ConfigError(
                f"task: '{name}' from {method}() is not a tensor. It must be one, the batch's sum."
            )
        if value.numel() != 1 and not any_shape:
            hint = " For other shapes, add summarize_metrics(totals)." if method == "metrics" else ""
            raise ConfigError(
                f"task: '{name}' from {method}() has shape {tuple(value.shape)}. It must be one number, the "
                f"batch's sum.{hint}"
            )
    return {name: value if any_shape else value.reshape(()) for name, value in sums.items()}


def checked_scores(method: str, scores: Any) -> dict[str, float]:
    if not isinstance(scores, Mapping):
        raise ConfigError(f"task: {method}() returned {type(scores).__name__}, not a dict of numbers.")
    numbers = {}
    for name, value in scores.items():
        if (number := as_number(value)) is None:
            raise ConfigError(f"task: '{name}' from {method}() is {value!r:.60}, not one number.")
        if str(name).partition("/")[0] == "loss":
            raise ConfigError(f"task: {method}() cannot use the name '{name}', which is the trainer's.")
        numbers[str(name)] = number
    return numbers
