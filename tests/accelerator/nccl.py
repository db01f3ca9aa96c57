"""NCCL's rules, on groups that are gloo's underneath."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves

from tests.accelerator.memory import allocator, is_on_device, touch
from tests.accelerator.streams import Violation, current_stream

_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_NOTE_BYTES = 160
# What each group was asked to be, by its name.
_backends = {}
# The group over which ranks compare their calls.
_side = []


def install():
    start, make = dist.init_process_group, dist.new_group

    def init_process_group(backend=None, *args, **options):
        start("gloo", *args, **options)
        _backends.clear()
        _backends[dist.group.WORLD.group_name] = backend or "cpu:gloo,cuda:nccl"
        _side[:] = [make(backend="gloo", timeout=timedelta(seconds=60))]

    def new_group(ranks=None, timeout=None, backend=None, *args, **options):
        group = make(ranks, timeout, "gloo", *args, **options)
        if isinstance(group, dist.ProcessGroup):
            _backends[group.group_name] = backend or get_backend()
        return group

    def get_backend(group=None):
        return _backends.get((group or dist.group.WORLD).group_name, "gloo")

    dist.init_process_group, dist.get_backend, dist.get_backend_config = (
        init_process_group,
        get_backend,
        get_backend,
    )
    # gloo may do a copy of its own only then.
    dist.Work.wait = _unobserved(dist.Work.wait)
    dist.new_group = distributed_c10d.new_group = new_group


def _unobserved(function):
    def call(*args, **options):
        with torch._C._DisableTorchDispatch():
            return function(*args, **options)

    return call


def check(func, named):
    name, group = func._opname, dist.ProcessGroup.unbox(named["process_group"])
    backend = _backends.get(group.group_name, "gloo")
    tensors = {key: [t for t in tree_leaves(value) if torch.is_tensor(t)] for key, value in named.items()}
    every = [each for own in tensors.values() for each in own]
    if name == "barrier" or (backend != "nccl" and not any(map(is_on_device, every))):
        return
    if not all(map(is_on_device, every)):
        raise Violation(f"NCCL's {name} was given a tensor in host memory.")
    is_pairwise = name in ("send", "recv_")
    if "nccl" in backend:
        if not all(each.layout == torch.strided and each.is_contiguous() for each in every):
            raise Violation(f"NCCL's {name} needs dense, contiguous tensors.")
        if len(types := {each.dtype for each in every}) > 1 or not types <= _TYPES:
            raise Violation(f"NCCL's {name} does not take {types}.")
        if not is_pairwise:
            sizes = "uneven" if named.get("input_split_sizes") else [each.numel() for each in every]
            _compare(f"{name} of {sizes} {every[0].dtype} in group {group.group_name}", group)
    elif is_pairwise:
        raise Violation(f"gloo's {name} cannot reach a device's memory.")
    stream = current_stream()
    stream.tick()
    allocator.launches += 1
    if (
        name == "_allgather_base_"
        and every[1].data_ptr() == (rows := every[0].view(group.size(), -1))[group.rank()].data_ptr()
    ):
        tensors["output_tensor"] = [
            rows[: group.rank()],
            rows[group.rank() + 1 :],
        ]  # In place, its own part stays.
    for key, own in tensors.items():
        for each in own:
            touch(each, stream, not key.startswith("input") and name != "send", str(func))
    if "nccl" not in backend:  # It goes by the host.
        stream.synchronize()


def _compare(call, group):
    """Two ranks make the calls that they share in one order, whatever the groups: else NCCL hangs or mixes them up."""
    own = torch.frombuffer(bytearray(call.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)), dtype=torch.uint8)
    peers = [rank for rank in dist.get_process_group_ranks(group) if rank != dist.get_rank()]
    notes = {peer: torch.empty_like(own) for peer in peers}
    works = [_side[0].recv([notes[peer]], peer, 0) for peer in peers]
    for work in works + [_side[0].send([own], peer, 0) for peer in peers]:
        work.wait()
    for peer, note in notes.items():
        if not torch.equal(note, own):
            raise Violation(
                f"NCCL's order: this rank calls {call}, rank {peer} {bytes(note.numpy()).decode().strip()}."
            )
