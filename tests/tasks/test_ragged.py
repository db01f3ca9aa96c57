"""Ragged attention gives what torch's gives for one sample at a time, by each of its kernels."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hydraspeed.private.attention import Efficient, Flash
from hydraspeed.tasks.hf import ragged

# Groups of samples: the length of their shared start, and of what follows it in each.
GROUPS = st.lists(
    st.tuples(st.integers(0, 3), st.lists(st.integers(1, 40), min_size=1, max_size=4)), min_size=1, max_size=3
)


def check(groups, window, sizes=(8, 8), dtype=torch.float32, device="cpu", dropout=0.0):
    draws = torch.Generator().manual_seed(0)
    shapes = ((4, sizes[0]), (2, sizes[0]), (2, sizes[1]), (4, sizes[1]))
    parts = [length for shared, rests in groups for length in (shared, *rests)]
    *inputs, gradient = (torch.randn(sum(parts), *each, generator=draws).to(dtype) for each in shapes)
    wide, outputs, layout = [each.double().requires_grad_() for each in inputs], [], []
    pieces = zip(*(each.split(parts) for each in wide), strict=True)
    for shared, rests in groups:
        start = next(pieces)
        for number in range(len(rests)):
            pairs = zip(start, next(pieces), strict=True)
            query, key, value = (torch.cat(pair).transpose(0, 1) for pair in pairs)
            mask = torch.ones(length := query.shape[1], length, dtype=torch.bool)
            mask = mask.tril().triu(1 - (window or length))
            output = scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
            layout.append((length, shared if number else 0))
            outputs.append(output.transpose(0, 1)[layout[-1][1] :])
    expected = [output := torch.cat(outputs), *torch.autograd.grad(output, wide, gradient.double())]

    inputs = [each.to(device).requires_grad_() for each in inputs]
    output = ragged.attend(*inputs, torch.tensor(layout).T.flatten(), 0.3, window, dropout)
    found = [
        each.cpu().double() for each in (output, *torch.autograd.grad(output, inputs, gradient.to(device)))
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@settings(max_examples=40)
@given(
    GROUPS, st.none() | st.integers(1, 30), st.sampled_from([(8, 8), (12, 6)]), st.sampled_from([0, 1e-12])
)
def test_on_a_cpu(groups, window, sizes, dropout):
    check(groups, window, sizes, dropout=dropout)


def on_a_gpu(dtype, kernel):
    for groups in ([(0, [5])], [(0, [33, 1, 70])], [(3, [1, 40, 7]), (5, [2, 9])]):
        for window in (None, 6):
            for dropout in (0, 1e-12):
                check(groups, window, (12, 6), dtype, "cuda", dropout)
    assert ragged._checked_kernel(torch.ones(1, device="cuda").device, dtype, 16, 2, None) is kernel


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, Flash), (torch.float32, Efficient)])
def test_on_a_simulated_gpu(gpus, dtype, kernel):
    gpus(2).run(on_a_gpu, dtype, kernel)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, Flash), (torch.float32, Efficient)])
def test_on_a_real_gpu(dtype, kernel):
    on_a_gpu(dtype, kernel)


def test_a_kernel_with_a_wrong_gradient_is_not_used(gpus):
    def without_its_window(self, *arguments, real=Flash.backward):
        return real(Flash(self.samples, self.scale, None), *arguments)

    def work():
        choose, device = ragged._checked_kernel.__wrapped__, torch.ones(1, device="cuda").device
        with mock.patch.object(Flash, "backward", without_its_window):
            assert choose(device, torch.bfloat16, 8, 2, 40) is Efficient
        with pytest.raises(NotImplementedError, match="no ragged attention for heads of 4"):
            choose(device, torch.bfloat16, 4, 2, None)

    gpus(2).run(work)


def test_the_operation_keeps_torchs_rules_for_the_compiler():
    inputs = [torch.randn(9, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    for layout in ([4, 5, 0, 0], [5, 6, 0, 2]):
        torch.library.opcheck(ragged._forward, (*inputs, torch.tensor(layout), 0.3, 3))
