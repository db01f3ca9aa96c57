"""A lossless code for how 16-bit weights have changed. A delta is the difference of their bits, as integers.

Most are a few units in the last place. So each gets a code of a few bits, whose lowest value says that the delta
did not fit. Those that escape in this way are coded again, with more bits, and the last level has all 16. A message
is its levels' codes in turn. Every shape follows from a count that is known beforehand, so nothing reads the device.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, align

WIDTHS = (1, 2, 4, 8)
# In bytes. An escape also costs time, so a format with more of them has to be that much shorter.
_PRICE_OF_AN_ESCAPE = 0.25
# Codes of one bit then fill whole words.
_MULTIPLE = 16


class Level(NamedTuple):
    bits: int
    # How many codes it has room for. Those that a rank does not need are 0.
    length: int


Format = Sequence[Level]


def count_escapes(deltas: Tensor) -> Tensor:
    """How many would not fit in each of WIDTHS. Their number is a multiple of ALIGNMENT."""
    sizes = deltas.view(-1, ALIGNMENT).clamp(-128, 128).abs_()
    # All in int16, since comparisons and widening sums are several times slower on a CPU.
    rows = [(sizes >> (bits - 1)).clamp_(max=1).sum(1, dtype=torch.int16) for bits in WIDTHS]
    return torch.stack(rows).sum(1)


def choose_format(length: int, escapes: Sequence[int]) -> Format | None:
    """The best for that many deltas with at most those escapes. None if the weights themselves do better."""
    room = dict(zip(WIDTHS, (align(count, _MULTIPLE) for count in escapes), strict=True))

    def format_of(widths: tuple[int, ...]) -> Format:
        lengths = (length, *(room[bits] for bits in widths))
        return [level for level in map(Level, (*widths, 16), lengths) if level.length]

    def price(levels: Format) -> float:
        return message_bytes(levels) + _PRICE_OF_AN_ESCAPE * sum(level.length for level in levels[1:])

    choices = (
        format_of(widths) for count in range(len(WIDTHS) + 1) for widths in combinations(WIDTHS, count)
    )
    best = min(choices, key=price)
    return None if best[0].bits == 16 else best


def costliest_format(length: int) -> Format:
    """None that is chosen takes more bytes, or more memory to decode."""
    return [Level(1, length), Level(16, length // 16 * 15)]


def message_bytes(levels: Format) -> int:
    return sum(map(_bytes_of, levels))


def encode(deltas: Tensor, levels: Format) -> Tensor:
    message = deltas.new_empty(message_bytes(levels), dtype=torch.uint8)
    for number, (bits, part) in enumerate(_parts(message, levels), 1):
        if bits == 16:
            part.view(torch.int16).copy_(deltas)
            break
        escape = -(1 << bits - 1)
        # Either end of this range has the escape's bits.
        codes = deltas.clamp(escape, -escape).to(torch.uint8).bitwise_and_((1 << bits) - 1)
        torch.sum(codes.view(8 // bits, -1) * _factors(bits, codes), 0, dtype=torch.uint8, out=part)
        if number < len(levels):
            places = _places(codes.bitwise_xor_(-escape).logical_not(), levels[number].length)
            deltas = deltas[places].masked_fill_(places < 0, 0)
    return message


def decode(messages: Tensor, levels: Format) -> Tensor:
    """From several ranks at once, with a row for each. Returns their deltas end to end."""
    inner = None
    for bits, part in reversed(list(_parts(messages, levels))):
        # The last place takes what the padding writes.
        deltas = part.new_zeros(part.numel() * 8 // bits + 1, dtype=torch.int16)
        if bits == 16:
            deltas[:-1].view(len(part), -1).copy_(part.view(torch.int16))
        else:
            # Each code goes to the top of a byte, from where a shift brings its sign along.
            codes = (part[:, None] * _factors(bits, part).flip(0)).view(-1).bitwise_and_(256 - (256 >> bits))
            deltas[:-1].copy_(codes.view(torch.int8)).bitwise_right_shift_(8 - bits)
            if inner is not None:
                # No delta that has escaped is 0, which tells them from each rank's padding.
                escaped = inner[_places(inner, len(inner))] if len(part) > 1 else inner
                deltas[_places(codes.bitwise_xor_(128).logical_not(), len(inner))] = escaped
        inner = deltas[:-1]
    assert inner is not None
    return inner


def checksum(weights: Tensor) -> Tensor:
    """Of their bits and their places, in 48 bits. Their number is a multiple of ALIGNMENT."""
    words = weights.view(-1, ALIGNMENT).view(torch.int64)
    sums = torch.cat([words.sum(0), words.sum(1)])
    # Sums lose what carries out of the top, so the top is folded down before they are added up.
    mixed = (sums ^ sums >> 29) * (2 * torch.arange(len(sums), device=sums.device) + 1) * 0x2545F4914F6CDD1D
    return (mixed ^ mixed >> 32).sum() & (1 << 48) - 1


def _bytes_of(level: Level) -> int:
    return level.length * level.bits // 8


def _parts(messages: Tensor, levels: Format) -> Iterator[tuple[int, Tensor]]:
    parts = messages.split(list(map(_bytes_of, levels)), dim=-1)
    return zip((level.bits for level in levels), parts, strict=True)


def _factors(bits: int, like: Tensor) -> Tensor:
    """A column, with the lowest bit of each code in a byte."""
    return 1 << torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)[:, None]


def _places(values: Tensor, count: int) -> Tensor:
    """Of those that are not 0, and then -1 until there are that many."""
    return torch.nonzero_static(values, size=count).view(-1)
