"""The lossless code for weight deltas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.comm import delta_codec as codec

EDGES = [0, 1, 2, 7, 8, 9, 127, 128, 129, 255, 256, 32767, 32768]


@st.composite
def deltas_of_ranks(draw):
    """Each rank has its own share of zeros and its own spread, so all but one are padded."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 32)))
    length, rows = 256 * draw(st.integers(1, 5)), []
    for _ in range(draw(st.integers(1, 4))):
        spread, share = draw(st.sampled_from([0.5, 3, 40, 9000])), draw(st.sampled_from([0, 0.01, 0.2, 1]))
        row = (
            torch.randn(length, generator=generator)
            * spread
            * (torch.rand(length, generator=generator) < share)
        )
        for place, edge in draw(st.dictionaries(st.integers(0, length - 1), st.sampled_from(EDGES))).items():
            row[place] = edge * (-1) ** place
        rows.append(row.round().long().to(torch.int16))
    return torch.stack(rows)


@given(deltas_of_ranks())
def test_every_rank_gets_every_delta_back_in_fewer_bytes(deltas):
    counts = torch.stack([codec.count_escapes(row) for row in deltas])
    sizes = deltas.long().abs()
    assert counts.T.tolist() == [(sizes > most).sum(1).tolist() for most in (0, 1, 7, 127)]
    length = deltas.shape[1]
    bound = codec.costliest_format(length)
    assert codec.message_bytes(bound) == 2 * length
    if levels := codec.choose_format(length, counts.amax(0).tolist()):
        messages = torch.stack([codec.encode(row, levels) for row in deltas])
        assert torch.equal(codec.decode(messages, levels), deltas.flatten())
        assert torch.equal(codec.decode(messages[:1], levels), deltas[0])
        assert messages.shape[1] < 2 * length


def test_every_possible_delta():
    deltas = torch.cat([torch.arange(1 << 16).to(torch.int16), torch.zeros(1 << 17, dtype=torch.int16)])
    levels = codec.choose_format(len(deltas), codec.count_escapes(deltas).tolist())
    assert torch.equal(codec.decode(codec.encode(deltas, levels)[None], levels), deltas)


def test_noise_travels_whole():
    deltas = torch.randint(1 << 16, (4096,), generator=torch.Generator().manual_seed(0)).to(torch.int16)
    assert codec.choose_format(4096, codec.count_escapes(deltas).tolist()) is None


@pytest.mark.parametrize(
    "harm",
    [
        lambda weights: weights[[3, 7]].neg(),  # Two top bits of words, which a plain sum would lose.
        lambda weights: weights[[7, 3]],
        lambda weights: weights[[3, 7]].nextafter(torch.tensor(9.0).bfloat16()),
    ],
)
def test_the_checksum_sees_two_weights_change(harm):
    weights = torch.randn(1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    before = codec.checksum(weights)
    weights[[3, 7]] = harm(weights)
    assert codec.checksum(weights) != before


@given(st.integers(0, 1023), st.integers(0, 15), st.integers(1, 3))
def test_the_checksum_sees_any_bit_and_rows_that_have_moved(place, bit, rows):
    weights = torch.randn(1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    flipped = weights.clone()
    flipped.view(torch.int16)[place] ^= torch.tensor(1 << bit).to(torch.int16)
    assert len({int(codec.checksum(each)) for each in (weights, flipped, weights.roll(256 * rows))}) == 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("spread", [0.3, 3, 100])
def test_a_gpu_makes_the_same_messages_without_waiting_for_it(spread):
    deltas = (torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)) ** 3 * spread).to(torch.int16)
    levels, on_gpu = codec.choose_format(len(deltas), codec.count_escapes(deltas).tolist()), deltas.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [codec.count_escapes(on_gpu), codec.checksum(on_gpu), message := codec.encode(on_gpu, levels)]
        found.append(codec.decode(message.repeat(2, 1), levels))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [
        codec.count_escapes(deltas),
        codec.checksum(deltas),
        codec.encode(deltas, levels),
        deltas.repeat(2),
    ]
    torch.testing.assert_close(found, expected, check_device=False)
