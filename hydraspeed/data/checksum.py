"""A running checksum of samples, which is the same in any process, and lets floats round otherwise."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from numpy.typing import NDArray

# Of an array of floats, this many values from all over it count.
_WEIGHTS = np.cos(np.arange(1, 257))
_TOLERANCE = 1e-4
_AS_ARRAY = ("__array__", "__array_interface__")
_SPELT = (str, Number, type(None), PurePath, date, time, timedelta, Enum, UUID)


class Checksum(NamedTuple):
    samples: int = 0
    # Of all that is exact.
    crc: int = 0
    # To which each array of floats adds about 1 in size.
    floats: float = 0.0

    def plus(self, sample: Any) -> "Checksum":
        crc, floats = self.crc, self.floats
        for place, leaf in enumerate(_leaves(sample, {}), 1):
            if isinstance(leaf, bytes):
                crc = zlib.crc32(leaf, crc)
            else:
                floats += math.cos(self.samples + 0.37 * place) * _projection(leaf)
        return Checksum(self.samples + 1, crc, floats)

    def matches(self, other: "Checksum") -> bool:
        return self[:2] == other[:2] and abs(self.floats - other.floats) <= _TOLERANCE * math.sqrt(
            self.samples
        )


def _projection(values: NDArray[Any]) -> float:
    """The logarithm lets neither a large value drown the others, nor its rounding count."""
    chosen = values[:: len(values) // len(_WEIGHTS) + 1].astype(np.float64)
    chosen = np.arcsinh(np.where(np.isfinite(chosen), chosen, 0.0))
    return float(chosen @ _WEIGHTS[: len(chosen)]) / math.sqrt(len(chosen) or 1)


def _leaves(value: Any, seen: dict[int, Any]) -> Iterator[bytes | NDArray[Any]]:
    """Bytes, or a row of floats. `seen` holds the objects so far, which may refer to each other."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.double() if value.dtype == torch.bfloat16 else value).resolve_conj().numpy()
    elif isinstance(value, list | tuple) and value and type(value[0]) in (int, float):
        with suppress(ValueError, RuntimeError, TypeError):  # Tokens, at once.
            value = numbers if (numbers := np.array(value)).dtype.kind in "if" else value
    elif isinstance(value, float) or any(hasattr(type(value), name) for name in _AS_ARRAY):
        value = np.asarray(value)

    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.reshape(-1).real if value.dtype.kind in "fc" else value.tobytes()
    elif isinstance(value, _SPELT):
        yield f"{value}\0".encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif id(value) not in seen and not callable(value):
        seen[id(value)] = value
        for part in _parts(value):
            yield from _leaves(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, Sequence | np.ndarray):
        return list(value.flat if isinstance(value, np.ndarray) else value)
    # What pickle would keep.
    return [value.__getstate__()]
