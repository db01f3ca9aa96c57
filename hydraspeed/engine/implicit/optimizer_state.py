"""Lets a script reach a sharded optimizer's state by parameter, as in `optimizer.state[weight]["exp_avg"].zero_()`."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.parameters import Entry, ParameterTable, parameters_of
from hydraspeed.errors import TrainingError


class WatchedOptimizer(ShardedOptimizer):
    def step(self, factor: float) -> None:
        if isinstance(self.inner.state, StateByParameter):
            self.inner.state.spread_scalars()
        held = {self._table[parameter] for parameter in parameters_of(self.inner)}
        _require_unchanged([entry for entry in held if entry.shards is None and entry.has_masters])
        super().step(factor)

    def _move_state_to_masters(self, entries: Sequence[Entry]) -> None:
        super()._move_state_to_masters(entries)
        if self.has_masters:
            self.inner.state = StateByParameter(self.inner.state, self._table)


def _require_unchanged(entries: Sequence[Entry]) -> None:
    """A whole master cannot follow a conversion. Of two that are tied, one's update would undo the other's."""
    for entry in entries:
        if not entry.has_whole_master or entry.parameter.device != entry.masters[0].tensor.device:
            raise TrainingError(
                f"The parameter {entry.name} has been resized or converted since initialize(), which its master "
                "cannot follow. Do that before initialize(), or turn half_weights off."
            )
    # Every step pays for this, and storages are far quicker to compare than ranges.
    if len({entry.parameter.untyped_storage().data_ptr() for entry in entries}) == len(entries):
        return
    if tied := overlapping(entry.parameter for entry in entries):
        raise TrainingError(
            f"The parameter {min(entry.name for entry in entries if entry.parameter in tied)} has been tied to "
            "another since initialize(), which its master cannot follow. Do that before initialize(), or turn "
            "half_weights off."
        )


class StateByParameter(defaultdict[Any, Any]):
    """Holds the state by master, as ever. A sharded parameter leads to this rank's part of its state."""

    def __init__(self, state: dict[Any, Any], table: ParameterTable) -> None:
        super().__init__(dict, state)
        self._table = table
        self._viewed: set[Entry] = set()

    def __missing__(self, key: Any) -> Any:
        return super().__missing__(key) if (entry := self._sharded(key)) is None else _Slots(self, entry)

    def __contains__(self, key: Any) -> bool:
        entry = self._sharded(key)
        return super().__contains__(key) if entry is None else len(_Slots(self, entry)) > 0

    def __setitem__(self, key: Any, slots: Any) -> None:
        if (entry := self._sharded(key)) is None:
            super().__setitem__(key, slots)
            return
        slots, own = dict(slots), _Slots(self, entry)
        self.pop(key)
        own.update(slots)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __reduce__(self) -> Any:
        return defaultdict(dict, self).__reduce__()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if (entry := self._sharded(key)) is None:
            return super().pop(key, *default)
        slots = dict(_Slots(self, entry))
        for master in entry.masters:
            super().pop(master.tensor, None)
        return slots

    def spread_scalars(self) -> None:
        """Before an update. A script has seen only the first shard's step count, and may have reset it."""
        while self._viewed:
            first, *others = _Slots(self, self._viewed.pop()).of_masters() or [{}]
            for key, value in first.items():
                if isinstance(value, Tensor) and not value.dim():
                    for other in others:
                        other[key].copy_(value)

    def _sharded(self, key: Any) -> Entry | None:
        entry = self._table.get(key) if isinstance(key, Tensor) else None
        return None if entry is None or any(key is master.tensor for master in entry.masters) else entry


class _Slots(MutableMapping[Any, Any]):
    """A tensor has this rank's values of the parameter's: flat, and empty if it has none."""

    def __init__(self, state: StateByParameter, entry: Entry) -> None:
        self._state, self._entry = state, entry

    def of_masters(self) -> list[dict[Any, Any]]:
        return [self._state[master.tensor] for master in self._entry.masters if master.tensor in self._state]

    def __iter__(self) -> Iterator[Any]:
        return iter(next(iter(self.of_masters()), {}))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, key: Any) -> bool:
        return key in list(iter(self))

    def __getitem__(self, key: Any) -> Any:
        if not self._entry.masters:
            example = next(
                (slots for slots in self._state.values() if isinstance(slots, dict) and key in slots), {}
            )[key]
            if not isinstance(example, Tensor):
                return example
            return example.new_empty(0) if example.dim() else example.clone()
        slots = self.of_masters() or [{}]
        first = slots[0][key]
        self._state._viewed.add(self._entry)
        if len(slots) == 1 or not isinstance(first, Tensor) or not first.dim():
            return first
        # One tensor, of which the shards' become views, so that an edit reaches them all.
        joined = torch.cat([each[key] for each in slots])
        for each, part in zip(slots, joined.split([len(each[key]) for each in slots]), strict=True):
            each[key] = part
        return joined

    def __setitem__(self, key: Any, value: Any) -> None:
        offset, is_tensor = 0, isinstance(value, Tensor)
        for master, start in self._entry.masters:
            part = value.clone() if is_tensor else value
            if is_tensor and value.dim() and start is not None:
                first = start if value.shape == self._entry.parameter.shape else offset
                part, offset = (
                    value.flatten()[first : first + len(master)].to(master.device, copy=True),
                    offset + len(master),
                )
            self._state[master][key] = part

    def __delitem__(self, key: Any) -> None:
        for slots in self.of_masters():
            del slots[key]
