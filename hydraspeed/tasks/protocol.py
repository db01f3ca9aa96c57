"""What a task is, and the defaults for the methods that it may leave out."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate

from hydraspeed.config.target import build
from hydraspeed.errors import ConfigError, nearest

Split = Literal["train", "val"]


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Task:
    """The user's object, which inherits from nothing, behind a complete interface."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.name = node["_target_"]
        self._task = build("task", node)
        for method in ("build_model", "build_dataset", "losses"):
            if not self.has(method):
                match = nearest(method, (name for name, _ in inspect.getmembers(type(self._task), callable)))
                hint = f" It has {match}(): is that meant?" if match else ""
                raise ConfigError(f"task: {self.name} has no method {method}().{hint}")

    def has(self, method: str) -> bool:
        return callable(getattr(self._task, method, None))

    @property
    def couples_samples(self) -> bool:
        return bool(getattr(self._task, "couples_samples", False))

    def build_model(self) -> nn.Module:
        model = self._task.build_model()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"task: build_model() returned {type(model).__name__}, not a torch.nn.Module.")
        return model

    def build_dataset(self, split: Split) -> Dataset | None:
        dataset: Dataset | None = self._task.build_dataset(split)
        if dataset is None and split == "val":
            return None
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, method) for method in ("__len__", "__getitem__")
        ):
            kind = "can only be iterated" if isinstance(dataset, Iterable) else "is not a data set"
            raise ConfigError(
                f"task: build_dataset('{split}') returned {type(dataset).__name__}, which {kind}. Exact "
                "batches and resuming need __len__ and __getitem__, which an IterableDataset does not offer."
            )
        assert dataset is not None
        if len(dataset) == 0 and split == "train":
            raise ConfigError("task: build_dataset('train') returned an empty data set.")
        return dataset if len(dataset) else None

    def collate(self, samples: list[Any]) -> Any:
        return self._task.collate(samples) if self.has("collate") else default_collate(samples)

    def counts(self, batch: Any) -> dict[str, float]:
        counts = self._task.counts(batch) if self.has("counts") else {}
        if not isinstance(counts, Mapping):
            raise ConfigError(f"task: counts() returned {type(counts).__name__}, not a dict from loss names.")
        return {name: float(count) for name, count in counts.items()}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return _sums("losses", self._task.losses(model, batch))

    def metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Further sums for validation, such as the number of right answers."""
        return _sums("metrics", self._task.metrics(model, batch)) if self.has("metrics") else {}

    def parameter_groups(self, model: nn.Module) -> Iterable[Any]:
        groups: Iterable[Any] = (
            self._task.parameter_groups(model) if self.has("parameter_groups") else model.parameters()
        )
        return groups

    def blocks(self, model: nn.Module) -> list[nn.Module] | None:
        """The model's repeated parts, if the task knows better than the search for them."""
        return list(self._task.blocks(model)) if self.has("blocks") else None

    def sample(self, model: nn.Module) -> str | None:
        """Something for people to read, made by the trained model."""
        return str(self._task.sample(model)) if self.has("sample") else None

    def export(self, weights: dict[str, Tensor], out: Path) -> None:
        """Write the trained model to the folder `out`, in the form that its users load."""
        if self.has("export"):
            self._task.export(weights, out)


def _sums(method: str, sums: Any) -> dict[str, Tensor]:
    if not isinstance(sums, Mapping):
        raise ConfigError(
            f'task: {method}() returned {type(sums).__name__}, not a dict such as {{"loss": total}}.'
        )
    for name, value in sums.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is not a tensor"
            raise ConfigError(
                f"task: '{name}' from {method}() {found}. It must be one number, the batch's sum."
            )
    return {name: value.reshape(()) for name, value in sums.items()}
