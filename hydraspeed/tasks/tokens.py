"""Tokens that stay on disk, and the files in which users bring them."""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hydraspeed.errors import ConfigError
from hydraspeed.files import files_in, is_many_files, require_file
from hydraspeed.tasks.token_store import Store

TokenArray = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class MappedTokens:
    """A stretch of a file. It pickles as its address, where np.memmap would pickle all of its content."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    length: int

    @cached_property
    def _array(self) -> TokenArray:
        if not self.length:
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.length,)))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, stretch: slice) -> "MappedTokens":
        numbers = range(self.length)[stretch]
        view = replace(self, offset=self.offset + numbers.start * self.dtype.itemsize, length=len(numbers))
        # A slice shares the mapping, which saves each sample a system call.
        vars(view)["_array"] = self._array[stretch]
        return view

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> TokenArray:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedTokens, (self.path, self.dtype, self.offset, self.length)


@dataclass(frozen=True)
class TokenFiles:
    """A stretch of several files that are laid end to end."""

    files: tuple[MappedTokens, ...]
    # Of each file's first token, and of the end.
    firsts: tuple[int, ...]
    stretch: range
    # What `task.path` names.
    path: Path

    def __len__(self) -> int:
        return len(self.stretch)

    def __getitem__(self, stretch: slice) -> "TokenFiles":
        return TokenFiles(self.files, self.firsts, self.stretch[stretch], self.path)

    def parts(self) -> Iterator[tuple[MappedTokens, int, int]]:
        """Each file that the stretch touches, with where in it that starts and ends."""
        start, stop = self.stretch.start, self.stretch.stop
        for number in range(bisect_right(self.firsts, start) - 1, bisect_left(self.firsts, stop)):
            file, first = self.files[number], self.firsts[number]
            yield file, max(0, start - first), min(len(file), stop - first)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> TokenArray:
        arrays = [np.asarray(file[start:stop], np.int64) for file, start, stop in self.parts()]
        return np.asarray(np.concatenate([np.empty(0, np.int64), *arrays]), dtype)


@dataclass(frozen=True)
class StoredTokens:
    """A stretch of an entry in the cache."""

    store: Store
    stretch: range

    def __len__(self) -> int:
        return len(self.stretch)

    def __getitem__(self, stretch: slice) -> "StoredTokens":
        return StoredTokens(self.store, self.stretch[stretch])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> TokenArray:
        return np.array(self.store.values(self.stretch.start, self.stretch.stop), dtype)


Tokens = TokenArray | MappedTokens | TokenFiles | StoredTokens


def scanned(tokens: Tokens, start: int, length: int) -> TokenArray:
    """Read, and not mapped: a pass over a mapping would leave the whole corpus resident."""
    if isinstance(tokens, np.ndarray | StoredTokens):
        return np.asarray(tokens[start : start + length])
    parts = (
        tokens[start : start + length].parts()
        if isinstance(tokens, TokenFiles)
        else [(tokens, start, min(len(tokens), start + length))]
    )
    return np.concatenate(
        [
            np.fromfile(file.path, file.dtype, end - first, offset=file.offset + first * file.dtype.itemsize)
            for file, first, end in parts
        ]
    )


def _is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin")


def open_tokens(named: str | None) -> MappedTokens | TokenFiles | None:
    """A token file, or those in a folder or that match a pattern, in the order of their names. None for a text."""
    path = Path(str(named)).expanduser()
    if named is None or not is_many_files(path):
        return open_token_file(path) if _is_token_file(path) else None
    # Copies, which hold no file open.
    files = tuple(replace(open_token_file(each)) for each in files_in(path) if _is_token_file(each))
    if not files:
        what = "is a folder with" if path.is_dir() else "matches"
        raise ConfigError(f"task.path: {path} {what} no .npy or .bin token file. A text must be one file.")
    firsts = tuple(accumulate(map(len, files), initial=0))
    return TokenFiles(files, firsts, range(firsts[-1]), path)


def open_token_file(path: Path) -> MappedTokens:
    """A NumPy array of integers, or bare 16-bit numbers as nanoGPT writes them."""
    if not path.is_file():
        require_file(path, "task.path")
    try:
        return _open_npy(path) if path.suffix.lower() == ".npy" else _open_bin(path)
    except OSError as error:
        raise ConfigError(f"task.path: {path} cannot be read: {error.strerror}.") from None


def _open_bin(path: Path) -> MappedTokens:
    size = path.stat().st_size
    if not size:
        raise ConfigError(f"task.path: {path} is empty.")
    if size % 2:
        raise ConfigError(f"task.path: {path} has an odd number of bytes, so it does not hold uint16 tokens.")
    tokens = MappedTokens(path.absolute(), np.dtype("<u2"), 0, size // 2)
    start = np.asarray(tokens[:4096])
    # Nothing else would notice: each wide token reads as itself and a zero.
    if len(start) > 32 and start.any() and not start[1::2].any():
        raise ConfigError(
            f"task.path: every second token of {path} is 0, so its numbers seem to be wider than uint16. "
            "Save them as .npy, which records their type."
        )
    return tokens


def _open_npy(path: Path) -> MappedTokens:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ConfigError(f"task.path: {path} is not a whole .npy array of integers: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        raise ConfigError(
            f"task.path: {path} holds {array.dtype} in the shape {array.shape}, not one row of integers."
        )
    return MappedTokens(path.absolute(), array.dtype, array.offset, array.size)


def require_in_vocabulary(tokens: Tokens, vocabulary: int) -> None:
    array = np.asarray(tokens)
    if (lowest := array.min()) < 0:
        raise ConfigError(f"task.path: the file holds the token {lowest}, and tokens count from 0.")
    if (highest := int(array.max())) >= vocabulary:
        raise ConfigError(f"task.vocab_size={vocabulary} is too small: task.path holds the token {highest}.")


def digest(tokens: Tokens) -> int:
    """Of all tokens of an ordinary corpus, and of 64M from all over a larger one."""
    stretch, most, checksum = 1 << 16, 1 << 10, 0
    for start in range(0, len(tokens), max(stretch, len(tokens) // most)):
        checksum = zlib.crc32(scanned(tokens, start, stretch).astype("<u4").tobytes(), checksum)
    return checksum
