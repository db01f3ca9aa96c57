import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.accelerator import HOST, Accelerator, Cuda
from hydraspeed.comm.algorithms import ScaledAlgorithm
from hydraspeed.comm.codec import ALIGNMENT, WIRE_DTYPES, codec_for
from hydraspeed.comm.transport import PointToPoint, Transport

# The largest error of one rounding, relative to the largest value of a block.
ROUNDING = {"fp32": 0.0, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 0.5 / 127}


def round_trip(wire, values, fused=False):
    codec = codec_for(WIRE_DTYPES[wire], (Cuda if fused else Accelerator)(HOST))
    message = torch.empty(codec.message_length(len(values)), dtype=codec.dtype)
    scratch = torch.empty(min(len(values), codec.accelerator.chunk_length))
    codec.encode(values, message, scratch)
    decoded, added = torch.empty_like(values), torch.zeros_like(values)
    codec.decode(message, decoded)
    codec.add_decoded(message, added, scratch)
    torch.testing.assert_close(added, decoded, rtol=0, atol=0, equal_nan=True)
    return decoded


@pytest.mark.parametrize("wire", WIRE_DTYPES)
@given(
    st.lists(st.integers(-30, 37) | st.none(), min_size=1, max_size=5),
    st.sampled_from([1, 300]),
    st.integers(0, 99),
)
def test_each_block_keeps_its_own_precision(wire, exponents, repeats, seed):
    scales = torch.tensor([0.0 if exponent is None else 10.0**exponent for exponent in exponents] * repeats)
    blocks = (
        torch.randn(len(scales), ALIGNMENT, generator=torch.Generator().manual_seed(seed)) * scales[:, None]
    )
    error = (round_trip(wire, blocks.flatten()).view_as(blocks) - blocks).abs()
    assert (error <= 1.01 * ROUNDING[wire] * blocks.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("wire", WIRE_DTYPES)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_value_stays_so_and_stays_in_its_block(wire, poison):
    values = torch.ones(2 * ALIGNMENT)
    values[3] = poison
    decoded = round_trip(wire, values)
    assert not decoded[3].isfinite()
    assert decoded[ALIGNMENT:].isfinite().all()


@pytest.mark.parametrize("wire", WIRE_DTYPES)
def test_the_collectives_that_gpus_use_give_the_same_bits_as_direct_sends(ranks, wire):
    def work():
        values = torch.randn(ALIGNMENT * 12, generator=torch.Generator().manual_seed(dist.get_rank()))
        results = [values.clone(), values.clone()]
        for transport, result in zip((Transport, PointToPoint), results, strict=True):
            ScaledAlgorithm(
                transport(dist.group.WORLD), codec_for(WIRE_DTYPES[wire], Accelerator(HOST))
            ).all_reduce(result, 0)
        return torch.equal(*results) and not torch.equal(values, results[0])

    assert all(ranks(3).run(work))


@pytest.mark.parametrize("wire", ["fp16", "int8"])
def test_the_codec_that_gpus_use_gives_the_same_values(wire):
    values = torch.randn(ALIGNMENT * 8, generator=torch.Generator().manual_seed(0)) * 1e-9
    values[5] = float("nan")
    torch.testing.assert_close(
        round_trip(wire, values, True), round_trip(wire, values), rtol=0, atol=0, equal_nan=True
    )
