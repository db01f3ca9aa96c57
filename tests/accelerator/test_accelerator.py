"""Each of the simulation's checks fires where CUDA would go wrong, and not where it would not."""

import copy

import pytest
import torch
import torch.distributed as dist

from tests.accelerator import Violation, allocator, counting


def on_a_gpu(test):
    def run(gpus):
        gpus(2).run(test)

    return run


def ones(length=8):
    return torch.ones(length, device="cuda")


def beside(work):
    """On a new stream that has waited for the current one."""
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    return stream


@on_a_gpu
def test_accesses_need_a_wait_if_one_writes_and_they_overlap():
    values = ones()
    stream = beside(lambda: (values[:4].add_(1), values[4:6].sum()))
    values[4:].sum(), values[6:].zero_()
    for access in (values[3:].sum, values[5:].zero_):
        with pytest.raises(Violation, match="no wait lies between"):
            access()
    torch.cuda.current_stream().wait_event(stream.record_event())
    values.zero_()


@on_a_gpu
def test_a_wait_of_the_host_orders_streams_too():
    values = ones()
    beside(values.zero_).synchronize()
    values.add_(1)


@on_a_gpu
def test_memory_that_another_stream_uses_may_not_be_handed_out():
    held = [ones(), ones()]
    held[0].record_stream(beside(held[0].sum))
    beside(held[1].sum)
    del held[0]
    ones()
    del held[0]
    with pytest.raises(Violation, match="freed memory"):
        ones()


@on_a_gpu
def test_the_host_must_wait_for_a_copy_to_or_from_pinned_memory():
    arriving, leaving = ones().to("cpu", non_blocking=True), torch.ones(8).pin_memory()
    leaving.to("cuda", non_blocking=True)
    leaving.sum()
    for access in (arriving.sum, arriving.tolist, leaving.zero_):
        with pytest.raises(Violation, match="on the host"):
            access()
    torch.cuda.current_stream().synchronize()
    arriving.sum(), leaving.zero_()


@on_a_gpu
def test_host_and_device_meet_only_in_copies_scalars_and_indices():
    values = ones().requires_grad_()
    (values * torch.tensor(2.0))[torch.arange(4)].split(2)[0].sum().backward()
    assert values.grad.is_cuda and copy.deepcopy(values).is_cuda and values.cpu().is_cpu
    assert values.to("cuda") is values
    with pytest.raises(Violation, match="two devices"):
        values + torch.ones(8)
    with pytest.raises(TypeError, match="numpy"):
        values.grad.numpy()
    for unfit in (values, torch.ones(1).expand(8)):
        with pytest.raises(RuntimeError, match=r"cannot pin|single memory location"):
            unfit.pin_memory()


@on_a_gpu
def test_the_device_has_a_generator_of_its_own():
    state, first = torch.cuda.get_rng_state(), torch.rand(8, device="cuda")
    torch.rand(8)
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(8, device="cuda"))
    assert not torch.equal(first, torch.rand(8, device="cuda"))


@on_a_gpu
def test_counts():
    values, before, pinned = ones(1024), allocator.allocated, allocator.pinned
    with counting() as counts:
        (values + 1).mul_(2).view(2, -1)
        held = torch.empty(1025, dtype=torch.uint8, pin_memory=True)
        held.to("cuda", non_blocking=True)
    assert (counts.syncs, counts.launches, counts.peak - before) == ([], 3, 4096)
    assert (allocator.allocated, allocator.pinned - pinned) == (before, 2048)
    with counting() as counts:
        values[0].item(), values.tolist(), values.nonzero(), values.cpu(), held.cuda(), values[values > 0]
    assert len(counts.syncs) == 6


@on_a_gpu
def test_nccls_rules():
    group, other = dist.new_group(backend="nccl"), dist.new_group(backend="nccl")
    dist.all_reduce(values := ones(), group=group)
    assert values.tolist() == [2] * 8
    unfit = {"host memory": torch.ones(8), "contiguous": ones()[::2], "int16": ones().to(torch.int16)}
    for cause, tensor in unfit.items():
        with pytest.raises(Violation, match=cause):
            dist.all_reduce(tensor, group=group)
    for call in ((ones(1 + dist.get_rank()), group), (ones(), [group, other][dist.get_rank()])):
        with pytest.raises(Violation, match="order"):
            dist.all_reduce(call[0], group=call[1])
    stream = beside(lambda: dist.all_reduce(values, group=group))
    with pytest.raises(Violation, match="allreduce"):
        values.sum()
    stream.synchronize()
