"""Which samples make up a step. That depends on the seed and the batch size, and on nothing else."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LARGEST_TABLE = 10_000_000
_ROUNDS = 6


class Sample(NamedTuple):
    epoch: int
    number: int


class InTurn:
    """The order of a stream."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __getitem__(self, position: int) -> Sample:
        return Sample(*divmod(position, self._length))


def derive_seed(*parts: object) -> int:
    """32 bits, which is what numpy's and torch's CPU generators take."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


class Order:
    """The epochs, each a permutation of the data set, laid end to end."""

    def __init__(self, length: int, seed: int, keyed: bool = True) -> None:
        """Without `keyed`, even a large set's permutation is a table, as a migrated run's may be."""
        self._length = length
        self._seed = seed
        self._is_table = length <= LARGEST_TABLE or not keyed
        self._epoch = -1
        self._permutation: NDArray[np.int64] | KeyedPermutation = np.arange(0)

    def __getitem__(self, position: int) -> Sample:
        epoch, offset = divmod(position, self._length)
        if epoch != self._epoch:
            self._epoch, key = epoch, derive_seed(self._seed, "order", epoch)
            # numpy has frozen RandomState's stream, so a run resumes in the same order after an upgrade.
            self._permutation = (
                np.random.RandomState(key).permutation(self._length)
                if self._is_table
                else KeyedPermutation(self._length, key)
            )
        return Sample(epoch, int(self._permutation[offset]))


class KeyedPermutation:
    """A Feistel network permutes the numbers below a power of 4. It is applied again until the result is in range."""

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._half_bits = max(1, ((length - 1).bit_length() + 1) // 2)
        self._keys = [derive_seed(key, number) << 32 for number in range(_ROUNDS)]

    def __getitem__(self, number: int) -> int:
        bits, mask = self._half_bits, (1 << self._half_bits) - 1
        while True:
            left, right = number >> bits, number & mask
            for key in self._keys:
                # Multiplications carry the low bits up, and the shifts bring them down again.
                mixed = (right | key) * 0x9E3779B97F4A7C15 % 2**64
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64
                left, right = right, left ^ (mixed >> 32 & mask)
            if (number := left << bits | right) < self._length:
                return number
