"""Sees every operation, decides where it runs, and notes what it reads and writes."""

import threading
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.accelerator import nccl
from tests.accelerator.memory import Block, allocator, block_of, is_on_device, storages_of, touch
from tests.accelerator.streams import Violation, current_stream, host

aten, CPU = torch.ops.aten, torch.device("cpu")
# They take tensors from both sides.
_COPIES = {aten.copy_.default, aten._to_copy.default}
_MIXED = {"index", "index_put", "index_put_", "_index_put_impl_", "_pack_padded_sequence", "_ctc_loss"}
generator = torch.Generator()
# `Tensor.to` cannot name a GPU to this build of torch, so it leaves word here.
moving = threading.local()


class Operations(TorchDispatchMode):
    _was_on_device = _in_our_own = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):  # It comes back with its local tensor.
            return NotImplemented
        kwargs = kwargs or {}
        # Otherwise autograd has done this.
        if (torch.is_inference_mode_enabled() or self._in_our_own) and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace == "hydraspeed":  # It is what it calls.
            with self, mock.patch.object(self, "_in_our_own", True):
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if _is_free(func) or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if func.namespace == "c10d":
                nccl.check(func, _named(func, args, kwargs))
                return func(*args, **kwargs)
            return self._run(func, args, dict(kwargs))

    def _run(self, func, args, kwargs):
        name, named = func._opname, _named(func, args, kwargs)
        written = tensors_in([named.get(key) for key in _written_arguments(func)])
        inputs = tensors_in(named.values())
        placed = [each for each in inputs if not getattr(block_of(each), "is_guessed", False)]
        on_host = [each for each in placed if not is_on_device(each)]
        if name.startswith("_foreach") and 0 < len(on_host) < len(placed) and len(args[0]) > 1:
            return self._one_by_one(func, args, kwargs)
        runs_on_device = len(on_host) < len(placed) or (not placed and any(map(is_on_device, inputs)))
        is_copy = func in _COPIES or name == "_foreach_copy_"
        if runs_on_device and not is_copy and name not in _MIXED:
            for each in on_host:
                if each.dim() or any(each is target for target in written):
                    raise Violation(f"{func} has tensors on two devices, the GPU and the host.")

        device, pinned = kwargs.get("device"), kwargs.get("pin_memory")
        # Python's factories always say whether to pin, and torch's own calls of them do not.
        is_guessed = not placed and (bool(inputs) or pinned is None) and (device is None or device == CPU)
        if not inputs and is_guessed:
            runs_on_device = self._was_on_device
        ends_on_device = runs_on_device
        if func is aten._to_copy.default and (target := vars(moving).pop("to_device", None)) is not None:
            ends_on_device, is_guessed, pinned = target, False, not target and kwargs.get("non_blocking")
        elif device is not None and (device != CPU or pinned is not None):
            ends_on_device, is_guessed = device.type == "cuda", False
        if device is not None and device.type == "cuda":
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name.endswith("_like") or name.startswith("new_"):
            inputs, runs_on_device = [], ends_on_device
        self._was_on_device = is_launched = runs_on_device or ends_on_device

        if is_launched and name == "convolution" and torch.backends.cudnn.conv.fp32_precision == "tf32":
            args = [*map(_as_tf32, args[:2]), *args[2:]]
        with _device_generator() if is_launched and _draws(func) else nullcontext():
            result = func(*args, **kwargs)
        outputs = tensors_in([result])
        if ends_on_device or pinned:
            # A sparse tensor may get new memory in place.
            new = [
                each
                for each in (*outputs, *written)
                if each.is_sparse or not any(each is one for one in inputs)
            ]
            for storage in (storage for each in new for storage in storages_of(each)):
                if not hasattr(storage, "block"):
                    Block(storage, on_device=ends_on_device).is_guessed = is_guessed
        if "empty" not in name:
            waits = _waits(func, named, [*inputs, *outputs]) if is_copy or is_launched else False
            self._note(str(func), inputs, [*written, *outputs], is_launched, waits)
        return result

    @staticmethod
    def _note(name, reads, writes, is_launched, waits):
        timeline = current_stream() if is_launched else host
        allocator.launches += is_launched
        timeline.tick()
        for tensors, is_write in ((reads, False), (writes, True)):
            for each in tensors:
                touch(each, timeline, is_write, name)
        if is_launched and waits:
            timeline.synchronize()

    def _one_by_one(self, func, args, kwargs):
        results = [
            self._run(func, [[each[n]] if isinstance(each, list) else each for each in args], dict(kwargs))
            for n in range(len(args[0]))
        ]
        return [each for [each] in results] if func._schema.returns else None


def _waits(func, named, tensors):
    """Whether the host waits for the stream."""
    if func in _COPIES or func._opname == "_foreach_copy_":
        target = tensors[-1] if func is aten._to_copy.default else tensors[0]
        # From the device to memory that is not pinned, a copy blocks whatever it is told.
        blocks = not named.get("non_blocking") or block_of(target) is None
        return blocks and not all(map(is_on_device, tensors))
    if func._opname in _MIXED and "indices" in named:
        is_filling = "values" in named and not named["values"].dim()
        indices = tensors_in(named["indices"])
        return any(
            not is_on_device(each) or (each.dtype == torch.bool and not is_filling) for each in indices
        )
    if named.get("output_size") is not None and func._opname == "repeat_interleave":
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _as_tf32(tensor):
    return (
        (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)
        if tensor.dtype == torch.float32
        else tensor
    )


@contextmanager
def _device_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


@cache
def _draws(func):
    return torch.Tag.nondeterministic_seeded in func.tags


@cache
def _is_free(func):
    """Whether it touches no values."""
    describes = func._opname in ("set_", "_unsafe_view", "is_same_size", "_has_compatible_shallow_copy_type")
    return func.is_view or describes or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"


@cache
def _written_arguments(func):
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


@cache
def _argument_names(func):
    return [each.name for each in func._schema.arguments]


def _named(func, args, kwargs):
    return dict(zip(_argument_names(func), args, strict=False)) | kwargs


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
