"""The data loader that `initialize` returns."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from hydraspeed.comm.world import World
from hydraspeed.data.transfer import pinned
from hydraspeed.errors import ConfigError


class Loader(DataLoader[Any]):
    """A rank's micro-batches. As in DeepSpeed, each epoch has the same order unless `set_epoch` is called."""

    pins = False

    def __iter__(self) -> Any:
        return map(pinned, super().__iter__()) if self.pins else super().__iter__()

    @property
    def data_sampler(self) -> Any:
        return self.sampler


def build_loader(
    dataset: Any,
    world: World,
    mbs: int,
    collate: Callable[[list[Any]], Any] | None,
    drop_last: bool,
    sampler: Any = None,
    workers: int = 0,
) -> Loader:
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, m) for m in ("__len__", "__getitem__")
    ):
        raise ConfigError(
            f"training_data: {type(dataset).__name__} cannot be split over the ranks. It needs __len__ and "
            "__getitem__."
        )
    if sampler is None:
        sampler = DistributedSampler(dataset, world.size, world.rank)
    loader = Loader(
        dataset, mbs, sampler=sampler, num_workers=workers, collate_fn=collate, drop_last=drop_last
    )
    loader.pins = world.accelerator.is_gpu
    return loader
